"""Writes what the installed rillflow pickles, for `test_stored_pickles.py` to load ever after.

Run `python -m tests.serialization.pickles NUMBER` before a release. It adds two files to `stored/`:

- `names-NUMBER.txt` has each class and function that a pickle can name, under its module: the
  public ones with their methods, and all that the objects below refer to. After a name comes the
  public path of what it means, if that is another.
- `objects-NUMBER.xz` has the objects, as `pickle` and as `save` write them, with the values of
  some expressions of each.
"""

import contextlib
import functools  # noqa: F401 - Like other imports here, it is for the expressions.
import inspect
import io
import itertools
import lzma
import pickle
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import rillflow as flow
from rillflow import nn
from rillflow.mock_torch import _table
from rillflow.nn import functional as F  # noqa: F401
from rillflow.nn.utils import parametrizations, prune  # noqa: F401
from rillflow.optim import lr_scheduler, swa_utils
from rillflow.utils import data
from rillflow.vision import models  # noqa: F401
from rillflow.vision import transforms as T
from rillflow.vision.transforms import v2
from scripts import public_api

STORED = Path(__file__).parent / "stored"


def ramp(*shape):
    return flow.linspace(0.1, 0.9, int(np.prod(shape))).reshape(shape)


def picture():
    return Image.fromarray((np.arange(12 * 12 * 3) * 7 % 256).astype("u1").reshape(12, 12, 3))


def train(optimizer, schedule=None):
    """Two steps. It returns the parameters and the rates."""
    parameters = [x for group in optimizer.param_groups for x in group["params"]]

    def closure():
        optimizer.zero_grad()
        (loss := sum((x**4).sum() for x in parameters)).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
        if schedule is not None:
            schedule.step(*[1.0] * isinstance(schedule, lr_scheduler.ReduceLROnPlateau))
    return parameters, [group["lr"] for group in optimizer.param_groups]


def numbers(value):
    """The sum, the sum of squares and the size of each array in a result."""
    if isinstance(value, list | tuple):
        return [x for part in value for x in numbers(part)]
    if isinstance(value, flow.Tensor):
        value = value.detach().double().numpy()
    array = np.asarray(value, np.float64)
    return [float(array.sum()), float(np.square(array).sum()), array.size]


def observe(x, expression):
    flow.manual_seed(1)
    return numbers(eval(expression, globals(), {"x": x}))


class Net(nn.Graph):
    def __init__(self, model, optimizer=None):
        super().__init__()
        self.model, self.trains = model, optimizer is not None
        if self.trains:
            self.add_optimizer(optimizer, lr_sch=lr_scheduler.StepLR(optimizer, 1))
            self.config.set_gradient_accumulation_steps(2)
            self.model.to(nn.graph.GraphModule).activation_checkpointing = True

    def build(self, x):
        loss = self.model(x).sum()
        if self.trains:
            loss.backward()
        return loss


def double(module, inputs, output):
    return 2 * output


def ignore(*arguments):
    pass


def _classes(module, base):
    found = (getattr(module, name) for name in public_api.names_in(module))
    return [x for x in dict.fromkeys(found) if inspect.isclass(x) and issubclass(x, base)]


def _instances(classes, candidates, expressions):
    """Each class with the first arguments, and the first expression, that work."""
    for cls in classes:
        for arguments, expression in itertools.product(candidates, expressions):
            with contextlib.suppress(Exception):
                observe(x := eval(f"cls({arguments})", globals(), {"cls": cls}), expression)
                yield f"{cls.__module__.split('.')[-1]}.{cls.__name__}", x, expression
                break
        else:
            print("no instance of", cls.__name__)


