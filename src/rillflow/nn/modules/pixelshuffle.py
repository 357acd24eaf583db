"""Layers that trade channels for pixels, or shuffle them."""

from __future__ import annotations

from collections.abc import Callable

from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.operator import Form, operator
from rillflow._ops.nn.shuffling import channels_to_pixels, positive_int
from rillflow.nn import functional as F
from rillflow.nn.modules._layer import Layer, Stateless

__all__ = ["ChannelShuffle", "PixelShuffle", "PixelUnshuffle"]

# Published in no namespace: this only puts the layer's name on its errors.
_shuffle: Callable[..., Tensor] = operator(Form(0), name="PixelShuffle")(channels_to_pixels)


class PixelShuffle(Layer):
    """Makes blocks of pixels out of channels; see `functional.pixel_shuffle`.

    As in OneFlow, the height and the width may each have a factor of their own instead.

    >>> nn.PixelShuffle(h_upscale_factor=2, w_upscale_factor=3)(flow.ones(1, 12, 5, 5)).shape
    rillflow.Size([1, 2, 10, 15])
    """

    # PyTorch's pickles have neither.
    h_upscale_factor: int | None = None
    w_upscale_factor: int | None = None

    def __init__(
        self,
        upscale_factor: int | None = None,
        h_upscale_factor: int | None = None,
        w_upscale_factor: int | None = None,
    ) -> None:
        super().__init__()
        name, factors = self._get_name(), (upscale_factor, h_upscale_factor, w_upscale_factor)
        if [f is None for f in factors] not in ([False, True, True], [True, False, False]):
            raise ValueError(
                f"{name}: give upscale_factor, or else both h_upscale_factor and w_upscale_factor"
            )
        checked = [f if f is None else positive_int(f"{name}: a factor", f) for f in factors]
        self.upscale_factor, self.h_upscale_factor, self.w_upscale_factor = checked

    def forward(self, input: Tensor) -> Tensor:
        factors = self.h_upscale_factor, self.w_upscale_factor
        return _shuffle(input, *(self.upscale_factor or factor for factor in factors))


class PixelUnshuffle(Stateless):
    """Makes channels out of blocks of pixels; see `functional.pixel_unshuffle`."""

    _function, _arguments = F.pixel_unshuffle, ("downscale_factor",)

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        name = f"{self._get_name()}: downscale_factor"
        self.downscale_factor = positive_int(name, downscale_factor)


class ChannelShuffle(Stateless):
    """Interleaves groups of channels; see `functional.channel_shuffle`."""

    _function, _arguments = F.channel_shuffle, ("groups",)

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = positive_int(f"{self._get_name()}: groups", groups)
