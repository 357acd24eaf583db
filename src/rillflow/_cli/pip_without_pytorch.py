"""A program: `pip install`, passing over every requirement of PyTorch or its CUDA wheels.

pip has no option for that. Here such a requirement fails pip's test of markers, as one for another
platform does. Should one get past that, a constraint that no release meets stops the installation.

Its first argument is the release of torchvision that goes with the aliases' PyTorch.
"""

import importlib
import logging
import re
import runpy
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

_PYTORCH = re.compile(
    r"torch|(pytorch-)?triton(-rocm|-xpu)?|cuda-(bindings|toolkit)"
    r"|nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cufile|curand|cusolver|cusparse(lt)?"
    r"|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
# Each is compiled for one build of PyTorch, and breaks the imports of any other.
_COMPANIONS = "torchaudio", "torchcodec", "torchvision"


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _is_left_out(name: str, also: tuple[str, ...]) -> bool:
    return bool(_PYTORCH.fullmatch(name)) or name in also


def _real_pytorchs_needs() -> list[str] | None:
    """What an installed PyTorch requires, or None if there is none. An alias does not count."""
    context = metadata.DistributionFinder.Context(name="torch")
    found = metadata.MetadataPathFinder().find_distributions(context)
    return next((x.requires or [] for x in found), None)


def _constraints(needs: list[str]) -> str:
    """They also keep the libraries that a real PyTorch uses within the versions that it takes."""
    lines = [re.sub(r"\[.*?\]", "", x) for x in needs if not re.search(r"\bextra\b|@", x)]
    return "\n".join(["torch==0+left.out", *lines])


def _pass_over(also: tuple[str, ...]) -> set[str]:
    """Make pip pass over PyTorch and these. The set fills with the names that it meets."""
    passed: set[str] = set()
    cls = importlib.import_module("pip._internal.req.req_install").InstallRequirement
    matches = cls.match_markers

    def match_markers(self: Any, *args: Any, **kwargs: Any) -> bool:
        is_wanted, name = matches(self, *args, **kwargs), _canonical(self.name or "")
        if is_wanted and not self.constraint and _is_left_out(name, also):
            passed.add(name)
            return False
        return is_wanted

    cls.match_markers = match_markers
    log = logging.getLogger("pip._internal.resolution.resolvelib.factory")
    log.addFilter(  # It would blame the markers.
        lambda x: not (str(x.msg).startswith("Ignoring") and _canonical(x.args[0]) in passed)  # type: ignore[index, arg-type]
    )
    return passed


def _report_other_conflicts(install: Any, also: tuple[str, ...]) -> None:
    """pip still warns of the packages that it breaks, but not of what is left out on purpose."""
    check = install.check_install_conflicts

    def of_others(problems: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return {
            package: kept
            for package, entries in problems.items()
            if (kept := [x for x in entries if not _is_left_out(x[0], also)])
        }

    def check_install_conflicts(*args: Any, **kwargs: Any) -> Any:
        packages, kinds = check(*args, **kwargs)
        return packages, tuple(map(of_others, kinds))

    install.check_install_conflicts = check_install_conflicts


def main(torchvision: str, *arguments: str) -> None:
    install = importlib.import_module("pip._internal.commands.install")  # It must load first.
    needs = _real_pytorchs_needs()
    passed = _pass_over(also := () if needs is None else _COMPANIONS)
    _report_other_conflicts(install, also)
    limits = [f"torchvision<={torchvision}"] if needs is None else needs
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "constraints.txt")).write_text(_constraints(limits), "utf-8")
        sys.argv = ["pip", "install", "--constraint", str(file), *arguments]
        try:
            runpy.run_module("pip", run_name="__main__", alter_sys=True)
        finally:
            if passed:
                print(f"rillflow install: left out {', '.join(sorted(passed))}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
