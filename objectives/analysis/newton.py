"""The server's half of an exact fit: Newton's method on summed scores and information."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedpareto.core.errors import listing
from fedpareto.objectives.arrays import Flags, Floats

from .estimates import Estimates, NoFigures, Played, require_enough
from .likelihoods import FitSums
from .terms import Term

SETTLED = 1e-7
LONGEST_STEP = 3.0
"""In log-odds or log-hazard, per standard deviation of a number. It holds in the first rounds."""
CAREFUL_ROUNDS = 3
FADING, VANISHED = 30, 1e10
"""Under separation a term's variance grows without end. These are multiples of that in round 1."""
SINGULAR = 1e-10


@dataclass(frozen=True)
class ExactFit:
    """One label's fit after the rounds that were `played`. With `clustered`, rows share people."""

    measure: str
    terms: Sequence[Term]
    played: Sequence[Played]
    clustered: bool

    def next_coefficients(self) -> Floats:
        """Each round since the best one has overshot, and halves the step."""
        if not self.played:
            return np.zeros(len(self.terms))
        step = self._step
        if self.measure != "difference" and self._best < CAREFUL_ROUNDS:
            step = step / max(abs(step).max() / LONGEST_STEP, 1)
        overshot = len(self.played) - 1 - self._best
        coefficients: Floats = self.played[self._best].coefficients + step / 2**overshot
        return coefficients

    def is_done(self) -> bool:
        try:
            self._require_estimable()
        except NoFigures:
            return True
        return bool(abs(self._step).max() < SETTLED)

    def estimates(self) -> Estimates:
        """Raise NoFigures if there are none."""
        self._require_estimable()
        is_settled = abs(self._step).max() < SETTLED
        growth = _variances(self._sums[self._best]) / _variances(self._sums[0])
        running_off = growth > (VANISHED if is_settled else FADING)
        if running_off.any():
            raise NoFigures(
                f"there is separation by {self._names(running_off)}: some value, or the reference, "
                "occurs with only one outcome, so the estimate is infinite. Merge rare categories, "
                "or leave the term out. One far outlier can look the same."
            )
        if not is_settled:
            raise NoFigures("the fit has not settled. Raise rounds.")
        sums = self._sums[self._best]
        covariance, freedom = self._covariance(sums)
        return Estimates(
            coefficients=self.played[self._best].coefficients + self._step,
            errors=np.sqrt(covariance.diagonal().clip(0)),
            rows=round(sums.rows),
            events=None if self.measure == "difference" else round(sums.events),
            freedom=freedom,
        )

    def _covariance(self, sums: FitSums) -> tuple[Floats, float]:
        """Return the covariance and its degrees of freedom. The corrections are Stata's."""
        inverse = np.linalg.inv(sums.information).astype(np.float64)
        freedom = max(sums.rows - sums.sites - len(self.terms), 1)
        if self.clustered:
            correction = sums.people / max(sums.people - 1, 1) * (sums.rows - 1) / freedom
            sandwich = inverse @ sums.meat @ inverse
            return sandwich * (1 if self.measure == "hazard ratio" else correction), np.inf
        if self.measure == "difference":
            return inverse * -2 * sums.log_likelihood / freedom, freedom
        return inverse, np.inf

    def _require_estimable(self) -> None:
        first = self._sums[0]
        require_enough(self.measure, self.terms, rows=first.rows, events=first.events)
        spreads = first.information.diagonal()
        constant = spreads <= SINGULAR * first.squares
        if constant.any():
            raise NoFigures(
                f"{self._names(constant)} does not vary within any site's complete rows, so it is "
                "collinear with the sites. Leave it out."
            )
        sizes, directions = np.linalg.eigh(first.information / np.sqrt(np.outer(spreads, spreads)))
        involved = abs(directions[:, sizes < SINGULAR]).max(1, initial=0) > 1e-4
        if involved.any():
            raise NoFigures(
                f"the terms {self._names(involved)} are collinear: one follows from the others. "
                "Leave one out."
            )

    def _names(self, flags: Flags) -> str:
        return listing((term.name for term, own in zip(self.terms, flags, strict=True) if own), 20)

    @cached_property
    def _sums(self) -> list[FitSums]:
        return [FitSums.unpacked(own.sums, len(self.terms)) for own in self.played]

    @cached_property
    def _best(self) -> int:
        """The last round whose likelihood is the highest, but for rounding."""
        values = np.array([sums.log_likelihood for sums in self._sums])
        return int(np.flatnonzero(values >= values.max() - 1e-9 * (1 + abs(values.max())))[-1])

    @cached_property
    def _step(self) -> Floats:
        sums = self._sums[self._best]
        return np.linalg.lstsq(sums.information, sums.score, rcond=1e-15)[0].astype(np.float64)


def _variances(sums: FitSums) -> Floats:
    sizes, directions = np.linalg.eigh(sums.information)
    variances: Floats = directions**2 @ (1 / sizes.clip(1e-15 * sums.rows))
    return variances
