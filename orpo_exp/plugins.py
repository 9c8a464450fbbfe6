"""Finds the one-file extensions: losses, model families and trackers."""

import importlib
import pkgutil
from types import ModuleType


def plugin_names(package: str) -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def load_plugin(package: str, name: str) -> ModuleType:
    return importlib.import_module(f"{package}.{name}")
