"""The limits on what a site may report of one objective."""

import operator

from fedpareto.core.protocol.limits import check_finite, require
from fedpareto.core.protocol.scores import Score
from fedpareto.core.task import ObjectiveSpec

from .follow_up import CELLS
from .losses import SYNTHETIC

_MEANS = {"binary": {"brier"}, "multiclass": set(), "regression": {"mae"}, "survival": set()}


def check_score(score: Score, spec: ObjectiveSpec, *, partly: bool = False) -> None:
    """A site counts all its rows or none. A sum over sites may so count them `partly`."""
    size, totals = len(spec.classes), score.totals
    counts_rows = bool(size) or spec.kind == "survival"
    require(len(totals) == len(score.hits) == size, "class counts")
    require(score.counted <= score.rows * counts_rows, "class counts")
    require(partly or score.counted in (0, score.rows), "class counts")
    require(score.merged[1] <= score.merged[0], "class counts")
    require(spec.kind == "multiclass" or not score.merged[0], "class counts")
    require(abs(score.ranking_lost) <= score.counted, "histograms")
    require(
        all(hits <= rows for hits, rows in zip(score.hits, totals, strict=True)), "class counts"
    )
    require([len(row) for row in score.confusion] in ([], [size] * size), "class counts")
    binned = [sum(score.negatives.values()), sum(score.positives.values())]
    require(binned == (totals if spec.kind == "binary" else [0, 0]), "histograms")
    require(spec.kind == "survival" or not score.follow_up, "histograms")
    require(max(score.follow_up, default=0) < CELLS, "histograms")
    pairs = score.close_pairs
    require(len(pairs) == 4 * (spec.kind == "survival"), "pairs")
    require(all(map(operator.le, pairs[::2], pairs[1::2])), "pairs")
    if spec.kind in SYNTHETIC:
        names = set(SYNTHETIC[spec.kind].metrics)
    elif spec.kind == "custom":
        names = set(spec.metrics or ())
    else:
        names = _MEANS[spec.kind]
    require("loss" in score.means and score.means.keys() <= {"loss", *names}, "metrics")
    check_finite([*score.means.values(), *(score.labels or ())])
    require(spec.kind not in _MEANS or min(score.means.values()) >= 0, "metrics")
    require(spec.kind != "binary" or score.means.get("brier", 0) <= 1, "metrics")


def check_spec(spec: ObjectiveSpec) -> None:
    """Raise BadMessage unless a data source could have described this objective."""
    outputs = {"binary": (1, 2), "regression": (1, 0)}.get(spec.kind, (spec.outputs, spec.outputs))
    require(spec.kind in SYNTHETIC or (spec.outputs, len(spec.classes)) == outputs, "classes")
    require(spec.kind != "custom" and spec.outputs > 0 and not spec.shares, "objectives")
