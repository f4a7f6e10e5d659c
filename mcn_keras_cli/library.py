"""Loading `mcn_keras` quietly, and reporting its errors without a traceback."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

USER_ERRORS = (ValueError, OSError, ImportError, FloatingPointError, MemoryError)


@contextmanager
def library() -> Iterator[None]:
    """Wraps a command's work. `MCN_DEBUG=1` brings back the start-up log and the traceback."""
    if os.environ.get("MCN_DEBUG"):
        yield
        return
    try:
        _import_quietly()
        from mcn_keras.signals import signals

        with warnings.catch_warnings(), signals.heeded():
            warnings.showwarning = lambda message, *_: typer.echo(f"Warning: {message}", err=True)
            yield
    except BrokenPipeError:
        raise  # The reader has gone, as with `| head`. Typer ends quietly.
    except USER_ERRORS as error:
        typer.echo(f"Error: {_describe(error)}", err=True)
        raise typer.Exit(1) from None
    except Exception as error:
        typer.echo(f"Error: {type(error).__name__}: {error}", err=True)
        typer.echo("Run again with MCN_DEBUG=1 to see where this happened.", err=True)
        raise typer.Exit(1) from None


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"Out of memory. Try a smaller --batch-size or --image-size. {error}"
    return str(error)


def _import_quietly() -> None:
    from mcn_keras.startup import silenced
    from mcn_keras.training.devices import detect_device

    # A process that joins a cluster must do so before it looks at its devices.
    if not os.environ.get("TF_CONFIG"):
        with silenced():
            detect_device()
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
