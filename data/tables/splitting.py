"""Which of a site's rows are for training, for validation and for testing."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import derive, generator
from fedpareto.core.spelling import caseless, normalized_name
from fedpareto.data.partitions import split
from fedpareto.data.rows import Index

from .arrays import as_arrow, values_of
from .columns import Table
from .threads import for_each

BLOCK_ROWS = 2**16  # as many as stay in the cache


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
    fold = normalized_name if data.fold_punctuation else caseless
    if data.group is None:
        draws = _by_values(job.seed, table, fold)
    else:  # the side depends on the group's value alone, so a patient at two sites has one side
        groups = table.words[data.group]
        keys = [derive(job.seed, "split", fold(group)) / 2**63 for group in groups.spellings]
        draws = np.array(keys)[groups.codes]
    sides = np.digitize(draws, np.cumsum([data.test_fraction, data.validation_fraction]))
    return np.flatnonzero(sides == 2), np.flatnonzero(sides == 1), np.flatnonzero(sides == 0)


def _by_values(seed: int, table: Table, fold: Callable[[str], str]) -> NDArray[np.float64]:
    """Draw a number in [0, 1) from each row's values, whatever the order of rows and columns.

    Equal rows are told apart by counting them, so that a table with few distinct rows is still
    split in the right shares.
    """
    rows = np.full(len(table), derive(seed, "split"), np.uint64)
    salts = {name: np.uint64(derive(fold(name))) for name in {*table.numbers, *table.words}}
    keys = {
        name: np.array([*(derive(fold(word)) for word in words.spellings), 0], np.uint64)
        for name, words in table.words.items()
    }

    def add_cells(start: int) -> None:
        part = table.select(block := slice(start, start + BLOCK_ROWS))
        for name, salt in salts.items():
            if name in keys:
                bits = keys[name][part.words[name].codes]
            else:
                bits = (part.numbers[name] + 0.0).view(np.uint64)
            bits ^= salt
            _scramble(bits)[~part.known(name)] = 0
            rows[block] += bits

    for_each(range(0, len(rows), BLOCK_ROWS), add_cells, len(rows))
    repeats = _equals_above(rows)
    draws: NDArray[np.float64] = (_scramble(_scramble(rows) + repeats) >> 11) / 2**53
    return draws


def _equals_above(rows: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Count, for each row, the earlier ones that equal it."""
    kinds = values_of(as_arrow(rows).dictionary_encode().indices, np.int32).astype(np.int64)
    places, repeats = np.arange(len(rows)), np.empty(len(rows), np.uint64)
    ordered, order = np.divmod(np.sort(kinds * len(rows) + places), len(rows))  # a stable sort
    sizes = np.bincount(kinds)
    repeats[order] = places - (sizes.cumsum() - sizes)[ordered]
    return repeats


def _scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64, with which a change of one bit changes half of them.

    It works in place.
    """
    bits ^= bits >> 30
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return bits
