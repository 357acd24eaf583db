"""PyTorch's helpers that libraries reach for. Each scenario must give PyTorch's result."""

import gc
import sys
from importlib import import_module as imported
from typing import Optional

import pytest
import torch

import rillflow as flow
from rillflow.mock_torch import enable
from tests.twins import under_pytorch

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


@scenario
def collation_by_registered_rules(fw):
    collation = imported("torch.utils.data._utils.collate")
    tagged = type("Tagged", (fw.Tensor,), {})
    samples = [{"x": fw.ones(1).as_subclass(tagged), "y": [fw.ones(1), 2.0]}] * 2
    collation.default_collate_fn_map[tagged] = lambda batch, collate_fn_map: len(batch)
    try:
        batch = fw.utils.data.default_collate(samples)
    finally:
        del collation.default_collate_fn_map[tagged]
    summed = collation.collate([(1, 2), (3, 4)], collate_fn_map={int: lambda x, **_: sum(x)})
    return batch["x"], [x.tolist() for x in batch["y"]], summed


@scenario
def resuming_a_loader(fw):
    module, seen = imported("torch.utils.data.dataloader"), []
    start = module._BaseDataLoaderIter.__init__

    def skipping(self, loader):
        start(self, loader)
        next(self._sampler_iter)

    loader = module.DataLoader(range(7), 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module._BaseDataLoaderIter, "__init__", skipping)
        for batch in (batches := iter(loader)):
            seen.append((batch.tolist(), batches._num_yielded))
    return seen, loader._dataset_kind == module._DatasetKind.Map, list(loader._index_sampler)


@scenario
def asking_about_vmap(fw):
    inside, seen = fw._C._functorch, []

    def look(x):
        kinds = [x.key() == inside.TransformType.Vmap for x in inside.get_interpreter_stack() or ()]
        seen.append((fw._C._are_functorch_transforms_active(), kinds, inside.is_batchedtensor(x)))
        while inside.is_batchedtensor(x):
            x = inside.get_unwrapped(x)
        seen.append((tuple(x.shape), x.requires_grad))
        return x.sum()

    for function in look, fw.vmap(look), fw.vmap(fw.vmap(look)):
        function(fw.ones(2, 2, 3, requires_grad=True))
    return seen


@scenario
def types_of_containers(fw):
    x, T = fw.ones(1), fw.Tensor
    kinds = T, list[T], dict[str, T], tuple[T, int], Optional[T], (int, list[T])  # noqa: UP045
    values = x, [x], [x, 1], {"a": x}, {1: x}, (x, 1), (x,), None
    return [[fw.jit.isinstance(value, kind) for kind in kinds] for value in values]


@scenario
def lists_of_tensors(fw):
    group = imported("torch.utils._foreach_utils")._group_tensors_by_device_and_dtype
    xs = [fw.tensor([0.5]), fw.tensor([1.5], dtype=fw.float64), fw.tensor([2.5])]
    groups = group([xs, [None] * 3, []], with_indices=True).values()
    fw._foreach_sigmoid_(xs)
    return (
        sorted((indices, list(map(len, lists))) for lists, indices in groups),
        [round(x.item(), 5) for x in fw._foreach_log1p(xs)],
    )


@scenario
def named_results(fw):
    x = fw.eye(2)
    results = {"max": x.max(0), "topk": x.topk(1), "linalg_svd": fw.linalg.svd(x), "qr": x.qr()}
    return [(isinstance(r, getattr(fw.return_types, n)), r.n_fields) for n, r in results.items()]


@scenario
def weak_keys(fw):
    x, y = fw.ones(2), fw.ones(2)
    notes = imported("torch.utils.weak").WeakIdKeyDictionary()
    notes[x], notes[y], notes[x] = 1, 2, 3
    before = len(notes), notes[x], notes.get(fw.ones(2)), notes.copy().pop(y)
    del y
    gc.collect(0)
    return before, [(key is x, value) for key, value in notes.items()]


@scenario
def replaced_parameters(fw):
    layer = fw.nn.Linear(1, 1, bias=False)
    own = layer.weight
    with fw.nn.utils.stateless._reparametrize_module(layer, {"weight": fw.full((1, 1), 3.0)}):
        result = layer(fw.ones(1)).item()
    return result, layer.weight is own, own._cdata == layer.weight._cdata != own.data._cdata


@scenario
def attention_settings(fw):
    F, cuda = fw.nn.functional, fw.backends.cuda
    mask = F._canonical_mask(fw.tensor([True, False]), "a", F._none_or_dtype(None), "b", fw.float64)
    with cuda.sdp_kernel(enable_flash=False):
        inside = cuda.flash_sdp_enabled(), cuda.math_sdp_enabled()
    return mask.tolist(), mask.dtype is fw.float64, inside, cuda.flash_sdp_enabled()


@scenario
def swapped_tensors(fw):
    swap = imported("torch.nn.utils._named_member_accessor").swap_tensor
    layer, x = fw.nn.BatchNorm1d(1), fw.full((2,), 5.0)
    before = [swap(layer, name, x[:1]).item() for name in ("weight", "running_mean")]
    aliases = [fw._C._is_alias_of(layer.weight, other) for other in (x[1:], x.clone())]
    lazy = isinstance(fw.nn.LazyLinear(1).weight, fw.nn.parameter.UninitializedTensorMixin)
    return before, {key: x.item() for key, x in layer.state_dict().items()}, aliases, lazy


@scenario
def contexts_that_decorate(fw):
    seen = []

    class Noting(imported("torch.utils._contextlib")._DecoratorContextManager):
        def __enter__(self):
            seen.append("in")

        def __exit__(self, *exception):
            seen.append("out")

    @Noting()
    def levels():
        yield fw.autograd.forward_ad._current_level

    with fw.autograd.forward_ad.dual_level():
        seen.extend(levels())
    return seen, list(levels())


@scenario
def older_names(fw):
    def passes(*arguments):
        try:
            fw.testing.assert_allclose(*arguments)
        except AssertionError:
            return False
        return True

    x = fw.tensor([1.0, fw.nan])
    close = [passes(x, y) for y in (x + 5e-5, x + 5e-4, x.double(), [1, fw.nan])]
    return close, passes(x, x + 1, 0, 2), isinstance(fw.futures.Future(), fw.Future)


@scenario
def asking_about_function_modes(fw):
    def ask():
        return fw._C._is_torch_function_mode_enabled(), fw._C._len_torch_function_stack()

    with imported("torch.overrides").BaseTorchFunctionMode():
        inside = ask()
    return inside, ask()


@pytest.mark.parametrize("function", SCENARIOS, ids=lambda function: function.__name__)
def test_gives_pytorchs_result(function):
    expected = under_pytorch(function)
    with enable():
        assert function(imported("torch")) == expected


def test_a_module_that_checks_the_packages_name_loads(tmp_path, monkeypatch):
    (folder := tmp_path / "pyro/distributions").mkdir(parents=True)
    for package in folder, folder.parent:
        (package / "__init__.py").touch()
    (folder / "torch_patch.py").write_text("import torch\nfits = 'torch' == torch.__name__")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with enable():
            assert imported("pyro.distributions.torch_patch").fits
            assert flow.__name__ != torch.__name__
    finally:
        for name in "pyro", "pyro.distributions", "pyro.distributions.torch_patch":
            sys.modules.pop(name, None)
