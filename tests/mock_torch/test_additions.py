from collections import OrderedDict, namedtuple
from importlib import import_module as imported

import pytest
import torch

import rillflow as flow
from rillflow.mock_torch import _table, enable
from tests.scenarios import assert_same


def test_every_listed_name_is_there_only_while_the_aliases_are_on():
    with enable():
        for path in sorted(_table.MODULES):
            for name, value in _table.names_in(path).items():
                assert hasattr(imported(path), name) or value is _table.LACKING, name
    assert not hasattr(flow, "package") and not hasattr(flow.distributed, "pipelining")
    assert not hasattr(flow.nn.attention, "__path__")


def test_placeholders_can_be_named_but_not_called():
    with enable():
        from torch.package import PackageExporter

        class Mine(PackageExporter):
            pass

        assert flow.package.PackageExporter is PackageExporter
        assert not isinstance(1, PackageExporter | Mine)
        for kind in PackageExporter, Mine:
            with pytest.raises(NotImplementedError, match=r"lacks torch\.package\.PackageExporter"):
                kind()
        assert not hasattr(flow.package, "absent") and not hasattr(PackageExporter, "absent")
        with pytest.raises(ModuleNotFoundError):
            imported("torch.package.absent")


def test_lazy_gives_placeholders_for_all_that_is_missing(capsys):
    with enable(lazy=True, verbose=True):
        with pytest.raises(NotImplementedError, match=r"torch\.absent\.deep\.Thing\.method"):
            imported("torch.absent.deep").Thing.method()
        assert flow.utils.checkpoint is imported("rillflow.utils.checkpoint")
    assert "torch.absent.deep.Thing" in capsys.readouterr().err
    assert not hasattr(flow, "absent")


def test_hints_change_nothing():
    with enable():
        assert flow.jit.script(len) is flow.jit.ignore(drop=True)(len) is len
        assert flow.jit.ignore(True)(len) is len
        for target in classmethod(len), [len, abs], {"a": 1}:
            assert flow.jit.unused(target) is flow.jit.script(target) is target


def test_foreach_takes_lists_only():
    with enable(), pytest.raises(TypeError, match="_foreach_add: expected a list"):
        flow._foreach_add(flow.ones(2), flow.ones(2))


@pytest.mark.parametrize(
    ("function", "wrap"), [(lambda xs: xs[0] * 2, lambda x: [x]), (lambda x: [x * 2], lambda x: x)]
)
def test_a_registered_gradient_is_never_lost_in_a_list(function, wrap):
    argument = wrap(flow.ones(1, requires_grad=True))
    with enable():
        op = flow.library.custom_op("tests::listed", function, mutates_args=())
    op.register_autograd(lambda ctx, grad: grad)
    with flow.no_grad():
        assert op(argument)[0] == 2
    with pytest.raises(NotImplementedError, match="list"):
        op(argument)


def working_additions(torch):
    tree = imported("torch.utils._pytree")
    nested = OrderedDict(a=[1, (2, None)], b=namedtuple("Pair", "x y")(3, {"c": 4.0}))
    xs = [torch.ones(2), torch.full((1,), 3.0)]
    torch._foreach_addcmul_(xs, xs, xs, [1, 2])
    torch._foreach_addcdiv_(xs, xs, torch._foreach_pow(2, xs), torch.tensor([3.0, 4.0]))
    torch._foreach_maximum_(xs, 2.5)

    @torch.library.custom_op("tests::double", mutates_args=(), schema="(Tensor x) -> Tensor")
    def double(x):
        return x * 2

    double.register_autograd(lambda ctx, grad: grad * 5)
    torch.ops.tests.double(x := torch.ones(1, requires_grad=True)).backward()
    with pytest.raises(ValueError, match="why"):
        torch._check_tensor_all_with(ValueError, xs[0] < 0, lambda: "why")
    shared = torch.asarray(xs[0].untyped_storage(), dtype=torch.uint8)
    tensors = [*xs, *torch._foreach_norm(xs), x.grad, shared]
    return (
        tree.tree_leaves(nested),
        tree.tree_map_only(int, str, nested),
        [t.tolist() for t in tensors],
    )


@pytest.mark.slow
def test_working_additions_match_pytorch():
    expected = working_additions(torch)
    with enable():
        leaves, mapped, values = working_additions(flow)
    assert (leaves, mapped) == expected[:2]
    assert values == [pytest.approx(value) for value in expected[2]]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "shape"), [(20, (20, 26)), ((50, 45), (50, 45))])
