"""The clients of one round, as an algorithm sees them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fedpareto.core.errors import BadReplies, NoQuorum
from fedpareto.core.protocol.work import LocalWork
from fedpareto.core.tensors import Tensor
from fedpareto.federation.state import RunSetup

from .accumulators import Accumulator

MODEL = "the model"
"""The key under which differences are averaged, as gradients are under their objective."""


@dataclass(frozen=True)
class Failure:
    """Why a client gave no usable reply. Code goes by the `kind`, and people read the `reason`."""

    kind: Literal["offline", "resting", "timeout", "refusal", "error", "malformed", "not finite"]
    reason: str

    @property
    def is_absence(self) -> bool:
        """Whether no reply came at all, as against one that could not be used."""
        return self.kind not in ("malformed", "not finite")


def short_of_quorum(text: str, failures: Mapping[str, Failure]) -> NoQuorum:
    """Return the error for too few replies. Its kind says whether anybody could still come."""
    absences = [failure.is_absence for failure in failures.values()]
    return BadReplies(text) if absences and not any(absences) else NoQuorum(text)


@dataclass(frozen=True)
class Aggregate:
    """What the replies of some `clients` come to.

    `means` has a float64 row for each of `keys`: the objectives that somebody answered for, or
    MODEL. `losses` are means by objective, or medians under a robust aggregator. Losses that were
    not reported are NaN beside an objective's row, and are else left out. Under differential
    privacy, `variances` gives that of the noise on each entry of a row of sketches.
    """

    keys: list[str]
    means: Tensor
    losses: dict[str, float]
    clients: Sequence[str]
    buffers: Tensor
    failures: Mapping[str, Failure]
    warnings: Sequence[str]
    variances: Mapping[str, float] = field(default_factory=dict)


class ClientsLost(Exception):
    """Clients vanished in mid-round. The algorithm's round is called again, on the others."""


class Cohort(ABC):
    """The clients of one round. Too few replies raise NoQuorum, which the caller handles.

    Some cohorts can do more than `aggregate`. The settings refuse an algorithm that needs more
    than its run's cohort can do, so an algorithm may assert the class that it needs.
    """

    setup: RunSetup

    @abstractmethod
    def aggregate(self, work: LocalWork, accumulator: Accumulator) -> Aggregate:
        """Have the clients do the work from the round's model, and fold their replies."""


class KnowsHolders(Cohort):
    """A cohort whose clients have said which objectives they hold."""

    @abstractmethod
    def shares(self, by_rows: bool) -> dict[str, float]:
        """Return the share of the cohort that holds each objective, if any does.

        After a round's training, only the clients that answered count.
        """


class CombinesUpdates(Cohort):
    """A cohort whose clients keep the updates of which they sent sketches."""

    @abstractmethod
    def combine(self, coefficients: Mapping[str, tuple[float, float]]) -> Tensor:
        """After sketched work, return Σ c_s Δ_s. A c_s is a pair: for shared parts, own heads."""


class RowSum(NamedTuple):
    """A plain sum over the rows of so many `sites`. Without masks, it is also known `by_site`."""

    values: Tensor
    sites: int
    by_site: Mapping[str, Tensor]


class SumsRows(Cohort):
    """A cohort whose clients do not train, but sum over their rows."""

    @abstractmethod
    def sum(self, phase: str, **fields: Any) -> RowSum:
        """Ask the query of this phase at the round's model. The `fields` go into its request."""

    @abstractmethod
    def noise_at_one_site(self, release: str) -> float:
        """Return the deviation that each site adds to a release, in units of its sensitivity."""


class ProbesLosses(Cohort):
    """A cohort whose clients tell their losses at a trial model."""

    @abstractmethod
    def falls(self, parameters: Tensor) -> dict[str, float]:
        """After work with exact losses, return how far each is lower at these parameters."""
