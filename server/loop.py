"""The round loop: what Flower's `start` does, with checkpoints, bounded waits and an early stop."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from flwr.serverapp import Grid

from fedpareto.core.errors import Diverged, NoQuorum
from fedpareto.core.layout import ModelState
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import warnings_for
from fedpareto.core.storage import tensor_bytes, write_atomic, write_json
from fedpareto.strategies.catalogue import strategy_for
from fedpareto.strategies.runtime.federation import Federation
from fedpareto.strategies.state import ServerState

from .checkpoint import Checkpoints
from .diagnostics import RunDiagnostics, Warnings, review
from .folder import METRICS, MODEL, SCORES, SUMMARY, RunFolder, as_line
from .summary import summarise
from .tensorboard import require_tensorboard, tensorboard

log = logging.getLogger(__name__)

Observer = Callable[[Mapping[str, Any]], None]
Flush = Callable[[Mapping[str, int]], None]

ATTEMPTS = 3
LAZY_CHECKPOINT_SECONDS = 30


def serve(
    experiment: Experiment,
    grid: Grid,
    folder: RunFolder,
    observer: Observer | None = None,
    flush: Flush | None = None,
) -> None:
    """Run the experiment, or the rest of it, and leave its outcome in the folder.

    Clients in other processes need a checkpoint after every round. Clients in this one give a
    `flush` that saves them too, and checkpoints can then be rarer.
    """
    with Warnings() as warnings:
        for text in warnings_for(experiment):
            log.warning("%s", text)
        if experiment.tensorboard:
            require_tensorboard()
        _Loop(experiment, grid, folder, warnings, flush).run(observer)


class _Loop:
    def __init__(
        self,
        experiment: Experiment,
        grid: Grid,
        folder: RunFolder,
        warnings: Warnings,
        flush: Flush | None,
    ) -> None:
        self._experiment = experiment
        self._folder = folder
        self._warnings = warnings
        self._flush = flush
        self._strategy = strategy_for(experiment)
        self._checkpoints = Checkpoints(folder)
        setup, progress, earlier = self._checkpoints.load() or (None, None, [])
        warnings.texts[:] = dict.fromkeys(earlier + warnings.texts)
        if progress and progress.round == experiment.rounds:
            log.info(
                "All %d rounds are played; raise rounds for more. Clients that come within %g s "
                "are handed the final model.",
                *(progress.round, experiment.timeout),
            )
        self._strategy.federation = Federation(experiment, grid, folder.run, setup=setup)
        self._setup = self._strategy.federation.setup
        initial = self._setup.initial
        self._progress = progress or ServerState(0, initial.parameters, initial.buffers)
        self._proven = self._progress
        """The latest model whose losses were seen to be sound."""

    def run(self, observer: Observer | None) -> None:
        status = "stopped"
        try:
            self._play_rounds(observer)
            self._strategy.close(self._progress)
            status = "finished"
        except Diverged as error:
            status, kept = "diverged", self._proven.round
            error.args = (f"{error} A run folder keeps the model of round {kept}.",)
            self._warnings.texts.append(str(error))
            raise
        finally:
            self._write_outcome(status)

    def _play_rounds(self, observer: Observer | None) -> None:
        experiment, folder = self._experiment, self._folder
        self._save()
        history = folder.rewind(self._progress.round)
        converged = bool(history) and self._has_converged(history[-1])
        with ExitStack() as stack:
            metrics = stack.enter_context((folder.path / METRICS).open("a", encoding="utf-8"))
            readers: list[Observer] = [
                RunDiagnostics(experiment, self._setup),
                *filter(None, [observer]),
            ]
            if experiment.tensorboard:
                readers.append(
                    stack.enter_context(tensorboard(folder.path, self._progress.round + 1))
                )
            saved = clock = time.perf_counter()
            while self._progress.round < experiment.rounds and not converged:
                progress, figures = self._play_round()
                self._proven = self._progress
                if self._has_converged(figures) or self._strategy.evaluates(progress.round):
                    figures |= self._evaluate(progress)
                converged = self._has_converged(figures)
                seconds, clock = time.perf_counter() - clock, time.perf_counter()
                line = {"round": progress.round, "seconds": seconds}
                line |= {key: value for key, value in figures.items() if value not in ({}, [])}
                metrics.write(as_line(line))
                metrics.flush()
                self._progress = progress
                for reader in readers:
                    reader(line)
                if self._flush is None or clock - saved > LAZY_CHECKPOINT_SECONDS:
                    self._save()
                    saved = time.perf_counter()
        self._save()

    def _play_round(self) -> tuple[ServerState, dict[str, Any]]:
        strategy, round = self._strategy, self._progress.round + 1
        attempt = 1
        while True:
            try:
                return strategy.conclude(self._progress, strategy.invite(self._progress))
            except NoQuorum as error:
                if attempt == ATTEMPTS:
                    raise NoQuorum(
                        f"Round {round} failed {ATTEMPTS} times: {error} Bring them back or lower "
                        "min_clients, and go on with --resume."
                    ) from None
                log.warning("Round %d is played again: %s", round, error)
                attempt += 1

    def _evaluate(self, progress: ServerState) -> dict[str, Any]:
        results = self._strategy.assess(progress, self._strategy.examine(progress))
        for name, why in self._strategy.federation.missed.items():
            if progress.accepted.get(name) == progress.round:
                log.warning(
                    "%s is not in the evaluation of round %d: %s.", name, progress.round, why
                )
        write_json(
            self._folder.path / SCORES, {"round": progress.round, "clients": results.by_client}
        )
        return results.summary

    def _has_converged(self, figures: Mapping[str, Any]) -> bool:
        """A round that lacks an objective proves nothing."""
        limit, exact = self._experiment.stop_below, self._experiment.strategy.true_stationarity
        measure = figures.get("true_stationarity" if exact else "stationarity", math.inf)
        return limit is not None and not figures.get("idle") and measure < limit

    def _save(self) -> None:
        if self._flush:
            self._flush(self._progress.accepted)
        self._checkpoints.save(self._setup, self._progress, self._warnings.texts)

    def _write_outcome(self, status: str) -> None:
        if status != "finished":
            self._save()
        kept = self._proven if status == "diverged" else self._progress
        state = ModelState(kept.parameters, kept.buffers, self._setup.initial.frozen)
        model = self._setup.task.layout.state_dict(state)
        write_atomic(self._folder.path / MODEL, tensor_bytes(model, {"round": kept.round}))
        history = self._folder.rewind(self._progress.round)
        summary = summarise(self._experiment, history)
        if status == "finished":
            review(self._experiment, self._setup, self._progress, history, summary)
        write_json(
            self._folder.path / SUMMARY,
            {"status": status, **summary, "warnings": self._warnings.texts},
        )
