"""The cohort table, as a journal prints it: a row for each figure, and a column for each group."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedpareto.objectives.arrays import Flags, Floats

from .cohort import BINS, BLANK, NOISY_CUT, PEOPLE, ROWS, SQUARES, TOTAL, Variable
from .small_cells import are_few, hidden_columns, merged_levels

HIDDEN = "–"
HEADER = ("variable", "statistic", "all")
QUARTILES = np.array([0.25, 0.5, 0.75])
FEW_VALUES = 6
"""A number with no more values is counted by them. Its mean and spread would tell a rare one."""
CLEAR_COUNT, CLEAR_MEAN = 3, 20
"""A noisy count must be so many times its noise for itself to be shown, and for its mean."""

Row = list[str]
Partition = Mapping[str, Floats]
"""The sums of some groups that make up all rows, such as the sites, by their titles."""


def merged_groups(groups: Partition, least: int) -> dict[str, list[int]]:
    """Merge the groups of too few people. Return the places of those under each title."""
    names = list(groups)
    people = np.array([sums[0, PEOPLE] for sums in groups.values()])
    return {" or ".join(names[at] for at in own): own for own in merged_levels(people, least)}


def exact_table(
    variables: Sequence[Variable], whole: Floats, partitions: Sequence[Partition], least: int
) -> list[Row]:
    """Return the header and the rows. No cell covers fewer than `least` people.

    The first variable has all rows in its one cell.
    """
    columns, titles = [whole[None]], []
    for partition in partitions:
        sums, merged = np.array(list(partition.values())), merged_groups(partition, least)
        if len(merged) > 1:
            columns.append(np.stack([sums[places].sum(0) for places in merged.values()]))
            titles += list(merged)
    sizes = np.concatenate([own[:, 0, ROWS] for own in columns])
    header = [*HEADER, *titles]
    if are_few(whole[:1, PEOPLE], least).any():
        return [header]
    table = [header, ["rows", "n", *(f"{size:.0f}" for size in sizes)]]
    ends = np.cumsum([0, *(variable.cells for variable in variables)])
    for variable, start, end in zip(variables[1:], ends[1:], ends[2:], strict=False):
        parts = [own[:, start:end] for own in columns[: 1 if variable.only_in_all else None]]
        for row in _rows_of(variable, parts, least):
            table.append([variable.name, *row, *[""] * (len(header) - 1 - len(row))])
    return table


def _rows_of(variable: Variable, parts: Sequence[Floats], least: int) -> Iterator[Row]:
    """Each part has the shape (columns, cells, 4). The first is the one column of all rows."""
    if variable.levels is not None:
        return _counts([*variable.levels, BLANK], parts, least)
    [whole] = parts[0]
    filled = np.flatnonzero(whole[:BINS, ROWS] > 0.5)
    moments = [_moments(whole[at : at + 1]) for at in filled[: FEW_VALUES + 1]]
    if len(filled) <= FEW_VALUES and all(spread < 1e-3 for _, spread in moments):
        values = [variable.centre + variable.scale * z for z, _ in moments]
        names = [f"{own * (abs(own) > 1e-6 * variable.scale):z.6g}" for own in values]
        is_rare = are_few(whole[filled, PEOPLE], least)
        names = ["other" if rare else name for name, rare in zip(names, is_rare, strict=True)]
        return _counts([*names, BLANK], [own[:, [*filled, BINS]] for own in parts], least)
    return _numbers(variable, parts, least)


def _counts(names: Sequence[str], parts: Sequence[Floats], least: int) -> Iterator[Row]:
    levels = merged_levels(parts[0][0, :, PEOPLE], least)
    merged = [np.stack([own[:, level].sum(1) for level in levels], 1) for own in parts]
    hidden = _hidden([own[..., PEOPLE] for own in merged], parts, least)
    rows = np.concatenate(merged)[..., ROWS]
    for at, level in enumerate(levels):
        cells = (f"{own[at]:.0f} ({own[at] / own.sum():.1%})" for own in rows)
        yield [
            " or ".join(dict.fromkeys(names[place] for place in level)),
            *_without(hidden, cells),
        ]


def _numbers(variable: Variable, parts: Sequence[Floats], least: int) -> Iterator[Row]:
    """A mean would give away a few values beside a common one, so those count as a cell too."""
    commonest = parts[0][0, :BINS, ROWS].argmax()
    known = [own[:, :BINS, PEOPLE].sum(1) for own in parts]
    cells = [
        np.column_stack([people, people - own[:, commonest, PEOPLE]])
        for people, own in zip(known, parts, strict=True)
    ]
    hidden = _hidden(cells, parts, least)
    people = np.concatenate(known)
    bins = np.concatenate(parts)[:, :BINS]

    def mean_text(own: Floats) -> str:
        mean, spread = _moments(own)
        return f"{_value(variable, mean)} ({_text(spread * variable.scale, variable.scale)})"

    def median_text(own: Floats) -> str:
        low, median, high = (_value(variable, z) for z in _quartiles(own))
        return f"{median} ({low} to {high})"

    for title, text, fewest in (("mean (SD)", mean_text, 1), ("median (IQR)", median_text, 4)):
        is_hidden = hidden | (people < fewest * least - 1e-6) | hidden[0]
        yield [title, *(HIDDEN if h else text(own) for h, own in zip(is_hidden, bins, strict=True))]
    gaps = [np.stack([own[:, :BINS].sum(1), own[:, BINS]], 1) for own in parts]
    yield from (row for row in _counts(["known", BLANK], gaps, least) if row[0] == BLANK)


def _hidden(people: Sequence[Floats], parts: Sequence[Floats], least: int) -> Flags:
    """Flag the columns to hide in each of the `parts`, whose cells have so many `people`."""
    flags = [
        hidden_columns(own, least, is_blank=part[:, :-1, ROWS].sum(1) < 0.5)
        for own, part in zip(people, parts, strict=True)
    ]
    return np.concatenate(flags)


def _without(hidden: Flags, cells: Iterator[str]) -> Iterator[str]:
    return (HIDDEN if is_hidden else cell for is_hidden, cell in zip(hidden, cells, strict=True))


def _moments(bins: Floats) -> tuple[float, float]:
    rows, _, total, squares = bins.sum(0).tolist()
    return total / rows, math.sqrt(max(squares - total**2 / rows, 0) / max(rows - 1, 1))


def _quartiles(bins: Floats) -> Floats:
    """Within a bin, the values are taken to lie evenly about their mean."""
    rows = bins[:, ROWS]
    ranks = QUARTILES * rows.sum()
    at = rows.cumsum().searchsorted(ranks)
    means = bins[at, TOTAL] / rows[at]
    widths = np.sqrt(12 * (bins[at, SQUARES] / rows[at] - means**2).clip(0))
    quartiles: Floats = means + widths * (0.5 - (rows.cumsum()[at] - ranks) / rows[at])
    return quartiles


def _value(variable: Variable, z: float) -> str:
    return _text(variable.centre + variable.scale * z, variable.scale)


def _text(value: float, scale: float) -> str:
    """Give as many decimals as show three digits of the column's spread."""
    return f"{value:z.{max(2 - math.floor(math.log10(scale)), 0)}f}"


