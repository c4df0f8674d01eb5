"""The one way to a run's schema: the sites' descriptions, and then whichever sums the job has."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedpareto.core.errors import UserError, listing, printable
from fedpareto.core.protocol.messages import (
    Card,
    CollectOpening,
    Count,
    CountBins,
    Description,
    Masked,
    Opening,
    Ready,
    Reply,
    Request,
    Tally,
)
from fedpareto.core.schema import ColumnSummary, Moments, Schema
from fedpareto.core.settings import Experiment
from fedpareto.core.sums import Sums
from fedpareto.data.histograms import Counted
from fedpareto.federation.queries.base import Answered, SummedQuery
from fedpareto.federation.queries.table import BINS, COUNT, TALLY
from fedpareto.objectives.arrays import Floats
from fedpareto.privacy.protection import Poll, Protection, pooled
from fedpareto.privacy.secure_sum.unmasking import UnreadableSum, reading_a_sum

from .private_schema import Histograms, schema_from, unknown_scales
from .schema import agree, with_flags, with_quantiles, with_ramps

Ask = Callable[[Request, type[Reply]], Mapping[str, Any]]
"""Sends one request to all sites that have described themselves, and returns the good replies."""


class SitesDropped(Exception):
    """Some sites did not answer in the middle of the opening, and must begin it again."""

    def __init__(self, sites: set[str]) -> None:
        super().__init__(listing(sorted(sites)))
        self.sites = sites


class Disagreement(UserError):
    """The sites' descriptions make no schema."""


@dataclass
class Agreeing:
    """One attempt at a schema. `offer` has the fields that every opening request has."""

    experiment: Experiment
    protection: Protection
    offer: Mapping[str, Any]
    descriptions: Mapping[str, Description]
    ask: Ask
    warnings: list[str] = field(default_factory=list)

    def schema(self) -> Schema:
        try:
            return self._schema()
        except UnreadableSum as error:
            raise UserError(f"The run cannot open: {error}.") from error

    def _schema(self) -> Schema:
        if BINS.is_asked(self.protection):
            return self._private_schema()
        if TALLY.is_asked(self.protection):
            sums = self._sum(TALLY, Tally(**self.offer))
            with reading_a_sum():
                moments = TALLY.read(sums)
            described = self.descriptions.items()
            self.descriptions = {name: _with_moments(told, moments) for name, told in described}
        try:
            schema, warnings = agree(self.experiment, self.descriptions)
        except UserError as error:
            raise Disagreement(str(error)) from error
        self.warnings += warnings
        if self.experiment.model.is_additive:
            schema = with_flags(schema)
        if not COUNT.is_asked(self.protection):
            is_tabular = self.experiment.model.is_tabular
            return with_ramps(self.experiment, schema, []) if is_tabular else schema
        sums = self._sum(COUNT, Count(**self.offer, agreed=schema))
        with reading_a_sum():
            counts = COUNT.read(sums)
        if self.experiment.model.is_additive:
            return with_quantiles(schema, counts)
        return with_ramps(self.experiment, schema, [counts])

    def _private_schema(self) -> Schema:
        if not self.descriptions:
            return schema_from(self.experiment, Histograms.blank(self.experiment))
        schema = schema_from(self.experiment, Histograms.taken(self.experiment, self._histogram))
        self.warnings += unknown_scales(schema)
        return schema

    def _histogram(
        self, phase: str, edges: list[list[float]]
    ) -> tuple[dict[Counted, Floats], float]:
        sums = self._sum(BINS, CountBins(**self.offer, phase=phase, edges=edges))
        with reading_a_sum():
            return BINS.read(sums, self.protection, edges)

    def _sum(self, query: SummedQuery[Any], request: Opening) -> Sums:
        contributions = self.protection.collect(_OpeningPoll(self, query, request), by_rows=False)
        for contribution in contributions:
            for (kind, *names), holders in contribution.left_out.items():
                if kind in ("moments", "histogram"):
                    self.warnings.append(_too_few_holders(kind, names, holders))
        return pooled(contributions)


@dataclass
class _OpeningPoll(Poll):
    """Every site must answer."""

    agreeing: Agreeing
    query: SummedQuery[Any]
    request: Opening

    def replies(self, kind: type[Reply]) -> dict[str, Any]:
        replies = self._ask_all(self.request, kind)
        too_large = [n for n, r in replies.items() if isinstance(r, Ready) and r.card is None]
        if too_large:
            raise UserError(
                f"{listing(too_large)} has a column whose numbers are too large for a secure sum. "
                "Declare the columns in [data.ranges]."
            )
        return replies

    def sums_of(self, site: str, reply: Any) -> Sums:
        answered = Answered(self.agreeing.protection.job, self.query.phase_of(self.request), None)
        return self.query.sums(reply, answered)

    def masked(self, cards: list[Card], *, by_rows: bool) -> Iterator[tuple[str, Masked]]:
        phase = self.query.phase_of(self.request)
        request = CollectOpening(**self.agreeing.offer, phase=phase, cards=cards)
        yield from self._ask_all(request, Masked).items()

    def _ask_all(self, request: Request, kind: type[Reply]) -> dict[str, Any]:
        replies = self.agreeing.ask(request, kind)
        dropped = self.agreeing.descriptions.keys() - replies.keys()
        if dropped:
            raise SitesDropped(dropped)
        return {site: replies[site] for site in sorted(replies)}


def _with_moments(told: Description, moments: Mapping[str, Moments]) -> Description:
    """Pooling several copies of the pooled moments gives the same mean and spread."""
    columns = {name: ColumnSummary(moments=moments.get(name)) for name in told.columns}
    return told.model_copy(update={"columns": columns})


def _too_few_holders(kind: str, names: list[str], holders: int) -> str:
    return printable(
        f"The {kind} of {listing(names)} cannot be summed: only {holders} of the sites can give "
        "any, fewer than privacy.min_sites. Declare it in [data.ranges]."
    )
