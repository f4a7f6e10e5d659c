"""Hyperparameter search on keras-tuner, which is imported only when one of these is used."""

import importlib
from typing import Any

_HOMES = {"MCNHyperModel": "hypermodel", "Search": "search", "tune": "search"}
__all__ = ["MCNHyperModel", "Search", "tune"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