def _layers():
    candidates = (
        "", "2", "4", "4, 4", "4, 4, 1", "2, 4", "4, 2", "2, 2", "1, (2, 2)", "(2, 2), 1",
        "4, 4, [2]", "nn.TransformerEncoderLayer(4, 2, 4), 1",
        "nn.TransformerDecoderLayer(4, 2, 4), 1",
    )  # fmt: skip
    small = "4, 2, 1, 1, 4", "4, 2, 4"
    inputs = [f"ramp{(4,) * rank}" for rank in (2, 3, 4, 5)]
    indices, flat = "flow.arange(4)", "flow.arange(4).reshape(1, 1, 4)"
    calls = [
        *inputs, f"{indices}[None]", f"ramp(4, 4), {indices}", f"ramp(1, 1, 4), {flat}",
        f"ramp(4, 4), {indices}.expand(4, 4)", "ramp(4, 4), ramp(4, 4), flow.ones(4)",
        *(", ".join([inputs[0]] * count) for count in (2, 3)),
    ]  # fmt: skip
    expressions = [f"x({call})" for call in calls]
    classes = _classes(nn, nn.Module)
    is_large = [nn.Transformer, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer].__contains__
    yield from _instances(filter(is_large, classes), small, expressions)
    for cls in itertools.filterfalse(is_large, classes):
        found = list(_instances([cls], candidates, expressions))
        yield from found or _instances([cls], candidates, ["list(x.parameters())"])


def _linear():
    return nn.Linear(4, 4)


def _hooked():
    layer = _linear()
    layer.register_full_backward_hook(ignore)
    layer.register_load_state_dict_post_hook(ignore)
    layer.register_state_dict_pre_hook(ignore)
    layer._register_load_state_dict_pre_hook(ignore, with_module=True)
    return layer, layer.register_forward_hook(double)


def _pruned():
    layer = prune.l1_unstructured(_linear(), "weight", 2)
    return prune.ln_structured(prune.random_unstructured(layer, "bias", 1), "weight", 1, 2, 0)


def _compiled():
    (layer := _linear()).compile()
    return layer


def _weights():
    return [nn.Parameter(ramp(2, 2))]


def _sgd():
    return flow.optim.SGD(_weights(), 0.1, momentum=0.9)


def _rows():
    return data.TensorDataset(ramp(6, 2), flow.arange(6))


def _folder():
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "class")).mkdir()
        picture().save(folder / "picture.png")
        return flow.vision.datasets.ImageFolder(root, T.ToTensor())


