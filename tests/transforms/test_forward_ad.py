"""Dual tensors: levels, writes, Functions and their life beside autograd."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import rillflow as flow
from rillflow.autograd import forward_ad
from rillflow.testing import assert_close
from rillflow.utils.checkpoint import checkpoint
from tests.scenarios import agrees, filled, leaf, no_collector, refusal, values


@agrees
def test_a_level_ends_its_tangents(fw):
    ad, x = fw.autograd.forward_ad, values(fw, 3)
    with ad.dual_level():
        dual = ad.make_dual(x, values(fw, 3, seed=1))
        y = dual.sin()[1:]
        inside = [ad.unpack_dual(z) for z in (dual, y, x, y.detach(), y.data, y > 0)]
        shares = dual.data_ptr() == x.data_ptr(), dual.tolist(), dual.storage_offset()
    with ad.dual_level():
        return inside, shares, ad.unpack_dual(y * 2), y.numpy()


@agrees
def test_refusals(fw):
    ad, x = fw.autograd.forward_ad, values(fw, 3)
    found = [refusal(ad.make_dual, x, x)]
    with ad.dual_level():
        dual = ad.make_dual(x, x.clone())
        for primal, tangent in (x, x[:2]), (x.long(), x), (x, x.long()), (x, dual):
            found.append(refusal(ad.make_dual, primal, tangent))
    return found


def filling(fw, x):
    out = fw.zeros(2, 3, dtype=x.dtype)
    row, column = out[1], out[:, 2]
    out[0] = x.sin()
    row.add_(x * x)
    column.mul_(x[:2])
    out[0, 0] = 5
    return out, row, column * 1


def overwriting(fw, x):
    y = x * 1
    alias, constant = y.view(1, 3), y.detach()
    y.exp_()
    y[1:] = y[:2].clone() * 2
    y.index_add_(0, fw.tensor([0, 0]), x[1:])
    return alias, constant * x, y.clone().zero_(), y.clone().t_().unsqueeze_(0)


def keeping_apart(fw, x):
    y = x + 1
    y.mul_(3)
    with fw.no_grad():
        z = x.cos()
    return x * 1, y, z, x.expand(2, 3).reshape(6), x.as_strided((2, 2), (1, 1))


@pytest.mark.parametrize("function", [filling, overwriting, keeping_apart])
@agrees
def test_views_and_writes(fw, function):
    x, v = values(fw, 3), values(fw, 3, seed=1)

    def bound(x):
        return function(fw, x)

    return fw.func.jvp(bound, (x,), (v,)), fw.func.jacfwd(bound)(x)


@agrees
def test_second_derivatives_through_writes(fw):
    def function(x):
        out = fw.zeros(3, dtype=x.dtype)
        out[0], out[1:] = x[0] * x[1], x[1:].sin()
        return out * x

    func, x = fw.func, values(fw, 3)
    modes = func.jacfwd, func.jacrev
    return [outer(inner(function))(x) for outer in modes for inner in modes]


@agrees
def test_nested_levels_are_not_confused(fw):
    def slope(function):
        return lambda x: fw.func.jvp(function, (x,), (fw.ones_like(x),))[1]

    x = values(fw)
    return (
        slope(lambda a: a * slope(lambda b: a + b)(a))(x),
        slope(lambda a: a * slope(lambda b: (a * b).sin())(x))(x),
        slope(slope(slope(fw.tanh)))(x),
    )


@agrees
def test_both_modes_in_one_level(fw):
    ad, model = (
        fw.autograd.forward_ad,
        filled(fw, fw.nn.Sequential(fw.nn.Linear(3, 3), fw.nn.Tanh())),
    )
    if fw is flow:  # PyTorch refuses forward mode through this hook.
        model.register_full_backward_hook(lambda *_: None)
    x, v = leaf(fw, 2, 3), leaf(fw, 2, 3, seed=1)
    with ad.dual_level():
        y = model(ad.make_dual(x, v)).square().sum()
        (gradient,) = fw.autograd.grad(y, x, retain_graph=True)
        forward_over_reverse = ad.unpack_dual(gradient).tangent
        tangent = ad.unpack_dual(y).tangent
    (tangent + y).backward()
    return forward_over_reverse, x.grad, v.grad, model[0].weight.grad


def with_rules(fw):
    class Scaled(fw.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, factor, y):
            return x.exp() * factor * y, x.argmax(), y

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_forward(output[0], inputs[2])
            ctx.save_for_backward(output[0], inputs[2])
            ctx.mark_non_differentiable(output[1])

        @staticmethod
        def backward(ctx, g, _, h):
            out, y = ctx.saved_tensors
            return g * out, None, g * out / y + 7 * h

        @staticmethod
        def jvp(ctx, t, _, u):
            out, y = ctx.saved_tensors
            return out * (t + u / y), None, 7 * u

    return Scaled


def test_a_function_follows_its_own_rule():
    apply, x, y = with_rules(flow).apply, values(flow, 3), values(flow, 3, seed=1)

    def own(x, y):
        first, _, last = apply(x, 2.0, y)
        return first * last

    def plain(x, y):
        return 2 * x.exp() * y * (7 * y - 6 * y.detach())

    jacfwd, jacrev = flow.func.jacfwd, flow.func.jacrev
    flow.testing.assert_close(jacfwd(own, (0, 1))(x, y), jacfwd(plain, (0, 1))(x, y))
    for outer, inner in (jacfwd, jacfwd), (jacfwd, jacrev), (jacrev, jacfwd):
        flow.testing.assert_close(outer(inner(own))(x, y), outer(inner(plain))(x, y))
    assert forward_ad.unpack_dual(y).tangent is None


@agrees
def test_a_function_that_writes_or_lacks_a_rule(fw):
    class Doubling(fw.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        jvp = staticmethod(lambda ctx, t: t.mul_(3))

    class Lacking(fw.autograd.Function):
        forward = staticmethod(lambda ctx, x: fw.tensor(x.tolist()))

    class Misshapen(Lacking):
        jvp = staticmethod(lambda ctx, t: t[:1])

    ad = fw.autograd.forward_ad
    with ad.dual_level():
        x = ad.make_dual(fw.ones(2), fw.ones(2))
        found = [refusal(Lacking.apply, x), refusal(Misshapen.apply, x)]
        return found, ad.unpack_dual(Doubling.apply(x)), Lacking.apply(fw.ones(2))


def test_a_write_cannot_outdate_the_primals_history():
    x = leaf(flow, 3) * 2
    with pytest.raises(RuntimeError, match="clone it first"):
        flow.func.jvp(lambda x: x[1:].mul_(2), (x,), (flow.ones_like(x),))


def test_a_dual_prints_its_tangent():
    with forward_ad.dual_level():
        text = repr(forward_ad.make_dual(flow.ones(1), flow.zeros(1)))
    assert text == "tensor([1.], tangent=tensor([0.]))"


def test_forward_mode_keeps_nothing():
    weight, alive = leaf(flow, 3), []

    def function(x):
        for _ in range(3):
            x = x.exp().neg()
            alive.append(weakref.ref(x._storage.memory))
        assert [x() is not None for x in alive] == [False, False, True]
        y = (x * weight).exp()
        alive.append(weakref.ref(y._storage.memory))
        return y

    with no_collector():
        flow.func.jvp(function, (values(flow, 3),), (values(flow, 3),))
        assert not any(x() for x in alive)


def test_threads_have_their_own_levels():
    barrier, found = threading.Barrier(2), {}

    def work(n):
        def function(x):
            barrier.wait()
            return x**n

        found[n] = flow.func.jacfwd(function)(flow.tensor(2.0)).item()

    threads = [threading.Thread(target=work, args=(n,)) for n in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {2: 4, 3: 12}


def bump(x):
    return (x.sin() * x).exp().sum()


def test_saved_tensor_hooks_lose_no_tangent():
    def hooked(x):
        with flow.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return bump(x)

    x = values(flow, 3)
    assert_close(flow.func.hessian(hooked)(x), flow.func.hessian(bump)(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_loses_no_tangent(reentrant):
    weight, x = leaf(flow, 3), values(flow, 3, seed=1)

    def derivatives(call):
        y, tangent = flow.func.jvp(lambda x: call(lambda w: bump(w * x), weight), (x,), (x + 1,))
        return tangent, flow.autograd.grad(y * tangent, weight)

    assert_close(
        derivatives(lambda f, w: checkpoint(f, w, use_reentrant=reentrant)),
        derivatives(lambda f, w: f(w)),
    )


@agrees
def test_a_jvp_may_use_a_dual_that_the_context_kept(fw):
    class Cube(fw.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x**3

        jvp = staticmethod(lambda ctx, t: 3 * ctx.x**2 * t)

    ad = fw.autograd.forward_ad
    with ad.dual_level():
        y = Cube.apply(ad.make_dual(values(fw, 3), values(fw, 3, seed=1)))
        return ad.unpack_dual(ad.unpack_dual(y.sin()).tangent)


@pytest.mark.parametrize("inner", [lambda x, y: x * y, lambda x, y: x.sin()])
def test_the_levels_of_two_threads_are_not_confused(inner):
    one = flow.ones(())

    def outer(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(flow.func.jvp, lambda y: inner(x, y), (one,), (one,)).result()

    with pytest.raises(RuntimeError, match="different threads"):
        flow.func.jvp(outer, (one,), (one,))
