"""One site's table: its split, what it tells the server, and its rows for training."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedpareto.core.errors import DataError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Counts
from fedpareto.core.schema import ColumnSummary, Feature, Schema
from fedpareto.core.settings.declared import columns_by_kind
from fedpareto.core.settings.sections import Shared
from fedpareto.core.spelling import normalized_name, times_of_events
from fedpareto.data.policy import DataPolicy
from fedpareto.data.reader import Reader
from fedpareto.data.rows import ClientData, Index, Rows, labelled_store, person_weights

from .binning import count_cells
from .cells import Sheet
from .columns import read_columns, read_groupings, read_words
from .dates import with_follow_up
from .encoding import encode_features, unknown_categories
from .fingerprints import fingerprints_of
from .giveaways import giveaway_in_words, giveaways_in
from .identifiers import is_numeric, reason_to_leave_out
from .labels import (
    APART,
    follow_up_of,
    has_label,
    label_columns,
    labels_of,
    never_beside,
    outcome_columns,
    require_even_follow_up,
)
from .off_scale import off_scale
from .profile import ColumnProfile, Cover, is_withheld
from .ramps import histogram
from .reading import Reading
from .screening import NAMING_PEOPLE, is_plain_measurement, readable_columns, repeating, screen
from .sheets import open_sheet
from .splitting import split_table
from .table import Reason, Table, Words
from .threads import for_each
from .units import features_in_other_units


def reading_of(job: Shared, reader: Reader) -> Reading:
    return Reading.of(job.data, strict=DataPolicy.of(job).isolates_rows, reader=reader)


def open_table(file: Path, job: ClientJob, reader: Reader = "owner") -> Table:
    numeric, words = columns_by_kind(job)
    as_text = {
        normalized_name(name)
        for name in (
            *words,
            *job.grouping_columns,
            *job.start_columns,
            job.data.group,
            job.data.split_by,
        )
        if name
    }
    only_numeric = set(map(normalized_name, numeric)) - as_text
    reading = reading_of(job, reader)
    sheet = open_sheet(file, job.data.features, reading, outcome_columns(job), only_numeric)
    return read_table(sheet, job)


def read_table(sheet: Sheet, job: ClientJob) -> Table:
    """Read the columns that the experiment uses. Labels and optional features may be absent."""
    data = job.data
    sheet = with_follow_up(sheet, job.start_columns)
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
            warning = sheet.reading.refuse_cell(text, "Such rows are left out.")
            table = table.select(np.flatnonzero(table.words[column].codes >= 0))
            table = replace(table, warnings=(*table.warnings, warning))
    table = replace(
        table,
        warnings=(
            *table.warnings,
            *_near_misses(sheet, table, job),
            *require_even_follow_up(table, job),
        ),
    )
    if DataPolicy.of(job).tells_exact_figures:
        table = _screened(table, sheet, job)
    return _with_subgroups(table, sheet, job) if job.grouping_columns else table


def _with_subgroups(table: Table, sheet: Sheet, job: ClientJob) -> Table:
    """A column that names people makes no subgroups, since its values would leave the site."""
    usable = []
    warnings = []
    for column in job.grouping_columns:
        at = sheet.find(column)
        if at is None:
            warnings.append(f"it has no column {column!r}, so it is in none of those subgroups.")
        elif reason := _reason_against_subgroups(sheet, at, job):
            warnings.append(f"column {column} holds {reason}, so it makes no subgroups.")
        else:
            usable.append(column)
    subgroups = read_groupings(sheet, table.lines, usable, job.data)
    people = {name: Words(codes, []) for name, codes in repeating(table.identifiers).items()}
    subgroups = replace(subgroups, identifiers=people)
    return replace(table, subgroups=subgroups, warnings=(*table.warnings, *warnings))


def _reason_against_subgroups(sheet: Sheet, at: int, job: ClientJob) -> Reason | None:
    if job.data.group and sheet.find(job.data.group) == at:
        return "an identifier"
    return None if job.data.declares(sheet.header[at]) else screen(sheet, at).reason


def _screened(table: Table, sheet: Sheet, job: ClientJob) -> Table:
    """Judge the sheet's columns as `describe` does, for what may be told of the table's."""
    numbers = {sheet.find(name): name for name in table.numbers if name not in table.absent}
    keys = [sheet.find(column) for column in (job.data.group, job.data.split_by) if column]
    rows = np.flatnonzero(np.isin(sheet.lines, table.lines))
    reasons = {}
    identifiers = {}
    for at in readable_columns(sheet):
        name = numbers.get(at)
        if is_plain_measurement(sheet, at, table.numbers[name] if name else None):
            continue
        reason = screen(sheet, at).reason
        if reason and name:
            reasons[name] = reason
        if reason in NAMING_PEOPLE and at not in keys:
            identifiers[sheet.header[at]], _ = read_words(sheet, at, rows)
    return replace(table, reasons=reasons, identifiers=identifiers)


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
        self.train, self.validation, self.test, self._folds = split_table(job, name, table)
        self._trains = np.zeros(len(table), bool)
        self._trains[self.train] = True
        self._job = job
        self._data = job.data
        self._people = np.arange(len(table))
        group = []
        if job.data.group is not None:
            self._people = table.words[job.data.group].codes
            group = [self._people]
        self._enough_to_learn = Cover(job.data.min_count, group)
        own_identifiers = {name: words.compact() for name, words in table.identifiers.items()}
        self._repeating = repeating(own_identifiers)
        self._cover = Cover(job.data.min_count, [*group, *self._repeating.values()])

    def summaries(self) -> dict[str, ColumnSummary]:
        """Tell the profile of each column's training rows, unless the column is declared."""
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
            spec = schema.specs[name]
            labels = labels_of(self.table, self._job, spec)
            rows = self.train[~np.isnan(labels[self.train])]
            if spec.classes and self._cover(rows):
                counts = np.bincount(labels[rows].astype(int), minlength=len(spec.classes))
                if all(self._cover(rows[labels[rows] == code]) for code in np.flatnonzero(counts)):
                    found.classes[name] = counts.tolist()
        return found

    def binned(self, edges: Sequence[Sequence[float]]) -> NDArray[np.float64]:
        """Count the training rows for a private opening. These counts must get noise."""
        weights = person_weights(self._people[self.train])
        return count_cells(self.table, self._job, edges, rows=self.train, weights=weights)

    def is_identifier(self, column: str) -> bool:
        """Tell a column that names people from one that measures or sorts them."""
        words = self.table.words.get(column)
        return is_withheld(self._reason(column), words, is_label=self._is_label(column))

    def encode(self, schema: Schema, *, on_demand: bool = False) -> ClientData:
        table, features = self.table, schema.features
        assert features is not None
        warnings = list(self.table.warnings)
        warnings += [
            f"column {column} looks like an identifier, so none of its values is shared. "
            "If it holds categories, list them in [data.categories]."
            if self.is_identifier(column) and not self._data.declares(column)
            else f"column {column} has categories {self._unknown(column)}; they count as missing."
            for column in unknown_categories(table, features)
        ]
        warnings += self.too_few_people()
        warnings += self.beyond_ranges()
        warnings += self._unread_follow_up()
        warnings += starmap(giveaway_in_words, self.giveaways.items())
        warnings += [f"column {name} {APART}" for name in self.apart_from_labels]
        if self._job.model.is_additive:
            warnings += off_scale(table, self._job, schema)
        if self._job.only_scores:
            warnings += [
                f"column {found.column} seems to be in another unit than in training."
                for found in features_in_other_units(table, features, self._data)
            ]
        labels = {}
        for name, column in label_columns(self._job).items():
            labels[name] = values = labels_of(self.table, self._job, schema.specs[name])
            if (np.isnan(values) & has_label(self.table, self._job, name)).any():
                warnings.append(self._unusable_labels(name, column))
            for side in (self.train, self.validation, self.test):
                if not self._enough_to_learn(side[~np.isnan(values[side])]):
                    values[side] = np.nan
        x = np.empty((len(table), 0)) if on_demand else encode_features(table, features)
        store = replace(labelled_store(x, labels), people=self._people, folds=self._folds)
        if on_demand:

            def decode(rows: torch.Tensor) -> torch.Tensor:
                return torch.from_numpy(encode_features(table.select(rows.numpy()), features))

            store = replace(store, x=torch.arange(len(table)), decode=decode)
        train, validation, test = (Rows(store, s) for s in (self.train, self.validation, self.test))
        return ClientData(
            train=train,
            test=test,
            warnings=warnings,
            validation=validation,
            fingerprints=None if on_demand else fingerprints_of(table, self._job),
            subgroups=table.subgroups,
            table=table if self._job.analysis else None,
        )

    @cached_property
    def giveaways(self) -> dict[str, str]:
        """In an analysis, such a term shows as separation."""
        return {} if self._job.analysis else giveaways_in(self.table, self._job)

    @cached_property
    def apart_from_labels(self) -> list[str]:
        labels = [self.table.known(column) for column in outcome_columns(self._job)]
        if any(map(np.all, labels)):
            return []
        return never_beside({name: self.table.known(name) for name in self._data.features}, labels)

    def _is_label(self, column: str) -> bool:
        is_group = normalized_name(column) == normalized_name(self._data.group or "")
        return column in label_columns(self._job).values() and not is_group

    def _reason(self, column: str) -> Reason | None:
        """Words are judged on this site's own rows, if it shares a file with others."""
        if self._data.group and normalized_name(column) == normalized_name(self._data.group):
            return "an identifier"
        if column not in self.table.words:
            return self.table.reasons.get(column)
        words = self.table.words[column].compact()
        return reason_to_leave_out(column, words, is_numeric(words)) if words.spellings else None

    def too_few_people(self) -> Iterator[str]:
        """Warn of each identifier by which no figure could cover enough people."""
        for column, people in self._repeating.items():
            if not Cover(self._cover.least, [people])(self.train):
                yield (
                    f"column {column} names fewer than {self._cover.least} people, so nothing is "
                    "told of any column. Rename it if it does not name people."
                )

    def _unusable_labels(self, name: str, column: str) -> str:
        column = self._job.event_columns.get(name, column)
        if column in self.table.words:
            return f"{name} has classes {self._unknown(column)}; their rows are left out."
        return f"{name} has values that its kind cannot have; their rows are left out."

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

    def _known(self, column: str) -> Index:
        """Return the training rows that have a value."""
        return np.flatnonzero(self.table.known(column) & self._trains)

    def _count(self, feature: Feature) -> tuple[bool, list[int]]:
        """Return whether enough training rows lack the number, and any histogram."""
        rows = self._known(feature.name)
        has_gaps = len(rows) < len(self.train)
        if has_gaps:
            has_gaps = self._cover(np.flatnonzero(~self.table.known(feature.name) & self._trains))
        if self._data.declares(feature.name) or not self._cover(rows):
            return has_gaps, []
        if self.is_identifier(feature.name):
            return has_gaps, []
        z = self.table.numbers[feature.name][rows]
        z -= feature.offset
        z /= feature.scale
        if not ((z > z.min()) & (z < z.max())).any():
            return has_gaps, []
        identifiers = self._cover.identifiers
        people = np.array([own[rows] for own in identifiers]) if identifiers else None
        return has_gaps, histogram(z, people, self._data.min_count)

    def _summary_of_events(self, name: str) -> ColumnSummary:
        times, events = follow_up_of(self.table, self._job, name)
        rows = self.train[((events == 1) & ~np.isnan(times))[self.train]]
        column = label_columns(self._job)[name]
        if self._data.declares(column):
            return ColumnSummary()
        profile = ColumnProfile.of(
            rows, self._cover, numbers=times, reason=self._reason(column), is_label=True
        )
        return ColumnSummary(moments=profile.moments)

    def _summary(self, column: str) -> ColumnSummary:
        if self._data.declares(column):
            return ColumnSummary()
        profile = ColumnProfile.of(
            self._known(column),
            self._cover,
            numbers=self.table.numbers.get(column),
            words=self.table.words.get(column),
            reason=self._reason(column),
            is_label=self._is_label(column),
        )
        return ColumnSummary(moments=profile.moments, categories=profile.categories)
