"""`rillflow.amp`, with an NVIDIA GPU as its device. Without one, these warn and stay off."""

from rillflow._core.dtype import float16
from rillflow.amp._by_device import forms_for

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

autocast, GradScaler, custom_fwd, custom_bwd = forms_for("cuda", float16)
