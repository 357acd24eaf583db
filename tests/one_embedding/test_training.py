"""The rows' optimizers, against formulas in float64 and against ordinary parameters."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow import one_embedding as oe
from tests.one_embedding.tables import Dense, Model, Training, all_ids, batches, embedding, values


def momentum(w, g, state, t, lr):
    state["v"] = 0.8 * state.get("v", 0) + 0.75 * g
    return w - lr * (state["v"] + 0.1 * w)


def nesterov(w, g, state, t, lr):
    state["v"] = 0.8 * state.get("v", 0) - g
    return w - lr * (0.8 * state["v"] - g)


def adam(w, g, state, t, lr):
    m = state["m"] = 0.8 * state.get("m", 0) + 0.2 * g
    v = state["v"] = 0.9 * state.get("v", 0) + 0.1 * g * g
    return w - lr * (m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-3) + 0.1 * w)


def smart_decay_adam(w, g, state, t, lr):
    m, v, missed = state.get("m", 0), state.get("v", 0), 0
    for _ in range(state.get("t", 0) + 1, t):
        m, v = 0.8 * m, 0.9 * v
        missed = missed + m
    state.update(m=0.8 * m + 0.2 * g, v=0.9 * v + 0.1 * g * g, t=t)
    return w - lr * (state["m"] + missed) / (np.sqrt(state["v"]) + 1e-3)


def adagrad(w, g, state, t, lr):
    state["n"] = state.get("n", 0.3) + g * g
    return w - lr / (1 + (t - 1) * 0.5) * (g / (np.sqrt(state["n"]) + 1e-10) + 0.1 * w)


def ftrl(w, g, state, t, lr, decay=0.1):
    old = state.get("n", 0.3)
    n = state["n"] = old + g * g
    z = state["z"] = state.get("z", 0) + g - w * (n**-0.5 - old**-0.5) / lr
    solved = (np.sign(z) * 0.4 - z) / ((2 + n**-0.5) / lr + 0.7) - lr * decay * w
    return np.where(abs(z) < 0.4, 0, solved)


ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}
DECAY = {"weight_decay": 0.1}
FTRL = {"initial_accumulator_value": 0.3, "lambda1": 0.4, "lambda2": 0.7, "beta": 2.0, **DECAY}
RULES = {
    "sgd": (optim.SGD, DECAY, lambda w, g, state, t, lr: w - lr * (g + 0.1 * w)),
    "momentum": (optim.SGD, {"momentum": 0.8, "dampening": 0.25, **DECAY}, momentum),
    "nesterov": (optim.SGD, {"momentum": 0.8, "nesterov": True, "maximize": True}, nesterov),
    "adam": (optim.Adam, ADAM | DECAY, adam),
    "adamw": (optim.AdamW, ADAM | DECAY, adam),
    "smart_decay": (oe.SmartDecayAdam, ADAM, smart_decay_adam),
    "adagrad": (
        optim.Adagrad,
        {"lr_decay": 0.5, "initial_accumulator_value": 0.3, **DECAY},
        adagrad,
    ),
    "ftrl": (oe.Ftrl, FTRL, ftrl),
}


class Linear(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup = lookup

    def forward(self, ids, targets):
        return (self.lookup(ids) * targets).sum()


def eager(model, optimizer, schedule=None):
    def step(*batch):
        optimizer.zero_grad()
        (loss := model(*batch)).backward()
        optimizer.clip_grad()
        optimizer.step()
        if schedule:
            schedule.step()
        return loss

    return step


@pytest.mark.parametrize("mode", [eager, Training])
@pytest.mark.parametrize("rule", RULES)
def test_rules_follow_a_schedule(tmp_path, rule, mode):
    (kind, options, formula), layer = RULES[rule], embedding(tmp_path, lines=20)
    rows = dict(zip(all_ids().tolist(), values(layer).astype(float), strict=True))
    optimizer, states = kind(layer.parameters(), 0.5, **options), {key: {} for key in rows}
    step = mode(Linear(layer), optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    for t, (ids, grads) in enumerate(batches(8), 1):
        step(ids, grads)
        for key in set(ids.flatten().tolist()):
            grad = grads[ids == key].double().sum(0).numpy()
            rows[key] = formula(rows[key], grad, states[key], t, 0.5 * 0.9 ** (t - 1))
    np.testing.assert_allclose(values(layer), list(rows.values()), rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("in_graph", [False, True])
def test_ftrl_on_an_ordinary_parameter(in_graph):
    model = Linear(Dense(w := np.float32(np.random.default_rng(0).standard_normal((60, 5)))))
    step, state = (
        (Training if in_graph else eager)(model, oe.Ftrl(model.parameters(), 0.5, **FTRL)),
        {},
    )
    for grad in np.random.default_rng(1).standard_normal((4, 60, 5), np.float32):
        step(all_ids(), flow.tensor(grad))
        w = ftrl(w, grad.astype(float) + 0.1 * w, state, 0, 0.5, decay=0)
    np.testing.assert_allclose(model.lookup.weight.detach().numpy(), w, rtol=2e-5, atol=2e-6)


def assert_trains_as_a_parameter(tmp_path, run, **group):
    layer = embedding(tmp_path, lines=30)
    models, start = (Model(layer), Model(Dense(values(layer)))), values(layer)
    for model in models:
        run(model, optim.SGD([{"params": model.parameters(), **group}], 2.0))
    assert abs(values(layer) - start).max() > 0.01
    np.testing.assert_allclose(*(values(x.lookup) for x in models), rtol=1e-5, atol=1e-6)
    flow.testing.assert_close(*(x.gain for x in models))


def poisoned(count):
    """The second batch overflows in the rows' gradient."""
    for i, (ids, targets) in enumerate(batches(count)):
        yield ids, targets * (1e38 if i == 1 else 1)


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("accumulates", [1, 3])
def test_graph_options(tmp_path, accumulates, scales):
    def run(model, optimizer):
        graph, scaler = Training(model, optimizer), flow.amp.GradScaler(init_scale=3e4)
        graph.config.set_gradient_accumulation_steps(accumulates)
        graph.set_grad_scaler(scaler if scales else None)
        for batch in (poisoned if scales else batches)(4):
            graph(*batch)
        assert scaler.get_scale() == 3e4 / (1 + scales)

    assert_trains_as_a_parameter(tmp_path, run, clip_grad_max_norm=0.1)


