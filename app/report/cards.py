"""A label's ROC curve, calibration, decision curve and confusion table. parts.html draws them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
        if "by_time" in self.curves:
            return f"{rows}, in fifths by predicted risk. The observed risk allows for censoring."
        if "calibration" not in self.curves:
            return f"{rows}. The model says the likeliest class. A site rounds its smallest counts."
        (right_no, wrong_yes), (wrong_no, right_yes) = self.curves["confusion"]
        return (
            f"{rows}. The model says “{self.classes[1]}” above a threshold of "
            f"{self.threshold:.3g}. It finds {right_yes:,} of the {right_yes + wrong_no:,} such "
            f"rows, and wrongly flags {wrong_yes:,} of the {right_no + wrong_yes:,} others."
        )

    @property
    def decision(self) -> "DecisionCurve | None":
        if "decision" not in self.curves:
            return None
        no, yes = self.curves["totals"]
        share = yes / (no + yes)
        last = min(math.ceil(40 * share) / 10, 1)  # few would act at a far higher threshold
        points = [(0, share, share), *(own for own in self.curves["decision"] if own[0] <= last)]
        model, everyone = (
            [(round(own[0] / last, 3), round(max(own[side] / share, 0), 3)) for own in points]
            for side in (1, 2)
        )
        return DecisionCurve(model, everyone, f"{last:g}", f"{share:.2g}")


class DecisionCurve(NamedTuple):
    """The net benefit of going by the model and of treating everyone, in the unit square."""

    model: list[tuple[float, float]]
    everyone: list[tuple[float, float]]
    last_threshold: str
    most_benefit: str


def has_a_card(curves: Mapping[str, Any]) -> bool:
    return "confusion" in curves or bool(curves.get("by_time"))


def cards_of(
    specs: Iterable[Mapping[str, Any]],
    curves: Mapping[str, Any],
    thresholds: Mapping[str, Mapping[str, float]],
) -> list[ScoreCard]:
    """Return a card for each label's model in use. The other two are nested by model and label."""
    cards = []
    for spec in specs:
        name = spec["name"]
        model = model_in_use(curves, name)
        counts = curves.get(model, {}).get(name, {})
        if has_a_card(counts):
            threshold = thresholds.get(model, {}).get(name, spec.get("threshold", 0.5))
            alone = curves.get("alone", {}).get(name)
            cards.append(ScoreCard(name, spec["classes"], counts, threshold, alone))
    return cards[:MOST_CARDS]


def model_in_use(curves: Mapping[str, Any], label: str) -> str:
    """Name the personal model, unless it lacks the test figures that the global one has."""
    splits = {model: curves.get(model, {}).get(label, {}).get("split") for model in curves}
    is_untested = splits.get("global") == "test" != splits.get("personal")
    return "personal" if splits.get("personal") and not is_untested else "global"
