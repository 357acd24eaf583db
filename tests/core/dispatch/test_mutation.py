"""Version counters, write stamps, and the writes that are refused."""

import pytest
import torch

import rillflow as flow
from tests.scenarios import agrees, leaf, refusal, values
from tests.table.passes import rows_where
from tests.table.running import Run, assert_close, is_tensor, leaves

ALIASES = {
    "itself": lambda x: x,
    "view": lambda x: x[1:],
    "detached": lambda x: x.detach(),
    "data": lambda x: x.data,
    "clone": lambda x: x.clone(),
}


@pytest.mark.parametrize("alias", ALIASES)
@agrees
def test_which_aliases_share_a_version(fw, alias):
    x = values(fw, 3)
    before = x._version
    ALIASES[alias](x).add_(1)
    return x._version - before, x


@pytest.mark.parametrize("alias", ["itself", "view", "detached"])
def test_an_overwritten_saved_tensor_raises(alias):
    y = leaf(flow, 3).exp()
    loss = y.sum()
    ALIASES[alias](y).zero_()
    with pytest.raises(RuntimeError, match=r"ExpBackward.*\(3,\).*modified in place"):
        loss.backward()


@agrees
def test_a_write_through_data_goes_unnoticed(fw):
    x = leaf(fw, 3)
    y = x.exp()
    y.data.fill_(2)
    return fw.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "matmul", "maximum"])
@agrees
def test_a_result_that_pytorch_does_not_save_may_be_written(fw, name):
    a, b = leaf(fw, 2, 2), leaf(fw, 2, 2, seed=1)
    return fw.autograd.grad(getattr(fw, name)(a, b).add_(1).sum(), (a, b))


@agrees
def test_an_in_place_operator_keeps_what_it_overwrites(fw):
    x, other = leaf(fw, 3), leaf(fw, 3, seed=1)
    return fw.autograd.grad((x + 2).mul_(other).div_(other + 3).pow_(2).sum(), (x, other))


def test_the_write_stamp_is_shared_by_data_and_lost_by_export():
    x = flow.zeros(3)
    stamp = x._storage.stamp
    x.sin()
    assert x._storage.stamp == stamp
    x.data.add_(1)
    assert x._storage.stamp != stamp and x._version == 0
    x.numpy()
    assert x._storage.stamp != x._storage.stamp


@pytest.mark.parametrize("route", ["data", "numpy"])
@agrees
def test_a_kernel_sees_a_weight_that_changed_behind_autograd(fw, route):
    x, weight = values(fw, 2, 8, 9, 9, dtype="float32"), values(fw, 16, 8, 3, 3, dtype="float32")
    target = weight.data if route == "data" else weight.numpy()
    before = fw.nn.functional.conv2d(x, weight)
    target[0] = 1
    return before, fw.nn.functional.conv2d(x, weight)


@agrees
def test_leaves_that_need_gradients_are_written_only_under_no_grad(fw):
    x = leaf(fw, 3)
    errors = refusal(x.add_, 1), refusal(x[1:].zero_), refusal(x.__setitem__, 0, 1)
    with fw.no_grad():
        x[1:].zero_()
    return errors, x, x.is_leaf


@agrees
def test_refused_targets_are_left_unchanged(fw):
    x, whole = values(fw, 4), fw.arange(4)
    errors = [
        refusal(x[:1].expand(4).add_, x.clone()),
        refusal(x[1:].add_, x[:-1]),
        refusal(x[1:].copy_, x[:-1]),
        refusal(x.add_, values(fw, 2, 4)),
        refusal(x.mul_, 1j),
        refusal(whole.add_, 0.5),
        refusal(whole.div_, 2),
        refusal(whole.sin_),
        refusal(fw.add, leaf(fw, 4), 1, out=x),
    ]
    return errors, x, whole


@agrees
def test_operators_that_pick_elements_do_not_convert_for_out(fw):
    x, index, wide = values(fw, 4).float(), fw.tensor([1, 0]), fw.zeros(2, dtype=fw.float64)
    errors = [
        refusal(fw.gather, x, 0, index, out=wide),
        refusal(fw.take, x, index, out=wide),
        refusal(fw.multinomial, x.abs() + 1, 2, out=wide),
        refusal(fw.aminmax, x.view(2, 2), dim=0, out=(fw.zeros(2), wide)),
        refusal(fw.complex, wide, wide, out=fw.zeros(2, dtype=fw.complex64)),
    ]
    return errors, wide.clone(), fw.cat([x[:1], x[3:]], out=wide)


@agrees
def test_operators_that_pick_or_join_refuse_an_out_that_they_read(fw):
    x, index, empty = values(fw, 4).float(), fw.tensor([1, 0]), fw.zeros(0)
    for _ in range(20):  # A plan for separate tensors must not serve the others.
        fw.gather(x, 0, index, out=fw.zeros(2))
        fw.cat([x], out=fw.zeros(4))
    errors = [
        refusal(fw.gather, x, 0, index, out=x[2:]),
        refusal(fw.take, index, index[1:], out=index[:1]),
        refusal(fw.gather, (both := fw.tensor([2, 1, 0])).clone(), 0, both[1:], out=both[:1]),
        refusal(fw.masked_select, x, x > -9, out=x),
        refusal(fw.kthvalue, x, 2, out=(x, fw.tensor(0))),
        refusal(fw.cat, [x], out=x),
        refusal(fw.cat, [empty, x], out=empty),
    ]
    fw.cat([x[:2]], out=x[2:])
    fw.cat([x[::2]], out=x[1::2])
    return errors, x


@agrees
def test_an_operand_may_be_the_target_or_lie_between_its_elements(fw):
    x = values(fw, 6)
    x.mul_(x)
    x[::2].add_(x[1::2])
    return x


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("width", [2, 4, 8])
@agrees
def test_a_write_to_a_column(fw, width, dtype):
    """NumPy 2.4's `negative` misreads some strides when its output is strided too."""
    x = fw.arange(40 * width, dtype=getattr(fw, dtype)).view(40, width)
    other = fw.zeros_like(x)
    fw.neg(x[:, 0], out=other[:, 1])
    x[:, 1].neg_()
    return x, other


def survives_a_write_to_its_results(fw, row):
    run = Run(fw, row, row.good[0], grad=True)
    results = [y for y in leaves(run.outcome().result) if is_tensor(y) and y.requires_grad]
    try:
        fw.autograd.backward([y.mul_(2) for y in results], [fw.ones_like(y) for y in results])
    except RuntimeError:
        return False
    return bool(results)


@rows_where(lambda row: not row.reference and survives_a_write_to_its_results(torch, row))
@rows_where(lambda row: row.name not in ("erfinv", "i0"))  # Their rules use their results.
def test_an_operator_saves_its_result_only_where_pytorch_does(row):
    assert_close(survives_a_write_to_its_results(flow, row), True)
