"""Federated learning for text, tables and event logs. The Python API is that of `fl_app.api`."""

from importlib import import_module
from typing import Any

from fl_app.garbage import collecting_seldom

__all__ = ["compare", "load", "train"]


def __getattr__(name: str) -> Any:
    # On demand, so that `fl-app --help` does not wait for PyTorch.
    if name not in __all__:
        raise AttributeError(f"module 'fl_app' has no attribute '{name}'")
    with collecting_seldom():
        return getattr(import_module("fl_app.api"), name)
