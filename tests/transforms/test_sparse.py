"""Sparse tensors in each layout, against the dense ones that they stand for and against PyTorch."""

import copy
import io
import pickle
import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch

import rillflow as flow
from rillflow.testing import assert_close
from tests.scenarios import agrees, assert_same, leaf, values
from tests.settings import configured, threads

LAYOUTS = ["coo", "coalesced", "csr", "csc"]
PLACES = [[2, 0, 2, 3, 0, 2], [1, 4, 1, 0, 2, 3]]
in_each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def matrix(fw, layout, entries, places=PLACES, shape=(4, 5)):
    """One place has two entries, and one row has none."""
    x = fw.sparse_coo_tensor(fw.tensor(places), entries, (*shape, *entries.shape[1:]))
    return (
        x
        if layout == "coo"
        else x.coalesce()
        if layout == "coalesced"
        else (getattr(x.coalesce(), f"to_sparse_{layout}")())
    )


def parts(x):
    """All that a tensor shows, in dense tensors."""
    layout = str(x.layout).partition(".")[2]
    names = {
        "strided": "to_dense",
        "sparse_coo": "_indices _values is_coalesced",
        "sparse_csr": "crow_indices col_indices values",
        "sparse_csc": "ccol_indices row_indices values",
    }[layout]
    shown = [getattr(x.detach(), name)() for name in f"{names} sparse_dim dense_dim".split()]
    return layout, x.is_sparse, x.is_sparse_csr, x.shape, x.detach().to_dense(), shown


def dense_twin(entries, places=PLACES):
    zeros = entries.new_zeros(4, 5, *entries.shape[1:])
    return zeros.index_put(tuple(flow.tensor(places)), entries, accumulate=True)


OTHER_PLACES = [[0, 1, 2, 3, 3, 3], [2, 2, 1, 4, 4, 0]]
EXPRESSIONS = """
    a | a.clone() | a.t() | a.mT.mT | a.transpose(0, 1).t() | -a | a.conj() | a * 2.5 | 2 * a / 3
    a * w[0, 0] | a / w[0, 0] | a * w | w[0] * a | a * b | a * a | a + b | a - b | a + a
    a.add(b, alpha=-2) | w + a | a - w | w[0] - a | a.abs() | a.sin() | a.tanh() | a**2 | a.expm1()
    a.clone().mul_(3).add_(b) | a.clone().sin_() | a.clone().t_() | (w * 1).sub_(a)
    a.clone().zero_() | b.clone().copy_(a) | a.sum() | a.sum(0) | a.sum(1, keepdim=True)
    a.sum((0, 1), True) | a.mean() | a.norm() | a @ w.T | w.T @ a | a @ w[0] | w[:, 0] @ a
    a @ b.t() | a.t().mm(w) | a.mv(w[1]) | flow.spmm(a, w.T) | flow.addmm(w[0, :4], a, w.T)
    w[:, :4].addmm(a, w.T, beta=2, alpha=3) | F.linear(w, a, w[0, :4]) | F.linear(a, w, w[0, :4])
    F.linear(w.view(2, 2, 5), a) | flow.stack([a, a * 2]).bmm(flow.stack([w, -w]).mT)
    a @ flow.stack([w, w * w]).mT | a[2] | a[1] | a[2, 1] | a[:, 4] | a[1:3] | a[:, ::2]
    a.narrow_copy(1, 1, 3) | a[None] | a.index_select(0, flow.tensor([2, 0, 2])) | a[:, [-1, 1]]
    flow.cat([a, b]) | flow.cat([b, a], 1) | a.unsqueeze(2)
    a.to_sparse_csc().to_sparse_csr().to_sparse_coo() | flow.zeros_like(a) + w
"""


@in_each_layout
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("expression", re.split(r" \| |\n +", EXPRESSIONS.strip()))
def test_values_and_two_derivatives_are_the_dense_ones(expression, dtype, layout):
    def run(make):
        inputs = [
            leaf(flow, *shape, seed=i, dtype=dtype) for i, shape in enumerate([(6,), (6,), (4, 5)])
        ]
        names = {"a": make(inputs[0], PLACES), "b": make(inputs[1], OTHER_PLACES), "w": inputs[2]}
        found = [eval(expression, {"flow": flow, "F": flow.nn.functional, **names}).to_dense()]
        current = found
        for _ in range(2):
            total = sum((x + 0.5).cos().real.sum() for x in (*current, inputs[2]))
            current = flow.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
            found += current
        return found

    assert_close(run(lambda *x: matrix(flow, layout, *x)), run(dense_twin))


