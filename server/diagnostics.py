"""Noticing what the user should hear about: absences, and results that would mislead."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedpareto.core.callback import Callback, Line, Verdict
from fedpareto.core.errors import listing
from fedpareto.federation.state import RunSetup

from .summary import absences_in_words

log = logging.getLogger(__name__)


class RunDiagnostics(Callback):
    """Warns once when an absence begins, and at the end of whatever looks doubtful."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self._absent: set[str] = set()
        self._idle: set[str] = set()

    def on_round(self, line: Line) -> Verdict:
        return Verdict(warnings=list(self._absences(line)))

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        scored = not summary.get("privacy", {}).get("epsilon")
        if summary["global"] and not any("global" in line for line in history):
            scored = False  # its figures are those of its closing, as for a picked model
        warnings = list(_warnings(history, scored)) if history else []
        absent = absences_in_words(summary)
        return Verdict(warnings=[absent, *warnings] if absent else warnings)

    def _absences(self, line: Line) -> Iterator[str]:
        round, missed, idle = line["round"], line.get("missed", {}), line.get("idle", [])
        for name, why in missed.items():
            if name not in self._absent:
                yield f"{name} missed round {round}: {why}."
        for name in sorted(self._absent - missed.keys()):
            log.info("%s is back in round %d.", name, round)
        if void := line.get("void"):
            yield f"Round {round} is void, and the model stays as it was: {void}."
            idle = []
        for objective in (objective for objective in idle if objective not in self._idle):
            holders = [name for name, c in self._setup.clients.items() if objective in c.labelled]
            if all(name in missed for name in holders):
                yield (
                    f"Objective {objective} sits out from round {round}: no reply came from "
                    f"{listing(holders)}."
                )
            elif any(name in missed for name in holders):
                yield f"Objective {objective} sits out round {round}, with too few of its holders."
        if idle and not missed:
            yield "Objectives sit rounds out, since clients_per_round cannot cover them all."
        self._absent, self._idle = set(missed), set(idle)


def _warnings(history: Sequence[Line], scored: bool) -> Iterator[str]:
    first, last = history[0].get("losses", {}), history[-1].get("losses", {})
    if first and all(last.get(name, 0) > 2 * abs(loss) + 0.1 for name, loss in first.items()):
        yield "Every loss ends far above its start. The learning rate may be too high."
    if scored and not history[-1].keys() & {"global", "personal"}:
        yield "No client scored the final model, so any figures are an earlier round's."