_APPLY, _ALL = "x(ramp(4, 4))", "list(x)"
_EXPRESSIONS = {
    _APPLY: [
        "nn.Sequential(_linear(), nn.ReLU())", "_pruned()", "_compiled()",
        "nn.utils.weight_norm(_linear())", "nn.utils.spectral_norm(_linear())",
        "parametrizations.weight_norm(_linear())", "parametrizations.spectral_norm(_linear())",
        "parametrizations.orthogonal(_linear())",
        "parametrizations.orthogonal(_linear(), orthogonal_map='cayley')",
        "parametrizations.orthogonal(nn.Linear(4, 2))", "nn.LazyLinear(2)", "nn.LazyBatchNorm1d()",
        "flow.compile(_linear())", "flow.compile(F.relu)", "flow.compile(F.gelu, fullgraph=True)",
        "nn.TransformerEncoderLayer(4, 2, 4, activation='gelu')", "Net(_linear())",
        "Net(m := _linear(), flow.optim.SGD(m.parameters(), 0.1))",
        "swa_utils.AveragedModel(_linear())", "functools.partial(F.leaky_relu, negative_slope=2)",
        "_linear().forward", "ramp(4).add", "ramp(4, 4).mul_", "flow.Tensor.sum",
        "nn.parallel.DistributedDataParallel(_linear())",
    ],
    "x[0](ramp(4, 4))": ["nn.ModuleList([_linear()])"],
    "x(ramp(4, 1, 4), flow.ones(1, 2).long(), (4,), (2,))": ["nn.CTCLoss()"],
    "x(ramp(4, 4), ramp(1), flow.zeros(1))": ["nn.FakeQuantization()", "nn.Quantization()"],
    "x(ramp(4, 4), flow.zeros(1).long())": ["nn.MovingAverageMinMaxObserver()"],
    "len(x), x.targets, x.transform(picture())": ["_folder()"],
    "x.kernel_size": ["nn.MaxUnpool3d(2)"],
    "x.defaults['lr']": ["flow.optim.SparseAdam(_weights())"],
    "x[0](ramp(4, 4)), x[1].remove() or x[0](ramp(4, 4))": ["_hooked()"],
    "x(ramp(1, 3, 16, 16))": [
        "models.SwinTransformer([4, 4], 4, [1, 1], [1, 2], [2, 2], num_classes=2).eval()",
        "models.VisionTransformer(16, 8, 1, 2, 4, 4, num_classes=2).eval()",
        "models.MobileNetV2(2, 0.25, [[1, 8, 1, 1], [2, 8, 1, 1]]).features[:3].eval()",
    ],
    "x(ramp(1, 4, 2, 2))": ["models.resnet.BasicBlock(4, 4)", "models.resnet.Bottleneck(4, 1)"],
    "x(picture())": [
        "T.create_transform(8, True, auto_augment='rand-m9-mstd0.5-inc1', re_prob=1.0)",
        "T.create_transform(8, True, grayscale_prob=0.5, gaussian_blur_prob=0.5)",
        "T.create_transform((8, 6))", "T.Lambda(T.functional.hflip)",
        "models.ResNet18_Weights.DEFAULT.transforms()",
    ],
    "x.transforms()(picture())": ["models.ResNet18_Weights.DEFAULT"],
    "x(ramp(4, 3, 4, 4), flow.arange(4))": [
        "T.Mixup(num_classes=4)", "T.MixUp(num_classes=4)", "T.CutMix(num_classes=4)",
    ],
    _ALL: [
        "_rows()", "data.Subset(_rows(), [3, 1])", "_rows() + _rows()",
        "data.StackDataset(_rows(), _rows())", "data.random_split(_rows(), [2, 4])[0]",
        "data.ChainDataset([])", "data.SequentialSampler(range(3))", "data.RandomSampler(range(5))",
        "data.SubsetRandomSampler([4, 2, 7])", "data.WeightedRandomSampler([1, 2, 3], 4)",
        "data.BatchSampler(range(5), 2, False)", "data.DistributedSampler(range(7), 2, 1)",
        "data.DataLoader(_rows(), 2, True, worker_init_fn=flow.manual_seed)",
        "data.DataLoader(_rows(), None, generator=flow.Generator())",
        "ramp(2, 2).max(0)", "ramp(2, 2).aminmax()", "ramp(2).frexp()", "flow.Size([2, 3])",
        "nn.ParameterList(_weights())", "ramp(3).untyped_storage()", "ramp(3).storage()",
        "ramp(2, 3).t().bfloat16()", "nn.Parameter(ramp(2))", "nn.Buffer(ramp(2))",
        "_linear().load_state_dict(_linear().state_dict())", "flow.linalg.qr(ramp(2, 2))",
        "nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2])(ramp(4, 4), flow.arange(4))",
    ],
    "len(x.dataset.datasets)": ["data.DataLoader(data.ChainDataset([]), 2)"],
    "list(x.values())": ["nn.BatchNorm1d(2).state_dict()", "nn.ParameterDict({'a': ramp(2)})"],
    "x['a'](ramp(4, 4))": ["nn.ModuleDict({'a': _linear()})"],
    "nn.utils.rnn.pad_packed_sequence(x)": ["nn.utils.rnn.pack_sequence([ramp(2), ramp(1)])"],
    "flow.rand(3, generator=x)": ["flow.Generator().manual_seed(5)"],
    "x.scale(ramp(2))": ["flow.amp.GradScaler('cpu')", "flow.cpu.amp.GradScaler()"],
    "x.eps": ["flow.finfo(flow.float16)"],
    "x.max": ["flow.iinfo(flow.int8)"],
    "list(str(x).encode())": [
        "flow.placement('cpu', [0])", "flow.sbp.split(1)", "flow.sbp.broadcast",
        "flow.sbp.partial_sum", "flow.device('cuda:1')", "flow.float16", "flow.strided",
        "flow.channels_last", "T.InterpolationMode.BICUBIC", "flow.distributed.ReduceOp.SUM",
        "flow.profiler.ProfilerActivity.CPU", "flow.empty(2, device='meta')",
        "nn.UninitializedParameter()", "nn.attention.SDPBackend.MATH",
    ],
    "x.__enter__() is None, x.__exit__(None, None, None) is None": [
        "flow.no_grad()", "flow.inference_mode()", "flow.autocast('cpu')",
    ],
}  # fmt: skip


