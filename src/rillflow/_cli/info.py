"""Print the version, the processor, the threads, the kernel cache and which extras work."""

import argparse
import importlib.metadata
import platform

import rillflow as flow
from rillflow import _cores, _extras
from rillflow._codegen import cache
from rillflow._codegen.target import host
from rillflow._core.modes import settings

_LIBRARIES = ("numpy", "scipy", "llvmlite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _cache() -> str:
    try:
        sizes = [entry.stat().st_size for entry in cache.private_directory().iterdir()]
    except OSError as error:
        return f"{cache.directory()}, not in use: {error}"
    return f"{cache.directory()}, {len(sizes)} kernels in {sum(sizes) / 2**20:.1f} MiB"


def main(arguments: argparse.Namespace) -> int:
    target = host()
    facts = {
        "rillflow": flow.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        "processor": f"{target.cpu} ({target.triple})",
        "vector width": f"{32 * target.lanes} bits, or {target.lanes} float32 values",
        "kernels": "compiled" if settings.jit else "NumPy's, since RILLFLOW_JIT is 0",
        "threads": f"{flow.get_num_threads()}, on {_cores.available()} available cores",
        "cache": _cache(),
    }
    for extra in _extras.NAMES:
        works = _extras.works(extra)
        facts[f"extra {extra}"] = "works" if works else f"missing; {_extras.advice(extra)}"
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items()))
    return 0
