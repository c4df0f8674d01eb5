"""How a file is to be read, and what happens to a cell that cannot be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from fedpareto.core.errors import DataError
from fedpareto.core.settings.sections import EVERY_COLUMN, Data
from fedpareto.data.reader import Reader


@dataclass(frozen=True)
class Reading:
    """The keys that say how to read a file.

    If `strict`, no row may change how another is read, as differential privacy requires. Nor may
    rows together make a run fail, so only `check` refuses what shows in a comparison of rows.
    """

    decimal: str | None = None
    missing: Sequence[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    optional: Sequence[str] = ()
    strict: bool = False
    reader: Reader = "owner"
    missing_by_column: Mapping[str, Sequence[str]] = field(default_factory=dict)
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    hidden_rows: str | None = None

    @classmethod
    def of(cls, data: Data, *, strict: bool = False, reader: Reader = "owner") -> Self:
        by_column = dict(data.missing_by_column)
        return cls(
            decimal=data.decimal,
            missing=by_column.pop(EVERY_COLUMN, []),
            encoding=data.encoding,
            sheet=data.sheet,
            optional=data.optional,
            strict=strict,
            reader=reader,
            missing_by_column=by_column,
            categories=data.categories,
            hidden_rows=data.hidden_rows,
        )

    @property
    def compares_rows(self) -> bool:
        return not self.strict or self.reader == "check"

    @property
    def forgives(self) -> bool:
        return self.strict and self.reader == "site"

    def refuse_cell(self, text: str, instead: str = "It counts as missing.") -> str:
        """Raise, or return a warning where the server must not see a site fail over one row."""
        if self.forgives:
            return f"{text} {instead}"
        raise DataError(text)

    def refuse_rows(self, text: str) -> str:
        """Raise for what shows only beside other rows, or return a warning if none may count."""
        if self.compares_rows:
            raise DataError(text)
        return f"{text} With privacy.epsilon, it is taken as it stands."

    def quote(self, cell: object) -> str:
        """A running site's messages go into the system's log, so they show no value."""
        return (
            "its value, which `fedpareto check` shows,"
            if self.reader == "site"
            else f"{cell!r:.60}"
        )
