"""Hooks around a module's calls and its backward passes."""

import pytest

import rillflow as flow
from tests.scenarios import agrees, filled, leaf, refusal, values


def scaling(fw):
    class Scaling(fw.nn.Module):
        def forward(self, x, other=None, factor=1):
            return x * factor if other is None else (x * other, "text", x + other)

    return Scaling()


@agrees
def test_forward_hooks_run_in_order_and_replace(fw):
    layer = scaling(fw)
    layer.register_forward_pre_hook(lambda m, args: args[0] + 1)
    layer.register_forward_pre_hook(lambda m, args: (args[0] * 2,), prepend=True)
    layer.register_forward_pre_hook(lambda m, args, kwargs: (args, {"factor": 3}), with_kwargs=True)
    layer.register_forward_hook(lambda m, args, kwargs, y: y + kwargs["factor"], with_kwargs=True)
    handle = layer.register_forward_hook(lambda m, args, y: y * args[0], prepend=True)
    before = layer(values(fw, 2))
    handle.remove(), handle.remove()
    return before, layer(values(fw, 2)), layer.forward(values(fw, 2))


@agrees
def test_a_hook_may_remove_itself_or_insist_on_running(fw):
    layer, seen = scaling(fw), []
    handle = layer.register_forward_hook(lambda *_: seen.append("once") or handle.remove())
    layer.register_forward_hook(lambda m, args, y: seen.append(y), always_call=True)
    layer(1), layer(2)
    errors = [refusal(layer, None)]
    layer.register_forward_pre_hook(lambda m, args, kwargs: args, with_kwargs=True)
    return errors, refusal(layer, 3), seen


@pytest.mark.parametrize("make", [leaf, values])
@agrees
def test_backward_hooks(fw, make):
    layer, x, seen = filled(fw, fw.nn.Linear(2, 3)), make(fw, 4, 2), []
    layer.register_full_backward_pre_hook(lambda m, grads: (grads[0] * 2,))
    layer.register_full_backward_hook(lambda m, *grads: seen.append(grads))
    if x.requires_grad:
        layer.register_full_backward_hook(lambda m, grads, _: (grads[0] + 1,), prepend=True)
    layer(x).sin().sum().backward()
    return seen, x.grad, layer.weight.grad


@agrees
def test_backward_hooks_with_several_values(fw):
    layer, seen = scaling(fw), []
    layer.register_full_backward_hook(lambda m, *grads: seen.append(grads))
    results = layer(leaf(fw, 2), values(fw, 2), 5)
    results[0].sum().backward()
    with fw.no_grad():
        return seen, results, layer(leaf(fw, 2))


def built(fw, expression):
    """A layer, or a module of our own that computes an expression in `x` and `inner`."""
    if "x" not in expression.replace("Max", "").replace("max", ""):
        dtype = "float64" if "double" in expression else "float32"
        return filled(fw, eval(expression, vars(fw.nn)), dtype)
    module = fw.nn.Module()
    module.inner = filled(fw, fw.nn.Conv2d(3, 3, 1), "float32")
    module.forward = lambda x: eval(expression, {"x": x, "inner": module.inner, "fw": fw})
    return module


PICTURES = 2, 3, 4, 4
ON_PICTURES = """
    Conv2d(3,2,3) Conv2d(3,2,3,bias=False) ConvTranspose2d(3,2,3)
    Conv2d(3,2,3).requires_grad_(False) Conv2d(3,2,3,1,1,padding_mode='reflect') BatchNorm2d(3)
    BatchNorm2d(3).eval() BatchNorm2d(3,affine=False) LayerNorm(4) GroupNorm(1,3) InstanceNorm2d(3)
    ReLU() ReLU(True) ReLU6() LeakyReLU() GELU() SiLU() ELU() Hardswish() Softplus() Softmax(1)
    LogSoftmax(1) Mish() Sequential(ReLU(),Identity()) Flatten() MaxPool2d(2) AvgPool2d(2)
    AdaptiveAvgPool2d(1) AdaptiveAvgPool2d(2) AdaptiveMaxPool2d(2) Upsample(8)
    Sequential(Sigmoid(),Tanh()) Sequential(ReLU(),Sequential(Conv2d(3,2,3))) inner(x) inner(x)+x
    inner(x).add_(x).relu_() inner(x)*x fw.cat([x,inner(x)],1) 2*x 1-x 3+x x/2 x.sum(1)
    fw.conv2d(x,inner.weight)+inner.bias.view(3,1,1)
"""
LAST_OPERATIONS = [
    *(
        (f"Linear(4, 3, {bias}){cast}", shape)
        for bias in (True, False)
        for cast in ("", ".double()")
        for shape in [(4,), (2, 4), (2, 5, 4)]
    ),
    *((expression, PICTURES) for expression in ON_PICTURES.split()),
    ("Conv1d(3, 2, 3)", (2, 3, 4)),
]


