"""Pictures: datasets, transforms and models, under torchvision's names."""

from rillflow.vision import datasets, io, models, ops, transforms, tv_tensors, utils

__all__ = ["datasets", "io", "models", "ops", "transforms", "tv_tensors", "utils"]
