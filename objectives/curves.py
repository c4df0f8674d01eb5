"""What follows from a score's counts: a threshold, the ROC curve, calibration and confusion."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.protocol.scores import AUC_BINS, Score
from fedpareto.core.task import ObjectiveSpec

from .follow_up import risk_groups
from .scores import LOGIT_RANGE

ROC_POINTS, CALIBRATION_GROUPS = 60, 10


def chance_at(place: Any) -> Any:
    """Return the probability at the lower edge of a bin of the histograms."""
    return 1 / (1 + np.exp(-np.sinh((2 * place / AUC_BINS - 1) * LOGIT_RANGE)))


def bin_of(chance: float) -> int:
    """Return the bin whose lower edge is nearest to a probability."""
    return int(abs(chance_at(np.arange(AUC_BINS)) - chance).argmin())


def balanced_bin(score: Score) -> int:
    """Return the bin from which on saying yes gives the best balanced accuracy."""
    below = np.pad(_counts(score).cumsum(1), ((0, 0), (1, 0)))
    merit = below[0] * below[1, -1] - below[1] * below[0, -1]  # in whole numbers, so ties are exact
    if merit.max() <= 0:
        return AUC_BINS // 2
    first = int(merit.argmax())
    return first + (int((merit[first:] < merit.max()).argmax()) - 1) // 2  # midway to the next row


def decided_at(score: Score, place: int) -> Score:
    """Count a binary score's right answers anew, with yes from this bin on."""
    negatives, positives = _counts(score)
    hits = [int(negatives[:place].sum()), int(positives[place:].sum())]
    return score.model_copy(update={"hits": hits})


def curves(score: Score, spec: ObjectiveSpec) -> dict[str, Any]:
    """Return the rows, and for classes a `confusion` table by true and then predicted class.

    A binary objective adds `roc`, as points (false, true positive rate), and `calibration`, as
    (mean probability, share of yes, rows) for groups of about equal size. A survival objective
    adds `risk_groups`, and its intervals' `edges`. `withheld` rows are in none of these counts.
    """
    found: dict[str, Any] = {"rows": score.rows, "totals": score.totals, "hits": score.hits}
    if spec.kind != "regression" and score.counted < score.rows:
        found["withheld"] = score.rows - score.counted
        if not score.counted:
            return found
    if spec.kind == "survival":
        return found | {"risk_groups": risk_groups(score.follow_up), "edges": spec.edges}
    if spec.kind != "binary":
        return found | ({"confusion": score.confusion} if score.confusion else {})
    (no, yes), (right_no, right_yes), counts = score.totals, score.hits, _counts(score)
    found["confusion"] = [[right_no, no - right_no], [yes - right_yes, right_yes]]
    if counts.any(1).all():
        above = np.pad(counts[:, ::-1].cumsum(1), ((0, 0), (1, 0))) / counts.sum(1, keepdims=True)
        places = np.searchsorted(above.sum(0), np.linspace(0, 2, ROC_POINTS)).clip(0, AUC_BINS)
        found["roc"] = above[:, np.unique(places)].T.round(4).tolist()
    rows = counts.sum(0)
    groups = (rows.cumsum() - rows) * CALIBRATION_GROUPS // max(rows.sum(), 1)
    expected = rows * chance_at(np.arange(AUC_BINS) + 0.5)
    sums = zip(
        *(np.bincount(groups, part).tolist() for part in (expected, counts[1], rows)), strict=True
    )
    found["calibration"] = [[round(p / n, 4), round(k / n, 4), int(n)] for p, k, n in sums if n]
    return found


def _counts(score: Score) -> NDArray[np.int64]:
    counts = np.zeros((2, AUC_BINS), np.int64)
    for row, histogram in zip(counts, (score.negatives, score.positives), strict=True):
        row[list(histogram)] = list(histogram.values())
    return counts
