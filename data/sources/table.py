"""The user's own spreadsheets: one file per client, or one file split by a column."""

from functools import cached_property

import numpy as np

from fedpareto.core.errors import DataError, suggest
from fedpareto.core.labels import identity, rank
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Counts, Description
from fedpareto.core.task import Schema

from ..rows import ClientData
from ..tables.columns import Table
from ..tables.sheets import open_sheet
from ..tables.site import SiteTable, read_table
from .base import Access, Source


class OwnTables(Source):
    def __init__(self, job: ClientJob, access: Access) -> None:
        super().__init__(job, access)
        self._sites: dict[str, SiteTable] = {}

    def describe(self, name: str) -> Description:
        return Description(name=name, columns=self.site(name).summaries())

    def count(self, name: str, schema: Schema) -> Counts:
        return self.site(name).counts(schema)

    def load(self, name: str, schema: Schema) -> ClientData:
        data = self.site(name).encode(schema)
        del self._sites[name]  # the raw columns are no longer needed
        return data

    def clients(self) -> int | list[str]:
        column = self.job.data.split_by
        return (
            sorted(self._pooled.words[column].spellings, key=rank) if column else super().clients()
        )

    def site(self, name: str) -> SiteTable:
        if name not in self._sites:
            self._sites[name] = SiteTable(self.job, name, self._table(name))
        return self._sites[name]

    def _table(self, name: str) -> Table:
        column = self.job.data.split_by
        if column is None:
            return self._read(name)
        owners = self._pooled.words[column]
        keys = [identity(owner) for owner in owners.spellings]
        if identity(name) not in keys:
            raise DataError(
                f"{self._pooled.origin} has no row whose {column} is {name!r}."
                + suggest(name, owners.spellings)
            )
        return self._pooled.select(np.flatnonzero(owners.codes == keys.index(identity(name))))

    @cached_property
    def _pooled(self) -> Table:
        return self._read("")

    def _read(self, name: str) -> Table:
        sheet = open_sheet(self.access.file_of(name), self.job.data.features)
        return read_table(sheet, self.job)
