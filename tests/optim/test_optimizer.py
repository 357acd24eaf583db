"""What all optimizers share: groups, hooks, checkpoints and refusals."""

import collections
import copy
import inspect
import pickle

import pytest
import torch

import rillflow as flow
from rillflow import optim
from rillflow.optim import optimizer as base
from tests.table.running import assert_clear

NAMES = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]


def leaf(framework=flow, shape=(2, 2)):
    x = framework.ones(shape, requires_grad=True)
    x.grad = framework.full(shape, 2.0)
    return x


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_defaults_are_pytorchs(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(f.optim, name)).parameters.values()
        ]
        for f in (flow, torch)
    )
    assert ours[: len(theirs)] == theirs
    assert repr(getattr(optim, name)([leaf()])) == repr(getattr(torch.optim, name)([leaf(torch)]))


BAD_SETTINGS = [
    *((name, {"lr": -1.0}) for name in NAMES),
    ("SGD", {"momentum": -1}),
    ("SGD", {"nesterov": True}),
    ("Adam", {"betas": (0.9, 1.0)}),
    ("Adam", {"weight_decay": -1}),
    ("Adam", {"lr": float("nan")}),
    ("NAdam", {"momentum_decay": -1}),
    ("SparseAdam", {"eps": 0.0}),
    ("Adagrad", {"initial_accumulator_value": -1}),
    ("Adadelta", {"rho": 1.5}),
    ("RMSprop", {"alpha": -1}),
    ("Rprop", {"etas": (0.5, 0.9)}),
    ("Adafactor", {"d": 0.5}),
    ("Adafactor", {"eps": (None, -1.0)}),
    ("Muon", {"adjust_lr_fn": "other"}),
]


@pytest.mark.parametrize(("name", "options"), BAD_SETTINGS, ids=str)
def test_bad_settings(name, options):
    for framework in torch, flow:
        with pytest.raises(ValueError) as caught:
            getattr(framework.optim, name)([leaf(framework)], **options)
    assert_clear(caught.value)
    assert next(iter(options)) in str(caught.value)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_adam_refuses_tensors_as_settings_where_pytorch_does(name):
    for framework in torch, flow:
        half, make = framework.tensor(0.5), getattr(framework.optim, name)
        for options in {"betas": (0.5, half)}, {"betas": (half, 0.5)}:
            with pytest.raises(ValueError, match="betas"):
                make([leaf(framework)], **options)
        for options in {"lr": half}, {"betas": (half, half)}:
            make([leaf(framework)], foreach=True, capturable=True, **options)
            with pytest.raises(ValueError, match="capturable"):
                make([leaf(framework)], foreach=True, **options)


BAD_PARAMETERS = [
    (TypeError, "iterable", lambda f: leaf(f)),
    (TypeError, "only tensors", lambda f: [1.0]),
    (TypeError, "fixed order", lambda f: [{"params": {leaf(f)}}]),
    (ValueError, "empty", lambda f: []),
    (ValueError, "only leaves", lambda f: [leaf(f) * 2]),
    (ValueError, "one group only", lambda f: [{"params": [x]} for x in [leaf(f)] * 2]),
    (ValueError, "names, or none", lambda f: [("a", leaf(f)), leaf(f)]),
    (ValueError, "or none", lambda f: [{"params": [("a", leaf(f))]}, {"params": leaf(f)}]),
]


@pytest.mark.parametrize(("error", "words", "params"), BAD_PARAMETERS)
def test_bad_parameters(error, words, params):
    with pytest.raises(error):
        torch.optim.SGD(params(torch))
    with pytest.raises(error, match=f"^SGD: .*{words}"):
        optim.SGD(params(flow))


def test_a_parameter_that_is_listed_twice_warns():
    with pytest.warns(UserWarning, match="listed twice"):
        optim.SGD([leaf()] * 2)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (optim.Adam, {}, "Adam: gradients must be dense"),
        (optim.Adagrad, {"weight_decay": 0.1}, "Adagrad: weight_decay must be 0"),
        (optim.SparseAdam, {}, "SparseAdam: gradients must be sparse"),
    ],
)
def test_a_refused_step_moves_nothing(kind, options, words):
    dense, table = leaf(), flow.nn.Embedding(3, 2, sparse=True)
    table(flow.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=words):
        kind([dense, table.weight], **options).step()
    assert (dense == 1).all()


def test_a_parameter_without_a_gradient_is_left_alone():
    moving, idle = leaf(), flow.ones(1, requires_grad=True)
    optimizer = optim.AdamW([moving, idle])
    optimizer.step()
    assert (idle.item(), list(optimizer.state_dict()["state"])) == (1, [0])


def test_a_step_invalidates_what_autograd_saved():
    loss = (x := leaf()).square().sum()
    optim.Adam([x]).step()
    with pytest.raises(RuntimeError):
        loss.backward()


def test_zero_grad():
    optimizer = optim.SGD([x := leaf()])
    optimizer.zero_grad(set_to_none=False)
    assert not x.grad.any()
    optimizer.zero_grad()
    assert x.grad is None


