"""Keeping at the site whatever covers fewer than `min_count` rows."""

import numpy as np

from fedpareto.core.protocol.messages import Evaluation, Residuals
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.data.rows import Rows
from fedpareto.objectives.kinds import has_labels, kind_of, label_kind_of
from fedpareto.objectives.scores import coarsened
from fedpareto.training.client import Client


def safe_scores(reply: Evaluation, client: Client) -> Evaluation:
    """Where a count is withheld, so are a constant's loss and a gain, which would give it away."""
    least = client.site.job.data.min_count
    if least == 1:
        return reply
    kept = Evaluation(scores={})
    with_test_counts = set()
    for which, by_objective in reply.scores.items():
        for objective, by_split in by_objective.items():
            spec = client.join.task.specs[objective]
            for split, score in by_split.items():
                if _shows_few_rows(score, spec, client.splits.rows_of(split), least):
                    continue
                if which == "constant" and kind_of(spec).hides_counts(score, least):
                    continue
                coarse = coarsened(score, spec, least)
                kept.scores.setdefault(which, {}).setdefault(objective, {})[split] = coarse
                if split == "test" and (coarse.counted or not score.counted):
                    with_test_counts.add(objective)
    kept.gains.update({s: gain for s, gain in reply.gains.items() if s in with_test_counts})
    return kept


def safe_residuals(reply: Residuals, client: Client) -> Residuals:
    """The labels' means leave out what only a few rows have."""
    least = client.site.job.data.min_count
    if least == 1:
        return reply
    kept = {}
    for name, sums in reply.sums.items():
        kind = label_kind_of(client.join.task.specs[name])
        rows = client.splits.by_objective[name]
        labels = kind.tellable_labels(rows.labels(name)[rows.index].astype(np.float64), least)
        if len(labels):
            kept[name] = sums.model_copy(update={"means": kind.label_means(labels)})
    return Residuals(sums=kept)


def _shows_few_rows(score: Score, spec: ObjectiveSpec, rows: Rows, least: int) -> bool:
    if (score.people or score.rows) < least:
        return True
    if not has_labels(spec):
        return False
    labels = rows.labels(spec.name)[rows.index]
    return label_kind_of(spec).shows_few_rows(labels[~np.isnan(labels)], least)
