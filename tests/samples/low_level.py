from tests.table import T, call, given, op, refused

IMAGES, GRID = T(2, 2, 3, 4), T(2, 1, 2, 2, low=-1.5, high=1.5)
ROWS = given([[3, 0], [1, 3]])

op("embedding", call(T(4, 2), ROWS), call(T(4, 2), ROWS, 1, False))
op(
    "grid_sampler grid_sampler_2d",
    call(IMAGES, GRID, 0, 0, False),
    call(IMAGES, GRID, 0, 2, True),
    call(IMAGES, GRID, 1, 1, True),
)
op(
    "grid_sampler_3d",
    call(T(2, 2, 3, 2, 4), T(2, 1, 2, 2, 3, low=-1.5, high=1.5), 0, 1, False),
    refused("input must have 5 dimensions", IMAGES, GRID, 0, 0, False),
)
