"""Scoring a trained model on a labelled file that it never saw."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedpareto.core.errors import UserError, listing, suggest
from fedpareto.core.settings import Experiment
from fedpareto.core.storage import draft_of, is_vacant, make_folder, write_atomic, write_json
from fedpareto.core.task import Task
from fedpareto.data.rows import Index
from fedpareto.data.tables.columns import Table
from fedpareto.data.tables.labels import has_label, label_columns, labels_of, outcome_columns
from fedpareto.loading import Run, choose_model
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.bootstrap import estimates
from fedpareto.objectives.kinds import LabelKind, label_kind_of
from fedpareto.objectives.kinds.label import FEW_OF_A_CLASS, prediction_column
from fedpareto.objectives.scores import coarsened, curves, score_of
from fedpareto.predicting.tables import Predictor
from fedpareto.report import write_report
from fedpareto.report.evaluation import EVALUATION, KIND
from fedpareto.server.folder import SCORES

from .importance import importances
from .subgroups import subgroups

FEW_ROWS = 30


@dataclass(frozen=True)
class _Label:
    """One objective's outputs and labels for every row. A row without a label has NaN."""

    kind: LabelKind
    outputs: Floats
    values: Floats
    people: Index
    least: int

    def covers(self, rows: Index) -> bool:
        """Whether figures of these rows may be told."""
        rows = rows[~np.isnan(self.values[rows])]
        if len(np.unique(self.people[rows])) < self.least:
            return False
        return not self.kind.shows_few_rows(self.values[rows], self.least)

    def judge(self, rows: Index) -> dict[str, Any] | None:
        """Score some rows. No figure covers fewer than `least` of them."""
        if not self.covers(rows):
            return None
        rows = rows[~np.isnan(self.values[rows])]
        spec = self.kind.spec
        outputs = self.outputs[rows]
        values = self.values[rows]
        score = score_of(spec, outputs, values)
        assert score is not None
        coarse = coarsened(score, spec, self.least)
        uncounted = bool(score.counted and not coarse.counted)
        rare = any(group.sum() < FEW_OF_A_CLASS for group in self.kind.scarce_groups(values))
        scores = estimates(spec, outputs, values, self.people[rows])
        found = {
            "few": score.rows < FEW_ROWS or rare or uncounted,
            "scores": {m: own for m, own in scores.items() if m in score.means or not uncounted},
            "curves": curves(coarse, spec),
        }
        expected = self.kind.expected_values(outputs)
        if expected is not None:
            found["predicted"] = float(expected.mean() * spec.scale + spec.mean)
            if not uncounted:
                found["observed"] = float(values.mean() * spec.scale + spec.mean)
        return found

    def large_groups(self, groups: Mapping[str, Index]) -> dict[str, Index]:
        """Leave out the small groups, and the next smallest while the whole gives them away."""
        known = {name: rows[~np.isnan(self.values[rows])] for name, rows in groups.items()}
        kept = {name: rows for name, rows in known.items() if self.covers(rows)}
        while kept:
            left_out = [rows for name, rows in known.items() if name not in kept and len(rows)]
            if not left_out or self.covers(np.concatenate(left_out)):
                break
            del kept[min(kept, key=lambda name: len(kept[name]))]
        return kept


def evaluate_file(run: Run, file: Path, out: Path, client: str | None, by: str | None) -> None:
    """Write scores.json, evaluation.json and report.html into `out`."""
    _require_free(out)
    predictor, model = choose_model(run, client)
    table, columns, notes = _read(run, predictor, file, by)
    groups = subgroups(predictor, file, table, by) if by else {}
    x, unknown = predictor.encode(table)
    outputs, people = predictor.outputs(x), _people(table, run.experiment.data.group)
    labels, found, least = {}, {}, run.experiment.data.min_count
    for name in columns:
        kind = predictor.kind_of(name)
        spec = kind.spec
        values = labels_of(table, run.experiment, spec)
        label = _Label(
            kind=kind,
            outputs=outputs[prediction_column(name)].double().numpy(),
            values=values,
            people=people,
            least=least,
        )
        if not np.isfinite(label.outputs).all():
            line = table.lines[np.isfinite(label.outputs).all(1).argmin()]
            raise UserError(
                f"{file}, line {line}: the model's output is not finite. Check the row."
            )
        notes += _left_out(table, run.experiment, label)
        if not (whole := label.judge(np.arange(len(table)))):
            if not np.isnan(values).all():
                notes.append(f"{name} is not scored: {_too_few(least)} decide its figures.")
            continue
        if kind.headline in whole["scores"]:
            labels[name] = values
        elif "withheld" in whole["curves"]:
            notes.append(f"{name} has no AUC or concordance: {_too_few(least)} are of one kind.")
        else:
            notes.append(f"{name} {kind.without_headline}.")
        parts = {group: label.judge(rows) for group, rows in label.large_groups(groups).items()}
        if len(parts) < sum(not np.isnan(values[rows]).all() for rows in groups.values()):
            notes.append(
                f"Some groups are left out for {name}: {_too_few(least)} are in them, or the "
                "whole would give such a group away."
            )
        about = {"kind": spec.kind, "classes": spec.classes, "threshold": spec.threshold}
        found[name] = about | whole | {"groups": parts}
    if not found:
        raise UserError(" ".join([f"{file} has no label to score the model on.", *notes]))
    notes += _useless(predictor.task, found)
    for name, drops in (importances(predictor, x, labels) if labels else {}).items():
        found[name]["importance"] = drops
    make_folder(out)
    source = {"kind": KIND, "model": model, "file": file.name, "rows": len(table), "by": by}
    write_json(out / EVALUATION, source | {"warnings": notes + unknown, "objectives": found})
    # Scripts loop over this file's keys, so its format number is the one in evaluation.json.
    scores = {name: figures["scores"] for name, figures in found.items()}
    write_atomic(out / SCORES, json.dumps(scores, indent=1).encode() + b"\n")
    write_report(out)