def test_the_newer_resize_saturates_bytes_after_each_axis(mode, size, shape):
    noise = torch.randint(256, (2, 3, 30, 40), dtype=torch.uint8)
    expected = torch.nn.functional.interpolate(noise, shape, mode=mode, antialias=True)
    with enable():
        from torchvision.transforms.v2 import functional

        assert functional is imported("torchvision.transforms.v2.functional")
        x = flow.from_numpy(noise.numpy())
        result = functional.resize(x, size, functional.InterpolationMode(mode))
    torch.testing.assert_close(torch.from_numpy(result.numpy()), expected, rtol=0, atol=1)


EXPRESSIONS = """
    fw.masked.mean(z, 1, mask=mask), fw.masked.mean(x, (0, 1), keepdim=True, mask=mask.float())
    fw.masked.mean(x.long(), 1, dtype=fw.float64, mask=mask), fw.masked.mean(x)
    fw.masked.mean(x.long(), 1, mask=mask)
    fw.masked.var(z, mask=mask), fw.masked.var(z, 0, False, keepdim=True, mask=mask)
    fw.masked.var(x.where(mask, fw.nan), 1, mask=mask), fw.masked.var(x.long(), 0, mask=mask[0])
    fw.masked.var(x, 1, correction=0.5, mask=mask), fw.masked.var(x, 1, correction=5, mask=mask)
    fw.masked.var(x, 1, dtype=fw.float64), fw.masked.var(x.half() * 10, 0)
    fw._foreach_add([x], other=[x]), fw._foreach_pow([x, z], exponent=[2, 3])
    fw._foreach_lerp([x], [x * 2], weight=0.25), fw._foreach_norm([x, z], 1)
    str([fw.sym_max(3, 2.0), fw.sym_min(1, 2)])
    tree.tree_map(lambda a, b: (a, b), {"a": 1, "b": [2]}, {"b": [[3]], "a": 4})
    tree.tree_map(max, [1], (2,))
    tree.tree_map(max, {"a": 1}, {"b": 2})
    tree.tree_leaves(x.shape), str(tree.tree_map(str, x.shape))
"""


@pytest.mark.parametrize("expression", list(map(str.strip, EXPRESSIONS.strip().splitlines())))
def test_additions_give_pytorchs_values(expression):
    def value(fw):
        x = fw.tensor([[1.0, 2, 4], [3, 7, 8], [5, 6, 9]])
        mask = fw.tensor([[1, 1, 1], [0, 1, 0], [0, 0, 0]]).bool()
        names = {"fw": fw, "x": x, "mask": mask, "z": fw.complex(x, 2 * x.T)}
        try:
            return eval(expression, names | {"tree": imported("torch.utils._pytree")})
        except ValueError as error:
            return error

    expected = value(torch)
    with enable():
        assert_same(value(flow), expected)


class Scaled(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.factors, self.act = flow.nn.BatchNorm1d(2), [1.0], self.scale
        self.again = flow.nn.Sequential(self.norm)

    def scale(self, x):
        return x * self.factors[0]


def test_a_scripted_module_shares_tensors_but_no_flags_or_attributes():
    model = Scaled()
    with enable():
        scripted = flow.jit.script(model).eval()
        assert flow.jit.script(scripted) is scripted
    assert all(layer.training for layer in model.modules())
    assert scripted.norm is scripted.again[0] and not scripted.norm.training
    ours, theirs = (m.state_dict(keep_vars=True) for m in (model, scripted))
    assert list(ours) == list(theirs) and all(ours[key] is theirs[key] for key in ours)
    model.factors[0], model.norm.eps, model.norm.bias = 5.0, 1.0, None
    assert (scripted.act(1.0), scripted.norm.eps) == (1.0, 1e-5) and scripted.norm.bias is not None


def test_a_frozen_batch_norm_loads_a_live_one_and_stays_as_it_is():
    live, x = flow.nn.BatchNorm2d(3), flow.randn(2, 3, 4, 4)
    flow.nn.init.normal_(live.weight)
    live(x + 1)
    with enable():
        frozen = imported("torchvision.ops.misc").FrozenBatchNorm2d(3)
    frozen.load_state_dict(state := live.state_dict())
    flow.testing.assert_close(frozen.train()(x), live.eval()(x))
    assert not list(frozen.parameters()) and "num_batches_tracked" in state
