"""A table's rows, grouped by the values or the quartiles of one column."""

import itertools
from collections.abc import Sequence

import numpy as np

from fedpareto.core.protocol.messages import MOST_GROUPS
from fedpareto.core.schema import is_shareable
from fedpareto.core.spelling import rank, spelt
from fedpareto.objectives.arrays import Floats, Index

from .table import Table

FEW_NUMBERS = 10
BLANK = "(blank)"
QUARTILES = (0.25, 0.5, 0.75)


def has_many_numbers(table: Table, column: str) -> bool:
    return column in table.numbers and len(table.words[column].compact().spellings) > FEW_NUMBERS


def own_cuts(table: Table, column: str) -> list[float] | None:
    """Return a column's quartiles, or None if it is grouped by its values."""
    if not has_many_numbers(table, column):
        return None
    values = table.numbers[column][table.known(column)]
    cuts = np.unique(np.quantile(values, QUARTILES, method="inverted_cdf"))
    return list(cuts[cuts < values.max()].tolist())


def groups_of(table: Table, column: str, cuts: Sequence[float] | None) -> dict[str, Index]:
    """Return each group's rows: between some cuts, or else by value. Too many values give none."""
    words = table.words[column].compact()
    if cuts is None:
        names = spelt(words.spellings) if len(words.spellings) <= MOST_GROUPS else []
        ordered = sorted(filter(is_shareable, names), key=rank)
        groups = {name: np.flatnonzero(words.codes == names.index(name)) for name in ordered}
        blank = ~np.isin(words.codes, [names.index(name) for name in ordered])
    else:
        values: Floats = table.numbers.get(column, np.full(len(table), np.nan))
        blank = np.isnan(values)
        places = np.where(blank, -1, np.searchsorted(cuts, values))
        groups = {name: np.flatnonzero(places == at) for at, name in enumerate(spans_of(cuts))}
    if groups:
        groups[BLANK + " " * (BLANK in groups)] = np.flatnonzero(blank)
    return {name: rows for name, rows in groups.items() if len(rows)}


def spans_of(cuts: Sequence[float]) -> list[str]:
    """The lowest and the highest value of all are each one patient's, and so are not named."""
    ends = [f"{cut:.12g}" for cut in cuts]
    if not ends:
        return ["all"]
    middle = [f"over {low} to {high}" for low, high in itertools.pairwise(ends)]
    return [f"up to {ends[0]}", *middle, f"over {ends[-1]}"]
