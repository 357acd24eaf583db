"""einops and safetensors."""

import tempfile
from pathlib import Path

import torch

from ._inputs import filled, normal, with_gradients


def einops_patterns():
    import einops
    from einops.layers.torch import EinMix, Rearrange

    x = normal(2, 4, 6, 6)
    mix = EinMix("b n c -> b n d", weight_shape="c d", bias_shape="d", c=16, d=3)
    model = filled(
        torch.nn.Sequential(Rearrange("b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2), mix)
    )
    return with_gradients(model, model(x)) | {
        "reduce": einops.reduce(x, "b c (h 2) w -> b h", "max"),
        "repeat": einops.repeat(x, "b c h w -> b (c 2) h w"),
        "einsum": einops.einsum(x, x, "b c h w, b d h w -> c d"),
        "pack": einops.pack([x, x[:, 0]], "b * w")[0],
    }


def safetensors_files():
    from safetensors import safe_open
    from safetensors.torch import load, load_file, load_model, save, save_file, save_model

    names = "float64", "float32", "float16", "bfloat16", "int64", "uint8", "bool"
    tensors = {name: (normal(3, 4).abs() * 9).to(getattr(torch, name)) for name in names}
    tied = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    tied[1].weight = tied[0].weight
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, path := f"{folder}/tensors.safetensors")
        with safe_open(path, "pt") as file:
            results = load_file(path) | {"slice": file.get_slice("float32")[1:, :2]}
        results["bytes"] = torch.tensor(list(Path(path).read_bytes()))
        save_model(filled(tied), path := f"{folder}/tied.safetensors")
        torch.nn.init.zeros_(tied[0].weight)
        load_model(tied, path)
    return results | {"tied": tied[1].weight, "memory": load(save(tensors))["bfloat16"]}


QUICK = {
    "einops": einops_patterns,
    "safetensors": safetensors_files,
}
