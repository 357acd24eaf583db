"""The picture kernels against Pillow, between guard pages, on the harshest of pictures."""

import contextlib
import itertools

import numpy as np
import pytest
import scipy.stats
from PIL import Image, ImageEnhance

import rillflow as flow
from rillflow._backends.cpu.runtime import allocator
from rillflow._codegen import compiler
from rillflow._codegen.target import Target
from rillflow.vision import transforms as T
from rillflow.vision.transforms import _augment, _fixed, _kernels, _noise, _pillow
from tests.backends.guarded import awkward, guarded_memory
from tests.settings import configured

filters = pytest.mark.parametrize("filter", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
at_either_end = pytest.mark.parametrize("at_end", [False, True])


@contextlib.contextmanager
def guarded(at_end):
    def guarded_packed(picture, usual=_pillow.packed_pixels):
        pixels = allocator.empty(picture.size[::-1], np.dtype(np.int32))
        pixels[...] = usual(picture)
        return pixels

    with (
        configured(jit=True, tune_small=True),
        guarded_memory(at_end) as launches,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(_pillow, "packed_pixels", guarded_packed)
        patch.setattr(_fixed, "packed_pixels", guarded_packed)
        yield np.random.default_rng(int(at_end))
    assert launches, "no kernel ran"


def speckles(rng):
    return Image.fromarray(rng.choice(np.uint8([0, 255, 77]), (*awkward(rng, 2), 3)))


@filters
@at_either_end
def test_resizing_gives_pillows_very_pixels(filter, at_end):
    with guarded(at_end) as rng:
        for _ in range(60):
            picture, (height, width) = speckles(rng), awkward(rng, 2)
            expected = picture.resize((width, height), filter)
            np.testing.assert_array_equal(_pillow.resize(picture, height, width, filter), expected)


@pytest.mark.parametrize("size", [(224, 224), (400, 90)])
def test_resizing_a_photographs_size_gives_pillows_very_pixels(size):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8))
    with configured(jit=True):
        found = _pillow.resize(picture, *size[::-1], Image.Resampling.BICUBIC)
    assert found == picture.resize(size)


@at_either_end
def test_a_crop_is_resized_where_it_lies(at_end):
    with guarded(at_end) as rng:
        for picture in (speckles(rng) for _ in range(30)):
            (left, right), (top, bottom) = (
                sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in picture.size
            )
            found = T.functional.resized_crop(
                picture, top, left, bottom - top, right - left, (9, 17)
            )
            assert found == picture.crop((left, top, right, bottom)).resize((17, 9), 2)


def test_pixels_are_read_wherever_pillow_keeps_them(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2100, 2100, 3), np.uint8)
    Image.fromarray(pixels[:9, :7]).save(path := tmp_path / "a.png")
    for picture in Image.open(path), Image.fromarray(pixels[:9, :7]), Image.fromarray(pixels):
        packed, (width, height) = _pillow.packed_pixels(picture), picture.size
        picture.close()  # The pixels must outlive it.
        levels = packed.view(np.uint8).reshape(height, width, 4)[..., :3]
        assert np.array_equal(levels, pixels[:height, :width])


@filters
@at_either_end
def test_warping_is_within_a_level_of_pillow(filter, at_end):
    with guarded(at_end) as rng:
        for moved in [[1], [2], [3], [5], range(6)] * 8:
            picture, matrix = speckles(rng), np.array([1.0, 0, 0, 0, 1, 0])
            matrix[moved] += rng.integers(-9, 10, len(moved)) / 10  # Often just on an edge.
            expected = picture.transform(
                picture.size, 0, tuple(matrix), filter, fillcolor=(1, 2, 3)
            )
            found = _pillow.warp(picture, matrix, filter, (1, 2, 3))
            np.testing.assert_allclose(np.asarray(found, int), expected, atol=1)


@pytest.mark.parametrize("wild", [np.nan, np.inf, -1e300, 2.0**31])
def test_a_wild_map_reads_nothing(wild):
    with guarded(True) as rng:
        found = _pillow.warp(speckles(rng), (1, 0, wild, 0, wild, 0), Image.Resampling.BICUBIC, 7)
    assert found.getcolors()[0][1] == (7, 0, 0) and len(found.getcolors()) == 1


@at_either_end
def test_sharpening_is_within_a_level_of_pillow(at_end):
    with guarded(at_end) as rng:
        for factor in rng.uniform(0, 4, 40):
            expected = ImageEnhance.Sharpness(picture := speckles(rng)).enhance(factor)
            found = np.asarray(_pillow.sharpen(picture, factor), int)
            np.testing.assert_allclose(found, expected, atol=1)


