"""Hiding from a callback that a run has gone back to its checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedpareto.core.callback import Callback, Line, Verdict


class EachRoundOnce(Callback):
    """Passes each round on once. A round that is played again gets the verdict that it had."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._verdicts: dict[int, Verdict] = {}
        self._has_started = False
        self._last_written = 0

    def on_start(self, history: Sequence[Line]) -> Verdict:
        if not self._has_started:
            self._has_started = True
            self._verdicts[len(history)] = self._callback.on_start(history)
        return self._verdicts[len(history)]

    def on_round(self, line: Line) -> Verdict:
        if line["round"] not in self._verdicts:
            self._verdicts[line["round"]] = self._callback.on_round(line)
        return self._verdicts[line["round"]]

    def on_written(self, line: Line) -> None:
        if line["round"] > self._last_written:
            self._last_written = line["round"]
            self._callback.on_written(line)

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        return self._callback.on_end(history, summary)
