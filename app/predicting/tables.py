"""Predictions in the user's own labels and units."""

import csv
import io
import itertools
import logging
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpareto.core.errors import UserError, listing
from fedpareto.core.schema import Feature, ObjectiveSpec
from fedpareto.core.settings.sections import Data
from fedpareto.core.spelling import normalized_name
from fedpareto.core.task import Task
from fedpareto.data.tables.arrays import Flags
from fedpareto.data.tables.cells import LONGEST_CELL, Sheet
from fedpareto.data.tables.columns import read_columns
from fedpareto.data.tables.encoding import encode_features, far_values, unknown_categories
from fedpareto.data.tables.numbers import parse_number
from fedpareto.data.tables.packages import READERS
from fedpareto.data.tables.reading import Reading
from fedpareto.data.tables.sheets import PARQUET, WORKBOOKS, open_sheet
from fedpareto.data.tables.table import Table
from fedpareto.data.tables.units import OtherUnit, features_in_other_units
from fedpareto.objectives.kinds import LabelKind, has_labels, label_kind_of
from fedpareto.objectives.kinds.label import prediction_column
from fedpareto.objectives.losses import prediction_of

from .spreadsheets import write_csv

log = logging.getLogger(__name__)

BATCH_ROWS = 1024
Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Predictor:
    """A trained model with its task.

    A personal `model` answers only for the objectives in `held`. For the others, `fallback` does,
    which is the global model; without one, they get no column. `thresholds` covers every
    objective. `cautions` say which answers cannot be trusted. With `force`, a table that seems to
    be in other units gets a warning, and is not refused.
    """

    model: nn.Module
    task: Task
    data: Data | None
    thresholds: Mapping[str, float]
    held: Collection[str]
    fallback: nn.Module | None = None
    cautions: Sequence[str] = ()
    force: bool = False

    def predict(self, rows: Any) -> Columns:
        if isinstance(rows, str | os.PathLike):
            return self._from_table(self.read(self.open(Path(rows), hidden_rows="take")))
        if self.task.features is None:
            try:
                x = torch.as_tensor(rows)
            except (RuntimeError, TypeError, ValueError) as error:
                raise UserError(
                    f"Give the model's inputs as one tensor or array, not a {type(rows).__name__}."
                ) from error
            return self._from_inputs(x)
        if not hasattr(rows, "itertuples"):
            raise UserError("This run was trained on tables; give a file or a pandas DataFrame.")
        return self._from_table(self.read(_sheet_of(rows, self.reading)))

    def annotate(self, file: Path, out: Path) -> None:
        """Write the file's rows in order, each followed by its predictions."""
        table = self.read(sheet := self.open(file, hidden_rows="take"))
        columns = self._from_table(table)
        _require_free(out, file, list(columns))
        taken = {normalized_name(cell) for cell in sheet.header}
        if clash := [name for name in columns if normalized_name(name) in taken]:
            raise UserError(f"{file} already has a column {clash[0]}; use the original table.")
        numeric = [(sheet.require(n), table.numbers[n]) for n in {*table.numbers} - table.absent]

        blank = self.blank_rows(table)

        def annotated(row: int, cells: list[str]) -> list[object]:
            cells = [cell.lstrip(" ") for cell in cells]
            for at, values in numeric:
                cells[at] = _with_a_point(cells[at], float(values[row]))
            return [*cells, *("" if blank[row] else answers[row] for answers in columns.values())]

        kept = itertools.compress(sheet.rows(), np.isin(sheet.lines, table.lines))
        rows = itertools.starmap(annotated, enumerate(kept))
        write_csv(out, itertools.chain([[*sheet.header, *columns]], rows))

    @property
    def features(self) -> list[Feature]:
        if self.task.features is None:
            raise UserError(
                "This run was not trained on tables. In Python, pass a tensor to "
                "fedpareto.load(RUN).predict."
            )
        return self.task.features

    @property
    def answered(self) -> list[ObjectiveSpec]:
        """The built-in objectives that either model answers for."""
        return [
            spec
            for spec in self.task.objectives
            if has_labels(spec)
            and (spec.name in self.held or (self.fallback is not None and not spec.unscaled))
        ]

    def kind_of(self, objective: str) -> LabelKind:
        """Return an objective's kind, which decides at this model's threshold."""
        spec = self.task.specs[objective]
        return label_kind_of(spec.model_copy(update={"threshold": self.thresholds[objective]}))

    @property
    def reading(self) -> Reading:
        return Reading.of(self.data or Data())

    def open(self, file: Path, *, hidden_rows: str | None = None) -> Sheet:
        """`hidden_rows` holds where the experiment does not say. A prediction does no harm."""
        reading = replace(self.reading, hidden_rows=self.reading.hidden_rows or hidden_rows)
        return open_sheet(file, [feature.name for feature in self.features], reading)

    def read(self, sheet: Sheet, numeric: Sequence[str] = (), words: Sequence[str] = ()) -> Table:
        """Read the features, and these further columns."""
        numeric = [*(f.name for f in self.features if f.categories is None), *numeric]
        words = [*(f.name for f in self.features if f.categories is not None), *words]
        return read_columns(sheet, numeric, words)

    def encode(self, table: Table) -> tuple[Tensor, list[str]]:
        """Return the model's inputs, and warnings of what it cannot be trusted with."""
        warnings = [*self.cautions, *(f"{table.origin}: {text}" for text in table.warnings)]
        warnings += self.heed(
            features_in_other_units(table, self.features, self.data or Data()), table
        )
        if table.absent:
            lacking = listing(sorted(table.absent))
            warnings.append(f"{table.origin} lacks {lacking}, which counts as missing.")
        for find, fault in (
            (unknown_categories, "a category that training never saw counts as missing."),
            (far_values, "the value is far from those of training. Check it and its unit."),
        ):
            warnings += [
                f"{table.origin}, line {listing(table.lines[rows])}, column {column!r}: {fault}"
                for column, rows in find(table, self.features).items()
            ]
        return torch.from_numpy(encode_features(table, self.features)), warnings

    def heed(self, suspects: Iterable[OtherUnit], table: Table) -> list[str]:
        """Refuse a table with columns in other units, or return the warnings of them."""
        found = list(suspects)
        sure = [str(column) for column in found if column.is_sure]
        if sure and not self.force:
            raise UserError(
                f"{table.origin}: {'; '.join(sure[:5])}. Convert the values. If they are right as "
                "they are, add --force (in Python, force=True)."
            )
        return [f"{table.origin}: {column}." for column in found]

    def blank_rows(self, table: Table) -> Flags:
        """Flag the rows that have no feature at all, and so nothing to predict from."""
        blank = np.ones(len(table), bool)
        for feature in self.features:
            blank &= ~table.known(feature.name)
        return blank

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Return the raw outputs for one batch, each under the name of its first column."""
        lacking = {prediction_column(name) for name in self.task.specs if name not in self.held}
        output = self.model(x)
        of_fallback = self.fallback(x) if self.fallback is not None and lacking else None
        found = {
            prediction_column(s.name): prediction_of(
                output if s.name in self.held else of_fallback, s.name
            )
            for s in self.answered
        }
        parts = _parts(output) | {
            k: part for k, part in _parts(of_fallback).items() if k in lacking
        }
        # Beside built-in objectives, only the user's other objectives get a column.
        others = {prediction_column(s.name) for s in self.task.objectives if not has_labels(s)}
        return found | {name: part for name, part in parts.items() if name in others or not found}

    @torch.no_grad()
    def outputs(self, x: Tensor) -> dict[str, Tensor]:
        """Return those raw outputs that have a row for each input."""
        if x.shape[1:] != self.task.input_shape:
            raise UserError(
                f"Each row should have shape {self.task.input_shape}, not {tuple(x.shape[1:])}."
            )
        x = x.to(self.task.layout.parameters.dtype) if x.is_floating_point() else x
        batches = list(map(self.forward, x.split(BATCH_ROWS)))
        found = {
            name: torch.cat([batch[name] for batch in batches])
            for name, first in batches[0].items()
            if first.shape[:1] == x[:BATCH_ROWS].shape[:1]
        }
        if not found:
            raise UserError("This model returns no tensor with a row per input; call its `.model`.")
        return found

    def _from_table(self, table: Table) -> Columns:
        x, warnings = self.encode(table)
        blank = self.blank_rows(table)
        if blank.any():
            lines = listing(table.lines[blank])
            warnings.append(
                f"{table.origin}, line {lines}: every feature is blank, so nothing is predicted."
            )
        for warning in warnings:
            log.warning("%s", warning)
        columns = self._from_inputs(x)
        return (
            {name: _without(blank, own) for name, own in columns.items()}
            if blank.any()
            else columns
        )

    def _from_inputs(self, x: Tensor) -> Columns:
        specs, columns = {prediction_column(spec.name): spec for spec in self.answered}, Columns()
        for name, whole in self.outputs(x).items():
            if spec := specs.get(name):
                _require_finite(whole, spec.name)
                columns |= self.kind_of(spec.name).predictions(whole.double().numpy())
            else:
                columns[name] = (whole.squeeze(1) if whole.dim() == 2 else whole).numpy()
        return columns


def _without(blank: Flags, answers: NDArray[Any]) -> NDArray[Any]:
    """Put None in place of a class, and NaN in place of a number."""
    is_class = answers.dtype == object
    answers = answers.astype(object if is_class else np.float64)
    answers[blank] = None if is_class else np.nan
    return answers


def _require_finite(outputs: Tensor, objective: str) -> None:
    """A class or a probability would hide that it came from no number."""
    broken = ~outputs.isfinite().flatten(1).all(1)
    if broken.any():
        raise UserError(
            f"The model's output for {objective} is not finite in {int(broken.sum()):,} of the "
            f"rows, first in row {int(broken.int().argmax()) + 1}. Check the values there."
        )


def _sheet_of(frame: Any, reading: Reading) -> Sheet:
    """A DataFrame gets an answer for each of its rows, so none is left out as a total."""
    cells = [
        [cell / timedelta(days=1) if isinstance(cell, timedelta) else cell for cell in row]
        for row in frame.astype(object).where(frame.notna(), "").itertuples(index=False)
    ]
    rows = enumerate((list(map(str, row)) for row in cells), 1)
    sheet = Sheet.of_rows("The DataFrame", list(map(str, frame)), rows, reading)
    columns = enumerate(zip(*cells, strict=True))
    typed = {at: np.array([isinstance(cell, float) for cell in own]) for at, own in columns}
    return replace(sheet, typed=typed, only_data=True)


def _with_a_point(cell: str, value: float) -> str:
    """Write a number with a decimal point, and with no mark for thousands."""
    if math.isnan(value):
        return cell
    pointed = cell.replace(",", ".")
    if cell.isdigit() or pointed == repr(value):
        return pointed
    number = parse_number(pointed)
    return pointed if number and number.value == value else repr(value).removesuffix(".0")


def _require_free(out: Path, file: Path, added: list[str]) -> None:
    """Only earlier predictions are replaced, so that a slip cannot cost a site its table."""
    if out.suffix.lower() in (*WORKBOOKS, *PARQUET, *READERS):
        raise UserError(f"Predictions are written as CSV; name the file {out.with_suffix('.csv')}.")
    if not out.is_file():
        return
    if out.samefile(file):
        raise UserError(f"--out is the input file {file}; choose another name.")
    with out.open(encoding="utf-8-sig", errors="replace", newline="") as earlier:
        top = earlier.read(min(csv.field_size_limit(), LONGEST_CELL))
        header = next(csv.reader(io.StringIO(top, "")), [])
    if out.stat().st_size and header[-len(added) :] != added:
        raise UserError(
            f"{out} exists and does not end with this run's predictions, so it stays. Choose "
            "another --out."
        )


def _parts(output: Any) -> dict[str, Tensor]:
    """Name the tensors that a model of the user's returned: by key, by place, or not at all."""
    if isinstance(output, tuple | list):
        output = dict(enumerate(output))
    elif is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping):
        return {
            prediction_column(key): part for key, part in output.items() if isinstance(part, Tensor)
        }
    return {"predicted": output} if isinstance(output, Tensor) else {}
