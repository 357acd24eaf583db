"""The named tuples that operators return, by the operators' names. Several share one type.

>>> isinstance(flow.ones(2).max(0), flow.return_types.max)
True
"""

from rillflow._ops.linalg import (
    cholesky,
    determinant,
    eigen,
    ldl,
    least_squares,
    lu,
    systems,
    triangular,
)
from rillflow._ops.linalg.qr import QR, Reflectors
from rillflow._ops.linalg.svd import SVD, USV
from rillflow._ops.pointwise.floats import MantissaAndExponent
from rillflow._ops.reduce import extremes, histograms, reduction

__all__ = [
    "aminmax", "cummax", "cummin", "frexp", "geqrf", "histogram", "histogramdd", "kthvalue",
    "linalg_cholesky_ex", "linalg_eig", "linalg_eigh", "linalg_inv_ex", "linalg_ldl_factor",
    "linalg_ldl_factor_ex", "linalg_lstsq", "linalg_lu", "linalg_lu_factor", "linalg_lu_factor_ex",
    "linalg_qr", "linalg_slogdet", "linalg_solve_ex", "linalg_svd", "lu_unpack", "max", "median",
    "min", "mode", "nanmedian", "qr", "slogdet", "sort", "svd", "topk", "triangular_solve",
]  # fmt: skip

cummax = cummin = kthvalue = max = median = min = reduction.ValuesAndIndices
mode = nanmedian = sort = topk = reduction.ValuesAndIndices
aminmax = extremes.MinAndMax
frexp = MantissaAndExponent
geqrf = Reflectors
histogram = histograms.Histogram
histogramdd = histograms.JointHistogram
linalg_cholesky_ex = cholesky.CholeskyAndStatus
linalg_eig = linalg_eigh = eigen.Eigen
linalg_inv_ex = systems.InverseAndStatus
linalg_ldl_factor = ldl.PackedLD
linalg_ldl_factor_ex = ldl.PackedLDAndStatus
linalg_lstsq = least_squares.LeastSquares
linalg_lu = lu_unpack = lu.PLU
linalg_lu_factor = lu.PackedLU
linalg_lu_factor_ex = lu.PackedLUAndStatus
linalg_qr = qr = QR
linalg_slogdet = slogdet = determinant.SignAndLogarithm
linalg_solve_ex = systems.SolutionAndStatus
linalg_svd = SVD
svd = USV
triangular_solve = triangular.TriangularSolution

for _type in map(globals().__getitem__, __all__):  # PyTorch's types count their fields so.
    _type.n_fields = _type.n_sequence_fields = len(_type._fields)
