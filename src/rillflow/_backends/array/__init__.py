"""Every primitive, on a NumPy-like namespace: the fallback, and the tuned kernels' reference."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
