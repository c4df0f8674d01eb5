"""The one release from the test rows: a short vector for each objective, and its score.

A row adds at most 1, in length, to each vector. Its kind says what it adds.
"""

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.protocol.scores import Score
from fedpareto.core.protocol.work import LOSS_CAP
from fedpareto.core.schema import ObjectiveSpec

from .arrays import Floats
from .kinds import kind_of


def width_of(spec: ObjectiveSpec) -> int:
    return kind_of(spec).noisy_width()


def contributions(spec: ObjectiveSpec, losses: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
    """Return each labelled row's vector. Only the kinds with labels read outputs and labels.

    No row's numbers can make this fail or warn, even if they are not finite.
    """
    with np.errstate(all="ignore"):
        vectors = kind_of(spec).noisy_rows(
            losses.detach().double().nan_to_num(LOSS_CAP).numpy(),
            outputs.detach().double().nan_to_num().numpy(),
            labels.double().numpy(),
        )
    return torch.from_numpy(vectors)


def score_from(spec: ObjectiveSpec, sums: Floats) -> Score | None:
    """Read the sites' summed vectors. There is no score if the noise has left no rows."""
    return kind_of(spec).noisy_score(sums)
