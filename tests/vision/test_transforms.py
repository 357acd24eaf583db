import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image

import rillflow as flow
from rillflow._core import dialect
from rillflow.vision import transforms as T
from rillflow.vision.transforms import v2

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)
LARGE = PICTURE.resize((80, 70))


def test_to_tensor_and_normalize():
    mean, std = [0.1, 0.2, 0.3], [0.5, 1, 2]
    result = T.Compose([T.ToTensor(), T.Normalize(mean, std)])(PICTURE)
    assert result.dtype is flow.float32 and result.is_contiguous()
    expected = ((PIXELS / 255 - mean) / std).transpose(2, 0, 1)
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-6)


def test_to_tensor_scales_only_bytes():
    assert T.ToTensor()(Image.new("1", (2, 1), 1)).tolist() == [[[1, 1]]]
    assert T.ToTensor()(np.full((1, 2), 7, np.float32)).tolist() == [[[7, 7]]]


@pytest.mark.parametrize("inplace", [False, True])
def test_normalize_writes_its_input_only_when_asked(inplace):
    image = flow.ones(1, 1, 1)
    assert T.Normalize(0.5, 0.25, inplace)(image).item() == 2
    assert image.item() == (2 if inplace else 1)


@pytest.mark.parametrize(("size", "result"), [(3, (4, 3)), ([12], (18, 12)), ((2, 5), (5, 2))])
def test_resize(size, result):
    resized = T.Resize(size, T.InterpolationMode.BICUBIC)(PICTURE)
    assert resized == PICTURE.resize(result, Image.Resampling.BICUBIC)


def test_center_crop_cuts_or_pads():
    np.testing.assert_array_equal(T.CenterCrop((2, 5))(PICTURE), PIXELS[2:4, 2:7])
    np.testing.assert_array_equal(
        T.CenterCrop(9)(PICTURE), np.pad(PIXELS, [(1, 2), (0, 0), (0, 0)])
    )


def test_flips_come_at_their_rate():
    mirrored, flip = Image.fromarray(PIXELS[:, ::-1]), T.RandomHorizontalFlip(0.25)
    assert 70 < sum(flip(PICTURE) == mirrored for _ in range(400)) < 130


