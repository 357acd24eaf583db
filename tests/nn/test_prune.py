"""`nn.utils.prune`."""

import pytest
import torch.nn.utils.prune  # noqa: F401

from tests.scenarios import agrees, filled, grads_of, refusal, values

STEPS = {
    "identity": lambda fw: ("identity", []),
    "fraction": lambda fw: ("l1_unstructured", [0.3]),
    "count": lambda fw: ("l1_unstructured", [5, values(fw, 4, 3, 2, seed=8)]),
    "rows": lambda fw: ("ln_structured", [0.5, 2, 0]),
    "columns": lambda fw: ("ln_structured", [1, float("inf"), -2]),
    "mask": lambda fw: ("custom_from_mask", [values(fw, 4, 3, 2, seed=9) > -0.5]),
}


def convolution(fw):
    return filled(fw, fw.nn.Conv1d(3, 4, 2))


@pytest.mark.parametrize("steps", [*STEPS, "rows fraction rows", "mask count columns"])
@agrees
def test_pruning_training_and_removal(fw, steps):
    prune, layer = fw.nn.utils.prune, convolution(fw)
    weight = layer.weight
    for step in steps.split():
        function, arguments = STEPS[step](fw)
        getattr(prune, function)(layer, "weight", *arguments)
    layer(values(fw, 3, 3)).square().sum().backward()
    (hook,) = layer._forward_pre_hooks.values()
    history = [type(method).__name__ for method in (hook if " " in steps else [hook])]
    pruned = grads_of(layer), layer.weight_mask, prune.is_pruned(fw.nn.Sequential(layer)), history
    prune.remove(layer, "weight")
    return pruned, layer.state_dict(), layer.weight is weight, prune.is_pruned(layer)


@agrees
def test_random_pruning_takes_the_amount(fw):
    prune, layer = fw.nn.utils.prune, convolution(fw)
    rows = prune.random_structured(layer, "weight", 1, 0).weight_mask.sum((1, 2)).sort().values
    return rows, prune.random_unstructured(layer, "weight", 0.5).weight_mask.sum()


@agrees
def test_global_pruning(fw):
    prune, first, second = fw.nn.utils.prune, convolution(fw), filled(fw, fw.nn.Linear(2, 3))
    prune.l1_unstructured(first, "weight", 4)
    places = [(first, "weight"), (second, "weight"), (second, "bias")]
    scores = {(second, "bias"): values(fw, 3) * 1e-3}
    prune.global_unstructured(places, prune.L1Unstructured, scores, amount=0.5)
    return first.weight, second.weight, second.bias


@agrees
def test_a_method_of_ones_own_and_a_bare_tensor(fw):
    class EveryOther(fw.nn.utils.prune.BasePruningMethod):
        PRUNING_TYPE = "unstructured"

        def compute_mask(self, t, default_mask):
            mask = default_mask.clone()
            mask.view(-1)[::2] = 0
            return mask

    layer = convolution(fw)
    EveryOther.apply(layer, "bias"), EveryOther.apply(layer, "bias")
    return layer.bias, fw.nn.utils.prune.L1Unstructured(2).prune(values(fw, 5))


@agrees
def test_refusals(fw):
    prune, layer = fw.nn.utils.prune, convolution(fw)
    return [
        [refusal(prune.l1_unstructured, layer, "bias", amount) for amount in (-1, 1.5, 5, "1")],
        refusal(prune.l1_unstructured, layer, "bias", 1, values(fw, 3)),
        refusal(prune.identity, layer, "missing"),
        refusal(prune.random_structured, layer, "bias", 1, 0),
        refusal(prune.random_structured, layer, "weight", 1, 3),
        refusal(prune.custom_from_mask, layer, "bias", values(fw, 3)),
        refusal(prune.global_unstructured, [(layer, "weight")], prune.RandomStructured, amount=1),
        refusal(prune.remove, layer, "weight"),
        sorted(layer.state_dict()),
    ]


@agrees
def test_a_hook_removes_its_own_pruning(fw):
    layer = fw.nn.utils.prune.l1_unstructured(convolution(fw), "weight", 0.5)
    layer._forward_pre_hooks.popitem()[1].remove(layer)
    return dict(layer.named_parameters()), list(layer.state_dict())
