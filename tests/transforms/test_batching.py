"""`vmap`: nesting, writes, random numbers, Functions, and what it costs."""

import itertools

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow.testing import assert_close
from rillflow.utils.checkpoint import checkpoint
from tests.scenarios import agrees, assert_same, filled, leaf, refusal, values

TRANSFORMS = {
    "vmap": lambda fw, f: lambda x: fw.vmap(f, 1)(fw.stack([x, x.cos()], 1)),
    "jacfwd": lambda fw, f: fw.func.jacfwd(f),
    "jacrev": lambda fw, f: fw.func.jacrev(f),
    "grad": lambda fw, f: fw.func.grad(lambda x: f(x).sin().sum()),
    "jvp": lambda fw, f: lambda x: fw.func.jvp(f, (x,), (x.exp(),))[1],
}


def nested(fw, names, wrap=lambda f: f):
    """A derivative of some order, and then its gradient for a weight that all examples share."""
    weight = leaf(fw, 3, 2)

    def function(x):
        y = fw.nn.functional.linear(x, weight).tanh()
        y = y.clone()
        y[0] += x[1]
        return y[1:].softmax(0) * x

    for name in names:
        function = TRANSFORMS[name](fw, function)
    result = wrap(function)(values(fw, 2))
    return result, fw.autograd.grad(result.square().sum(), weight)


@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=3)), ids="-".join)
def test_transformations_nest_in_any_order(names):
    assert_same(nested(flow, names), nested(torch, names))


@pytest.mark.slow
@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=2)), ids="-".join)
def test_under_compile(names):
    with flow.compiler.watch() as report:
        result = nested(flow, names, lambda f: flow.compile(f, fullgraph=True))
    assert_same(result, nested(flow, names))
    assert any(graph.program for graph in report.graphs)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_in_a_graph_and_round_compile(name):
    model = filled(flow, flow.nn.Linear(2, 2))
    function = TRANSFORMS[name](flow, lambda x: model(x).sin())

    class Graph(flow.nn.Graph):
        def build(self, x):
            return function(x)

    graph, outside = Graph(), TRANSFORMS[name](flow, flow.compile(lambda x: model(x).sin()))
    for seed in range(2):
        x = values(flow, 2, seed=seed)
        assert_close([graph(x), outside(x)], [function(x)] * 2)


@agrees
def test_writes(fw):
    def function(x, i):
        y = fw.zeros_like(x)
        y[1:] = x[:-1] * 2
        y.index_put_((i[None],), x[0], accumulate=True)
        x.add_(y).view(2, 2).t_()[0].neg_()
        return y, x[i], x.new_ones(2).mul_(x[0]), x.new_tensor([1.0]).item() * x

    source = leaf(fw, 4, 3)
    x = source * 1
    results = fw.vmap(function, (1, 0))(x, fw.tensor([0, 3, 3]))
    return results, x, fw.autograd.grad((x * results[0].T).sum(), source)


@pytest.mark.parametrize(
    "subscript", ["i", "..., i", "i, :, rows", ":, rows, i", "i, None, 1:, i", "rows, i, :, rows"]
)
def test_a_mapped_integer_indexes_as_an_integer(subscript):
    def function(x, i):
        index = eval(f"np.s_[{subscript}]", {"np": np, "i": i, "rows": flow.tensor([2, 0, 1])})
        written = x.clone()
        written[index] = x[index].flip(0)
        return x[index], written

    x, positions = values(flow, 2, 3, 3, 3, 3), flow.tensor([2, -3])
    expected = zip(*map(function, x, positions), strict=True)
    assert_close(flow.vmap(function)(x, positions), tuple(map(flow.stack, expected)))


@agrees
def test_refusals(fw):
    x, norm = leaf(fw, 2, 3, 2), fw.nn.BatchNorm1d(2).double()
    functions = [
        lambda x: fw.zeros(3, 2).add_(x),
        lambda x: x[0, 0].item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.sum().backward(),
        lambda x: fw.autograd.grad(x.sum(), source),
        norm,
    ]
    source = x
    return [refusal(fw.vmap(f), x) for f in functions], norm.running_mean


def test_a_window_stays_inside_the_storage_for_every_example():
    with pytest.raises(RuntimeError, match="needs 36 bytes, but the storage has 24"):
        flow.vmap(lambda x: x.as_strided((6,), (1,)))(flow.ones(2, 3))


