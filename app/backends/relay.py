"""Callbacks across processes: Flower runs our ServerApp in one of its own."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from fedpareto.core.callback import Callback, Line, Verdict
from fedpareto.core.storage import write_atomic

_LINE, _STOP = "line.json", "stop"


class Relay(Callback):
    """Leaves each round's line in a folder, and waits until `answer` has taken it."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def on_round(self, line: Line) -> Verdict:
        write_atomic(self._folder / _LINE, json.dumps(line).encode(), sync=False)
        while (self._folder / _LINE).exists():
            time.sleep(0.01)
        return Verdict(stop=(self._folder / _STOP).exists())


def answer(folder: Path, callbacks: Sequence[Callback]) -> bool:
    """Put a waiting line to the callbacks, and return whether there was one."""
    if not (folder / _LINE).exists():
        return False
    line = json.loads((folder / _LINE).read_bytes())
    verdicts = [callback.on_round(line) for callback in callbacks]
    if any(verdict.stop for verdict in verdicts):
        (folder / _STOP).touch()
    (folder / _LINE).unlink()
    return True
