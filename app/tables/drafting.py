"""Drafting an experiment file from the user's tables."""

import itertools
import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import tomli_w

from ..core.errors import UserError, listing, printable, suggest
from ..core.labels import identity, tidy
from ..data.tables.numbers import MISSING, parse_number
from ..data.tables.sheets import open_sheet
from ..data.tables.site import FEW_CATEGORIES

log = logging.getLogger(__name__)

SAMPLE_ROWS = 20_000
FEW_CLASSES = 10
PRIOR_ROWS = 20
"""The weight decay is that of a fixed prior on the weights, so it fades as the rows grow."""
ROUNDS_PER_PASS, LEAST_ROUND_ROWS, MOST_ROUND_ROWS = 20, 512, 8192
_LEFT_OUT = "Left out, as identifiers, constant or not in every file"


@dataclass
class _Column:
    name: str
    sites: int = 0
    filled: int = 0
    most_at_a_site: int = 0
    unique_at_each_site: bool = True
    values: set[str] = field(default_factory=set)

    @property
    def is_numeric(self) -> bool:
        """A stray word among numbers leaves a column numeric, so that `check` points it out."""
        return sum(parse_number(value) is not None for value in self.values) > len(self.values) / 2

    @property
    def is_named_as_identifier(self) -> bool:
        words = re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", self.name).casefold().split()
        return bool({"id", "mrn"} & set(words)) or words == ["patient"]

    @property
    def may_group_rows(self) -> bool:
        """Whether it names many people, and some of them in several rows."""
        repeats = self.most_at_a_site > FEW_CLASSES and not self.unique_at_each_site
        return repeats and self.is_named_as_identifier

    @property
    def is_identifier(self) -> bool:
        if self.is_named_as_identifier:
            return True
        if self.is_numeric:
            # Sites may each number their patients from 1.
            unique = self.unique_at_each_site and self.most_at_a_site > 3 * FEW_CATEGORIES
            unique |= len(self.values) == self.filled > 5 * FEW_CATEGORIES
            return unique and all(map(str.isdigit, self.values))
        return len(self.values) > max(FEW_CATEGORIES, self.filled**0.5)

    @property
    def kind(self) -> str:
        # Sites that spell two classes differently then get an error, and not four classes.
        if 2 in (len(self.values), self.most_at_a_site):
            return "binary"
        if not self.is_numeric:
            return "multiclass"
        # Whole numbers are codes, unless they run up from 0 without a gap, as counts do.
        whole = not any("." in value for value in self.values) and len(self.values) <= FEW_CLASSES
        counts = self.values == set(map(str, range(len(self.values))))
        return "multiclass" if whole and not counts else "regression"


def draft(template: str, files: Sequence[Path], labels: Sequence[str], folder: Path) -> str:
    """Fill the template in. Labels default to the last column, and any that a file lacks."""
    clients = {file.stem: os.path.relpath(file, folder) for file in files}
    if len(clients) < len(files):
        raise UserError("The clients are named after their files, so give each file its own name.")
    columns, rows = _survey(files)
    for label in labels:
        if identity(label) not in columns:
            names = [column.name for column in columns.values()]
            hint = " Repeat --label for each column." if "," in label else suggest(label, names)
            raise UserError(f"No file has a column {label!r}.{hint}")
    usable = {
        key: column
        for key, column in columns.items()
        if len(column.values) > 1 and not column.is_identifier
    }
    partial = [key for key, column in usable.items() if column.sites < len(files)]
    chosen = list(map(identity, labels)) or [*list(usable)[-1:], *partial]
    objectives = {columns[key].name: columns[key].kind for key in chosen}
    features = [
        column for key, column in usable.items() if key not in chosen and key not in partial
    ]
    if not features:
        raise UserError("Beside the labels, these files have no column in common to learn from.")
    left_out = [
        column.name
        for column in columns.values()
        if column not in features and column.name not in objectives
    ]
    log.info("Objectives: %s.", listing((f"{n} ({kind})" for n, kind in objectives.items()), 50))
    if left_out:
        log.info("%s: %s.", _LEFT_OUT, listing(left_out, 50))
    for column in columns.values():
        if column.may_group_rows:
            log.warning(
                "Some rows have the same %s. If they are one person's, add group = %s under "
                "[data]. Otherwise the model is tested on people whom it has trained on, and "
                "the report flatters it.",
                *(printable(column.name), printable(json.dumps(column.name, ensure_ascii=False))),
            )
    return _fill(
        template,
        features=[column.name for column in features],
        categorical=[column.name for column in features if not column.is_numeric],
        files=clients,
        objectives=objectives,
        rows=rows,
        left_out=left_out,
    )


def _fill(
    template: str,
    *,
    features: Sequence[str],
    categorical: Sequence[str],
    files: dict[str, str],
    objectives: dict[str, str],
    rows: int,
    left_out: Sequence[str] = (),
) -> str:
    note = f"# {_LEFT_OUT}: {_value(left_out)}\n"
    return Template(template).substitute(
        features=_value(features),
        categorical=_value(categorical),
        left_out=note if left_out else "",
        files=tomli_w.dumps(files).strip(),
        objectives="\n".join(map(_objective_line, objectives, objectives.values())),
        round_rows=min(max(rows // ROUNDS_PER_PASS, LEAST_ROUND_ROWS), MOST_ROUND_ROWS),
        weight_decay=f"{PRIOR_ROWS / (rows * len(objectives)):.3g}",
    )


def _objective_line(name: str, kind: str) -> str:
    """At a probability of one half, a rare yes would never be predicted."""
    line = tomli_w.dumps({name: kind}).strip()
    balanced = '{ kind = "binary", threshold = "balanced" }'
    return line.removesuffix('"binary"') + balanced if kind == "binary" else line


def _value(names: Sequence[str]) -> str:
    return json.dumps(list(names), ensure_ascii=False)


def _survey(files: Sequence[Path]) -> tuple[dict[str, _Column], int]:
    """Return the columns, going by each file's first rows, and how many rows there are in all."""
    columns, count = dict[str, _Column](), 0
    for file in files:
        sheet = open_sheet(file, [])
        rows = [cells for _, cells in itertools.islice(sheet.rows, SAMPLE_ROWS)]
        count += len(rows) + sum(1 for _ in sheet.rows)
        for name, cells in zip(sheet.header, zip(*rows, strict=True), strict=False):
            if name.strip():
                column = columns.setdefault(identity(name), _Column(tidy(name)))
                values = [value for value in map(identity, cells) if value not in MISSING]
                column.sites += 1
                column.filled += len(values)
                column.most_at_a_site = max(column.most_at_a_site, len(set(values)))
                column.unique_at_each_site &= len(set(values)) == len(values)
                column.values.update(values)
    return columns, count


def example(template: str) -> str:
    """Fill the table template in with names for the user to replace."""
    return _fill(
        template,
        features=["age", "sex", "cp", "chol"],
        categorical=["cp"],
        files={"north": "north.csv", "south": "south.csv"},
        objectives={"disease": "binary", "thal": "multiclass", "ca": "regression"},
        rows=1000,
    )
