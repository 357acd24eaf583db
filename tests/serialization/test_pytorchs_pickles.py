"""Objects that PyTorch pickled whole go on here as they would have there."""

import argparse
import io
import math
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch.nn.utils import prune

import rillflow as flow
from rillflow.serialization import safe_globals
from tests.serialization.files import saved
from tests.table import rows
from tests.table.running import Run, assert_close, leaves
from tests.twins import normal

pytestmark = pytest.mark.filterwarnings("ignore")


def load(data, **options):
    return flow.load(io.BytesIO(data), **options)


def moved(value):
    """PyTorch's object, as rillflow loads it, and then saves and loads it again."""
    return load(saved(load(saved(value, torch), weights_only=False)), weights_only=False)


def train(framework, model, *args, **kwargs):
    """The results, gradients and state of two steps."""
    history = []
    for _ in range(2):
        model.zero_grad()
        history.append(result := model(*args, **kwargs))
        terms = [x.sin().sum() for x in leaves(result) if getattr(x, "requires_grad", False)]
        if terms and (parameters := list(model.parameters())):
            sum(terms).backward()
            framework.optim.SGD(parameters, 0.01).step()
            history.append({name: x.grad for name, x in model.named_parameters()})
    model.load_state_dict(state := model.state_dict())
    return history, list(state), state


def layer_rows():
    return [row for row in rows.load() if row.is_layer and hasattr(torch.nn, row.name)]


@pytest.mark.parametrize("layer_row", layer_rows(), ids=repr)
def test_every_layer(layer_row, full):
    for sample in layer_row.good[: None if full else 3]:
        runs = [Run(framework, layer_row, sample) for framework in (flow, torch)]
        theirs = getattr(torch.nn, layer_row.name)(*runs[1].sample.args, **runs[1].sample.kwargs)
        try:
            data = saved(theirs.train(not sample.evaluating), torch)
        except pickle.PicklingError:  # The sample holds a lambda.
            continue
        ours = load(data, weights_only=False)
        assert type(ours) is getattr(flow.nn, layer_row.name) and repr(ours)
        actual, expected = (
            train(run.framework, layer, *run.sample.inputs[0], **run.sample.inputs[1])
            for run, layer in zip(runs, (ours, theirs), strict=True)
        )
        assert_close(actual, expected, values=not layer_row.random, tolerance=1e-4)


def test_containers():
    theirs = torch.nn.ModuleDict()
    theirs["list"] = torch.nn.ParameterList([torch.rand(4), 3, torch.rand(4)])
    theirs["dict"] = torch.nn.ParameterDict({"b": torch.rand(4), "a": torch.rand(4)})
    theirs.passing = torch.nn.Buffer(torch.rand(4), persistent=False)
    ours = moved(theirs)
    for model in ours, theirs:
        model["list"].append(4)
    actual, expected = (
        [list(x["list"]), list(x["dict"].items()), x.passing, list(x.state_dict())]
        for x in (ours, theirs)
    )
    assert_close(actual, expected)


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 2)
    return prune.ln_structured(layer, "weight", 1, 2, 0)


def tied():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def encoder(activation):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0, activation, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(4))


MODELS = {
    "weight norm": lambda: torch.nn.utils.weight_norm(torch.nn.Conv1d(3, 2, 2)),
    "spectral norm": lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(4, 3)),
    "normed recurrence": lambda: torch.nn.utils.weight_norm(torch.nn.GRU(4, 3), "weight_hh_l0"),
    "pruned": lambda: pruned(torch.nn.Linear(4, 3)),
    "tied": tied,
    "gelu": lambda: encoder("gelu"),
    "function": lambda: encoder(torch.tanh),
    "averaged": lambda: torch.optim.swa_utils.AveragedModel(tied()),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_models(build):
    ours = moved(theirs := build())
    actual, expected = (
        train(framework, model, normal(framework, 2, 3, 4))
        for framework, model in ((flow, ours), (torch, theirs))
    )
    assert_close(actual, expected, tolerance=1e-4)


def test_pruning_goes_on():
    ours = moved(theirs := pruned(torch.nn.Linear(4, 3)))
    flow.nn.utils.prune.l1_unstructured(ours, "weight", 2)
    assert_close(ours.weight, prune.l1_unstructured(theirs, "weight", 2).weight)


