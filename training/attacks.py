"""What a corrupt client does: A1 to A3 of Li et al. (ICML 2021), or the user's own attack."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.settings.parts import Part
from fedpareto.core.tensors import Tensor, returned_vector


class Attack(Part):
    """An attack. Its fields are its keys in [attack]."""

    corrupts_labels: ClassVar[bool] = True

    def tamper(self, updates: Tensor, participants: int, rng: np.random.Generator) -> Tensor:
        """Change the updates, one per row, before they leave."""
        return updates


class LabelAttack(Attack):
    """Trains on corrupt labels, and sends the result as it is."""


class NoiseAttack(Attack):
    """Sends Gaussian noise with each update's standard deviation."""

    def tamper(self, updates: Tensor, participants: int, rng: np.random.Generator) -> Tensor:
        noise = updates.new_tensor(rng.standard_normal(updates.shape))
        return noise * updates.std(1, keepdim=True, correction=0)


class ReplacementAttack(Attack):
    """Scales its update so that it outweighs the others' mean."""

    def tamper(self, updates: Tensor, participants: int, rng: np.random.Generator) -> Tensor:
        return updates * participants


class OwnAttack(Attack):
    """Trains on the true labels, and calls f(update, rng) on each update."""

    corrupts_labels = False
    _function: Callable[..., Any]

    def tamper(self, updates: Tensor, participants: int, rng: np.random.Generator) -> Tensor:
        with blamed_on("attack.kind, which maps (update, rng) to a tensor like it,", DataError):
            for update in updates:
                update.copy_(returned_vector(self._function(update.clone(), rng), update))
        return updates
