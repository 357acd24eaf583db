"""torchvision's own Python, and ultralytics. `../test_torchvision.py` has the compiled parts."""

import os
from functools import partial

import numpy as np
import torch
from PIL import Image

from ._inputs import filled, normal, with_gradients

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


def classifier(name, *shape):
    from torchvision import models

    model = filled(models.get_model(name, num_classes=3))
    return with_gradients(model, model(normal(1, 3, *shape)))


def segmenter():
    from torchvision.models import segmentation

    model = filled(segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=2))
    return with_gradients(model, model(normal(1, 3, 48, 48))["out"])


def augmentation():
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    size = {"canvas_size": (48, 64)}
    sample = {
        "picture": tv_tensors.Image(v2.functional.to_image(PIXELS) / 255),
        "mask": tv_tensors.Mask(PIXELS[..., 0] // 64),
        "boxes": tv_tensors.BoundingBoxes([[9.0, 8, 40, 30]], format="XYXY", **size),
        "points": tv_tensors.KeyPoints([[20.0, 9], [31, 30]], **size),
        "labels": torch.tensor([1]),
    }
    mixed = v2.AugMix()(
        sample["picture"]
    )  # Bytes would truncate a sum's last bit to a whole level.
    steps = [
        v2.RandomPhotometricDistort(p=1),
        v2.RandomZoomOut(p=1, side_range=(1, 1.5)),
        v2.RandomIoUCrop(),
        v2.ScaleJitter((40, 40), (0.8, 1.2)),
        v2.RandomHorizontalFlip(1),
        v2.ConvertBoundingBoxFormat("CXCYWH"),
    ]
    policies = v2.AutoAugment(), v2.RandAugment()
    picture = Image.fromarray(PIXELS)
    augmented = {type(x).__name__: np.array(x(picture)) for x in policies}
    return v2.Compose(steps)(sample) | augmented | {"AugMix": mixed}


def folder():
    from torchvision import datasets, transforms

    for number in range(6):
        os.makedirs(f"data/{number % 2}", exist_ok=True)
        Image.fromarray(np.roll(PIXELS, number)).save(f"data/{number % 2}/{number}.png")
    steps = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    data = datasets.ImageFolder("data", steps)
    pictures, labels = zip(*torch.utils.data.DataLoader(data, 2, True, num_workers=2), strict=True)
    return {"pictures": torch.cat(pictures), "labels": torch.cat(labels)}


def _yolo(name):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=os.getcwd())
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    model = YOLO(name)
    filled(model.model)
    return model


def yolo_predictions():
    model = _yolo("yolo11n.yaml")
    boxes = model.predict(PIXELS, imgsz=64, conf=0.01, device="cpu", verbose=False)[0].boxes
    return {"confidences": boxes.conf[:10], "outputs": model.model(normal(1, 3, 64, 64))[0]}


def yolo_loss():
    model = _yolo("yolo11n.yaml").model
    from ultralytics.cfg import get_cfg

    model.args = get_cfg()
    model.model[-1].training = True  # The batch norms keep their statistics.
    batch = {
        "img": normal(2, 3, 64, 64).sigmoid(),
        "batch_idx": torch.tensor([0.0, 1.0]),
        "cls": torch.ones(2, 1),
        "bboxes": torch.tensor([[0.5, 0.5, 0.6, 0.7], [0.4, 0.6, 0.5, 0.3]]),
    }
    return with_gradients(model, model(batch)[0].log())


SLOW = {
    "efficientnet_v2": partial(classifier, "efficientnet_v2_s", 32, 32),
    "swin_v2": partial(classifier, "swin_v2_t", 32, 32),
    "video_resnet": partial(classifier, "r2plus1d_18", 2, 16, 16),
    **{x.__name__: x for x in (segmenter, augmentation, folder, yolo_predictions, yolo_loss)},
}
