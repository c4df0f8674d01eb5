"""One site's table: its split, what it tells the server, and its rows for training."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray

from fedpareto.core.errors import DataError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Counts
from fedpareto.core.settings.declared import columns_by_kind
from fedpareto.core.settings.sections import Shared
from fedpareto.core.spelling import normalized_name, rank, times_of_events
from fedpareto.core.task import (
    MOST_CATEGORIES,
    ColumnSummary,
    Feature,
    Moments,
    ObjectiveSpec,
    Schema,
    is_shareable,
)
from fedpareto.data.reader import Reader
from fedpareto.data.rows import ClientData, Index, Rows, labelled_store
from fedpareto.objectives import survival
from fedpareto.objectives.averages import rows_to_average

from .arrays import Flags
from .cells import Reading, Sheet
from .columns import ABSENT, FEW_CATEGORIES, Table, Words, read_columns
from .encoding import encode_features, encode_labels, unknown_categories
from .events import times_and_events
from .identifiers import Reason, is_numeric, reason_to_leave_out
from .ramps import histogram
from .sheets import open_sheet
from .splitting import split_table
from .threads import for_each

_PERSONAL = ("people's names", "contact details")
"""A label is there to be told, so only these reasons withhold its classes."""
GLANCE = 100
"""This many rows for each person that is needed usually show that there are enough."""


def label_columns(job: Shared) -> dict[str, str]:
    """Map each objective that has labels to their column."""
    return {name: table.column or name for name, table in job.objectives.items() if table.kind}


def outcome_columns(job: Shared) -> list[str]:
    """Return every column that a label is made of."""
    return [*label_columns(job).values(), *job.event_columns.values()]


def has_label(table: Table, job: Shared, name: str) -> Flags:
    """Flag the rows that have a value in each of an objective's columns."""
    column = label_columns(job)[name]
    return table.known(column) & table.known(job.event_columns.get(name, column))


def labels_of(table: Table, job: Shared, spec: ObjectiveSpec) -> NDArray[np.float64]:
    """Return one label per row: NaN where it is missing, or of a class that is not known."""
    if spec.kind == "survival":
        return survival.labels_of(*follow_up_of(table, job, spec.name), spec.edges)
    return encode_labels(table, label_columns(job)[spec.name], spec)


