import numpy as np

import rillflow as flow
from tests.table import T, call, op, refused, tested_apart

op(
    "tensor",
    call([[1, 2.5], [3, 4]]),
    call(3, dtype=flow.float64, requires_grad=True),
    call(np.arange(3), device="cpu"),
    call(T(2, 3, grad=False)),
    refused("must be rectangular", [[1], [2, 3]]),
    refused("does not fit in rillflow.int8", [300], dtype=flow.int8),
)
op("as_tensor", call(T(2, 3)), call(T(2), dtype=flow.float64), call([1, 2], dtype=flow.int16))
op("Tensor.new_tensor", call(T(2), [[1, 0]]), call(T(2), 1.5, dtype=flow.float64))
op("Tensor.tolist", call(T(2, 3)), call(T()), reads_values=True)
op("Tensor.item", call(T(1, 1)), refused("exactly one element", T(2)), reads_values=True)
tested_apart(
    "from_numpy to_dlpack from_dlpack Tensor.numpy Tensor.apply_ Tensor.map_ Tensor.data_ptr",
    "tensor/test_interop.py",
)
tested_apart("set_printoptions", "tensor/test_printing.py")
