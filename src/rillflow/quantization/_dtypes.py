"""PyTorch's names for quantized weights. They describe layers: no `Tensor` has such a dtype."""

from __future__ import annotations

from dataclasses import dataclass

from rillflow._core.annotations import Tensor
from rillflow._core.dialect import qualified
from rillflow._core.dtype import float32, float64, int64
from rillflow._core.spec import Size


class _Constant:
    """A name at the top level, which pickles as that name."""

    __module__ = "rillflow"

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return qualified(self._name)

    def __reduce__(self) -> str:
        return self._name


class _QuantizedDType(_Constant):
    __module__ = "rillflow"
    itemsize, is_floating_point, is_complex = 1, False, False


qint8, quint8 = _QuantizedDType("qint8"), _QuantizedDType("quint8")
per_tensor_affine = _Constant("per_tensor_affine")
per_channel_affine = _Constant("per_channel_affine")
per_channel_affine_float_qparams = _Constant("per_channel_affine_float_qparams")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A copy of a layer's weight, to look at. Each value is `(level - zero point) * scale`."""

    _levels: Tensor
    _scales: Tensor
    _zero_points: Tensor
    _scheme: _Constant
    dtype: _QuantizedDType
    is_quantized = True

    @property
    def shape(self) -> Size:
        """The matrix's shape."""
        return self._levels.shape

    def size(self, dim: int | None = None) -> Size | int:
        """The shape, or one of its sizes."""
        return self.shape if dim is None else self._levels.size(dim)

    def numel(self) -> int:
        """The number of weights."""
        return self._levels.numel()

    def element_size(self) -> int:
        """The bytes of a level."""
        return 1

    def int_repr(self) -> Tensor:
        """The levels."""
        return self._levels.clone()

    def dequantize(self) -> Tensor:
        """The values, in float32."""
        return (self._levels.to(float32) - self._zero_points[:, None]) * self._scales[:, None]

    def qscheme(self) -> _Constant:
        """Whether the matrix has one scale, or one for each row."""
        return self._scheme

    def _check_scheme(self, name: str, per_tensor: bool) -> None:
        if (self._scheme is per_tensor_affine) != per_tensor:
            wanted = "one scale" if per_tensor else "a scale for each row"
            raise RuntimeError(f"{name}: the weight must have {wanted}, but is {self._scheme}")

    def q_scale(self) -> float:
        """The one scale."""
        self._check_scheme("q_scale", per_tensor=True)
        return float(self._scales[0])

    def q_zero_point(self) -> int:
        """The one zero point."""
        self._check_scheme("q_zero_point", per_tensor=True)
        return int(self._zero_points[0])

    def q_per_channel_scales(self) -> Tensor:
        """Each row's scale."""
        self._check_scheme("q_per_channel_scales", per_tensor=False)
        return self._scales.to(float64 if self.dtype is qint8 else float32, copy=True)

    def q_per_channel_zero_points(self) -> Tensor:
        """Each row's zero point."""
        self._check_scheme("q_per_channel_zero_points", per_tensor=False)
        return self._zero_points.to(int64 if self.dtype is qint8 else float32, copy=True)

    def q_per_channel_axis(self) -> int:
        """The dimension that scales go along."""
        self._check_scheme("q_per_channel_axis", per_tensor=False)
        return 0

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.dequantize()}, dtype={self.dtype}, scheme={self._scheme})"
