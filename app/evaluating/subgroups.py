"""A table's rows, grouped by the values or the quartiles of one column."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.errors import UserError
from fedpareto.core.spelling import normalized_name, rank
from fedpareto.data.rows import Index
from fedpareto.data.tables.columns import ABSENT, Table
from fedpareto.data.tables.numbers import parse_number
from fedpareto.predicting.tables import Predictor

FEW_NUMBERS, MOST_GROUPS = 10, 50
BLANK = "(blank)"


def subgroups(predictor: Predictor, file: Path, table: Table, column: str) -> dict[str, Index]:
    """Return each group's rows. `table` holds the column as words."""
    words = table.words[column]
    codes, names = words.codes, words.spellings
    categorical = {normalized_name(f.name) for f in predictor.features if f.categories is not None}
    if (
        len(names) > FEW_NUMBERS
        and normalized_name(column) not in categorical
        and all(parse_number(name) is not None for name in names)
    ):
        if column not in table.numbers:  # only now is it known that it needs a number's checks
            table = predictor.read(predictor.open(file), [column])
        values = table.numbers[column]
        known = values[codes != ABSENT]
        cuts = np.quantile(known, [0.25, 0.5, 0.75], method="inverted_cdf")
        quartiles = np.where(codes == ABSENT, ABSENT, cuts.searchsorted(values))
        members = (np.flatnonzero(quartiles == at) for at in range(4))
        filled = [rows for rows in members if len(rows)]
        groups = {
            _span(values[rows], first=rows is filled[0], last=rows is filled[-1]): rows
            for rows in filled
        }
    elif len(names) > MOST_GROUPS:
        raise UserError(
            f"--by {column} would make {len(names):,} groups. Choose a column of plain numbers, or "
            f"one with at most {MOST_GROUPS} values."
        )
    else:
        groups = {
            name: np.flatnonzero(codes == names.index(name)) for name in sorted(names, key=rank)
        }
    if len(blank := np.flatnonzero(codes == ABSENT)):
        groups[BLANK + " " * (BLANK in groups)] = blank
    return groups


def _span(values: NDArray[np.float64], *, first: bool, last: bool) -> str:
    """The lowest and the highest value of all are each one patient's, and so are not named."""
    low, high = f"{values.min():.12g}", f"{values.max():.12g}"
    if low == high:
        return low
    if first or last:
        return "all" if first and last else f"up to {high}" if first else f"from {low}"
    return f"{low} to {high}"
