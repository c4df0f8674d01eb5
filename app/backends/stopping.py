"""Stopping cleanly on Ctrl-C, on SIGTERM, or when a parent process has gone."""

import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path


class Stopped(BaseException):
    """Unwinds the main thread, so that every `finally` can save its work."""

    def __init__(self, number: int) -> None:
        super().__init__()
        # A service manager that asked for the stop should see success; a shell should not go on.
        self.exit_status = 0 if number == signal.SIGTERM else 128 + number


def stop_on_signals(*numbers: int) -> None:
    """The first signal stops cleanly, and a second one at once."""

    def stop(number: int, _: object) -> None:
        for caught in numbers:
            signal.signal(caught, signal.SIG_DFL)
        raise Stopped(number)

    for number in numbers:
        signal.signal(number, stop)


def stop_after(wait: Callable[[], object]) -> None:
    """Stop this process as SIGTERM does, once `wait` returns."""

    def watch() -> None:
        wait()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def stop_with_stdin() -> None:
    """Stop this process once the other end of its standard input is closed.

    The pipe is first moved off standard input. On Windows, numpy and scipy inspect that as they
    load, and would hang behind a thread that is reading it.
    """
    pipe = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    stop_after(lambda: os.read(pipe, 1))
