"""The page of one run."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpareto.core.errors import listing
from fedpareto.core.settings.export import to_toml
from fedpareto.core.storage import read_json
from fedpareto.core.stored_settings import read_stored
from fedpareto.federation.evaluation import by_label
from fedpareto.server.checkpoint import saved_warnings
from fedpareto.server.folder import MODEL, SCORES, SUMMARY, TASK, RunFolder
from fedpareto.server.single import changes_in_loss
from fedpareto.server.summary import absences_in_words, summarise
from fedpareto.strategies.base import algorithm_of

from . import clients
from .analysis import analysis_page
from .calibration import as_cells, calibration_grid, subgroup_grids
from .cards import cards_of
from .drawing import MOST_POINTS, Series, curves, heat_map, over_rounds
from .feature_curves import feature_curves
from .gains import metric_name
from .methods import run_methods
from .outcome import (
    MODELS,
    Result,
    byte_size,
    delta_m_notes,
    figure_columns,
    headlines,
    number,
    privacy_notes,
    results,
    rule_notes,
    sentence,
)
from .page import COLOURS, Chart, Grid, Page
from .risk_groups import risk_group_charts
from .worth import read_worth, shared_model

History = Sequence[Mapping[str, Any]]
UNANSWERED = (
    'To learn whether it was worth it, a run needs baselines = ["constant", "alone"], and rows '
    "that the model has not seen. They are scored when it finishes."
)
_OF_SUBGROUPS = (
    "A site leaves out a group with too few rows, or too few of one class (data.min_count), so the "
    "groups may not add up to the whole. Small groups differ by chance."
)


def run_page(folder: Path) -> Page:
    history = RunFolder(folder).history()
    summary = read_json(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    if summary.get("rounds") != len(history):
        summary = summarise(read_stored(folder), history)
        summary["warnings"] = saved_warnings(RunFolder(folder))
    if read_stored(folder).analysis is not None:
        summary = {"analysis": {}} | summary
        return analysis_page(folder, summary, settings=shareable_settings(folder))
    if read_stored(folder).rounds:
        summary = algorithm_of(read_stored(folder)).summary() | summary
    stored = read_json(folder / TASK)
    objectives = [spec["name"] for spec in stored["task"]["objectives"]]
    last = read_json(folder / SCORES) if (folder / SCORES).exists() else {}
    scores, table = last.get("clients", {}), stored["task"].get("features") is not None
    top = headlines(results(summary), table=table)

    page = Page(f"run {folder.resolve().name}", sentence(summary, top), summary["warnings"])
    page.lead = absences_in_words(summary)
    page.worth = read_worth(folder, summary)
    if page.worth:
        page.notes = [sentence(summary)]
    elif "privacy" in summary:
        page.notes = list(privacy_notes(summary))
    elif table and summary["global"]:
        page.notes = [UNANSWERED]
    if read_stored(folder).subgroups and "privacy" in summary:
        page.notes.append("The results by subgroup stay at the sites, each in its own report.")
    page.notes += [*delta_m_notes(summary), *rule_notes(summary)]
    labelled = by_label(summary)
    top_by_label = headlines(results(labelled), table=table)
    # After a stop, the last evaluation may be of another model than the summary's.
    if last.get("round") == summary.get("kept_round", last.get("round")):
        drawn = last.get("curves", {})
        cards = cards_of(stored["task"]["objectives"], drawn, summary.get("thresholds", {}))
        page.cards = {"Right and wrong answers, at all sites together": cards}
        noisy = bool(summary.get("privacy", {}).get("epsilon"))
        page.charts = list(risk_group_charts(objectives, drawn, noisy=noisy))
    is_shared = not all(spec.get("unscaled") for spec in stored["task"]["objectives"])
    if is_shared and (folder / MODEL).exists() and read_stored(folder).model.is_additive:
        page.curves = feature_curves(folder)
    page.settings = shareable_settings(folder)
    page.charts += [
        *_losses(history),
        *_metrics(history, top),
        *_weights(history),
        *_stationarity(history),
        *clients.spread(scores, top_by_label),
        clients.holdings(stored["clients"], objectives),
        *clients.lambdas(Counter(summary.get("lambdas", {}).values())),
        *clients.absences(history),
        *_upload(history),
    ]
    if top:
        note = "Over honest clients. Pooled weighs by rows; the other three treat clients alike."
        if "privacy" in summary:
            note = "Over all sites' rows together."
        page.tables = [_grid("Results", top, note, folded=bool(page.worth))]
        page.appendix = [_grid("Every metric", list(results(summary)), "", folded=True)]
    by_site = read_stored(folder).data.folds == "sites"
    page.tables += _calibration(labelled, objectives, by_site=by_site) if table else ()
    kinds = {spec["name"]: spec["kind"] for spec in stored["task"]["objectives"]}
    page.tables += subgroup_grids(summary.get("subgroups", {}), kinds, _OF_SUBGROUPS)
    page.tables += _against_singles(summary)
    page.methods = run_methods(folder, summary)
    page.appendix.append(clients.table(stored["clients"], scores, top_by_label, history))
    return page


def rules_of(runs: Iterable[Path]) -> list[str]:
    """Say which weighting rules a study's runs had, each once."""
    summaries = (
        algorithm_of(read_stored(run)).summary() | read_json(run / SUMMARY) for run in runs
    )
    return list(dict.fromkeys(note for summary in summaries for note in rule_notes(summary)))


