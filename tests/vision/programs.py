"""Programs on torchvision's names, and the few numbers that sum up each of their results.

`programs.json` has these numbers from torchvision 0.29.1, with its compiled parts. To write it
anew, run this file with the Python of `make bench-loader`.
"""

import io
import json
import struct
import warnings
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

REFERENCES = Path(__file__).with_name("programs.json")
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 28, 4), np.uint8)
BOXES = [[2.0, 3, 14, 12], [3, 4, 16, 13], [15, 9, 27, 19], [0, 0, 10, 1], [0, 0, 3, 1]]


def normal(torch, *shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))


def with_gradients(torch, function, *inputs):
    output = function(*(x.requires_grad_() for x in inputs))
    gradients = torch.autograd.grad(output, inputs, normal(torch, *output.shape, seed=9))
    return [output, *gradients]


def regions(torch, vision):
    """Some reach outside the picture, and some are smaller than a pixel."""
    rng, ops, found = np.random.default_rng(0), vision.ops, {}
    corners = rng.uniform(-6, 20, (20, 2))
    rois = np.c_[rng.integers(0, 2, 20), corners, corners + rng.uniform(0.1, 22, (20, 2))]
    rois[:8, 1:] = rois[:8, 1:].round() + np.array([0, 0, 1, 1])  # Halves, after the scale.
    rois = torch.tensor(rois, dtype=torch.float32)
    calls = [("roi_align", n, aligned) for n in (-1, 2) for aligned in (False, True)]
    for name, *options in [*calls, ("ps_roi_align", -1), ("ps_roi_align", 2), ("roi_pool",)]:
        found[f"{name}{options}"] = with_gradients(
            torch,
            lambda x: getattr(ops, name)(x, rois, (2, 3), 0.5, *options),  # noqa: B023
            normal(torch, 2, 12, 9, 11).round(decimals=1),
        )
    # At the last row and column, torchvision's gradient is not that of its result.
    inside, x = [torch.tensor(BOXES)[:2], torch.tensor(BOXES)[3:]], normal(torch, 2, 12, 9, 11)
    found["ps_roi_pool"] = ops.ps_roi_pool(x, rois, (2, 3), 0.5)
    found["inside"] = with_gradients(torch, lambda x: ops.ps_roi_pool(x, inside, 2, 0.5), x)
    return found | {"none": with_gradients(torch, lambda x: ops.roi_align(x, rois[:0], 2), x)}


def deformable(torch, vision):
    shapes = (2, 4, 6, 7), (2, 24, 2, 6), (4, 2, 3, 2), (4,), (2, 12, 2, 6)
    inputs = [normal(torch, *shape, seed=i) for i, shape in enumerate(shapes)]
    convolve = vision.ops.deform_conv2d
    return {"all": with_gradients(torch, lambda *x: convolve(*x[:4], (2, 1), mask=x[4]), *inputs)}


def boxes(torch, vision):
    ops, corners, scores = vision.ops, torch.tensor(BOXES), torch.tensor([0.5, 0.9, 0.1, 0.7, 0.6])
    overlaps = "box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"
    masks = normal(torch, 3, 5, 6) > torch.tensor([1, 1.5, 9]).view(3, 1, 1)
    return {name: getattr(ops, name)(corners[:2], corners) for name in overlaps} | {
        "nms": [ops.nms(corners, scores, threshold) for threshold in (0.3, 0.5, 0.9)],
        "batched": ops.batched_nms(corners, scores, torch.tensor([0, 1, 1, 2, 2]), 0.2),
        "formats": [ops.box_convert(corners, *x) for x in [("xywh", "cxcywh"), ("cxcywh", "xyxy")]],
        "small": [ops.remove_small_boxes(corners, 9), ops.clip_boxes_to_image(corners, (9, 15))],
        "masks": ops.masks_to_boxes(masks),
        "focal": ops.sigmoid_focal_loss(normal(torch, 5), scores, 0.4, 1.5, "sum"),
    }


def rotated(torch, vision):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.uniform(0, 9, (24, 2)), rng.uniform(1, 9, (24, 2)), rng.uniform(-200, 200, 24)]
    rows[:12] = rows[:12].round()
    rows[:12, 4] = rng.integers(-2, 3, 12) * 90  # Edges coincide.
    rows = torch.tensor(rows, dtype=torch.float32)
    return {"iou": vision.ops.box_iou(rows, rows[6:18], "cxcywhr")}


