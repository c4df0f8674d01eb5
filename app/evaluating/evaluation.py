"""Scoring a trained model on a labelled file that it never saw."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fedpareto.core.errors import UserError, listing, suggest
from fedpareto.core.protocol.messages import MOST_GROUPS
from fedpareto.core.release import release
from fedpareto.core.settings import Experiment
from fedpareto.core.storage import draft_of, is_vacant, make_folder, write_atomic, write_json
from fedpareto.core.task import Task
from fedpareto.data.rows import Index
from fedpareto.data.tables.columns import read_groupings
from fedpareto.data.tables.dates import with_follow_up
from fedpareto.data.tables.labels import (
    has_label,
    label_columns,
    labels_of,
    outcome_columns,
    require_even_follow_up,
)
from fedpareto.data.tables.subgroups import groups_of, own_cuts
from fedpareto.data.tables.table import Table
from fedpareto.data.tables.units import label_in_other_units
from fedpareto.loading import Run, choose_model
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.bootstrap import estimates
from fedpareto.objectives.kinds import LabelKind
from fedpareto.objectives.kinds.label import prediction_column
from fedpareto.objectives.resampling import RESAMPLES
from fedpareto.objectives.scores import beats_a_constant, coarsened, curves, is_few, score_of
from fedpareto.objectives.small_counts import tellable_groups
from fedpareto.predicting.tables import Predictor
from fedpareto.report import write_report
from fedpareto.report.evaluation import EVALUATION, KIND
from fedpareto.report.methods import evaluation_methods
from fedpareto.server.folder import SCORES
from fedpareto.training.state import StateFolder
from fedpareto.training.unseen import FEW_TRAINING_ROWS

from .importance import importances
from .training_rows import training_rows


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
        score = score.model_copy(update={"people": len(np.unique(self.people[rows]))})
        coarse = coarsened(score, spec, self.least)
        uncounted = bool(score.counted and not coarse.counted)
        scores = estimates(spec, outputs, values, self.people[rows])
        found = {
            "few": is_few(score) or uncounted,
            "scores": {m: own for m, own in scores.items() if m in score.means or not uncounted},
            "curves": curves(coarse, spec),
        }
        expected = self.kind.expected_values(outputs)
        if expected is not None:
            found["predicted"] = float(expected.mean() * spec.scale + spec.mean)
            if not uncounted:
                found["observed"] = float(values.mean() * spec.scale + spec.mean)
        return found

    def judge_groups(self, groups: Mapping[str, Index]) -> dict[str, Any]:
        """Score the groups that are large enough, and do not give a small one away."""
        known = {name: rows[~np.isnan(self.values[rows])] for name, rows in groups.items()}
        return {name: self.judge(known[name]) for name in tellable_groups(known, self.covers)}


def evaluate_file(
    run: Run, file: Path, out: Path, *, client: str | None, by: Sequence[str], force: bool = False
) -> None:
    """Write scores.json, evaluation.json and report.html into `out`."""
    _require_free(out)
    predictor, model = choose_model(run, client, force=force)
    table, columns, notes = _read(run, predictor, file, by)
    table, is_external = _rows_to_score(run, predictor, file, table, notes)
    x, cautions = predictor.encode(table)
    outputs = predictor.outputs(x)
    people = _people(table, run.experiment.data.group)
    subgroups = _subgroups(table, by)
    labels, found = {}, {}
    for name, column in columns.items():
        kind = predictor.kind_of(name)
        if kind.is_measurement:
            notes += predictor.heed(
                label_in_other_units(table, column, kind.spec, run.experiment.data), table
            )
        label = _Label(
            kind=kind,
            outputs=outputs[prediction_column(name)].double().numpy(),
            values=labels_of(table, run.experiment, kind.spec),
            people=people,
            least=run.experiment.data.min_count,
        )
        if not np.isfinite(label.outputs).all():
            line = table.lines[np.isfinite(label.outputs).all(1).argmin()]
            raise UserError(
                f"{file}, line {line}: the model's output is not finite. Check the row."
            )
        notes += _left_out(table, run.experiment, label)
        figures = _figures(label, subgroups, notes)
        if figures:
            found[name] = figures
        if figures and kind.headline in figures["scores"]:
            labels[name] = label.values
    if not found:
        raise UserError(" ".join([f"{file} has no label to score the model on.", *notes]))
    notes += _useless(predictor.task, found)
    for name, drops in (importances(predictor, x, labels) if labels else {}).items():
        found[name]["importance"] = drops
    make_folder(out)
    source = {"kind": KIND, "model": model, "file": file.name, "rows": len(table)}
    source |= {"by": " and ".join(subgroups) or None}
    source |= {"methods": _methods(run, len(table), is_external=is_external)}
    write_json(out / EVALUATION, source | {"warnings": notes + cautions, "objectives": found})
    # Scripts loop over this file's keys, so its format number is the one in evaluation.json.
    scores = {name: figures["scores"] for name, figures in found.items()}
    write_atomic(out / SCORES, json.dumps(scores, indent=1).encode() + b"\n")
    write_report(out)


def _figures(
    label: _Label, subgroups: Mapping[str, Mapping[str, Index]], notes: list[str]
) -> dict[str, Any] | None:
    """Score one label, whole and by subgroup. Add to the `notes` what had to be left out."""
    kind, spec, too_few = label.kind, label.kind.spec, _too_few(label.least)
    whole = label.judge(np.arange(len(label.values)))
    if not whole:
        if not np.isnan(label.values).all():
            notes.append(f"{spec.name} is not scored: {too_few} decide its figures.")
        return None
    if kind.headline not in whole["scores"] and "withheld" in whole["curves"]:
        notes.append(f"{spec.name} has no AUC or concordance: {too_few} are of one kind.")
    elif kind.headline not in whole["scores"]:
        notes.append(f"{spec.name} {kind.without_headline}.")
    parts: dict[str, Any] = {}
    labelled = 0
    for column, groups in subgroups.items():
        prefix = f"{column}: " * (len(subgroups) > 1)
        parts |= {prefix + group: own for group, own in label.judge_groups(groups).items()}
        labelled += sum(not np.isnan(label.values[rows]).all() for rows in groups.values())
    if len(parts) < labelled:
        notes.append(
            f"Some groups are left out for {spec.name}: {too_few} are in them, or the whole would "
            "give such a group away."
        )
    about = {"kind": spec.kind, "classes": spec.classes, "threshold": spec.threshold}
    return about | whole | {"groups": parts}


def _rows_to_score(
    run: Run, predictor: Predictor, file: Path, table: Table, notes: list[str]
) -> tuple[Table, bool]:
    """Leave out rows without features, and a few training rows. Say if all the rest are new."""
    trained, is_known = training_rows(run, file, table)
    if (is_known & ~trained).any():
        notes.append(
            f"In {(is_known & ~trained).sum():,} rows, {run.experiment.data.group} is one that the "
            "model has trained on. If those are the same people, these figures flatter it."
        )
    count = f"{trained.sum():,} of the {len(table):,} rows of {file}"
    is_flattering = trained.sum() > FEW_TRAINING_ROWS * len(table)
    if is_flattering and not predictor.force:
        raise UserError(
            f"The model has trained on {count}, so their figures would flatter it. The run's own "
            "report has its figures on unseen rows. To score them all the same, add --force."
        )
    if is_flattering:
        notes.append(f"The model has trained on {count}, so these figures flatter it.")
        trained[:] = False
    elif trained.any():
        notes.append(f"The model has trained on {count}. Those are left out.")
    blank = predictor.blank_rows(table)
    if blank.any():
        notes.append(f"Every feature is blank in {blank.sum():,} rows, which are left out.")
    if (trained | blank).all():
        raise UserError(" ".join([f"{file} has no row to score the model on.", *notes]))
    return table.select(np.flatnonzero(~(trained | blank))), not is_flattering


def _subgroups(table: Table, by: Sequence[str]) -> dict[str, dict[str, Index]]:
    found = {}
    columns = table.subgroups
    for column in by:
        assert columns is not None
        cuts = own_cuts(columns, column)
        values = len(columns.words[column].compact().spellings)
        if cuts is None and values > MOST_GROUPS:
            raise UserError(
                f"--by {column} would make {values:,} groups. Choose a column of plain numbers, or "
                f"one with at most {MOST_GROUPS} values."
            )
        found[column] = groups_of(columns, column, cuts)
    return found


def _methods(run: Run, rows: int, *, is_external: bool) -> str:
    which = "of a separate file" if is_external else "that include its own training rows"
    validation = (
        f"On {datetime.now(UTC).date()}, fedpareto {release()} scored the model on {rows:,} rows "
        f"{which}. The 95% intervals are from {RESAMPLES:,} bootstrap resamples."
    )
    return evaluation_methods(run.path, StateFolder(run.path, "").record(), validation=validation)


def _too_few(least: int) -> str:
    return f"fewer than {least} rows (data.min_count)"


def _read(
    run: Run, predictor: Predictor, file: Path, by: Sequence[str]
) -> tuple[Table, dict[str, str], list[str]]:
    """Return the table, the column of each objective that it has, and what to warn of."""
    if predictor.task.features is None:
        raise UserError("evaluate scores a table, and this run was not trained on tables.")
    sheet = with_follow_up(predictor.open(file), run.experiment.start_columns)
    data, columns, notes = run.experiment.data, {}, []
    answered, wanted = {spec.name for spec in predictor.answered}, label_columns(run.experiment)
    spare = set(sheet.header) - {*data.features, *outcome_columns(run.experiment)}
    events = run.experiment.event_columns
    for name in predictor.task.specs:
        start = run.experiment.start_columns.get(wanted.get(name, ""))
        needed = filter(None, [start, wanted.get(name), events.get(name)])
        if name not in answered:
            notes.append(f"{name} is not scored: this model has no built-in prediction of it.")
        elif lacking := [column for column in needed if sheet.find(column) is None]:
            near = suggest(lacking[0], spare)
            hint = near if near.endswith("?") else ""
            notes.append(f"{name} is not scored: the file has no column {lacking[0]!r}.{hint}")
        else:
            columns[name] = wanted[name]
    numeric = [column for name, column in columns.items() if not predictor.task.specs[name].classes]
    words = [column for name, column in columns.items() if predictor.task.specs[name].classes]
    words += [events[name] for name in columns if name in events]
    words += [data.group] if data.group and sheet.find(data.group) is not None else []
    table = predictor.read(sheet, numeric, words)
    require_even_follow_up(table, run.experiment)
    for column in by:
        sheet.require(column)
    subgroups = read_groupings(sheet, table.lines, by, data)
    return replace(table, subgroups=subgroups), columns, notes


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
        if not (figures["few"] or beats_a_constant(task.specs[name], values, figures["curves"])):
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
