"""Tensor buffers, and the layers that take pictures."""

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow import nn
from tests.ofrecord.datasets import pixels


def buffer(*arrays):
    return flow.tensor_to_tensor_buffer(flow.tensor(np.stack(arrays)), 3)


def resize(array, size, interpolation):
    dtype, channels = flow.tensor(array).dtype, array.shape[2]
    layer = nn.image.Resize(size, channels=channels, dtype=dtype, interpolation_type=interpolation)
    return layer(buffer(array))[0][0].numpy()


def test_a_buffer_holds_copies():
    x = flow.arange(24.0).view(2, 3, 4).requires_grad_()
    for dims in range(3):
        batch = flow.tensor_to_tensor_buffer(x, dims)
        batch.numpy()[0][...] = -1
        back = flow.tensor_buffer_to_tensor(batch, flow.float32, x.shape[3 - dims :])
        assert batch.shape == x.shape[: 3 - dims] and flow.equal(back, x)
    x.data.zero_()
    assert batch.numpy()[1][0, 0] == 12
    ragged = flow.gen_tensor_buffer([2], [[2], [1, 3]], [1, 2], flow.int32)
    tensors = flow.tensor_buffer_to_list_of_tensors(ragged, [[2], [3]], [flow.int32] * 2)
    assert [x.tolist() for x in tensors] == [[1, 1], [2, 2, 2]]


def test_a_graph_makes_buffers_of_its_arguments_and_weights():
    weight = nn.Parameter(flow.ones(1))

    def mirrored(x, codes):
        flipped = nn.image.flip()(flow.tensor_to_tensor_buffer(x * weight, 3), codes)
        again = flow.tensor_buffer_to_tensor(flipped, flow.float32, (2, 2, 1)) + 1
        return nn.image.batch_align((2, 3, 1), flow.uint8, 1)(
            flow.tensor_to_tensor_buffer(again, 3)
        )

    graph, x = nn.Graph.trace(mirrored), flow.arange(4.0).view(1, 2, 2, 1)
    assert graph(x, flow.tensor([1])).flatten().tolist() == [2, 1, 0, 4, 3, 0]
    weight.data.fill_(2)
    assert graph(x, flow.tensor([2])).flatten().tolist() == [5, 7, 0, 1, 3, 0]


@pytest.mark.parametrize("size", [(5, 4), (31, 20), (3, 17), (1, 1), (14, 9)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_interpolation_is_pytorchs_without_antialiasing(size, mode):
    image, name = pixels(0), mode.replace("nearest", "nearest_neighbor")
    planes = torch.tensor(image).permute(2, 0, 1)[None].double()
    expected = torch.nn.functional.interpolate(planes, size[::-1], mode=mode)[0].permute(1, 2, 0)
    np.testing.assert_allclose(resize(image.astype("f"), size, name), expected, atol=1e-3)
    np.testing.assert_allclose(resize(image, size, name), expected.clamp(0, 255), atol=0.99)


@pytest.mark.parametrize("mode", ["area", "auto"])
@pytest.mark.parametrize(("width", "height"), [(5, 4), (7, 3), (1, 1), (13, 9)])
def test_shrinking_averages_areas(width, height, mode):
    image = pixels(0).astype("f")
    fine = image.repeat(height, 0).repeat(width, 1).reshape(height, 9, width, 14, 3)
    np.testing.assert_allclose(resize(image, (width, height), mode), fine.mean((1, 3)), rtol=1e-5)


FROM_OPENCV = [
    ("bilinear", (5, 3), [40, 31, 58, 106, 155, 233, 128, 95, 80, 149, 222, 213, 117, 41, 129]),
    ("bilinear", (11, 1), [246, 207, 140, 131, 141, 95, 49, 75, 102, 135, 155]),
    ("area", (3, 2), [87, 85, 139, 211, 97, 103]),
    ("area", (5, 3), [57, 41, 65, 108, 148, 226, 129, 94, 78, 145, 222, 206, 112, 37, 130]),
    ("area", (7, 2), [126, 60, 89, 85, 89, 146, 127, 230, 197, 174, 97, 28, 54, 175]),
    ("bicubic", (5, 3), [35, 25, 55, 105, 156, 255, 118, 93, 71, 152, 222, 224, 115, 20, 131]),
]


@pytest.mark.parametrize(("mode", "size", "expected"), FROM_OPENCV)
def test_bytes_are_opencvs(mode, size, expected):
    image = (np.arange(24) ** 2 * 7 % 256).astype(np.uint8).reshape(4, 6, 1)
    assert resize(image, size, mode).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"target_size": 5}, [[12, 5], [5, 50]]),  # 12.5 is rounded to even.
        ({"resize_shorter": 5, "max_size": 20}, [[12, 5], [2, 20]]),
        ({"target_size": 4, "resize_side": "longer"}, [[4, 2], [1, 4]]),
        ({"target_size": 10, "resize_side": "longer", "min_size": 3}, [[10, 4], [3, 30]]),
    ],
)
def test_keeping_the_aspect_ratio(options, sizes):
    batch = flow.gen_tensor_buffer([2], [[4, 10, 1], [20, 2, 1]], [3, 4])
    images, scales, found = nn.image.Resize(keep_aspect_ratio=True, **options)(batch)
    assert found.tolist() == sizes == [[x.shape[1], x.shape[0]] for x in images.numpy()]
    np.testing.assert_allclose(scales, np.divide(sizes, [[10, 4], [2, 20]]), rtol=1e-6)
    assert (found.dtype, images.numpy()[0].dtype) == (flow.int32, np.float32)