def _deep_png(channels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = (PIXELS[..., :channels].astype(int) * 251).astype(">u2")
    header = struct.pack(">IIBBBBB", 28, 20, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


def _saved(picture, format, **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pictures(torch, vision):
    def decoded(data, *modes):
        vector = torch.tensor(np.frombuffer(data, np.uint8))
        return [vision.io.decode_image(vector, mode, True) for mode in ("UNCHANGED", *modes)]

    picture, found, every = Image.fromarray(PIXELS), {}, ("GRAY", "GRAY_ALPHA", "RGB", "RGBA")
    palette = Image.fromarray(PIXELS[..., 0])
    palette.putpalette(PIXELS.tobytes()[:768])
    for channels, mode in enumerate(["L", "LA", "RGB", "RGBA"], 1):
        found[f"png {mode}"] = decoded(_saved(picture.convert(mode), "PNG"), *every)
        found[f"deep {mode}"] = decoded(_deep_png(channels), *every)
    for mode in "L", "RGB", "CMYK":
        found[f"jpeg {mode}"] = decoded(_saved(picture.convert(mode), "JPEG"), "GRAY", "RGB")
    for orientation in range(2, 9):
        (exif := Image.Exif())[274] = orientation
        found[f"exif {orientation}"] = decoded(_saved(picture, "PNG", exif=exif))
    planes = torch.tensor(PIXELS[..., :3]).permute(2, 0, 1)
    return found | {
        "palette": decoded(_saved(palette, "PNG"), "GRAY", "RGB"),
        "webp": decoded(_saved(picture, "WEBP", lossless=True, exact=True), "RGB"),
        "gif": decoded(_saved(palette, "GIF", transparency=int(PIXELS[0, 0, 0]))),
        "frames": decoded(
            _saved(palette, "GIF", save_all=True, append_images=[palette.rotate(180)])
        ),
        "encoded": [
            vision.io.decode_jpeg(vision.io.encode_jpeg(planes, 60)),
            vision.io.decode_png(vision.io.encode_png(planes[:1])),
        ],
    }


STEPS = [
    "Resize(14)", "CenterCrop((11, 30))", "Pad([1, 2, 3, 4], {Mask: 7, 'others': 1})",
    "RandomHorizontalFlip(1)", "RandomVerticalFlip(1)", "RandomCrop(22, 3)",
    "RandomCrop((24, 12), pad_if_needed=True)", "RandomResizedCrop(12)", "RandomRotation(40)",
    "RandomAffine(20, (0.1, 0.2), (0.8, 1.2), 9)",
    "RandomPerspective(p=1)", "RandomInvert(1)", "RandomErasing(1)", "ToPureTensor()",
    "Compose([ToDtype(torch.float32, True), ColorJitter(0.4, 0.4), GaussianBlur(3)])",
    "RandomApply([ToDtype({Mask: torch.int64, Image: torch.float32, 'others': None}),"
    " Normalize([9], [2])], 1)",
]  # fmt: skip


def samples(torch, vision):
    kinds, found = vision.tv_tensors, {}
    names = {**vars(vision.transforms.v2), **vars(kinds), "torch": torch}
    for step in STEPS:
        torch.manual_seed(0)
        planes = torch.tensor(PIXELS).permute(2, 0, 1)
        target = {
            "mask": kinds.Mask(planes[3] // 64),
            "corners": kinds.BoundingBoxes(BOXES, format="XYXY", canvas_size=(20, 28)),
            "sizes": kinds.BoundingBoxes([[4.0, 5, 9, 7]], format="xywh", canvas_size=(20, 28)),
            "labels": torch.arange(5),
        }
        picture, target = eval(step, names)(kinds.Image(planes[:3] / 255), target)
        parts = [picture, *target.values()]
        about = [(type(x).__name__, tuple(getattr(x, "canvas_size", ()))) for x in parts]
        found[step] = [*parts, repr(about)]
    return found


def drawing(torch, vision):
    batch, grid = normal(torch, 5, 1, 4, 6), vision.utils.make_grid
    vision.utils.save_image(batch, file := io.BytesIO(), "PNG", normalize=True)
    canvas, colours = torch.tensor(PIXELS[..., :3]).permute(2, 0, 1), ["red", (0, 9, 200)] * 3
    picture, label = vision.datasets.FakeData(9, (3, 6, 8), random_offset=2)[4]
    return {
        "grids": [grid(batch, 2, 1, pad_value=3), grid(list(batch), 8, 0, True, None, True)],
        "lone": grid(batch[0, 0], normalize=True, value_range=(-1, 1)),
        "saved": np.asarray(Image.open(file)),
        "boxes": vision.utils.draw_bounding_boxes(canvas, torch.tensor(BOXES), None, colours, True),
        "fake": [np.asarray(picture), np.array(label)],
    }


def _layout(model):
    frozen = [name for name, x in model.named_parameters() if not x.requires_grad]
    shapes = [(name, tuple(x.shape)) for name, x in model.state_dict().items()]
    return str(zlib.crc32(repr((shapes, frozen)).encode()))


def classifier(name, torch, vision):
    """A seed gives the same weights, and then the same dropout."""
    model = vision.models.get_model(name, num_classes=4)
    output = model(normal(torch, 2, 3, 64, 64))
    return {"layout": _layout(model), "output": output}


CLASSIFIERS = [
    "alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "mobilenet_v3_small",
    "regnet_y_400mf", "shufflenet_v2_x0_5", "squeezenet1_1", "vgg11_bn",
]  # fmt: skip
VARIANTS = [
    "convnext_base", "convnext_large", "convnext_small", "densenet161", "densenet169",
    "densenet201", "efficientnet_b1", "efficientnet_b2", "efficientnet_b3", "efficientnet_b4",
    "mobilenet_v3_large", "regnet_y_1_6gf", "regnet_y_3_2gf", "regnet_y_800mf",
    "shufflenet_v2_x1_0", "shufflenet_v2_x1_5", "shufflenet_v2_x2_0", "squeezenet1_0", "vgg11",
    "vgg13", "vgg13_bn", "vgg16", "vgg16_bn", "vgg19", "vgg19_bn",
]  # fmt: skip


def variants(torch, vision):
    found = {}
    for name in VARIANTS:
        with torch.device("cpu" if "regnet" in name else "meta"):  # torchvision's reads values.
            found[name] = _layout(vision.models.get_model(name))
    return found


def segmenter(torch, vision):
    model = vision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    return {"layout": _layout(model), "output": model(normal(torch, 2, 3, 48, 64))["out"]}


def detector(name, torch, vision):
    sizes = {"rpn_post_nms_top_n_train": 40, "rpn_post_nms_top_n_test": 20, "max_size": 120}
    model = getattr(vision.models.detection, name)(
        weights_backbone=None, num_classes=3, min_size=80, box_detections_per_img=6, **sizes
    ).double()  # In float32, fifty batch norms over a few pixels magnify every rounding.
    images = [normal(torch, 3, *size).double().sigmoid() for size in [(20, 28), (30, 22)]]
    corners, labels = torch.tensor(BOXES[:3]).double(), torch.tensor([1, 2, 1])
    losses = model(images, [{"boxes": corners[:n], "labels": labels[:n]} for n in (3, 0)])
    sum(losses.values()).backward()
    model.eval().backbone.train()  # Untrained statistics would let the features die away.
    return losses | {
        "layout": _layout(model),
        "gradient": model.backbone.fpn.inner_blocks[0][0].bias.grad,
        "found": [x[key] for x in model(images) for key in ("boxes", "labels", "scores")],
    }


DETECTORS = "fasterrcnn_mobilenet_v3_large_320_fpn", "fasterrcnn_resnet50_fpn"
COMPILED = {x.__name__: x for x in (regions, deformable, rotated, pictures)}
QUICK = {x.__name__: x for x in (regions, deformable, boxes, pictures, samples, drawing)}
SLOW = {x.__name__: x for x in (variants, segmenter)}
SLOW |= {name: partial(classifier, name) for name in CLASSIFIERS}
SLOW |= {name: partial(detector, name) for name in DETECTORS}


def summary(value):
    """The dtype and shape; the root mean square, and projections that are about as large."""
    if isinstance(value, str):
        return [value]
    array = value if isinstance(value, np.ndarray) else value.detach().numpy()
    values = array.astype(float).ravel()
    waves = np.cos(np.arange(values.size) ** 2 * np.array([[1.0], [2]]))
    numbers = np.array([np.linalg.norm(values), *waves @ values]) / max(values.size, 1) ** 0.5
    return [f"{array.dtype}{list(array.shape)}", *(float(f"{x:.6g}") for x in numbers)]


def results(program, torch, vision):
    """Each result's summary, by a name."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torchvision")  # Of its own future.
        found = program(torch, vision)
    listed = {key: x if isinstance(x, list) else [x] for key, x in found.items()}
    return {key: [summary(x) for x in values] for key, values in listed.items()}


if __name__ == "__main__":
    import torch
    import torchvision
    import torchvision.transforms.v2

    lines = [
        f"  {json.dumps(f'{name}: {key}')}: {json.dumps(value)}"
        for name, program in (COMPILED | QUICK | SLOW).items()
        for key, value in results(program, torch, torchvision).items()
    ]
    REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
