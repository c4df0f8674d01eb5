"""What follows from two classes' histograms: AUC, a threshold, the ROC curve and calibration."""

from typing import Any

import numpy as np

from fedpareto.core.protocol.scores import AUC_BINS, Score

from .arrays import Counts, Floats, sigmoid
from .calibration import FEWEST_OF_A_CLASS, calibration_line, decision_curve

LOGIT_RANGE = 4.0
"""Scores are binned by asinh(logit) within this range, which covers logits up to 27."""
ROC_POINTS = 60
CALIBRATION_GROUPS = 10
LEAST_SLOPE = 0.1
"""A flatter calibration line crosses the share of yes anywhere."""


def histogram_of(logits: Floats) -> dict[int, int]:
    scaled = (np.arcsinh(logits) / LOGIT_RANGE + 1) / 2 * AUC_BINS
    places, counts = np.unique(scaled.clip(0, AUC_BINS - 1).astype(int), return_counts=True)
    return dict(zip(places.tolist(), counts.tolist(), strict=True))


def binned_auc(score: Score) -> float | None:
    """Return the chance that a positive row outscores a negative one, if there are both.

    Two rows in one bin count half.
    """
    if not (any(score.negatives.values()) and any(score.positives.values())):
        return None
    below = 0
    wins = 0.0
    for place in sorted(score.negatives.keys() | score.positives.keys()):
        tied = score.negatives.get(place, 0)
        wins += score.positives.get(place, 0) * (below + tied / 2)
        below += tied
    return wins / (below * sum(score.positives.values()))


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


def calibrated_bin(score: Score) -> int:
    """Return the bin at which the rows' true risk reaches the share of yes.

    That gives the best balanced accuracy on new rows. It follows from the calibration line, so
    it cannot suit these very rows as `balanced_bin` does.
    """
    if not all(score.totals):
        return balanced_bin(score)
    logits, negatives, positives = _filled_bins(score)
    level, slope = calibration_line(logits, negatives, positives)
    if slope > LEAST_SLOPE:
        return bin_of(float(sigmoid((np.log(positives.sum() / negatives.sum()) - level) / slope)))
    if binned_auc(score) == 1:  # any threshold between the classes is right
        return balanced_bin(score)
    return bin_of(float(np.average(sigmoid(logits), weights=negatives + positives)))


def predictive_values(score: Score) -> dict[str, float]:
    """Return the share of right answers among those of yes, and among those of no."""
    no, yes = score.totals
    right_no, right_yes = score.hits
    answers = {
        "ppv": (right_yes, right_yes + no - right_no),
        "npv": (right_no, right_no + yes - right_yes),
    }
    return {name: right / given for name, (right, given) in answers.items() if given}


def calibration_figures(score: Score) -> dict[str, float]:
    """Return the calibration slope, and the mean risk over the observed rate."""
    if not score.totals[1]:
        return {}
    logits, negatives, positives = _filled_bins(score)
    figures = {
        "calibration_ratio": float(sigmoid(logits) @ (negatives + positives) / positives.sum())
    }
    if min(score.totals) >= FEWEST_OF_A_CLASS:
        _, slope = calibration_line(logits, negatives, positives)
        if np.isfinite(slope):
            figures["calibration_slope"] = float(slope)
    return figures


def decided_at(score: Score, place: int) -> Score:
    """Count a binary score's right answers anew, with yes from this bin on."""
    negatives, positives = _counts(score)
    hits = [int(negatives[:place].sum()), int(positives[place:].sum())]
    return score.model_copy(update={"hits": hits})


def two_class_curves(score: Score) -> dict[str, Any]:
    """Return a `confusion` table by true and then predicted class, and three curves.

    `roc` has points (false, true positive rate). `calibration` has (mean probability, share of yes,
    rows) for groups of about equal size. `decision` is the `decision_curve`.
    """
    no, yes = score.totals
    right_no, right_yes = score.hits
    found: dict[str, Any] = {"confusion": [[right_no, no - right_no], [yes - right_yes, right_yes]]}
    counts = _counts(score)
    if counts.any(1).all():
        above = np.pad(counts[:, ::-1].cumsum(1), ((0, 0), (1, 0))) / counts.sum(1, keepdims=True)
        places = np.searchsorted(above.sum(0), np.linspace(0, 2, ROC_POINTS)).clip(0, AUC_BINS)
        found["roc"] = above[:, np.unique(places)].T.round(4).tolist()
        found["decision"] = decision_curve(*_filled_bins(score))
    rows = counts.sum(0)
    groups = (rows.cumsum() - rows) * CALIBRATION_GROUPS // max(rows.sum(), 1)
    expected = rows * chance_at(np.arange(AUC_BINS) + 0.5)
    sums = zip(
        *(np.bincount(groups, part).tolist() for part in (expected, counts[1], rows)), strict=True
    )
    found["calibration"] = [[round(p / n, 4), round(k / n, 4), int(n)] for p, k, n in sums if n]
    return found


def _filled_bins(score: Score) -> tuple[Floats, Floats, Floats]:
    """Return the logit at the middle of each bin that has rows, and its rows of each class."""
    places = sorted(score.negatives.keys() | score.positives.keys())
    logits = np.sinh((2 * (np.array(places) + 0.5) / AUC_BINS - 1) * LOGIT_RANGE)
    negatives = np.array([score.negatives.get(place, 0) for place in places], float)
    positives = np.array([score.positives.get(place, 0) for place in places], float)
    return logits, negatives, positives


def _counts(score: Score) -> Counts:
    counts = np.zeros((2, AUC_BINS), np.int64)
    for row, histogram in zip(counts, (score.negatives, score.positives), strict=True):
        row[list(histogram)] = list(histogram.values())
    return counts
