"""List, as Markdown, the public names that the installed PyTorch has and rillflow lacks."""

import argparse
import functools
import importlib
import inspect
import json
import re
import sys
import textwrap
import warnings
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"
START, END = "<!-- missing names: start -->", "<!-- missing names: end -->"

NAMESPACES = [
    "", "Tensor", "nn", "nn.functional", "nn.init", "nn.utils", "linalg", "fft", "special",
    "sparse", "func", "optim", "optim.lr_scheduler", "autograd", "distributions", "utils.data",
]  # fmt: skip

# PyTorch has no underscore on these, but they serve its compiler and back ends, not programs.
INTERNAL = re.compile(
    r"(cudnn|miopen|mkldnn|fbgemm|native|sym|nnpack)_.*|.*_(backward|elemt|stats|with_counts)"
    r"|(has|handle)_torch_function.*|autocast_(in|de)crement_nesting"
    r"|(parse|merge|unify|import|init|prepare|read|vitals)_.*|set_vital|boolean_dispatch"
    r"|batch_norm_.*|.*_check_.*|.*_with_indices|[A-Z_]+_[A-Z_]+|Sym[A-Z].*|classproperty"
    r"|assert_.*|factory_kwargs|get_file_path|compiled_with_.*|profiler_.*|kineto_.*"
)


def find(package, path):
    """What a dotted path names inside a package, or None."""

    def step(owner, name):
        if inspect.ismodule(owner) and not hasattr(owner, name):
            return importlib.import_module(f"{owner.__name__}.{name}")
        return getattr(owner, name)

    try:
        return functools.reduce(
            step, filter(None, path.split(".")), importlib.import_module(package)
        )
    except (AttributeError, ImportError):
        return None


def is_compiler_binding(value):
    """Whether a value is one of the C++ classes of TorchScript and the profiler, or an instance."""
    return any(type(x).__name__ == "pybind11_type" for x in (value, type(value)))


def is_for_programs(namespace, name):
    """Whether a name is no module, no internal, and not merely imported from elsewhere."""
    if name.startswith("_") or INTERNAL.fullmatch(name):
        return False
    value = getattr(namespace, name, None)
    if inspect.isclass(namespace):
        return True
    if inspect.ismodule(value) or is_compiler_binding(value):
        return False
    home = getattr(value, "__module__", None) or "torch"
    return home.startswith((namespace.__name__, "torch._C")) or inspect.isbuiltin(value)


def pytorch_names():
    found = {path: find("torch", path) for path in NAMESPACES}
    return {
        path: [name for name in dir(namespace) if is_for_programs(namespace, name)]
        for path, namespace in found.items()
    }


def oneflow_names(file):
    listed = json.loads(file.read_text())
    return {path.removeprefix("oneflow").lstrip("."): names for path, names in listed.items()}


def missing(names):
    """Of the names in each namespace, those that rillflow lacks."""
    return {
        path: sorted(name for name in wanted if not has(path, name))
        for path, wanted in names.items()
    }


def has(path, name):
    # A property is looked up on its class, and `newaxis` is None, so `find` alone cannot tell.
    return hasattr(find("rillflow", path), name) or find("rillflow", f"{path}.{name}") is not None


def section(title, package, names):
    lacking = missing(names)
    total, absent = (sum(map(len, table.values())) for table in (names, lacking))
    paragraphs = [f"### {title}", f"rillflow has {total - absent} of these {total} names."]
    for path, absentees in lacking.items():
        if absentees:
            label = f"**`{'.'.join(filter(None, (package, path)))}`**"
            text = f"{label} ({len(absentees)} of {len(names[path])}): "
            text += ", ".join(f"`{name}`" for name in absentees)
            paragraphs.append(textwrap.fill(text, 100, break_long_words=False))
    return "\n\n".join(paragraphs)


def report(oneflow_file=None):
    with warnings.catch_warnings(action="ignore"):  # Deprecated names warn when looked at.
        version = find("torch", "__version__").partition("+")[0]
        sections = [section(f"Missing from PyTorch {version}", "torch", pytorch_names())]
    if oneflow_file:
        sections.append(section("Missing from OneFlow", "oneflow", oneflow_names(oneflow_file)))
    return "\n\n".join(sections)


def with_section(page, text):
    """A page with `text` between its two marks."""
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        sys.exit(f"{PAGE.name} must have the line {START}, and later the line {END}")
    return f"{before}{START}\n\n{text}\n\n{END}{after}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "oneflow",
        nargs="?",
        type=Path,
        help='OneFlow\'s names to check too, as JSON: {"oneflow.nn": ["Linear", ...], ...}',
    )
    parser.add_argument("--write", action="store_true", help=f"put the lists into {PAGE.name}")
    args = parser.parse_args()
    for file in filter(None, [args.oneflow, args.write and PAGE]):
        if not file.is_file():
            parser.error(f"there is no file {file}")
    text = report(args.oneflow)
    if args.write:
        PAGE.write_text(with_section(PAGE.read_text(), text))
    else:
        print(text)


if __name__ == "__main__":
    main()