def follow_up_of(
    table: Table, job: Shared, name: str
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    event = job.event_columns[name]
    return times_and_events(table, label_columns(job)[name], event, job.data.categories_of(event))


def reading_of(job: Shared, reader: Reader) -> Reading:
    return Reading.of(job.data, strict=job.noisy, reader=reader)


def open_table(file: Path, job: ClientJob, reader: Reader = "owner") -> Table:
    numeric, words = columns_by_kind(job)
    as_text = {
        normalized_name(name) for name in (*words, job.data.group, job.data.split_by) if name
    }
    only_numeric = set(map(normalized_name, numeric)) - as_text
    return read_table(
        open_sheet(file, job.data.features, reading_of(job, reader), numeric=only_numeric), job
    )


def read_table(sheet: Sheet, job: ClientJob) -> Table:
    """Read the columns that the experiment uses. Labels and optional features may be absent."""
    data = job.data
    labels = [column for column in outcome_columns(job) if sheet.find(column) is not None]
    owners = {sheet.find(column): column for column in labels}
    for name in data.features:
        if (at := sheet.find(name)) is not None and owners.setdefault(at, name) != name:
            raise DataError(
                f"{sheet.origin} has one column for both {owners[at]!r} and {name!r}. Take one of "
                "them out of data.features."
            )
    present = {*data.features, *labels}
    numeric, words = ([name for name in names if name in present] for names in columns_by_kind(job))
    keys = [column for column in (data.group, data.split_by) if column]
    table = read_columns(sheet, numeric, words + keys)
    for column in keys:
        if len(blank := table.lines[table.words[column].codes < 0]):
            text = f"{table.origin}, line {blank[0]}, column {column!r}: it needs a value."
            doubt = sheet.reading.refuse_cell(text, "Such rows are left out.")
            table = table.select(np.flatnonzero(table.words[column].codes >= 0))
            table = replace(table, doubts=(*table.doubts, doubt))
    return replace(table, doubts=(*table.doubts, *_near_misses(sheet, table, job)))


def _near_misses(sheet: Sheet, table: Table, job: ClientJob) -> Iterator[str]:
    """A misspelt header would otherwise pass for a column that the site does not record."""
    used = set(map(normalized_name, (*table.numbers, *table.words)))
    spare = {
        normalized_name(cell): cell for cell in sheet.header if normalized_name(cell) not in used
    }
    lacking = [(column, "label") for column in outcome_columns(job) if column not in table]
    for column, role in lacking + [(column, "feature") for column in sorted(table.absent)]:
        if near := difflib.get_close_matches(normalized_name(column), spare, n=1, cutoff=0.8):
            yield f"it has no column {column!r}; if {spare[near[0]]!r} is that {role}, rename it."


class SiteTable:
    """One site's table in one run."""

    def __init__(self, job: ClientJob, name: str, table: Table) -> None:
        self.table = table
        self.train, self.validation, self.test = split_table(job, name, table)
        self._trains = np.zeros(len(table), bool)
        self._trains[self.train] = True
        self._job = job
        self._data = data = job.data
        self._people = (
            np.arange(len(table)) if data.group is None else table.words[data.group].codes
        )

    def summaries(self) -> dict[str, ColumnSummary]:
        """Summarise the training rows, except what covers fewer than `min_count` people."""
        labels, events = label_columns(self._job), self._job.event_columns
        columns = [*self._data.features, *(c for name, c in labels.items() if name not in events)]
        found = for_each([c for c in columns if c in self.table], self._summary, len(self.train))
        for name, event in events.items():
            if labels[name] in self.table and event in self.table:
                found[times_of_events(labels[name], event)] = self._summary_of_events(name)
        return found

    def counts(self, schema: Schema) -> Counts:
        """Count the training rows by value and by class, at the agreed scaling."""
        found = Counts(histograms={}, gaps=[], classes={})
        numeric = {f.name: f for f in schema.features or () if f.categories is None}
        counted = for_each(numeric, lambda name: self._count(numeric[name]), len(self.train))
        for name, (has_gaps, bins) in counted.items():
            found.gaps.extend([name] * has_gaps)
            if bins:
                found.histograms[name] = bins
        for name in label_columns(self._job):
            labels = labels_of(self.table, self._job, spec := schema.specs[name])[self.train]
            if spec.classes and self._enough(self.train[known := ~np.isnan(labels)]):
                counts = np.bincount(labels[known].astype(int), minlength=len(spec.classes))
                if not self._has_rare_class(self.train[known], labels[known], counts):
                    found.classes[name] = counts.tolist()
        return found

    def is_identifier(self, column: str) -> bool:
        """Tell a column that names people from one that sorts them into categories."""
        if column not in self.table.words:
            return False
        if self._data.group is not None and normalized_name(column) == normalized_name(
            self._data.group
        ):
            return True
        is_label = column in label_columns(self._job).values()
        if self._reason_to_leave_out(column) in (_PERSONAL if is_label else get_args(Reason)):
            return True
        distinct = int(np.count_nonzero(np.bincount(self.table.words[column].codes - ABSENT)))
        if is_label:
            return distinct > MOST_CATEGORIES
        return distinct > min(MOST_CATEGORIES, max(FEW_CATEGORIES, math.sqrt(len(self.table))))

    def encode(self, schema: Schema, *, on_demand: bool = False) -> ClientData:
        table, features = self.table, schema.features
        assert features is not None
        warnings = list(self.table.doubts)
        warnings += [
            f"column {column} looks like an identifier, so none of its values is shared. "
            "If it holds categories, list them in [data.categories]."
            if self.is_identifier(column) and not self._data.declares(column)
            else f"column {column} has categories {self._unknown(column)}; they count as missing."
            for column in unknown_categories(table, features)
        ]
        warnings += self.beyond_ranges()
        warnings += self._unread_follow_up()
        labels = {}
        for name, column in label_columns(self._job).items():
            labels[name] = values = labels_of(self.table, self._job, schema.specs[name])
            if (np.isnan(values) & has_label(self.table, self._job, name)).any():
                column = self._job.event_columns.get(name, column)
                warnings.append(
                    f"{name} has classes {self._unknown(column)}; their rows are left out."
                )
            for side in (self.train, self.validation, self.test):
                if not self._enough(side[~np.isnan(values[side])]):
                    values[side] = np.nan
        x = np.empty((len(table), 0)) if on_demand else encode_features(table, features)
        store = replace(labelled_store(x, labels), people=self._people)
        if on_demand:

            def decode(rows: torch.Tensor) -> torch.Tensor:
                return torch.from_numpy(encode_features(table.select(rows.numpy()), features))

            store = replace(store, x=torch.arange(len(table)), decode=decode)
        train, validation, test = (Rows(store, s) for s in (self.train, self.validation, self.test))
        return ClientData(train, test, warnings, validation)

    def _reason_to_leave_out(self, column: str) -> Reason | None:
        """Judge a column as `describe` does, on this site's own rows of a file that is shared."""
        words = self.table.words[column]
        held = np.flatnonzero(np.bincount(words.codes - ABSENT)[1:])
        own = words
        if len(held) < len(words.spellings):
            places = np.full(len(words.spellings) + 1, ABSENT)
            places[held] = np.arange(len(held))
            own = Words(places[words.codes], [words.spellings[code] for code in held])
        return reason_to_leave_out(column, own, is_numeric(own)) if len(held) else None

    def _has_rare_class(self, rows: Index, labels: NDArray[np.float64], counts: Index) -> bool:
        return not all(self._enough(rows[labels == code]) for code in np.flatnonzero(counts))

    def _moments(self, rows: Index, values: NDArray[np.float64]) -> Moments | None:
        """Summarise these rows' values, unless a few of them would show. This overwrites them."""

        def cover(flags: Flags) -> bool:
            if self._data.group is None:
                return int(np.count_nonzero(flags)) >= self._data.min_count
            return self._enough(rows[flags])

        counted = rows_to_average(values, self._data.min_count, cover)
        if counted is None:
            return None
        values = values if counted.all() else values[counted]
        mean = values.mean()
        values -= mean
        values *= values
        return Moments(count=len(rows), mean=mean, squares=values.mean() * len(rows))

    def _unknown(self, column: str) -> str:
        declared = self._data.declares(column)
        return "that data.categories does not list" if declared else "too rare to share"

    def _unread_follow_up(self) -> Iterator[str]:
        for name in self._job.event_columns:
            column = label_columns(self._job)[name]
            if column in self.table.numbers and (self.table.numbers[column] < 0).any():
                yield f"column {column} has negative times, which count as missing."

    def beyond_ranges(self) -> Iterator[str]:
        times = [label_columns(self._job)[name] for name in self._job.event_columns]
        for column, values in self.table.numbers.items():
            if ends := self._data.range_of(column):
                low, high = ends
                allowed = len(values) / 4 * (column in times)  # times have a long tail
                if (abs(values - (low + high) / 2) > high - low).sum() > allowed:
                    yield f"column {column} has values far outside its range in data.ranges."

    def _enough(self, rows: Index) -> bool:
        least = self._data.min_count
        if self._data.group is None or len(rows) < least:
            return len(rows) >= least
        glance = rows[: GLANCE * least]
        return any(len(np.unique(self._people[some])) >= least for some in (glance, rows))

    def _known(self, column: str) -> Index:
        """Return the training rows that have a value."""
        return np.flatnonzero(self.table.known(column) & self._trains)

    def _count(self, feature: Feature) -> tuple[bool, list[int]]:
        """Return whether enough training rows lack the number, and any histogram."""
        rows = self._known(feature.name)
        has_gaps = len(rows) < len(self.train)
        if has_gaps:
            has_gaps = self._enough(np.flatnonzero(~self.table.known(feature.name) & self._trains))
        if self._data.declares(feature.name) or not self._enough(rows):
            return has_gaps, []
        z = self.table.numbers[feature.name][rows]
        z -= feature.offset
        z /= feature.scale
        if not ((z > z.min()) & (z < z.max())).any():
            return has_gaps, []
        people = None if self._data.group is None else self._people[rows]
        return has_gaps, histogram(z, people, self._data.min_count)

    def _summary_of_events(self, name: str) -> ColumnSummary:
        times, events = follow_up_of(self.table, self._job, name)
        rows = self.train[((events == 1) & ~np.isnan(times))[self.train]]
        if self._data.declares(label_columns(self._job)[name]) or not self._enough(rows):
            return ColumnSummary()
        return ColumnSummary(moments=self._moments(rows, times[rows]))

    def _summary(self, column: str) -> ColumnSummary:
        rows = self._known(column)
        if self._data.declares(column) or not self._enough(rows) or self.is_identifier(column):
            return ColumnSummary()
        moments, shared = None, []
        if column in self.table.numbers:
            moments = self._moments(rows, self.table.numbers[column][rows])
        if words := self.table.words.get(column):
            codes = words.codes[rows]
            counts = np.bincount(codes - ABSENT)
            common = np.flatnonzero(counts >= max(self._data.min_count, 1)) + ABSENT
            if self._data.group is not None:
                common = common[[self._enough(rows[codes == code]) for code in common]]
            shared = sorted(
                filter(is_shareable, (words.spellings[code] for code in common)), key=rank
            )
        return ColumnSummary(moments=moments, categories=shared)
