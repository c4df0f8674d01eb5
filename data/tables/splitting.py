"""Which of a site's rows are for training, for validation and for testing, and their folds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import derive, generator
from fedpareto.core.spelling import caseless, normalized_name
from fedpareto.data.partitions import split
from fedpareto.data.rows import Index
from fedpareto.objectives.arrays import midpoints

from .arrays import as_arrow, values_of
from .hashing import scramble
from .table import Table
from .threads import for_each

BLOCK_ROWS = 2**16  # as many as stay in the cache


class Split(NamedTuple):
    """A table's rows by their side. `folds` has each row's fold from 0, if the job has folds."""

    train: Index
    validation: Index
    test: Index
    folds: Index | None


def split_table(job: ClientJob, name: str, table: Table) -> Split:
    """Validation rows never move a test row. A run that only scores holds no row out."""
    data = job.data
    tested, validated = data.test_fraction, data.validation_fraction
    if job.only_scores:
        tested, validated = 0.0, 0.0
    if data.group is None and data.split == "random":
        rng = generator(job.seed, "split", name)
        rest, test = split(len(table), tested, rng)
        train, validation = (rest[own] for own in split(len(rest), validated / (1 - tested), rng))
        places = np.zeros(len(table))
        places[rng.permutation(train)] = midpoints(len(train))
    else:
        draws = _draws(job, table)
        sides = np.digitize(draws, np.cumsum([tested, validated]))
        test, validation, train = (np.flatnonzero(sides == side) for side in range(3))
        places = (draws - tested - validated) / (1 - tested - validated)
    count = job.folds_at_a_site
    folds = (places * count).astype(np.int64).clip(0, count - 1) if count else None
    return Split(train, validation, test, folds)


def _draws(job: ClientJob, table: Table) -> NDArray[np.float64]:
    """Draw a number in [0, 1) for each row. A group's follows from its value, at any site."""
    spelling = normalized_name if job.data.fold_punctuation else caseless
    if job.data.group is None:
        return _by_values(job.seed, table, spelling)
    groups = table.words[job.data.group]
    keys = [derive(job.seed, "split", spelling(group)) / 2**63 for group in groups.spellings]
    draws: NDArray[np.float64] = np.array(keys)[groups.codes]
    return draws


def _by_values(seed: int, table: Table, spelling: Callable[[str], str]) -> NDArray[np.float64]:
    """Draw a number in [0, 1) from each row's values, whatever the order of rows and columns.

    Equal rows are told apart by counting them, so that a table with few distinct rows is still
    split in the right shares.
    """
    rows = np.full(len(table), derive(seed, "split"), np.uint64)
    salts = {name: np.uint64(derive(spelling(name))) for name in {*table.numbers, *table.words}}
    # A site's part of one file still lists every other site's name.
    own_words = {name: words.compact() for name, words in table.words.items()}
    keys = {
        name: np.array([*(derive(spelling(word)) for word in words.spellings), 0], np.uint64)
        for name, words in own_words.items()
    }

    def add_cells(start: int) -> None:
        part = table.select(block := slice(start, start + BLOCK_ROWS))
        for name, salt in salts.items():
            if name in keys:
                bits = keys[name][own_words[name].codes[block]]
            else:
                bits = (part.numbers[name] + 0.0).view(np.uint64)
            bits ^= salt
            scramble(bits)[~part.known(name)] = 0
            rows[block] += bits

    for_each(range(0, len(rows), BLOCK_ROWS), add_cells, len(rows))
    repeats = _equals_above(rows)
    draws: NDArray[np.float64] = (scramble(scramble(rows) + repeats) >> 11) / 2**53
    return draws


def _equals_above(rows: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Count, for each row, the earlier ones that equal it."""
    kinds = values_of(as_arrow(rows).dictionary_encode().indices, np.int32).astype(np.int64)
    places, repeats = np.arange(len(rows)), np.empty(len(rows), np.uint64)
    ordered, order = np.divmod(np.sort(kinds * len(rows) + places), len(rows))  # a stable sort
    sizes = np.bincount(kinds)
    repeats[order] = places - (sizes.cumsum() - sizes)[ordered]
    return repeats
