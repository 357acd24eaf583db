"""An `nn.Graph`'s runtime state: a program for each kind of input that it has compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.device import usable_device
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import empty, zeros
from rillflow.compiler._nn_graph import Graph
from rillflow.export._capture.ir import Value
from rillflow.export._saved import archive, modules, programs
from rillflow.export._saved.capturing import captured
from rillflow.export._saved.data import expect
from rillflow.export._saved.exported import holder
from rillflow.export._saved.runner import Misfit, Runner
from rillflow.export._saved.tensors import Reading, Writing
from rillflow.nn.parameter import Parameter
from rillflow.serialization._format import Damaged

_LOADER = "load_runtime_state_dict"


class _LoadedBuild:
    """It takes the place of `build`, which it calls only for inputs that no program takes."""

    def __init__(self, graph: Graph, runners: list[Runner], own: Callable[..., Any] | None) -> None:
        self.graph, self.runners, self.own = graph, runners, own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        members, misfits = modules.walk(holder(self.graph))[1], []
        for runner in self.runners:
            try:
                return runner(members, args, kwargs)
            except Misfit as error:
                misfits.append(str(error))
        build = self.own or type(self.graph).build.__get__(self.graph)
        if getattr(build, "__func__", None) is Graph.build:
            raise RuntimeError(
                f"nn.Graph: no loaded program takes these inputs: {'; '.join(misfits)}"
            )
        return build(*args, **kwargs)


def _example(x: Any) -> Any:
    return zeros(x.shape, dtype=x.dtype, device=x.device) if isinstance(x, Spec) else x


def state_of(graph: Graph, with_eager: bool) -> dict[str, Any]:
    if not (examples := [graph._examples[key] for key in graph._steps if key in graph._examples]):
        raise RuntimeError("runtime_state_dict: call the graph first, with each kind of input")
    writing, members = Writing(), modules.walk(holder(graph))[1]
    writing.members = members
    runners = [captured(graph, *tree.unflatten(map(_example, leaves))) for leaves, tree in examples]
    stored = [programs.encode(runner, writing) for runner in runners]
    for runner, program in zip(runners, stored, strict=True):
        runner.note_ties(members)
        program["ties"] = runner.ties
    used = {weight for program in stored for weight in program["weights"]}
    kept = {
        name: writing.add(x) if with_eager else None for name, x in members.items() if name in used
    }
    return {
        "description": archive.described({"members": kept, "programs": stored}, writing),
        "tensors": [x.detach() for x in writing.tensors],
    }


def moved(state: Mapping[str, Any], device: Any) -> dict[str, Any]:
    target = usable_device(device)
    return {**state, "device": str(target), "tensors": [x.to(target) for x in state["tensors"]]}


def _member(name: str, own: Tensor | None, saved: Tensor | None) -> Tensor:
    if own is None and saved is None:
        raise ValueError(f"{_LOADER}: the graph lacks {name}; save its state with with_eager=True")
    if own is not None and saved is not None:
        is_alike = (own.shape, own.dtype) == (saved.shape, saved.dtype)
        if not is_alike or not own.allclose(saved.to(own.device), equal_nan=True):
            raise ValueError(f"{_LOADER}: the graph's {name} differs from the one in the state")
    if own is not None:
        return own
    assert saved is not None
    return saved if isinstance(saved, Parameter) else saved.clone()  # A run may write a buffer.


def load(graph: Graph, state: Any, warms_up: bool) -> None:
    if not isinstance(state, Mapping) or not state.keys() >= {"description", "tensors"}:
        raise ValueError(
            f"{_LOADER}: expected what runtime_state_dict gives, not {describe(state)}. A plan that"
            " OneFlow compiled cannot run here; call the graph, which compiles it again"
        )
    if graph.training:
        raise ValueError(f"{_LOADER}: a graph with an optimizer needs its own build")
    own, device = modules.walk(holder(graph))[1], state.get("device")

    def read(number: int, spec: Spec) -> Tensor:
        x = state["tensors"][number]
        if not isinstance(x, Tensor) or (x.shape, x.dtype, x._spec.kind) != (
            spec.shape,
            spec.dtype,
            None,
        ):
            raise Damaged(f"tensor {number} is not as it is described")
        return x

    with archive.reporting(_LOADER, "the state"):
        stored = archive.parsed(state["description"])
        reading = Reading(
            stored["tensors"], read, lambda x: usable_device(device or x), stored["version"]
        )
        saved = {k: n if n is None else reading.tensor(n) for k, n in stored["members"].items()}
    reading.members = {name: _member(name, own.get(name), x) for name, x in saved.items()}
    with archive.reporting(_LOADER, "the state"):
        runners = [programs.decode(program, reading) for program in stored["programs"]]
        for runner, program in zip(runners, stored["programs"], strict=True):
            if runner.program.ranges:
                raise Damaged("the sizes of a graph's program cannot vary")
            runner.ties = {k: expect(x, str, "a tie") for k, x in program.get("ties", {}).items()}
    if isinstance(earlier := vars(graph).get("build"), _LoadedBuild):
        runners, earlier = runners + earlier.runners, earlier.own
    graph.build = _LoadedBuild(graph, runners, earlier)
    graph._steps.clear()
    for runner in runners if warms_up else ():
        _compile(graph, runner, reading)


def _compile(graph: Graph, runner: Runner, reading: Reading) -> None:
    """Compile without a run, which could change buffers."""
    program = runner.program
    devices = map(reading.place, runner.devices[len(program.weights) :])
    inputs = {x: empty(x.shape, dtype=x.dtype, device=next(devices)) for x in program.inputs}
    leaves = [inputs[x] if type(x) is Value else x for x in program.arguments]
    graph._prepare(*program.argument_tree.unflatten(leaves))