def test_eager_scaling_clipping_and_accumulation(tmp_path):
    def run(model, optimizer):
        scaler = flow.amp.GradScaler(init_scale=3e4)
        for ids, targets in poisoned(4):
            optimizer.zero_grad()
            for half in zip(ids.chunk(2), targets.chunk(2), strict=True):
                scaler.scale(model(*half)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

    assert_trains_as_a_parameter(tmp_path, run)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_drops_the_rows_gradient(tmp_path, set_to_none):
    def run(model, optimizer):
        for i, batch in enumerate(batches(4)):
            model.zero_grad(set_to_none)
            model(*batch).backward()
            if i % 2:
                optimizer.step()

    assert_trains_as_a_parameter(tmp_path, run)


@pytest.mark.parametrize("steps_at_once", [False, True])
@pytest.mark.parametrize("spoil", [1.0, np.nan, np.inf])
@pytest.mark.parametrize("clear", ["zero_", "nan_to_num_"])
def test_a_cleared_gradient_moves_no_row(tmp_path, clear, spoil, steps_at_once):
    layer, ids = embedding(tmp_path), all_ids()
    before, optimizer = values(layer), optim.SGD(layer.parameters(), 1.0, weight_decay=0.1)
    (layer(ids[1:]) * spoil).sum().backward()
    getattr(layer.shadow.grad.mul_(spoil != 1), clear)()
    if not steps_at_once:
        layer(ids[:1]).sum().backward()
        before[0] = np.float32(0.9) * before[0] - 1
    optimizer.step()
    np.testing.assert_allclose(values(layer), before, rtol=1e-6)


@pytest.mark.parametrize("mode", [eager, Training])
def test_a_penalty_on_all_parameters_leaves_the_rows_alone(tmp_path, mode):
    losses = []

    def run(model, optimizer):
        penalised = [x for name, x in model.named_parameters() if name != "lookup.weight"]
        model.register_forward_hook(
            lambda _, batch, loss: loss + 0.02 * sum((x.square() + x).sum() for x in penalised)
        )
        step = mode(model, optimizer)
        losses.append([step(*batch).item() for batch in batches(4)])

    assert_trains_as_a_parameter(tmp_path, run)
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_threads_lose_none_of_the_gradient(tmp_path):
    def run(model, optimizer):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda batch: (model(*batch) / 40).backward(), batches(40)))
        optimizer.step()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert_trains_as_a_parameter(tmp_path, run)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_under_other_transformations(tmp_path, wrap):
    def run(model, optimizer):
        def checkpointed(ids, targets):
            inner = flow.utils.checkpoint.checkpoint
            return inner(model, ids, targets.requires_grad_(), use_reentrant=True) + model(ids, 0)

        step = eager(checkpointed, optimizer) if wrap == "checkpoint" else eager(model, optimizer)
        step = flow.compile(step) if wrap == "compile" else step
        for batch in batches(7):
            step(*batch)

    assert_trains_as_a_parameter(tmp_path, run)


