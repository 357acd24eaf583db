"""Writing a model in a form that other compilers and devices run."""

from rillflow.export._capture.decisions import CaptureError
from rillflow.export._capture.dims import Dim, dims
from rillflow.export._onnx.program import OnnxProgram, onnx
from rillflow.export._tosa.program import TosaProgram, tosa

__all__ = ["CaptureError", "Dim", "OnnxProgram", "TosaProgram", "dims", "onnx", "tosa"]
