"""The objectives' averaged updates Δ_s of one round: held whole, or known by their sketches."""

import numpy as np

from fedpareto.core.tensors import Tensor
from fedpareto.federation.cohorts.base import Aggregate, Cohort, CombinesUpdates
from fedpareto.strategies.maths.minnorm import Floats


class Jacobian:
    """A row Δ_s for each objective that somebody answered for, with its loss times its `factor`.

    The parameter tensors flagged as `own_heads` take their objective's whole update, at
    `head_rate`. `gram` covers the others, and `head_squares` is each ‖Δ_s‖² on its own head.
    """

    def __init__(
        self,
        cohort: Cohort,
        aggregate: Aggregate,
        *,
        factors: list[float],
        own_heads: list[bool],
        head_rate: float,
    ) -> None:
        self.cohort = cohort
        self.objectives = aggregate.keys
        self._factors = dict(zip(self.objectives, factors, strict=True))
        self.losses = {name: loss * self._factors[name] for name, loss in aggregate.losses.items()}
        self._rows = aggregate.means
        if set(factors) != {1}:
            self._rows = self._rows * self._rows.new_tensor(factors)[:, None]
        self._head_rate = head_rate
        self._heads = (
            cohort.setup.task.layout.parameters.mask(own_heads) if any(own_heads) else None
        )
        shared, heads = self._split(self._rows)
        self.gram: Floats = (shared @ shared.T).numpy()
        self.head_squares: Floats = heads.square().sum(1).numpy()

    def combine(self, coefficients: Floats) -> Tensor:
        """Return Σ c_s Δ_s."""
        direction = self._rows.new_tensor(coefficients) @ self._rows
        if self._heads is None:
            return direction
        return (self._head_rate * self._rows.sum(0)).where(self._heads, direction)

    def trusted_gram(self, coefficients: Floats, direction: Tensor) -> Floats:
        """Return the Gram matrix, over all parameters, that stationarity is measured on."""
        return self.gram + np.diag(self.head_squares)

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self._heads is None:
            return rows, rows[:, :0]
        return rows[:, ~self._heads], rows[:, self._heads]


class SketchedJacobian(Jacobian):
    """The rows are sketches. The clients keep their updates, and return their part of a sum."""

    def combine(self, coefficients: Floats) -> Tensor:
        pairs = zip(self._factors.items(), coefficients.tolist(), strict=True)
        assert isinstance(self.cohort, CombinesUpdates)
        return self.cohort.combine({s: (f * c, f * self._head_rate) for (s, f), c in pairs})

    def trusted_gram(self, coefficients: Floats, direction: Tensor) -> Floats:
        """Sketches can cancel where the updates do not, so go by the one true mix that we hold.

        No mix is shorter than the shortest, so this measure errs on the high side.
        """
        if coefficients.min() < 0 or not coefficients.any():  # the direction is no mix
            return np.array([[(np.diag(self.gram) + self.head_squares).min()]])
        shared = direction if self._heads is None else direction[~self._heads]
        squares = float(shared.square().sum()) + coefficients**2 @ self.head_squares
        return np.array([[squares / coefficients.sum() ** 2]])

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        from fedpareto.training.sketch import shared_buckets

        shared = shared_buckets(rows.shape[1], self._heads is not None)
        return rows[:, :shared], rows[:, shared:]
