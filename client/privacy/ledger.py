"""A site's account of the ε that its rows have spent, over all runs."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedpareto.core.errors import NotAgreed, UserError, cannot_write
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.storage import blaming, read_json, write_json


@dataclass(frozen=True)
class Ledger:
    """Runs add up plainly, which holds even if their results shape later runs. None is refunded."""

    path: Path
    budget: float | None = None

    @classmethod
    def beside(cls, state: Path, path: Path | None, budget: float | None) -> "Ledger | None":
        """Check an operator's choices for the site whose folder is `state`."""
        if budget is not None and not 0 <= budget < math.inf:
            raise UserError("The budget must be a number, at least 0.")
        if path is None:
            if budget is not None:
                raise UserError("A budget needs a ledger: the file in which runs are added up.")
            return None
        if path.resolve().is_relative_to(state.resolve()):
            raise UserError(
                f"The ledger must lie outside the state folder {state}, so that it outlasts it."
            )
        if not path.parent.is_dir():  # a mistyped path would start a fresh budget
            raise UserError(f"The ledger's folder {path.parent} does not exist.")
        (ledger := cls(path, budget)).spent()
        return ledger

    def spent(self) -> tuple[float, float]:
        """Return the sums of ε and of δ."""
        with blaming(self.path):
            charges = self._charges()
            return math.fsum(c["epsilon"] for c in charges), math.fsum(c["delta"] for c in charges)

    def admit(self, job: ClientJob) -> None:
        if self.budget is not None and not job.noisy:
            raise NotAgreed("This site has a budget, and so takes only jobs with privacy.epsilon.")

    def charge(self, run: str, token: str, job: ClientJob) -> None:
        """Charge a run's whole ε and δ, unless the same part in it has been charged already."""
        assert job.privacy is not None and job.privacy.epsilon is not None
        charge = {"run": run, "token": token, "epsilon": job.privacy.epsilon}
        charge |= {"delta": job.privacy.delta}
        try:
            with FileLock(self.path.with_name(f"{self.path.name}.lock")):
                (spent, _), charges = self.spent(), self._charges()
                if any(charge.items() <= other.items() for other in charges):
                    return
                if self.budget is not None and spent + job.privacy.epsilon > self.budget + 1e-9:
                    raise NotAgreed(
                        f"The job costs ε = {job.privacy.epsilon:g}, and this site has spent "
                        f"{spent:g} of its budget of {self.budget:g}."
                    )
                time = datetime.now(UTC).isoformat(timespec="seconds")
                write_json(self.path, {"charges": [*charges, {"time": time, **charge}]})
        except OSError as error:
            raise cannot_write(f"The ledger {self.path}", error) from error

    def _charges(self) -> list[dict[str, Any]]:
        return list(read_json(self.path)["charges"]) if self.path.exists() else []
