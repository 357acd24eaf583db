"""What PyTorch's side needs before it can import the libraries."""

import importlib.util
import sys
from operator import attrgetter
from unittest import mock


def prepare(field):
    if field == "audio_libraries":
        import_torchaudio_without_its_libraries()
    if importlib.util.find_spec("torchvision"):
        import_torchvision_without_its_libraries()
    elif field == "timm_models":
        import_timm_without_torchvision()


def import_torchvision_without_its_libraries():
    """They do not load beside PyTorch's CPU build. Of their operators, libraries call `nms`."""
    with mock.patch("torch.library.register_fake"):
        import torchvision

    def nms(boxes, scores, iou_threshold):
        kept, rest = [], scores.argsort(descending=True, stable=True)
        while len(rest):
            kept.append(best := rest[:1])
            rest = rest[1:][
                ~(torchvision.ops.box_iou(boxes[best], boxes[rest[1:]])[0] > iou_threshold)
            ]
        return rest.new_tensor([int(x) for x in kept])

    if not torchvision.extension._has_ops():
        torchvision.ops.nms = torchvision.ops.boxes.nms = nms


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


def import_torchaudio_without_its_libraries():
    """They need PyTorch's CUDA build. If it finds none, it filters with loops in Python."""
    with mock.patch("pathlib.Path.glob", return_value=[]):
        filtering = importlib.import_module("torchaudio").functional.filtering
    loop = filtering._lfilter_core_loop  # It overwrites its input, which the compiled one does not.
    filtering._lfilter_core_loop = lambda signal, *rest: loop(signal.clone(), *rest)
