"""Draw the manual's chart from the JSON of `compare_training.py` and `compare_graphs.py`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

MET, MISSED, INK = "#2b7bba", "#e08a2e", "#222222"
PANELS = {
    "eager": "Eager, against stock PyTorch",
    "ddp": "Two ranks, against PyTorch's DDP",
    "training": "As a graph, against PyTorch at its best",
    "inference": "Inference, against ONNX Runtime",
    "networks": "Other networks, against stock PyTorch",
    "one_operator": "Dispatch, against PyTorch",
}


def draw(axes, heading, races):
    """A bar for each race's relative speed, and a tick at its floor."""
    places, speeds = range(len(races)), [race["relative_speed"] for race in races]
    colours = [MET if race["ok"] else MISSED for race in races]
    floors = [race["floor"] for race in races]
    axes.barh(places, speeds, 0.7, color=colours, tick_label=[race["title"] for race in races])
    axes.scatter(floors, places, 160, INK, marker="|", zorder=3)
    for place, speed in zip(places, speeds, strict=True):
        axes.text(0.03, place, f"{speed:.2f}", color="white", va="center", weight="bold")
    axes.axvline(1, color=INK, linewidth=0.6, linestyle=":")
    axes.set_title(heading, loc="left", fontsize="medium", weight="bold")
    axes.set_ylim(len(races) - 0.5, -0.5)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--to", type=Path, required=True)
    arguments = parser.parse_args()
    parts = {k: v for path in arguments.results for k, v in json.loads(path.read_text()).items()}
    panels = {
        heading: [row for row in parts[name] if "floor" in row]
        for name, heading in PANELS.items()
        if name in parts
    }
    heights = [len(races) for races in panels.values()]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rillflow", "font.size": 9})
    figure, columns = plt.subplots(
        len(panels), sharex=True, squeeze=False, height_ratios=heights, layout="constrained"
    )
    figure.set_size_inches(7.5, 0.22 * sum(heights) + 0.35 * len(panels) + 0.4)
    for axes, panel in zip(columns.flat, panels.items(), strict=True):
        draw(axes, *panel)
    axes.set_xlabel("Speed relative to the peer. A tick marks the floor; orange bars miss it.")
    figure.savefig(arguments.to, metadata={"Date": None})


if __name__ == "__main__":
    main()
