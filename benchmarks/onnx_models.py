"""`onnx_models.py FOLDER NAME EXPORTER` exports a pretrained model, under either framework.

It writes `FOLDER/model.onnx`, and in `FOLDER/cases.npz` the model's own inputs and outputs at
other sizes than it was exported with. The first of those is the one to time.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return (self.model(*inputs)[0],)


class Decoding(Hidden):
    def forward(self, *inputs):
        tokens, mask, *past = inputs
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        out = self.model(tokens, attention_mask=mask, past_key_values=cache, use_cache=True)
        return out.logits, *(
            x for one in out.past_key_values.layers for x in (one.keys, one.values)
        )


def normal(*shape):
    return torch.tensor(np.random.default_rng(0).normal(size=shape), dtype=torch.float32)


def text(batch, length, past=0):
    tokens = torch.tensor(np.random.default_rng(0).integers(1000, 20000, (batch, length)))
    return tokens, torch.ones(batch, past + length, dtype=torch.int64)


def subject(name):
    """The model, its inputs as a function of sizes, their varying dimensions, and the sizes."""
    load, words = transformers.AutoModel.from_pretrained, {0: "batch", 1: "length"}
    if name == "resnet-50":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        axes, sizes = [{0: "batch", 2: "height", 3: "width"}], [(2, 96, 128), (1, 224, 224)]
        return Hidden(model), lambda n, *size: (normal(n, 3, *size),), axes, sizes
    if name == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(
            "google/vit-base-patch16-224"
        )
        return Hidden(model), lambda n: (normal(n, 3, 224, 224),), [{0: "batch"}], [(2,), (1,)]
    if name == "bert":
        model = load("google-bert/bert-base-uncased")
        return Hidden(model), text, [words, words], [(2, 9), (1, 128), (3, 1)]
    if name == "whisper":
        model = load("openai/whisper-tiny").encoder
        return Hidden(model), lambda n: (normal(n, 80, 3000),), [{0: "batch"}], [(2,), (1,)]

    def inputs(batch, length, past):
        return *text(batch, length, past), *(normal(batch, 12, past, 64) for _ in range(12))

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    axes = [words, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 12]
    return Decoding(model), inputs, axes, [(2, 3, 5), (1, 1, 64), (3, 7, 0)]


def main(folder, name, exporter):
    model, inputs, axes, (example, *others) = subject(name)
    names = [f"x{i}" for i in range(len(axes))]
    dynamic = {"dynamic_axes": dict(zip(names, axes, strict=True)), "dynamo": False}
    if exporter == "dynamo":
        dynamic = {"dynamic_shapes": {"inputs": tuple(axes)}, "verbose": False}
    path = str(Path(folder, "model.onnx"))
    torch.onnx.export(model.eval(), inputs(*example), path, input_names=names, **dynamic)
    arrays = {}
    for case, size in enumerate(others):
        with torch.no_grad():
            outputs = model(*(given := inputs(*size)))
        arrays |= {f"{case} x{i}": x.numpy() for i, x in enumerate(given)}
        arrays |= {f"{case} y{i}": y.numpy() for i, y in enumerate(outputs)}
    np.savez(Path(folder, "cases.npz"), **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
