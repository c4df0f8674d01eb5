"""Noticing what the user should hear about: absences, a lopsided weight, doubtful results."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from fedpareto.core.errors import listing
from fedpareto.core.settings import Experiment
from fedpareto.strategies.runtime.setup import RunSetup
from fedpareto.strategies.state import ServerState

log = logging.getLogger(__name__)

WINDOW = 20
MOST_WARNINGS = 50


class Warnings(logging.Handler):
    """Collects the run's distinct warnings for its summary, while it is entered."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self.texts:
            self.texts.append(text)
        if len(self.texts) > MOST_WARNINGS:
            del self.texts[MOST_WARNINGS // 2]  # the first and the latest tell the most

    def __enter__(self) -> "Warnings":
        logging.getLogger("fedpareto").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("fedpareto").removeHandler(self)


class RunDiagnostics:
    """Reads each round's line, and warns once when something begins."""

    def __init__(self, experiment: Experiment, setup: RunSetup) -> None:
        settings = experiment.strategy
        self._setup = setup
        self._guards_weights = settings.rule == "min-norm" and not settings.normalize
        self._weights: deque[Mapping[str, float]] = deque(maxlen=WINDOW)
        self._absent: set[str] = set()
        self._idle: set[str] = set()

    def __call__(self, line: Mapping[str, Any]) -> None:
        round, missed, idle = line["round"], line.get("missed", {}), line.get("idle", [])
        for name, why in missed.items():
            if name not in self._absent:
                log.warning("%s missed round %d: %s.", name, round, why)
        for name in sorted(self._absent - missed.keys()):
            log.info("%s is back in round %d.", name, round)
        for objective in idle:
            holders = [name for name, s in self._setup.clients.items() if objective in s.labelled]
            if objective not in self._idle and all(name in missed for name in holders):
                log.warning(
                    "Objective %s sits out from round %d: no reply came from %s.",
                    *(objective, round, listing(holders)),
                )
        if idle and not missed:
            log.warning("Objectives sit rounds out, since clients_per_round cannot cover them all.")
        self._absent, self._idle = set(missed), set(idle)
        if self._guards_weights and "weights" in line and not idle:
            self._weights.append(line["weights"])
            self._check_weights()

    def _check_weights(self) -> None:
        objectives = self._setup.objectives
        if len(self._weights) < WINDOW or len(objectives) < 2:
            return
        for name in objectives:
            share = sum(weights[name] for weights in self._weights) / WINDOW
            if share > 0.5 + 0.8 / len(objectives):
                self._guards_weights = False
                log.warning(
                    "Objective %s has taken %.0f%% of the weight over %d rounds, so the others "
                    "hardly train. Set strategy.normalize = true.",
                    *(name, 100 * share, WINDOW),
                )


def review(
    experiment: Experiment,
    setup: RunSetup,
    progress: ServerState,
    history: Sequence[Mapping[str, Any]],
    summary: Mapping[str, Any],
) -> None:
    """Warn of whatever would make a finished run's figures mislead."""
    first, last = history[0].get("losses", {}), history[-1].get("losses", {})
    if (
        first
        and last
        and all(last.get(name, 0) > 2 * abs(loss) + 0.1 for name, loss in first.items())
    ):
        log.warning("Every loss ends far above its start. The learning rate may be too high.")
    if not history[-1].keys() & {"global", "personal"}:
        log.warning("No client scored the final model, so any figures are an earlier round's.")
    holders = [
        name for name, client in setup.clients.items() if client.labelled and not client.corrupt
    ]
    if experiment.ditto_lambdas and (
        unseen := [name for name in holders if name not in progress.accepted]
    ):
        log.warning(
            "%s took part in no round, so the personal figures count the untrained model for them.",
            listing(unseen),
        )
    for name, own in summary.get("limits", {}).items():
        if not own["met"]:
            log.warning(
                "The limit %s <= %g is not met: the loss ends at %.4g. It may be out of reach, "
                "or need more rounds.",
                *(name, own["limit"], own["loss"]),
            )
