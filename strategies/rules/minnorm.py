"""The paper's rule, and a watch for its one weakness."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from fedpareto.core.callback import Callback, Line, Verdict
from fedpareto.core.settings.values import Share
from fedpareto.strategies.maths.minnorm import Floats, min_norm_weights

from .base import ByLength, Losses, RuleContext, State

WINDOW = 20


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

    def callbacks(self, by_rows: bool) -> list[Callback]:
        return [] if self.normalize else [LopsidedWeights()]

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        if objectives and self.min_weight * len(objectives) > 1:
            yield (
                f"strategy.min_weight can be at most 1/{len(objectives)}, since the weights of the "
                f"{len(objectives)} objectives sum to 1."
            )


class LopsidedWeights(Callback):
    """Warns, once, when one objective has held nearly all the weight for many rounds."""

    def __init__(self) -> None:
        self._recent: deque[Mapping[str, float]] = deque(maxlen=WINDOW)
        self._told = False

    def on_round(self, line: Line) -> Verdict:
        if not line.get("idle"):
            self._recent.append(line["weights"])
        for name in self._recent[0] if len(self._recent) == WINDOW and not self._told else ():
            share = sum(weights[name] for weights in self._recent) / WINDOW
            if share > 0.5 + 0.8 / len(self._recent[0]):
                self._told = True
                text = (
                    f"Objective {name} has taken {share:.0%} of the weight over {WINDOW} rounds, "
                    "so the others hardly train. Set strategy.normalize = true."
                )
                return Verdict(warnings=[text])
        return Verdict()
