"""The round loop: what Flower's `start` does, with checkpoints, bounded waits and callbacks."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedpareto.core.callback import Callback, Verdict
from fedpareto.core.errors import Diverged, SitesGone, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.nodes import NamedNodes
from fedpareto.core.settings import Experiment
from fedpareto.core.settings.export import warnings_for
from fedpareto.core.settings.private import opening_conflicts
from fedpareto.core.storage import owners_only, tensor_bytes, write_atomic, write_json
from fedpareto.federation.evaluation import Results
from fedpareto.federation.exchange import Nodes
from fedpareto.federation.federation import Federation, warnings_of
from fedpareto.federation.private_rounds import rounds_of
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.state import ServerState
from fedpareto.federation.sum_journal import SumJournal
from fedpareto.privacy.guarantee import guarantee_of

from .callbacks import TensorBoard
from .checkpoint import Checkpoint, Checkpoints
from .diagnostics import RunDiagnostics
from .folder import JOURNAL, METRICS, MODEL, SCORES, SUMMARY, RunFolder
from .metrics_file import Checksums, as_line
from .review import ResultReview
from .selection import KeepBest
from .summary import latest_figures, summarise
from .waiting import Waiting

log = logging.getLogger(__name__)

Flush = Callable[[Sequence[Mapping[str, int]]], None]

_CLOSING = ("personal", "baselines", "gains", "thresholds")
LAZY_CHECKPOINT_SECONDS = 30


def serve(
    experiment: Experiment,
    grid: Nodes,
    folder: RunFolder,
    callbacks: Sequence[Callback] = (),
    flush: Flush | None = None,
    frame: Callable[[Federation, SumJournal], Rounds] = rounds_of,
    *,
    real_sites: bool = False,
) -> None:
    """Run the experiment, or the rest of it, and leave its outcome in the folder.

    Clients in other processes need a checkpoint after every round. Clients in this one give a
    `flush` that saves them too, and checkpoints can then be rarer. They may also bring their own
    `frame` for the rounds. The server waits for `real_sites` as long as it takes.
    """
    warnings, checkpoints = warnings_of(grid), Checkpoints(folder)
    saved = checkpoints.load(experiment)
    if saved is None or flush is None:
        for conflict in opening_conflicts(experiment, simulated=bool(flush), real_sites=real_sites):
            raise UserError(conflict)
    setup, state = (saved.setup, saved.state) if saved else (None, None)
    warnings.keep(saved.warnings if saved else ())
    warnings.add(*warnings_for(experiment))
    if experiment.tensorboard:
        callbacks = [*callbacks, TensorBoard(folder.path)]
    played = state is not None and state.round == experiment.rounds
    was_finished = played and folder.summary().get("status") == "finished"
    if was_finished:
        log.info(
            "All %d rounds are played; raise rounds for more. Clients that come within %g s "
            "are handed the final model.",
            *(experiment.rounds, experiment.timeout),
        )
    journal = SumJournal(None if flush else folder.checkpoint / JOURNAL)
    journal.require_ahead(state.round if state else 0)
    federation = Federation(experiment, grid, folder.run, warnings, setup=setup)
    federation.needs_everyone = experiment.needs_everyone and not (flush or was_finished)
    waiting = Waiting(federation, patient=real_sites and not was_finished)
    code_from_server = real_sites and not isinstance(grid, NamedNodes)
    rounds = frame(federation, journal)
    setup, planned = rounds.federation.setup, folder.planned_rounds or experiment.rounds
    if state and planned != experiment.rounds and (setting := rounds.algorithm.paced_by()):
        warnings.add(
            f"With {setting}, each round depends on how many there are. Going from {planned} to "
            f"{experiment.rounds} makes a jump at round {state.round + 1}, so this run differs "
            f"from one that had {experiment.rounds} rounds from its start."
        )
    if experiment.keep == "best" or experiment.patience:
        callbacks = [KeepBest(experiment.keep == "best", experiment.patience), *callbacks]
    review = ResultReview(experiment, setup.task, folder.path / SCORES)
    callbacks = [RunDiagnostics(setup), *rounds.algorithm.callbacks(setup), review, *callbacks]
    first = setup.first_state()
    _Loop(
        rounds=rounds,
        start=saved or Checkpoint(setup, first, first),
        folder=folder,
        checkpoints=checkpoints,
        callbacks=callbacks,
        flush=flush,
        waiting=waiting,
        code_from_server=code_from_server,
    ).run()
    if isinstance(grid, NamedNodes):
        grid.conclude("the run has finished.")


@dataclass
class _Loop:
    rounds: Rounds
    start: Checkpoint
    folder: RunFolder
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    flush: Flush | None
    waiting: Waiting
    code_from_server: bool

    def __post_init__(self) -> None:
        self.warnings = self.rounds.federation.warnings
        self.setup = self.rounds.federation.setup
        self.state, self.proven, self.best = self.start.state, self.start.proven, self.start.best
        self.divergence: list[str] = []
        self.closing_figures: dict[str, Any] = {}
        history = self.folder.history()[: self.state.round]
        self.checksums = Checksums(map(as_line, history))
        self.scored = any("global" in line or "personal" in line for line in history[-1:])

    def run(self) -> None:
        status = "stopped"
        try:
            self._play_rounds()
            self._finish()
            status = "finished"
        except SitesGone:
            self._hand_out()
            raise
        except Diverged as error:
            self.state = self.proven = max(
                self.proven, self.best or self.proven, key=lambda s: s.round
            )
            status, kept = "diverged", (self.best or self.proven).round
            error.args = (f"{error} A run folder keeps the model of round {kept}.",)
            self.divergence = [str(error)]
            raise
        finally:
            self._write_outcome(status)

    def _play_rounds(self) -> None:
        self._save()
        history = self.folder.rewind(self.state.round)
        self.rounds.federation.reassemble()
        stop = self._heed(callback.on_start(history) for callback in self.callbacks).stop
        with open(self.folder.path / METRICS, "ab", opener=owners_only) as metrics:
            saved = clock = time.perf_counter()
            while self.state.round < self.rounds.experiment.rounds and not stop:
                self.rounds.federation.retained = [self.proven, *filter(None, [self.best])]
                state, figures = self.waiting.until_done(self.state.round + 1, self._train)
                self.proven = self.state
                if evaluated := self.rounds.evaluates(state.round):
                    figures |= self._evaluate(state)
                seconds, clock = time.perf_counter() - clock, time.perf_counter()
                line = {"round": state.round, "seconds": seconds}
                line |= {key: value for key, value in figures.items() if value not in ({}, [])}
                verdict = self._heed(callback.on_round(line) for callback in self.callbacks)
                if (stop := verdict.stop) and not evaluated:
                    line |= self._evaluate(state)
                metrics.write(text := as_line(line))
                metrics.flush()
                self.checksums.add(text)
                self.scored = "global" in line or "personal" in line
                self.state, self.best = state, state if verdict.keep else self.best
                for callback in self.callbacks:
                    callback.on_written(line)
                if self.flush is None or clock - saved > LAZY_CHECKPOINT_SECONDS:
                    os.fsync(metrics.fileno())
                    self._save()
                    saved = time.perf_counter()
            os.fsync(metrics.fileno())
        self._save()

    def _train(self) -> tuple[ServerState, dict[str, Any]]:
        return self.rounds.aggregate_train(self.state, self.rounds.configure_train(self.state))

    def _evaluate(self, state: ServerState) -> dict[str, Any]:
        def evaluate() -> Results:
            return self.rounds.aggregate_evaluate(state, self.rounds.configure_evaluate(state))

        return self._record(state, self.waiting.until_done(state.round, evaluate))

    def _finish(self) -> None:
        """Close the run on the kept model. Clients also keep what more rounds would start from."""
        kept, self.rounds.federation.retained = self.best or self.state, [self.state]
        unscored = self.rounds.experiment.private and not self.scored
        evaluate = kept.round != self.state.round or unscored
        close = partial(self.rounds.close, kept, evaluate=evaluate)
        closing, results = self.waiting.until_done(kept.round, close)
        if results:
            self.closing_figures = self._record(kept, results)
        lasting = list(self.warnings.texts)  # what the closing warns of may be mended by a resume
        self.rounds.finish(kept, closing, results)
        self.proven = self.state
        self._store(self._checkpoint(lasting))

    def _hand_out(self) -> None:
        """Give the sites that remain the model so far, when no further round can be played."""
        if self.state.round:
            self.rounds.federation.retained = [self.state]
            self.rounds.finish(self.best or self.state, None, None)

    def _record(self, state: ServerState, results: Results) -> dict[str, Any]:
        scores = {"round": state.round, "clients": results.by_client, "curves": results.curves}
        write_json(self.folder.path / SCORES, scores)
        return results.summary

    def _heed(self, verdicts: Iterable[Verdict]) -> Verdict:
        """Record the callbacks' warnings, and return whether any stops the run or keeps a round."""
        heard = list(verdicts)
        self.warnings.add(*(text for verdict in heard for text in verdict.warnings))
        return Verdict(stop=any(v.stop for v in heard), keep=any(v.keep for v in heard))

    def _save(self) -> None:
        if self.flush:
            self.flush([state.accepted for state in (self.state, self.proven, self.best) if state])
        self._store(self._checkpoint(self.warnings.texts))

    def _store(self, checkpoint: Checkpoint) -> None:
        self.checkpoints.save(checkpoint, self.checksums.of_first(checkpoint.state.round))

    def _checkpoint(self, warnings: list[str]) -> Checkpoint:
        traffic = dict(Counter(self.start.traffic) + self.rounds.federation.traffic)
        return Checkpoint(self.setup, self.state, self.proven, self.best, warnings, traffic)

    def _write_outcome(self, status: str) -> None:
        """The model never gets ahead of the checkpoint, so a run that went back writes it first."""
        kept, path = self.best or self.state, self.folder.path
        if status == "stopped":
            self._save()
        write_atomic(path / MODEL, tensor_bytes(self.setup.state_dict(kept), {"round": kept.round}))
        if status == "diverged":
            self._save()
        history, earlier = self.folder.rewind(self.state.round), self.folder.summary()
        summary = summarise(self.rounds.experiment, history)
        if self.best:
            summary |= latest_figures(history[kept.round - 1]) | {"kept_round": kept.round}
        if status != "finished" and earlier.get("rounds") == self.state.round:
            summary |= {key: earlier[key] for key in _CLOSING if key in earlier}
        summary |= self.closing_figures
        if (experiment := self.rounds.experiment).private:
            simulated = self.flush is not None
            summary["privacy"] = guarantee_of(
                ClientJob.of(experiment),
                simulated=simulated,
                code_from_server=self.code_from_server,
            )
        if self.flush is None:
            summary["received_bytes"] = dict(sorted(self._checkpoint([]).traffic.items()))
        verdicts = [callback.on_end(history, summary) for callback in self.callbacks]
        for verdict in verdicts:
            summary |= verdict.summary
        if status == "finished":
            self._heed(verdicts)
        warnings = self.warnings.texts + self.divergence
        write_json(path / SUMMARY, {"status": status, **summary, "warnings": warnings})
