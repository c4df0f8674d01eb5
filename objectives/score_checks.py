"""The limits on what a site may report of one objective."""

from fedpareto.core.protocol.limits import check_finite, require
from fedpareto.core.protocol.scores import Score
from fedpareto.core.schema import ObjectiveSpec

from .kinds import kind_of

_PARTS = {
    "totals": "class counts",
    "hits": "class counts",
    "confusion": "class counts",
    "merged": "class counts",
    "negatives": "histograms",
    "positives": "histograms",
    "follow_up": "histograms",
    "by_time": "histograms",
    "ranking_lost": "histograms",
    "close_pairs": "pairs",
    "labels": "metrics",
}
"""What an error calls each field that only some kinds fill."""
_BLANK = Score(rows=1, means={})


def check_score(score: Score, spec: ObjectiveSpec, *, partly: bool = False) -> None:
    """Raise BadMessage unless some rows could have given this score.

    A site counts all its rows or none. A sum over sites may so count them `partly`.
    """
    kind = kind_of(spec)
    for field, part in _PARTS.items():
        require(field in kind.score_fields or getattr(score, field) == getattr(_BLANK, field), part)
    require(score.counted <= score.rows, "class counts")
    require(score.people <= score.rows, "row counts")
    require(partly or score.counted in (0, score.rows), "class counts")
    require(abs(score.ranking_lost) <= score.counted, "histograms")
    require("loss" in score.means and score.means.keys() <= {"loss", *kind.mean_names()}, "metrics")
    check_finite([*score.means.values(), *(score.labels or ())])
    for part in kind.score_faults(score):
        require(False, part)


def check_spec(spec: ObjectiveSpec) -> None:
    """Raise BadMessage unless a data source could have described this objective."""
    kind = kind_of(spec)
    require(kind.has_its_shape(), "classes")
    require(kind.described_by_sites and spec.outputs > 0 and not spec.shares, "objectives")
