"""One site's exact part in a fit: its log-likelihood, score and information at some coefficients.

A site's own intercept or baseline hazard is maximised out at the site. So the parts simply add,
and Newton's method on their sum finds the fit of the pooled rows.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy

from fedpareto.objectives.arrays import Floats, Index, sigmoid


class Sample(NamedTuple):
    """The complete rows of one label. `y` is 1 for an event, and only survival has `times`."""

    x: Floats
    y: Floats
    people: Index
    times: Floats | None = None


class FitSums(NamedTuple):
    """`meat` sums each person's score times itself. `squares` is the diagonal of x′x."""

    rows: float
    events: float
    people: float
    sites: float
    log_likelihood: float
    score: Floats
    squares: Floats
    information: Floats
    meat: Floats

    @staticmethod
    def size(terms: int) -> int:
        return 5 + 2 * terms + 2 * terms**2

    @classmethod
    def unpacked(cls, values: Floats, terms: int) -> Self:
        counts, score, squares, matrices = np.split(values, np.cumsum([5, terms, terms]))
        rows, events, people, sites, log_likelihood = counts.tolist()
        information, meat = matrices.reshape(2, terms, terms)
        return cls(rows, events, people, sites, log_likelihood, score, squares, information, meat)


class _Derivatives(NamedTuple):
    """The rows' `residuals` are their parts of the score, for a robust covariance."""

    log_likelihood: float
    score: Floats
    residuals: Floats
    information: Floats


def fit_sums(measure: str, sample: Sample, coefficients: Floats) -> Floats:
    """Return a site's `FitSums`, as one vector."""
    x = sample.x
    if not len(x):
        return np.zeros(FitSums.size(x.shape[1]))
    found = _LIKELIHOODS[measure](sample, x @ coefficients)
    _, people = np.unique(sample.people, return_inverse=True)
    by_person = np.zeros((people.max() + 1, x.shape[1]))
    np.add.at(by_person, people, found.residuals)
    events = 0.0 if measure == "difference" else sample.y.sum()
    counts = [len(x), events, len(by_person), 1, found.log_likelihood]
    parts = [found.score, (x**2).sum(0), found.information, by_person.T @ by_person]
    return np.concatenate([counts, *(part.ravel() for part in parts)])


def _linear(sample: Sample, outputs: Floats) -> _Derivatives:
    residuals = sample.y - outputs
    residuals -= residuals.mean()
    centred = sample.x - sample.x.mean(0)
    return _Derivatives(
        log_likelihood=-float(residuals @ residuals) / 2,
        score=residuals @ centred,
        residuals=centred * residuals[:, None],
        information=centred.T @ centred,
    )


def _logistic(sample: Sample, outputs: Floats) -> _Derivatives:
    """A site with only one class has an infinite intercept, and tells nothing of the terms."""
    x, y = sample.x, sample.y
    if y.min() == y.max():
        nothing = np.zeros_like(x)
        return _Derivatives(0.0, nothing[0], nothing, nothing.T @ nothing)
    level = scipy.special.logit(y.mean())
    intercept = scipy.optimize.brentq(
        lambda own: (y - sigmoid(outputs + own)).sum(),
        level - outputs.max() - 1,
        level - outputs.min() + 1,
        xtol=1e-14,
        maxiter=2000,
    )
    logits = outputs + intercept
    weights = (sigmoid(logits) * sigmoid(-logits)).clip(1e-300)
    centred = x - np.average(x, axis=0, weights=weights)
    return _Derivatives(
        log_likelihood=float((y * logits - np.logaddexp(0, logits)).sum()),
        score=(y - sigmoid(logits)) @ centred,
        residuals=centred * (y - sigmoid(logits))[:, None],
        information=(centred * weights[:, None]).T @ centred,
    )


def _cox(sample: Sample, outputs: Floats) -> _Derivatives:
    """Of d tied events, the l-th has l/d of each out of its risk set (Efron)."""
    assert sample.times is not None
    x = sample.x - sample.x.mean(0)
    is_event = sample.y > 0
    outputs = (outputs - outputs.max()).clip(-600)
    risks = np.exp(outputs)
    distinct, when = np.unique(sample.times, return_inverse=True)
    event_times = np.sort(when[is_event])
    ties = np.bincount(event_times, minlength=len(distinct))
    gone = (np.arange(len(event_times)) - event_times.searchsorted(event_times)) / ties[event_times]

    def by_time(values: Floats, times: Index) -> Floats:
        sums = np.zeros((len(distinct), values.shape[1]))
        np.add.at(sums, times, values)
        return sums

    # In each of these, column 0 is for a weight alone, and the others for that weight times x.
    weighted = risks[:, None] * np.column_stack([np.ones(len(x)), x])
    at_risk = by_time(weighted, when)[::-1].cumsum(0)[::-1]
    tied = by_time(weighted[is_event], when[is_event])
    risk_sets = at_risk[event_times] - gone[:, None] * tied[event_times]
    means = risk_sets / risk_sets[:, :1]
    exposure = by_time(1 / risk_sets[:, :1], event_times).cumsum(0)[when, 0]
    exposure -= is_event * by_time(gone[:, None] / risk_sets[:, :1], event_times)[when, 0]

    # The residuals are Lin and Wei's, which take tied events to share one risk set.
    plain_means = at_risk / at_risk[:, :1]
    hazards = (ties[:, None] * plain_means / at_risk[:, :1]).cumsum(0)[when]
    residuals = is_event[:, None] * (x - plain_means[when, 1:])
    residuals -= risks[:, None] * (hazards[:, :1] * x - hazards[:, 1:])
    return _Derivatives(
        log_likelihood=float(outputs[is_event].sum() - np.log(risk_sets[:, 0]).sum()),
        score=x[is_event].sum(0) - means[:, 1:].sum(0),
        residuals=residuals,
        information=(x * (risks * exposure)[:, None]).T @ x - means[:, 1:].T @ means[:, 1:],
    )


_LIKELIHOODS: dict[str, Callable[[Sample, Floats], _Derivatives]] = {
    "difference": _linear,
    "odds ratio": _logistic,
    "hazard ratio": _cox,
}