def shareable_settings(folder: Path) -> str:
    """Return a run's settings without the path of the folder that they were written in."""
    lines = to_toml(read_stored(folder)).splitlines()
    return "\n".join(line for line in lines if not line.startswith("base_dir ="))


def series_by_name(history: History, key: str) -> dict[str, Series]:
    named: dict[str, dict[int, float]] = {}
    for line in history:
        for name, value in line.get(key, {}).items():
            named.setdefault(name, {})[line["round"]] = value
    return dict(named)


def evaluated(history: History, result: Result, figure: str) -> Series:
    """Follow one figure of a result through the evaluations."""
    series = {}
    for line in history:
        by_metric = line.get(result.model, {}).get(result.objective, {}).get(result.split, {})
        if (value := by_metric.get(result.metric, {}).get(figure)) is not None:
            series[line["round"]] = value
    return series


def _calibration(
    summary: Mapping[str, Any], objectives: Sequence[str], *, by_site: bool
) -> Iterator[Grid]:
    """A site that takes no part has no personal model."""
    cells = {}
    for name in objectives:
        model = "global" if by_site else shared_model(summary, name)
        tested = summary[model].get(name, {}).get("test", {})
        cells[name] = as_cells({metric: figures["pooled"] for metric, figures in tested.items()})
    caption = "The figures are of all sites' test rows."
    if by_site:
        caption += " They are the global model's. The section on every metric has the worst site's."
    slopes = [
        f"{name} {own['slope']:.2f}" for name, own in summary.get("recalibration", {}).items()
    ]
    if slopes:
        caption += (
            " The model was recalibrated on these same sites, so only other sites can show that "
            f"this holds there. Its outputs were scaled by: {listing(slopes, 20)}."
        )
    return calibration_grid(cells, caption)


def _grid(title: str, shown: Sequence[Result], caption: str, *, folded: bool) -> Grid:
    columns = figure_columns(shown)
    rows = [
        [result.model, result.objective, result.measure, *result.cells(columns)] for result in shown
    ]
    return Grid(
        title, ["model", "objective", "metric", *columns.values()], rows, 3, caption, folded
    )


def _against_singles(summary: Mapping[str, Any]) -> Iterator[Grid]:
    rows = [
        [name, f"{own.split} loss", number(own.alone), number(own.together), f"{own.percent:+.1f}"]
        for name, own in changes_in_loss(summary).items()
    ]
    if rows:
        header = ["objective", "metric", "single", "together", "Δm%"]
        caption = "Each single model had the same clients, rounds and rates, and one objective."
        yield Grid("Against a model for each objective", header, rows, 2, caption)


def _losses(history: History) -> Iterator[Chart]:
    if named := series_by_name(history, "losses"):
        caption = "What the honest clients of each round measured before their first step."
        yield Chart("Training loss", caption, curves(named, "loss", log=True))


def _metrics(history: History, top: Sequence[Result]) -> Iterator[Chart]:
    top = [result for result in top if evaluated(history, result, "pooled")]
    for split, metric in dict.fromkeys((result.split, result.metric) for result in top):
        alike = [result for result in top if (result.split, result.metric) == (split, metric)]
        name = metric_name(metric)
        # Both models share a chart while each curve can still have its own colour.
        groups = (
            [alike]
            if len(alike) <= len(COLOURS)
            else [[r for r in alike if r.model == m] for m in MODELS]
        )
        for group in filter(None, groups):
            models = " and ".join(dict.fromkeys(result.model for result in group))
            named = {
                result.objective + f" ({result.model})" * (models not in MODELS): evaluated(
                    history, result, "pooled"
                )
                for result in group
            }
            caption = f"Of the {models} model{'s' * (models != 'global')}, pooled over clients."
            yield Chart(f"{split.capitalize()} {name}", caption, curves(named, name))


def _weights(history: History) -> Iterator[Chart]:
    named = series_by_name(history, "weights")
    objectives = list(named)
    if len(named) < 2:
        return
    if len(named) <= len(COLOURS):
        figure = curves(named, "weight")
        figure.axes[0].set_ylim(bottom=min(0, *(min(series.values()) for series in named.values())))
    else:
        table = np.array(
            [[line.get("weights", {}).get(name, 0) for line in history] for name in objectives]
        )
        stretches = np.array_split(table, min(len(history), MOST_POINTS), axis=1)
        means = np.column_stack([stretch.mean(1) for stretch in stretches])
        figure, axes = heat_map(means, objectives, "weight", (1, len(history)))
        over_rounds(axes, "")
    yield Chart("Weights", "How much each objective counted in the server's step.", figure)


def _stationarity(history: History) -> Iterator[Chart]:
    keys = {"from the updates": "stationarity", "from full gradients": "true_stationarity"}
    named = {
        name: series
        for name, key in keys.items()
        if (series := {line["round"]: line[key] for line in history if key in line})
    }
    if named:
        caption = "The least squared norm of a mix of the gradients; at 0, no step serves all."
        yield Chart("Stationarity", caption, curves(named, "squared norm", log=True))


def _upload(history: History) -> Iterator[Chart]:
    if totals := list(itertools.accumulate(line["upload_bytes"] for line in history)):
        series = {line["round"]: total / 1e6 for line, total in zip(history, totals, strict=True)}
        caption = f"The clients sent {byte_size(totals[-1])} of updates in all."
        if not any("missed" in line for line in history):
            caption += " Nobody missed a round."
        yield Chart("Bytes sent", caption, curves({"": series}, "MB so far"))
