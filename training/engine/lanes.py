"""A lane is one copy of the model, with its batches and its loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedpareto.data.rows import Index, Rows


class Mixture(NamedTuple):
    """A lane whose loss weighs its objectives, and whose parameters step at their own rates.

    There is one of the `weights` for each objective. The others have an entry for each parameter
    tensor, and multiply its gradient, its weight decay and its learning rate. In a dense stack,
    where lanes and heads differ, such an entry is a tensor.
    """

    weights: tuple[float, ...]
    gradients: tuple[Tensor | float, ...]
    decays: tuple[Tensor | float, ...]
    rates: tuple[Tensor | float, ...]


class Recipe(NamedTuple):
    """What a lane trains, and how.

    A `raw` lane returns the gradient itself, whatever the optimiser.
    """

    objectives: tuple[str, ...]
    steps: int
    lr: float
    sum_gradients: bool
    full_batch: bool
    mixture: Mixture | None = None
    raw: bool = False

    @property
    def weights(self) -> tuple[float, ...]:
        """How much each objective counts in the loss. Without a mixture, that is their mean."""
        if self.mixture:
            return self.mixture.weights
        return (1 / len(self.objectives),) * len(self.objectives)

    @property
    def copies(self) -> int:
        """How many vectors like the parameters such a lane holds."""
        return 2 if self.sum_gradients else 1

    @property
    def measures(self) -> bool:
        return self.raw or not self.lr


@dataclass(slots=True)
class Lane:
    """`batches` has a row of positions in `rows` for each step, or one row for all steps.

    The `client_seed` holds the run's seed, the round and the client's name.
    With an `anchor`, each step also pulls the parameters toward it, by `pull`. A `shift` is a
    vector like the parameters, which is added to each step's gradient.
    """

    recipe: Recipe
    parameters: Tensor
    buffers: Tensor
    rows: Rows
    batches: Index
    client_seed: tuple[int | str, ...]
    anchor: Tensor | None = None
    pull: float = 0.0
    shift: Tensor | None = None
    client: str = ""

    @property
    def seed(self) -> tuple[int | str, ...]:
        return *self.client_seed, *self.recipe.objectives

    @property
    def step_name(self) -> str:
        return f"A step of {self.client}, on a batch of {self.batches.shape[1]},"


@dataclass(slots=True)
class Outcome:
    """The summed gradients or the final parameters, and each objective's loss at the first step."""

    vector: Tensor
    buffers: Tensor
    losses: Sequence[float]


def draw_batches(count: int, steps: int, size: int | None, rng: np.random.Generator) -> Index:
    """Draw mini-batches, no row twice until all were used. Too few rows make one full batch."""
    if size is None or count <= size:
        return np.arange(count)[None]
    per_pass = count // size
    if steps <= per_pass:
        return rng.choice(count, (steps, size), replace=False)
    passes = [rng.permutation(count)[: per_pass * size] for _ in range(-(-steps // per_pass))]
    return np.concatenate(passes).reshape(-1, size)[:steps]
