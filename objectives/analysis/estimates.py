"""What a fit ends with, and how that is published."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from fedpareto.core.errors import listing
from fedpareto.objectives.arrays import Floats

from .terms import Term

EVENTS_PER_TERM = 5


class Played(NamedTuple):
    """One round of one label's fit: the coefficients that went out, and the sums that came back."""

    coefficients: Floats
    sums: Floats


class Estimates(NamedTuple):
    """The terms' coefficients, on their own scales. A finite `freedom` means Student's t."""

    coefficients: Floats
    errors: Floats
    rows: int
    events: int | None
    freedom: float = np.inf


class NoFigures(Exception):
    """A label has no estimates that can be trusted. The text says why."""


def require_enough(measure: str, terms: Sequence[Term], *, rows: float, events: float) -> None:
    """For an odds ratio, the rarer class counts as the events."""
    counts = {"difference": rows, "odds ratio": min(events, rows - events), "hazard ratio": events}
    needed = EVENTS_PER_TERM * len(terms)
    if counts[measure] < needed:
        what = "rows" if measure == "difference" else "events"
        raise NoFigures(
            f"there are too few {what}. The terms {listing((t.name for t in terms), 20)} need "
            f"{needed:,} among the complete rows, {EVENTS_PER_TERM} for each. Leave some out."
        )


def effects_of(
    found: Estimates, terms: Sequence[Term], measure: str, *, label_scale: float
) -> Iterator[dict[str, Any]]:
    """Yield each term's effect per one of its own units, with its Wald interval of 95%."""
    quantile = scipy.special.stdtrit(found.freedom, 0.975)
    for term, coefficient, error in zip(terms, found.coefficients, found.errors, strict=True):
        ends = coefficient + np.array([0, -quantile, quantile]) * error
        ends *= label_scale / term.scale
        estimate, low, high = ends if measure == "difference" else np.exp(ends.clip(-700, 700))
        p = 2 * scipy.special.stdtr(found.freedom, -abs(coefficient) / max(error, 1e-300))
        figures = {"estimate": estimate, "low": low, "high": high, "p": p}
        yield {
            "term": term.name,
            "measure": measure,
            **{key: float(value) for key, value in figures.items()},
            "rows": found.rows,
            "events": found.events,
        }
