"""Predictions in the user's own labels and units."""

import csv
import io
import itertools
import logging
import math
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..core.errors import UserError, listing
from ..core.labels import identity
from ..core.losses import ROW_LOSSES, prediction_of
from ..core.task import Feature, ObjectiveSpec, Task
from ..data.tables.columns import read_columns
from ..data.tables.encoding import encode_features
from ..data.tables.sheets import WORKBOOKS, Sheet, open_sheet
from .spreadsheets import write_csv

log = logging.getLogger(__name__)

BATCH_ROWS = 1024
Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Predictor:
    """A trained model with its task.

    A personal `model` answers only for the objectives in `held`. For the others, `fallback` does,
    which is the global model; without one, they get no column. `thresholds` covers every binary
    objective.
    """

    model: nn.Module
    task: Task
    decimal: str | None
    thresholds: Mapping[str, float]
    held: Collection[str]
    fallback: nn.Module | None = None

    def predict(self, rows: Any) -> Columns:
        if isinstance(rows, str | os.PathLike):
            return self._from_inputs(self._encode(self._open(Path(rows))))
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
        cells = rows.astype(object).where(rows.notna(), "").itertuples(index=False)
        lines = enumerate((list(map(str, row)) for row in cells), 1)
        return self._from_inputs(self._encode(Sheet("The DataFrame", list(map(str, rows)), lines)))

    def annotate(self, file: Path, out: Path) -> None:
        """Write the file's rows in order, each followed by its predictions."""
        columns, sheet = self.predict(file), self._open(file)
        _require_free(out, file, list(columns))
        taken = {identity(cell) for cell in sheet.header}
        if clash := [name for name in columns if identity(name) in taken]:
            raise UserError(f"{file} already has a column {clash[0]}; use the original table.")
        width, added = len(sheet.header), zip(*columns.values(), strict=True)
        numeric = {
            sheet.find(feature.name) for feature in self._features if feature.categories is None
        }

        def with_points(cells: list[str]) -> list[str]:
            return [
                cell.replace(",", ".") if at in numeric else cell for at, cell in enumerate(cells)
            ]

        rows = (
            [*with_points(cells + [""] * width)[:width], *answers]
            for (_, cells), answers in zip(sheet.rows, added, strict=True)
        )
        write_csv(out, itertools.chain([[*sheet.header, *columns]], rows))

    @property
    def _features(self) -> list[Feature]:
        if self.task.features is None:
            raise UserError(
                "This run was not trained on tables. In Python, pass a tensor to "
                "fedpareto.load(RUN).predict."
            )
        return self.task.features

    def _open(self, file: Path) -> Sheet:
        return open_sheet(file, [feature.name for feature in self._features])

    def _encode(self, sheet: Sheet) -> Tensor:
        numeric = [feature.name for feature in self._features if feature.categories is None]
        words = [feature.name for feature in self._features if feature.categories is not None]
        table = read_columns(sheet, numeric, words, self.decimal)
        x, unknown = encode_features(table, self._features)
        for column, rows in unknown.items():
            log.warning(
                "%s, line %s, column %r: a category that training never saw counts as missing.",
                *(sheet.origin, listing(table.lines[rows]), column),
            )
        return torch.from_numpy(x)

    @torch.no_grad()
    def _from_inputs(self, x: Tensor) -> Columns:
        if x.shape[1:] != self.task.input_shape:
            raise UserError(
                f"Each row should have shape {self.task.input_shape}, not {tuple(x.shape[1:])}."
            )
        x = x.to(self.task.layout.parameters.dtype) if x.is_floating_point() else x
        outputs = [self.model(batch) for batch in x.split(BATCH_ROWS)]
        lacking = self.fallback is not None and not set(self.task.specs) <= set(self.held)
        shared = list(map(self.fallback, x.split(BATCH_ROWS))) if self.fallback and lacking else []
        columns: Columns = {}
        for spec in self.task.objectives:
            source = outputs if spec.name in self.held else shared
            if spec.kind in ROW_LOSSES and source:
                whole = torch.cat([prediction_of(output, spec.name) for output in source])
                columns |= _columns(spec, whole.double(), self.thresholds.get(spec.name, 0.5))
        parts = list(map(_parts, outputs))
        for part, other in zip(parts, map(_parts, shared), strict=False):
            names = (f"predicted_{name}" for name in self.task.specs if name not in self.held)
            part |= {name: other[name] for name in names if name in other}
        # Beside built-in objectives, only the user's other objectives get a column.
        wanted = (
            {f"predicted_{s.name}" for s in self.task.objectives if s.kind not in ROW_LOSSES}
            if columns
            else parts[0]
        )
        for name, first in parts[0].items():
            if (
                name in wanted
                and name not in columns
                and first.shape[:1] == x[:BATCH_ROWS].shape[:1]
            ):
                whole = torch.cat([part[name] for part in parts])
                columns[name] = (whole.squeeze(1) if whole.dim() == 2 else whole).numpy()
        if not columns:
            raise UserError("This model returns no tensor with a row per input; call its `.model`.")
        return columns


def _require_free(out: Path, file: Path, added: list[str]) -> None:
    """Only earlier predictions are replaced, so that a slip cannot cost a site its table."""
    if out.suffix.lower() in (*WORKBOOKS, ".xls"):
        raise UserError(f"Predictions are written as CSV; name the file {out.with_suffix('.csv')}.")
    if not out.is_file():
        return
    if out.samefile(file):
        raise UserError(f"--out is the input file {file}; choose another name.")
    with out.open(encoding="utf-8-sig", errors="replace", newline="") as earlier:
        header = next(csv.reader(io.StringIO(earlier.read(csv.field_size_limit()), "")), [])
    if out.stat().st_size and header[-len(added) :] != added:
        raise UserError(
            f"{out} exists and does not end with this run's predictions, so it stays. Choose "
            "another --out."
        )


def _parts(output: Any) -> dict[str, Tensor]:
    """Name the tensors that a model of the user's returned: by key, by place, or not at all."""
    if isinstance(output, tuple | list):
        output = dict(enumerate(output))
    if isinstance(output, Mapping):
        return {
            f"predicted_{key}": part for key, part in output.items() if isinstance(part, Tensor)
        }
    return {"predicted": output} if isinstance(output, Tensor) else {}


def _columns(
    spec: ObjectiveSpec, output: Tensor, threshold: float
) -> Iterator[tuple[str, NDArray[Any]]]:
    name = f"predicted_{spec.name}"
    if not spec.classes:
        yield name, (output.squeeze(-1) * spec.scale + spec.mean).numpy()
        return
    logits = torch.cat([torch.zeros_like(output), output], 1) if spec.kind == "binary" else output
    yes = output[:, 0] > math.log(threshold / (1 - threshold))
    chosen = yes.long() if spec.kind == "binary" else logits.argmax(1)
    yield name, np.array(spec.classes, object)[chosen.numpy()]
    for label, chances in zip(spec.classes, logits.softmax(1).numpy().T, strict=True):
        yield f"probability_{spec.name}_{label}", chances
