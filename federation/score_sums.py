"""Exact scores as `Sums`, and the pooled scores that those add up to."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from fedpareto.core.protocol.messages import Evaluation
from fedpareto.core.protocol.scores import AUC_BINS, Score
from fedpareto.core.sums import Label, Sums, Weighted
from fedpareto.objectives import horizons
from fedpareto.objectives.follow_up import CELLS

_HISTOGRAMS = ("negatives", "positives")


def sums_of_scores(reply: Evaluation) -> Sums:
    return Sums(
        {
            (kind, which, objective, split, *rest): Weighted(values, score.rows)
            for which, by_objective in reply.scores.items()
            for objective, by_split in by_objective.items()
            for split, score in by_split.items()
            for (kind, *rest), values in _parts(score)
        }
    )


def scores_from(means: Sums) -> Evaluation:
    scores: dict[str, Any] = {}
    for (kind, which, objective, split, *rest), block in means.items():
        by_split = scores.setdefault(which, {}).setdefault(objective, {})
        fields = by_split.setdefault(split, {"rows": 0, "means": {}})
        fields["rows"] = max(fields["rows"], block.weight)
        if kind == "mean":
            fields["means"][rest[0]] = float(block.values[0])
        elif kind == "labels":
            centre, square = block.values
            fields[kind] = float(centre), float(max(square - centre**2, 0))
        elif kind == "ranking_lost":
            fields[kind] = float(block.values[0]) * block.weight
        elif kind == "people":
            fields[kind] = block.counts[0]
        elif kind == "by_time":
            cells = {at: count for at, count in enumerate(block.counts) if count}
            by_time = fields.setdefault(kind, [])
            by_time += [{}] * (int(rest[0]) + 1 - len(by_time))
            by_time[int(rest[0])] = cells
        elif kind in (*_HISTOGRAMS, "follow_up"):
            fields[kind] = {at: count for at, count in enumerate(block.counts) if count}
        elif kind == "confusion":
            fields[kind] = np.reshape(block.counts, (int(len(block.values) ** 0.5), -1)).tolist()
        else:
            fields[kind] = block.counts
    return Evaluation.model_validate({"scores": scores})


def _parts(score: Score) -> Iterator[tuple[Label, Any]]:
    """Counts go as shares of the rows, so that their mean by rows is the pooled share."""
    yield from ((("mean", name), [value]) for name, value in score.means.items())
    if score.people:
        yield ("people",), [score.people / score.rows]
    for place, cells in enumerate(score.by_time):
        yield ("by_time", str(place)), _dense(cells, horizons.CELLS) / score.rows
    if score.labels:
        centre, variance = map(Fraction, score.labels)
        yield ("labels",), [centre, variance + centre**2]
    for kind in ("totals", "hits", "confusion", "close_pairs"):
        if counts := getattr(score, kind):
            yield (kind,), np.ravel(counts) / score.rows
    if score.totals or score.close_pairs:  # all sites give the same blocks, whatever they withhold
        yield ("merged",), np.divide(score.merged, score.rows)
        yield ("ranking_lost",), [score.ranking_lost / score.rows]
    for kind in _HISTOGRAMS if score.totals and "brier" in score.means else ():
        bins = getattr(score, kind)
        yield (kind,), _dense(bins, AUC_BINS) / score.rows
    if score.close_pairs:
        yield ("follow_up",), _dense(score.follow_up, CELLS) / score.rows


def _dense(cells: Mapping[int, int], size: int) -> Any:
    return np.bincount(np.fromiter(cells, int), list(cells.values()), size)
