from tests.table import T, call, op, tested_apart

op("Tensor.to_dense", call(T(2, 3)))
tested_apart(
    """
    sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_compressed_tensor spmm hspmm smm
    sspaddmm sparse.mm sparse.addmm sparse.sampled_addmm sparse.sum sparse.softmax
    sparse.log_softmax sparse.spdiags sparse.from_scipy sparse.to_scipy Tensor.coalesce
    Tensor.is_coalesced Tensor.indices Tensor.values Tensor.crow_indices Tensor.col_indices
    Tensor.ccol_indices Tensor.row_indices Tensor.sparse_dim Tensor.dense_dim Tensor.sparse_mask
    Tensor.to_sparse Tensor.to_sparse_coo Tensor.to_sparse_csr Tensor.to_sparse_csc
    """,
    "transforms/test_sparse.py",
)
