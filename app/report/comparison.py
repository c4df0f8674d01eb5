"""The page of a comparison."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedpareto.objectives.gains import HEADLINE
from fedpareto.objectives.scores import ERRORS
from fedpareto.server.folder import RunFolder

from .drawing import Series, legend, over_rounds, thinned
from .gains import metric_name
from .methods import study_methods
from .outcome import MODELS, Result, number
from .page import COLOURS, Chart, Grid, Page, canvas
from .run import History, evaluated, rules_of, series_by_name, shareable_settings
from .tabulation import Cell, further_tables, read_cells, table_of

DASHES, MARKERS = ("-", "--", ":", "-."), "os^DvP"


@dataclass(frozen=True)
class _Entry:
    """One model of one setting, with its results for the comparison's commonest metric."""

    label: str
    histories: list[History]
    results: list[Result]

    def figure(self, name: str) -> float:
        return float(np.mean([result.figures[name] for result in self.results]))


def comparison_page(folder: Path) -> Page:
    cells = read_cells(folder)
    header, rows = table_of(cells)
    note = "The mean and standard deviation over honest clients, each averaged over the seeds."
    summaries = {path: summary for cell in cells for path, summary in cell.summaries.items()}
    warnings = list(
        dict.fromkeys(text for summary in summaries.values() for text in summary["warnings"])
    )
    if diverged := sum(cell.diverged for cell in cells):
        warnings.insert(0, f"{diverged} runs diverged, and are left out of the figures.")
    page = Page(f"comparison {folder.resolve().name}", "No run has finished.", warnings[:20])
    page.tables = [Grid("Results", header, rows, len(header) - 3, note), *_further_tables(cells)]
    page.notes = rules_of(next(iter(cell.summaries)) for cell in cells if cell.summaries)
    page.methods = study_methods(run for cell in cells for run in cell.summaries)
    tops = Counter((result.split, result.metric) for cell in cells for result in cell.telling())
    if not tops:
        return page
    [((split, metric), _)] = tops.most_common(1)
    histories: list[list[History]] = [
        [RunFolder(path).history() for path in cell.summaries] for cell in cells
    ]
    entries = list(_entries(cells, histories, split, metric))
    spread = [e for e in entries if all(r.figures["std"] is not None for r in e.results)]
    lowest = all(r.figures["worst"] >= r.figures["mean"] for e in spread for r in e.results)
    if not spread:  # in a private run, each site keeps its own scores
        lowest = metric in ERRORS
    best = (min if lowest and metric not in HEADLINE.values() else max)(
        entries, key=lambda e: e.figure("mean")
    )
    metric = metric_name(metric)
    fairness = ""
    if fairest := min(spread, key=lambda entry: entry.figure("std"), default=None):
        least = number(fairest.figure("std"))
        fairness = f"; the least spread over clients is {least}, from {fairest.label}"
    page.sentence = (
        f"Over {len(summaries)} runs, the best mean {split} {metric} is "
        f"{number(best.figure('mean'))}, from {best.label}{fairness}."
    )
    losses = {
        cell.label: [_mean(list(series_by_name(history, "losses").values())) for history in seeds]
        for cell, seeds in zip(cells, histories, strict=True)
        if any("losses" in line for history in seeds for line in history)
    }
    scores = {
        entry.label: [
            _mean([evaluated(h, result, "mean") for result in entry.results])
            for h in entry.histories
        ]
        for entry in entries
    }
    page.charts = [
        *([_bands("Training loss", "loss", losses, log=True)] if losses else []),
        _bands(f"{split.capitalize()} {metric}", metric, scores, log=False),
        *([_fairness(spread, metric)] if spread else []),
    ]
    page.settings = "# The first run's settings.\n" + shareable_settings(next(iter(summaries)))
    return page


def _further_tables(cells: Sequence[Cell]) -> Iterator[Grid]:
    for title, header, rows in further_tables(cells):
        yield Grid(title, header, rows, len(header) - 1)


def _entries(
    cells: Sequence[Cell], histories: Sequence[list[History]], split: str, metric: str
) -> Iterator[_Entry]:
    for cell, seeds in zip(cells, histories, strict=True):
        alike = [r for r in cell.telling() if (r.split, r.metric) == (split, metric)]
        for model in MODELS:
            if chosen := [result for result in alike if result.model == model]:
                yield _Entry(cell.label + " (personal)" * (model == "personal"), seeds, chosen)


def _mean(several: Sequence[Series], how: Callable[[list[float]], float] = np.mean) -> Series:
    rounds = sorted({round for series in several for round in series})
    return {r: float(how([series[r] for series in several if r in series])) for r in rounds}


def _height(count: int) -> float:
    return max(3.6, 0.5 + 0.19 * count)


def _bands(title: str, label: str, named: dict[str, list[Series]], *, log: bool) -> Chart:
    figure, axes = canvas(wide=len(named) > len(COLOURS), height=_height(len(named)))
    lines, values = [], []
    for at, seeds in enumerate(named.values()):
        colour, dash = COLOURS[at % len(COLOURS)], DASHES[at // len(COLOURS) % len(DASHES)]
        rounds, middle = thinned(_mean(seeds))
        lines += axes.plot(
            rounds, middle, dash, color=colour, marker="." if len(rounds) < 30 else ""
        )
        low, high = (thinned(_mean(seeds, how))[1] for how in (min, max))
        axes.fill_between(rounds, low, high, color=colour, alpha=0.15, linewidth=0)
        values += list(middle)
    legend(figure, lines, list(named))
    over_rounds(axes, label, values * log)
    return Chart(title, "The mean over objectives and clients; the band spans the seeds.", figure)


def _fairness(entries: Sequence[_Entry], metric: str) -> Chart:
    figure, axes = canvas(wide=len(entries) > len(COLOURS), height=_height(len(entries)))
    dots = [
        axes.scatter(
            entry.figure("std"),
            entry.figure("mean"),
            45,
            color=COLOURS[at % len(COLOURS)],
            marker=MARKERS[at // len(COLOURS) % len(MARKERS)],
        )
        for at, entry in enumerate(entries)
    ]
    legend(figure, dots, [entry.label for entry in entries])
    axes.set(xlabel="standard deviation over clients", ylabel=f"mean {metric}")
    return Chart(
        f"{metric[:1].upper()}{metric[1:]} against fairness", "Further left is fairer.", figure
    )