def test_functions_and_constants():
    def named(fw):
        functions = fw.nn.functional.logsigmoid, fw.nn.functional.softplus, fw.nn.functional.silu
        others = fw.relu, fw.Tensor.relu, fw.linalg.norm, fw.fft.rfft, fw.special.expit
        return *functions, *others, fw.Size([2]), fw.device("cpu"), fw.half, fw.FloatTensor

    assert moved(named(torch)) == named(flow)


def test_a_generator_goes_on_here_and_back_in_pytorch():
    torch.rand(3, generator=(theirs := torch.Generator().manual_seed(1)))
    ours = moved(theirs)
    back = torch.load(io.BytesIO(saved(ours)), weights_only=False)
    expected = torch.rand(3, generator=theirs).tolist()
    assert flow.rand(3, generator=ours).tolist() == expected
    assert torch.rand(3, generator=back).tolist() == expected


def test_results_with_fields():
    best, keys = moved([torch.arange(3).topk(1), torch.nn.PReLU().load_state_dict({}, False)])
    assert (best.values.item(), best.indices.item(), keys.missing_keys) == (2, 2, ["weight"])


def descend(framework, parameter, optimizer, schedule=None):
    def closure():
        optimizer.zero_grad()
        (loss := (parameter - 2).pow(4).sum()).backward()
        return loss

    rates = []
    for _ in range(4):
        optimizer.step(closure)
        if schedule:
            is_plateau = type(schedule).__name__ == "ReduceLROnPlateau"
            schedule.step(*[1.0] * is_plateau)
            rates.append(float(schedule.get_last_lr()[0]))
    return parameter, framework.tensor(rates)


OPTIMIZERS = """Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD LBFGS Muon NAdam RAdam RMSprop
    Rprop SGD"""


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_optimizers(name):
    parameter = torch.nn.Parameter(normal(torch, 2, 3).detach())
    options = {"LBFGS": {"max_iter": 2}, "SGD": {"momentum": 0.9}}.get(name, {})
    theirs = parameter, getattr(torch.optim, name)([parameter], 0.01, **options)
    descend(torch, *theirs)
    assert_close(descend(flow, *moved(theirs)), descend(torch, *theirs), tolerance=1e-3)


SCHEDULES = [
    "LambdaLR(o, math.cos)", "MultiplicativeLR(o, math.sqrt)", "StepLR(o, 3)", "ConstantLR(o)",
    "MultiStepLR(o, [2, 6])", "LinearLR(o, total_iters=7)", "ExponentialLR(o, 0.9)",
    "PolynomialLR(o, 10, 2)", "CosineAnnealingLR(o, 6)", "CosineAnnealingWarmRestarts(o, 2, 2)",
    "CyclicLR(o, 0.01, 0.02, 2)", "CyclicLR(o, 0.01, 0.02, 2, mode='triangular2')",
    "CyclicLR(o, 0.01, 0.02, 2, mode='exp_range', gamma=0.9)", "OneCycleLR(o, 0.01, 20)",
    "ReduceLROnPlateau(o, patience=2)", "SWALR(o, 0.001)", "SWALR(o, 0.001, 9, 'linear')",
    "SequentialLR(o, [LinearLR(o), CosineAnnealingLR(o, 5)], [6])",
    "ChainedScheduler([LinearLR(o, total_iters=7), ExponentialLR(o, 0.9)])",
]  # fmt: skip


@pytest.mark.parametrize("source", SCHEDULES)
def test_schedules(source):
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([parameter], 0.01, momentum=0.9)
    names = {"o": optimizer, "math": math, "SWALR": torch.optim.swa_utils.SWALR}
    theirs = parameter, optimizer, eval(source, vars(torch.optim.lr_scheduler) | names)
    descend(torch, *theirs)
    assert_close(descend(flow, *moved(theirs)), descend(torch, *theirs))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("LazyLinear", [2]), ("LazyConv1d", [2, 1]), ("LazyBatchNorm1d", []),
     ("LazyConvTranspose1d", [2, 1]), ("LazyInstanceNorm1d", [])],
)  # fmt: skip
def test_lazy_layers(name, arguments):
    ours = moved(theirs := getattr(torch.nn, name)(*arguments))
    ours(normal(flow, 2, 3, 4)), theirs(normal(torch, 2, 3, 4))
    assert type(ours).__name__ == type(theirs).__name__
    assert_close(ours.state_dict(), theirs.state_dict(), values=False)


CALLS = []


def note(kind, module, *arguments):
    CALLS.append((kind, type(module).__name__, len(arguments)))
    if kind == "backward":
        CALLS.append(len(arguments[0]))


