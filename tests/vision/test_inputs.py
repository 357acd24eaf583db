"""Bad and unusual input to the operators, the codecs and the transforms of samples."""

import copy
import io
import pickle

import numpy as np
import pytest
from PIL import Image

import rillflow as flow
from rillflow import vision
from rillflow.vision import models, ops, tv_tensors
from rillflow.vision.transforms import v2
from tests.vision.programs import BOXES, PIXELS


def boxes():
    return tv_tensors.BoundingBoxes(BOXES[:1], format="XYXY", canvas_size=(20, 28))


@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool])
def test_regions_must_lie_in_the_batch(pool):
    x = flow.ones(2, 4, 5, 5)
    for row in [-1.0, 0, 0, 2, 2], [2.0, 0, 0, 2, 2], [0, 0, 0, float("nan"), 2]:
        with pytest.raises(IndexError, match="images 0 to 1"):
            pool(x, flow.tensor([row]), 2)
    x[:, :, 4] = float("inf")  # No bin reads it.
    assert (pool(x, flow.tensor([[1.0, 0, 0, 2, 2]]), 2) == 1).all()


def test_regions_are_pooled_in_float32_under_autocast():
    x, regions = flow.randn(1, 2, 20, 28), [flow.tensor(BOXES)]
    with flow.autocast("cpu"):
        pooled = ops.roi_align(x, regions, 2)
    assert flow.equal(pooled, ops.roi_align(x, regions, 2))


def test_only_whole_pictures_in_the_four_formats_are_decoded():
    whole = vision.io.encode_png(flow.tensor(PIXELS[..., :3]).permute(2, 0, 1))
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "TIFF")
    for data in whole[:-99], whole[:0], flow.tensor(np.frombuffer(file.getvalue(), np.uint8)):
        with pytest.raises(RuntimeError, match="decode_image"):
            vision.io.decode_image(data)
    with pytest.raises(RuntimeError, match="not a picture in JPEG"):
        vision.io.decode_jpeg(whole)


def test_a_palette_of_few_colours_is_decoded_in_full():
    """torchvision garbles these."""
    picture = Image.fromarray(PIXELS[..., :3]).quantize(9)
    picture.save(file := io.BytesIO(), "PNG")
    data = flow.tensor(np.frombuffer(file.getvalue(), np.uint8))
    for mode, expected in ("UNCHANGED", picture), ("RGBA", picture.convert("RGBA")):
        decoded = vision.io.decode_png(data, mode).permute(1, 2, 0)
        np.testing.assert_array_equal(decoded, np.atleast_3d(expected))


def test_boxes_follow_their_mask_onto_an_expanded_canvas():
    mask = tv_tensors.Mask(flow.zeros(1, 20, 28))
    mask[:, 3:12, 2:14] = 1
    mask, moved = v2.RandomRotation((30, 30), expand=True)(mask, boxes())
    assert moved.canvas_size == mask.shape[1:]
    np.testing.assert_allclose(moved, ops.masks_to_boxes(mask) + flow.tensor([0, 0, 1, 1]), atol=1)


def test_kinds_survive_copies_but_not_arithmetic():
    for kept in boxes().clone(), copy.deepcopy(boxes()), pickle.loads(pickle.dumps(boxes())):
        assert type(kept) is tv_tensors.BoundingBoxes and kept.canvas_size == (20, 28)
    assert type(boxes() + 1) is flow.Tensor


def test_samples_that_a_transform_cannot_keep_together_are_refused():
    picture = Image.fromarray(PIXELS[..., :3])
    with pytest.raises(ValueError, match="one size"):
        v2.RandomCrop(4)(picture.resize((9, 9)), boxes())
    for step in v2.RandAugment(), v2.FiveCrop(4):
        with pytest.raises(TypeError, match="BoundingBoxes"):
            step(picture, boxes())


def test_one_picture_takes_the_same_kernels_in_both_versions():
    def result(names):
        flow.manual_seed(0)
        steps = [names.RandomResizedCrop(9), names.RandomHorizontalFlip(), names.ToTensor()]
        return names.Compose([*steps, names.Normalize(0.3, 0.7)])(Image.fromarray(PIXELS[..., :3]))

    assert flow.equal(result(v2), result(vision.transforms))


