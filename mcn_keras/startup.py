"""Importing Keras without TensorFlow's start-up lines, which look like failures."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def silenced() -> Iterator[None]:
    """TensorFlow writes its first lines straight to the descriptor, whatever the log level."""
    if os.environ.get("MCN_DEBUG") or not sys.stderr:
        yield
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.stderr.flush()
    screen, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(screen, 2)
        os.close(screen)
        os.close(null)


if "keras" not in sys.modules:
    if importlib.util.find_spec("tensorflow") is None and importlib.util.find_spec("jax"):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    with silenced():
        importlib.import_module("keras")
