"""The backward pass: its results, its refusals and its use of memory."""

import gc
import sys
import weakref

import pytest

import rillflow as flow
from tests.scenarios import agrees, leaf, no_collector, refusal, values
from tests.settings import configured


@agrees
def test_gradients_accumulate_over_paths_and_passes(fw):
    x, y = leaf(fw, 2, 3), leaf(fw, 3, dtype="float32")
    for _ in range(2):
        shared = (x * y).sin()
        (shared * shared + shared[0] + x[1, ::2].sum()).sum().backward()
    return x.grad, y.grad


@agrees
def test_several_outputs_and_given_gradients(fw):
    x = leaf(fw, 3)
    y = x.exp()
    fw.autograd.backward([y, y.sum(), y], [values(fw, 3), None, values(fw, 3, dtype="float32")])
    return x.grad


@agrees
def test_a_gradient_shares_no_memory_and_has_its_leafs_strides(fw):
    a, b, seed = leaf(fw, 2, 3), values(fw, 3, 2).t().requires_grad_(), values(fw, 2, 3)
    (a + b).backward(seed)
    a.grad.mul_(2)
    return a.grad, b.grad, seed, a.grad.stride(), b.grad.stride()


@agrees
def test_patches_of_slices_never_write_into_anothers_gradient(fw):
    x, seed = leaf(fw, 4), values(fw, 4)
    y = x * 1
    fw.autograd.backward([y[1:], y, y[:2], y[0]], [seed[1:], seed, seed[:2], seed[0]])
    return x.grad, seed


@agrees
def test_only_the_named_inputs_get_gradients(fw):
    a, b = leaf(fw, 2), leaf(fw, 2, seed=1)
    middle = a * b
    (middle * b).sum().backward(inputs=[a, middle])
    return a.grad, b.grad, middle.grad


@agrees
def test_grad_leaves_grad_attributes_alone(fw):
    x = leaf(fw, 2)
    middle = x.exp()
    return fw.autograd.grad(middle.prod(), [middle, x, x]), x.grad


@agrees
def test_unused_inputs(fw):
    x, unused = leaf(fw, 2), leaf(fw, 3)
    options = [{"allow_unused": True}, {"materialize_grads": True}]
    found = [fw.autograd.grad(x.sum(), [x, unused], **option) for option in options]
    return found, refusal(fw.autograd.grad, x.sum(), unused)


@agrees
def test_batched_gradients(fw):
    x = leaf(fw, 3)
    return fw.autograd.grad(x.cumprod(0), x, values(fw, 4, 3), is_grads_batched=True)


@agrees
def test_a_fourth_derivative(fw):
    x = leaf(fw, 3)
    found = [(x.sin() / (2 + x)).exp()]
    for _ in range(4):
        found += fw.autograd.grad(found[-1].sum(), x, create_graph=True)
    return found


@agrees
def test_backward_can_record_itself(fw):
    x = leaf(fw, 2)
    (x**3).sum().backward(create_graph=True)
    first = x.grad
    first.sum().backward()
    return x.grad


@agrees
def test_a_second_pass_needs_retain_graph_only_if_tensors_were_saved(fw):
    x = leaf(fw, 2)
    saving, plain = x.exp().sum(), (x + 1).sum()
    saving.backward(retain_graph=True)
    for output in saving, plain, plain:
        output.backward()
    return refusal(saving.backward), x.grad


@agrees
def test_refusals(fw):
    x, grad = leaf(fw, 2), fw.autograd.grad
    return [
        refusal(x.backward),
        refusal(values(fw).backward),
        refusal(leaf(fw, dtype="complex64").backward),
        refusal(x.backward, values(fw, 3)),
        refusal(x.backward, 1.0),
        refusal(x.sum().backward, inputs=[]),
        refusal(grad, x.sum(), values(fw, 2)),
        refusal(grad, x.sum(), x, materialize_grads=True, allow_unused=False),
        refusal(fw.arange(2).requires_grad_),
        refusal((x * 2).requires_grad_, False),
        refusal(setattr, x, "grad", values(fw, 3)),
        refusal(setattr, x, "grad", values(fw, 2, dtype="float32")),
        refusal(setattr, x, "grad", 1),
    ]