@pytest.mark.parametrize(("expression", "shape"), LAST_OPERATIONS)
@agrees
def test_old_backward_hooks_read_and_replace_pytorchs_gradients(fw, expression, shape):
    def hook(module, grad_input, grad_output):
        seen.append((grad_input, grad_output))
        return tuple(g if g is None else g.clamp(min=0) * (i + 2) for i, g in enumerate(grad_input))

    layer, seen, x = built(fw, expression), [], leaf(fw, *shape)
    layer.register_backward_hook(hook), layer.register_backward_hook(hook)
    y = layer(x * 1 if "double" in expression else x.float())
    y.backward(values(fw, *y.shape).to(y.dtype))
    return seen, x.grad.to(y.dtype), [parameter.grad for parameter in layer.parameters()]


@agrees
def test_an_old_hook_keeps_targeted_and_second_derivatives(fw):
    layer, x, seen = built(fw, "Conv2d(3, 2, 3).double()"), leaf(fw, *PICTURES), []
    layer.register_backward_hook(lambda m, *grads: seen.append(grads))
    first = fw.autograd.grad(layer(x).sin().sum(), [x, layer.bias], create_graph=True)
    second = fw.autograd.grad(sum(g.square().sum() for g in first), [layer.weight, layer.bias])
    return first, second, fw.autograd.grad(layer(x.detach()).sum(), layer.bias), len(seen)


UNMATCHED = """ZeroPad2d(1) x.mean(1) Conv2d(3,2,2,1,'same') 1/x x.var(1) x.logsumexp(1)
    fw.stack([x,x]) x.repeat(2,1,1,1) fw.nn.functional.normalize(x)"""


@pytest.mark.parametrize("expression", UNMATCHED.split())
def test_an_old_hook_that_cannot_match_gets_only_grad_output(expression):
    def backward(hook):
        with layer.register_backward_hook(hook):
            (y := layer(leaf(flow, *PICTURES).float())).sum().backward()
        return y

    layer, seen = built(flow, expression), []
    y = backward(lambda m, grad_input, grad_output: seen.extend(grad_output))
    assert len(seen) == 1 and flow.equal(seen[0], flow.ones_like(y))
    for hook in lambda m, grads, _: grads[0], lambda m, _, grads: grads:
        with pytest.raises(NotImplementedError, match="register_full_backward_hook"):
            backward(hook)


@agrees
def test_a_module_may_use_the_name_hooks_and_clear_its_tables(fw):
    layer, seen = fw.nn.Tanh(), []
    layer._hooks = [layer.register_backward_hook(lambda *_: seen.append("old"))]
    layer._hooks.append(layer.register_forward_hook(lambda *_: seen.append("forward")))
    is_full = layer._is_full_backward_hook
    layer._backward_hooks.clear()
    layer(leaf(fw)).backward()
    return seen, is_full


@agrees
def test_bad_backward_hooks(fw):
    layer = scaling(fw)
    layer.register_full_backward_hook(lambda m, grads, _: grads * 2)
    return refusal(layer(leaf(fw)).backward), refusal(layer(leaf(fw)).add_, 1)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
@agrees
def test_hooks_on_every_module(fw, kind):
    model, seen = fw.nn.Sequential(fw.nn.Tanh(), fw.nn.Sigmoid()), []
    getattr(model, f"register_{kind}_hook")(lambda *_: seen.append("own"))
    register = getattr(fw.nn.modules.module, f"register_module_{kind}_hook")
    with register(lambda module, *_: seen.append(type(module).__name__)):
        model(leaf(fw)).backward()
    model(leaf(fw)).backward()
    return seen


@agrees
def test_hooks_on_every_registration(fw):
    hooks, seen = fw.nn.modules.module, []
    with (
        hooks.register_module_parameter_registration_hook(lambda m, name, x: seen.append(name)),
        hooks.register_module_buffer_registration_hook(lambda m, name, x: x + 1),
        hooks.register_module_module_registration_hook(lambda m, name, x: fw.nn.Sequential()),
    ):
        norm = fw.nn.BatchNorm1d(2)
        norm.child = fw.nn.ReLU()
    return seen, norm.num_batches_tracked, type(norm.child).__name__
