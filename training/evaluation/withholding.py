"""Keeping at the site whatever covers fewer than `min_count` rows."""

import numpy as np

from fedpareto.core.protocol.messages import Evaluation, Residuals
from fedpareto.core.protocol.scores import ResidualSums
from fedpareto.data.rows import Rows
from fedpareto.objectives.averages import few_rows_show
from fedpareto.objectives.offsets import residual_sums
from fedpareto.objectives.small_counts import coarsened, hides_counts
from fedpareto.training.client import Client


def safe_scores(reply: Evaluation, client: Client) -> Evaluation:
    least = client.site.job.data.min_count
    return _safe_scores(reply, client, least) if least > 1 else reply


def safe_residuals(reply: Residuals, client: Client) -> Residuals:
    least = client.site.job.data.min_count
    if least == 1:
        return reply
    sums = {name: _safe_sums(name, own, client, least) for name, own in reply.sums.items()}
    return Residuals(sums={name: safe for name, safe in sums.items() if safe})


def _safe_scores(reply: Evaluation, client: Client, least: int) -> Evaluation:
    """Where a count is withheld, a constant's loss or a gain in ranking would give it away."""
    kept, ranked = Evaluation(scores={}), set[str]()
    for which, by_objective in reply.scores.items():
        for objective, by_split in by_objective.items():
            for split, score in by_split.items():
                rows = client.splits.sides()[split]
                if score.rows < least or _few_rows_decide(objective, rows, client, least):
                    continue
                if which == "constant" and hides_counts(score, least):
                    continue
                coarse = coarsened(score, least)
                kept.scores.setdefault(which, {}).setdefault(objective, {})[split] = coarse
                if split == "test" and (coarse.counted or not score.counted):
                    ranked.add(objective)
    kept.gains.update({s: gain for s, gain in reply.gains.items() if s in ranked})
    return kept


def _few_rows_decide(objective: str, rows: Rows, client: Client, least: int) -> bool:
    if client.join.task.specs[objective].kind != "regression":
        return False
    return few_rows_show(rows.labels(objective)[rows.index], least)


def _safe_sums(name: str, sums: ResidualSums, client: Client, least: int) -> ResidualSums | None:
    """The labels' means leave out what only a few rows have."""
    spec, rows = client.join.task.specs[name], client.splits.by_objective[name]
    labels = rows.labels(name)[rows.index].astype(np.float64)
    if spec.kind == "regression":
        return None if few_rows_show(labels, least) else sums
    by_interval = np.sign(labels) * np.ceil(abs(labels))
    kinds = by_interval if spec.kind == "survival" else labels
    _, places, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    labels = labels[counts[places] >= least]
    if not len(labels):
        return None
    means = residual_sums(spec, np.zeros((len(labels), spec.outputs)), labels).means
    return sums.model_copy(update={"means": means})