def test_random_crops_keep_to_their_scale_and_ratio():
    crop = T.RandomResizedCrop((4, 5), scale=(0.2, 0.4), ratio=(1, 2))
    draws = [
        crop.get_params(Image.new("L", (300, 300)), crop.scale, crop.ratio) for _ in range(400)
    ]
    top, left, height, width = np.array(draws).T
    assert min(left.min(), top.min()) >= 0 and max(*(left + width), *(top + height)) <= 300
    share, aspect = width * height / 300**2, width / height
    np.testing.assert_allclose([share.min(), share.max()], [0.2, 0.4], rtol=0.03)
    np.testing.assert_allclose([aspect.min(), aspect.max()], [1, 2], rtol=0.03)
    strip = Image.new("L", (1000, 10))  # Nothing fits, so it takes the middle.
    assert crop.get_params(strip, crop.scale, crop.ratio) == (0, 490, 10, 20)
    assert crop(PICTURE).size == (5, 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: T.Resize(0), ValueError, "Resize: size"),
        (lambda: T.Resize(3, "cubic")(PICTURE), TypeError, "interpolation"),
        (lambda: T.CenterCrop(2)(PIXELS), TypeError, "center_crop: expected a Pillow picture"),
        (lambda: T.ToTensor()([1]), TypeError, "to_tensor"),
        (lambda: T.Normalize(0, 1)(PICTURE), TypeError, "normalize"),
        (lambda: T.Compose([T.ToTensor(), T.Normalize(0, 0)])(LARGE), ValueError, "std"),
        (lambda: T.Compose([T.ToTensor(), T.Normalize([0, 0], 1)])(LARGE), RuntimeError, "3 chan"),
        (lambda: T.RandomCrop(7)(PICTURE), ValueError, "must fit"),
        (lambda: T.Pad(1, (1, 2))(PICTURE), ValueError, "fill needs 1 or 3"),
        (lambda: T.RandomHorizontalFlip(2), ValueError, "RandomHorizontalFlip: p"),
        (lambda: T.RandomRotation(-1), ValueError, "degrees"),
        (lambda: T.ColorJitter(hue=0.6), ValueError, "hue"),
        (lambda: T.GaussianBlur(4)(PICTURE), ValueError, "odd"),
        (lambda: T.RandomErasing()(PICTURE), TypeError, "expected a tensor"),
        (lambda: T.RandAugment(magnitude=31), ValueError, "magnitude"),
        (lambda: T.RandomEqualize(1)(flow.ones(3, 2, 2)), TypeError, "uint8"),
        (lambda: T.create_transform(8, True, auto_augment="augmix"), ValueError, "auto_augment"),
        (lambda: T.create_transform(8, interpolation="cubic"), ValueError, "interpolation"),
        (lambda: T.MixUp()(flow.ones(2, 1, 1, 1), flow.arange(2)), ValueError, "num_classes"),
        (lambda: T.Mixup()(flow.ones(3, 1, 1, 1), flow.arange(3)), ValueError, "even"),
    ],
)
def test_refusals_say_what_is_wrong(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_seed_rules_chance_and_survives_pickling():
    train = T.create_transform(64, True, auto_augment="rand-p1", re_prob=1, re_mode="pixel")
    results = []
    for transform in train, pickle.loads(pickle.dumps(train)):
        flow.manual_seed(3)
        results += [transform(LARGE), transform(LARGE)]
    assert flow.equal(results[0], results[2]) and not flow.equal(results[0], results[1])


@pytest.mark.parametrize(
    ("transform", "levels", "next_draw"),
    [
        (T.RandomHorizontalFlip(), [40, 43, 43, 40, 43, 40], 491),
        (T.RandomCrop(8, padding=2), [67, 19, 99, 43, 110, 41], 516),
        (T.RandomCrop(12), [40, 40, 40, 40, 40, 40], 845),
        (T.RandomResizedCrop(8, interpolation=0), [55, 43, 41, 65, 64, 55], 723),
        (T.ColorJitter(0.4, 0.4), [83, 46, 35, 40, 41, 11], 18),
        (T.RandomAffine(30, (0.2, 0.2), shear=9), [40, 28, 28, 41, 15, 42], 723),
        (T.RandomPerspective(interpolation=0), [40, 39, 40, 40, 40, 39], 346),
        (T.RandomErasing(), [40, 0, 0, 40, 40, 40], 242),
        (T.RandAugment(1), [63, 28, 41, 63, 16, 52], 516),
        (T.TrivialAugmentWide(), [0, 40, 40, 48, 40, 40], 516),
        (
            T.RandomChoice([T.RandomInvert(), T.RandomVerticalFlip()]),
            [40, 100, 100, 40, 215, 40],
            491,
        ),
        (
            T.RandomOrder([T.RandomInvert(), T.RandomVerticalFlip()]),
            [215, 100, 215, 100, 100, 40],
            516,
        ),
        (
            v2.RandomChoice([T.RandomInvert(), T.RandomVerticalFlip()]),
            [215, 100, 215, 40, 100, 40],
            18,
        ),
        (
            v2.RandomOrder([T.RandomInvert(), T.RandomVerticalFlip()]),
            [155, 215, 40, 40, 155, 100],
            242,
        ),
    ],
)
def test_pytorchs_dialect_draws_as_torchvision_does(transform, levels, next_draw):
    """The expected numbers are torchvision 0.28's."""
    picture = flow.arange(3 * 144).reshape(3, 12, 12).remainder(251).byte()
    with dialect.selected("torch"):
        flow.manual_seed(1)
        random.seed(1)
        assert [int(transform(picture)[0, 3, 4]) for _ in levels] == levels
        assert flow.randint(1000, ()) == next_draw


def test_evaluation_takes_the_middle():
    expected = LARGE.resize((73, 64), Image.Resampling.BILINEAR).crop((8, 4, 64, 60))
    found = T.create_transform(56, normalize=False)(LARGE)
    np.testing.assert_array_equal(found.permute(1, 2, 0), expected)


def test_transforms_are_modules():
    steps = flow.nn.Sequential(v2.ToImage(), v2.ToDtype(flow.float32, scale=True), v2.CenterCrop(2))
    np.testing.assert_allclose(steps(PIXELS), T.ToTensor()(PIXELS[2:4, 4:6]))
    assert repr(steps[2]) == "CenterCrop(size=(2, 2))"


@pytest.mark.parametrize(
    "mix",
    [
        T.MixUp(num_classes=4),
        T.CutMix(num_classes=4),
        *(
            T.Mixup(0.8, 1, bounds, mode=mode, label_smoothing=0, num_classes=4)
            for mode, bounds in [("batch", None), ("pair", (0.2, 0.8)), ("elem", None)]
        ),
    ],
)
def test_labels_are_mixed_as_their_pictures_are(mix):
    flow.manual_seed(0)
    kept = []
    for _ in range(40):
        images, labels = mix(flow.eye(4).view(4, 4, 1, 1).repeat(1, 1, 9, 11), flow.arange(4))
        np.testing.assert_allclose(images.mean((2, 3)), labels, atol=1e-6)
        kept.append(labels[0, 0].item())
    assert min(kept) < 0.6 and max(kept) > 0.8


def test_mixup_smooths_labels_even_when_it_does_not_mix():
    mix = T.Mixup(num_classes=2)
    mix.mixup_enabled = False
    labels = mix(flow.ones(2, 1, 1, 1), flow.arange(2))[1]
    np.testing.assert_allclose(labels, [[0.95, 0.05], [0.05, 0.95]], rtol=1e-6)


@pytest.mark.parametrize("filter", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("height", [4, 11])
def test_a_tensor_resized_to_one_column_keeps_its_rows(filter, height):
    """Pillow is the oracle here, since PyTorch repeats the first row all the way down."""
    planes = np.float32(PIXELS.transpose(2, 0, 1)) / 255
    expected = [Image.fromarray(plane).resize((1, height), filter) for plane in planes]
    found = T.functional.resize(flow.tensor(planes), (height, 1), filter)
    np.testing.assert_allclose(found, np.stack(expected), atol=1e-6)


def test_v2_resizes_bytes_as_bytes():
    img, options = T.PILToTensor()(PICTURE), {"mode": "bicubic", "antialias": True}
    expected = torch.nn.functional.interpolate(torch.tensor(img.numpy())[None], (31, 40), **options)
    whole = {"scale": (1, 1), "ratio": (1.5, 1.5)}
    for kind, extra in (v2.Resize, {}), (v2.RandomResizedCrop, whole):
        found = kind((31, 40), interpolation=T.InterpolationMode.BICUBIC, **extra)(img)
        assert found.dtype is flow.uint8
        np.testing.assert_allclose(found.int(), expected[0].int(), atol=1)
