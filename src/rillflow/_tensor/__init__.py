"""What tensors do besides computing: construction, printing, protocols and interop."""

from rillflow import _lazy, _ops

_lazy.import_all(__name__)
