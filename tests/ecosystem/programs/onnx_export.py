"""Models that are exported to ONNX, and then run in ONNX Runtime at other sizes."""

import io

import torch
from torch import nn

from ._inputs import normal, tokens
from .transformers_models import SMALL, TWO_STACKS, built

IS_OURS = hasattr(torch, "export") and hasattr(torch.export, "onnx")


class Calling(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def with_cache(model, input_ids, attention_mask, *past):
    """The logits, and then each layer's keys and values."""
    import transformers

    cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
    out = model(input_ids, attention_mask=attention_mask, past_key_values=cache, use_cache=True)
    return out.logits, *(x for one in out.past_key_values.layers for x in (one.keys, one.values))


def hidden(model, *inputs):
    return (model(*inputs).last_hidden_state,)


def results(model, inputs, axes, sizes):
    """For `inputs(*size)`. Ours come from an export at the first size, and PyTorch's are eager."""
    if not IS_OURS:
        outputs = [[x.detach() for x in model(*inputs(*size))] for size in sizes]
    else:
        import onnxruntime

        names, file = [f"x{i}" for i in range(len(axes))], io.BytesIO()
        dynamic = dict(zip(names, axes, strict=True))
        torch.onnx.export(model, inputs(*sizes[0]), file, input_names=names, dynamic_axes=dynamic)
        session = onnxruntime.InferenceSession(file.getvalue())
        feeds = [dict(zip(names, map(torch.Tensor.numpy, inputs(*x)), strict=True)) for x in sizes]
        outputs = [map(torch.tensor, session.run(None, feed)) for feed in feeds]
    return {f"{n}-{i}": x for n, run in zip(sizes, outputs, strict=True) for i, x in enumerate(run)}


def mask(batch, length):
    """The last sequence has a padded position."""
    ones = torch.ones(batch, length, dtype=torch.int64)
    ones[-1, 1:2] = length < 3
    return ones


PICTURES = [{0: "batch", 2: "height", 3: "width"}]
TEXT = {0: "batch", 1: "length"}


def resnet():
    model = built("", "resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    sizes = (1, 32, 32), (3, 45, 20), (1, 1, 7)
    return results(Calling(model, hidden), lambda n, *x: (normal(n, 3, *x),), PICTURES, sizes)


def vit():
    def call(model, pictures):
        return (model(pictures, interpolate_pos_encoding=True).last_hidden_state,)

    model = Calling(built("", "vit", **SMALL, image_size=16, patch_size=4), call)
    sizes = (1, 16, 16), (3, 24, 12), (2, 4, 9)
    return results(model, lambda n, *x: (normal(n, 3, *x),), PICTURES, sizes)


def bert():
    model, sizes = Calling(built("", "bert", **SMALL), hidden), [(2, 7), (3, 12), (1, 1)]
    return results(model, lambda *x: (tokens(*x), mask(*x)), [TEXT, TEXT], sizes)


def decoder(kind, heads=4, **config):
    def inputs(batch, new, old):
        past = [normal(batch, heads, old, 8) + i for i in range(4)]
        return tokens(batch, new), mask(batch, old + new), *past

    model = Calling(built("ForCausalLM", kind, **SMALL, **config), with_cache)
    axes = [TEXT, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 4]
    return results(model, inputs, axes, [(1, 1, 5), (3, 4, 2), (2, 6, 0), (1, 1, 0), (2, 1, 9)])


def gpt2():
    return decoder("gpt2")


def llama():
    return decoder("llama", heads=2, num_key_value_heads=2)


def whisper():
    model = built("", "whisper", **TWO_STACKS, num_mel_bins=8, max_source_positions=10).encoder
    inputs, sizes = (lambda n: (normal(n, 8, 20),)), [(1,), (3,)]
    return results(Calling(model, hidden), inputs, [{0: "batch"}], sizes)


def t5():
    def call(model, source, attention_mask, target):
        return (model(source, attention_mask, target, use_cache=False).logits,)

    config = {
        "vocab_size": 64,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
    }
    model = Calling(built("ForSeq2SeqLM", "t5", **config), call)
    axes, sizes = [TEXT, TEXT, {0: "batch", 1: "target"}], [(2, 7, 4), (3, 5, 9), (1, 3, 1)]
    return results(model, lambda n, a, b: (tokens(n, a), mask(n, a), tokens(n, b)), axes, sizes)


SLOW = {x.__name__: x for x in (resnet, vit, bert, gpt2, llama, whisper, t5)}
