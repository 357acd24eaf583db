"""Subclasses, tensor-likes and function modes, each beside PyTorch."""

import copy
import functools
import io
import pickle
import threading

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow.mock_torch import enable
from tests.twins import both


def alike(program):
    """A test that `program(framework)` gives exactly what it gives under PyTorch."""

    def test():
        ours, theirs = both(program)
        assert ours == theirs

    return test


def no_subclasses(fw):
    return (fw._C if fw is torch else fw.overrides).DisableTorchFunctionSubclass()


def name_of(fw, func):
    """Without its namespace, since `layer_norm` and `F.layer_norm` are one function here."""
    path = fw.overrides.resolve_name(func) or func.__name__
    return path.partition(".")[2] if ".Tensor." in path else path.rpartition(".")[2]


def classes(value):
    return list(map(classes, value)) if isinstance(value, tuple | list) else type(value).__name__


def logged(fw, log):
    class Logged(fw.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            log.append(name_of(fw, func))
            return super().__torch_function__(func, types, args, kwargs)

    return Logged


CALLS = """
    x + 1; 1 + x; p + x; x - p; 1 - x; 2 * x; x / 2; x // 2; 2 // x; x % 2; 2 % x; x @ x; 2**x; x**2
    i & i; 1 | i; i << 1; -x; abs(x); ~i; x == 1; x != 1; x < 1; 1 < x; x.__imul__(2); x + array
    bool(s); int(s); float(s); len(x); reversed(x); 1 in x; hash(x); x.tolist(); s.item(); x.numpy()
    x[0]; p[i]; p[0, i]; x.__setitem__(0, 1); x.T; x.data; x.grad; x.shape[0]; x.size(0); x.dim()
    setattr(x, "requires_grad", True); x.is_contiguous(); x.numel(); x.is_leaf; x.view(4)
    x.as_subclass(fw.Tensor); type(x)(p); fw.Tensor(x); fw.tensor(x); fw.as_tensor(x)
    x.new_zeros(2); fw.zeros_like(x); x.max(0); x.split(1); x.double(); p.add_(x); p.to(x)
    fw.add(x, 1); x.add(1); fw.Tensor.add(p, x); fw.add(p, other=x); fw.add(p, p, out=x)
    fw.cat([p, x]); fw.stack(tensors=(p, x)); fw.einsum("ij,jk", p, x); fw.fft.fft(x)
    F.linear(p, x); F.layer_norm(x, (2,)); F.cross_entropy(x, i); F.dropout(x); F.gelu(x)
    fw.nn.Linear(2, 2)(x); fw.nn.init.uniform_(x); fw.nn.init.zeros_(x); g.sum().backward()
    fw.autograd.grad(g.sum(), g); fw.autograd.backward(g.sum()); x.detach(); fw.is_tensor(x)
    fw.Tensor._make_subclass(type(x), x)
"""


@pytest.mark.parametrize("call", [x.strip() for x in CALLS.strip().replace("\n", ";").split(";")])
def test_what_an_override_sees_and_gives(call):
    def program(fw):
        cls = logged(fw, log := [])
        given = {
            "x": fw.ones(2, 2),
            "s": fw.ones(()),
            "i": fw.ones(2, dtype=fw.long),
            "g": fw.ones(2, requires_grad=True),
        }
        names = {name: x.as_subclass(cls) for name, x in given.items()}
        names |= {"fw": fw, "F": fw.nn.functional, "p": fw.ones(2, 2), "array": np.ones(2)}
        return classes(eval(call, names)), log

    ours, theirs = both(program)
    assert ours[0] == theirs[0]
    assert ours[1] == theirs[1] or "array" in call  # PyTorch leaves that sum to NumPy.


@alike
def test_func_is_what_a_table_holds(fw):
    functional = fw.nn.functional
    table = [fw.add, fw.Tensor.add, functional.relu, fw.Tensor.__getitem__, fw.Tensor.size]
    table += [fw.Tensor.shape.__get__, fw.Tensor.T.__get__, fw.Tensor.__eq__]

    class Indexed(fw.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            known = fw.overrides.is_tensor_method_or_property(func)
            return {f: i for i, f in enumerate(table)}[func], func.__name__, known

    x = fw.ones(2).as_subclass(Indexed)
    return fw.add(x, x), x.add(x), x + 1, functional.relu(x), x[0], x.size(), x.shape, x.T, x == 1


@alike
def test_subclasses_come_before_their_bases_and_then_from_the_left(fw):
    tried = []

    class Declining:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            tried.append((cls.__name__, [t.__name__ for t in types]))
            return NotImplemented

        def __radd__(self, other):
            return "reflected"

    first, second = (type(name, (Declining,), {}) for name in "AB")
    child = type("C", (second,), {})
    with pytest.raises(TypeError, match="__torch_function__"):
        fw.cat([fw.ones(1), first(), second(), first(), child()])
    return tried, fw.ones(1) + first(), fw.overrides.is_tensor_like(first())


@alike
def test_the_results_of_two_subclasses(fw):
    left, right = (type(name, (fw.Tensor,), {}) for name in ("Left", "Right"))
    a, b, c = (fw.ones(1).as_subclass(cls) for cls in (left, right, type("Child", (left,), {})))
    with pytest.raises(TypeError):
        fw.add(a, b)
    with pytest.raises(TypeError):
        a + b
    return classes([a + c, c + a, *a, a == None, a != "text"])  # noqa: E711


@alike
def test_a_class_that_is_no_tensor_takes_over(fw):
    class Diagonal:
        def __init__(self, value):
            self.value = value

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func(
                *(x.value * fw.eye(2) if type(x) is cls else x for x in args), **kwargs or {}
            )

    @fw.overrides.wrap_torch_function(lambda x, scale=1: (x,))
    def scaled_trace(x, scale=1):
        return x.trace() * scale

    def total(x):
        if fw.overrides.has_torch_function_unary(x):
            return fw.overrides.handle_torch_function(total, (x,), x)
        return x.sum()

    d, x = Diagonal(3), fw.ones(2, 2)
    results = fw.mean(d), x @ d, x * d, x.mm(d), scaled_trace(d, scale=2), total(d)
    values = x, fw.nn.Parameter(x), d, 1, [d]
    return [y.tolist() for y in results], list(map(fw.overrides.has_torch_function_unary, values))


def test_an_overrides_exception_comes_out_unchanged():
    error = ValueError("mine")

    class Failing(flow.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise error

    x = flow.ones(2).as_subclass(Failing)
    for call in flow.exp, len, list, flow.nn.Linear(2, 2), lambda x: 1 + x, flow.nn.init.normal_:
        with pytest.raises(ValueError, match=r"^mine$") as caught:
            call(x)
        assert caught.value is error


@alike
def test_a_class_that_only_some_operators_keep(fw):
    """This is how torchvision's images and boxes behave."""
    keeping = {fw.Tensor.clone, fw.Tensor.to, fw.Tensor.detach, fw.Tensor.requires_grad_}

    class Boxes(fw.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with no_subclasses(fw):
                result = func(*args, **kwargs or {})
            if func in keeping and isinstance(args[0], cls):
                result = result.as_subclass(cls)
                result.format = args[0].format
            elif isinstance(result, cls):
                return result.as_subclass(fw.Tensor)
            return result

        @property
        def shape(self):
            with no_subclasses(fw):
                return super().shape

    x = fw.ones(2, 4).as_subclass(Boxes)
    x.format = "xyxy"
    results = x.clone(), x.to(fw.float64), x + 1, x[0], fw.clone(x), x.add_(1), copy.copy(x)
    results += (fw.nn.Parameter(x),)
    return classes(results), [getattr(y, "format", None) for y in results], tuple(x.shape)


@alike
def test_a_changed_class_and_several_bases(fw):
    class Sized(fw.Tensor):
        def dim(self):
            return "own"

    cls = type("Both", (logged(fw, log := []), Sized), {})
    x = fw.ones(2)
    for _ in range(8):  # The plain tensor has a plan by now.
        x + x
    x.__class__ = cls
    return x.dim(), x.size(0), classes(x + x), log


@alike
def test_operators_call_no_method_that_a_subclass_redefines(fw):
    def own(self, *args, **kwargs):
        raise AssertionError("an operator called the subclass's method")

    members = dict.fromkeys(["to", "clone", "sum", "unsqueeze", "__mul__", "__getitem__"], own)
    seen = []
    for base in fw.Tensor, fw.nn.Parameter:
        x = fw.Tensor._make_subclass(type("Own", (base,), members), fw.ones(2), True)
        results = x.double(), fw.outer(x, x), fw.stack([x, x]), fw.dot(x, x)
        sum(map(fw.sum, results)).backward()
        with fw.no_grad():
            x += 1
            x.unsqueeze_(0)
        seen += classes(results), x.contiguous() is x, x.tolist(), x.grad.tolist()
    return seen


@alike
def test_printing(fw):
    picture, weight = type("Picture", (fw.Tensor,), {}), type("W", (fw.nn.Parameter,), {})
    x = fw.ones(2, 2).as_subclass(picture)
    return repr(x), f"{x}", str(fw.nn.Parameter(x)), repr(weight(fw.ones(2)))


@alike
def test_training_with_subclasses(fw):
    cls, weight = logged(fw, []), type("Weight", (fw.nn.Parameter,), {})
    layer = fw.nn.Linear(2, 1)
    layer.weight, layer.bias = fw.nn.Parameter(fw.ones(1, 2).as_subclass(cls)), weight(fw.ones(1))
    layer.steps = fw.nn.Buffer(fw.ones(1).as_subclass(cls))
    layer.double().load_state_dict(layer.state_dict())
    x = fw.tensor([[1.0, 2.0]], dtype=fw.float64, requires_grad=True)
    for make in functools.partial(fw.optim.SGD, momentum=0.5), fw.optim.AdamW:
        optimizer = make(layer.parameters(), lr=0.125)
        for _ in range(7):
            optimizer.zero_grad()
            (loss := layer(x.as_subclass(cls)).square().sum()).backward()
            fw.nn.utils.clip_grad_norm_(layer.parameters(), 2.0)
            optimizer.step()
    tensors = loss, layer.weight, layer.weight.grad, layer.bias, layer.bias * 2, x.grad
    tensors += tuple(layer.state_dict().values())
    return [
        (type(y).__name__, isinstance(y, fw.nn.Parameter), y.detach().numpy().round(6).tolist())
        for y in tensors
    ]


@alike
def test_recurrent_layers_keep_the_class(fw):
    x = fw.ones(3, 2).as_subclass(logged(fw, []))
    return classes([fw.nn.LSTM(2, 2)(x), fw.nn.GRUCell(2, 2)(x), fw.FloatTensor(x)])


@alike
def test_backward_shows_an_override_none_of_its_formulas(fw):
    x = fw.ones(2, requires_grad=True)
    y = x.as_subclass(logged(fw, log := []))
    (y * y).exp().as_subclass(fw.Tensor).sum().backward()
    return log, classes(x.grad)


class Measured(flow.Tensor):
    """Its override needs the attribute, so a copy must not call it too early."""

    def __new__(cls, data, unit):
        return super().__new__(cls, data)

    def __init__(self, data, unit):
        self.unit = unit

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        first = args[0][0] if isinstance(args[0], list) else args[0]
        unit, result = first.unit, super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.unit = unit
        return result


class Slotted(flow.Tensor):
    __slots__ = ("unit",)


class Encoded(flow.Tensor):
    def __getstate__(self):
        return self.unit.encode().hex()

    def __setstate__(self, state):
        self.unit = bytes.fromhex(state).decode()


def saved_and_loaded(x):
    flow.save(x, file := io.BytesIO())
    with flow.serialization.safe_globals([type(x)]):
        return flow.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("cls", [Measured, Slotted, Encoded])
@pytest.mark.parametrize(
    "again", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_copies_keep_the_class_and_its_attributes(cls, again):
    x = flow.tensor([1.0, 2.0]).as_subclass(cls)
    x.unit = "m"
    y = again(x.requires_grad_())
    assert (type(y), y.unit, y.tolist(), y.requires_grad) == (cls, "m", [1, 2], True)


def test_a_copied_parameter_of_a_subclass_is_still_one():
    parameter = flow.nn.Parameter(Measured([1.0], "m"))
    parameter.grad = flow.ones(1)
    assert isinstance(saved_and_loaded(parameter), flow.nn.Parameter)
    assert isinstance(twin := copy.deepcopy(parameter), flow.nn.Parameter) and twin.grad == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_keep_the_class(workers):
    samples = [Measured(flow.ones(2**15), "m") for _ in range(2)]
    (batch,) = flow.utils.data.DataLoader(samples, 2, num_workers=workers)
    assert (type(batch), batch.unit, batch.shape) == (Measured, "m", (2, 2**15))


def logging_mode(fw, log, tag=""):
    class Logging(fw.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            log.append(tag + name_of(fw, func))
            return func(*args, **kwargs or {})

    return Logging()


@alike
def test_modes_see_each_call_once_from_the_innermost(fw):
    layer, cls = fw.nn.Sequential(fw.nn.Linear(2, 2), fw.nn.LayerNorm(2)), logged(fw, log := [])
    for _ in range(8):  # Plans must not hide these calls later.
        layer(fw.ones(1, 2)).sum().backward()
    with logging_mode(fw, log, "outer "), logging_mode(fw, log, "inner "):
        layer(fw.ones(1, 2)).sum().backward()
        fw.manual_seed(0)
        result = fw.tensor([1.0]).as_subclass(cls) + 1
        (thread := threading.Thread(target=fw.zeros, args=(1,))).start()
        thread.join()
    return log, classes(result), classes(fw.ones(1))


@alike
def test_a_mode_replaces_an_operator(fw):
    class Subtracting(fw.overrides.BaseTorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is fw.neg:
                raise KeyError("mine")
            return super().__torch_function__(
                fw.sub if func is fw.add else func, types, args, kwargs
            )

    x = fw.ones(1)
    with Subtracting():
        with pytest.raises(KeyError, match="mine"):
            fw.neg(x)
        results = [fw.add(x, 3), x + 3]
        with (fw._C if fw is torch else fw.overrides).DisableTorchFunction():
            results.append(fw.add(x, 3))
        with no_subclasses(fw):
            results.append(fw.add(x, 3))
    return [y.item() for y in (*results, fw.add(x, 3))]


def test_a_class_can_turn_its_override_off():
    with enable():
        from torch import _C

    class Plain(flow.Tensor):
        __torch_function__ = _C._disabled_torch_function_impl

    assert type(Plain(2) + 1) is flow.Tensor
    assert _C.DisableTorchFunctionSubclass is flow.overrides.DisableTorchFunctionSubclass


def test_torch_dispatch_is_refused():
    for base in flow.Tensor, flow.nn.Parameter:
        cls = type("Hooked", (base,), {"__torch_dispatch__": classmethod(print)})
        for make in cls.__new__, cls._make_subclass, lambda cls, x: x.as_subclass(cls):
            with pytest.raises(NotImplementedError, match="does not call __torch_dispatch__"):
                make(cls, flow.ones(2))


def test_a_graph_refuses_an_override_that_it_would_skip():
    class Doubling(flow.nn.Graph):
        def build(self, x):
            return x * 2

    graph = Doubling()
    assert graph(flow.ones(1)) == 2 and graph(flow.ones(1).as_subclass(Slotted)).item() == 2
    with pytest.raises(RuntimeError, match="Measured has its own __torch_function__"):
        graph(Measured([1.0], "m"))
    x = flow.ones(1)
    with logging_mode(flow, []), pytest.raises(RuntimeError, match="TorchFunctionMode"):
        graph(x)


@alike
def test_functions_are_listed_as_overridable_or_ignored(fw):
    listed, ignored = fw.overrides.get_overridable_functions(), fw.overrides.get_ignored_functions()
    places = [
        (fw, "add"), (fw, "tensor"), (fw, "from_numpy"), (fw, "is_tensor"), (fw.linalg, "inv"),
        (fw.nn.functional, "relu"), (fw.Tensor, "add"), (fw.Tensor, "as_subclass"),
        (fw.Tensor.shape, "__get__"),
    ]  # fmt: skip
    return [(getattr(x, name) in listed[x], getattr(x, name) in ignored) for x, name in places]


def test_the_aliases_have_the_switches_at_the_top_level_too():
    with enable():
        import torch as aliased

        assert aliased.DisableTorchFunctionSubclass is flow.overrides.DisableTorchFunctionSubclass
