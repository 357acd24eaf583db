"""NVIDIA GPUs. Importing this registers the devices; all else loads when one is first used."""

from rillflow._backends.cuda import gpus

__all__ = ["gpus"]
