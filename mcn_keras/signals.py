"""Ctrl-C and SIGTERM, which must end a run whatever it is doing."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Signals:
    """`number` is the signal that has come, or 0."""

    def __init__(self) -> None:
        self.number, self.is_deferring, self.is_heeding = 0, False, False

    def stop_if_told(self, number: int = 0) -> None:
        if number := number or self.number:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _handle(self, number: int, frame: object) -> None:
        is_urgent = self.number and number == signal.SIGINT
        self.number = number
        if is_urgent or not self.is_deferring:
            self.stop_if_told()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only notes a signal, for the steps to stop at. A second Ctrl-C acts at once."""
        self.is_deferring = True
        try:
            yield
        finally:
            self.is_deferring = False
        self.stop_if_told()

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Turns both signals into exceptions. Python allows that only in the main thread."""
        if self.is_heeding or threading.current_thread() is not threading.main_thread():
            yield
            return
        with ExitStack() as undo:
            undo.callback(self.__init__)  # type: ignore[misc]
            self.is_heeding, report = True, sys.unraisablehook
            for number in (signal.SIGINT, signal.SIGTERM):
                old = signal.signal(number, self._handle)
                undo.callback(signal.signal, number, signal.SIG_DFL if old is None else old)

            def send_again(lost: "sys.UnraisableHookArgs") -> None:
                """An exception that is raised inside a `__del__` goes no further."""
                if not (self.number and lost.exc_type in (KeyboardInterrupt, SystemExit)):
                    return report(lost)
                timer = threading.Timer(0.01, signal.raise_signal, [self.number])
                undo.callback(timer.cancel)
                timer.start()

            undo.callback(setattr, sys, "unraisablehook", report)
            sys.unraisablehook = send_again
            try:
                yield
            except Exception:
                self.stop_if_told()  # A library may have turned the exception into its own.
                raise
            self.stop_if_told()


signals = Signals()
