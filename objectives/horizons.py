"""Calibration of a time to an event, at each of the times for which it is predicted.

For one such time, the rows are counted by their predicted risk and by how they end: with an event
or censored in one of some periods before it, or followed all the way. The counts add up over
sites, and a life table of their sum gives the observed risk.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from .arrays import Counts, Floats, Index, sigmoid
from .small_counts import are_few, regrouped, sparse

RISK_BINS, RISK_RANGE = 96, 3.0
"""Risks are binned by asinh(logit) within this range."""
PERIODS = 8
EVENTS, CENSORED, FOLLOWED = slice(PERIODS), slice(PERIODS, 2 * PERIODS), slice(2 * PERIODS, None)
ENDINGS = 2 * PERIODS + 1
CELLS = RISK_BINS * ENDINGS
GROUPS = 5
_RISKS = sigmoid(np.sinh(((np.arange(RISK_BINS) + 0.5) / RISK_BINS * 2 - 1) * RISK_RANGE))


def endings_of(labels: Floats, horizon: float) -> Index:
    """Say how each row ends before a position in time. One censored just then was followed."""
    horizon = float(np.float32(horizon))  # a site keeps its labels in single precision
    positions = abs(labels).astype(np.float32)
    periods = np.ceil(positions / horizon * PERIODS).clip(1, PERIODS).astype(np.int64) - 1
    had_event = (labels > 0) & (positions <= horizon)
    return np.where(
        had_event, periods, np.where(positions < horizon, PERIODS + periods, ENDINGS - 1)
    )


def tally(risks: Floats, labels: Floats, horizon: float) -> dict[int, int]:
    scaled = (np.arcsinh(scipy.special.logit(risks.clip(0, 1))) / RISK_RANGE + 1) / 2 * RISK_BINS
    bins = np.nan_to_num(scaled).clip(0, RISK_BINS - 1).astype(np.int64)
    return sparse(np.bincount(bins * ENDINGS + endings_of(labels, horizon)))


def coarsened(cells: Mapping[int, int], least: int) -> dict[int, int]:
    """Merge small counts. Few censored rows count as followed. Any other few hide it all."""
    counts = _dense(cells)
    if counts[:, CENSORED].sum() < least:
        counts[:, FOLLOWED] += counts[:, CENSORED].sum(1, keepdims=True)
        counts[:, CENSORED] = 0
    parts = [counts[:, ending] for ending in (EVENTS, CENSORED, FOLLOWED)]
    if any(0 < part.sum() < least for part in parts):
        return {}
    return sparse(np.hstack([regrouped(part, least) for part in parts]))


def coarsened_together(
    by_time: Sequence[Mapping[int, int]], *, events: int, least: int
) -> list[dict[int, int]]:
    """Also hide a time if few rows end between it and one that is told, or after it."""
    told = [(events, 0)]
    kept = []
    for cells in by_time:
        coarse = coarsened(cells, least)
        counts = _dense(coarse)
        ends = int(counts[:, EVENTS].sum()), int(counts[:, CENSORED].sum())
        if are_few(abs(np.array(told) - ends).ravel().tolist(), least):
            coarse = {}
        elif coarse:
            told.append(ends)
        kept.append(coarse)
    return kept


def observed_risk(endings: Floats | Counts) -> Floats:
    """Return the life table's risk, from rows by ending. It is NaN if nobody lasts so long."""
    events = endings[..., EVENTS]
    censored = endings[..., CENSORED]
    leaving = events + censored
    at_risk = endings.sum(-1, keepdims=True) - leaving.cumsum(-1) + leaving - censored / 2
    risks = 1 - np.prod(1 - events / at_risk.clip(0.5), -1)
    return np.where((endings[..., -1] > 0) | (risks == 1), risks, np.nan)


def predicted_and_observed(cells: Mapping[int, int]) -> tuple[float, float]:
    return _risks_of(_dense(cells))


def calibration_of(cells: Mapping[int, int]) -> dict[str, Any] | None:
    """Return the `predicted` and the `observed` risk, and both with the rows of some `groups`."""
    counts = _dense(cells)
    rows = counts.sum(1)
    predicted, observed = _risks_of(counts)
    if np.isnan(observed):
        return None
    places = (rows.cumsum() - rows) * GROUPS // rows.sum()
    groups = []
    for place in np.unique(places[rows > 0]):
        own = counts * (places == place)[:, None]
        risks = _risks_of(own)
        if np.isfinite(risks).all():
            groups.append([*np.round(risks, 4).tolist(), int(own.sum())])
    return {"rows": int(rows.sum()), "predicted": predicted, "observed": observed, "groups": groups}


def _risks_of(counts: Counts) -> tuple[float, float]:
    if not counts.any():
        return np.nan, np.nan
    return float(np.average(_RISKS, weights=counts.sum(1))), float(observed_risk(counts.sum(0)))


def _dense(cells: Mapping[int, int]) -> Counts:
    counts = np.zeros(CELLS, np.int64)
    counts[list(cells)] = list(cells.values())
    return counts.reshape(RISK_BINS, ENDINGS)
