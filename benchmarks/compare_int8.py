"""Time MiniLM in int8 beside PyTorch's `quantize_dynamic`. Run it on an idle machine."""

import functools
import sys

from races import FLOORS, held_to, main, race
from sides import Setup


def minilm(arguments):
    for batch in arguments.batches:
        setup = functools.partial(Setup, batch=batch)
        sides = {
            "PyTorch": setup("torch", "minilm-dynamic"),
            "quantize_dynamic": setup("rillflow", "minilm-dynamic"),
            "quantize": setup("rillflow", "minilm-grouped"),
            "rillflow, float32": setup("rillflow", "minilm-float"),
        }
        result = race(f"MiniLM in int8, {batch} × 64 tokens", sides)
        for ours in "quantize_dynamic", "quantize":
            yield held_to(FLOORS["int8"], result, ours)


if __name__ == "__main__":
    sys.exit(main(__doc__, {"minilm": minilm}, "build/int8.json"))
