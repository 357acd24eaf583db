"""Gather the manual's pages in a folder, for Zensical to build: `python -m scripts.manual FOLDER`.

They are the README, `docs/`, the examples, and a reference. Operators are published at run time,
so the reference comes from the imported package and not from its source.
"""

import collections
import inspect
import json
import re
import shutil
import sys
import textwrap
from pathlib import Path

from scripts import public_api

ROOT = Path(__file__).parents[1]
SETTINGS = {
    "site_name": "rillflow",
    "use_directory_urls": False,
    "theme": {
        "font": False,  # The pages then load nothing from elsewhere.
        "features": ["content.code.copy", "navigation.prune", "search.highlight"],
    },
    "markdown_extensions": [
        "attr_list",
        "pymdownx.superfences",
        "tables",
        {"toc": {"permalink": True}},
    ],
}
_PARAGRAPH = "\n\n"
_WIDTH = 78
_SELF = re.compile(r"^\(self\b(, /)?(, )?")
_LINK = re.compile(r"\]\((docs/[^)#]+\.md)\)")
_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def short(path):
    return path.removeprefix("rillflow.")


def page_of(entry):
    return "rillflow.Tensor" if entry.path == "rillflow.Tensor" else entry.owner


def prose(docstring):
    """Markdown for a docstring. Outside code, `<` and `[` are signs and not markup."""
    parts = re.split(
        r"(```.*?```|`[^`]*`)", _EXAMPLE.sub(r"```pycon\n\g<0>\n```", docstring), flags=re.S
    )
    parts[::2] = [x.replace("<", "&lt;").replace("[", r"\[") for x in parts[::2]]
    return "".join(parts)


def link(entry):
    return f"[`{entry.path}`]({page_of(entry)}.md#{entry.path})"


def section(entry, level):
    """A name's heading and text. A second name for something has a summary and a link."""
    value, home = entry.value, public_api.homes().get(id(entry.value), entry)
    yield f"{'#' * level} `{entry.name}` {{ #{entry.path} }}"
    if home is not entry:
        yield f"{prose(public_api.docstring(home).partition(_PARAGRAPH)[0])} See {link(home)}."
        return
    if parameters := public_api.signature(value):
        call = entry.name if entry.is_member else short(entry.path)
        call += _SELF.sub("(", parameters)
        lines = textwrap.fill(call, _WIDTH, subsequent_indent="    ", break_long_words=False)
        yield f"```python\n{lines}\n```"
    if public_api.is_documented_kind(value):
        yield prose(public_api.docstring(entry))
    if inspect.isclass(value) and (bases := public_api.public_bases(value)):
        yield f"Derives from {', '.join(link(public_api.homes()[id(x)]) for x in bases)}."
    for member in public_api.members(entry):
        if public_api.is_documented_kind(member.value) and not _repeats_its_base(member, value):
            yield from section(member, level + (page_of(entry) != entry.path))


def _repeats_its_base(member, cls):
    """Whether it overrides a method with nothing to add, as most layers' `forward` does."""
    inherited = [getattr(base, member.name, None) for base in public_api.public_bases(cls)]
    signatures = {public_api.signature(x) for x in inherited if x is not None}
    signatures.add("(self, input)")
    return not member.value.__doc__ and public_api.signature(member.value) in signatures


def reference():
    """The text of each page, by its title. A module that is no name's home has none."""
    held = collections.defaultdict(list)
    for entry in public_api.exports():
        if not inspect.ismodule(entry.value):
            held[page_of(entry)].append(entry)
    homes = {page_of(entry) for entry in public_api.homes().values()}
    pages = {}
    for title in sorted(held.keys() & homes):
        summary = sys.modules[title].__doc__ if title in sys.modules else ""
        entries = sorted(held[title], key=lambda entry: entry.name.lower())
        sections = (text for entry in entries for text in section(entry, 2))
        pages[title] = "\n\n".join([f"# {title}", prose(summary), *sections]) + "\n"
    return pages


def gather(folder):
    """Pages keep their places in the repository, so that their links hold in both."""
    pages = folder / "pages"
    shutil.rmtree(pages, ignore_errors=True)
    shutil.copytree(ROOT / "docs", pages / "docs")
    shutil.copy(ROOT / "README.md", pages / "index.md")
    shutil.copy(ROOT / "CHANGELOG.md", pages)
    for page in pages.rglob("*.md"):
        page.write_text(
            re.sub(r"(examples/\w+)\.py\)", r"\1.md)", page.read_text("utf-8")), "utf-8"
        )
    examples = {
        x.stem: f"# {x.name}\n\n```python\n{x.read_text('utf-8')}```\n"
        for x in sorted(ROOT.glob("examples/*.py"))
    }
    listed = list(
        dict.fromkeys(_LINK.findall((ROOT / "README.md").read_text("utf-8").split("## Manual")[1]))
    )
    guides = [x for x in listed if "/guides/" in x]
    navigation = [
        {"Overview": "index.md"},
        {"Guides": guides},
        {"Topics": [x for x in listed if x not in guides]},
        {"Changelog": "CHANGELOG.md"},
    ]
    for name, texts in ("examples", examples), ("reference", reference()):
        (pages / name).mkdir()
        for title, text in texts.items():
            (pages / name / f"{title}.md").write_text(text, "utf-8")
        navigation.append({name.title(): [{short(x): f"{name}/{x}.md"} for x in texts]})
    settings = SETTINGS | {"docs_dir": "pages", "site_dir": "site", "nav": navigation}
    (folder / "mkdocs.yml").write_text(json.dumps(settings))  # JSON is YAML too.


if __name__ == "__main__":
    gather(Path(sys.argv[1]))
