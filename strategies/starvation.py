"""Naming the objectives that a rule gives next to no weight."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from fedpareto.core.callback import Callback, Line, Verdict
from fedpareto.core.errors import listing

EARLY_ROUNDS, LEAST_ROUNDS = 20, 10
"""The rounds after which a run is first judged, and those that it needs to be judged at its end."""
LITTLE_WEIGHT = 0.25
"""As a share of an even weight."""
LITTLE_FALL = 0.5
"""As a share of the fall of the objective whose loss fell most."""
RECENT_ROUNDS = 5
_MARK = "starved of weight"


def is_about_starvation(warning: str) -> bool:
    return _MARK in warning


class Starvation(Callback):
    """An objective is starved if it has had little weight, and its loss has hardly fallen.

    Little weight is no harm where other objectives pull the same way. But some rules make all
    losses fall alike, and are judged `by_weight_alone`, as is a run that tells no losses. A `paced`
    rule takes the objectives in turn, so it is judged only at its end.
    """

    def __init__(self, mend: str, *, paced: bool, by_weight_alone: bool) -> None:
        self._by_weight_alone = by_weight_alone
        self._mend = mend
        self._paced = paced
        self._rounds = 0
        self._turns: Counter[str] = Counter()
        self._shares: dict[str, float] = defaultdict(float)
        self._even_shares: dict[str, float] = defaultdict(float)
        self._first_losses: dict[str, float] = {}
        self._recent_losses: dict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=RECENT_ROUNDS)
        )
        self._named: set[str] = set()

    def on_start(self, history: Sequence[Line]) -> Verdict:
        for line in history:
            self.on_round(line)
        return Verdict()

    def on_round(self, line: Line) -> Verdict:
        weights = line.get("weights", {})
        total = sum(map(abs, weights.values()))
        if len(weights) < 2 or not total:
            return Verdict()
        self._rounds += 1
        for name, weight in weights.items():
            self._turns[name] += 1
            self._shares[name] += abs(weight) / total
            self._even_shares[name] += 1 / len(weights)
        for name, loss in line.get("losses", {}).items():
            self._first_losses.setdefault(name, loss)
            self._recent_losses[name].append(loss)
        if self._paced or self._rounds % EARLY_ROUNDS:
            return Verdict()
        return Verdict(warnings=[] if self._named else self._warnings(self._starved()))

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        starved = self._starved()
        if not starved:
            return Verdict()
        return Verdict(warnings=self._warnings(starved), summary={"starved": starved})

    def _starved(self) -> list[str]:
        falls = {
            name: (first - statistics.fmean(self._recent_losses[name])) / (abs(first) or 1.0)
            for name, first in self._first_losses.items()
        }
        enough = LITTLE_FALL * max(falls.values(), default=0.0)
        return [
            name
            for name, share in self._shares.items()
            if self._turns[name] >= LEAST_ROUNDS
            and share < LITTLE_WEIGHT * self._even_shares[name]
            and (self._by_weight_alone or name not in falls or falls[name] < enough)
        ]

    def _warnings(self, starved: list[str]) -> list[str]:
        new = [name for name in starved if name not in self._named]
        if not new:
            return []
        self._named.update(new)
        shares = {name: share / self._turns[name] for name, share in self._shares.items()}
        heaviest = max(shares, key=shares.__getitem__)
        each = listing((f"{name} ({shares[name]:.1%})" for name in new), 50)
        subject = f"Objectives {each} are" if new[1:] else f"Objective {each} is"
        return [
            f"{subject} {_MARK}: over {self._rounds} rounds, {heaviest} has taken "
            f"{shares[heaviest]:.0%} of it. {self._mend}"
        ]
