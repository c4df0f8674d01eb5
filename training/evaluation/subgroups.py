"""A site's test figures for each subgroup of its rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedpareto.core.protocol.messages import EvaluateSubgroups, Finish, Spreads, Which
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.spelling import places_among
from fedpareto.core.task import Task
from fedpareto.data.rows import Index, Rows
from fedpareto.data.tables.pooling import union
from fedpareto.data.tables.profile import Cover
from fedpareto.data.tables.subgroups import BLANK, groups_of, has_many_numbers, spans_of
from fedpareto.objectives.kinds import has_labels, label_kind_of
from fedpareto.objectives.scores import coarsened, is_few, metrics, pool
from fedpareto.objectives.small_counts import tellable_groups
from fedpareto.training.client import Client

from .evaluate import at_threshold
from .trials import judging_trials

MOST_BLOCKS = 40
BySubgroup = dict[str, dict[str, dict[str, Score]]]
"""Scores by column, by objective and by group."""


def spreads_of(client: Client) -> Spreads:
    """Each block has one row of twice `min_count` people, so that no median is an extreme value."""
    table = client.splits.subgroups
    columns = {}
    for column in table.numbers if table is not None else ():
        assert table is not None
        if has_many_numbers(table, column):
            rows = client.splits.train
            rows = rows.subset(~np.isnan(table.numbers[column][rows.index]))
            index = rows.index[np.unique(rows.people, return_index=True)[1]]
            for people in table.identifiers.values():
                index = index[np.unique(people.codes[index], return_index=True)[1]]
            values = np.sort(table.numbers[column][index])
            blocks = min(len(values) // (2 * client.site.job.data.min_count), MOST_BLOCKS)
            if blocks:
                medians = [float(own[len(own) // 2]) for own in np.array_split(values, blocks)]
                columns[column] = (len(values), medians)
    return Spreads(columns=columns)


def subgroup_scores(
    client: Client,
    request: EvaluateSubgroups | Finish,
    cuts: Mapping[str, Sequence[float] | None],
    *,
    least: int,
) -> BySubgroup:
    """Score the model that the site uses. Each group, and the rest, has `least` people."""
    table = client.splits.subgroups
    if table is None:
        return {}
    trials = judging_trials(client, request)
    models = [trial.models(request.closing) for trial in trials]
    which: Which = "personal" if "personal" in models[0] else "global"
    tested = client.splits.rows_of("test")
    cover = Cover(least, [people.codes for people in table.identifiers.values()])
    told: dict[str, list[Index]] = {}
    found: BySubgroup = {}
    for column in table.words:
        groups = groups_of(table, column, cuts.get(column))
        parts: dict[str, dict[str, list[Score]]] = {}
        for trial, own in zip(trials, models, strict=True):
            for group, members in groups.items():
                rows = _within(trial.sides["test"], members)
                for name, score in trial.score(own[which], rows).items():
                    parts.setdefault(name, {}).setdefault(group, []).append(score)
        for name, by_group in parts.items():
            spec = client.join.task.specs[name]
            labelled = tested.labelled([name])
            members_of = {group: _within(labelled, groups[group]).index for group in groups}
            covers = _covering(labelled, spec, cover, told=list(told.setdefault(name, [])))
            for group in tellable_groups(members_of, covers):
                told[name].append(members_of[group])
                score = at_threshold(pool(by_group[group]), spec, request.thresholds, which)
                found.setdefault(column, {}).setdefault(name, {})[group] = coarsened(
                    score, spec, least
                )
    return found


def subgroup_figures(
    task: Task, sites: Sequence[BySubgroup], cuts: Mapping[str, Sequence[float] | None]
) -> dict[str, Any]:
    """Pool some sites' scores. The metrics are nested by column, by objective and by group."""
    figures: dict[str, Any] = {}
    for column, own_cuts in cuts.items():
        spans = [] if own_cuts is None else spans_of(own_cuts)
        for spec in task.objectives:
            told = [
                pair for site in sites for pair in site.get(column, {}).get(spec.name, {}).items()
            ]
            names = union([[group for group, _ in told]])
            places = places_among((group for group, _ in told), names)
            for name in sorted(names, key=[*spans, *sorted(names, key=lambda n: n == BLANK)].index):
                alike = [
                    own for (_, own), at in zip(told, places, strict=True) if names[at or 0] == name
                ]
                whole = pool(alike)
                by_group = figures.setdefault(column, {}).setdefault(spec.name, {})
                by_group[name] = {"rows": whole.rows, "few": is_few(whole), **metrics(whole, spec)}
    return figures


def _within(rows: Rows, members: Index) -> Rows:
    return rows.subset(np.isin(rows.index, members))


def _covering(
    rows: Rows, spec: ObjectiveSpec, cover: Cover, *, told: Sequence[Index]
) -> Callable[[Index], bool]:
    """A group must not be nearly one that is `told` already, nor nearly the rest beside one."""
    known = [*told, *(np.setdiff1d(rows.index, members) for members in told)]

    def has_enough(members: Index) -> bool:
        return cover(members) and len(np.unique(Rows(rows.store, members).people)) >= cover.least

    def covers(members: Index) -> bool:
        differences = (np.setxor1d(members, other) for other in known)
        if not has_enough(members) or not all(map(has_enough, filter(len, differences))):
            return False
        if not has_labels(spec):
            return True
        own = Rows(rows.store, members)
        return label_kind_of(spec).may_tell(own.labels(spec.name)[members], own.people, cover.least)

    return covers
