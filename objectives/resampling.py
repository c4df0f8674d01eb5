"""Bootstrap resamples, over which any figure of the rows is summed in one product."""

from typing import Any

import numpy as np

from .arrays import Floats, Index

RESAMPLES = 2000
MOST_BLOCKS = 500
"""More people than this are dealt at random into so many blocks, and the blocks are resampled."""


class Resamples:
    """The rows themselves, and then RESAMPLES resamples. One person's rows stay together."""

    def __init__(self, people: Index, rng: np.random.Generator) -> None:
        distinct, person = np.unique(people, return_inverse=True)
        blocks = min(len(distinct), MOST_BLOCKS)
        self._blocks = blocks
        self._block_of_row = rng.permutation(len(distinct))[person] % blocks
        draws = rng.integers(blocks, size=(RESAMPLES, blocks))
        cells = draws + blocks * np.arange(RESAMPLES)[:, None]
        times_drawn = np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape)
        self._weights: Any = np.vstack([np.ones(blocks), times_drawn])
        self._rows = self.sum(np.ones(len(people)))

    def sum(self, values: Floats) -> Floats:
        """Sum a value for each row, in each resample."""
        sums: Floats = self._weights @ np.bincount(self._block_of_row, values, self._blocks)
        return sums

    def mean(self, values: Floats) -> Floats:
        return self.sum(values) / self._rows

    def sum_by_class(self, values: Floats, classes: Index, count: int) -> Floats:
        """Sum within each of `count` classes. The result has a column for each."""
        cells = self._block_of_row * count + classes
        by_block = np.bincount(cells, values, self._blocks * count).reshape(-1, count)
        sums: Floats = self._weights @ by_block
        return sums
