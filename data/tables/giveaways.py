"""Finding a feature that gives a label away, as one does that is only known after the outcome."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedpareto.core.settings.sections import Shared
from fedpareto.core.spelling import matching
from fedpareto.objectives.arrays import Floats

from .arrays import Index
from .labels import outcome_columns
from .table import FEW_CATEGORIES, Table

MOST_ROWS = 20_000
FEWEST_OF_A_CLASS, FEWEST_BESIDE_A_CUT = 10, 25
"""With fewer rows, a feature that is merely strong may part the classes by luck."""
SURE_BY_VALUE, SURE_BY_CUT = 0.98, 0.995
"""The balanced accuracy that one feature must reach, by its values or by cuts between them."""
SURE_CORRELATION = 0.998


class Values(NamedTuple):
    """A column's cells as numbers, NaN where blank. Those of `classes` only number them."""

    cells: Floats
    classes: bool

    @classmethod
    def of_codes(cls, codes: Index) -> "Values":
        return cls(np.where(codes >= 0, codes, np.nan), classes=True)


def sample_of(rows: Index) -> Index:
    """Take rows from all over a table, which may be sorted by its label."""
    return rows[:: -(-len(rows) // MOST_ROWS) or 1]


def giveaways_in(table: Table, job: Shared) -> dict[str, str]:
    """Map each feature that gives a label away to that label's column."""
    if len(table) < 2 * FEWEST_OF_A_CLASS:
        return {}
    rows = sample_of(np.arange(len(table)))

    def values_of(name: str) -> Values:
        if name in table.numbers:
            return Values(table.numbers[name][rows], classes=False)
        return Values.of_codes(table.words[name].codes[rows])

    allowed = matching(job.data.known_in_advance, job.data.features)
    features = {name: values_of(name) for name in job.data.features if name not in allowed}
    labels = {name: values_of(name) for name in outcome_columns(job) if name in table}
    return dict(giveaways_among(features, labels))


def giveaway_in_words(feature: str, label: str) -> str:
    return (
        f"column {feature} gives {label} away: it alone tells nearly every row's label. If it is "
        "only known after the outcome, take it out of data.features. If it is known before, list "
        "it in data.known_in_advance."
    )


def giveaways_among(
    features: Mapping[str, Values], labels: Mapping[str, Values]
) -> Iterator[tuple[str, str]]:
    for label, (cells, has_classes) in labels.items():
        rows = np.flatnonzero(~np.isnan(cells))
        if not has_classes:
            settled = (name for name, own in features.items() if _restates(own, cells, rows))
            yield from ((name, label) for name in settled)
            continue
        _, classes, sizes = np.unique(cells[rows], return_inverse=True, return_counts=True)
        is_common = sizes[classes] >= FEWEST_OF_A_CLASS
        _, classes = np.unique(classes[is_common], return_inverse=True)
        if classes.any():
            for name, own in features.items():
                if _tells_classes(Values(own.cells[rows[is_common]], own.classes), classes):
                    yield name, label


def _restates(feature: Values, label: Floats, rows: Index) -> bool:
    """Whether a number rises or falls with a numeric label, nearly without exception."""
    cells = feature.cells[rows]
    known = ~np.isnan(cells)
    if feature.classes or known.sum() < max(2 * FEWEST_OF_A_CLASS, len(rows) / 2):
        return False
    first, second = _centred_ranks(cells[known]), _centred_ranks(label[rows][known])
    return bool((first @ second) ** 2 > SURE_CORRELATION**2 * (first @ first) * (second @ second))


def _centred_ranks(values: Floats) -> Floats:
    ordered = np.sort(values)
    ranks = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    return (ranks - len(values)).astype(float)


def _tells_classes(feature: Values, classes: Index) -> bool:
    blank = np.isnan(feature.cells)
    values, cells = np.unique(feature.cells, return_inverse=True)
    if feature.classes or len(values) <= FEW_CATEGORIES:
        is_coarse = len(values) * FEWEST_OF_A_CLASS / 2 <= len(classes)
        return is_coarse and _balanced_accuracy(cells, classes) >= SURE_BY_VALUE
    if blank.any() and _balanced_accuracy(blank.astype(np.int64), classes) >= SURE_BY_VALUE:
        return True
    if np.bincount(classes).min() < FEWEST_BESIDE_A_CUT:
        return False
    cuts = _cuts_between(feature.cells[~blank], classes[~blank])
    cells = np.where(blank, len(cuts) + 1, np.searchsorted(cuts, feature.cells))
    return _balanced_accuracy(cells, classes) >= SURE_BY_CUT


def _cuts_between(values: Floats, classes: Index) -> list[float]:
    """Put the classes in the order of their values, and find the best cut after each."""
    by_class = [np.sort(values[classes == place]) for place in np.unique(classes)]
    by_class.sort(key=lambda own: own[len(own) // 2])
    cuts = []
    for lower, upper in itertools.pairwise(by_class):
        kept = np.arange(1, len(lower) + 1) / len(lower)
        lost = upper.searchsorted(lower, "right") / len(upper)
        cuts.append(float(lower[(kept - lost).argmax()]))
    return sorted(cuts)


def _balanced_accuracy(cells: Index, classes: Index) -> float:
    """Score the rule that gives each cell the class which has its largest share there."""
    sizes = np.bincount(classes)
    pairs, counts = np.unique(cells * len(sizes) + classes, return_counts=True)
    best = np.zeros(cells.max() + 1)
    np.maximum.at(best, pairs // len(sizes), counts / sizes[pairs % len(sizes)])
    return float(best.sum() / len(sizes))