def _too_few(least: int) -> str:
    return f"fewer than {least} rows (data.min_count)"


def _read(
    run: Run, predictor: Predictor, file: Path, by: str | None
) -> tuple[Table, dict[str, str], list[str]]:
    """Return the table, the column of each objective that it has, and what to warn of."""
    if predictor.task.features is None:
        raise UserError("evaluate scores a table, and this run was not trained on tables.")
    sheet, data, columns, notes = predictor.open(file), run.experiment.data, {}, []
    answered, wanted = {spec.name for spec in predictor.answered}, label_columns(run.experiment)
    spare = set(sheet.header) - {*data.features, *outcome_columns(run.experiment)}
    events = run.experiment.event_columns
    for name in predictor.task.specs:
        needed = filter(None, [wanted.get(name), events.get(name)])
        if name not in answered:
            notes.append(f"{name} is not scored: this model has no built-in prediction of it.")
        elif lacking := [column for column in needed if sheet.find(column) is None]:
            near = suggest(lacking[0], spare)
            hint = near if near.endswith("?") else ""
            notes.append(f"{name} is not scored: the file has no column {lacking[0]!r}.{hint}")
        else:
            columns[name] = wanted[name]
    trained_on = filter(None, [data.path, *(data.files or {}).values()])
    if any(file.resolve() == Path(run.experiment.base_dir, path).resolve() for path in trained_on):
        notes.append("The run trained on this file, so these figures flatter the model.")
    numeric = [column for name, column in columns.items() if not predictor.task.specs[name].classes]
    words = [column for name, column in columns.items() if predictor.task.specs[name].classes]
    words += [events[name] for name in columns if name in events]
    words += [by] if by else []
    words += [data.group] if data.group and sheet.find(data.group) is not None else []
    return predictor.read(sheet, numeric, words), columns, notes


def _people(table: Table, group: str | None) -> Index:
    """Number the people. A row that names nobody is a person by itself."""
    rows = np.arange(len(table))
    if group is None or group not in table.words:
        return rows
    return np.where(table.known(group), table.words[group].codes, len(table) + rows)


def _left_out(table: Table, experiment: Experiment, label: _Label) -> Iterator[str]:
    name = label.kind.spec.name
    known = has_label(table, experiment, name)
    column = (label_columns(experiment) | experiment.event_columns)[name]
    if blank := int((~known).sum()):
        yield f"{name} is blank in {blank:,} of {len(table):,} rows, which are left out."
    strange = known & np.isnan(label.values)
    if strange.any() and column not in table.words:
        yield f"{name} has an impossible value in {strange.sum():,} rows, which are left out."
    elif strange.any():
        words = table.words[column]
        knows = label.kind.spec.classes or experiment.data.categories_of(column)
        codes, counts = np.unique(words.codes[strange], return_counts=True)
        classes = [f"{words.spellings[code]!r:.40}" for code in codes[counts >= label.least]]
        classes += ["some too rare to name"] * (len(classes) < len(codes))
        yield (
            f"{name} has a class that the model does not know in {strange.sum():,} rows, which are "
            f"left out: {listing(classes)}. It knows {listing(map(repr, knows or ()))}."
        )


def _useless(task: Task, found: Mapping[str, Any]) -> Iterator[str]:
    """Hold each label against a constant, as a run does. Too few rows have their own flag."""
    useless = []
    for name, figures in found.items():
        values = {metric: estimate["value"] for metric, estimate in figures["scores"].items()}
        kind = label_kind_of(task.specs[name])
        if not (figures["few"] or kind.beats_a_constant(values, figures["curves"])):
            useless.append(name)
    if useless:
        yield (
            f"The model is no better than a constant for {listing(useless, 50)}, as far as this "
            "file can show. Do not use those predictions on rows like these."
        )


def _require_free(out: Path) -> None:
    """Only an earlier evaluation is replaced. A run folder has files of the same names."""
    if is_vacant(out, draft_of(out / EVALUATION)):
        return
    try:
        earlier = json.loads((out / EVALUATION).read_bytes())
    except (OSError, ValueError):
        earlier = None
    if not (isinstance(earlier, Mapping) and earlier.get("kind") == KIND):
        raise UserError(f"{out} holds something other than an evaluation. Choose another --out.")