def test_a_fixed_size_gives_bytes_by_default():
    batch = flow.gen_tensor_buffer([2], [[4, 10, 1], [1, 1, 1]], [300, 1.6])
    old = nn.image.Resize(resize_x=5, resize_y=1, color_space="gray", interp_type="Linear")
    images, scales, sizes = old(batch)
    assert images.dtype is flow.uint8 and images[..., 0].tolist() == [[[255] * 5], [[2] * 5]]
    assert (scales.tolist(), sizes) == ([[0.5, 0.25], [5, 1]], None)


def test_flip_and_normalize():
    x = pixels(0)
    flipped = nn.image.flip()(buffer(x, x, x, x), flow.arange(4)).numpy()
    np.testing.assert_array_equal(flipped, [x, x[:, ::-1], x[::-1], x[::-1, ::-1]])
    (normal,) = nn.image.normalize([2, 4, 8], 100)(buffer(x)).numpy()
    np.testing.assert_array_equal(normal, np.float32((x - 100.0) / [2, 4, 8]), strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("as_input", [buffer, lambda *xs: flow.tensor(np.stack(xs))])
def test_crop_mirror_normalize(layout, as_input):
    x, mean, std = pixels(0), [1, 2, 3], [7, 8, 9]
    layer = nn.CropMirrorNormalize("RGB", layout, 4, 5, 0.5, 1.0, mean, std)
    result = layer(as_input(x, x), flow.tensor([0, 1], dtype=flow.int8))
    expected = (np.stack([x[2:6, 9:], x[2:6, 9:][:, ::-1]]) - np.array(mean)) / std
    assert result.is_contiguous() and result.dtype is flow.float32
    planar = result if layout == "NCHW" else result.permute(0, 3, 1, 2)
    np.testing.assert_allclose(planar, expected.transpose(0, 3, 1, 2), rtol=1e-6)


def test_oneflows_variable_chooses_the_layout(monkeypatch):
    monkeypatch.setenv("ONEFLOW_ENABLE_NHWC", "1")
    x = flow.tensor(pixels(0))[None]
    assert flow.equal(nn.CropMirrorNormalize(output_dtype=flow.float16)(x), x.half())


def test_coin_flips():
    coin = nn.CoinFlip(4000, 1, 0.25)
    first = coin()
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert flow.equal(first, nn.CoinFlip(4000, 1, 0.25)()) and not flow.equal(first, coin())
    assert not nn.CoinFlip(4000, probability=0)().any()


ONE, BYTES = buffer(pixels(0)), flow.tensor(pixels(0))[None]
Finish, Resize = nn.CropMirrorNormalize, nn.image.Resize


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: flow.tensor_to_tensor_buffer(BYTES, 4), "from 0 to 3"),
        (lambda: flow.tensor_buffer_to_tensor(ONE, flow.int8, (9, 14, 3)), "but is uint8"),
        (lambda: flow.tensor_buffer_to_tensor(ONE, flow.uint8, (14, 9, 3)), "but is uint8 of"),
        (lambda: flow.tensor_buffer_to_list_of_tensors(ONE, [], []), "each of the 1"),
        (lambda: flow.gen_tensor_buffer([2], [[1]], [1]), "each element"),
        (lambda: Resize(5), "width, height"),
        (lambda: Resize((5, 0)), "positive"),
        (lambda: Resize((5, 5), max_size=9), "need keep_aspect_ratio"),
        (lambda: Resize(5, max_size=4, keep_aspect_ratio=True), "min_size to max_size"),
        (lambda: Resize((5, 5), channels=1)(ONE), "1 channels"),
        (lambda: Resize((5, 5))(BYTES), "a tensor buffer, not Tensor"),
        (lambda: Resize((5, 5))(buffer(np.ones((2, 2, 3)))), "got float64"),
        (lambda: nn.image.decode(flow.int32), "dtype must be"),
        (lambda: nn.image.decode()(buffer(np.ones((1, 1, 1)))), "uint8 or int8"),
        (lambda: nn.image.flip()(ONE, flow.tensor([4])), "got 4"),
        (lambda: nn.image.flip()(ONE, flow.tensor([1, 1])), "must have shape"),
        (lambda: nn.image.normalize([1, 1], [0])(ONE), "each of 3 channels"),
        (lambda: nn.image.batch_align((9, 14, 3), flow.uint8, 2)(ONE), "does not fit"),
        (lambda: nn.CoinFlip(probability=2), "from 0 to 1"),
        (lambda: Finish(std=0), "std not 0"),
        (lambda: Finish()(ONE), "needs crop_h and crop_w"),
        (lambda: Finish(crop_h=10)(BYTES), "does not fit"),
        (lambda: Finish("GRAY")(BYTES), "needs 1 channels"),
        (lambda: Finish()(BYTES.float()), "must be rillflow.uint8"),
        (lambda: Finish()(BYTES, flow.ones(2)), "mirror must have shape"),
        (lambda: nn.OFRecordImageDecoder("x", "HSV"), "color_space"),
        (lambda: nn.OFRecordImageDecoderRandomCrop("x", random_area=[0.5, 2]), "random_area"),
    ],
)
def test_refusals(call, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=rf"^[\w.]+: .*{words}"):
        call()
