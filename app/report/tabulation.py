"""A comparison's runs, averaged over seeds."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedpareto.core.settings.overrides import parse_value
from fedpareto.core.storage import read_json
from fedpareto.server.folder import SUMMARY, TASK

from .outcome import MODELS, Result, headlines, number, results

COMPARISON = "comparison.json"
FIGURES = ("mean", "std", "worst", "pooled", "seed_std")
MOST_OBJECTIVES = 4


@dataclass(frozen=True)
class Cell:
    """One setting of the grid, with the runs that have finished.

    `tuned` has a tuned key's chosen value for each seed.
    """

    settings: dict[str, str]
    summaries: dict[Path, dict[str, Any]]
    diverged: int
    table: bool
    tuned: dict[str, list[str]]

    @property
    def delta_m(self) -> float | None:
        """The mean over the seeds, if each has the baseline "single"."""
        found = [summary.get("delta_m") for summary in self.summaries.values()]
        known = [percent for percent in found if percent is not None]
        return statistics.fmean(known) if known and known == found else None

    @property
    def label(self) -> str:
        parts = (_words(key, parse_value(text)) for key, text in self.settings.items())
        return ", ".join(parts) or "the experiment"

    def results(self, least_seeds: int = 1) -> list[Result]:
        """Average each figure over the seeds. `seed_std` is how much the mean varies among them."""
        alike: dict[tuple[str, ...], list[Result]] = {}
        for summary in self.summaries.values():
            for result in results(summary):
                alike.setdefault(
                    (result.model, result.objective, result.split, result.metric), []
                ).append(result)
        averaged = []
        for group in (group for group in alike.values() if len(group) >= least_seeds):
            means = [
                result.figures["mean"] for result in group if result.figures["mean"] is not None
            ]
            spread = statistics.stdev(means) if means[1:] else None
            averaged.append(replace(group[0], figures=_mean_figures(group) | {"seed_std": spread}))
        return averaged

    def telling(self) -> list[Result]:
        """Pick among the metrics that every seed has."""
        common = (r for r in self.results(len(self.summaries)) if r.figures["mean"] is not None)
        return headlines(common, table=self.table)

    def headlines(self) -> list[Result]:
        """The telling results; many objectives with one metric are folded into their mean."""
        telling, folded = self.telling(), []
        for model in MODELS:
            group = [result for result in telling if result.model == model]
            if len(group) > MOST_OBJECTIVES and len({result.metric for result in group}) == 1:
                name = f"mean of {len(group)}"
                group = [replace(group[0], objective=name, figures=_mean_figures(group))]
            folded += group
        return folded


def read_cells(folder: Path) -> list[Cell]:
    cells = []
    for cell in read_json(folder / COMPARISON)["cells"]:
        paths = [folder / run for run in cell["runs"]]
        ended = {path: read_json(path / SUMMARY) for path in paths if (path / SUMMARY).exists()}
        finished = {
            path: summary for path, summary in ended.items() if summary["status"] == "finished"
        }
        diverged = sum(summary["status"] == "diverged" for summary in ended.values())
        table = any(map(on_tables, list(finished)[:1]))
        cells.append(Cell(cell["settings"], finished, diverged, table, cell.get("tuned", {})))
    return cells


def on_tables(run: Path) -> bool:
    return read_json(run / TASK)["task"].get("features") is not None


def table_of(cells: Sequence[Cell]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows that the screen and the report show."""
    rows = []
    for cell in cells:
        values = [_words("", parse_value(text)) for text in cell.settings.values()]
        seeds = f"{len(cell.summaries)}" + (f" ({cell.diverged} diverged)" if cell.diverged else "")
        for result in cell.headlines():
            mean, std, worst = (
                number(result.figures[figure]) for figure in ("mean", "std", "worst")
            )
            what = [result.model, result.objective, result.measure]
            rows.append([*values, *what, mean if std == "-" else f"{mean} ({std})", worst, seeds])
        if not cell.summaries:
            rows.append([*values, *"-----", seeds])
    titles = ["model", "objective", "metric", "mean (std)", "worst client", "seeds"]
    return [*cells[0].settings, *titles], rows


def further_tables(cells: Sequence[Cell]) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yield the title, the header and the rows of each table that has one figure for a setting."""
    changes = [[cell.label, f"{cell.delta_m:+.1f}"] for cell in cells if cell.delta_m is not None]
    if changes:
        yield "Against a model for each objective", ["setting", "Δm%"], changes
    for key in cells[0].tuned:
        rows = [[cell.label, ", ".join(cell.tuned[key])] for cell in cells]
        yield "Chosen on validation rows", ["setting", f"{key}, for each seed"], rows


def _words(key: str, value: object) -> str:
    """A word speaks for itself; any other value needs its key."""
    if isinstance(value, dict):
        return " ".join(_words(name, item) for name, item in value.items())
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if isinstance(value, str) else f"{key.rpartition('.')[2]} {text}".lstrip()


def _mean_figures(group: Sequence[Result]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {}
    for figure in group[0].figures:
        values = [result.figures[figure] for result in group if result.figures[figure] is not None]
        figures[figure] = statistics.fmean(values) if values else None
    return figures
