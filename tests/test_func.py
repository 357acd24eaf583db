"""`func`: the transformations alone and composed."""

import pytest

import rillflow as flow
from tests.scenarios import agrees, assert_same, filled, leaf, refusal, values


def loss(parameters, x, scale=1.0):
    return (x @ parameters["w"] + parameters["b"][0]).tanh().sum() * scale


def parameters_for(fw, make=values):
    return {"w": make(fw, 3, 2), "b": [make(fw, 2), make(fw, 1)]}


@pytest.mark.parametrize("argnums", [0, 1, (1, 0)], ids=str)
@pytest.mark.parametrize("name", ["grad", "grad_and_value", "jacrev", "jacfwd", "hessian"])
@agrees
def test_nested_arguments(fw, name, argnums):
    return getattr(fw.func, name)(loss, argnums)(parameters_for(fw), values(fw, 3))


@pytest.mark.parametrize("name", ["grad", "grad_and_value", "jacrev", "jacfwd"])
@pytest.mark.parametrize("make", [values, leaf])
@agrees
def test_aux_and_whether_results_require_gradients(fw, name, make):
    function = getattr(fw.func, name)(lambda x: (x.prod(), {"aux": x * 2}), has_aux=True)
    x = make(fw, 3)
    with fw.no_grad():
        quiet = function(x)
    return function(x), quiet


@agrees
def test_a_gradient_is_differentiable_for_what_the_function_closes_over(fw):
    parameters = parameters_for(fw, leaf)
    fw.func.grad(lambda x: loss(parameters, x))(values(fw, 3)).square().sum().backward()
    return parameters["w"].grad, fw.func.grad(loss)(parameters, values(fw, 3), scale=2.0)["w"]


@agrees
def test_nested_gradients_are_not_confused(fw):
    grad, x = fw.func.grad, values(fw)
    return (
        grad(lambda a: a * grad(lambda b: a + b)(a))(x),
        grad(lambda a: a * grad(lambda b: (a * b).sin())(x))(x),
        grad(grad(grad(fw.tanh)))(x),
        grad(grad(lambda a: a * 2))(x),
    )


@pytest.mark.parametrize("name", ["jacrev", "jacfwd"])
@agrees
def test_jacobians_of_nested_results(fw, name):
    def function(a, b):
        return {"outer": a[..., None] * b.sin(), "rest": (a.sum(), b.new_ones(2))}

    return getattr(fw.func, name)(function, (0, 1))(values(fw, 2, 3), values(fw, 4))


@agrees
def test_products(fw):
    def function(x, pair):
        return {"y": x.sin() * pair[0], "z": pair[1].exp()}, x + 1

    primals = values(fw, 2), (values(fw, 2, seed=1), values(fw, 3))
    value, pull_back, aux = fw.func.vjp(function, *primals, has_aux=True)
    pushed = fw.func.jvp(function, primals, primals, has_aux=True)
    hessian_product = fw.func.jvp(fw.func.grad(fw.prod), primals[1][1:], primals[1][1:])
    return value, aux, pull_back(value), pull_back(value), pushed, hessian_product


def test_linearize_calls_the_function_once():
    calls = []
    value, push_forward = flow.func.linearize(lambda x: calls.append(x) or x * x, flow.tensor(3.0))
    assert [push_forward(flow.tensor(v)).item() for v in (1.0, 2.0)] == [6, 12]
    assert (value.item(), len(calls)) == (9, 1)


@agrees
def test_vmap(fw):
    vmap, x = fw.vmap, values(fw, 2, 3)
    return (
        vmap(vmap(fw.sin), 1, -1)(x),
        vmap(lambda a, n: (a * n, {"total": a.sum()}), (1, None), (1, 0))(x, 2),
        vmap(lambda d, power: d["a"] ** power + d["b"], ({"a": 0, "b": None},))(
            {"a": x, "b": x[0]}, power=2
        ),
        vmap(lambda a: (a, x), out_dims=(0, None))(x),
        vmap(fw.sin, out_dims=(1,))(leaf(fw, 2, 3)),
        vmap(fw.sum)(x[:0]),
    )


@pytest.mark.parametrize("randomness", ["same", "different"])
@agrees
def test_randomness_under_vmap(fw, randomness):
    def noisy(x):
        return x + fw.rand(4)

    first, second = fw.func.vmap(noisy, randomness=randomness)(fw.zeros(2))
    return fw.equal(first, second), refusal(fw.func.vmap(noisy), fw.zeros(2))