def test_clip_grad_keeps_to_the_groups_that_ask():
    a, b = leaf(), leaf()
    clipped = {"params": a, "clip_grad_max_norm": 2.0, "clip_grad_norm_type": 1.0}
    optim.SGD([clipped, {"params": b}]).clip_grad()
    assert (a.grad.sum().item(), b.grad.sum().item()) == pytest.approx((2, 8))


def test_a_users_optimizer():
    class Signed(optim.Optimizer):
        def __init__(self, params, lr=base.required):
            super().__init__(params, {"lr": lr})

        @flow.no_grad()
        def step(self):
            for group in self.param_groups:
                for x in group["params"]:
                    x -= group["lr"] * x.grad.sign()

    with pytest.raises(ValueError, match="Signed: lr has no default"):
        Signed([leaf()])
    Signed([{"params": [x := leaf()], "lr": 0.25}]).step()
    assert (x == 0.75).all()


def test_step_hooks_run_once_and_in_order():
    class Derived(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer, events = Derived([leaf()]), []
    with (
        optimizer.register_step_post_hook(lambda *_: events.append("post")),
        optimizer.register_step_pre_hook(lambda *_: events.append("pre")),
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7})),
        base.register_optimizer_step_pre_hook(lambda *_: events.append("any pre")),
        base.register_optimizer_step_post_hook(lambda *_: events.append("any post")),
    ):
        assert optimizer.step() == 7
    assert optimizer.step() is None
    assert events == ["any pre", "pre", "post", "any post"]
    optimizer.register_step_pre_hook(lambda *_: 1)
    with pytest.raises(RuntimeError, match="must return None or"):
        optimizer.step()


def test_state_dict_hooks():
    optimizer, events = optim.SGD([leaf()]), []
    optimizer.register_state_dict_pre_hook(lambda _: events.append("second"))
    optimizer.register_state_dict_pre_hook(lambda _: events.append("first"), prepend=True)
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: events.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert events == ["first", "second", "loaded"]


def test_loading_copies_casts_and_keeps_names():
    source = optim.Adam([leaf()])
    source.step()
    x = flow.ones(2, 2, dtype=flow.float64, requires_grad=True)
    x.grad, optimizer = flow.ones_like(x), optim.AdamW([("x", x)])
    optimizer.load_state_dict(source.state_dict())
    optimizer.step()
    state, (group,) = optimizer.state[x], optimizer.param_groups
    assert (state["exp_avg"].dtype, state["step"].dtype) == (flow.float64, flow.float32)
    assert (state["step"], source.state_dict()["state"][0]["step"]) == (2, 1)
    assert (group["param_names"], group["decoupled_weight_decay"]) == (["x"], True)


def test_an_old_checkpoint_has_fewer_settings_and_a_plain_step_count():
    optimizer = optim.Adam([x := leaf()])
    state = {"step": 5, "exp_avg": flow.ones(2, 2), "exp_avg_sq": flow.ones(2, 2)}
    optimizer.load_state_dict({"state": {94: state}, "param_groups": [{"params": [94], "lr": 1}]})
    optimizer.step()
    assert optimizer.state[x]["step"] == 6


def test_a_checkpoint_that_does_not_fit():
    source = optim.Adam([leaf()])
    source.step()
    with pytest.raises(ValueError, match=r"have \[2\] parameters, but the state's have \[1\]"):
        optim.Adam([leaf(), leaf()]).load_state_dict(source.state_dict())
    optimizer = optim.Adam([leaf(shape=(3,))])
    optimizer.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match=r"Adam: the state's exp_avg must have shape \(3,\)"):
        optimizer.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_carries_on_alone(duplicate):
    optimizer = optim.Adam([x := leaf()])
    optimizer.step()
    twin = duplicate(optimizer)
    (y,) = twin.param_groups[0]["params"]
    y.grad = x.grad.clone()
    twin.step()
    assert not flow.equal(x, y)
    optimizer.step()
    assert flow.equal(x, y)


def test_adagrad_takes_a_late_group():
    optimizer = optim.Adagrad([leaf()], lr=1.0)
    optimizer.add_param_group({"params": [x := leaf()], "initial_accumulator_value": 12})
    optimizer.step()
    assert (x == 0.5).all()


def test_lbfgs_refusals():
    with pytest.raises(ValueError, match="LBFGS: the parameters must be one group"):
        optim.LBFGS([{"params": leaf()}, {"params": leaf()}])
    with pytest.raises(TypeError, match="LBFGS: step needs a closure"):
        optim.LBFGS([leaf()]).step()
    with pytest.raises(TypeError, match="LBFGS: the closure must return the loss"):
        optim.LBFGS([leaf()]).step(lambda: None)


def test_a_config_librarys_sequence_is_stored_as_plain_data(tmp_path):
    betas = collections.UserList([0.5, 0.75])
    groups = [{"params": [flow.ones(1)]}, {"params": [flow.ones(1)], "betas": betas[::-1]}]
    flow.save(flow.optim.AdamW(groups, betas=betas).state_dict(), tmp_path / "state")
    stored = flow.load(tmp_path / "state")["param_groups"]
    assert [group["betas"] for group in stored] == [(0.5, 0.75), (0.75, 0.5)]
