"""x-transformers, pytorch-crf and Stanza."""

import torch

from ._inputs import filled, normal, tokens, with_gradients


def x_transformers_decoder():
    from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

    options = {"rotary_pos_emb": True, "attn_flash": True, "ff_glu": True, "use_rmsnorm": True}
    layers = Decoder(dim=32, depth=2, heads=2, **options)
    model = AutoregressiveWrapper(
        TransformerWrapper(num_tokens=64, max_seq_len=16, attn_layers=layers)
    )
    results = with_gradients(model, model(tokens(2, 12))[None])
    return results | {"text": model.generate(tokens(2, 3), 8, temperature=0.0)}


def x_transformers_translator():
    from x_transformers import XTransformer

    sizes = {"num_tokens": 64, "depth": 1, "heads": 2, "max_seq_len": 16, "rel_pos_bias": True}
    both = {f"{side}_{key}": x for side in ("enc", "dec") for key, x in sizes.items()}
    model = XTransformer(dim=32, **both)
    return with_gradients(model, model(tokens(2, 9), tokens(2, 7), mask=tokens(2, 9) > 9)[None])


def crf_tagging():
    from torchcrf import CRF

    model, emissions = CRF(5, batch_first=True), normal(3, 6, 5)
    mask = torch.arange(6) < torch.tensor([[6], [4], [1]])
    likelihoods = model(emissions, tokens(3, 6) % 5, mask, reduction="none")
    paths = [tag for path in model.decode(emissions, mask) for tag in path]
    return with_gradients(model, likelihoods) | {"paths": paths}


def stanza_parser_layers():
    from stanza.models.common.biaffine import DeepBiaffineScorer
    from stanza.models.common.crf import CRFLoss
    from stanza.models.common.hlstm import HighwayLSTM

    encoder = HighwayLSTM(6, 8, 2, batch_first=True, bidirectional=True, highway_func=torch.tanh)
    model = filled(torch.nn.ModuleList([encoder, DeepBiaffineScorer(16, 16, 8, 3), CRFLoss(16)]))
    packed = torch.nn.utils.rnn.pack_padded_sequence(normal(2, 5, 6), [5, 3], batch_first=True)
    states, _ = torch.nn.utils.rnn.pad_packed_sequence(encoder(packed, [5, 3])[0], True)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    loss, _ = model[2](states.contiguous(), padding, tokens(2, 5) % 16)
    return with_gradients(model, model[1](states, states) + loss)


SLOW = {
    "x_transformers": x_transformers_decoder,
    "x_transformers_translator": x_transformers_translator,
    "pytorch_crf": crf_tagging,
    "stanza": stanza_parser_layers,
}
