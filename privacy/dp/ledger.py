"""A site's account of the ε that its rows have spent, over all runs.

It lies outside the state folder, and knows how far each run has come. So a state folder that was
restored from a copy cannot answer a round a second time.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedpareto.core import migrations
from fedpareto.core.errors import NotAgreed, UserError, cannot_write
from fedpareto.core.names import folder_name
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.record import Record
from fedpareto.core.storage import blaming, lock_on, make_folder, read_json, write_json
from fedpareto.privacy.journal import NEW_RUN

from .accounting import Mechanism, Release
from .composition import LARGEST_EPSILON, composed_epsilon


class Charge(Record):
    """One run's cost. `token` names the site's part in it, and is its journal's.

    `answers` names each phase's answer in the last `round` that was answered.
    """

    time: str
    run: str
    token: str
    epsilon: float
    epsilon_if_all_collude: float
    delta: float
    releases: tuple[Release, ...] | None
    round: int
    answers: dict[str, str]

    @classmethod
    def of(cls, run: str, token: str, job: ClientJob) -> "Charge":
        assert job.privacy is not None and job.privacy.epsilon is not None
        mechanism = Mechanism.of(job)
        return cls(
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            run=run,
            token=token,
            epsilon=job.privacy.epsilon,
            epsilon_if_all_collude=mechanism.epsilon_if_all_collude,
            delta=job.privacy.delta,
            releases=mechanism.releases(),
            round=0,
            answers={},
        )


def total_of(charges: Sequence[Charge]) -> tuple[float, float]:
    """Return the ε and δ of some runs together. The accountant composes them at their least δ.

    Runs whose releases are not known, or whose ε is beyond the accountant, add up plainly.
    """
    known = [c for c in charges if c.releases and c.epsilon <= LARGEST_EPSILON]
    if len(known) < 2:
        known = []
    plain = [charge for charge in charges if charge not in known]
    epsilon = math.fsum(charge.epsilon for charge in plain)
    delta = math.fsum(charge.delta for charge in plain)
    if known:
        least, largest = min(c.delta for c in known), max(c.epsilon for c in known)
        epsilon += composed_epsilon([c.releases for c in known if c.releases], largest, least)
        delta += least
    return epsilon, delta


def default_path(name: str) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(home, "fedpareto", "ledgers", f"{folder_name(name)}.json")


@dataclass(frozen=True)
class Ledger:
    """Without a `budget`, the first run's ε is the budget. Nothing is refunded.

    A ledger that the operator has not `chosen` counts only jobs on the site's own data.
    """

    path: Path
    budget: float | None = None
    chosen: bool = True

    @classmethod
    def of_site(cls, name: str, state: Path, path: Path | None, budget: float | None) -> "Ledger":
        """Check an operator's choices for the site whose folder is `state`."""
        if budget is not None and not 0 <= budget < math.inf:
            raise UserError("The budget must be a number, at least 0.")
        if path is None:
            return cls(default_path(name), budget, chosen=budget is not None)
        if path.resolve().is_relative_to(state.resolve()):
            raise UserError(
                f"The ledger must lie outside the state folder {state}, so that it outlasts it."
            )
        if not path.parent.is_dir():  # a mistyped path would start a fresh budget
            raise UserError(f"The ledger's folder {path.parent} does not exist.")
        return cls(path, budget)

    def counts(self, job: ClientJob) -> bool:
        return job.noisy and (self.chosen or job.data.is_own)

    def balance(self) -> str | None:
        """Say what the site has spent, if there is anything to say."""
        charges = self._charges()
        if not (charges or self.chosen):
            return None
        spent = f"This site has spent ε = {total_of(charges)[0]:.3g}"
        if self.budget is not None:
            return f"{spent} of {self.budget:g}, by {self.path}."
        return f"{spent}, by {self.path}." + " A new private run needs --budget." * bool(charges)

    def require_room(self, run: str, token: str, job: ClientJob) -> None:
        """Raise unless the run is paid for or fits the budget. This charges nothing."""
        with self._locked() as charges:
            self._charge_for(charges, run, token, job)

    def require_unanswered(self, token: str, *, round: int, phase: str) -> None:
        """Ask before an answer is worked out, as a refused one must leave no trace in a state."""
        for charge in self._charges():
            is_repeat = round == charge.round and phase in charge.answers
            if charge.token == token and (round < charge.round or is_repeat):
                raise _answered_already(charge)

    def release(
        self, run: str, token: str, job: ClientJob, *, round: int, phase: str, answer: str
    ) -> None:
        """Enter a noisy answer before it leaves. A run's first one is charged its whole ε."""
        with self._locked() as charges:
            charge = self._charge_for(charges, run, token, job)
            answers = charge.answers if round == charge.round else {}
            if round < charge.round or answers.get(phase, answer) != answer:
                raise _answered_already(charge)
            if phase in answers:
                return
            progress = {"round": round, "answers": answers | {phase: answer}}
            by_token = {other.token: other for other in charges}
            by_token[token] = charge.model_copy(update=progress)
            write_json(self.path, {"charges": [own.model_dump() for own in by_token.values()]})

    def _charge_for(self, charges: list[Charge], run: str, token: str, job: ClientJob) -> Charge:
        """Return the run's charge: the one that stands, or a new one that fits the budget."""
        new = Charge.of(run, token, job)
        for charge in charges:
            if charge.token == token:
                if (charge.run, charge.epsilon, charge.delta) != (run, new.epsilon, new.delta):
                    raise NotAgreed(f"This run was charged for another ε or δ. {NEW_RUN}")
                return charge
        budget, (after, _) = self._budget([*charges, new]), total_of([*charges, new])
        if after > budget + 1e-9:
            default = ", which is the ε of its first job" if self.budget is None else ""
            raise NotAgreed(
                f"The job costs ε = {new.epsilon:g}, and this site has spent "
                f"{total_of(charges)[0]:.3g} of its budget of {budget:g}{default}. To take it, "
                f"start the client with --budget {math.ceil(after * 10 - 1e-9) / 10:g} or more."
            )
        return new

    def _budget(self, charges: Sequence[Charge]) -> float:
        return charges[0].epsilon if self.budget is None else self.budget

    @contextmanager
    def _locked(self) -> Iterator[list[Charge]]:
        try:
            if not self.path.parent.exists():
                make_folder(self.path.parent)
            with lock_on(self.path.with_name(f"{self.path.name}.lock")):
                yield self._charges()
        except OSError as error:
            raise cannot_write(f"The ledger {self.path} (--ledger)", error) from error

    def _charges(self) -> list[Charge]:
        if not self.path.exists():
            return []
        with blaming(self.path):
            stored = migrations.ledger(read_json(self.path))
            return [Charge.model_validate(charge) for charge in stored["charges"]]


def _answered_already(charge: Charge) -> NotAgreed:
    return NotAgreed(
        f"By its ledger, this site has answered round {charge.round} already. Its state folder "
        f"must be an older copy. {NEW_RUN}"
    )
