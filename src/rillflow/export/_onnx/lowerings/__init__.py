"""How each primitive is written in ONNX's operators. Importing a module fills `table.LOWERINGS`."""

from rillflow.export._onnx.lowerings import (
    images,
    indexing,
    layers,
    pointwise,
    recurrence,
    reductions,
    shaping,
)
