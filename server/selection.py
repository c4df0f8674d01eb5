"""Choosing a round by its validation loss. Test rows never choose."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fedpareto.core.callback import Callback, Line, Verdict


class KeepBest(Callback):
    """Keeps the round with the least validation loss, and stops when `patience` runs out."""

    def __init__(self, keep: bool, patience: int | None) -> None:
        self._keep = keep
        self._patience = patience or math.inf
        self._least, self._waited = math.inf, 0

    def on_start(self, history: Sequence[Line]) -> Verdict:
        verdicts = [Verdict(), *map(self.on_round, history)]
        return Verdict(stop=verdicts[-1].stop)

    def on_round(self, line: Line) -> Verdict:
        if (loss := validation_loss(line)) is None:
            return Verdict()
        better = loss < self._least
        self._least, self._waited = min(loss, self._least), 0 if better else self._waited + 1
        return Verdict(stop=self._waited >= self._patience, keep=better and self._keep)

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        text = (
            "No client scored any validation rows, so keep and patience had no effect. Set or "
            "raise data.validation_fraction."
        )
        return Verdict(warnings=[text] * math.isinf(self._least))


def validation_loss(line: Line) -> float | None:
    """Return the mean over objectives, of the global model or else of the personal ones."""
    scored = (line.get("global") or line.get("personal", {})).values()
    losses = [splits["validation"]["loss"]["pooled"] for splits in scored if "validation" in splits]
    return statistics.fmean(losses) if losses else None
