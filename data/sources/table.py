"""The user's own spreadsheets: one file per client, or one file split by a column."""

from functools import cached_property
from itertools import pairwise, starmap

import numpy as np

from fedpareto.core.errors import DataError, suggest
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Counts, Description
from fedpareto.core.schema import Schema
from fedpareto.core.settings.declared import columns_by_kind
from fedpareto.core.spelling import class_key, normalized_name, rank, spelt
from fedpareto.data.rows import ClientData
from fedpareto.data.tables.labels import label_columns
from fedpareto.data.tables.site import SiteTable, open_table
from fedpareto.data.tables.table import Table
from fedpareto.objectives.arrays import Floats

from .base import Access, Source

FEW_ROWS = 100


class OwnTables(Source):
    """With `on_demand`, rows are encoded only as they are taken. That suits `check`."""

    on_demand = False

    def __init__(self, job: ClientJob, access: Access) -> None:
        super().__init__(job, access)
        self._sites: dict[str, SiteTable] = {}

    def describe(self, name: str) -> Description:
        return Description(name=name, columns=self.site(name).summaries())

    def count(self, name: str, schema: Schema) -> Counts:
        return self.site(name).counts(schema)

    def binned(self, name: str, edges: list[list[float]]) -> Floats:
        return self.site(name).binned(edges)

    def load(self, name: str, schema: Schema) -> ClientData:
        data = self.site(name).encode(schema, on_demand=self.on_demand)
        self._sites.pop(name, None)  # the raw columns are no longer needed
        return data

    def clients(self) -> int | list[str]:
        if not (column := self.job.data.split_by):
            return super().clients()
        table = self._pooled
        self.access.read_ahead[self._request()] = table
        return sorted(spelt(table.words[column].spellings), key=rank)

    def site(self, name: str) -> SiteTable:
        """A few rows of a file that is shared out are picked again, since thousands add up."""
        site = self._sites.get(name) or SiteTable(self.job, name, self._table(name))
        if self.job.data.split_by is None or len(site.table) > FEW_ROWS:
            self._sites[name] = site
        return site

    def _table(self, name: str) -> Table:
        column = self.job.data.split_by
        if column is None:
            return self._read(name)
        key = class_key(name) if class_key(name) in self._rows else normalized_name(name)
        if key not in self._rows:
            raise DataError(
                f"{self._pooled.origin} has no row whose {column} is {name!r}."
                + suggest(name, self._pooled.words[column].spellings)
            )
        return self._pooled.select(self._rows[key])

    @cached_property
    def _rows(self) -> dict[str, slice]:
        """Each client's rows in `_pooled`."""
        owners = self._pooled.words[self.job.data.split_by or ""]
        ends = pairwise([0, *np.bincount(owners.codes).cumsum().tolist()])
        return dict(
            zip(map(class_key, spelt(owners.spellings)), starmap(slice, ends), strict=False)
        )

    @cached_property
    def _pooled(self) -> Table:
        """The one file, with each client's rows together, so that its table needs no copy."""
        table: Table | None = self.access.read_ahead.pop(self._request(), None)
        if table is None:
            table = self._read("")
            table.sort_by(self.job.data.split_by or "")
        return table

    def _request(self) -> str:
        """All that the one file's table depends on."""
        file, job = self.access.file_of(), self.job
        state = (file.stat().st_mtime_ns, file.stat().st_size) if file.is_file() else None
        data = job.data.model_dump(exclude={"clients"})
        return repr(
            (
                file.absolute(),
                state,
                data,
                label_columns(job),
                columns_by_kind(job),
                job.grouping_columns,
                self.policy.isolates_rows and self.access.reader,
            )
        )

    def _read(self, name: str) -> Table:
        return open_table(self.access.file_of(name), self.job, self.access.reader)
