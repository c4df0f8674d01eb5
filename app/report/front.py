"""The page of a front."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedpareto.core.storage import read_json
from fedpareto.privacy.words import in_words
from fedpareto.server.folder import SUMMARY
from fedpareto.strategies.starvation import is_about_starvation

from .drawing import legend, name_ticks, short
from .front_control import stops_of
from .methods import study_methods
from .outcome import number
from .page import COLOURS, Chart, Grid, Page, canvas
from .run import rules_of, shareable_settings

FRONT = "front.json"
NOISY = (
    "These are test losses with noise. So chance may decide which points are dominated, and the "
    "hypervolume. Each point's own report has its intervals."
)
FEW_OBJECTIVES, FEW_POINTS = 4, 25


def table_of(front: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows that the screen and the report show."""
    names = list(front["ideal"])
    few = len(names) <= FEW_OBJECTIVES
    rows = []
    for point in front["points"]:
        preference, losses = point["preference"], list(point["losses"].values())
        if few:
            wish = " / ".join(f"{share:.2f}" for share in preference.values())
        else:
            first = max(preference, key=preference.get)
            even = len(set(preference.values())) == 1
            wish = "even" if even else f"{preference[first]:.2f} on {first}"
            losses = [np.mean(losses), max(losses)]
        rows.append(
            [Path(point["run"]).name, wish, *map(number, losses), "yes" * point["dominated"]]
        )
    titles = [f"{name} loss" for name in (names if few else ["mean", "highest"])]
    return ["run", "preference", *titles, "dominated"], rows


def front_page(folder: Path) -> Page:
    front = read_json(folder / FRONT)
    page = Page(f"front {folder.resolve().name}", "The sweep has not finished.")
    if not (points := front["points"]):
        return page
    optimal = sum(not point["dominated"] for point in points)
    page.sentence = f"{optimal} of {len(points)} points are not dominated"
    if front["hypervolume"] is not None:
        corner = ", ".join(map(number, front["reference"].values()))
        page.sentence += f", with a hypervolume of {front['hypervolume']:.3g} against ({corner})"
    page.sentence += "."
    runs = sorted(file.parent for file in folder.glob(f"point-*/{SUMMARY}"))
    warnings = (text for run in runs for text in read_json(run / SUMMARY)["warnings"])
    page.warnings = [text for text in dict.fromkeys(warnings) if not is_about_starvation(text)][:20]
    page.notes = rules_of(runs[:1])
    page.methods = study_methods(runs)
    if front.get("one_run"):
        page.notes.append(
            "One run learnt the whole front, so `pick` takes any other preference too."
        )
    privacy = read_json(runs[0] / SUMMARY).get("privacy") if runs else None
    page.notes += [" ".join(in_words(privacy))] if privacy else []
    page.notes += [NOISY] * (front.get("split") == "test")
    page.stops = stops_of(folder, front)
    page.charts = [_plane(front) if len(front["ideal"]) == 2 else _parallel(front)]
    note = f"Each figure is a {_losses_in_words(front)}. Each point is a run folder."
    page.appendix = [Grid("Points", *table_of(front), text_columns=2, caption=note)]
    page.settings = "# The first point's settings.\n" + shareable_settings(runs[0]) if runs else ""
    return page


def _losses_in_words(front: Mapping[str, Any]) -> str:
    return "noisy test loss" if front.get("split") == "test" else "training loss"


def _plane(front: Mapping[str, Any]) -> Chart:
    figure, axes = canvas(wide=True, height=5)
    marks = {}
    for label, dominated, colour in (
        ("not dominated", False, COLOURS[0]),
        ("dominated", True, "#aaaaaa"),
    ):
        places = [
            tuple(p["losses"].values()) for p in front["points"] if p["dominated"] == dominated
        ]
        if places:
            x, y = zip(*sorted(places), strict=True)
            [marks[label]] = axes.plot(
                x, y, "o" if dominated else "o-", color=colour, linewidth=0.8
            )
    for label, marker, colour in (("ideal", "*", COLOURS[2]), ("nadir", "x", COLOURS[1])):
        [marks[label]] = axes.plot(*front[label].values(), marker, color=colour, markersize=9)
    for point in front["points"][:FEW_POINTS]:
        place, tag = tuple(point["losses"].values()), point["run"].rpartition("-")[2]
        axes.annotate(tag, place, (5, 5), textcoords="offset points", fontsize=8)
    first, second = (f"{short(name)} loss" for name in front["ideal"])
    axes.set(xlabel=first, ylabel=second)
    legend(figure, list(marks.values()), list(marks))
    return Chart("The front", "Each dot is a trained model, numbered as its run folder.", figure)


def _parallel(front: Mapping[str, Any]) -> Chart:
    names = list(front["ideal"])
    figure, axes = canvas(wide=True, height=5)
    lines = {}
    for at, point in enumerate(front["points"]):
        colour = "#bbbbbb" if point["dominated"] else COLOURS[at % len(COLOURS)]
        style = ".-" if at < len(COLOURS) else ".--"
        [lines[Path(point["run"]).name]] = axes.plot(
            list(point["losses"].values()), style, color=colour
        )
    name_ticks(axes.xaxis, names)
    axes.tick_params("x", labelrotation=90 if len(names) > 8 else 0)
    axes.set_ylabel(_losses_in_words(front))
    if len(lines) <= FEW_POINTS:
        legend(figure, list(lines.values()), list(lines))
    return Chart("The front", "Each line is a trained model; dominated ones are grey.", figure)