@agrees
def test_results_have_one_examples_strides(fw):
    x, weights = values(fw, 1, 2, 5, 5), values(fw, 4, 3, 2, 3, 3)
    if fw is torch:
        return fw.stack([fw.conv2d(x, weight).view(-1) for weight in weights])
    return fw.vmap(lambda weight: fw.conv2d(x, weight).view(-1))(weights)


@agrees
def test_zero_dimensional_examples_promote_as_numbers(fw):
    narrow = values(fw, 3, dtype="float32")
    found = fw.vmap if fw is flow else lambda f: lambda x: fw.stack(list(map(f, x)))
    return [found(lambda x: x * y)(values(fw, 2)) for y in (narrow, narrow.half(), narrow.int())]  # noqa: B023


@pytest.mark.parametrize("size", [0, 1, 5])
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_chunks_and_small_batches(size, chunk_size):
    model, calls = filled(flow, flow.nn.Conv1d(2, 2, 2)), []

    def function(x, weight):
        calls.append(x)
        y = flow.func.functional_call(model, {"weight": weight}, x)
        return y.cumsum(0).max(1).values, model.bias

    x, weights = values(flow, size, 2, 3), values(flow, size, 2, 2, 2)
    result, bias = flow.vmap(function, out_dims=(1, None), chunk_size=chunk_size)(x, weights)
    assert len(calls) == max(1, -(-size // (chunk_size or 5))) and bias is model.bias
    rows = [function(*pair)[0] for pair in zip(x, weights, strict=True)]
    assert_close(result, flow.stack(rows, 1) if rows else x.new_zeros(2, 0))


@pytest.mark.parametrize("chunk_size", [1, 4])
@agrees
def test_jacobians_in_chunks(fw, chunk_size):
    return fw.func.jacrev(lambda x: x.outer(x.sin()), chunk_size=chunk_size)(values(fw, 3))


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_each_vmap_has_its_own_randomness(outer, inner, chunk_size):
    def noisy(x):
        return flow.stack([flow.rand(64), flow.nn.functional.dropout(x), flow.randperm(64)])

    mapped = flow.vmap(flow.vmap(noisy, randomness=inner), randomness=outer, chunk_size=chunk_size)
    for _ in range(8):  # Plans would come into use.
        drawn = mapped(flow.ones(2, 2, 64))
        assert (drawn[0] == drawn[1]).all(-1).flatten().tolist() == [outer == "same"] * 6
        assert (drawn[:, 0] == drawn[:, 1]).all(-1).flatten().tolist() == [inner == "same"] * 6


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_for_each_example_again(use_reentrant):
    def function(x):
        return checkpoint(lambda x: flow.dropout(x, 0.5, True), x, use_reentrant=use_reentrant)

    x = flow.ones(4, 32, requires_grad=True)
    y = flow.vmap(function, randomness="different")(x)
    y.sum().backward()
    assert_close(x.grad, y)


def with_own_vmap(fw):
    class Product(fw.autograd.Function):
        @staticmethod
        def forward(a, b):
            return fw.from_numpy(np.asarray(a.detach().numpy() * b.detach().numpy()))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return Product.apply(g, b), Product.apply(g, a)

        @staticmethod
        def jvp(ctx, t, u):
            a, b = ctx.saved_tensors
            return Product.apply(t, b) + Product.apply(a, u)

        @staticmethod
        def vmap(info, dims, *args):
            whole = [
                x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
                for x, dim in zip(args, dims, strict=True)
            ]
            return Product.apply(*whole).movedim(0, -1), -1

    return Product.apply


@agrees
def test_a_function_with_its_own_vmap(fw):
    product, func = with_own_vmap(fw), fw.func
    x, w = values(fw, 4, 3), values(fw, 3)

    def loss(w, x):
        return product(w, product(w, x)).sum()

    return (
        fw.vmap(fw.vmap(product, (0, None)), (None, 1))(x, x.T),
        fw.vmap(func.grad(loss), (None, 0))(w, x),
        func.grad(lambda w: fw.vmap(loss, (None, 0))(w, x).sin().sum())(w),
        func.hessian(loss)(w, x[0]),
    )


@agrees
def test_batched_gradients(fw):
    x, unused = leaf(fw, 3), leaf(fw, 2)
    y, seeds = x.sin().cumsum(0)[1:], values(fw, 4, 2)
    options = {"is_grads_batched": True, "allow_unused": True, "create_graph": True}
    first = fw.autograd.grad(y, (x, unused), seeds, **options)
    return first, fw.autograd.grad(first[0].square().sum(), x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: flow.nn.Linear(64, 64), (64,)),
        (lambda: flow.nn.Conv1d(32, 32, 3), (32, 3)),
        (lambda: flow.nn.Embedding(512, 8), ()),
    ],
)
def test_a_shared_weight_gets_no_gradient_for_each_example(make, shape):
    layer, x = make(), flow.rand(5, 7, *shape) if shape else flow.randint(512, (5, 7))
    function = layer if not shape else flow.func.grad(lambda x: layer(x).tanh().sum())
    total = flow.vmap(flow.vmap(function))(x).square().sum()
    with flow.profiler.profile(record_shapes=True) as profile:
        total.backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert layer.weight.numel() <= max(map(np.prod, shapes)) < 2 * layer.weight.numel()
    (expected,) = flow.autograd.grad(
        sum(function(one).square().sum() for one in x.flatten(0, 1)), layer.weight
    )
    assert_close(layer.weight.grad, expected, atol=1e-4, rtol=1e-4)


