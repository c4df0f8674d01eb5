"""What the additive model knows of a label before it trains, whatever the label's kind."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats
from .kinds import label_kind_of

LEAST_SIZE = 0.03


@dataclass(frozen=True)
class Typical:
    """A label under the best constant model.

    Args:
        outputs: That model's outputs.
        curvatures: The mean curvature of a row's log-likelihood in each output.
        size: The root mean square of a row's residuals. For yes or no, that is √(p(1 − p)).
        prior: τ, the deviation that a weight has before any row is seen.
    """

    outputs: Floats
    curvatures: Floats
    size: float
    prior: float

    @classmethod
    def of(cls, spec: ObjectiveSpec) -> Self:
        kind = label_kind_of(spec)
        if kind.is_squared_error:  # such a label has been standardised
            return cls(np.zeros(spec.outputs), np.ones(spec.outputs), size=1.0, prior=0.5)
        labels = kind.typical_labels()
        outputs = np.array(kind.constant_outputs(kind.label_means(labels)))
        slopes, curvatures = kind.output_derivatives(np.tile(outputs, (len(labels), 1)), labels)
        size = float(np.sqrt(np.square(slopes[:, : kind.score_outputs]).sum(1).mean()))
        return cls(outputs, curvatures.mean(0).clip(1e-4), max(size, LEAST_SIZE), prior=1.0)

    @property
    def residual_factor(self) -> float:
        """What brings nearly all residuals to within ±1."""
        return 1 / max(2 * self.size, 1)
