"""What a site has agreed to. Each query holds its requests against this."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedpareto.core.errors import NotAgreed, listing, printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import Schema
from fedpareto.core.settings import Experiment
from fedpareto.core.task import Task
from fedpareto.data.declared import departures
from fedpareto.privacy.choice import protection_of
from fedpareto.privacy.protection import Protection


@dataclass(frozen=True)
class Terms:
    """The job of the site with this `name`, and the `agreed` experiments that it matches.

    A protected job binds the server even where the site has named no experiment. `trained` is the
    task on which an unprotected run has trained here, and which so stands.
    """

    job: ClientJob
    agreed: Sequence[Experiment]
    name: str
    trained: Task | None = None

    @cached_property
    def protection(self) -> Protection:
        return protection_of(self.job)

    def has_round(self, round: int) -> bool:
        return min(1, self.job.rounds) <= round <= self.job.rounds

    @property
    def has_singles(self) -> bool:
        """Whether the job has a model for each objective alone. No protection covers those."""
        return "single" in self.job.baselines and not self.protection.is_binding

    def require_schema(self, schema: Schema, *, thresholds: bool) -> None:
        """Raise unless the job implies this schema. Other sources than tables check it further."""
        parts = list(departures(self.job, schema, thresholds=thresholds))
        if parts:
            text = f"The server's task is not the agreed job's, in {listing(parts)}."
            raise NotAgreed(printable(text))
