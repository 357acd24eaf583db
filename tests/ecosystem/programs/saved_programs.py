"""Models that are saved as programs, and then run at other sizes in a process without them."""

import subprocess
import sys

import torch

from ._inputs import normal, tokens
from .onnx_export import IS_OURS, Calling, mask, with_cache
from .transformers_models import SMALL, TWO_STACKS, built

FRESH_PROCESS = """
import sys
import rillflow as flow
from rillflow._core.pytree import tree_leaves

modules = flow.export.load("exported.pt2").module(), flow.jit.load("traced.pt")
flow.save([[tree_leaves(m(*x)) for x in flow.load("inputs.pt")] for m in modules], "outputs.pt")
assert not {"transformers", "torch"} & sys.modules.keys()
"""


def results(model, inputs, shapes, sizes):
    """For `inputs(*size)`. Ours come from files made at the first size, and PyTorch's are eager."""
    cases, model = [inputs(*size) for size in sizes], model.eval()
    if IS_OURS:
        torch.export.save(
            torch.export.export(model, cases[0], None, dynamic_shapes=shapes), "exported.pt2"
        )
        torch.jit.trace(model, cases[0], strict=False).save("traced.pt")
        torch.save(cases, "inputs.pt")
        subprocess.run([sys.executable, "-c", FRESH_PROCESS], check=True)
        outputs = torch.load("outputs.pt")
    else:
        outputs = [[torch.utils._pytree.tree_leaves(model(*case)) for case in cases]] * 2
    return {
        f"{kind}-{size}-{i}": x
        for kind, runs in zip(("export", "trace"), outputs, strict=True)
        for size, run in zip(sizes, runs, strict=True)
        for i, x in enumerate(run)
    }


PICTURES = [{0: "batch", 2: "height", 3: "width"}]
TEXT = {0: "batch", 1: "length"}


def resnet50():
    config = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [3, 4, 6, 3]}
    model, sizes = built("ForImageClassification", "resnet", **config), [(1, 64, 64), (3, 45, 70)]
    return results(model, lambda n, *x: (normal(n, 3, *x),), PICTURES, sizes)


def vit():
    model = built("", "vit", **SMALL, image_size=16, patch_size=4)
    model = Calling(model, lambda model, x: model(x, interpolate_pos_encoding=True))
    sizes = (1, 20, 16), (3, 24, 12)
    return results(model, lambda n, *x: (normal(n, 3, *x),), PICTURES, sizes)


def bert():
    model, sizes = built("", "bert", **SMALL), [(2, 7), (3, 12), (1, 2)]
    return results(model, lambda *x: (tokens(*x), mask(*x)), [TEXT, TEXT], sizes)


def gpt2():
    def inputs(batch, new, old):
        past = [normal(batch, 4, old, 8) + i for i in range(4)]
        return tokens(batch, new), mask(batch, old + new), *past

    model = Calling(built("ForCausalLM", "gpt2", **SMALL), with_cache)
    shapes = [TEXT, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 4]
    return results(model, inputs, shapes, [(2, 3, 5), (3, 4, 2), (1, 1, 9), (2, 6, 0)])


def whisper():
    model = built("", "whisper", **TWO_STACKS, num_mel_bins=8, max_source_positions=10).encoder
    return results(model, lambda n: (normal(n, 8, 20),), [{0: "batch"}], [(1,), (3,)])


SLOW = {x.__name__: x for x in (resnet50, vit, bert, gpt2, whisper)}
