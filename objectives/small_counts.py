"""Merging or withholding a score's counts, until none covers fewer than `min_count` rows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.protocol.scores import AUC_BINS, Score

from . import follow_up
from .scores import ranking

Counts = NDArray[np.int64]


def are_few(counts: Sequence[int] | Counts, least: int) -> bool:
    return any(0 < count < least for count in counts)


def hides_counts(score: Score, least: int) -> bool:
    """Whether a class, or the events or the censored rows, are too few to be counted."""
    if score.follow_up:
        return are_few(follow_up.dense(score.follow_up).sum((0, 1)), least)
    return are_few(score.totals, least)


def coarsened(score: Score, least: int) -> Score:
    """Return what may be told of a score that covers enough rows as a whole."""
    if least <= 1 or not (score.totals or score.follow_up):
        return score
    if score.totals and not (score.negatives or score.positives):
        return _with_merged_classes(score, least)
    if hides_counts(score, least):
        blank = {key: [0] * len(getattr(score, key)) for key in ("totals", "hits", "close_pairs")}
        return score.model_copy(update=blank | {"negatives": {}, "positives": {}, "follow_up": {}})
    if score.follow_up:
        censored, events = np.moveaxis(follow_up.dense(score.follow_up), 2, 0)
        cells = np.stack([regrouped(censored, least), regrouped(events, least)], 2)
        coarse = score.model_copy(update={"follow_up": follow_up.sparse(cells)})
    else:
        histograms = {
            key: _coarse(getattr(score, key), least) for key in ("negatives", "positives")
        }
        coarse = score.model_copy(update=histograms)
    exact, rough = ranking(score), ranking(coarse)
    lost = 0.0 if exact is None or rough is None else exact - rough
    return coarse.model_copy(update={"ranking_lost": lost * score.rows})


def regrouped(counts: Counts, least: int) -> Counts:
    """Move the rows of a grid's small cells into groups of `least`, each at its median cell.

    The groups are cut along the first axis, within slabs of the second. The total stays.
    """
    result = np.where(counts >= least, counts, 0)
    places = np.repeat(np.arange(counts.size), (counts - result).ravel())
    if not len(places):
        return result
    first, second = np.unravel_index(places, counts.shape)
    if len(places) < least:  # they join the nearest cell that is large enough
        large = np.argwhere(result)
        distances = abs(large - [np.median(first), np.median(second)]) / counts.shape
        result[tuple(large[distances.sum(1).argmin()])] += len(places)
        return result
    groups = len(places) // least
    slabs = 1 if counts.shape[1] == 1 else round(math.sqrt(groups))
    group = np.arange(len(places)) * groups // len(places)
    by_second = np.argsort(second, kind="stable")
    order = by_second[np.lexsort((first[by_second], group * slabs // groups))]
    sizes = np.bincount(group)
    middles = sizes.cumsum() - 1 - sizes // 2
    medians = (axis[order][np.lexsort((axis[order], group))][middles] for axis in (first, second))
    np.add.at(result, tuple(medians), sizes)
    return result


def _coarse(histogram: Mapping[int, int], least: int) -> dict[int, int]:
    counts = np.zeros((AUC_BINS, 1), np.int64)
    counts[list(histogram), 0] = list(histogram.values())
    return follow_up.sparse(regrouped(counts, least))


def _with_merged_classes(score: Score, least: int) -> Score:
    """Rare classes count as one. The next smallest joins them until their sum tells nothing."""
    totals, hits = np.array(score.totals), np.array(score.hits)
    merged = (totals > 0) & (totals < least)
    for at in np.argsort(totals, kind="stable"):
        if merged.any() and totals[merged].sum() < least:
            merged[at] = totals[at] > 0
    confusion = np.array(score.confusion, np.int64).reshape(-1, len(totals))
    rounded = np.where(2 * confusion < least, 0, np.maximum(confusion, least))
    if len(rounded):
        rounded[merged] = 0
    counts = {
        "totals": np.where(merged, 0, totals).tolist(),
        "hits": np.where(merged, 0, hits).tolist(),
        "merged": (int(totals[merged].sum()), int(hits[merged].sum())),
        "confusion": rounded.tolist(),
    }
    return score.model_copy(update=counts)
