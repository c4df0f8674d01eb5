"""A site's own model of one label, fitted around the shared one. It never leaves, so has no noise.

Each candidate is a level, a slope on the shared score and an additive correction, under Gaussian
priors. That is Ditto's objective, with the pull as a prior, and Newton's method solves it. The
candidates are then averaged by their leave-one-out loss.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats, Index, softmax
from .kinds import LabelKind, label_kind_of
from .leaving_out import changes_if_left_out
from .typical import Typical

NEAR_THE_SHARED = (0.0, 0.5, 1.0, 3.0)
ON_ITS_OWN = (0.0, 1.0, 3.0, 10.0)
"""The prior deviations of the correction, in τ, where the slope is about 1 and about 0."""
SLOPE_DEVIATION = 0.2
HEAD_START = 3.0
"""The first candidate is the simplest, and is favoured by so much loss."""
MOST_STEPS, LONGEST_STEP, SETTLED = 25, 2.0, 0.02


@dataclass(frozen=True)
class Refit:
    """Outputs are `biases`, plus the shared scores times `slopes`, plus inputs times `weights`.

    The last two cover only the kind's `score_outputs`.
    """

    biases: Floats
    slopes: Floats
    weights: Floats


@dataclass(frozen=True)
class _Prior:
    """Where a candidate's biases and slopes lie, and how far its parts may stray.

    `variance` is that of the residuals, for a squared error.
    """

    biases: Floats
    slope: float
    level_deviation: float
    correction_deviation: float
    variance: float = 1.0


def refit(
    spec: ObjectiveSpec,
    labels: Floats,
    *,
    inputs: Floats,
    shared: Floats,
    biases: Floats,
    people: Index,
) -> Refit:
    """Fit one label on a site's rows, of which there is at least one.

    Args:
        inputs: The additive model's inputs, on the site's own scales.
        shared: The shared model's outputs.
        biases: The shared model's biases.
        people: Each row's person. A person's rows count as one, and are left out together.
    """
    kind = label_kind_of(spec)
    # The prior is the same in all directions, so those that no row has can be dropped.
    left, sizes, directions = np.linalg.svd(inputs, full_matrices=False)
    kept = sizes > 1e-4
    scores = (shared - biases)[:, : kind.score_outputs]
    rows = _Rows(kind, labels, left[:, kept] * sizes[kept], scores, people)
    fits, losses = zip(*map(rows.fit, _priors(kind, labels, shared, biases)), strict=True)
    merits = -np.nan_to_num(losses, nan=np.inf) / 2
    merits[0] += HEAD_START / 2
    [shares] = softmax(merits[None])

    def averaged(part: str) -> Floats:
        mean: Floats = np.tensordot(shares, np.nan_to_num([getattr(own, part) for own in fits]), 1)
        return mean

    return Refit(averaged("biases"), averaged("slopes"), averaged("weights") @ directions[kept])


def _priors(kind: LabelKind, labels: Floats, shared: Floats, biases: Floats) -> list[_Prior]:
    """A site that goes on its own also takes a measurement's mean and spread from its own rows."""
    tau = Typical.of(kind.spec).prior
    near_variance = 1.0
    own_biases, unit, own_variance = biases, 1.0, 1.0
    if kind.is_squared_error:
        near_variance = max(float(np.square(labels - shared[:, 0]).mean()), 1e-12)
        own_biases = labels.mean(keepdims=True)
        unit = max(float(labels.std()), 1e-6)
        own_variance = unit**2 / 2
    near = [_Prior(biases, 1, tau / 2, times * tau, near_variance) for times in NEAR_THE_SHARED]
    own = [
        _Prior(own_biases, 0, 2 * tau * unit, times * tau * unit, own_variance)
        for times in ON_ITS_OWN
    ]
    return own if kind.spec.unscaled else near + own


class _Rows:
    """One label's rows. Each output has a linear problem of its own, and they take turns."""

    def __init__(
        self, kind: LabelKind, labels: Floats, inputs: Floats, scores: Floats, people: Index
    ) -> None:
        self._kind = kind
        self._labels = labels
        self._inputs = inputs
        self._scores = scores
        _, self._people, counts = np.unique(people, return_inverse=True, return_counts=True)
        self._shares = 1 / counts[self._people]

    def fit(self, prior: _Prior) -> tuple[Refit, float]:
        """Return the best fit under a prior, and its leave-one-out loss."""
        kind = self._kind
        designs = [self._design(prior, at) for at in range(kind.spec.outputs)]
        found = [np.zeros(design.shape[1]) for design in designs]
        outputs = np.tile(prior.biases, (len(self._labels), 1))
        outputs[:, : kind.score_outputs] += prior.slope * self._scores
        longest = math.inf if kind.is_squared_error else LONGEST_STEP
        for _ in range(1 if kind.is_squared_error else MOST_STEPS):
            moved = 0.0
            for at, design in enumerate(designs):
                slopes, _, hessian = self._derivatives(outputs, at, design, prior)
                step = np.linalg.solve(hessian, design.T @ slopes - found[at])
                change = design @ step
                reach = float(abs(change).max())
                found[at] += step / max(reach / longest, 1)
                outputs[:, at] += change / max(reach / longest, 1)
                moved = max(moved, reach)
            if moved < SETTLED:
                break
        changes = [self._if_left_out(outputs, at, own, prior) for at, own in enumerate(designs)]
        return self._as_refit(found, prior), self._loss(outputs + np.column_stack(changes))

    def _design(self, prior: _Prior, output: int) -> Floats:
        """Scale the columns, so that each one's weight has a standard normal prior."""
        columns = [np.full((len(self._labels), 1), prior.level_deviation)]
        if output < self._kind.score_outputs:
            columns.append(SLOPE_DEVIATION * self._scores[:, [output]])
            if prior.correction_deviation:
                columns.append(prior.correction_deviation * self._inputs)
        return np.hstack(columns)

    def _as_refit(self, found: list[Floats], prior: _Prior) -> Refit:
        scored = np.array(found[: self._kind.score_outputs])
        weights = np.zeros((len(scored), self._inputs.shape[1]))
        if prior.correction_deviation:
            weights = prior.correction_deviation * scored[:, 2:]
        return Refit(
            biases=prior.biases + prior.level_deviation * np.array([own[0] for own in found]),
            slopes=prior.slope + SLOPE_DEVIATION * scored[:, 1],
            weights=weights,
        )

    def _derivatives(
        self, outputs: Floats, at: int, design: Floats, prior: _Prior
    ) -> tuple[Floats, Floats, Floats]:
        """Return each row's slope and curvature in one output, and the Hessian of its weights."""
        slopes, curvatures = self._kind.output_derivatives(outputs, self._labels)
        weights = self._shares / prior.variance
        rooted = design * np.sqrt(curvatures[:, at] * weights)[:, None]
        hessian = rooted.T @ rooted + np.eye(design.shape[1])
        return slopes[:, at] * weights, curvatures[:, at] * weights, hessian

    def _if_left_out(self, outputs: Floats, at: int, design: Floats, prior: _Prior) -> Floats:
        slopes, curvatures, hessian = self._derivatives(outputs, at, design, prior)
        return changes_if_left_out(
            design, hessian, slopes=slopes, curvatures=curvatures, people=self._people
        )

    def _loss(self, outputs: Floats) -> float:
        total = float(self._kind.row_losses(outputs, self._labels) @ self._shares)
        if not self._kind.is_squared_error:
            return total
        people = float(self._shares.sum())
        return people / 2 * math.log(max(total / people, 1e-300))
