"""An analysis for people: its three CSV files, its page with forest plots, and its terminal."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from matplotlib.ticker import NullFormatter

from fedpareto.core.errors import listing, printable
from fedpareto.core.storage import read_json
from fedpareto.predicting.spreadsheets import write_csv
from fedpareto.privacy.words import in_words
from fedpareto.server.folder import SUMMARY

from .drawing import legend, short
from .methods import analysis_methods
from .page import COLOURS, Chart, Grid, Page, canvas
from .terminal import say, show_table

EFFECTS = ("objective", "term", "measure", "estimate", "low", "high", "p", "rows", "events")
SURVIVAL = ("objective", "group", "time", "at_risk", "survival", "low", "high")
Effect = Mapping[str, Any]
_EXACT = (
    "A dash hides a cell of too few people (data.min_count), or one from which such a cell would "
    "follow. For the same reason, a rare value is counted with another."
)
_NOISY = (
    "Each figure has noise, and a dash stands for one that the noise hides. A number's far values "
    "are cut, so the mean and the spread of a skewed one come out too low."
)


def write_tables(folder: Path) -> None:
    """Write the CSV files of a run, if it is an analysis."""
    results = read_json(folder / SUMMARY).get("analysis") if (folder / SUMMARY).exists() else None
    if results is None:
        return
    if "cohort" in results:
        write_csv(folder / "cohort.csv", results["cohort"])
    if "effects" in results or "without_figures" in results:
        write_csv(folder / "effects.csv", _rows(EFFECTS, results.get("effects", [])))
    if "survival" in results:
        write_csv(folder / "survival.csv", _rows(SURVIVAL, results["survival"]))


def analysis_page(folder: Path, summary: Mapping[str, Any], *, settings: str) -> Page:
    results = summary["analysis"]
    page = Page(f"analysis {folder.absolute().name}", _sentence(results), summary["warnings"])
    privacy = summary.get("privacy")
    page.notes = [" ".join(in_words(privacy))] if privacy else []
    is_noisy = bool(privacy and privacy["epsilon"])
    for label, effects in _by_label(results):
        caption = f"{_counts(effects[0], privacy)} {_references(results)}"
        page.tables.append(Grid(f"Effects on {label}", *_table(effects), caption=caption))
        page.charts.append(_forest(label, effects))
    if "cohort" in results:
        header, *rows = results["cohort"]
        page.tables += _cohort_grids(header, rows, _NOISY if is_noisy else _EXACT)
    for label, points in groupby(results.get("survival", []), itemgetter("objective")):
        page.charts.append(_survival(label, list(points)))
    page.settings = settings
    page.methods = analysis_methods(folder, summary)
    return page


def show_analysis(folder: Path, summary: Mapping[str, Any]) -> None:
    results = summary["analysis"]
    privacy = summary.get("privacy")
    for label, effects in _by_label(results):
        say(printable(f"\n{label}: {_counts(effects[0], privacy)}"))
        show_table(*_table(effects))
    say(printable(f"{_sentence(results)} {_references(results)}", 5000))
    if privacy:
        say(printable(" ".join(in_words(privacy)), 5000))
    files = [f"{key}.csv" for key in ("cohort", "effects", "survival")]
    say(f"The tables are in {folder}: {listing(own for own in files if (folder / own).exists())}.")


def _rows(header: Sequence[str], records: Sequence[Effect]) -> list[Sequence[object]]:
    return [header, *([record[key] for key in header] for record in records)]


def _by_label(results: Mapping[str, Any]) -> Iterator[tuple[str, list[Effect]]]:
    for label, effects in groupby(results.get("effects", []), itemgetter("objective")):
        yield label, list(effects)


def _sentence(results: Mapping[str, Any]) -> str:
    fitted = [label for label, _ in _by_label(results)]
    lacking = list(results.get("without_figures", ()))
    if not fitted and not lacking:
        return "The analysis has not finished."
    parts = [f"The analysis has effects for {listing(fitted, 20) or 'no label'}."]
    return " ".join(parts + [f"It has none for {listing(lacking, 20)}."] * bool(lacking))


def _counts(effect: Effect, privacy: Mapping[str, Any] | None) -> str:
    unit = privacy.get("unit") if privacy else None
    about = "about " * bool(unit)
    rows = "complete rows" if unit in (None, "row") else "people with complete rows"
    events = "" if effect["events"] is None else f", with {about}{effect['events']:,} events"
    return f"The fit has {about}{effect['rows']:,} {rows}{events}."


def _references(results: Mapping[str, Any]) -> str:
    references = [f"{column}={value}" for column, value in results.get("references", {}).items()]
    against = f" The reference categories are {listing(references, 100)}." * bool(references)
    return f"Each effect is adjusted for the other terms and the site, and is per unit.{against}"


def _table(effects: Sequence[Effect]) -> tuple[list[str], list[list[str]]]:
    rows = []
    for own in effects:
        estimate, low, high = (f"{own[key]:#.4g}" for key in ("estimate", "low", "high"))
        p = "<0.001" if own["p"] < 0.001 else f"{own['p']:.3f}"
        rows.append([own["term"], estimate, f"{low} to {high}", p])
    return ["term", effects[0]["measure"], "95% interval", "p"], rows


def _cohort_grids(header: list[str], rows: list[list[str]], caption: str) -> Iterator[Grid]:
    """Put three groups beside the column of all rows, so that a table fits a narrow page."""
    for start in range(3, max(len(header), 4), 3):
        places = [0, 1, 2, *range(start, min(start + 3, len(header)))]
        shown = [[row[at] for at in places] for row in rows]
        title = "The cohort" + ", continued" * (start > 3)
        yield Grid(title, [header[at] for at in places], shown, 2, caption, folded=start > 3)


def _forest(label: str, effects: Sequence[Effect]) -> Chart:
    measure = effects[0]["measure"]
    figure, axes = canvas(height=0.9 + 0.24 * len(effects))
    places = range(len(effects))
    lows, highs, estimates = ([own[key] for own in effects] for key in ("low", "high", "estimate"))
    axes.hlines(places, lows, highs, color=COLOURS[0])
    axes.plot(estimates, places, "s", color=COLOURS[0], markersize=4)
    axes.axvline(0 if measure == "difference" else 1, color="#888888", linewidth=1)
    axes.set_yticks(places, [short(own["term"]) for own in effects])
    axes.set(xlabel=measure, ylim=(len(effects) - 0.5, -0.5))
    if measure != "difference":
        axes.set_xscale("log", base=2)
        axes.set_xlim(max(min(*lows, 0.5) / 1.1, 1e-6), min(max(*highs, 2) * 1.1, 1e6))
        axes.xaxis.set_major_formatter("{x:.3g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    return Chart(f"Effects on {label}", f"Each {measure}, with its 95% interval.", figure)


def _survival(label: str, points: Sequence[Effect]) -> Chart:
    figure, axes = canvas()
    lines, names = [], []
    for group, own in groupby(points, itemgetter("group")):
        start = {"time": 0, "survival": 1, "low": 1, "high": 1}
        curve = [start, *own]
        times, survival, low, high = ([point[key] for point in curve] for key in start)
        [line] = axes.step(times, survival, where="post")
        axes.fill_between(times, low, high, step="post", color=line.get_color(), alpha=0.15)
        lines.append(line)
        names.append(group)
    axes.set(xlabel="time", ylabel="share without the event", ylim=(0, 1))
    legend(figure, lines, names)
    return Chart(
        f"Survival: {label}", "Kaplan and Meier's estimate, with its 95% interval.", figure
    )
