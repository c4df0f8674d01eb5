"""The baseline `single`: a model for each objective alone, and Δm% against those."""

import logging
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedpareto.core.errors import Diverged
from fedpareto.core.storage import blaming, read_tensors, tensor_bytes, write_atomic
from fedpareto.federation.rounds import Rounds
from fedpareto.federation.single import SingleObjective, singles_of
from fedpareto.federation.state import ServerState

from .checkpoint import pack, unpack
from .waiting import Waiting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SingleBaselines:
    """Trains the models one after another, each with its own checkpoint in `folder`."""

    rounds: Rounds
    waiting: Waiting
    folder: Path
    checkpoint_seconds: float

    def figures(self, rounds: int) -> dict[str, Any]:
        """Train each model for so many rounds. Return their scores, nested like a summary's."""
        singles = singles_of(self.rounds)
        log.info("Training a model for each of the %d objectives alone.", len(singles))
        figures: dict[str, Any] = {}
        for place, single in enumerate(singles):
            try:
                state = self._train(single, rounds, self.folder / f"single-{place}.safetensors")
                figures |= self.waiting.until_done(rounds, partial(single.evaluate, state))
            except Diverged:
                self.rounds.federation.warnings.add(
                    f"The model for {single.name} alone diverged at this run's rates, so there is "
                    "no Δm%. Lower local.lr or strategy.lr."
                )
        return figures

    def _train(self, single: SingleObjective, rounds: int, file: Path) -> ServerState:
        state = _load(file, single.name, rounds) or self.rounds.federation.setup.first_state()
        saved = time.perf_counter()
        try:
            while state.round < rounds:
                play = partial(single.play, replace(state, round=state.round + 1))
                state = self.waiting.until_done(state.round + 1, play)
                if time.perf_counter() - saved >= self.checkpoint_seconds:
                    _save(file, single.name, state)
                    saved = time.perf_counter()
        finally:
            _save(file, single.name, state)
        return state


def _save(file: Path, name: str, state: ServerState) -> None:
    tensors, notes = pack({"progress": state})
    write_atomic(file, tensor_bytes(tensors, notes | {"objective": name}))


def _load(file: Path, name: str, rounds: int) -> ServerState | None:
    if not file.exists():
        return None
    tensors, notes = read_tensors(file)
    with blaming(file):
        state = unpack("progress", tensors, notes)
        return state if state and notes["objective"] == name and state.round <= rounds else None


class LossChange(NamedTuple):
    """An objective's loss on one split: under its own model, and under the run's."""

    split: str
    alone: float
    together: float

    @property
    def percent(self) -> float:
        return 100 * (self.together - self.alone) / abs(self.alone)


def changes_in_loss(summary: Mapping[str, Any]) -> dict[str, LossChange]:
    """Go by the test rows, if there are any. A loss of 0 alone has no change in percent."""
    changes = {}
    for name, alone in summary.get("baselines", {}).get("single", {}).items():
        together = summary["global"].get(name, {})
        split = "test" if "test" in alone else "train"
        if split in alone and split in together and alone[split]["loss"]["pooled"]:
            changes[name] = LossChange(
                split, alone[split]["loss"]["pooled"], together[split]["loss"]["pooled"]
            )
    return changes


def delta_m(summary: Mapping[str, Any]) -> float | None:
    """Return the mean change in loss, in percent, unless an objective lacks its own."""
    changes = changes_in_loss(summary)
    if not changes or changes.keys() != summary["global"].keys():
        return None
    return statistics.fmean(change.percent for change in changes.values())