@in_each_layout
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "int8"])
def test_other_dtypes(layout, dtype):
    entries, w = (
        (values(flow, *shape) * 4).round().to(getattr(flow, dtype)) for shape in [(6,), (5, 3)]
    )

    def run(a):
        results = a @ w, a @ a.t(), a.sum(), a.sum(1), a * a, a.abs(), a.bool(), a * 0.5, a != 0
        return [x.to_dense() for x in results]

    assert_close(run(matrix(flow, layout, entries)), run(dense_twin(entries)))


@in_each_layout
@agrees
def test_parts(fw, layout):
    a = matrix(fw, layout, values(fw, 6))
    return parts(a), a._nnz(), parts(a.t()), parts(a.float() * 2), parts(fw.zeros_like(a))


@pytest.mark.parametrize(
    "call",
    [
        "x.to_sparse()", "x.to_sparse(1)", "x.to_sparse(2)", "x[0, 0, 0].to_sparse()",
        "x[0].to_sparse_csr()", "x.to_sparse_csr()", "x.to_sparse_csc()", "x.to_sparse_csr(1)",
        "x[0].to_sparse(layout=fw.sparse_csc)", "x.to_sparse_csr().to_sparse()",
        "x.to_sparse_csr().transpose(1, 2)", "x[0].to_sparse_csr().to_sparse_csc()",
        "x[:, :0].to_sparse()", "(x > 0).to_sparse_coo()", "x.sparse_mask((x > 0).to_sparse())",
        "fw.zeros(2, 3, layout=fw.sparse_coo)", "fw.sparse_coo_tensor(size=(2, 3))",
        "fw.sparse_coo_tensor([[0, 3]], [[1, 2], [3, 4]])", "fw.sparse_coo_tensor([[]], [], (2,))",
        "fw.sparse_coo_tensor([[1]], [2], dtype=fw.float64)",
        "fw.sparse_csr_tensor([0, 1, 3], [4, 0, 1], [1.0, 2, 3])",
        "fw.sparse_csc_tensor([[0, 1], [0, 1]], [[2], [0]], [[1], [2]], (2, 3, 1))",
        "fw.sparse_compressed_tensor(i.int(), i[1:].int(), x[0, 0, :1], layout=fw.sparse_csr)",
        "fw.sparse.DoubleTensor(i[None], x[0, 0, :2], fw.Size([3]))",
        "fw.sparse.spdiags(x[0], fw.tensor([0, -1, 2]), (3, 4), fw.sparse_csr)",
        "fw.sparse.sum(x.to_sparse(), (0, 2))", "fw.sparse.sum(x.to_sparse(2), 2)",
        "fw.sparse.sum(x.to_sparse(1), 0)", "fw.sparse.sum(x.to_sparse(), dtype=fw.float32)",
        "fw.sparse.softmax(x.to_sparse(), 2)", "fw.sparse.log_softmax(x.to_sparse(2), 0)",
        "fw.sparse.softmax(x.to_sparse(1), -1)", "fw.hspmm(x[0].to_sparse(), x[1].T).coalesce()",
        "fw.smm(x[0].to_sparse(), x[1].T).coalesce()",
        "fw.sspaddmm(x[0, :, :3].to_sparse(), x[0].to_sparse(), x[1].T, beta=2).coalesce()",
        "fw.sparse.sampled_addmm(x[0].to_sparse_csr(), x[:, :, 1:], x.exp(), beta=2, alpha=3)",
    ],
)  # fmt: skip
@agrees
def test_calls(fw, call):
    x = values(fw, 2, 3, 4) * fw.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]])
    return parts(eval(call, {"fw": fw, "x": x, "i": fw.arange(2)}))


