"""Quartiles of a column over all sites, from the few quantiles that each site tells."""

from collections.abc import Iterable

import numpy as np

from fedpareto.core.protocol.messages import Spreads
from fedpareto.data.tables.subgroups import QUARTILES


def cuts_of(column: str, sites: Iterable[Spreads]) -> list[float] | None:
    """Return where to divide a column, or None if no site has many numbers in it."""
    told = [site.columns[column] for site in sites if column in site.columns]
    if not told:
        return None
    values = np.concatenate([medians for _, medians in told])
    weights = np.concatenate([[rows / len(medians)] * len(medians) for rows, medians in told])
    order = values.argsort(kind="stable")
    shares = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
    cuts = np.interp(QUARTILES, shares, values[order])
    span = (cuts[-1] - cuts[0]) or abs(cuts[0]) or 1.0
    decimals = 1 - int(np.floor(np.log10(span)))
    if not (values % 1).any():
        decimals = min(decimals, 0)
    return sorted({round(cut, decimals) for cut in cuts.tolist()})
