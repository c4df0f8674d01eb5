"""Which of a site's rows are for training, for validation and for testing."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.labels import identity, tidy
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import derive, generator

from ..partitions import split
from ..rows import Index
from .columns import Table

BLOCK_ROWS = 2**14  # as many as stay in the cache


def split_table(job: ClientJob, name: str, table: Table) -> tuple[Index, Index, Index]:
    """Return the training, validation and test rows. Validation rows never move a test row."""
    data = job.data
    if data.group is None and data.split == "random":
        rng = generator(job.seed, "split", name)
        rest, test = split(len(table), data.test_fraction, rng)
        train, validation = split(
            len(rest), data.validation_fraction / (1 - data.test_fraction), rng
        )
        return rest[train], rest[validation], test
    fold = identity if job.noisy else _as_first_released
    if data.group is None:
        draws = _by_values(job.seed, table, fold)
    else:  # the side depends on the group's value alone, so a patient at two sites has one side
        groups = table.words[data.group]
        keys = [derive(job.seed, "split", fold(group)) / 2**63 for group in groups.spellings]
        draws = np.array(keys)[groups.codes]
    sides = np.digitize(draws, np.cumsum([data.test_fraction, data.validation_fraction]))
    return np.flatnonzero(sides == 2), np.flatnonzero(sides == 1), np.flatnonzero(sides == 0)


def _as_first_released(text: str) -> str:
    """Keep typeset punctuation, so that a row with `18–25` stays on the side that it always had."""
    return tidy(text).casefold()


def _by_values(seed: int, table: Table, fold: Callable[[str], str]) -> NDArray[np.float64]:
    """Draw a number in [0, 1) from each row's values, whatever the order of rows and columns.

    Equal rows are told apart by counting them, so that a table with few distinct rows is still
    split in the right shares.
    """
    rows = np.full(len(table), derive(seed, "split"), np.uint64)
    for name in {*table.numbers, *table.words}:
        if words := table.words.get(name):
            keys = [derive(fold(word)) for word in words.spellings]
            bits = np.array([*keys, 0], np.uint64)[words.codes]
        else:
            bits = (table.numbers[name] + 0.0).view(np.uint64)
        bits ^= np.uint64(derive(fold(name)))
        known = table.known(name)
        for start in range(0, len(rows), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            rows[block] += _scramble(bits[block]) * known[block]
    order = np.argsort(rows, kind="stable")
    repeats = np.empty(len(rows), np.uint64)
    repeats[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    draws: NDArray[np.float64] = (_scramble(_scramble(rows) + repeats) >> 11) / 2**53
    return draws


def _scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64, with which a change of one bit changes half of them."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return (bits ^ (bits >> 31)).astype(np.uint64)
