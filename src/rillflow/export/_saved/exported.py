"""`export`, and the `ExportedProgram` that it gives, with its `save` and `load`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow.compiler._nn_graph import Graph
from rillflow.export._capture.ir import Range
from rillflow.export._saved import archive, methods, modules
from rillflow.export._saved.archive import File
from rillflow.export._saved.capturing import captured
from rillflow.export._saved.methods import Case, Method
from rillflow.export._saved.runner import Runner
from rillflow.export._saved.tensors import Writing
from rillflow.export._saved.wrapping import Wrapper, parameter_names
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter


class GraphSignature(NamedTuple):
    """The names of what a program reads and writes."""

    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    user_inputs: tuple[str, ...]
    buffers_to_mutate: dict[str, str]
    """The buffers that a run writes, by a name for each new value."""
    user_inputs_to_mutate: dict[str, str]


class _ExportedModule(Wrapper):
    def train(self, mode: bool = True) -> Self:
        if any(x.training != mode for x in self.modules()):
            raise NotImplementedError(
                "an exported program keeps the mode that it was captured in; call train() or eval()"
                " before export"
            )
        return self


class ExportedProgram:
    """A model's steps and tensors, without its Python. `export` and `load` make one."""

    def __init__(self, root: Module, method: Method, runner: Runner) -> None:
        self._root, self._method, self._runner = root, method, runner

    def module(self) -> Module:
        """A module that runs the program. It shares the program's tensors, and can be trained."""
        return _ExportedModule(modules.outline(self._root), {"forward": self._method})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("an ExportedProgram cannot be called; call its module()")

    def __str__(self) -> str:
        ranges = [
            f"size {name}: {low} to {high}" for name, (low, high) in self.range_constraints.items()
        ]
        lines = [*ranges, *str(self._runner).splitlines()]
        return "\n    ".join([f"ExportedProgram of {self._root._get_name()}:", *lines])

    __repr__ = __str__

    @property
    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and the persistent buffers."""
        return self._root.state_dict(keep_vars=True)

    @property
    def constants(self) -> dict[str, Tensor]:
        """The other tensors that it reads."""
        state, members = self.state_dict, modules.walk(self._root)[1]
        weights = enumerate(self._runner.program.weights.values())
        return {
            name or f"constant_{i}": members.get(name or "", x)
            for i, (x, name) in weights
            if name not in state
        }

    @property
    def range_constraints(self) -> dict[str, Range]:
        """The least and the greatest value of each size that may vary."""
        return dict(self._runner.program.ranges)

    @property
    def graph_signature(self) -> GraphSignature:
        """The names of what the program reads and writes."""
        program, buffers = self._runner.program, tuple(dict(self.named_buffers()))
        inputs = dict(zip(program.inputs, program.input_names, strict=True))
        weights = [program.weights[x].name for x in program.updates if x in program.weights]
        return GraphSignature(
            tuple(dict(self.named_parameters())),
            buffers,
            tuple(program.input_names),
            {f"new_{name}": name for name in buffers if name in weights},
            {f"new_{inputs[x]}": inputs[x] for x in program.updates if x in inputs},
        )

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter, under all of its names."""
        return self._root.named_parameters(remove_duplicate=False)

    def parameters(self) -> Iterator[Parameter]:
        """Each parameter."""
        return self._root.parameters()

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Each buffer, under all of its names."""
        return self._root.named_buffers(remove_duplicate=False)

    def buffers(self) -> Iterator[Tensor]:
        """Each buffer."""
        return self._root.buffers()

    def run_decompositions(self, decomp_table: Mapping[Any, Any] | None = None) -> Self:
        """The program itself, which is in primitives already, and has no writes in place."""
        if decomp_table:
            raise NotImplementedError("run_decompositions: decomp_table must be None or empty")
        return self


def holder(model: Any) -> Module:
    """A module with the model's tensors, by the names that a capture gives them."""
    if isinstance(owner := getattr(model, "__self__", model), Module):
        return owner
    part = modules.Part(getattr(model, "__name__", type(model).__name__))
    part.training = False
    part._modules.update(model._modules if isinstance(model, Graph) else {})
    return part


def export(
    mod: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    preserve_module_call_signature: Sequence[str] = (),
) -> ExportedProgram:
    """Capture a module, a function or an `nn.Graph` for arguments like these.

    Only the dimensions in `dynamic_shapes` may vary, and arguments that are no tensors are fixed.
    The program shares the model's tensors. Any capture is checked, so `strict` changes nothing.

    >>> shapes = [{0: flow.export.Dim("batch")}]
    >>> program = flow.export.export(nn.Linear(3, 2), (flow.ones(4, 3),), dynamic_shapes=shapes)
    >>> program.module()(flow.ones(7, 3)).shape
    rillflow.Size([7, 2])
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"export: args must be a tuple of the arguments, not {describe(args)}")
    if preserve_module_call_signature:
        raise NotImplementedError("export: a program is flat, and keeps no calls of submodules")
    runner = captured(mod, args, kwargs := dict(kwargs or {}), dynamic_shapes)
    method = Method(parameter_names(mod, args, kwargs), {Case(): runner})
    return ExportedProgram(modules.outline(holder(mod)), method, runner)


def save(
    ep: ExportedProgram, f: File, *, extra_files: Mapping[str, str | bytes] | None = None
) -> None:
    """Write a program to a path or a binary file. A failure leaves an old file whole."""
    if not isinstance(ep, ExportedProgram):
        raise TypeError(f"export.save: ep must be an ExportedProgram, not {describe(ep)}")
    contents = methods.encode(ep._root, {"forward": ep._method}, writing := Writing())
    archive.write("export.save", f, contents, writing, extra_files)


def load(
    f: File, *, extra_files: MutableMapping[str, Any] | None = None, map_location: Any = None
) -> ExportedProgram:
    """Read a program, which runs no code from the file. `map_location` is as for `flow.load`.

    `extra_files` gets each extra file, as text if it is UTF-8, and otherwise as bytes.
    """
    extra: dict[str, bytes] = {}
    root, found = archive.read(
        "export.load", f, map_location, methods.decode, None if extra_files is None else extra
    )
    bodies = [x for method in found.values() for x in method.bodies.values()]
    if list(found) != ["forward"] or len(bodies) != 1 or not isinstance(bodies[0], Runner):
        raise RuntimeError("export.load: the file holds a module that jit saved; use jit.load")
    for name, contents in extra.items():
        assert extra_files is not None
        try:
            extra_files[name] = contents.decode()
        except UnicodeDecodeError:
            extra_files[name] = contents
    return ExportedProgram(root, found["forward"], bodies[0])
