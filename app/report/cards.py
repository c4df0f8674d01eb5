"""A classifier's ROC curve, calibration and confusion table. parts.html draws them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MOST_CARDS = 60


@dataclass(frozen=True)
class ScoreCard:
    """What a page shows of one label. `curves` and `rival` are as `scores.curves` returns them."""

    title: str
    classes: Sequence[str]
    curves: Mapping[str, Any]
    threshold: float
    rival: Mapping[str, Any] | None = None

    @property
    def caption(self) -> str:
        side = {"test": "test ", "train": "training "}.get(self.curves.get("split", ""), "")
        rows = f"{self.curves['rows'] - self.curves.get('withheld', 0):,} {side}rows"
        if "calibration" not in self.curves:
            return f"{rows}. The model says the likeliest class. A site rounds its smallest counts."
        (right_no, wrong_yes), (wrong_no, right_yes) = self.curves["confusion"]
        return (
            f"{rows}. The model says “{self.classes[1]}” above a threshold of "
            f"{self.threshold:.3g}. It finds {right_yes:,} of the {right_yes + wrong_no:,} such "
            f"rows, and wrongly flags {wrong_yes:,} of the {right_no + wrong_yes:,} others."
        )
