"""The ResNets, against one written with plain PyTorch functions and torchvision's names."""

import itertools
import re

import numpy as np
import pytest
import safetensors.torch
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image

import rillflow as flow
from rillflow._cli import main
from rillflow._core import dialect
from rillflow.vision import models
from rillflow.vision import transforms as T
from rillflow.vision.models._hub import _download, read_weights
from rillflow.vision.models.resnet import BasicBlock, Bottleneck

CATS = range(281, 286)


def reference_logits(weights, x):
    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        groups, padding = x.shape[1] // kernel.shape[1], kernel.shape[2] // 2
        parts = (weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, None, stride, padding, 1, groups), *parts)

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, number in itertools.product(range(1, 5), range(6)):
        name, stride = f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1
        if f"{name}.conv1.weight" not in weights:
            continue
        y, strides = x, (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
        for i, step in enumerate(strides, 1):
            y = layer(y.relu(), f"{name}.conv{i}", f"{name}.bn{i}", step)
        if f"{name}.downsample.0.weight" in weights:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
        ("resnext50_32x4d", 25_028_904),
        ("wide_resnet50_2", 68_883_240),
        ("mobilenet_v2", 3_504_872),
        ("swin_t", 28_288_354),
        ("swin_b", 87_768_224),
        ("vit_b_16", 86_567_656),
        ("vit_l_32", 306_535_400),
    ],
)
def test_models_have_their_published_sizes(name, parameters):
    with flow.device("meta"):
        model = getattr(models, name)()
    assert sum(p.numel() for p in model.parameters()) == parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "options"), [(BasicBlock, {}), (Bottleneck, {"groups": 2, "width_per_group": 8})]
)
def test_logits_match_pytorch(block, options):
    model, x = models.ResNet(block, (2, 1, 1, 1), 5, **options).eval(), flow.randn(2, 3, 40, 33)
    weights = {name: torch.tensor(value.numpy()) for name, value in model.state_dict().items()}
    expected = reference_logits(weights, torch.tensor(x.numpy()))
    np.testing.assert_allclose(model(x).detach().numpy(), expected, atol=1e-4)


def test_dilation_keeps_the_resolution():
    with flow.device("meta"):
        model = models.resnet50(replace_stride_with_dilation=[False, True, True])
        assert model.layer4(model.layer3(flow.empty(1, 512, 8, 8))).shape == (1, 2048, 8, 8)
    assert [block.conv2.dilation[0] for block in model.layer4] == [2, 4, 4]


def test_weights_come_from_a_folder_in_any_float_type(tmp_path):
    kinds = ("float64", "float32", "float16", "bfloat16", "int64")
    state = {kind: torch.tensor([[1, 2]], dtype=getattr(torch, kind)) for kind in kinds}
    safetensors.torch.save_file(state, path := tmp_path / "model.safetensors")
    found = {name: (x.dtype, x.tolist()) for name, x in read_weights(tmp_path).items()}
    assert found == {kind: (getattr(flow, kind), [[1, 2]]) for kind in kinds}
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(RuntimeError, match=r"model\.safetensors is damaged"):
        read_weights(tmp_path)


@pytest.mark.hub
@pytest.mark.slow
def test_pretrained_resnet50_matches_pytorch_and_sees_a_cat():
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = T.Compose([T.Resize(235), T.CenterCrop(224), T.ToTensor(), normalize])
    x = prepare(Image.fromarray(skimage.data.chelsea())).unsqueeze(0)
    with flow.no_grad():
        logits = models.resnet50(pretrained=True).eval()(x).numpy()
    weights = safetensors.torch.load_file(_download("timm/resnet50.a1_in1k", "model.safetensors"))
    expected = reference_logits(weights, torch.tensor(x.numpy()))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert logits.argmax() in CATS


@pytest.mark.hub
@pytest.mark.slow
def test_predict_calls_a_cat_a_cat(tmp_path, capsys):
    Image.fromarray(skimage.data.chelsea()).save(path := tmp_path / "chelsea.jpg")
    assert main(["predict", "--pretrained", str(path)]) == 0
    assert re.search(r"\bcat\b", capsys.readouterr().out.partition(": ")[2])


@pytest.mark.hub
@pytest.mark.slow
def test_a_torch_program_gets_torchvisions_resnet18_and_its_classes():
    with dialect.selected("torch"):
        model, weights = models.resnet18(pretrained=True).eval(), models.ResNet18_Weights.DEFAULT
    assert model.conv1.weight[0, 0, 0, 0].item() == pytest.approx(-0.0104, abs=1e-4)
    x = weights.transforms()(Image.fromarray(skimage.data.chelsea()))
    names = weights.meta["categories"]
    assert names[model(x[None]).argmax()] in ("tabby", "tiger cat", "Egyptian cat")
    assert len(set(names)) == 1000


def test_vit_reads_the_older_names_of_published_files():
    old, new = (models.VisionTransformer(8, 4, 1, 1, 4, 8) for _ in range(2))
    state = {
        name.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value
        for name, value in old.state_dict().items()
    }
    new.load_state_dict(state)
    assert all(map(flow.equal, old.parameters(), new.parameters()))


def test_a_model_without_default_weights_says_so():
    with pytest.raises(ValueError, match="swin_t has no default weights"):
        models.swin_t(weights="DEFAULT")
