from tests.table import T, call, op, tested_apart

op("Tensor.to_dense", call(T(2, 3)))
tested_apart(
    "Tensor.coalesce Tensor.is_coalesced Tensor.indices Tensor.values", "transforms/test_sparse.py"
)
