"""Rows that sum up or average the others. They are told by their values, in any language."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .threads import for_each

Floats = NDArray[np.float64]

MOST_COLUMNS, MOST_SEARCHED, FOOT_ROWS = 32, 4, 8
LEAST_TERMS, SURE_TERMS = 8, 20
ROUNDING, CHANCE = 1e-3, 1e-6
FINER = 1e-3
"""The chance that a value has more decimals than all others in its column."""


def summary_rows(columns: Sequence[Floats]) -> list[int]:
    """Return the rows that are statistics of the others, in order.

    Sums may stand anywhere, and means in the first or the last rows. Other statistics are told
    only beside one of those.
    """
    columns = [values for values in columns[:MOST_COLUMNS] if len(values) > 2]
    if not columns:
        return []
    count = len(columns[0])
    foot = range(max(count - FOOT_ROWS, 2), count)
    places = range(len(columns))
    sums = for_each(places[:MOST_SEARCHED], lambda at: _running_sums(columns[at]), count)
    running = {row for rows in sums.values() for row in rows}
    inner = [*for_each(places, lambda at: _Statistics(columns[at][1 : foot.start]), count).values()]
    above = _joined(inner, columns, [0])
    for row in sorted(running - set(foot))[:FOOT_ROWS]:
        if _is_sum([_Statistics(values[:row]) for values in columns], _cells(columns, row)):
            return [row]
    found: list[int] = []
    for row in foot:
        cells = _cells(columns, row)
        beside = found and _is_any_statistic([values[: found[0]] for values in columns], cells)
        if beside or _is_sum(above, cells) or _is_mean(above, cells):
            found.append(row)
        elif not found:
            above = _joined(above, columns, [row])
    if found:
        return found
    below, cells = _joined(inner, columns, foot), _cells(columns, 0)
    return [0] if _is_sum(below, cells) or _is_mean(below, cells) else []


class _Statistics:
    """Of some rows of one column."""

    def __init__(self, values: Floats) -> None:
        known = values[~np.isnan(values)]
        self.count, self.terms = len(known), int(np.count_nonzero(known != 0))
        self.total = float(known.sum())
        self.largest = float(max(known.max(initial=0), -known.min(initial=0)))
        self.sample = known[:1000].copy()

    def add(self, value: float) -> None:
        if not np.isnan(value):
            self.count, self.terms = self.count + 1, self.terms + (value != 0)
            self.total, self.largest = self.total + value, max(self.largest, abs(value))
            self.sample = np.append(self.sample, value)

    def sums_to(self, value: float) -> bool:
        return abs(value - self.total) <= ROUNDING * abs(value)

    def averages_to(self, value: float) -> bool:
        return self.count > 0 and _rounds_to(self.total / self.count, value)


def _joined(
    parts: Sequence[_Statistics], columns: Sequence[Floats], rows: Sequence[int]
) -> list[_Statistics]:
    """Return the statistics with these rows added."""
    joined = list(map(copy.copy, parts))
    for known, values in zip(joined, columns, strict=True):
        for row in rows:
            known.add(float(values[row]))
    return joined


def _cells(columns: Sequence[Floats], row: int) -> list[float]:
    return [float(values[row]) for values in columns]


def _running_sums(values: Floats) -> list[int]:
    """Return the first rows that hold the sum of all above them."""
    terms = np.where(np.isnan(values), 0, values)
    close = np.abs(terms.cumsum() - 2 * terms) < ROUNDING * np.abs(terms)
    return [int(row) for row in np.flatnonzero(close)[:FOOT_ROWS]]


def _filled(others: Sequence[_Statistics], cells: list[float]) -> list[tuple[_Statistics, float]]:
    return [pair for pair in zip(others, cells, strict=True) if not np.isnan(pair[1])]


def _is_sum(others: Sequence[_Statistics], cells: list[float]) -> bool:
    """A few counts, or numbers that cancel, may add up by chance. Then most cells must agree."""
    filled = _filled(others, cells)
    summed = [
        known for known, cell in filled if known.sums_to(cell) and abs(cell) > 2 * known.largest
    ]
    is_sure = any(
        known.terms >= SURE_TERMS and abs(known.total) > np.abs(known.sample).sum() / 2
        for known in summed
    )
    agreeing = sum(known.sums_to(cell) or known.averages_to(cell) for known, cell in filled)
    most = 2 * agreeing > len(filled)
    return is_sure or (most and sum(known.terms for known in summed) >= LEAST_TERMS)


def _is_mean(others: Sequence[_Statistics], cells: list[float]) -> bool:
    """Every cell must be its column's mean, to more digits than chance gives.

    A value that other rows have too proves nothing: it may be a gap that was filled by the mean.
    """
    chance, filled = 1.0, _filled(others, cells)
    for known, cell in filled:
        if not known.averages_to(cell):
            return False
        if known.count >= LEAST_TERMS and cell not in known.sample and known.sample.std():
            place = _last_place(cell)
            chance *= min(max(place / float(known.sample.std()) / 2, 1e-4), 1)
            if all(_last_place(value) > place for value in known.sample.tolist()):
                chance *= FINER
    return chance < CHANCE


def _is_any_statistic(columns: Sequence[Floats], cells: list[float]) -> bool:
    pairs = [(v[~np.isnan(v)], c) for v, c in zip(columns, cells, strict=True) if not np.isnan(c)]
    return all(len(values) > 1 for values, _ in pairs) and any(
        all(_rounds_to(float(statistic(values)), cell) for values, cell in pairs)
        for statistic in (np.mean, np.median, np.min, np.max, np.std, _sample_deviation, len)
    )


def _sample_deviation(values: Floats) -> float:
    return float(values.std(ddof=1))


def _last_place(value: float) -> float:
    """The size of a number's last digit, as far as its value shows."""
    return next((10.0**-digits for digits in range(9) if round(value, digits) == value), 1e-9)


def _rounds_to(exact: float, shown: float) -> bool:
    return abs(exact - shown) <= 0.5001 * _last_place(shown) + 1e-12 * abs(shown)