@agrees
def test_detach_cuts_history_and_shares_memory(fw):
    x = leaf(fw, 2)
    y, z = x * 2, x * 3
    fw.detach(y).zero_()
    return y, y.detach(), fw.detach_(z) is z, z, z.grad_fn, (x * z).is_leaf


@agrees
def test_the_graph_can_be_walked(fw):
    x = leaf(fw, 2)
    y = x * values(fw, 2)
    (accumulator, number), constant = y.grad_fn.next_functions
    eigenvectors = fw.linalg.eigh(x.diag())[1]
    return accumulator.variable is x, number, constant, y.output_nr, eigenvectors.output_nr


def test_a_deep_graph_is_differentiated_and_freed_without_recursion():
    x = y = flow.ones((), requires_grad=True)
    for _ in range(5 * sys.getrecursionlimit()):
        y = y + x
    y.backward()
    assert x.grad.item() == y.item()
    node = weakref.ref(y.grad_fn)
    del y
    assert node() is None


def test_shared_subexpressions_are_visited_once():
    x = y = flow.ones((), dtype=flow.float64, requires_grad=True)
    for _ in range(100):
        y = y + y
    assert flow.autograd.grad(y, x)[0].item() == 2.0**100


def test_saved_tensors_are_freed_during_the_pass():
    first = leaf(flow, 3).sin()
    later = first.exp()
    memory, loss, seen = weakref.ref(later._storage), later.sum(), []
    first.register_hook(lambda grad: seen.append(memory()))
    with no_collector():
        del later
        assert memory() is not None
        loss.backward()
    assert seen == [None]


class SavesItsResult(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, result := x.exp())
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1]


def with_hooks(x):
    y = x.exp()
    y.register_hook(lambda grad: grad)
    y.retain_grad()
    return y


def with_packing(x):
    with flow.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        return x.exp()


def with_module_hooks(x):
    layer = flow.nn.Tanh()
    layer.register_full_backward_hook(lambda *grads: None)
    return layer(x)


PROGRAMS = {
    "saved result": lambda x: x.exp().tanh(),
    "in place": lambda x: (x * 1).add_(x).sigmoid_(),
    "through a view": lambda x: (x * 1)[1:].mul_(x[:-1]).exp_(),
    "function": SavesItsResult.apply,
    "hooks": with_hooks,
    "packing": with_packing,
    "module hooks": with_module_hooks,
    "checkpoint": lambda x: flow.utils.checkpoint.checkpoint(flow.exp, x, use_reentrant=False),
    "second order": lambda x: flow.autograd.grad(x.tanh().sum(), x, create_graph=True)[0],
    "functional": lambda x: flow.autograd.functional.hvp(flow.prod, x, x, create_graph=True)[1],
    "func": lambda x: flow.func.jacfwd(flow.exp)(x),
}


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_graph_has_no_reference_cycles(name, differentiate):
    with no_collector():
        x = leaf(flow, 3)
        y = PROGRAMS[name](x)
        if differentiate:
            y.sum().backward(retain_graph=True)
        references = [weakref.ref(item) for item in (x, y, y.grad_fn, y._storage)]
        del x, y
        assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("plans", [False, True])
def test_a_training_step_leaves_nothing_to_the_collector(plans):
    nn = flow.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(True), nn.Flatten())
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(flow.rand(2, 1, 2, 2)), flow.tensor([0, 1])).backward()
        optimizer.step()

    with configured(plans=plans, plan_after=0):
        step(), step(), step()  # Linking a kernel leaves cycles.
        gc.collect()
        with no_collector():
            step()
            assert gc.collect() == 0
