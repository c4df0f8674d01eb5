"""The tables of calibration and of subgroups, which a run's report and a site's share."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedpareto.objectives.gains import HEADLINE

from .gains import metric_name
from .outcome import number
from .page import Grid

Metrics = Mapping[str, float]
AT_A_THRESHOLD = (
    "calibration_slope",
    "calibration_ratio",
    "sensitivity",
    "specificity",
    "ppv",
    "npv",
)
FEW = "too few rows to trust"
MEANING = (
    "A calibration slope of 1 means that the risks are as spread out as they should be, and below "
    "1 that they are too extreme. The calibration ratio is the mean risk over the observed rate. "
    "PPV is the share of the flagged rows that are positive, and NPV that of the rest that are not."
)


def calibration_grid(cells: Mapping[str, Mapping[str, str]], caption: str = "") -> Iterator[Grid]:
    """Tabulate the binary labels. `cells` has each label's metrics, as text."""
    rows = [
        [label, *(own.get(metric, "-") for metric in AT_A_THRESHOLD)]
        for label, own in cells.items()
        if own.keys() & set(AT_A_THRESHOLD)
    ]
    if rows:
        header = ["label", *map(metric_name, AT_A_THRESHOLD)]
        yield Grid("Calibration and predictive values", header, rows, 1, f"{MEANING} {caption}")


def as_cells(metrics: Metrics) -> dict[str, str]:
    return {name: number(value) for name, value in metrics.items()}


def subgroup_grids(
    subgroups: Mapping[str, Any], kinds: Mapping[str, str], caption: str
) -> Iterator[Grid]:
    """Tabulate a summary's `subgroups`. `kinds` has the kind of each objective."""
    for column, by_label in subgroups.items():
        shown = [(label, *pair) for label, groups in by_label.items() for pair in groups.items()]
        more = [m for m in AT_A_THRESHOLD[:4] if any(m in figures for *_, figures in shown)]
        rows = []
        for label, group, figures in shown:
            metric = HEADLINE.get(kinds[label], "loss")
            values = (number(figures.get(name)) for name in (metric, *more))
            counted = f"{figures['rows']:,}"
            rows.append([label, group, metric_name(metric), counted, *values, FEW * figures["few"]])
        header = ["label", column, "measure", "test rows", "value", *map(metric_name, more), ""]
        yield Grid(f"Results by {column}", header, rows, 3, caption)
