"""Harrell's concordance: how often, of two rows, the one with the earlier event has more risk.

A pair counts if one row had its event while the other was still followed. Equal risks count half.
"""

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats

Ranks = NDArray[np.int64]


def concordance_samples(risks: Floats, labels: Floats) -> Floats | None:
    """Return each row's pseudo-value: their mean is the concordance, and they give its error.

    There are none if no pair counts.
    """
    events, everyone = labels > 0, np.ones(len(labels), bool)
    order, ranks = 2 * _ranks(abs(labels)) + ~events, _ranks(risks)
    as_first = _later(order, ranks, everyone) * events
    as_second = _later(order.max(initial=0) - order, ranks.max(initial=0) - ranks, events)
    right, pairs = as_first + as_second
    if not (total := pairs.sum()):
        return None
    concordance = right.sum() / total
    samples: Floats = concordance + 2 * len(labels) * (right - concordance * pairs) / total
    return samples


def _ranks(values: Floats) -> Ranks:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def _later(order: Ranks, ranks: Ranks, counted: NDArray[np.bool_]) -> Floats:
    """For each row, count the `counted` rows later in the order: those ranked lower, and all.

    Two rows meet once, at the highest bit in which their places differ. That takes n log² n.
    """
    found, span = np.zeros((2, len(order))), int(ranks.max(initial=0)) + 1
    for bit in range(int(order.max(initial=0)).bit_length()):
        late, block = (order >> bit) % 2 == 1, (order >> bit + 1) * span
        keys = np.sort((block + ranks)[late & counted])
        start, own = keys.searchsorted(block[~late]), (block + ranks)[~late]
        found[0, ~late] += (keys.searchsorted(own) + keys.searchsorted(own, "right")) / 2 - start
        found[1, ~late] += keys.searchsorted(block[~late] + span) - start
    return found
