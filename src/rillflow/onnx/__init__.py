"""Exporting to ONNX with PyTorch's arguments. `export.onnx` is the shorter way."""

from rillflow.export._onnx.program import OnnxProgram as ONNXProgram
from rillflow.onnx._export import OperatorExportTypes, TrainingMode, export, is_in_onnx_export

__all__ = ["ONNXProgram", "OperatorExportTypes", "TrainingMode", "export", "is_in_onnx_export"]
