"""What PyTorch's side needs before it can import the libraries."""

import importlib.util
import sys
from operator import attrgetter
from unittest import mock


def prepare(field):
    if field == "timm_models" and not importlib.util.find_spec("torchvision"):
        import_timm_without_torchvision()


def import_timm_without_torchvision():
    """timm imports torchvision, but not for its models."""
    vision = mock.MagicMock()
    vision.ops.misc.FrozenBatchNorm2d = vision.transforms.ToTensor = type("Unused", (), {})
    paths = "datasets", "ops.misc", "transforms", "transforms.functional"
    modules = {f"torchvision.{path}": attrgetter(path)(vision) for path in paths}
    sys.modules.update(modules := modules | {"torchvision": vision})
    importlib.import_module("timm")
    for name in modules:
        del sys.modules[name]