def _optimizers():
    optimizers = _classes(flow.optim, flow.optim.Optimizer)
    yield from _instances(optimizers, ["_weights(), lr=0.01"], ["train(x)"])
    candidates = (
        "_sgd()", "_sgd(), 3", "_sgd(), [3]", "_sgd(), 0.5, 9", "_sgd(), 0.1, 0.5",
        "_sgd(), 0.5, total_steps=9", "_sgd(), np.cos", "[lr_scheduler.StepLR(_sgd(), 1)]",
        "o := _sgd(), [lr_scheduler.StepLR(o, 1), lr_scheduler.LinearLR(o)], [3]",
    )  # fmt: skip
    schedules = [*_classes(lr_scheduler, lr_scheduler.LRScheduler), swa_utils.SWALR]
    yield from _instances(schedules, candidates, ["train(x.optimizer, x)"])


def _transforms():
    candidates = (
        "", "3", "0.5", "(0.5,), (0.2,)", "flow.float16", "[T.CenterCrop(4), T.Resize(6)]",
    )  # fmt: skip
    classes = dict.fromkeys(_classes(T, object) + _classes(v2, object))
    yield from _instances(classes, candidates, ["x(picture())", "x(ramp(3, 12, 12))"])


def _distributions():
    from tests.distributions.cases import CASES, Maker
    from tests.distributions.test_transforms import TRANSFORMS

    for name, build in CASES.items():
        yield name, (x := build(Maker(flow))), "x.log_prob(x.sample())"
        yield f"{name} support", (x.support, x), "x[0].check(x[1].sample())"
    for name, build in TRANSFORMS.items():
        yield f"{name} transform", build(Maker(flow)), "x(ramp(2, 3, 3).double()[..., :3])"


def _listed():
    for expression, sources in _EXPRESSIONS.items():
        for source in sources:
            try:
                yield source, eval(source), expression
            except Exception as error:
                print("cannot make", source, repr(error))


class _Recorder(pickle._Unpickler):
    def __init__(self, pickled, found):
        super().__init__(io.BytesIO(pickled))
        self._found = found

    def find_class(self, module, name):
        self._found[module, name] = value = super().find_class(module, name)
        return value


def _written(x, write):
    try:
        write(x, file := io.BytesIO())
    except Exception as error:
        return print("cannot write", type(x).__name__, repr(error)[:150])
    return file.getvalue()


def _objects(found):
    for source in _layers, _optimizers, _transforms, _distributions, _listed:
        for name, x, expression in source():
            if plain := _written(x, pickle.dump):
                try:
                    expected = observe(_Recorder(plain, found).load(), expression)
                except Exception as error:
                    print("cannot use", name, repr(error)[:150])
                else:
                    yield name, (plain, _written(x, flow.save), expression, expected)


def _names(found):
    """The lines of the list, with results' named tuples, and rebuilders such as a GPU tensor's."""
    values = {}
    for entry in sorted(public_api.entries(), key=lambda x: x.is_member):
        values.setdefault(id(entry.value), (entry.value, entry.path))
    paths = {key: path for key, (_, path) in values.items()}
    for module in _table.MODULES | _table.PACKAGES:  # What only the import aliases have.
        values |= {id(x): (x, None) for x in _table.names_in(module).values()}
    returned = " ".join(str(getattr(x, "__annotations__", "")) for x, _ in values.values())
    for name, module in list(sys.modules.items()):
        for key, x in vars(module).items() if name.startswith("rillflow.") else ():
            is_result = (
                inspect.isclass(x) and hasattr(x, "_fields") and re.search(rf"\b{key}\b", returned)
            )
            if is_result or "pickles name this" in " ".join(str(x.__doc__).split()):
                values.setdefault(id(x), (x, None))
    for value, _ in values.values():
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            _Recorder(pickle.dumps(value), found).load()
    for module, names in itertools.groupby(sorted(found), key=lambda x: x[0]):
        if module.partition(".")[0] == "rillflow":
            yield module
            for _, name in names:
                path = paths.get(id(found[module, name]), f"{module}.{name}")
                yield f" {name}" + f" {path}" * (path != f"{module}.{name}")


def write(number):
    warnings.simplefilter("ignore")
    flow.manual_seed(0)
    objects = dict(_objects(found := {}))
    (STORED / f"objects-{number}.xz").write_bytes(lzma.compress(pickle.dumps(objects)))
    (STORED / f"names-{number}.txt").write_text("\n".join(_names(found)) + "\n")


if __name__ == "__main__":
    from tests.serialization import pickles  # The objects must not name `__main__`.

    pickles.write(int(sys.argv[1]))
