"""Draws have plans in both dialects, and a plan takes fresh values from the right stream."""

import pytest

import rillflow as flow
from rillflow._core import dialect
from rillflow._core.dispatch.recorder import Recorder
from tests.core.dispatch.plans import assert_same_with_plans, facts, planning_at_once

DRAWS = {
    "rand": lambda x, **g: flow.rand(5, **g),
    "randn": lambda x, **g: flow.randn(3, **g),
    "randn_like": flow.randn_like,
    "randint": lambda x, **g: flow.randint(-2, 9, (5,), **g),
    "randperm": lambda x, **g: flow.randperm(6, **g),
    "bernoulli": flow.bernoulli,
    "uniform_": lambda x, **g: x.uniform_(-1, 2, **g),
    "normal_": lambda x, **g: x.normal_(1, 2, **g),
    "multinomial": lambda x, **g: x.multinomial(1, **g),
    "multinomial of several": lambda x, **g: x.multinomial(3, **g),
    "multinomial with replacement": lambda x, **g: x.multinomial(3, True, **g),
    "dropout": lambda x, **g: flow.nn.functional.dropout(x, 0.3, **g),
}


@pytest.mark.parametrize("package", ["rillflow", "torch"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_a_plan_that_changes_no_value(name, package):
    def draw(args, kwargs):
        return DRAWS[name](*args, **kwargs)

    def run():
        flow.manual_seed(1)
        own.manual_seed(2)
        options = [{}, {"generator": own}] * 3
        drawn = [draw([flow.full((2, 8), 0.4)], given) for given in options]
        return facts([drawn, flow.get_rng_state(), own.get_state()])

    with dialect.selected(package):
        own = flow.Generator()
        assert Recorder(False).record(draw, (flow.full((2, 8), 0.4),), {}).is_complete
        assert_same_with_plans(run)


def test_a_plan_follows_a_loaded_state_of_the_other_kind():
    generator = flow.Generator()
    with dialect.selected("torch"):
        state = generator.manual_seed(4).get_state()
        expected = flow.rand(3, generator=generator).tolist()
    with planning_at_once():
        philox = [flow.rand(3, generator=generator.manual_seed(4)).tolist() for _ in range(3)]
        assert flow.rand(3, generator=generator.set_state(state)).tolist() == expected
        assert flow.rand(3, generator=generator.manual_seed(4)).tolist() == philox[0] != expected