@agrees
def test_gradients_per_example_and_ensembles(fw):
    func, x = fw.func, values(fw, 4, 3)
    models = [filled(fw, fw.nn.Linear(3, 2)) for _ in range(2)]
    models[1].bias.data.neg_()

    def run(state, x):
        return func.functional_call(models[0], state, x)

    state = {name: p.detach() for name, p in models[0].named_parameters()}
    each = func.vmap(func.grad(lambda state, x: run(state, x).square().sum()), (None, 0))(state, x)
    stacked = func.stack_module_state(models)
    return each, stacked, stacked[0]["bias"].is_leaf, func.vmap(run, (0, None))(stacked, x)


@agrees
def test_refusals(fw):
    func, x = fw.func, values(fw, 2)
    return [
        refusal(func.grad(fw.sin), x),
        refusal(func.grad(lambda x: 1.0), x),
        refusal(func.grad(fw.sum), 1.0),
        refusal(func.grad(fw.sum), fw.arange(2)),
        refusal(func.grad(fw.sum, has_aux=True), x),
        refusal(func.grad(fw.sum, 1), x),
        refusal(func.grad(fw.dot, (0, -2)), x, x),
        refusal(func.vjp(fw.sin, x)[1], (x,)),
        refusal(func.vjp(fw.sin, x)[1], x[:1]),
        refusal(func.jvp, fw.sin, x, x),
        refusal(func.jvp, fw.sin, (x,), (x, x)),
        refusal(func.jvp, lambda _: x, (x,), (x,), strict=True),
        refusal(func.jacrev(fw.sin), x * 1j),
        refusal(func.vmap(fw.add), x, x[:1]),
        refusal(func.vmap(fw.add), x, 1),
        refusal(func.vmap(fw.add, (0,)), x, x),
        refusal(func.vmap(fw.sin, 1), x),
        refusal(func.vmap(fw.sin, None), x),
        refusal(func.vmap(fw.sin, out_dims=2), x),
        refusal(func.vmap(fw.sin, out_dims=None), x),
        refusal(func.vmap(lambda x: 1), x),
        refusal(func.stack_module_state, []),
        refusal(func.stack_module_state, [fw.nn.ReLU(), fw.nn.ReLU().eval()]),
    ]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index, source: x.scatter(0, index, source),
        lambda x, index, source: x.index_put((index,), source),
        lambda x, index, source: x.index_copy(0, index, source),
    ],
    ids=["scatter", "index_put", "index_copy"],
)
@agrees
def test_jvp_follows_the_value_that_lands(fw, write):
    def function(x, source):
        return write(x, fw.tensor([0, 2, 0, 0]), source)

    primals, tangents = ((values(fw, 3, seed=i), values(fw, 4, seed=i)) for i in range(2))
    return fw.func.jvp(function, primals, tangents)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.new_zeros(2).scatter(0, x.new_tensor([0, 0, 1]).long(), x.sin()),
        lambda x: x.index_put((x.new_tensor([2, 2]).long(),), x[:2].exp()),
        lambda x: x.clone().mul_(x).cumprod(0),
    ],
)
def test_linearize_gives_what_jvp_does(function):
    x, v = values(flow, 3), values(flow, 3, seed=1)
    value, push_forward = flow.func.linearize(function, x)
    assert_same((value, push_forward(v)), flow.func.jvp(function, (x,), (v,)))


@pytest.mark.parametrize(
    "expression",
    [
        "F.embedding(index, x, padding_idx=1)",
        "F.embedding(index, x, scale_grad_by_freq=True)",
        "F.embedding(index, x * 1, max_norm=0.5)",
        "F.cosine_similarity(x, x + 1, eps=9.0)",
        "F.gaussian_nll_loss(x, x * 2, x.exp(), eps=1.0)",
        "[y := x * 2, y.requires_grad and y.register_hook(fw.neg)][0].sin()",
    ],
)
@agrees
def test_jvp_ignores_what_shapes_gradients_alone(fw, expression):
    def function(x):
        names = {"fw": fw, "F": fw.nn.functional, "index": fw.tensor([1, 2, 2]), "x": x}
        return eval(expression, names)

    return fw.func.jvp(function, (values(fw, 3, 2),), (values(fw, 3, 2, seed=1),))


def test_vmap_refuses_a_container_with_a_batch_size_of_its_own():
    sized = type("Sized", (dict,), {"_add_batch_dim": None})(a=flow.ones(2))
    with pytest.raises(NotImplementedError, match="a Sized has a batch size"):
        flow.vmap(lambda x: x["a"])(sized)
    assert flow.vmap(lambda x, y: x["a"] + y, (None, 0))(sized, flow.ones(3)).shape == (3, 2)
