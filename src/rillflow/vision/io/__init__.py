"""Reading and writing pictures as tensors of (channels, height, width), by Pillow."""

from rillflow.vision.io.image import *