def noisy_table(
    variables: Sequence[Variable], sums: Floats, titles: Sequence[str], noise: float
) -> list[Row]:
    """`noise` is the deviation on each of the `sums`, whose first cell counts all rows."""
    shown = np.flatnonzero(sums[:, 0] > CLEAR_COUNT * noise)
    rest = np.delete(sums[:, 0], shown)
    is_rest_empty = len(shown) > 0 and rest.sum() < CLEAR_COUNT * noise * math.sqrt(len(rest))
    counted = sums[shown] if is_rest_empty else sums  # an empty group would add only noise
    whole = counted.sum(0, keepdims=True)
    shown = shown if len(shown) > 1 else shown[:0]
    columns = np.concatenate([whole, sums[shown]])
    noises = noise * np.sqrt([len(counted), *[1] * len(shown)])
    sizes = columns[:, 0].clip(1)

    def counts(cells: Floats, wholes: Floats) -> list[str]:
        return [
            f"{count:.0f} ({min(count / size, 1):.0%})" if count > CLEAR_COUNT * own else HIDDEN
            for count, size, own in zip(cells, wholes.clip(1), noises, strict=True)
        ]

    table = [
        [*HEADER, *(titles[at] for at in shown.tolist())],
        ["rows", "n", *(f"{n:.0f}" for n in sizes)],
    ]
    table.append(["noise on a count", "SD", *(f"{own:.0f}" for own in noises)])
    ends = np.cumsum([0, *(variable.noisy_cells for variable in variables)])
    for variable, start, end in zip(variables[1:], ends[1:], ends[2:], strict=False):
        own = columns[:, start:end]
        if variable.levels is None:
            means, errors = zip(*map(_noisy_mean, [variable] * len(own), own, noises), strict=True)
            rows = [
                ["mean (SD)", *means],
                ["noise on the mean", *errors],
                [BLANK, *counts(sizes - own[:, 0], sizes)],
            ]
        else:
            names = [*variable.levels, BLANK]
            rows = [
                [name, *counts(cells, own.clip(0).sum(1))]
                for name, cells in zip(names, own.T, strict=True)
            ]
        table += [[variable.name, *row] for row in rows if row[:2] != [BLANK, HIDDEN]]
    return table


def _noisy_mean(variable: Variable, sums: Floats, noise: float) -> tuple[str, str]:
    """Return the cell of the mean, and the deviation of its noise."""
    known, total, squares = sums.tolist()
    if known < CLEAR_MEAN * noise:
        return HIDDEN, HIDDEN
    mean = NOISY_CUT * total / known
    variance = NOISY_CUT**2 * (squares / known + 1) / 2 - mean**2
    is_clear = variance > CLEAR_COUNT * NOISY_CUT**2 * noise / known / math.sqrt(2)
    spread = _text(math.sqrt(variance) * variable.scale, variable.scale) if is_clear else HIDDEN
    error = _text(NOISY_CUT * noise / known * variable.scale, variable.scale)
    return f"{_value(variable, mean)} ({spread})", error
