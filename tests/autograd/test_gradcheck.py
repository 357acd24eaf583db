"""`gradcheck` passes right derivatives and fails each kind of wrong one."""

import itertools

import pytest

import rillflow as flow
from rillflow.autograd.gradcheck import GradcheckError
from tests.scenarios import agrees, leaf, refusal, values


def square_with(fw, slope):
    class Square(fw.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return slope(grad, *ctx.saved_tensors)

    return Square.apply


DRIFT = itertools.cycle([0, 1e-9])
SLOPES = {
    "right": lambda g, x: 2 * g * x.conj(),
    "too small": lambda g, x: g * x.conj(),
    "not conjugated": lambda g, x: 2 * g * x,
    "right only once": lambda g, x: 2 * g * x.conj().detach(),
    "reversed": lambda g, x: (2 * g * x.conj()).flip(0),
    "missing": lambda g, x: g * 0,
}


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("slope", SLOPES)
@agrees
def test_verdicts(fw, slope, dtype, fast_mode):
    function, x = square_with(fw, SLOPES[slope]), leaf(fw, 3, dtype=dtype)
    checks = fw.autograd.gradcheck, fw.autograd.gradgradcheck
    return [check(function, x, raise_exception=False, fast_mode=fast_mode) for check in checks]


@agrees
def test_mixed_arguments_and_results(fw):
    def function(a, power, constant, b):
        return a**power @ b, b.sum(), a.argmax(), constant

    inputs = values(fw, 2, 3).t().requires_grad_(), 3, values(fw, 2), leaf(fw, 2)
    return (
        fw.autograd.gradcheck(function, inputs),
        fw.autograd.gradgradcheck(function, inputs),
        fw.autograd.gradgradcheck(fw.sin, inputs[0], gen_non_contig_grad_outputs=True),
        fw.autograd.gradgradcheck(fw.sin, inputs[3], [values(fw, 2)]),
        inputs,
    )


@agrees
def test_parameters_are_varied_in_place(fw):
    layer = fw.nn.Linear(2, 2).double()
    return fw.autograd.gradcheck(lambda *_: layer(values(fw, 2)).tanh(), tuple(layer.parameters()))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (square_with(flow, SLOPES["too small"]), "output 0 for input 0 is\n.*\n.*differences"),
        (square_with(flow, lambda g, x: 2 * x), "output 0 is zero"),
        (
            square_with(flow, lambda g, x: g * (2 * x + next(DRIFT))),
            "passes",
        ),
        (lambda x: x.detach() * 2, "finite differences"),
    ],
)
def test_a_failure_says_why(function, reason):
    with pytest.raises(GradcheckError, match=reason):
        flow.autograd.gradcheck(function, leaf(flow))


@agrees
def test_refusals(fw):
    expanded = values(fw, 1).expand(2).requires_grad_()
    return [refusal(fw.autograd.gradcheck, fw.sin, x) for x in (values(fw, 2), expanded)]


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("slope", [2.0, 2.1])
@agrees
def test_forward_verdicts(fw, slope, fast_mode):
    class Square(fw.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x * x

        backward = staticmethod(lambda ctx, g: 2 * g * ctx.saved_tensors[0])
        jvp = staticmethod(lambda ctx, t: slope * t * ctx.saved_tensors[0])

    def cube(x):
        return Square.apply(x) * x

    x, quiet = leaf(fw, 3), {"raise_exception": False, "fast_mode": fast_mode}
    return (
        fw.autograd.gradcheck(cube, x, **quiet),
        fw.autograd.gradcheck(cube, x, check_forward_ad=True, check_backward_ad=False, **quiet),
        fw.autograd.gradgradcheck(cube, x, check_fwd_over_rev=True, **quiet),
    )


def test_the_checks_under_vmap_find_a_rule_that_mixes_examples():
    class Leaky(flow.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = jvp = staticmethod(lambda ctx, v: Leaky.apply(v))
        vmap = staticmethod(lambda info, dims, x: (x.flip(0), 0))

    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    x = leaf(flow, 3)
    assert flow.autograd.gradcheck(flow.sin, x, check_batched_grad=True, **forward)
    assert flow.autograd.gradcheck(Leaky.apply, x, check_forward_ad=True)
    for options in {"check_batched_grad": True}, forward:
        with pytest.raises(GradcheckError, match="under vmap"):
            flow.autograd.gradcheck(Leaky.apply, x, **options)


def test_a_rule_that_cannot_be_mapped_fails_the_check():
    class Outside(flow.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: flow.tensor(x.detach().numpy()))

    options = {"check_batched_grad": True, "raise_exception": False}
    assert not flow.autograd.gradcheck(Outside.apply, leaf(flow, 3), **options)


def test_float32_is_warned_of():
    with pytest.warns(UserWarning, match="float32"):
        assert flow.autograd.gradcheck(flow.sin, leaf(flow, dtype="float32"), eps=1e-2)
