"""Gains in plain words. A gain is a mapping with `rows`, `gain`, `low` and `high`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

Gain = Mapping[str, Any]

FEWEST_ROWS = 10
"""On fewer test rows than this, in all or of one class, an interval is too unsure to go by."""
AMPLE_ROWS = 150
"""So many rows without one difference put any gain below SMALL, by the rule of three."""
SMALL = 0.02

METRIC_NAMES = {"auc": "AUC", "r2": "R²", "rmse": "RMSE", "mae": "MAE", "ppv": "PPV", "npv": "NPV"}
MEANINGS = {
    "auc": "AUC is 0.5 for guessing and 1 for a perfect ranking.",
    "r2": "R² is 1 for exact predictions, 0 for the rows' own average, and below 0 for worse.",
    "concordance": "Concordance is 0.5 for guessing and 1 for the exact order of the events.",
    "accuracy": "Accuracy is the share of right answers.",
}


class Finding(Enum):
    """What an interval says about the shared model, against training alone."""

    BETTER = "better"
    WORSE = "worse"
    NO_GAIN = "no gain"
    UNCLEAR = "can't tell"
    TOO_FEW = "too few rows"


def finding_of(gain: Gain | None) -> Finding:
    if gain is None or gain["rows"] < (AMPLE_ROWS if gain["low"] == gain["high"] else FEWEST_ROWS):
        return Finding.TOO_FEW
    if gain.get("scarce", FEWEST_ROWS) < FEWEST_ROWS:
        return Finding.TOO_FEW
    if gain["low"] > 0:
        return Finding.BETTER
    if gain["high"] < 0:
        return Finding.WORSE
    return Finding.NO_GAIN if gain["high"] < SMALL else Finding.UNCLEAR


def metric_name(metric: str) -> str:
    plain = metric.replace("calibration_ratio_", "calibration ratio at ").replace("_", " ")
    return METRIC_NAMES.get(metric, plain)


def fixed(value: float | None) -> str:
    """Write a metric that is at most 1, so that a column of them lines up."""
    return "-" if value is None else f"{value:z.3f}" if value > -1000 else f"{value:.3g}"


def gain_text(gain: Gain | None) -> str:
    """Write a gain with its 95% interval."""
    if gain is None:
        return "-"
    return f"{gain['gain']:+.3f} ({gain['low']:+.3f} to {gain['high']:+.3f})"


@dataclass(frozen=True)
class Comparison:
    """The shared model beside the baselines on one label, at one site or over all of them."""

    label: str
    metric: str
    constant: float | None
    alone: float | None
    shared: float | None
    gain: Gain | None
    useless: bool = False
    """Whether the shared model is no better than a constant."""

    @property
    def finding(self) -> Finding:
        """Beating a poor model of one's own is no gain, if a constant does as well."""
        finding = finding_of(self.gain)
        return Finding.NO_GAIN if self.useless and finding is Finding.BETTER else finding

    @property
    def remark(self) -> str:
        """The finding in words, unless nobody trained alone."""
        return "" if self.alone is None and self.shared is not None else self.finding.value
