"""A traced module is right wherever it runs, and its file is right or names the user's line."""

import copy
import io
import pickle

import pytest

import rillflow as flow
from rillflow import jit, nn
from rillflow.testing import assert_close
from tests.jit.models import Net, reloaded, saved


def gradients(module, *inputs):
    module.zero_grad()
    module(*inputs).square().sum().backward()
    return {name: x.grad for name, x in module.named_parameters()}


def test_it_shares_parameters_and_trains_at_other_sizes():
    model, x = Net(), flow.randn(3, 2, 6, 8)
    traced = jit.trace(model, flow.randn(1, 2, 4, 4))
    assert isinstance(traced, jit.ScriptModule) and traced.head.weight is model.head.weight
    assert list(traced.state_dict()) == list(model.state_dict())
    twin, loaded = copy.deepcopy(model), reloaded(traced)
    expected = gradients(twin, x)
    for module in traced, loaded:
        assert_close(gradients(module, x), expected)
        assert_close(module.state_dict(), twin.state_dict())
    for module in traced, loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(traced)):
        assert_close(module.eval()(x), twin.eval()(x))
    assert model.training
    assert_close(traced.double()(x.double()), twin.double()(x.double()))
    assert_close(reloaded(traced)(x.double()), twin(x.double()))
    with pytest.raises(RuntimeError, match="float32"):
        loaded.double()(x)


def test_training_does_not_reach_what_was_traced_for_evaluation():
    traced = jit.trace(nn.Dropout().eval(), x := flow.ones(50))
    for module in traced, reloaded(traced):
        assert module.train()(x).equal(x)
    assert traced(x.double()).equal(x.double())


def test_python_values_are_kept():
    traced = [jit.trace(lambda x: x * k, flow.ones(2)) for k in range(3)]  # noqa: B023
    assert [one(flow.ones(5))[0].item() for one in traced] == [0, 1, 2]


SIZED = {
    "branch": lambda x: x if x.shape[0] > 2 else -x,
    "loop": lambda x: sum(x[i] for i in range(x.shape[0])),
    "number": lambda x: x / int(x.shape[0]),
}


@pytest.mark.parametrize("name", SIZED)
def test_another_size_is_right_or_names_the_line(name):
    function = SIZED[name]
    loaded = reloaded(traced := jit.trace(function, flow.ones(3, 2)))
    assert_close(traced(x := flow.randn(2, 2)), function(x))
    assert_close(loaded(y := flow.randn(3, 5)), function(y))
    with pytest.raises(RuntimeError, match=f"test_trace.py:{function.__code__.co_firstlineno}"):
        loaded(x)


def test_a_branch_on_a_value_runs_but_is_not_saved(tmp_path):
    traced = jit.trace(lambda x: x if x.sum() > 0 else -x, flow.ones(2))
    assert traced(-flow.ones(2)).tolist() == [1, 1]
    (path := tmp_path / "old.pt").write_text("old")
    with pytest.raises(RuntimeError, match=r"jit.save.*values are not known.*test_trace.py"):
        traced.save(path)
    assert path.read_text() == "old"


class Stopping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(flow.tensor([1.0, 2.0]))

    def forward(self, x):
        y = x * self.weight
        with flow.no_grad():
            scale = y.exp() + self.weight
        return y * y.detach() * scale + self.weight.detach() * y.data + self.weight.data[0] * y


def test_gradients_stop_where_they_do_in_the_model():
    model, x = Stopping(), flow.randn(3, 2)
    with flow.no_grad():
        traced = jit.trace(model, x)
    assert "detach" in traced.code
    expected = gradients(copy.deepcopy(model), x)
    for module in traced, reloaded(traced):
        assert_close(gradients(module, x), expected)


def clipped_outside_autograd(x):
    y = x * 3
    with flow.no_grad():
        y.clamp_(max=1)
    return y


@pytest.mark.parametrize(
    "function",
    [flow.median, lambda x: x.index_fill(0, flow.tensor([0, 0]), x[1]), clipped_outside_autograd],
)
def test_an_input_gets_its_gradient_though_the_example_needed_none(function):
    traced, x = jit.trace(function, flow.ones(3)), flow.ones(3, requires_grad=True)
    assert_close(*(flow.autograd.grad(f(x).sum(), x) for f in (traced, function)))


