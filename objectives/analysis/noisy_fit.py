"""The server's half of a fit with differential privacy. Its intervals hold the noise.

The first rounds find a rough way to the optimum, on little of the budget. Each later one tells
where the optimum lies, and the estimate is their mean. Its covariance is H⁻¹ (H + σ² I) H⁻¹, for
the information H and the noise σ of the mean score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedpareto.core.errors import listing
from fedpareto.core.protocol.work import rough_rounds
from fedpareto.objectives.arrays import Flags, Floats

from .estimates import Estimates, NoFigures, Played, require_enough
from .noisy_sums import COUNT_SCALE, CUT, NoisySums
from .terms import Term

CLEAR = 3.0
"""The least information in any direction must be so many times its noise, or nothing is printed."""
FLOOR = 2.0
LONGEST_STEP = 1.5
SITES_DIFFER = 10.0
"""The prior deviation of a site's intercept. A narrower one would let the sites confound terms."""
UNSETTLED = 4.0
"""In standard errors: how far the estimate may lie from where its sums were taken."""


@dataclass(frozen=True)
class RoundNoise:
    """The deviation of all sites' noise on each released number."""

    score: float
    information: float


@dataclass(frozen=True)
class NoisyFit:
    """One label's fit. The coefficients are the sites' intercepts, and then the terms'.

    Args:
        holders: Flags the sites that hold the label.
        level: Where the intercepts start.
        noise: That of each round in `played`.
        rounds: How many rounds the run has.
    """

    measure: str
    terms: Sequence[Term]
    played: Sequence[Played]
    holders: Flags
    level: float
    noise: Sequence[RoundNoise]
    rounds: int

    def next_coefficients(self) -> Floats:
        if not self.played:
            return np.concatenate([self.level * self.holders, np.zeros(len(self.terms))])
        last = self.played[-1].coefficients
        step = self._optimum - last
        coefficients: Floats = last + step / max(abs(step).max() / LONGEST_STEP, 1)
        return coefficients

    def is_done(self) -> bool:
        return len(self.played) >= self.rounds

    def estimates(self) -> Estimates:
        """Raise NoFigures where an interval could not be trusted."""
        sums, noise, sites = self._mean, self._mean_noise, len(self.holders)
        require_enough(self.measure, self.terms, rows=sums.rows, events=sums.events)
        doubt = self._require_clear_information()

        inverse = np.linalg.inv(self._information + self._prior)
        spread = self._dispersion * (self._information + self._prior)
        covariance = inverse @ (spread + noise.score**2 * np.eye(len(spread))) @ inverse
        errors = np.sqrt(covariance.diagonal())[sites:] * (1 + doubt / 4)
        moved = abs(self._optimum - self._mean_coefficients)[sites:] > UNSETTLED * errors
        if moved.any():
            raise NoFigures(
                f"the estimate of {self._names(moved)} does not settle, as with separation, where "
                "some values occur with only one outcome."
            )
        events = round(sums.events) if self.measure == "odds ratio" else None
        return Estimates(self._optimum[sites:], errors, round(sums.rows), events)

    def _require_clear_information(self) -> float:
        """Return the noise of the terms' information, as a share of its least eigenvalue."""
        sites = len(self.holders)
        whole = self._mean.information[sites:, sites:]
        across = self._information[:sites, sites:]
        intercepts = (self._information + self._prior)[:sites, :sites]
        sizes, directions = np.linalg.eigh(whole - across.T @ np.linalg.solve(intercepts, across))
        if sizes[0] >= CLEAR * self._blur:
            return float(self._blur / sizes[0])
        hidden = abs(directions[:, sizes < CLEAR * self._blur]).max(1) > 0.3
        names = self._names(hidden if hidden.any() else ~hidden)
        if sizes[0] < self._blur:
            raise NoFigures(
                f"the noise hides the effect of {names}. Those terms are collinear, rare or "
                f"separate the outcome, or they need over {CLEAR:g} times the rows or the ε."
            )
        factor = 1.2 * CLEAR * self._blur / sizes[0]
        raise NoFigures(
            f"the noise is too large for intervals, above all for {names}. They would take about "
            f"{float(f'{factor * self._mean.rows:.2g}'):,.0f} complete rows, or at least "
            f"{factor:.1f} times this ε, or fewer terms."
        )

    def _names(self, flags: Flags) -> str:
        return listing((term.name for term, own in zip(self.terms, flags, strict=True) if own), 20)

    @cached_property
    def _counted(self) -> slice:
        """The rounds that say where the optimum is: the late ones, or so far only the last."""
        return slice(min(rough_rounds(self.rounds), len(self.played) - 1), None)

    @cached_property
    def _mean(self) -> NoisySums:
        values = np.mean([own.sums for own in self.played[self._counted]], 0)
        return NoisySums.unpacked(values, self.measure, len(self.holders) + len(self.terms))

    @cached_property
    def _mean_coefficients(self) -> Floats:
        mean: Floats = np.mean([own.coefficients for own in self.played[self._counted]], 0)
        return mean

    @cached_property
    def _mean_noise(self) -> RoundNoise:
        counted = self.noise[self._counted]
        return RoundNoise(
            score=math.hypot(*(own.score for own in counted)) / len(counted),
            information=math.hypot(*(own.information for own in counted)) / len(counted),
        )

    @cached_property
    def _blur(self) -> float:
        """About how far the noise can move an eigenvalue of the terms' information."""
        return self._mean_noise.information * math.sqrt(len(self.terms) + 1)

    @cached_property
    def _dispersion(self) -> float:
        """A number's is known only with noise, so it is taken a deviation higher."""
        if self.measure == "odds ratio":
            return 1.0
        error = CUT**2 * self._mean_noise.information / COUNT_SCALE / max(self._mean.rows, 1)
        return max(self._mean.dispersion, 0) + error

    @cached_property
    def _information(self) -> Floats:
        """The noisy information, made positive, and with no row at two sites."""
        sites = len(self.holders)
        is_used = np.concatenate([self.holders, np.ones(len(self.terms), bool)])
        information = self._mean.information * np.outer(is_used, is_used)
        information[:sites, :sites] *= np.eye(sites)
        sizes, directions = np.linalg.eigh(information)
        floor = FLOOR * self._mean_noise.information
        positive: Floats = (directions * sizes.clip(floor)) @ directions.T
        return positive

    @cached_property
    def _prior(self) -> Floats:
        """Pull the intercepts toward their mean, the more so the more noise hides them."""
        sites = len(self.holders)
        own = self._information.diagonal()[:sites]
        pulls = self.holders * (1 + self._mean_noise.score**2 / own) / SITES_DIFFER**2
        prior = np.zeros_like(self._information)
        prior[:sites, :sites] = np.diag(pulls) - np.outer(pulls, pulls) / max(pulls.sum(), 1e-9)
        return prior

    @cached_property
    def _optimum(self) -> Floats:
        at = self._mean_coefficients
        is_used = np.concatenate([self.holders, np.ones(len(self.terms), bool)])
        slope = self._mean.score * is_used - self._prior @ at
        optimum: Floats = at + np.linalg.solve(self._information + self._prior, slope)
        return optimum
