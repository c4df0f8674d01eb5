"""A site's rows in an analysis, and its sums over them. They are read in double precision."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from fedpareto.core.schema import Feature, ObjectiveSpec
from fedpareto.data.tables.labels import follow_up_of, label_columns
from fedpareto.data.tables.table import Table
from fedpareto.objectives.analysis import cohort
from fedpareto.objectives.analysis.kaplan_meier import ending_counts
from fedpareto.objectives.analysis.likelihoods import Sample, fit_sums
from fedpareto.objectives.analysis.noisy_sums import noisy_sums
from fedpareto.objectives.analysis.plan import COHORT_TABLE, AnalysisPlan, time_of, uses_of
from fedpareto.objectives.arrays import Floats, Index

from .additive.sums import Part


class AnalysisRows:
    """The `site` fits only the labels that it has `held`. `people` numbers each row's person."""

    def __init__(
        self, plan: AnalysisPlan, table: Table, *, site: str, held: Sequence[str], people: Index
    ) -> None:
        self._plan = plan
        self._table = table
        self._site = site
        self._held = held
        self._people = people

    def parts(self, round: int, coefficients: Sequence[Sequence[float]]) -> Iterator[Part]:
        """Yield the sums in the order of the plan. With noise, no row can make this fail."""
        plan = self._plan
        for spec, own in zip(plan.schema.objectives, coefficients, strict=True):
            yield from self._fit(spec, np.array(own, float), round)
        if round > 1:
            return
        values = [self._values[variable.name] for variable in plan.variables[1:]]
        values.insert(0, np.full(len(self._table), np.nan))
        count = len(plan.groups) + 1
        summed = cohort.exact_sums if plan.is_exact else cohort.sums_for_noise
        sums = summed(plan.variables, values, self._groups, count, self._people)
        yield _part(sums, cohort.noisy_sensitivity(plan.variables), COHORT_TABLE)
        for name, ends in plan.periods.items():
            times, events = self._values[time_of(name)], self._values[name]
            shares = cohort.person_shares(self._people)
            yield _part(ending_counts(ends, times, events, self._groups, count, shares))

    def _fit(self, spec: ObjectiveSpec, coefficients: Floats, round: int) -> Iterator[Part]:
        plan = self._plan
        measure, sample = plan.measure_of(spec), self._sample(spec)
        if plan.is_exact:
            yield _part(fit_sums(measure, sample, coefficients))
            return
        site = plan.sites.index(self._site)
        sums = noisy_sums(measure, sample, coefficients, site=site, sites=len(plan.sites))
        for own, (release, bound) in zip(sums, plan.releases(spec, round), strict=True):
            yield _part(own, bound, release)

    def _sample(self, spec: ObjectiveSpec) -> Sample:
        complete = self._values[uses_of(spec.name)] == 0
        y = self._values[spec.name][complete]
        times = self._values.get(time_of(spec.name))
        return Sample(
            x=self._terms[complete],
            y=(y - spec.mean) / spec.scale if self._plan.measure_of(spec) == "difference" else y,
            people=self._people[complete],
            times=None if times is None else times[complete],
        )

    @cached_property
    def _terms(self) -> Floats:
        """Each row's terms, with NaN for a blank."""
        features = {feature.name: feature for feature in self._plan.schema.features or ()}
        columns = {name: self._of_feature(feature) for name, feature in features.items()}
        x = np.zeros((len(self._table), len(self._plan.terms)))
        for at, term in enumerate(self._plan.terms):
            values = columns[term.column]
            if term.category is not None:
                place = (features[term.column].categories or []).index(term.category)
                values = np.where(np.isnan(values), np.nan, values == place)
            x[:, at] = (values - term.centre) / term.scale
        return x

    @cached_property
    def _values(self) -> dict[str, Floats]:
        """The values of each of the plan's variables, by its name."""
        plan = self._plan
        values = {feature.name: self._of_feature(feature) for feature in plan.schema.features or ()}
        lacks_a_term = np.isnan(self._terms).any(1)
        for spec in plan.schema.objectives:
            values |= self._of_label(spec)
            values[uses_of(spec.name)] = np.where(np.isnan(values[spec.name]), 2.0, lacks_a_term)
        return values

    def _of_feature(self, feature: Feature) -> Floats:
        return self._column(feature.name, feature.categories)

    def _of_label(self, spec: ObjectiveSpec) -> dict[str, Floats]:
        job = self._plan.job
        blank_unless_held = 0.0 if spec.name in self._held else np.nan
        if spec.name not in job.event_columns:
            labels = self._column(label_columns(job)[spec.name], spec.classes or None)
            return {spec.name: labels + blank_unless_held}
        times, events = follow_up_of(self._table, job, spec.name)
        blanks = np.where(np.isnan(times + events), np.nan, blank_unless_held)
        return {spec.name: events + blanks, time_of(spec.name): times + blanks}

    def _column(self, name: str, levels: Sequence[str] | None) -> Floats:
        if name not in self._table:
            return np.full(len(self._table), np.nan)
        if levels is None:
            return self._table.numbers[name]
        places = self._table.words[name].recoded(levels)
        return np.where(places >= 0, places, np.nan)

    @cached_property
    def _groups(self) -> Index:
        plan, columns = self._plan, self._table.subgroups
        if plan.by is None or columns is None or plan.by not in columns:
            return np.full(len(self._table), len(plan.groups))
        places = columns.words[plan.by].recoded(plan.groups)
        return np.where(places >= 0, places, len(plan.groups))


def _part(sums: Floats, sensitivity: float = math.inf, release: str = "") -> Part:
    return Part(total=torch.from_numpy(sums.ravel()), sensitivity=sensitivity, release=release)
