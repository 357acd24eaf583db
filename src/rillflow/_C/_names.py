"""What each name in `_C` stands for: its own function, a public operator, or a refusal."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from rillflow._C import (  # noqa: F401
    _attention,
    _buffers,
    _fused,
    _images,
    _layers,
    _losses,
    _tensors,
)
from rillflow._C._registry import FUNCTIONS
from rillflow._core.dispatch.operator import FFT, FLOW, LINALG, METHOD, NAMESPACES, NN, SPECIAL

_PUBLIC = NN, FLOW, LINALG, FFT, SPECIAL, METHOD

_RENAMED = {
    "T": "t",
    "broadcast_equal": "eq",
    "dim_gather": "gather",
    "expand_dims": "unsqueeze",
    "gelu_with_approximate": "gelu",
    "global_arange": "arange",
    "global_empty": "empty",
    "host_scalar_add_by_tensor": "add",
    "linalg_cross": "cross",
    "matrix_vector_product": "mv",
    "reduce_max": "amax",
    "reduce_min": "amin",
    "rint": "round",
    "scatternd": "scatter_nd",
    **{f"reduce_{name}": name for name in ("all", "any", "mean", "nansum", "prod", "sum")},
}

_REFUSED = {
    "is a step of one of OneFlow's own kernels or gradients; call the whole operator": """
        batch_norm_backward_elemt batch_norm_backward_reduce batch_norm_elemt
        batch_norm_gather_stats_with_counts batch_norm_stats
        binary_cross_entropy_with_logits_loss_grad cosh_grad reduce_max_device_stage
        reduce_max_global_stage reduce_min_device_stage reduce_min_global_stage sigmoid_grad
        softmax_cross_entropy_grad tan_grad tanh_grad
    """,
    "is a step of an optimizer; use optim and nn.utils": """
        fused_clip_grad multi_tensor_adam_update multi_tensor_momentum_update
        multi_tensor_sgd_update
    """,
    "is a step of a layer; use the layer in nn": """
        embedding_renorm_ fake_quantization gru gru_cell lstm lstm_cell min_max_observer
        moving_average_min_max_observer pack_padded_sequence quantization rnn_relu rnn_relu_cell
        rnn_tanh rnn_tanh_cell
    """,
    "is a step of a collective; use comm": """
        comm_broadcast local_all_gather local_all_reduce local_reduce local_reduce_scatter recv send
    """,
    "is a step of an embedding table; use one_embedding": """
        one_embedding_adagrad_update one_embedding_adam_update
        one_embedding_embedding_gradient_shuffle one_embedding_embedding_put
        one_embedding_embedding_shuffle one_embedding_ftrl_update one_embedding_fused_lookup
        one_embedding_fused_lookup_grad one_embedding_id_shuffle one_embedding_lookup
        one_embedding_sgd_update one_embedding_unique_key_value_pair
    """,
    "is an inner form of a public operator; use that one": """
        avg_pool2d_nhwc slice_view_1d_contiguous
    """,
    "belongs to OneFlow's runtime, which rillflow does not have": """
        FunctionConfig function_config select_top_n stateful_op stream_touch throw_error
    """,
    "is a kernel that OneFlow has for GPUs only; write it with other operators": """
        distributed_partial_fc_sample fused_apply_rotary_emb fused_attention_concat_past_key_value
        fused_codegeex_qkv_reshape fused_get_boundding_boxes_coord fused_get_center_dist
        fused_get_ciou_diagonal_angle fused_get_ciou_result fused_get_convex_diagonal_squared
        fused_get_intersection_area fused_get_iou fused_linear_with_groupwise_quantized_weight
        groupwise_dequantize
    """,
}
REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}


@functools.cache
def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} {REASONS[name]}")

    refuse.__module__, refuse.__name__, refuse.__qualname__ = "rillflow._C", name, name
    refuse.__doc__ = f"Raises, since it {REASONS[name]}."
    return refuse


def find(name: str) -> Callable[..., Any] | None:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    public = _RENAMED.get(name, name)
    for form in _PUBLIC:
        if public in NAMESPACES[form]:
            return NAMESPACES[form][public]
    return _refusal(name) if name in REASONS else None
