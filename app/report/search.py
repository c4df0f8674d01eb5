"""The page of a search."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpareto.core.storage import read_json

from .drawing import legend, short
from .methods import study_methods
from .outcome import number
from .page import COLOURS, Chart, Grid, Page, canvas
from .run import rules_of, shareable_settings

SEARCH = "search.json"
FEW_OBJECTIVES = 4


def table_of(search: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows that the screen and the report show."""
    trials = search["trials"]
    names = next((list(trial["losses"]) for trial in trials if trial["losses"]), [])
    few = len(names) <= FEW_OBJECTIVES
    titles = [f"{name} loss" for name in (names if few else ["mean", "highest"])]
    rows = []
    for trial in trials:
        losses = list((trial["losses"] or {}).values())
        if losses and not few:
            losses = [statistics.fmean(losses), max(losses)]
        figures = list(map(number, losses)) or ["-"] * len(titles)
        settings = [
            f"{own:.4g}" if isinstance(own, float) else str(own)
            for own in trial["settings"].values()
        ]
        verdict = "yes" * trial["dominated"] if losses else trial["status"]
        rows.append([Path(trial["run"]).name, *settings, *figures, verdict])
    return ["run", *search["space"], *titles, "dominated"], rows


def search_page(folder: Path) -> Page:
    search = read_json(folder / SEARCH)
    page = Page(f"search {folder.resolve().name}", "No trial has finished.")
    finished = [trial for trial in search["trials"] if trial["losses"]]
    if not finished:
        return page
    best = sum(not trial["dominated"] for trial in finished)
    page.sentence = f"{best} of {len(search['trials'])} trials are not dominated."
    runs = [folder / Path(trial["run"]).name for trial in finished]
    page.notes = rules_of(runs)
    page.methods = study_methods(runs)
    note = "Validation losses. Choose by these, and then read that one run's test figures."
    page.tables = [Grid("Trials", *table_of(search), 1 + len(search["space"]), note)]
    if len(finished[0]["losses"]) == 2:
        page.charts = [_plane(finished)]
    page.settings = "# The first trial's settings.\n" + shareable_settings(runs[0])
    return page


def _plane(trials: list[dict[str, Any]]) -> Chart:
    figure, axes = canvas(wide=True, height=5)
    marks = {}
    for trial in trials:
        place = tuple(trial["losses"].values())
        label, colour = (
            ("dominated", "#aaaaaa") if trial["dominated"] else ("not dominated", COLOURS[0])
        )
        [marks[label]] = axes.plot(*place, "o", color=colour)
        if not trial["dominated"]:
            tag = trial["run"].rpartition("-")[2]
            axes.annotate(tag, place, (5, 5), textcoords="offset points", fontsize=8)
    first, second = (f"{short(name)} validation loss" for name in trials[0]["losses"])
    axes.set(xlabel=first, ylabel=second)
    legend(figure, list(marks.values()), list(marks))
    return Chart("The trials", "Each dot is a run, numbered as its folder.", figure)
