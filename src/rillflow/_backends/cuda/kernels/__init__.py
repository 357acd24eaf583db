"""The GPU's own kernels, one family to a file. Importing this registers them."""

from rillflow._backends.cuda.kernels import (
    attention,
    checks,
    convolution,
    elementwise,
    fused_attention,
    indexing,
    movement,
    products,
    random,
    resampling,
    searching,
    sorting,
    windows,
)
