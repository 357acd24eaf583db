"""The GPU's own kernels, one family to a file. Importing this registers them."""

from rillflow._backends.cuda.kernels import (
    attention,
    batch_norm,
    checks,
    convolution,
    elementwise,
    fused_attention,
    group_norm,
    indexing,
    losses,
    movement,
    products,
    random,
    reduction,
    resampling,
    row_norms,
    scans,
    searching,
    softmax,
    sorting,
    windows,
)
