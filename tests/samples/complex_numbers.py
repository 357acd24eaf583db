from tests.table import T, call, given, op, refused

Z = T(3, 4, dtype="complex128")

op("view_as_real view_as_real_copy imag", call(Z), refused("complex", T(3)))
op("Tensor.imag", call(Z))
op(
    "view_as_complex view_as_complex_copy",
    call(T(3, 2)),
    refused("size 2 and stride 1", T(2, 3)),
    lacks=("float16",),
    differs=dict.fromkeys(
        ("empty-first", "refusals"), "PyTorch gives an empty NumPy array's tensor strides of 0"
    ),
)
op("real Tensor.real conj_physical resolve_conj", call(T(3, 4)), call(Z))
op("conj", call(Z), call(T(3)), differs={"memory": "PyTorch defers the conjugation to a view"})
op("is_conj", call(Z))
op("angle", call(T(3, 4)), call(Z), call(given([-0.0, 0.0], grad=False)))
op(
    "complex polar",
    call(T(3, 4, low=0.5), T(4)),
    refused("one dtype", T(3), T(3, dtype="float64")),
    lacks=("float16",),
)
