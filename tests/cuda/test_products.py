"""Products by cuBLAS: layouts, padding, and the precision that the switches allow."""

import itertools
import re

import pytest

import rillflow as flow
from rillflow._backends.cuda import cublas, launcher
from tests.cuda import headers
from tests.settings import configured

F = flow.nn.functional
ERRORS = {flow.float64: 1e-13, flow.float32: 2e-6, flow.float16: 6e-4, flow.bfloat16: 5e-3}


def error(actual, exact):
    return ((actual.cpu().double() - exact).norm() / exact.norm()).item()


def test_the_bindings_agree_with_the_headers():
    names = "cublasLt.h", "cublas_api.h", "library_types.h", "driver_types.h"
    headers.check_module(cublas, ("CUBLAS", "CUDA_"), *names)
    headers.check_module(launcher, "CU_", "cuda.h")
    fields = re.search(r"\{([^{]*)\} cublasLtMatmulHeuristicResult_t", headers.text(*names))[1]
    assert re.findall(r"(\w+)(?:\[4\])?;", fields) == [
        x for x, _ in cublas.HeuristicResult._fields_
    ]


LAYOUTS = [
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: F.pad(x, (1, 2))[..., 1:-2],
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
    lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("dtype", ERRORS, ids=str)
def test_matrices_lie_in_any_way(dtype):
    for batch, m, k, n in [((2, 3), 5, 7, 4), ((), 1, 8, 16), ((2,), 6, 1, 1)]:
        a, b = flow.randn(*batch, m, k).to(dtype), flow.randn(*batch, k, n).to(dtype)
        lefts, rights = ([lay(x.cuda()) for lay in LAYOUTS] for x in (a, b))
        for x, y in itertools.product(lefts, rights):
            assert error(x @ y, a.double() @ b.double()) < ERRORS[dtype]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("dtype", ERRORS, ids=str)
@pytest.mark.parametrize("sizes", [(129, 259, 257), (128, 256, 264), (3, 9, 1)], ids=str)
def test_a_layer_and_its_gradients(dtype, sizes):
    rows, inputs, outputs = sizes
    shapes = (2, rows, inputs), (outputs, inputs), (outputs,), (2, rows, outputs)
    given = [flow.randn(shape).to(dtype) for shape in shapes]

    def results(*tensors):
        *leaves, g = [x.requires_grad_() for x in tensors]
        y = F.linear(*leaves)
        return y, *flow.autograd.grad(y, leaves, g)

    exact = results(*(x.double().clone() for x in given))
    for ours, theirs in zip(results(*(x.cuda() for x in given)), exact, strict=True):
        assert error(ours, theirs) < ERRORS[dtype]


@pytest.mark.usefixtures("gpu")
def test_tf32_is_used_only_where_it_is_allowed():
    a, b, switch = flow.randn(257, 300), flow.randn(300, 259), flow.backends.cuda.matmul

    def lost():
        return max(error(a.cuda() @ b.cuda(), a.double() @ b.double()) for _ in range(7))

    assert lost() < 2e-6 and not switch.allow_tf32
    with configured(matmul_precision="highest"):
        switch.allow_tf32 = True
        assert (flow.get_float32_matmul_precision(), switch.fp32_precision) == ("high", "tf32")
        assert 2e-5 < lost() < 1e-3
        flow.set_float32_matmul_precision("highest")
        assert lost() < 2e-6 and not switch.allow_tf32
        with pytest.raises(AttributeError, match="allow_tf23"):
            switch.allow_tf23 = True


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("status", [7, 8, 15])
def test_a_product_that_cublas_refuses_is_computed_otherwise(monkeypatch, status):
    name = "cublasLtMatmulAlgoGetHeuristic"
    monkeypatch.setattr(cublas._lt, name, lambda *arguments: cublas._fail(name, status))
    a, b = flow.randn(3, status), flow.randn(status, 13)
    assert error(a.cuda() @ b.cuda(), a.double() @ b.double()) < 2e-6
