"""What an analysis sums, and in which order. The server and every site work this out alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import rough_rounds
from fedpareto.core.schema import ObjectiveSpec, Schema
from fedpareto.core.spelling import matching
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds import label_kind_of

from .cohort import BLANK, NOISY_CUT, Variable
from .kaplan_meier import periods_of
from .likelihoods import FitSums
from .noisy_sums import NoisySums, sensitivities
from .terms import Term, terms_of

COHORT_TABLE = "cohort table"
MOST_STRETCH = 4
DIGITS = list("0123456789")
"""The groups of a column whose values nobody has named."""
USES = ("in the fit", "left out, as a term is blank", "left out, as the label is blank")


@dataclass(frozen=True)
class AnalysisPlan:
    """A reply has each label's fit. In round 1, the cohort's sums and the curves' counts follow."""

    job: ClientJob
    schema: Schema
    is_exact: bool

    @classmethod
    def of(cls, job: ClientJob, schema: Schema) -> Self:
        return cls(job, schema, is_exact=not job.analyses_with_noise)

    @cached_property
    def terms(self) -> list[Term]:
        return terms_of(self.schema.features or (), noisy=not self.is_exact)

    @cached_property
    def sites(self) -> list[str]:
        """Those whose intercepts are among the coefficients. Without noise, each finds its own."""
        return [] if self.is_exact else sorted(self.job.client_names or ())

    @property
    def width(self) -> int:
        return len(self.sites) + len(self.terms)

    @property
    def fit_size(self) -> int:
        return (FitSums if self.is_exact else NoisySums).size(self.width)

    def measure_of(self, spec: ObjectiveSpec) -> str:
        measure = label_kind_of(spec).effect_measure
        assert measure is not None
        return measure

    def releases(self, spec: ObjectiveSpec, round: int) -> list[tuple[str, float]]:
        """Name the release of a label's score, and of its information, each with its sensitivity.

        The labels share each release equally.
        """
        stage = "rough" if round <= rough_rounds(self.job.rounds) else "late"
        score, information = sensitivities(self.measure_of(spec), len(self.terms))
        shared = math.sqrt(len(self.schema.objectives))
        return [(f"{stage} scores", shared * score), (f"{stage} information", shared * information)]

    @cached_property
    def variables(self) -> list[Variable]:
        """The first has every row in its one cell. A site gives their values in this order."""
        variables = [Variable("rows", levels=[])]
        for feature in self.schema.features or ():
            if feature.categories is not None:
                variables.append(Variable(feature.name, feature.categories))
            elif feature.used and (feature.quantiles or self.is_exact):
                scale = feature.scale * self._stretch(feature.quantiles)
                variables.append(Variable(feature.name, None, feature.offset, scale))
        for spec in self.schema.objectives:
            if spec.name in self.job.event_columns:
                middle = spec.edges[len(spec.edges) // 2]
                variables.append(Variable(spec.name, ["censored", "event"]))
                variables.append(Variable(time_of(spec.name), None, middle, middle))
            elif not spec.unscaled:
                scale = spec.scale * self._stretch(spec.quantiles)
                variables.append(Variable(spec.name, spec.classes or None, spec.mean, scale))
            if self.is_exact:
                variables.append(Variable(uses_of(spec.name), USES, only_in_all=True))
        return variables

    def _stretch(self, quantiles: Sequence[float]) -> float:
        """With noise a number is cut. Move that cut out, so that a rare flag's ones count whole."""
        farthest = 1.2 * max(map(abs, quantiles), default=0)
        return 1.0 if self.is_exact else min(max(farthest / NOISY_CUT, 1), MOST_STRETCH)

    @property
    def by(self) -> str | None:
        assert self.job.analysis is not None
        return self.job.analysis.by

    @cached_property
    def groups(self) -> list[str]:
        """The values of `analysis.by`. The rows with any other make one more group, the last."""
        if self.by is None:
            return []
        levels = {own.name: own.levels for own in self.variables[1:] if own.levels}
        levels = {name: own for name, own in levels.items() if name not in self.job.event_columns}
        named = [levels[name] for name in matching([self.by], list(levels))]
        return list(named[0] if named else self.job.data.categories_of(self.by) or DIGITS)

    @property
    def group_titles(self) -> list[str]:
        return [f"{self.by}={value}" for value in (*self.groups, f"other or {BLANK}")]

    @property
    def cohort_shape(self) -> tuple[int, ...]:
        if not self.is_exact:
            return len(self.groups) + 1, sum(own.noisy_cells for own in self.variables)
        return len(self.groups) + 1, sum(own.cells for own in self.variables), 4

    @cached_property
    def periods(self) -> dict[str, Floats]:
        specs = (spec for spec in self.schema.objectives if spec.name in self.job.event_columns)
        return {spec.name: periods_of(spec) for spec in specs}

    def shapes(self, round: int) -> list[tuple[int, ...]]:
        fits = (len(self.schema.objectives), self.fit_size)
        curves = [(len(self.groups) + 1, len(ends) + 1, 4) for ends in self.periods.values()]
        return [fits, self.cohort_shape, *curves] if round == 1 else [fits]


def time_of(objective: str) -> str:
    return f"{objective}: time followed"


def uses_of(objective: str) -> str:
    return f"{objective}: rows"
