"""The round loop: what Flower's `start` does, with checkpoints, bounded waits and callbacks."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, BinaryIO

from fedpareto.core.callback import Callback, Verdict
from fedpareto.core.errors import Diverged, SitesGone
from fedpareto.core.release import release
from fedpareto.core.storage import owners_only, read_json, tensor_bytes, write_atomic, write_json
from fedpareto.federation.closing import Closed
from fedpareto.federation.evaluation import Results
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.state import ServerState
from fedpareto.privacy.guarantee import guarantee_of

from .checkpoint import Checkpoint, Checkpoints
from .folder import METRICS, MODEL, POINTS, SCORES, SUMMARY, RunFolder
from .hosting import Hosting
from .metrics_file import Checksums, as_line
from .single import SingleBaselines, delta_m
from .summary import latest_figures, summarise
from .waiting import Waiting

_CLOSING = (
    *("global", "personal", "baselines", "gains", "thresholds", "by_label"),
    *("recalibration", "subgroups"),
)
_SCORED = {"global", "personal", "noisy_releases"}


@dataclass
class Loop:
    """Plays a run from its `start` to its end, and writes its outcome whatever ends it."""

    rounds: Rounds
    start: Checkpoint
    folder: RunFolder
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    hosting: Hosting
    waiting: Waiting
    code_from_server: bool

    def __post_init__(self) -> None:
        self.warnings = self.rounds.federation.warnings
        self.setup = self.rounds.federation.setup
        self.state = self.start.state
        self.proven = self.start.proven
        self.best = self.start.best
        self.divergence: list[str] = []
        self.closing_figures: dict[str, Any] = {}
        self.final: ServerState | None = None
        """The kept state as the closing has left it, which may be recalibrated."""
        history = self.folder.history()[: self.state.round]
        self.checksums = Checksums(map(as_line, history))
        self.scored = any(line.keys() & _SCORED for line in history[-1:])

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
            self.final = None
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
            saved = self.clock = time.perf_counter()
            while self.state.round < self.rounds.experiment.rounds and not stop:
                stop = self._play_round(metrics)
                if time.perf_counter() - saved >= self.hosting.checkpoint_seconds:
                    os.fsync(metrics.fileno())
                    self._save()
                    saved = time.perf_counter()
            os.fsync(metrics.fileno())
        self._save()

    def _play_round(self, metrics: BinaryIO) -> bool:
        """Train, evaluate if that is due, and write the round's line. Return whether to stop."""
        self.rounds.federation.retained = [self.proven, *filter(None, [self.best])]
        state, figures = self.waiting.until_done(self.state.round + 1, self._train)
        self.proven = self.state
        is_evaluated = self.rounds.evaluates(state.round)
        if is_evaluated:
            figures |= self._evaluate(state)
        began = self.clock
        self.clock = time.perf_counter()
        line = {"round": state.round, "seconds": self.clock - began}
        line |= {key: value for key, value in figures.items() if value not in ({}, [])}

        verdict = self._heed(callback.on_round(line) for callback in self.callbacks)
        if verdict.stop and not is_evaluated and self.rounds.experiment.analysis is None:
            line |= self._evaluate(state)
        text = as_line(line)
        metrics.write(text)
        metrics.flush()
        self.checksums.add(text)
        self.scored = bool(line.keys() & _SCORED)
        self.state = state
        if verdict.keep:
            self.best = state
        for callback in self.callbacks:
            callback.on_written(line)
        return verdict.stop

    def _train(self) -> tuple[ServerState, dict[str, Any]]:
        return self.rounds.aggregate_train(self.state, self.rounds.configure_train(self.state))

    def _evaluate(self, state: ServerState) -> dict[str, Any]:
        def evaluate() -> Results:
            return self.rounds.aggregate_evaluate(state, self.rounds.configure_evaluate(state))

        return self._record(state, self.waiting.until_done(state.round, evaluate))

    def _finish(self) -> None:
        """Close the run on the kept model. Clients also keep what more rounds would start from."""
        kept, self.rounds.federation.retained = self.best or self.state, [self.state]
        evaluate = kept.round != self.state.round or not self.scored
        close = partial(self.rounds.close, kept, evaluate=evaluate)
        closed = self.waiting.until_done(kept.round, close)
        self.final = closed.state
        if closed.results:
            self.closing_figures = self._record(kept, closed.results)
        self._score_front(kept)
        if "single" in self.rounds.experiment.baselines:
            self._add_single_baselines(kept.round)
        lasting = list(self.warnings.texts)  # what the closing warns of may be mended by a resume
        figures = self.closing_figures
        if not figures and kept.round:
            figures = self.folder.history()[kept.round - 1]
        self.rounds.finish(closed, figures.get("doubts"))
        self.proven = self.state
        self._store(self._checkpoint(lasting))

    def _score_front(self, state: ServerState) -> None:
        front = self.rounds.algorithm.front(state, self.setup)
        if front is None or state.round < self.rounds.experiment.rounds:
            return
        file = self.folder.path / POINTS
        if file.exists() and read_json(file)["round"] == state.round:
            return  # with noise, a second release would cost ε again
        evaluate = partial(self.rounds.evaluate_front, state, front)
        scored = zip(front.preferences, self.waiting.until_done(state.round, evaluate), strict=True)
        points = [
            {
                "preference": preference,
                "figures": results.summary,
                "scores": _scores_of(state, results),
            }
            for preference, results in scored
        ]
        write_json(file, {"round": state.round, "points": points})

    def _add_single_baselines(self, rounds: int) -> None:
        singles = SingleBaselines(
            rounds=self.rounds,
            waiting=self.waiting,
            folder=self.folder.checkpoint,
            checkpoint_seconds=self.hosting.checkpoint_seconds,
        )
        others = self.closing_figures.get("baselines", {})
        baselines = others | {"single": singles.figures(rounds)}
        self.closing_figures = self.closing_figures | {"baselines": baselines}

    def _hand_out(self) -> None:
        """Give the sites that remain the model so far, when no further round can be played."""
        if self.state.round:
            self.rounds.federation.retained = [self.state]
            self.rounds.finish(Closed(self.best or self.state))

    def _record(self, state: ServerState, results: Results) -> dict[str, Any]:
        write_json(self.folder.path / SCORES, _scores_of(state, results))
        return results.summary

    def _heed(self, verdicts: Iterable[Verdict]) -> Verdict:
        """Record the callbacks' warnings, and return whether any stops the run or keeps a round."""
        heard = list(verdicts)
        self.warnings.add(*(text for verdict in heard for text in verdict.warnings))
        return Verdict(stop=any(v.stop for v in heard), keep=any(v.keep for v in heard))

    def _save(self) -> None:
        states = (self.state, self.proven, self.best)
        self.hosting.save_clients([state.accepted for state in states if state])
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
        earlier = self.folder.summary()
        is_closed = status != "finished" and earlier.get("rounds") == self.state.round
        if self.final or not (is_closed and "recalibration" in earlier):
            model = self.setup.state_dict(self.final or kept)
            write_atomic(path / MODEL, tensor_bytes(model, {"round": kept.round}))
        if status == "diverged":
            self._save()
        history = self.folder.rewind(self.state.round)
        summary = summarise(self.rounds.experiment, history)
        if self.best:
            summary |= latest_figures(history[kept.round - 1]) | {"kept_round": kept.round}
        if is_closed:
            summary |= {key: earlier[key] for key in _CLOSING if key in earlier}
        summary |= self.closing_figures
        if "single" in summary.get("baselines", {}):
            summary["delta_m"] = delta_m(summary)
        if self.setup.statistics:
            summary["statistics"] = self.setup.statistics
        if self.rounds.federation.protection.is_binding:
            summary["privacy"] = guarantee_of(
                self.rounds.federation.job,
                simulated=self.hosting.is_simulated,
                code_from_server=self.code_from_server,
            )
        if not self.hosting.is_simulated:
            summary["received_bytes"] = dict(sorted(self._checkpoint([]).traffic.items()))
        verdicts = []
        for callback in self.callbacks:  # each sees what the earlier ones have added
            verdicts.append(callback.on_end(history, summary))
            summary |= verdicts[-1].summary
        if status == "finished":
            self._heed(verdicts)
        warnings = self.warnings.texts + self.divergence
        when = {"version": release(), "date": datetime.now(UTC).date().isoformat()}
        write_json(path / SUMMARY, {"status": status, **when, **summary, "warnings": warnings})


def _scores_of(state: ServerState, results: Results) -> dict[str, Any]:
    return {"round": state.round, "clients": results.by_client, "curves": results.curves}