@pytest.mark.parametrize("mode", [eager, Training])
def test_the_wrapper(tmp_path, mode):
    def run(model, optimizer):
        wrapper = oe.Optimizer(optimizer, [model.lookup] * isinstance(model.lookup, oe.Embedding))
        wrapper.load_state_dict(wrapper.state_dict())
        step = mode(model, wrapper, optim.lr_scheduler.StepLR(wrapper, 1, 0.5))
        for batch in batches(3):
            step(*batch)
        assert optimizer.param_groups[0]["lr"] == 0.25

    assert_trains_as_a_parameter(tmp_path, run)


def test_a_graph_is_not_traced_again_as_rates_and_steps_change(tmp_path):
    model, traces = Model(embedding(tmp_path)), []
    model.register_forward_pre_hook(lambda *_: traces.append(1))
    optimizer = optim.Adam(model.parameters())
    graph = Training(model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    for batch in batches(5):
        graph(*batch)
    assert len(traces) == 2  # The first makes the optimizer's state.


def test_an_inference_graph_sees_updates(tmp_path):
    layer = embedding(tmp_path)
    graph, ids = nn.Graph.trace(lambda: layer(flow.arange(3))), flow.arange(3)
    before = graph()
    layer(ids).sum().backward()
    ids.add_(3)  # The lookup has its own copy.
    optim.SGD(layer.parameters(), 1.0).step()
    flow.testing.assert_close(graph(), before - 1)


def test_a_frozen_table_stays(tmp_path):
    model = Model(embedding(tmp_path).requires_grad_(False))
    before = values(model.lookup)
    eager(model, optim.RMSprop(model.parameters()))(*next(batches(1)))
    np.testing.assert_array_equal(values(model.lookup), before)


class Own(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        pass


@pytest.mark.parametrize("mode", [eager, Training])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.RMSprop, "RMSprop cannot update the rows of 'ads'"),
        (Own, "Own cannot update the rows"),
        (lambda x: optim.Adam(x, amsgrad=True), "amsgrad must be False"),
        (optim.Adam, "needs 15 values in each row of 'ads', which has 10; set size_factor=3"),
        (oe.SmartDecayAdam, "set storage_dim=18"),
        (
            lambda x: optim.SGD([{"params": x, "clip_grad_max_norm": 1, "clip_grad_norm_type": 1}]),
            "only by the norm of order 2",
        ),
    ],
)
def test_refused_steps_move_nothing(tmp_path, mode, make, message):
    model = Model(embedding(tmp_path, storage_dim=10))
    before = values(model.lookup), model.gain.tolist()
    with pytest.raises((NotImplementedError, ValueError), match=message):
        mode(model, make(model.parameters()))(*next(batches(1)))
    np.testing.assert_equal((values(model.lookup), model.gain.tolist()), before)


def test_other_refusals(tmp_path):
    layer = embedding(tmp_path)
    with pytest.raises(RuntimeError, match="only backward"):
        flow.autograd.grad(layer(all_ids()).sum(), layer.shadow)
    layer(all_ids()).sum().backward()
    with pytest.raises(NotImplementedError, match="only by the norm of order 2"):
        nn.utils.clip_grad_value_(layer.parameters(), 1.0)
    with pytest.raises(ValueError, match="must have the shadow of 'ads'"):
        oe.Optimizer(optim.SGD([flow.ones(1)]), [layer])
    with pytest.raises(RuntimeError, match="save_snapshot cannot be traced"):
        nn.Graph.trace(layer.state_dict)()
    with pytest.raises(RuntimeError, match="under vmap"):
        flow.vmap(layer)(all_ids())
