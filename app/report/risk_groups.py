"""Survival by risk group."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .cards import model_in_use
from .drawing import legend
from .page import Chart, canvas

_GROUPS = {
    1: ["all"],
    2: ["lower risk", "higher risk"],
    3: ["low risk", "middle risk", "high risk"],
}
_COLOURS = ["#0072b2", "#888888", "#d55e00"]


def risk_group_charts(
    labels: Iterable[str], curves: Mapping[str, Any], *, noisy: bool = False
) -> Iterator[Chart]:
    """Draw those of the labels that are times to an event. `curves` is by model and by label."""
    for label in labels:
        counts = curves.get(model_in_use(curves, label), {}).get(label, {})
        if "risk_groups" in counts:
            yield risk_group_chart(label, counts, noisy=noisy)


def risk_group_chart(title: str, curves: Mapping[str, Any], *, noisy: bool = False) -> Chart:
    """Draw the `risk_groups` of a score's curves."""
    figure, axes = canvas()
    groups: Sequence[Mapping[str, Any]] = curves["risk_groups"]
    colours = _COLOURS[:: 1 if len(groups) == len(_COLOURS) else 2]
    lines, names = [], []
    for group, name, colour in zip(groups, _GROUPS[len(groups)], colours, strict=False):
        shares = group["survival"]
        lines += axes.plot(curves["edges"][: len(shares)], shares, color=colour, marker=".")
        names.append(f"{name}: {group['events']:,} events in {group['rows']:,} rows")
    legend(figure, lines, names)
    axes.set(xlabel="time", ylabel="share without an event", xlim=(0, None), ylim=(None, 1))
    side = {"test": "test ", "train": "training "}.get(curves.get("split", ""), "")
    caption = (
        f"What happened to {curves['rows']:,} {side}rows, grouped by their predicted risk and "
        "allowing for censoring. The further apart the curves, the better the model sorts them."
    )
    caption += " The counts have noise." * noisy
    return Chart(f"Survival by risk group: {title}", caption, figure)