STEPS = """
    CenterCrop(9) ColorJitter(.4,.4,.4,.1) Compose([ToTensor(),RandomErasing(1)]) FiveCrop(9)
    Compose([PILToTensor(),ConvertImageDtype(flow.float32),Normalize(1,2),ToPILImage()]) Pad(2)
    GaussianBlur(3) Grayscale() Lambda(copy.copy) RandAugment() RandomAdjustSharpness(2,1) Resize(9)
    RandomAffine(30) RandomApply([Pad(1)],1) RandomAutocontrast(1) RandomChoice([Pad(1),Pad(2)])
    RandomCrop(25,1,True) RandomEqualize(1) RandomGrayscale(1) RandomHorizontalFlip(1) TenCrop(9)
    RandomInvert(1) RandomOrder([Pad(1),Resize(9)]) RandomPerspective(p=1) RandomPosterize(2,1)
    RandomResizedCrop(9) RandomRotation(30) RandomSolarize(99,1) RandomVerticalFlip(1)
    TrivialAugmentWide()
"""


@pytest.mark.parametrize("step", STEPS.split())
def test_a_picture_in_a_sample_changes_as_under_the_older_class(step):
    def result(names, *inputs):
        flow.manual_seed(0)
        return eval(step, globals() | vars(names))(*inputs)

    picture = Image.fromarray(PIXELS[..., :3])
    changed, label = result(v2, picture, 3)
    assert label == 3
    np.testing.assert_array_equal(changed, result(vision.transforms, picture))


def test_densenet_takes_the_names_of_the_published_files():
    model, other = (models.DenseNet(2, (1, 1), 4) for _ in range(2))
    state = model.state_dict()
    dotted = {
        k.replace("1.norm", "1.norm.").replace("1.conv", "1.conv."): k
        for k in state
        if "layer" in k
    }
    published = {k: x for k, x in state.items() if "layer" not in k}
    other.load_state_dict(published | {old: state[new] for old, new in dotted.items()})
    assert "features.denseblock1.denselayer1.norm.1.weight" in dotted
    assert all(flow.equal(x, state[key]) for key, x in other.state_dict().items())


def test_published_weights_of_detectors_are_refused():
    with pytest.raises(NotImplementedError, match="need torchvision"):
        models.detection.fasterrcnn_resnet50_fpn(weights="DEFAULT")


@pytest.mark.parametrize(
    "step", [v2.Resize(9), v2.Pad(2), v2.RandomRotation((30, 30), expand=True), v2.CenterCrop(30)]
)
def test_a_picture_with_no_objects_has_no_masks(step):
    picture = tv_tensors.Image(flow.zeros(3, 20, 28))
    picture, masks = step(picture, tv_tensors.Mask(flow.zeros(0, 20, 28, dtype=flow.bool)))
    assert type(masks) is tv_tensors.Mask and masks.dtype is flow.bool
    assert masks.shape == (0, *picture.shape[1:])


def test_a_mask_keeps_its_labels_and_follows_an_exact_resize():
    labels = flow.arange(36).view(6, 6) + 2**24
    assert flow.equal(v2.functional.rotate(tv_tensors.Mask(labels), 90), labels.rot90())
    exact = v2.Resize(2, v2.InterpolationMode.NEAREST_EXACT)
    assert flow.equal(exact(tv_tensors.Mask(labels)), labels[1::3, 1::3])


def test_five_crops_are_of_pictures_and_reach_a_lambda_together():
    picture = tv_tensors.Image(flow.zeros(3, 20, 28))
    assert {type(x) for x in v2.functional.ten_crop(picture, 2)} == {tv_tensors.Image}
    with pytest.raises(TypeError, match="expected a picture"):
        v2.functional.five_crop(boxes(), 1)
    assert v2.Compose([v2.FiveCrop(4), v2.Lambda(flow.stack)])(picture).shape == (5, 3, 4, 4)