@pytest.mark.parametrize(
    ("layout", "call"),
    [
        ("coalesced", "fw.sparse.mm(a, w.T)"), ("csr", "fw.sparse.mm(a, w.T)"),
        ("coalesced", "fw.mm(a, w.T)"), ("coalesced", "w.T @ a"), ("coalesced", "a.t().mm(w)"),
        ("coalesced", "fw.sparse.addmm(w[0, :4], a, w.T, beta=2, alpha=3)"),
        ("coalesced", "a.values() * w[0]"), ("csr", "a.values() * w[0]"), ("coalesced", "w + a"),
        ("coalesced", "a.to_dense() * w"),
        ("coalesced", "fw.sparse.softmax(a, 1).values() * w[0]"),
        ("coalesced", "fw.sparse.sum(a, 0).values() * w[0]"),
        ("coalesced", "fw.sparse.mm(a, w.to_sparse().t()).values()"),
        ("csr", "fw.sparse.sampled_addmm(a, w[:, :4], w, beta=2).values()"),
        *(("csr", f"fw.sparse.mm(a, w.T, {way!r})") for way in ("sum", "mean", "amax", "amin")),
    ],
)  # fmt: skip
@agrees
def test_a_sparse_leafs_gradient(fw, layout, call):
    a, w = matrix(fw, layout, values(fw, 6)).requires_grad_(), leaf(fw, 4, 5)
    for _ in range(2):
        (y := eval(call, {"fw": fw, "a": a, "w": w})).sin().sum().backward()
    return y, a.grad.layout, a.grad.to_dense(), w.grad


def test_gradients_pass_through_to_sparse():
    x, w = (values(flow, 3, 3).relu().requires_grad_() for _ in range(2))
    (whole,), (masked,) = (
        flow.autograd.grad(mm(x.to_sparse(), w).sum(), x) for mm in (flow.mm, flow.sparse.mm)
    )
    assert_close(flow.autograd.grad(x.to_sparse().to_dense(masked_grad=False), x, w)[0], w)
    assert_close([whole, masked], [w.sum(1).expand(3, 3), w.sum(1) * (x != 0)])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("coo([[0, 5]], [1, 2], (5,))", "dimension 0 must be from 0 to 4, got 5"),
        ("coo([[0], [-1]], [1], (2, 2))", "dimension 1 must be from 0 to 1, got -1"),
        ("coo([[0.5]], [1], (2,))", "must be whole"),
        ("coo([0, 1], [1, 2])", "indices must have 2 dimensions"),
        ("coo([[0, 1]], [1])", "values must have shape"),
        ("coo([[0]], [1], (2, 2))", "size must be 1 sparse sizes"),
        ("coo([[1, 0]], [1, 2], is_coalesced=True)", "must be in order"),
        ("csr([0, 2, 1, 2], [0, 1], [1, 2])", "crow_indices must rise from 0 to .* 2; got 1"),
        ("csr([1, 2], [0, 1], [1, 2])", "must rise from 0"),
        ("csr([0, 3], [0, 1], [1, 2])", "must rise from 0"),
        ("csr([0, 1], [2], [1], (1, 2))", "col_indices must be from 0 to 1, got 2"),
        ("csr([0, 1], [0], [1], (2, 2))", r"those of size \(1, 2\)"),
        ("csr([], [], [])", "must not be empty"),
        ("csr([0, 2], [1, 0], [1, 2], check_invariants=True)", "must be in order"),
        ("flow.tensor([[[1]], [[0]]]).to_sparse_csr()", "equally many entries"),
        ("flow.ones(2).to_sparse_csr()", "cannot have 1 sparse dimensions"),
        ("a.to_sparse(layout=flow.sparse_bsr)", "layout must be one of"),
        ("a @ flow.ones(3, 2)", "cannot be multiplied"),
        ("a @ flow.ones(2, 2).double()", "dtype"),
        ("flow.eye(2).to_sparse(1) @ flow.eye(2)", "no dense dimensions"),
        ("a.cos()", "would not stay zeros"),
        ("a**0", "would not stay zeros"),
        ("a.softmax(0)", "to_dense"),
        ("a.add_(flow.eye(2))", "cannot be written into a sparse"),
        ("a.view(4)", "to_dense"),
        ("a.crow_indices()", "must have the layout"),
        ("a.requires_grad_().mul_(2)", "leaf"),
        ("(a.requires_grad_() * 2).values().mul_(2)", "cannot be modified"),
        ("flow.vmap(flow.neg)(a)", "cannot be mapped"),
    ],
)
def test_refusals(call, reason):
    names = {"coo": flow.sparse_coo_tensor, "csr": flow.sparse_csr_tensor}
    with pytest.raises(RuntimeError, match=reason):
        eval(call, {"flow": flow, "a": flow.eye(2).to_sparse(), **names})


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("bad", [-1, 2, 2**62])
@pytest.mark.parametrize(
    "part", ["_indices()[0]", "_indices()[1]", "crow_indices()", "col_indices()"]
)
def test_an_index_that_is_spoiled_later_is_an_error(part, bad, jit):
    a = flow.eye(2).to_sparse(layout=flow.sparse_coo if part[0] == "_" else flow.sparse_csr)
    eval(f"a.{part}")[0] = bad
    for use in lambda: a @ flow.eye(2), lambda: flow.sparse.sampled_addmm(a, *[flow.eye(2)] * 2):
        with configured(jit=jit), pytest.raises((IndexError, RuntimeError), match=str(bad)):
            use()