@at_either_end
def test_one_pass_converts_and_normalises(at_end):
    mean, std = (0.1, 0.2, 0.3), (0.5, 1, 2)
    with guarded(at_end) as rng:
        for picture in (speckles(rng) for _ in range(10)):
            levels = np.float32(picture) / 255
            np.testing.assert_array_equal(T.ToTensor()(picture).permute(1, 2, 0), levels)
            found = T.Compose([T.ToTensor(), T.Normalize(mean, std)])(picture)
            np.testing.assert_allclose(found.permute(1, 2, 0), (levels - mean) / std, atol=1e-6)


@at_either_end
@pytest.mark.parametrize("inc", [0, 1])
def test_each_operation_on_packed_pixels_is_pillows(inc, at_end):
    policy = _augment.TimmRandAugment((3,), (9, 8, 7), inc=inc)
    with guarded(at_end) as rng:
        for name, top in itertools.product(policy.OPERATIONS, (1, 2, 40, 256, 256)):
            levels = rng.integers(0, top, (*awkward(rng, 2), 3)) + rng.integers(0, 257 - top, 3)
            picture = Image.fromarray(np.uint8(levels))
            amount = policy.amount(name, picture.size, rng.uniform(0, 1.5), rng.choice((-1, 1)))
            with configured(jit=False):
                expected = _augment.apply(name, picture, amount, 3, policy.fill)
            pixels = _pillow.packed_pixels(picture)
            pixels = _augment._apply_to_packed(name, pixels, amount, 3, policy.fill)
            rounds = name in _augment._ENHANCERS or name not in _augment._ON_PACKED
            found = np.asarray(_pillow.picture_of(pixels), int)
            np.testing.assert_allclose(found, expected, atol=rounds, err_msg=name)


@pytest.mark.parametrize("interpolation", ["bicubic", "nearest", "random"])
def test_joined_steps_give_what_they_give_one_by_one(interpolation):
    whole = T.create_transform(
        (23, 17), True, vflip=0.5, auto_augment="rand-m7-n1-p0.9", interpolation=interpolation
    )
    # Only the fourth step may round otherwise, by a level. The two after it rescale that.
    tolerances = {3: 0, 4: 1, 5: 1.01 / 255, 6: 1.01 / 255 / 0.224}
    with guarded(True) as rng:
        for seed, (length, atol) in itertools.product(range(15), tolerances.items()):
            expected = picture = speckles(rng)
            flow.manual_seed(seed)
            for step in whole.transforms[:length]:
                expected = step(expected)
            flow.manual_seed(seed)
            found = T.Compose(whole.transforms[:length])(picture)
            assert type(found) is type(expected)
            np.testing.assert_allclose(np.asarray(found, float), expected, atol=atol, rtol=0)


def test_subclasses_and_hooks_are_not_joined_away():
    class Corner(T.RandomResizedCrop):
        get_params = staticmethod(lambda *_: (0, 0, 8, 8))

    picture, seen = Image.new("RGB", (90, 90), "white"), []
    picture.paste("black", (0, 0, 8, 8))
    steps = [Corner(70), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(1, 1)]
    assert (T.Compose(steps)(picture) == -1).all()
    for step in steps[1:]:
        step.register_forward_hook(lambda step, *_: seen.append(step))
    assert (T.Compose(steps)(picture) == -1).all() and seen == steps[1:]


@at_either_end
def test_noise_is_standard_normal_and_independent(at_end):
    with guarded(at_end):
        flow.manual_seed(0)
        rows = np.concatenate([_noise.noise((4, 10007)) for _ in range(2)])
        assert np.isfinite(_noise.noise((3, 1, 7))).all()
        flow.manual_seed(0)
        assert np.array_equal(_noise.noise((4, 10007)), rows[:4])
    assert scipy.stats.kstest(rows.ravel(), "norm").pvalue > 0.01
    for values in rows, rows**2:
        np.testing.assert_allclose(np.corrcoef(values), np.eye(8), atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma"),
        Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f"),
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    ],
    ids=lambda target: target.cpu,
)
def test_kernels_compile_for_other_processors(target):
    geometry = _kernels.weigh, _kernels.resample, _kernels.warp(4, 1)
    tones = _kernels.enhance, _kernels.sum_greys, _kernels.look_up, _kernels.normalise
    for kernel in *geometry, *tones, _noise._normals:
        assert "kernel:" in compiler.assembly(kernel.source(target), target)
