"""Merging a score's counts, until none covers fewer than `min_count` rows."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedpareto.core.protocol.scores import AUC_BINS, Score

from .arrays import Counts, Index


def sparse(counts: Counts) -> dict[int, int]:
    cells = np.flatnonzero(counts)
    return dict(zip(cells.tolist(), counts.ravel()[cells].tolist(), strict=True))


def are_few(counts: Sequence[int] | Counts, least: int) -> bool:
    return any(0 < count < least for count in counts)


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


def regrouped_histogram(histogram: Mapping[int, int], least: int) -> dict[int, int]:
    counts = np.zeros((AUC_BINS, 1), np.int64)
    counts[list(histogram), 0] = list(histogram.values())
    return sparse(regrouped(counts, least))


def with_ranking_lost(
    coarse: Score, exact: Score, ranking: Callable[[Score], float | None]
) -> Score:
    """Note in a coarse score what the merging took off its AUC or its concordance."""
    before = ranking(exact)
    after = ranking(coarse)
    lost = 0.0 if before is None or after is None else before - after
    return coarse.model_copy(update={"ranking_lost": lost * exact.rows})


def restored(ranking: float, score: Score) -> float:
    """Add back what the merging took off the AUC or the concordance of a score's counts."""
    return min(max(ranking + score.ranking_lost / score.counted, 0), 1)


def tellable_groups(groups: Mapping[str, Index], covers: Callable[[Index], bool]) -> list[str]:
    """Leave out the small groups, and the next smallest while the whole gives them away."""
    kept = [name for name, rows in groups.items() if len(rows) and covers(rows)]
    while kept:
        left_out = [rows for name, rows in groups.items() if name not in kept and len(rows)]
        if not left_out or covers(np.concatenate(left_out)):
            break
        kept.remove(min(kept, key=lambda name: len(groups[name])))
    return kept