@agrees
def test_parts_share_memory(fw):
    entries = values(fw, 3)
    a = fw.sparse_csr_tensor(fw.tensor([0, 1, 3]), fw.tensor([1, 0, 1]), entries, (2, 3))
    kept, turned = a.clone(), a.t()
    entries.add_(1), a.mul_(2), a.values()[0].neg_(), a.col_indices()[0].fill_(2)
    return entries, a.to_dense(), turned.to_dense(), kept.to_dense()


def test_rows_of_a_compressed_matrix_may_be_unsorted_and_repeat():
    entries = leaf(flow, 3)
    with flow.sparse.check_sparse_tensor_invariants(False):
        a = flow.sparse_csr_tensor([0, 3], [1, 0, 1], entries)
    expected = flow.stack([entries[1], entries[0] + entries[2]])[None]
    results = [x.square().to_dense() for x in (a, expected)]
    assert_close(*([y, *flow.autograd.grad(y.sum(), entries)] for y in results))
    with flow.sparse.check_sparse_tensor_invariants(), pytest.raises(RuntimeError, match="order"):
        flow.sparse_csr_tensor([0, 2], [1, 1], [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("features", [1, 7, 32, 67])
def test_large_products_whatever_the_threads(features, dtype, is_sorted):
    rng, shape = np.random.default_rng(features), (1001, 777)
    places = (rng.random((2, 40_000)) ** 3 * np.c_[list(shape)]).astype(int)
    theirs = scipy.sparse.coo_array(
        (rng.standard_normal(40_000).astype(dtype), tuple(places)), shape
    )
    theirs = theirs.tocsr() if is_sorted else theirs
    w, seed = (rng.standard_normal((n, features)).astype(dtype) for n in reversed(shape))

    def run():
        a, dense = (
            flow.sparse.from_scipy(theirs).requires_grad_(),
            flow.tensor(w, requires_grad=True),
        )
        (y := flow.sparse.mm(a, dense)).backward(flow.tensor(seed))
        return [y.numpy(), dense.grad.numpy(), a.grad.to_dense().numpy()]

    with threads(1):
        alone = run()
    with threads(3):
        assert_close(run(), alone, rtol=0, atol=0)
    expected = [theirs @ w, theirs.T @ seed, seed @ w.T * (theirs.toarray() != 0)]
    assert_close(alone, expected, rtol=1e-4, atol=1e-3)


def test_memory_follows_the_entries():
    nodes, rng = 1_000_000, np.random.default_rng(0)
    weights, x = leaf(flow, 1000), values(flow, nodes, 1).requires_grad_()
    tracemalloc.start()
    a = flow.sparse_coo_tensor(rng.integers(nodes, size=(2, 1000)), weights, (nodes, nodes))
    a = flow.sparse.softmax(a + a.t(), 1).to_sparse_csr()
    (a @ (a.t() * 2 @ x) + flow.sparse.sum(a @ a)).square().sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * nodes and weights.grad.shape == (1000,) and x.grad.any()


@in_each_layout
def test_copies_and_files(layout):
    ours, theirs = (matrix(fw, layout, values(fw, 6, 2)) for fw in (flow, torch))
    for copied in copy.deepcopy(ours), copy.copy(ours), pickle.loads(pickle.dumps(ours)):
        assert_same(parts(copied), parts(theirs))
    for writer, x in (flow, ours), (torch, theirs):
        writer.save({"plain": x, "weight": writer.nn.Parameter(x)}, file := io.BytesIO())
        for reader in flow, torch:
            loaded = reader.load(io.BytesIO(file.getvalue()))
            assert_same([parts(y) for y in loaded.values()], [parts(theirs)] * 2)
            assert loaded["weight"].requires_grad


def test_a_file_with_a_bad_index_is_refused():
    (a := flow.eye(2).to_sparse())._indices()[0, 0] = 9
    flow.save(a, file := io.BytesIO())
    with pytest.raises(Exception, match="must be from 0 to 1, got 9"):
        flow.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("format", ["coo", "csr", "csc", "lil", "bsr"])
def test_scipy(format):
    theirs = scipy.sparse.coo_array((np.arange(1.0, 7), PLACES), (4, 5)).asformat(format)
    back = flow.sparse.to_scipy(ours := flow.sparse.from_scipy(theirs))
    assert back.format == (format if format[0] == "c" else "coo")
    assert_close([ours.to_dense().numpy(), back.toarray()], [theirs.toarray()] * 2)


@agrees
def test_a_module_with_sparse_state(fw):
    def build(seed):
        module = fw.nn.Module()
        module.weight = fw.nn.Parameter(matrix(fw, "coalesced", values(fw, 6, seed=seed).float()))
        module.register_buffer("graph", matrix(fw, "coo", values(fw, 6, seed=seed).float()))
        return module.double()

    module = build(0)
    module.load_state_dict(build(1).state_dict())
    optimizer = fw.optim.SGD(module.parameters(), 0.1, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        fw.sparse.mm(module.weight, module.graph.t() @ values(fw, 4, 2)).sin().sum().backward()
        optimizer.step()
    return module.weight.detach().to_dense(), module.weight.is_sparse


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian", "vmap", "compile", "graph"])
def test_transformations_through_the_values(name, layout):
    def transformed(function):
        if name == "graph":
            return type("Graph", (flow.nn.Graph,), {"build": lambda self, *x: function(*x)})()
        if name == "vmap":
            return lambda *x: flow.vmap(function)(*(flow.stack([y, y * y]) for y in x))
        return (
            flow.compile(function)
            if name == "compile"
            else getattr(flow.func, name)(function, (0, 1))
        )

    def sparse(entries, w):
        if layout == "coo":
            return (matrix(flow, layout, entries) @ w.sin()).tanh()
        a = flow.sparse_csr_tensor(
            [0, 2, 2, 5, 6], [4, 2, 1, 1, 3, 0], entries[[1, 4, 0, 2, 5, 3]], (4, 5)
        )
        return (a @ w.sin()).tanh()

    point = values(flow, 6), values(flow, 5, 2)
    expected = transformed(lambda entries, w: (dense_twin(entries) @ w.sin()).tanh())(*point)
    assert_close(transformed(sparse)(*point), expected)


@in_each_layout
def test_gradcheck_varies_the_entries(layout):
    a, w = matrix(flow, layout, values(flow, 6)).requires_grad_(), leaf(flow, 5, 2)
    assert flow.autograd.gradcheck(flow.sparse.mm, (a, w), masked=True)
    assert not flow.autograd.gradcheck(lambda a: a * a.detach(), a, raise_exception=False)


@in_each_layout
def test_printing(layout):
    ours, theirs = (matrix(fw, layout, values(fw, 6)) for fw in (flow, torch))
    assert repr(ours).replace("rillflow", "torch").split() == repr(theirs).split()


MIXED = {
    "dense + mapped": lambda x, shared, dense: dense + x,
    "shared + mapped": lambda x, shared, dense: (shared + x).to_dense(),
    "shared @ mapped": lambda x, shared, dense: shared @ x.to_dense().T,
    "unmasked": lambda x, shared, dense: x.to_dense(masked_grad=False) * dense,
    "in place": lambda x, shared, dense: flow.zeros_like(x).add_(shared).add_(x).to_dense(),
}


@in_each_layout
@pytest.mark.parametrize("name", MIXED)
def test_backward_after_vmap_keeps_the_examples_values_apart(layout, name):
    batch, dense = leaf(flow, 3, 6), leaf(flow, 4, 5)
    shared = matrix(flow, layout, values(flow, 6, seed=1)).requires_grad_()

    def function(entries):
        return MIXED[name](matrix(flow, layout, entries), shared, dense)

    def gradients(y):
        found = flow.autograd.grad(y.sin().sum(), (batch, shared, dense), allow_unused=True)
        return [x.to_dense() for x in found if x is not None]

    looped = flow.stack(list(map(function, batch)))
    assert_close(gradients(flow.vmap(function)(batch)), gradients(looped))


def test_mapped_values_cannot_leave_vmap_in_a_sparse_tensor():
    batch, shared = values(flow, 3, 6), matrix(flow, "coo", values(flow, 6))
    with pytest.raises(NotImplementedError, match="cannot be stacked"):
        flow.vmap(lambda v: matrix(flow, "coo", v))(batch)
    with pytest.raises(ValueError, match="needs an out_dims"):
        flow.vmap(lambda v: matrix(flow, "coo", v), out_dims=None)(batch)
    with pytest.raises(RuntimeError, match="sparse target is one for all"):
        flow.vmap(lambda v: shared.mul_(v[0]).to_dense())(batch)


@in_each_layout
def test_a_sparse_result_has_a_tangent(layout):
    x, direction = values(flow, 6), values(flow, 6, seed=1)
    _, tangent = flow.func.jvp(lambda v: matrix(flow, layout, v), (x,), (direction,))
    assert_same(parts(tangent), parts(matrix(flow, layout, direction)))


def test_a_function_gets_a_sparse_arguments_tangent():
    class RowSums(flow.autograd.Function):
        forward = jvp = staticmethod(lambda ctx, x: x.to_dense().sum(1))

    def jacobian(function):
        return flow.func.jacfwd(lambda v: function(matrix(flow, "coo", v)))(values(flow, 6))

    assert_close(jacobian(RowSums.apply), jacobian(lambda x: x.to_dense().sum(1)))


@pytest.mark.parametrize(("layout", "part"), [("coalesced", "indices"), ("csr", "col_indices")])
@pytest.mark.parametrize("derive", [lambda x: x * 2, flow.abs, lambda x: x.to_sparse_csr() * 1])
def test_a_write_to_indices_changes_one_tensor(layout, part, derive):
    x = matrix(flow, layout, values(flow, 6))
    earlier, indices, later = derive(x), getattr(x, part)(), derive(x)
    expected = earlier.to_dense()
    indices.zero_()
    assert not x.to_dense()[:, 1:].any()
    assert_close([earlier.to_dense(), later.to_dense()], [expected] * 2)


@agrees
def test_more_writes(fw):
    expanded = matrix(fw, "coo", values(fw, 1).expand(6)).mul_(3)
    x = matrix(fw, "coalesced", values(fw, 6))
    x.permute(0, 1).mul_(2)
    return expanded.to_dense(), x.to_dense(), values(fw, 4, 5).mul_(x)


@agrees
def test_joining_along_a_dense_dimension(fw):
    entries = leaf(fw, 6, 2)
    a, b = matrix(fw, "coo", entries), matrix(fw, "coalesced", values(fw, 6, 3))
    return fw.cat([a, b], 2).to_dense(), fw.stack([a, a * 2], 3).to_dense()


@agrees
def test_older_ways_to_name_the_type(fw):
    x = matrix(fw, "coo", values(fw, 6))
    return parts(x.new(x._indices(), x._values(), x.shape)), x.type().partition(".")[2]


def test_type_takes_the_name_that_it_gives():
    x = flow.eye(2).to_sparse()
    for y in x.type(x.double().type()), flow.eye(2).type(flow.sparse.DoubleTensor):
        assert_same(parts(y), parts(x.double()))


@agrees
def test_compressed_defaults(fw):
    starts = fw.tensor([0, 0], dtype=fw.int32)
    return fw.sparse_csr_tensor(starts, [], [], (1, 2), layout=None).to_dense()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.to_dense("cpu"), TypeError, "dtype must be"),
        (lambda x: flow.sparse.sum(x, dtype=3), TypeError, "dtype must be"),
        (lambda x: flow.sparse.softmax(x, 0, "cpu"), TypeError, "dtype must be"),
        (lambda x: flow.hspmm(x, x), RuntimeError, "mat2 must be dense"),
        (lambda x: flow.sparse_coo_tensor(x, [1.0]), RuntimeError, "indices must be dense"),
        (lambda x: flow.sparse_coo_tensor([[0]], size=(2,)), TypeError, "indices and values"),
    ],
)
def test_arguments_of_the_wrong_kind(call, error, message):
    with pytest.raises(error, match=message):
        call(flow.eye(2).to_sparse())
