"""The page of an evaluation, and the tables that it shares with the terminal."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from fedpareto.core.errors import listing
from fedpareto.core.storage import read_json
from fedpareto.objectives.gains import HEADLINE

from .calibration import FEW, calibration_grid
from .cards import MOST_CARDS, ScoreCard, has_a_card
from .gains import MEANINGS, metric_name
from .outcome import number
from .page import Grid, Page
from .risk_groups import risk_group_chart

EVALUATION, KIND = "evaluation.json", "fedpareto evaluation"
MOST_FEATURES = 12

Figures = Mapping[str, Any]


def evaluation_page(folder: Path) -> Page:
    found = read_json(folder / EVALUATION)
    objectives, by = found["objectives"], found["by"]
    page = Page(f"evaluation of {found['file']}", sentence(found), found["warnings"])
    page.methods = found.get("methods", "")
    results, *by_subgroup = tables(found)
    cells = {
        name: {metric: _estimate(own) for metric, own in figures["scores"].items()}
        for name, figures in objectives.items()
    }
    page.tables = [results, *calibration_grid(cells), *by_subgroup]
    page.cards["Right and wrong answers"] = list(_cards(objectives))
    for name, figures in objectives.items():
        parts = {group: figures | part for group, part in figures["groups"].items()}
        page.cards[f"{name}, by {by}"] = list(_cards(parts))
        if "risk_groups" in figures["curves"]:
            page.charts.append(risk_group_chart(name, figures["curves"]))
        if drops := figures.get("importance"):
            title = f"{name}: fall in {metric_name(HEADLINE[figures['kind']])}"
            title += f" ({FEW})" * figures["few"]
            page.bars[title] = dict(islice(drops.items(), MOST_FEATURES))
    every = [
        [name, metric_name(metric), _estimate(estimate)]
        for name, figures in objectives.items()
        for metric, estimate in figures["scores"].items()
    ]
    page.appendix = [Grid("Every metric", ["label", "measure", _VALUE], every, 2)]
    return page


def sentence(found: Figures) -> str:
    scores = [
        f"{metric_name(metric)} {number(figures['scores'][metric]['value'])} on {name}"
        for name, figures in found["objectives"].items()
        if (metric := HEADLINE[figures["kind"]]) in figures["scores"]
    ]
    outcome = f"has {listing(scores, 4)}" if scores else "has no AUC, R² or concordance"
    return f"On {found['file']}, {found['model']} {outcome}."


def tables(found: Figures, *, brief: bool = False) -> Iterator[Grid]:
    """The results, whole and by subgroup. Brief ones fit a terminal."""
    objectives, titles = found["objectives"], ["measure", "rows", _VALUE, *_MORE * (not brief), ""]
    metrics = {HEADLINE[figures["kind"]] for figures in objectives.values()}
    caption = " ".join(text for metric, text in MEANINGS.items() if metric in metrics)
    caption += " A calibrated model's mean prediction is near the observed mean."
    rows = [[name, *_cells(figures, brief)] for name, figures in objectives.items()]
    yield Grid("Results", ["label", *titles], rows, 2, caption)
    if rows := [
        [name, group, *_cells(figures | part, brief)]
        for name, figures in objectives.items()
        for group, part in figures["groups"].items()
    ]:
        caption = "Where two groups' intervals overlap, their difference may be chance."
        yield Grid(f"Results by {found['by']}", ["label", found["by"], *titles], rows, 3, caption)


_VALUE = "value (95% interval)"
_MORE = ("sensitivity", "specificity", "mean prediction", "observed")


def _cells(figures: Figures, brief: bool) -> list[str]:
    metric, scores = HEADLINE[figures["kind"]], figures["scores"]
    rates = (scores.get(name, {}).get("value") for name in _MORE[:2])
    more = () if brief else (*rates, figures.get("predicted"), figures.get("observed"))
    return [
        metric_name(metric),
        f"{figures['curves']['rows']:,}",
        _estimate(scores.get(metric)),
        *map(number, more),
        FEW * figures["few"],
    ]


def _estimate(found: Mapping[str, float] | None) -> str:
    if found is None:
        return "-"
    return f"{number(found['value'])} ({number(found['low'])} to {number(found['high'])})"


def _cards(named: Mapping[str, Figures]) -> Iterator[ScoreCard]:
    for title, figures in islice(named.items(), MOST_CARDS):
        if has_a_card(figures["curves"]):
            title += f" ({FEW})" * figures["few"]
            yield ScoreCard(title, figures["classes"], figures["curves"], figures["threshold"])
