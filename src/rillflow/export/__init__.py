"""Writing a model in a form that runs without its source, here or on other runtimes."""

from rillflow.export._capture.decisions import CaptureError
from rillflow.export._capture.dims import Dim, dims
from rillflow.export._onnx.program import OnnxProgram, onnx
from rillflow.export._saved.exported import ExportedProgram, export, load, save
from rillflow.export._tosa.program import TosaProgram, tosa

__all__ = [
    "CaptureError", "Dim", "ExportedProgram", "OnnxProgram", "TosaProgram", "dims", "export",
    "load", "onnx", "save", "tosa",
]  # fmt: skip
