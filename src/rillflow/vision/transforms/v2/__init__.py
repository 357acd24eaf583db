"""The transforms under torchvision's newer name, which take whole samples.

A sample is any nest of tuples, lists and dicts. Its pictures, and its masks and boxes from
`tv_tensors`, are changed with the same random draw, and the rest passes through. A plain tensor
counts as a picture only if it is the first, and the sample has no other picture.
"""

from importlib import import_module as _import_module

from rillflow.vision.transforms import *
from rillflow.vision.transforms.v2._transforms import *  # type: ignore[assignment]

# The first import has bound the older module to this name.
functional = _import_module(f"{__name__}.functional")
