"""Conversions between dtypes and NumPy's."""

from typing import Any

import numpy as np

from rillflow._core import dtype as _dtype
from rillflow._core.dtype import DType

__all__ = ["convert_numpy_dtype_to_oneflow_dtype", "convert_oneflow_dtype_to_numpy_dtype", "dtypes"]


def dtypes() -> list[DType]:
    """The dtypes that operators compute with."""
    found = (x for x in vars(_dtype).values() if isinstance(x, DType) and not x._storage_only)
    return list(dict.fromkeys(found))


def convert_oneflow_dtype_to_numpy_dtype(oneflow_dtype: DType) -> type:
    """NumPy's type of scalar for a dtype."""
    return np.dtype(_dtype.as_dtype(oneflow_dtype)._numpy).type


def convert_numpy_dtype_to_oneflow_dtype(numpy_dtype: Any) -> DType:
    """The dtype for one of NumPy's."""
    for dtype in dtypes():
        if dtype._numpy == np.dtype(numpy_dtype):
            return dtype
    raise TypeError(f"there is no dtype for NumPy's {np.dtype(numpy_dtype)}")
