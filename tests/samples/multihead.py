import math

from tests.table import T, call, given, layer, op, refused, tested_apart

CAUSAL = given([[False, True, True], [False, False, True], [False] * 3])
PADDING = given([[False, False, False], [False, False, True]])
FLOAT_PADDING = given([[0.5, -1.0, 0.0], [0.0, 1.0, -math.inf]])
X, SHORT, BATCH = T(3, 2, 4), T(2, 2, 4), T(2, 3, 4)
OUT = 0.0, T(4, 4), T(4)
PLAIN = 4, 2, T(12, 4), T(12), None, None, False, *OUT

op(
    "F.multi_head_attention_forward",
    call(SHORT, X, X, *PLAIN),
    call(SHORT, X, X, *PLAIN, static_k=T(4, 5, 2), static_v=T(4, 5, 2), key_padding_mask=T(2, 5)),
    call(X, X, X, 4, 2, T(12, 4), None, T(1, 1, 4), T(1, 1, 4), True, *OUT, need_weights=False),
    call(X, X, X, 4, 2, T(12, 4), None, T(4), T(1, 4), False, *OUT),
    refused("given together", X, X, X, 4, 2, T(12, 4), None, T(1, 1, 4), None, False, *OUT),
    refused("in_proj_weight must have", X, X, X, 4, 2, T(12, 5), None, None, None, False, *OUT),
    refused("static_k must have shape", X, X, X, *PLAIN, static_k=T(3, 5, 2)),
)
layer(
    "MultiheadAttention",
    call(4, 2).on(SHORT, X, X),
    call(4, 2, 0.5, bias=False).on(X, X, X, FLOAT_PADDING, True, T(4, 3, 3), False).eval(),
    call(4, 1, add_bias_kv=True, add_zero_attn=True).on(X, X, X, PADDING, attn_mask=CAUSAL),
    call(4, 2, kdim=3, vdim=5).on(T(2, 4), T(3, 3), T(3, 5), T(3), attn_mask=T(2, 2, 3)),
    call(4, 2).on(X, X, X, need_weights=False, attn_mask=CAUSAL, is_causal=True),
    refused("num_heads must divide embed_dim, 5, got 2", 5, 2).on(X, X, X),
    refused("embed_dim must be positive", 0, 2).on(X, X, X),
    refused(r"query must have shape \(3, 2, 6\)", 6, 2).on(X, X, X),
    refused("key must have the rank and batch size", 4, 2).on(X, T(3, 3, 4), T(3, 3, 4)),
    refused("value must have shape", 4, 2).on(X, X, SHORT),
    refused("key_padding_mask must have shape", 4, 2).on(X, X, X, CAUSAL),
    refused(r"attn_mask must have shape \(3, 3\) or", 4, 2).on(X, X, X, attn_mask=PADDING),
    refused("must be boolean or", 4, 2).on(X, X, X, attn_mask=T(3, 3, dtype="int64")),
    refused("give that mask too", 4, 2).on(X, X, X, is_causal=True),
)
layer(
    "TransformerEncoderLayer",
    call(4, 2, 6, 0.0).on(X),
    call(4, 1, 6).on(T(3, 4), CAUSAL, is_causal=True).eval(),
    refused("activation must be 'relu' or 'gelu'", 4, 2, activation="tanh").on(X),
)
layer(
    "TransformerDecoderLayer",
    call(4, 2, 6, 0.0).on(SHORT, X),
    call(4, 2, 6, 0.0, norm_first=True).on(X, X, CAUSAL, T(3, 3), PADDING, FLOAT_PADDING),
)
layer(
    "Transformer",
    call(4, 2, 1, 1, 6, 0.0).on(X, SHORT),
    refused("one batch size, got 2 and 3", 4, 2, 1, 1, 6).on(X, T(3, 3, 4)),
    refused("tgt must end in 4 features", 4, 2, 1, 1, 6).on(X, T(3, 2, 5)),
)

PADDED_BATCH = {"empty-first": "PyTorch trips over a reshape when a padded batch has no samples"}
layer(
    "MultiheadAttention",
    call(4, 2, batch_first=True).on(BATCH, BATCH, BATCH, PADDING, False, CAUSAL),
    differs=PADDED_BATCH,
)
layer(
    "TransformerEncoderLayer",
    call(4, 2, 6, 0.0, "gelu", 0.1, True, True, False).on(BATCH, CAUSAL, PADDING),
    differs=PADDED_BATCH,
)
layer(
    "Transformer",
    call(4, 2, 2, 1, 6, 0.0, batch_first=True).on(
        BATCH, BATCH, None, CAUSAL, None, PADDING, PADDING, PADDING
    ),
    differs=PADDED_BATCH,
)
tested_apart("nn.TransformerEncoder nn.TransformerDecoder", "nn/test_transformer.py")
