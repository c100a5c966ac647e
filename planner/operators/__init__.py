"""ONNX operators, each one short function onto the primitives. Importing a module registers its operators."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