def test_hooks():
    theirs = torch.nn.Linear(4, 3)
    theirs.register_forward_pre_hook(partial(note, "before"), with_kwargs=True)
    theirs.handle = theirs.register_forward_hook(partial(note, "after"), always_call=True)
    theirs.register_backward_hook(partial(note, "backward"))
    theirs.register_load_state_dict_pre_hook(partial(note, "loading"))
    theirs._register_load_state_dict_pre_hook(partial(note, "loading, without the module"))

    def calls(framework, layer):
        CALLS.clear()
        layer(normal(framework, 2, 4)).sum().backward()
        with pytest.raises(RuntimeError):
            layer(normal(framework, 5))
        layer.handle.remove()
        layer(normal(framework, 4))
        layer.load_state_dict(layer.state_dict())
        return list(CALLS)

    assert calls(flow, moved(theirs)) == calls(torch, theirs)


@pytest.mark.parametrize("protocol", [2, 5])
def test_plain_pickle_reads_them_under_the_aliases(protocol):
    (noted := torch.ones(1)).note = "kept"
    models = [build() for build in MODELS.values()]
    others = [noted, torch.strided, torch.__version__, torch.nn.ChannelShuffle(2)]
    data = pickle.dumps((tensors(), models, others), protocol)
    with flow.mock_torch.enable():
        values, ours, (noted, layout, version, _) = pickle.loads(data)
        assert type(version) is type(flow.__version__) and (noted.note, layout) == (
            "kept",
            flow.strided,
        )
    assert_close(values, tensors())
    x, y = normal(flow, 2, 3, 4), normal(torch, 2, 3, 4)
    assert_close([model(x) for model in ours], [model(y) for model in models], tolerance=1e-4)


def test_a_gradient_scaler():
    theirs = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    parameter = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter], 0.1)

    def run(scaler, parameter, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(parameter.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.state_dict(), parameter

    run(*(state := (theirs, parameter, optimizer)))
    assert_close(run(*moved(state)), run(*state))


def test_the_version_loads_when_it_is_trusted_or_allowed():
    data = saved(torch.__version__, torch)
    with pytest.raises(pickle.UnpicklingError, match="TorchVersion"):
        load(data)
    version = load(data, weights_only=False)
    assert str(version) == str(torch.__version__) and version > "2.8" and version < (99, 0)
    with safe_globals([type(version)]):
        assert load(data) == version


def test_an_allowed_class_is_known_by_pytorchs_name():
    data = saved([torch.nn.ChannelShuffle(2), torch.nn.utils.rnn.PackedSequence], torch)
    with safe_globals([flow.nn.ChannelShuffle]):
        with pytest.raises(pickle.UnpicklingError, match="PackedSequence"):
            load(data)
        with safe_globals([flow.nn.utils.rnn.PackedSequence]):
            assert load(data)[0].groups == 2


def tensors():
    x = torch.arange(12.0).view(3, 4)
    return [x.T[1:], x.bfloat16(), x > 3, x[:0], torch.nn.Parameter(x), x.shape]


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_in_a_plain_pickle(protocol):
    loaded = load(data := pickle.dumps(tensors(), protocol))
    assert_close(loaded, tensors())
    assert loaded[0].stride() == (1, 4) and type(loaded[4]) is flow.nn.Parameter
    assert load(data, map_location="meta")[0].is_meta
    with pytest.raises(RuntimeError, match="damaged"):
        load(data[:-20])
    with pytest.raises(pickle.UnpicklingError, match="Namespace"):
        load(pickle.dumps([torch.ones(1), argparse.Namespace()], protocol))


def test_an_embedded_storage_runs_no_code():
    class Embedded:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (saved(argparse.Namespace(), zipped=False),)

    with pytest.raises(pickle.UnpicklingError, match="Namespace"):
        load(pickle.dumps(Embedded()))


@pytest.mark.parametrize("weights_only", [None, True, False])
@pytest.mark.parametrize("values", [("1", ""), ("0", "True"), ("y", "yes"), ("no", "0")])
def test_pytorchs_variables(monkeypatch, values, weights_only):
    for name, value in zip(("", "NO_"), values, strict=True):
        monkeypatch.setenv(f"TORCH_FORCE_{name}WEIGHTS_ONLY_LOAD", value)

    def outcome(framework):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                file = io.BytesIO(saved(argparse.Namespace()))
                return framework.load(file, weights_only=weights_only), len(caught)
            except (pickle.UnpicklingError, RuntimeError) as error:
                return isinstance(error, RuntimeError)

    assert outcome(flow) == outcome(torch)
