from tests.table import T, call, given, indices, layer, op, refused

ENTRIES, STARTS = given([1, 4, 0, 4, 2, 3]), given([0, 2, 2, 5])

op(
    "F.embedding",
    call(indices(2, 3, below=5), T(5, 4)),
    call(ENTRIES, T(5, 3), padding_idx=-1),
    call(given([1, 4, 1], "int32"), T(5, 3), max_norm=2.0, norm_type=1.0),
    call(ENTRIES, T(5, 3, grad=False), scale_grad_by_freq=True, sparse=True),
    refused("index 5 is out of range", given([5]), T(5, 3)),
    refused("index -1 is out of range", given([-1]), T(5, 3)),
    refused("input must be", T(2), T(5, 3)),
    refused("padding_idx must name one of the 5 rows", ENTRIES, T(5, 3), 5),
)
op(
    "F.embedding_bag",
    *(call(ENTRIES, T(5, 3), STARTS, mode=mode) for mode in ("mean", "sum", "max")),
    *(call(indices(3, 2, below=3), T(3, 2), mode=mode, padding_idx=0) for mode in ("mean", "max")),
    call(ENTRIES, T(5, 3), STARTS, mode="sum", per_sample_weights=T(6), padding_idx=4),
    call(ENTRIES, T(5, 3, grad=False), given([0, 2, 6]), 1.5, include_last_offset=True),
    refused("offsets must start at 0, got 1", ENTRIES, T(5, 3), given([1, 2])),
    refused("exceed the input's length, 6; got 7", ENTRIES, T(5, 3), given([0, 7])),
    refused("offsets must say", ENTRIES, T(5, 3)),
    refused("needs mode 'sum'", ENTRIES, T(5, 3), STARTS, per_sample_weights=T(6)),
)
layer(
    "Embedding",
    call(5, 3).on(indices(2, 3, below=5)),
    call(5, 3, padding_idx=4, max_norm=0.5).on(ENTRIES),
    refused("padding_idx must name", 5, 3, padding_idx=-6).on(ENTRIES),
)
layer(
    "EmbeddingBag",
    call(5, 3).on(ENTRIES, STARTS),
    call(5, 3, mode="sum", padding_idx=1).on(indices(2, 3, below=5), per_sample_weights=T(2, 3)),
    call(5, 3, mode="max", include_last_offset=True).on(ENTRIES, given([0, 2, 6])),
)
