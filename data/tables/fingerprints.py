"""Knowing a row again, even after some of its cells were restated.

A row's fingerprint has a hash for each of a few bands of its features, one for its labels, and one
for its `data.group`. A *view* compares some of those. Fingerprints stay at the site, like the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.seeds import derive
from fedpareto.core.settings.sections import Shared
from fedpareto.core.spelling import normalized_name
from fedpareto.objectives.arrays import Flags, Index

from .hashing import scramble
from .labels import outcome_columns
from .table import Table

Fingerprints = NDArray[np.uint32]
Keys = NDArray[np.uint64]
View = tuple[int, ...]

BANDS = 4
_FEATURES = tuple(range(BANDS))
_EVERYTHING = (*_FEATURES, BANDS)
_PERSON = BANDS + 1
_PARTIAL_VIEWS = [
    *(tuple(band for band in _EVERYTHING if band != changed) for changed in _FEATURES),
    *((band,) for band in _FEATURES),
]
MOST_CHANCE_IN_PART, LEAST_SHARE_IN_PART = 0.1, 0.2
"""A view of only some features counts if rows seldom agree in it by chance, and many do."""


def fingerprints_of(table: Table, job: Shared) -> Fingerprints:
    """Numbers count in single precision, so that saving a file in another format changes none."""
    features = sorted(job.data.features, key=normalized_name)
    bands = {name: place % BANDS for place, name in enumerate(features)}
    bands |= dict.fromkeys(outcome_columns(job), BANDS)
    sums = np.zeros((_PERSON + 1, len(table)), np.uint64)
    for name, band in [*bands.items(), (job.data.group or "", _PERSON)]:
        if name in table.numbers:
            bits = (table.numbers[name].astype(np.float32) + 0).view(np.uint32).astype(np.uint64)
        elif name in table.words:
            words = table.words[name]
            keys = [derive(normalized_name(word)) for word in words.spellings]
            bits = np.array([*keys, 0], np.uint64)[words.codes]
        else:
            continue
        sums[band] += scramble(bits ^ np.uint64(derive(normalized_name(name)))) * table.known(name)
    return sums.T.astype(np.uint32, order="C")


def digest_of(rows: Fingerprints) -> int:
    """Hash the features of some rows, whatever their order."""
    return int(_keys(rows, _FEATURES).sum())


def digests_of(train: Fingerprints, table: Fingerprints) -> frozenset[int]:
    """The last one changes with any label too."""
    return frozenset([digest_of(train), digest_of(table), int(_keys(table, _EVERYTHING).sum())])


@dataclass(frozen=True)
class TrainedRows:
    """The rows that one run has trained on. `digests` are of those, and of their whole tables."""

    rows: Fingerprints
    people: Index
    digests: frozenset[int]

    @classmethod
    def together(cls, sites: Sequence["TrainedRows"]) -> "TrainedRows":
        firsts = np.cumsum([0, *(site.people.max(initial=0) + 1 for site in sites[:-1])])
        return cls(
            rows=np.concatenate([site.rows for site in sites]),
            people=np.concatenate(
                [s.people + first for s, first in zip(sites, firsts, strict=True)]
            ),
            digests=frozenset().union(*(site.digests for site in sites)),
        )

    def with_more(self, later: "TrainedRows") -> "TrainedRows":
        """Add the rows that the same site has had since."""
        is_new = ~self.has_unchanged(later.rows)
        added = TrainedRows(later.rows[is_new], later.people[is_new], later.digests)
        return self.together([self, added])

    def has_unchanged(self, rows: Fingerprints) -> Flags:
        return self._views[_EVERYTHING].holds(_keys(rows, _EVERYTHING))

    def has_people_of(self, rows: Fingerprints) -> Flags:
        """Go by `data.group`. Another site may use the same identifiers for other people."""
        flagged: Flags = np.isin(rows[:, _PERSON], self.rows[:, _PERSON]) & (rows[:, _PERSON] > 0)
        return flagged

    def among(self, rows: Fingerprints) -> Flags:
        """Flag those of some rows that were trained on. Rows that agree by chance are no sign."""
        if digest_of(rows) in self.digests:
            return self._views[_FEATURES].holds(_keys(rows, _FEATURES))
        flagged = np.zeros(len(rows), bool)
        for view, known in self._views.items():
            keys = _keys(rows, view)
            distinct = np.unique(keys)
            matches = known.holds(distinct).sum()
            expected = known.chance * len(distinct)
            is_clear = matches > 3 * (expected + math.sqrt(expected))
            if view in _PARTIAL_VIEWS:
                is_clear &= known.chance < MOST_CHANCE_IN_PART
                is_clear &= matches > LEAST_SHARE_IN_PART * len(rows)
            if is_clear:
                flagged |= known.holds(keys)
        return flagged

    @cached_property
    def _views(self) -> dict[View, "_KnownKeys"]:
        views = [_EVERYTHING, _FEATURES, *_PARTIAL_VIEWS]
        return {view: _KnownKeys.of(_keys(self.rows, view), self.people) for view in views}


@dataclass(frozen=True)
class _KnownKeys:
    """Sorted keys, and the `chance` that a new person has one of them.

    That is the share of the people who agree with another (Good and Turing), and a few more.
    """

    keys: Keys
    chance: float

    @classmethod
    def of(cls, keys: Keys, people: Index) -> "_KnownKeys":
        _, once_each = np.unique(keys + scramble(people.astype(np.uint64)), return_index=True)
        distinct, counts = np.unique(keys[once_each], return_counts=True)
        return cls(distinct, (counts[counts > 1].sum() + 3) / (counts.sum() + 3))

    def holds(self, keys: Keys) -> Flags:
        found: Flags = self.keys.searchsorted(keys) < self.keys.searchsorted(keys, "right")
        return found


def _keys(rows: Fingerprints, view: View) -> Keys:
    keys = np.zeros(len(rows), np.uint64)
    for band in view:
        keys = scramble(keys + rows[:, band])
    return keys