class Reversed(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -g


def test_a_functions_own_gradient_is_kept_or_refused():
    weight = flow.ones(2, requires_grad=True)
    jit.trace(lambda x: x * weight, flow.ones(2))(flow.ones(2)).sum().backward()
    assert weight.grad.tolist() == [1, 1]
    traced = jit.trace(lambda x: Reversed.apply(x) * 2, flow.ones(2))
    assert flow.autograd.grad(traced(weight).sum(), weight)[0].tolist() == [-2, -2]
    with pytest.raises(RuntimeError, match=r"autograd.Function, at test_trace.py"):
        reloaded(traced)(weight).sum().backward()


def test_hooks_run():
    model, seen = nn.Sequential(nn.Linear(2, 2)), []
    traced = jit.trace(model, x := flow.ones(2, requires_grad=True))
    traced.get_submodule("0").register_forward_hook(lambda *arguments: seen.append("forward"))
    traced(x)
    model[0].register_full_backward_hook(lambda *arguments: seen.append("backward"))
    jit.trace(model, x)(x).sum().backward()
    assert seen == ["forward", "backward"]


class Two(nn.Module):
    def forward(self, a, skipped=None, b=None):
        return {"difference": a - b, "tracing": a * jit.is_tracing()}

    def double_of(self, x):
        return [2 * x]


def test_keywords_and_methods():
    a, b = flow.randn(2, 3)
    traced = jit.trace(Two(), example_kwarg_inputs={"b": b, "a": a}, strict=False)
    assert not jit.is_tracing()
    for module in traced, reloaded(traced):
        for result in module(a, b), module(b=b, a=a):
            assert_close(result, {"difference": a - b, "tracing": a})
    loaded = reloaded(jit.trace_module(Two(), {"double_of": a}))
    assert_close(loaded.double_of(flow.ones(5)), [flow.full((5,), 2.0)])
    with pytest.raises(RuntimeError, match="no forward"):
        loaded(a)


def test_the_check_finds_state_in_python():
    numbers = iter(range(100))
    with pytest.raises(jit.TracingCheckError):
        jit.trace(lambda x: x + next(numbers), flow.ones(2))
    traced = jit.trace(lambda x: x + next(numbers), flow.ones(2), check_trace=False)
    assert traced(flow.ones(2)).equal(traced(flow.ones(2)))


@pytest.mark.parametrize(
    "make", [jit.script, lambda model: jit.trace(model, flow.ones(1, 2, 4, 4))]
)
def test_freezing(make):
    model, x = Net(), flow.randn(2, 2, 4, 6)
    with pytest.raises(RuntimeError, match="eval"):
        jit.freeze(make(model))
    frozen, expected = jit.freeze(make(model.eval())), model(x)
    nn.init.zeros_(model.head.weight)
    assert not list(frozen.parameters()) and not frozen(x).requires_grad
    for module in frozen, frozen.train(), reloaded(frozen):
        assert_close(module(x), expected)


def test_extra_files_and_devices():
    file = saved(jit.trace(Net().eval(), flow.ones(1, 2, 4, 4)), _extra_files={"é/a.txt": "é"})
    extra = {"é/a.txt": "", "absent": ""}
    loaded = jit.load(io.BytesIO(file), "meta", extra)
    assert extra == {"é/a.txt": "é".encode(), "absent": ""}
    assert loaded(flow.ones(5, 2, 4, 4, device="meta")).shape == (5, 3)
    moved = reloaded(jit.trace(nn.Sequential(Made()), flow.ones(3))).to("meta")
    assert moved(flow.ones(4, device="meta")).is_meta


class Made(Stopping):
    def forward(self, x):
        return x * flow.arange(x.shape[0]) * (self.weight * flow.tensor([1.0, 3.0])).sum()


def test_a_loaded_module_is_captured_compiled_and_saved_again():
    model, x = Net().eval(), flow.randn(3, 2, 6, 4)
    loaded = reloaded(jit.trace(model, flow.ones(2, 2, 4, 4)))
    outer = jit.trace(nn.Sequential(loaded, nn.Identity()).eval(), flow.ones(2, 2, 4, 4))
    for module in reloaded(loaded), reloaded(outer), nn.Graph.trace(loaded):
        assert_close(module(x), model(x))


def test_a_changed_attribute_counts_at_every_size():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.scale, self.shift = nn.LeakyReLU(0.5), 1, flow.zeros(())

        def forward(self, x):
            return self.act(x) * self.scale + self.shift

    x = -flow.ones(2, 3)
    changes = {"act": nn.LeakyReLU(0.25), "scale": 3, "shift": flow.ones(())}
    for name, value in changes.items():
        traced = jit.trace(model := Scaled(), x)
        setattr(model, name, value)
        assert_close(traced(x), x / 2)
        setattr(traced, name, value)
        assert_close((traced(x), traced(x[0]), reloaded(traced)(x)), (y := model(x), y[0], y))


def test_untied_weights_are_followed_or_refused():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), flow.randn(2, 3)
    model[1].weight = model[0].weight
    loaded = reloaded(traced := jit.trace(model, x))
    loaded.load_state_dict(model.state_dict(), assign=True)
    assert_close(loaded(x), model(x))
    exported = flow.export.export(model, (x,)).module()
    for module in model, traced, loaded, exported:
        module.get_submodule("1").weight = nn.Parameter(flow.ones(3, 3))
    assert_close((traced(x), reloaded(traced)(x)), (model(x), model(x)))
    for use in lambda: loaded(x), lambda: exported(x), lambda: saved(loaded):
        with pytest.raises(RuntimeError, match="must stay tied"):
            use()
