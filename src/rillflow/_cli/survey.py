"""Reading every picture once, before a run starts. The ranks share the work."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

import rillflow as flow
from rillflow import distributed
from rillflow._cli.messages import describe
from rillflow.vision.datasets import _levels
from rillflow.vision.datasets._levels import Range
from rillflow.vision.datasets._reading import examine

_AT_ONCE = 1024
_MOST_THREADS = 8  # Each holds a whole picture.
_MOST_BLANK = 0.9
_LEAST_USED = 1 / 4  # Of the usual range. Temperatures or depths may use far less.


@dataclass
class Survey:
    broken: list[str] = field(default_factory=list)
    """What is wrong with each picture that cannot be read."""
    extremes: dict[str, dict[str, Range]] = field(default_factory=dict)
    """Those of each picture that has more than 8 bits, by its dtype and then its path."""

    def levels(self) -> dict[str, Range]:
        """One black and white for all pictures of a dtype, so that a dark one stays dark."""
        levels = {}
        for dtype, found in self.extremes.items():
            lows, highs = zip(*found.values(), strict=True)
            low, high = min(lows), max(highs)
            black, white = _levels.likely_range(dtype, low, high, depths=[8])
            is_narrow = 0 < high - low < _LEAST_USED * (white - black)
            levels[dtype] = (low, high) if is_narrow else (black, white)
        return levels

    def check_levels(self, levels: dict[str, Range]) -> list[str]:
        """Notes on pictures that others' values leave blank. If nearly all are, it refuses."""
        notes = []
        for dtype, found in self.extremes.items():
            span = levels[dtype]
            if not (blank := [x for x in found if _levels.looks_blank(found[x], span)]):
                continue
            widest = max(found, key=lambda path: found[path][1] - found[path][0])
            note = (
                f"{len(blank)} of {len(found)} {dtype} pictures, such as {blank[0]}, look blank"
                f" when {span[0]:g} is black and {span[1]:g} white; {widest} has the widest range,"
                f" {found[widest][0]:g} to {found[widest][1]:g}"
            )
            if len(blank) > _MOST_BLANK * len(found):
                raise ValueError(f"{note}; bring the pictures to one range")
            notes.append(note)
        return notes


def _finding(path: str) -> tuple[str, Range] | str | None:
    try:
        return examine(path)
    except OSError as error:
        return describe(error)


def survey(paths: Sequence[str]) -> Survey:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    share, own = paths[rank::ranks], {}
    hidden = True if rank else None  # None shows the bar on a terminal only.
    with (
        ThreadPoolExecutor(min(flow.get_num_threads(), _MOST_THREADS)) as pool,
        tqdm(None, "checking", len(share), leave=False, unit="picture", disable=hidden) as bar,
    ):
        for start in range(0, len(share), _AT_ONCE):
            some = share[start : start + _AT_ONCE]
            for path, finding in zip(some, pool.map(_finding, some), strict=True):
                bar.update()
                if finding is not None:
                    own[path] = finding
    shares: list[Any] = [None] * ranks
    distributed.all_gather_object(shares, own)
    result = Survey()
    for path, finding in sorted(collections.ChainMap(*shares).items()):
        if isinstance(finding, str):
            result.broken.append(finding)
        else:
            result.extremes.setdefault(finding[0], {})[path] = finding[1]
    return result
