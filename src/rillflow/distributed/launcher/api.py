"""Run a function or a program on several ranks, as `torchrun` runs a script."""

from __future__ import annotations

import argparse
import dataclasses
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rillflow import multiprocessing
from rillflow.distributed import run
from rillflow.distributed.elastic.multiprocessing.errors import ChildFailedError

__all__ = ["LaunchConfig", "elastic_launch"]


@dataclasses.dataclass
class LaunchConfig:
    """The flags of `torchrun`. A host's number is `rdzv_configs["rank"]`.

    `min_nodes` must equal `max_nodes`. `monitor_interval` is only a hint.
    """

    min_nodes: int
    max_nodes: int
    nproc_per_node: int
    _: dataclasses.KW_ONLY
    run_id: str = ""
    role: str = "default_role"
    rdzv_endpoint: str = ""
    rdzv_backend: str = "static"
    rdzv_configs: dict[str, Any] = dataclasses.field(default_factory=dict)
    max_restarts: int = 3
    monitor_interval: float = 0.1
    start_method: str = "spawn"
    log_line_prefix_template: None = None

    def _flags(self, program: str, arguments: Sequence[object]) -> argparse.Namespace:
        if self.log_line_prefix_template is not None:
            raise ValueError("elastic_launch: log_line_prefix_template must be None")
        options = dict(self.rdzv_configs)
        flags = {
            "nnodes": f"{self.min_nodes}:{self.max_nodes}", "nproc_per_node": self.nproc_per_node,
            "node_rank": options.pop("rank", 0), "max_restarts": self.max_restarts,
            "rdzv_conf": ",".join(f"{key}={value}" for key, value in options.items()),
            "rdzv_backend": self.rdzv_backend, "rdzv_endpoint": self.rdzv_endpoint,
            "rdzv_id": self.run_id or "none", "role": self.role, "no_python": True,
            "training_script": program, "training_script_args": list(map(str, arguments)),
        }  # fmt: skip
        return argparse.Namespace(**vars(run.parse_args(["program"])) | flags)


def _call(
    index: int,
    function: Callable[..., object],
    args: Sequence[Any],
    variables: Sequence[dict[str, str]],
    folder: str,
) -> None:
    os.environ.update(variables[index])
    Path(folder, str(index)).write_bytes(pickle.dumps(function(*args)))


class elastic_launch:
    """Calling it runs `entrypoint` on every rank of this host, with the call's arguments.

    For a function it returns the results by rank. A failure raises a `ChildFailedError`.
    """

    def __init__(self, config: LaunchConfig, entrypoint: Callable[..., object] | str) -> None:
        self._config, self._entrypoint = config, entrypoint

    def __call__(self, *args: Any) -> dict[int, Any]:
        if isinstance(self._entrypoint, str):
            run.run(self._config._flags(self._entrypoint, args))
            return {}
        for settings in run._attempts(self._config._flags("function", ())):
            if (node := settings.node_rank) is None or node < 0:
                raise ValueError("elastic_launch: a function on several hosts needs 'static'")
            if settings.nnodes == 1:  # Rank 0 listens there, and no other host has to reach it.
                settings = dataclasses.replace(settings, master_addr="127.0.0.1")
            local_ranks = range(settings.nproc_per_node)
            variables = [settings.environment(node, local) for local in local_ranks]
            with tempfile.TemporaryDirectory() as folder:
                try:
                    multiprocessing.start_processes(
                        _call,
                        (self._entrypoint, args, variables, folder),
                        len(variables),
                        start_method=self._config.start_method,
                    )
                except multiprocessing.ProcessException as error:
                    failure = error
                    continue
                results = (pickle.loads(Path(folder, str(i)).read_bytes()) for i in local_ranks)
                return {
                    int(x["RANK"]): result for x, result in zip(variables, results, strict=True)
                }
        raise ChildFailedError(str(failure))
