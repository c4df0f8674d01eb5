"""One round of an analysis at the server. Its state is each round's coefficients and sums."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import Feature, ObjectiveSpec
from fedpareto.core.settings import Experiment
from fedpareto.federation.cohorts.base import RowSum, SumsRows
from fedpareto.federation.state import ServerState
from fedpareto.objectives.analysis.cohort import noisy_sensitivity
from fedpareto.objectives.analysis.cohort_table import exact_table, merged_groups, noisy_table
from fedpareto.objectives.analysis.estimates import NoFigures, Played, effects_of
from fedpareto.objectives.analysis.kaplan_meier import curve_of
from fedpareto.objectives.analysis.newton import ExactFit
from fedpareto.objectives.analysis.noisy_fit import NoisyFit, RoundNoise
from fedpareto.objectives.analysis.plan import COHORT_TABLE, AnalysisPlan
from fedpareto.objectives.analysis.terms import MOST_TERMS, references_of
from fedpareto.objectives.arrays import Floats

from .base import Metrics

QUANTILES = (0, 0.25, 0.5, 0.75, 1)
SKEWED = 4
"""One tail reaches so many times as far from the median as the other."""

Fit = ExactFit | NoisyFit


def analysis_round(
    state: ServerState, cohort: SumsRows, experiment: Experiment
) -> tuple[ServerState, Metrics]:
    plan = AnalysisPlan.of(ClientJob.of(experiment), cohort.setup.task)
    if not 0 < len(plan.terms) <= MOST_TERMS:
        raise UserError(f"An analysis takes 1 to {MOST_TERMS} terms, and not {len(plan.terms):,}.")
    coefficients = np.array([fit.next_coefficients() for fit in _fits(plan, state, cohort)])
    total = cohort.sum("analysis", coefficients=coefficients.tolist())
    sums, *tables = _split(plan, total.values, state.round)
    now = {"coefficients": coefficients, "sums": sums, "rounds": np.array([state.round], float)}
    state = replace(state, moments={key: _with(state, key, own) for key, own in now.items()})

    metrics: Metrics = {}
    if tables:
        metrics |= _descriptions(plan, total, cohort, experiment.data.min_count)
    fits = list(_fits(plan, state, cohort))
    is_settled = all(fit.is_done() for fit in fits)
    if is_settled or state.round == experiment.rounds:
        metrics |= _effects(plan, fits) | {"settled": is_settled}
    return state, metrics


def _with(state: ServerState, key: str, values: Floats) -> Tensor:
    added = torch.from_numpy(values)[None]
    return torch.cat([state.moments[key], added]) if key in state.moments else added


def _split(plan: AnalysisPlan, values: Tensor, round: int) -> list[Floats]:
    shapes = plan.shapes(round)
    parts = values.split([math.prod(shape) for shape in shapes])
    return [part.reshape(shape).numpy() for part, shape in zip(parts, shapes, strict=True)]


def _fits(plan: AnalysisPlan, state: ServerState, cohort: SumsRows) -> Iterator[Fit]:
    coefficients, sums, rounds = (
        state.moments[key].numpy() if state.moments else np.zeros((0, 0))
        for key in ("coefficients", "sums", "rounds")
    )
    for at, spec in enumerate(plan.schema.objectives):
        played = [Played(sent[at], got[at]) for sent, got in zip(coefficients, sums, strict=True)]
        if plan.is_exact:
            clustered = plan.job.data.group is not None
            yield ExactFit(plan.measure_of(spec), plan.terms, played, clustered)
            continue
        clients = cohort.setup.clients
        holders = [site in clients and spec.name in clients[site].labelled for site in plan.sites]
        yield NoisyFit(
            measure=plan.measure_of(spec),
            terms=plan.terms,
            played=played,
            holders=np.array(holders),
            level=float(scipy.special.logit(np.clip((spec.shares or [0.5])[-1], 0.02, 0.98))),
            noise=[_round_noise(plan, spec, int(round), cohort) for round in rounds.ravel()],
            rounds=plan.job.rounds,
        )


def _round_noise(
    plan: AnalysisPlan, spec: ObjectiveSpec, round: int, cohort: SumsRows
) -> RoundNoise:
    releases = plan.releases(spec, round)
    return RoundNoise(*(bound * _noise_of_all(cohort, name) for name, bound in releases))


def _noise_of_all(cohort: SumsRows, release: str) -> float:
    """Every site with a label is in each sum, and adds its noise to all numbers."""
    sites = sum(bool(client.labelled) for client in cohort.setup.clients.values())
    return cohort.noise_at_one_site(release) * math.sqrt(sites)


def _effects(plan: AnalysisPlan, fits: list[Fit]) -> Metrics:
    effects: list[dict[str, Any]] = []
    without_figures = {}
    for spec, fit in zip(plan.schema.objectives, fits, strict=True):
        try:
            _refuse_skew(plan, spec)
            found = fit.estimates()
        except NoFigures as why:
            without_figures[spec.name] = str(why)
            continue
        scale = spec.scale if fit.measure == "difference" else 1.0
        rows = effects_of(found, plan.terms, fit.measure, label_scale=scale)
        effects += [{"objective": spec.name, **row} for row in rows]
    references = references_of(plan.schema.features or ())
    return {"effects": effects, "without_figures": without_figures, "references": references}


def _descriptions(plan: AnalysisPlan, total: RowSum, cohort: SumsRows, least: int) -> Metrics:
    """Work out the cohort table and the survival curves, from the sums of round 1."""
    _, by_group, *endings = _split(plan, total.values, 1)
    if not plan.is_exact:
        noise = _noise_of_all(cohort, COHORT_TABLE) * noisy_sensitivity(plan.variables)
        table = noisy_table(plan.variables, by_group, plan.group_titles, noise)
        return {"cohort": table, "cautions": _cautions_of_skew(plan)}

    groups = dict(zip(plan.group_titles, by_group, strict=True))
    sites = {site: _split(plan, own, 1)[1].sum(0) for site, own in total.by_site.items()}
    table = exact_table(plan.variables, by_group.sum(0), [groups, sites], least)
    shown = merged_groups(groups, least)
    survival = []
    for (name, ends), counts in zip(plan.periods.items(), endings, strict=True):
        curves = {title: counts[at].sum(0) for title, at in shown.items() if len(shown) > 1}
        for title, own in {"all": counts.sum(0), **curves}.items():
            points = curve_of(ends, own, least)
            survival += [{"objective": name, "group": title, **point} for point in points]
    cautions = []
    if plan.by is not None and len(shown) < 2:
        cautions.append(
            f"The cohort table is not split by {plan.by}. That takes two groups of data.min_count "
            "rows, whose values are whole numbers from 0 to 9, or are listed in [data.categories]."
        )
    return {"cohort": table, "survival": survival, "cautions": cautions}


def _skewed(columns: Iterable[Feature | ObjectiveSpec]) -> list[str]:
    """Name the numbers that have one long tail. With noise, its values count for less."""
    names = []
    for column in columns:
        if column.quantiles:
            low, first, median, third, high = np.quantile(column.quantiles, QUANTILES)
            shorter, longer = sorted([median - low, high - median])
            is_flag = min(median - first, third - median) < 0.05
            if longer > SKEWED * shorter and not is_flag:
                names.append(column.name)
    return names


def _refuse_skew(plan: AnalysisPlan, spec: ObjectiveSpec) -> None:
    names = [] if plan.is_exact else _skewed([*(plan.schema.features or ()), spec])
    if names:
        raise NoFigures(
            f"These numbers seem skewed: {listing(names, 20)}. With noise their far values count "
            "for less, so the intervals could miss the exact effects. Use their logarithms. If "
            "they are not skewed, the noise hides their shape: that takes more rows or a larger ε."
        )


def _cautions_of_skew(plan: AnalysisPlan) -> list[str]:
    names = _skewed([*(plan.schema.features or ()), *plan.schema.objectives])
    if not names:
        return []
    return [f"The cohort table cuts far values, which may shift the mean of {listing(names, 20)}."]
