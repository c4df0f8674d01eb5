"""A site's own view: the page of one of its runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpareto.client.audit import AuditLog
from fedpareto.client.disclosure import disclose
from fedpareto.client.home import RUNS
from fedpareto.core.errors import listing, printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import WorkPlan
from fedpareto.core.storage import read_json
from fedpareto.objectives.doubts import doubts_in_words
from fedpareto.objectives.gains import HEADLINE
from fedpareto.privacy import journal
from fedpareto.privacy.guarantee import guarantee_of
from fedpareto.privacy.words import in_words
from fedpareto.training.state import MODEL, SCORES, StateFolder

from .calibration import as_cells, calibration_grid, subgroup_grids
from .cards import cards_of, model_in_use
from .feature_curves import feature_curves
from .gains import MEANINGS, Finding, finding_of, gain_text, metric_name
from .methods import site_methods
from .outcome import byte_size, number
from .page import Grid, Page
from .risk_groups import risk_group_charts
from .site_runs import bytes_in, sent_among
from .terminal import say, show_table

MODELS = {"global": "global", "personal": "personal", "alone": "alone", "constant": "constant"}


def site_page(folder: Path) -> Page:
    record = StateFolder(folder, "").record()
    assert record is not None
    home = folder.resolve().parents[1] if folder.resolve().parent.name == RUNS else folder
    audit = AuditLog(home)
    lines = [line for line in audit.lines() if line["run"] == record["run"]]
    sent = sent_among(lines)
    results = read_json(folder / SCORES) if (folder / SCORES).exists() else {}
    total = f"{len(sent):,} messages left this site, with {byte_size(bytes_in(sent))} in all."
    page = Page(f"{record['name']} in run {record['run']}", f"{_verdict(results)} {total}")
    page.warnings = list(dict.fromkeys(line["refused"] for line in lines if "refused" in line))
    page.warnings += [*audit.warnings, *doubts_in_words(record.get("doubts", {}))]
    if results:
        _add_results(page, record, results)
    job = ClientJob.decode(record["settings"], WorkPlan.model_validate(record["work"]))
    figures = None
    if job.private:
        simulated = not (folder / journal.FOLDER).exists()
        shipped = any(line.get("code_from_server") for line in lines)
        figures = guarantee_of(job, simulated=simulated, code_from_server=shipped)
        page.notes = [" ".join(in_words(figures))]
    is_shared = not all(spec.get("unscaled") for spec in record["task"]["objectives"])
    has_curves = is_shared or (job.personal and record.get("held"))
    if job.analysis is not None:
        page.sentence = f"This run is an analysis, and the server has its tables. {total}"
    elif job.model.is_additive and has_curves and (folder / MODEL).exists():
        page.curves = feature_curves(folder)
    did = Grid("What the job did here", [""], [[text] for text in disclose(job)])
    page.appendix = [_sent(sent, job), did, *([_every_metric(results)] if results else [])]
    page.methods = "" if job.analysis else site_methods(folder, record, figures)
    return page


def _add_results(page: Page, record: Mapping[str, Any], results: Mapping[str, Any]) -> None:
    specs = record["task"]["objectives"]
    kinds = {spec["name"]: spec["kind"] for spec in specs}
    curves = results.get("curves", {})
    tested = {
        name: results["scores"].get(model_in_use(curves, name), {}).get(name, {}).get("test", {})
        for name in kinds
    }
    page.tables = [
        _results(record, results),
        *calibration_grid({name: as_cells(own) for name, own in tested.items()}),
        *subgroup_grids(results.get("subgroups", {}), kinds, "These figures stay at this site."),
    ]
    page.cards["Right and wrong answers"] = cards_of(specs, curves, record.get("thresholds", {}))
    page.charts = list(risk_group_charts(kinds, curves))


def show_own_results(folder: Path) -> None:
    """Print what a site's page says first. In a private run, nobody else has these figures."""
    record = StateFolder(folder, "").record()
    assert record is not None
    if not (folder / SCORES).exists():
        return
    results = read_json(folder / SCORES)
    table = _results(record, results)
    say(printable(_verdict(results), 5000))
    show_table(table.header, table.rows, text_columns=table.text_columns)


def _verdict(results: Mapping[str, Any]) -> str:
    if not results:
        return "No results of this run are stored here."
    findings: dict[Finding, list[str]] = {}
    for label, gain in results["gains"].items():
        findings.setdefault(finding_of(gain), []).append(label)
    words = {Finding.BETTER: "better than", Finding.WORSE: "worse than"}
    clear = [
        f"{words[f]} training alone for {listing(findings[f])}" for f in words if f in findings
    ]
    if clear:
        return f"On this site's test rows, the run's model is {', and '.join(clear)}."
    if findings:
        return "This site's test rows show no clear difference from training alone."
    return "The run has finished."


def _results(record: Mapping[str, Any], results: Mapping[str, Any]) -> Grid:
    scores, rows, metrics = results["scores"], [], set()
    models = [model for model in MODELS if model in scores]
    for spec in record["task"]["objectives"]:
        label, metric = spec["name"], HEADLINE.get(spec["kind"], "loss")
        by_model = [scores[model].get(label, {}) for model in models]
        if not any(by_model):
            rows.append([label, "not recorded here", "", *[""] * len(models), "", ""])
            continue
        split = "test" if any("test" in splits for splits in by_model) else "train"
        figures = [splits.get(split, {}) for splits in by_model]
        count, gain = max(found.get("rows", 0) for found in figures), results["gains"].get(label)
        finding = finding_of(gain).value if "alone" in scores else ""
        values = [number(found.get(metric)) for found in figures]
        rows.append(
            [
                label,
                f"{split} {metric_name(metric)}",
                f"{count:,}",
                *values,
                gain_text(gain),
                finding,
            ]
        )
        metrics.add(metric)
    header = [
        "label",
        "metric",
        "rows",
        *map(MODELS.__getitem__, models),
        "gain over alone (95%)",
        "",
    ]
    meanings = " ".join(text for metric, text in MEANINGS.items() if metric in metrics)
    caption = f"The gain is that of the personal model, if there is one. {meanings}"
    return Grid("How each model does on this site's rows", header, rows, 2, caption)


def _sent(lines: list[dict[str, Any]], job: ClientJob) -> Grid:
    by_kind: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for line in lines:
        by_kind.setdefault((line["kind"], line["held"]), []).append(line)
    rows = [
        [*kind, f"{len(alike):,}", byte_size(bytes_in(alike))] for kind, alike in by_kind.items()
    ]
    risk = ", though a dishonest server could work out rows from updates" * (not job.noisy)
    caption = f"No row and no personal model was sent{risk}. audit.jsonl lists every message."
    return Grid(
        "What left this site", ["message", "what it held", "times", "size"], rows, 2, caption
    )


def _every_metric(results: Mapping[str, Any]) -> Grid:
    rows = [
        [MODELS[model], label, f"{split} {metric_name(metric)}", number(value)]
        for model, by_label in results["scores"].items()
        for label, by_split in by_label.items()
        for split, figures in by_split.items()
        for metric, value in figures.items()
        if metric != "rows"
    ]
    return Grid("Every metric", ["model", "label", "metric", "value"], rows, 3, folded=True)
