"""The paper's rule."""

from collections.abc import Iterator, Sequence

from fedpareto.core.settings.values import Share
from fedpareto.strategies.maths.minnorm import Floats, min_norm_weights

from .base import ByLength, Losses, RuleContext, State


class MinNormRule(ByLength):
    """λ minimises ‖Σ λ_s Δ_s‖² on the simplex."""

    min_weight: Share = 0.0

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        return min_norm_weights(gram, self.min_weight), state

    def reads_losses(self) -> bool:
        return False

    @property
    def lowers_every_objective(self) -> bool:
        return not self.min_weight

    @property
    def slights_long_updates(self) -> bool:
        return not self.normalize

    @property
    def mend_for_starvation(self) -> str:
        if self.normalize:
            return 'Raise strategy.min_weight, or set strategy.rule = "nash".'
        return "Set strategy.normalize = true."

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        if objectives and self.min_weight * len(objectives) > 1:
            yield (
                f"strategy.min_weight can be at most 1/{len(objectives)}, since the weights of the "
                f"{len(objectives)} objectives sum to 1."
            )
