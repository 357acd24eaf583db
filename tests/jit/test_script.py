"""A saved script keeps its branches, or is refused."""

import copy
import functools
import inspect
import pickle
import random

import numpy as np
import pytest

import rillflow as flow
from rillflow import jit, nn
from rillflow.testing import assert_close
from tests.jit.models import Branching, Net, reloaded


def test_it_needs_no_example_and_follows_the_mode(tmp_path):
    model, x = Net(), flow.randn(3, 2, 4, 6)
    scripted = pickle.loads(pickle.dumps(jit.script(model)))
    assert isinstance(scripted, jit.ScriptModule) and not isinstance(model, jit.ScriptModule)
    scripted.save(tmp_path / "net.pt")
    loaded = reloaded(jit.load(tmp_path / "net.pt"))
    assert_close(loaded(x), model(x))
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close(loaded.double().eval()(x.double()), model.double().eval()(x.double()))
    assert loaded.classes == 3 and loaded.features[0](x.double()).shape == (3, 4, 4, 6)
    with pytest.raises(AttributeError, match="fixed"):
        loaded.classes = 4


def test_modes_absent_arguments_writes_and_draws():
    model, x = Branching(), flow.randn(2)
    loaded = reloaded(jit.script(model))
    for mode in True, False:
        for arguments in {}, {"mask": x}, {"scale": 3}:
            assert_close(loaded.train(mode)(x, **arguments), model.train(mode)(x, **arguments))
    assert not loaded.noise().equal(loaded.noise())
    with pytest.raises(AssertionError, match="forward"):
        loaded(x[None])


@pytest.mark.parametrize(
    "layer", [nn.Linear(4, 2), nn.LSTM(4, 2), nn.TransformerEncoderLayer(4, 2, 8), nn.Dropout()]
)
def test_a_layer_alone(layer):
    x = flow.randn(3, 2, 4)
    assert_close(reloaded(jit.script(layer)).eval()(x), copy.deepcopy(layer).eval()(x))


def forked(x):
    y = x * 2
    if x.dim() > 1:
        raise ValueError("a vector is needed")
    if y.sum() > 0 and x.shape[0] > 1:
        return y + x
    return {"negated": -y} if x[0] < 0 else x


def test_branches_on_values_and_sizes_are_kept():
    loaded = reloaded(reloaded(jit.script(forked)))
    for x in map(flow.tensor, ([1.0, 2.0], [1.0], [-3.0, 1.0], [1.0, -4.0])):
        assert_close(loaded(x), forked(x))
    with pytest.raises(ValueError, match="a vector is needed"):
        loaded(flow.ones(1, 1))


REFUSED = {
    "many": lambda x: [x if x[i] > 0 else -x for i in range(7)],
    "loop": lambda x: [x[i] for i in range(x.size(0))],
    "type": lambda x: x if isinstance(x, flow.Tensor) else x[0],
    "is_tensor": lambda x: x if flow.is_tensor(x) else x[0],
    "hasattr": lambda x: x if hasattr(x, "keys") else -x,
    "table": lambda x: x * {1: 2}.get(x.ndim, 1),
    "numpy": lambda x: x.numpy(),
    "identity": lambda x: x if x.dtype is flow.float32 else -x,
    "flag": lambda x, flag=True: x if flag is True else -x,
    "class": lambda x: x if type(x) in (flow.Tensor,) else -x,
    "str": lambda x: x if str(x.device) == "cpu" else -x,
    "format": lambda x: x if f"{x.dtype}".endswith("32") else -x,
    "autocast": flow.autocast("cpu")(lambda x: x @ x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_branch_is_refused(name):
    line = inspect.unwrap(REFUSED[name]).__code__.co_firstlineno
    with pytest.raises(RuntimeError, match=rf"test_script.py:{line}.*jit.trace"):
        reloaded(jit.script(REFUSED[name]))


def test_state_in_python_is_refused():
    class Counter(nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x * self.count

    with pytest.raises(RuntimeError, match="changes the attribute count"):
        reloaded(scripted := jit.script(Counter()))
    assert scripted.count == 0
    with pytest.raises(TypeError, match="needs what"):
        reloaded(Counter())


def test_a_value_may_be_text_in_a_message():
    def checked(x):
        print(f"shape {x.shape}", type(x))
        if x.dim() != 2:
            message = f"got {x.shape}"
            raise ValueError(message)
        return -x

    loaded = reloaded(jit.script(checked))
    assert_close(loaded(x := flow.randn(2, 2)), -x)
    with pytest.raises(ValueError, match="got"):
        loaded(x[0])


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: flow.manual_seed(71) and 1]
)
def test_another_generator_is_refused(draw):
    with pytest.raises(RuntimeError, match="generator"):
        reloaded(jit.script(lambda x: x * draw()))


def test_unpacking_checks_the_length():
    def area(x):
        height, width = x.shape
        return height * width

    loaded = reloaded(jit.script(area))
    assert loaded(flow.ones(2, 3)) == 6
    with pytest.raises(AssertionError, match="unpack 2"):
        loaded(flow.ones(2, 3, 4))


def test_none_is_only_for_optional_arguments():
    loaded = reloaded(jit.script(lambda x, pair: x if pair is None or pair[1] is None else -x))
    assert_close(loaded(x := flow.ones(2), (x, x)), -x)
    for pair in None, (x, None):
        with pytest.raises(TypeError, match="pair cannot be None"):
            loaded(x, pair)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.average = nn.Linear(2, 2), nn.Parameter(flow.zeros(2))

    def forward(self, x):
        with flow.no_grad():
            self.average.lerp_(target := self.layer(x), 0.5)
        return (self.layer(x) * target + self.average).sum()


def test_no_grad_is_kept():
    model, x = Averaging(), flow.randn(2)
    with flow.no_grad(), flow.autocast("cpu"):  # The modes around a save are not the script's.
        loaded = reloaded(reloaded(jit.script(model)))
    model(x).backward(), loaded(x).backward()
    for ours, theirs in zip(loaded.parameters(), model.parameters(), strict=True):
        assert_close((ours, ours.grad), (theirs, theirs.grad))


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = [lambda x: self.dropout(x), functools.partial(self.dropped, 1)]
        self.dropout = nn.Dropout()
        self.calls.append(lambda x, layer=self.dropout: layer(x))

    def dropped(self, scale, x):
        return self.dropout(x) * scale

    def forward(self, x):
        return [call(x) for call in self.calls]


@pytest.mark.parametrize("make", [jit.script, lambda model: jit.trace(model, flow.ones(64))])
def test_closures_follow_the_copys_mode(make):
    copied, x = make(model := Indirect()).eval(), flow.ones(64)
    for module in copied, reloaded(copied):
        assert_close(module(x), [x] * 3)
    assert not any(y.equal(x) for y in model(x))


def test_a_compiled_forward_follows_the_copys_mode():
    (model := nn.Dropout()).compile()
    assert_close(jit.script(model).eval()(x := flow.ones(64)), x)


@flow.fx.wrap
def wrapped(x):
    return x if x.dim() > 1 else flow.sum(x, dim=0, dtype=x.dtype)


def test_a_function_that_fx_keeps_whole_is_saved_as_its_steps():
    loaded = reloaded(jit.script(lambda x: {"result": wrapped(x)}))
    for x in flow.ones(2), flow.ones(2, 2):
        assert_close(loaded(x)["result"], wrapped(x))