def test_a_loop_of_calls_reuses_its_axes():
    weight, kept, axes = leaf(flow, 3), [], set()

    def function(x):
        axes.update(x._spec.axes)
        return (x * weight).sum(), x.detach() * 2

    for _ in range(20):
        loss, plain = flow.vmap(function)(values(flow, 2, 3))
        kept.append(plain)
    assert len(axes) == 2 and any(axis.batch() for axis in axes)
    del loss
    assert not any(axis.batch() for axis in axes)


def test_a_primitive_with_no_rule_loops():
    counts, x = flow.tensor([[1, 2], [3, 0]]), flow.tensor([1.0, 2.0])
    result = flow.vmap(lambda n: x.repeat_interleave(n, output_size=3))(counts)
    assert result.tolist() == [[1, 2, 2], [1, 1, 1]]


def test_a_mapped_tensor_prints_all_its_examples():
    seen = []
    flow.vmap(lambda x: seen.append(f"{x}") or x)(flow.arange(2))
    assert seen == ["batched(tensor([0, 1]), batch_dims=1)"]


@pytest.mark.parametrize("name", ["Normal", "Gamma", "Beta", "Uniform"])
def test_distributions_validate_every_example(name):
    def density(x):
        return getattr(flow.distributions, name)(x, x + 1).log_prob(x)

    x = values(flow, 3, 2).sigmoid()
    assert_close(flow.vmap(density)(x), density(x))
    x[1, 0] = np.nan
    with pytest.raises(ValueError, match="for each example of vmap"):
        flow.vmap(density)(x)


def test_an_embedding_counts_frequencies_within_an_example():
    weight, index = leaf(flow, 4, 2), flow.tensor([[1, 2, 2], [2, 3, 3]])

    def loss(row):
        return flow.nn.functional.embedding(row, weight, scale_grad_by_freq=True).sin().sum()

    mapped, looped = flow.vmap(loss)(index).sum(), sum(map(loss, index))
    assert_close(*(flow.autograd.grad(y, weight) for y in (mapped, looped)))


def test_a_functions_own_vmap_gets_its_keywords():
    class Scale(flow.autograd.Function):
        forward = staticmethod(lambda x, *, factor=2: x * factor)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(lambda info, dims, x, factor=2: (x * factor, dims[0]))

    assert flow.vmap(lambda x: Scale.apply(x, factor=5))(flow.ones(2)).tolist() == [5, 5]


def test_errors_name_a_tensor_that_was_kept_from_an_earlier_vmap():
    kept = []
    flow.vmap(lambda x: kept.append(x * 2) or x)(flow.ones(3))
    with pytest.raises(RuntimeError, match="vmap that has ended"):
        kept[0].item()
    with pytest.raises(RuntimeError, match="vmap that has ended"):
        flow.vmap(lambda x: x + kept[0])(flow.ones(4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flow.vmap(3), "vmap: func must be callable"),
        (lambda: flow.func.grad(3), "grad: func must be callable"),
        (lambda: flow.func.vjp(3, flow.ones(1)), "vjp: func must be callable"),
        (lambda: flow.func.stack_module_state([1]), "sequence of modules"),
        (lambda: flow.func.stack_module_state(flow.nn.ReLU()), "sequence of modules"),
        (lambda: flow.func.replace_all_batch_norm_modules_(3), "root must be a module"),
    ],
)
def test_arguments_of_the_wrong_type(call, message):
    with pytest.raises(TypeError, match=message):
        call()
