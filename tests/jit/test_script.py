"""A saved script keeps its branches, or is refused."""

import copy
import pickle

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
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_branch_is_refused(name):
    line = REFUSED[name].__code__.co_firstlineno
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
