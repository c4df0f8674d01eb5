"""A survival objective's rows, counted by risk, by period and by whether they had an event.

The counts add up over sites. Concordance and the survival of risk groups follow from the sum.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from .arrays import Counts, Floats
from .hazards import INTERVALS
from .small_counts import sparse

RISK_BINS, RISK_RANGE = 192, 3.0
"""Risks are binned by asinh(logit) within this range, which covers logits up to 10."""
PERIODS_EACH = 2
PERIODS = PERIODS_EACH * INTERVALS + 1
"""The last period is all the time after the last interval."""
SHAPE = (RISK_BINS, PERIODS, 2)
CELLS = RISK_BINS * PERIODS * 2
RISK_GROUPS = 3


def risk_bins(risks: Floats) -> Counts:
    scaled = (np.arcsinh(scipy.special.logit(risks.clip(0, 1))) / RISK_RANGE + 1) / 2 * RISK_BINS
    bins: Counts = np.nan_to_num(scaled).clip(0, RISK_BINS - 1).astype(np.int64)
    return bins


def periods_of(labels: Floats) -> Counts:
    """An event at a period's very end lies in it. A row that is censored then has outlived it."""
    scaled = abs(labels) * PERIODS_EACH
    periods = np.where(labels > 0, np.ceil(scaled) - 1, np.floor(scaled))
    return periods.clip(0, PERIODS - 1).astype(np.int64)


def tally(risks: Floats, labels: Floats) -> dict[int, int]:
    cells = np.ravel_multi_index((risk_bins(risks), periods_of(labels), labels > 0), SHAPE)
    return sparse(np.bincount(cells))


def close_pairs(labels: Floats) -> list[int]:
    """Count the pairs within one period: those that concordance counts, and all of them.

    That is first for an event and another event, and then for an event and a censored row. It
    tells times in whole years, or a study that ends on one day, from times that are spread out.
    """
    found, periods = np.zeros(4, np.int64), periods_of(labels)
    for period in np.unique(periods[labels > 0]):
        own = labels[periods == period]
        events, censored = np.sort(own[own > 0]), np.sort(-own[own <= 0])
        found += [
            events.searchsorted(events).sum(),
            len(events) * (len(events) - 1),
            events.searchsorted(censored, "right").sum(),
            len(events) * len(censored),
        ]
    return list(found.tolist())


def dense(cells: Mapping[int, int]) -> Counts:
    counts = np.zeros(CELLS, np.int64)
    counts[list(cells)] = list(cells.values())
    return counts.reshape(SHAPE)


def binned_concordance(cells: Mapping[int, int], close: Sequence[int]) -> float | None:
    """Estimate the concordance, if any pair counts.

    Pairs within a period count as often as they do in `close`, or else half of the time.
    """
    censored, events = np.moveaxis(dense(cells).astype(float), 2, 0)
    first, both, before, mixed = close or (0, 0, 0, 0)
    of_events, of_censored = first / both if both else 0.5, before / mixed if mixed else 0.5
    rows = censored + events
    outliving = (
        rows[:, ::-1].cumsum(1)[:, ::-1] - rows + of_events * events + of_censored * censored
    )
    lower, itself = outliving.cumsum(0) - outliving / 2, of_events * events.sum()
    pairs = (events * outliving.sum(0)).sum() - itself
    return float(((events * lower).sum() - itself / 2) / pairs) if pairs > 1e-6 else None


def risk_groups(cells: Mapping[int, int]) -> list[dict[str, Any]]:
    """Split the rows into thirds by risk, the lowest first, and give each its life table.

    `survival` has the share without an event at each interval's edge, while any row is followed.
    """
    counts = dense(cells)
    rows = counts.sum((1, 2))
    thirds = (2 * rows.cumsum() - rows) * RISK_GROUPS // (2 * rows.sum())
    groups = []
    for third in np.unique(thirds[rows > 0]):
        censored, events = counts[thirds == third].sum(0).T
        followed = (censored + events)[::-1].cumsum()[::-1]
        steps = 1 - events / (followed - censored / 2).clip(0.5)
        shares = np.cumprod([1, *steps[:-1]])[::PERIODS_EACH]
        known = 1 + int((followed[:-1:PERIODS_EACH] > 0).sum())
        groups.append(
            {
                "rows": int(followed[0]),
                "events": int(events.sum()),
                "survival": shares[:known].round(4).tolist(),
            }
        )
    return groups
