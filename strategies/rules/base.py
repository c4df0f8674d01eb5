"""What every weighting rule is."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from fedpareto.core.callback import Callback
from fedpareto.core.errors import UserError
from fedpareto.core.settings.parts import Part
from fedpareto.core.settings.sections import BY_OBJECTIVE
from fedpareto.core.settings.values import NotNegative, Share
from fedpareto.strategies.jacobian import Jacobian
from fedpareto.strategies.maths.minnorm import Floats, median_scales

State = dict[str, Any]
"""What a rule remembers between rounds. It is checkpointed as JSON."""
Losses = Mapping[str, float]
"""The objectives that take part in this round, in the order of the Gram matrix's rows."""


@dataclass(frozen=True)
class RuleContext:
    """What a rule may know of the round, beside the Gram matrix and the losses.

    `step` is ηK: to first order, weights λ lower the losses by step · gram · λ. `elapsed` is the
    share of the run's rounds that lie before this one. A rule's random draws must follow from the
    `seed` and the `round`.
    """

    objectives: Sequence[str]
    step: float
    elapsed: float = 0.0
    seed: int = 0
    round: int = 1


@dataclass(frozen=True)
class Weighting:
    """A rule's answer. The coefficients of the updates are the weights, after `normalize`."""

    weights: Floats
    coefficients: Floats
    state: State


class Rule(Part):
    """A weighting rule. Its fields are its keys in [strategy].

    A rule is `paced` if it goes by the share of the rounds played. One that does not `reads_gram`
    needs no weighing.
    """

    paced: ClassVar[bool] = False
    reads_gram: ClassVar[bool] = True

    @abstractmethod
    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        """Return a weight for each of the losses, and the next state."""

    def blind(self, objectives: Sequence[str]) -> Floats:
        """Return the weights of a weights-first round that has no weighing to go by."""
        return shares(np.ones(len(objectives)))

    def reads_losses(self) -> bool:
        """Whether the losses must be exact, which costs each client a pass over its rows."""
        return True

    def callbacks(self, by_rows: bool) -> list[Callback]:
        return []

    def warnings(self) -> Iterator[str]:
        yield from ()

    @property
    def normalizes(self) -> bool:
        return False

    @property
    def reads_preference(self) -> bool:
        """Whether each preference leads to its own point of the front, so that it can be swept."""
        return False

    @property
    def slights_long_updates(self) -> bool:
        """Whether the least weight goes to the objectives that have the most to learn."""
        return False

    @property
    def mend_for_starvation(self) -> str:
        if self.reads_preference:
            return "Unless you want that, raise its number in strategy.preference."
        return 'Unless you want that, choose another strategy.rule, such as "nash".'

    @property
    def lowers_every_objective(self) -> bool:
        return False

    def weigh(
        self, jacobian: Jacobian, steps: int, state: State, context: RuleContext
    ) -> Weighting:
        """Apply the rule to a round's updates. It sees mean gradients: Δ / K."""
        gram = jacobian.gram
        scales = median_scales(gram) if self.normalizes else np.ones(len(gram))
        taking_part = (scales > 0) & self._moves_shared(jacobian)
        scaled = (gram * np.outer(scales, scales))[np.ix_(taking_part, taking_part)] / steps**2
        names = np.array(jacobian.objectives, object)[taking_part]
        losses = {name: jacobian.losses[name] for name in names}
        weights = np.zeros(len(gram))
        weights[taking_part], state = self.weights(scaled, losses, state, context)
        if not np.isfinite(weights).all():
            raise UserError(f"strategy.rule gave weights that are not finite, for losses {losses}.")
        return Weighting(weights, self._coefficients(weights * scales, gram), state)

    def _coefficients(self, scaled: Floats, gram: Floats) -> Floats:
        return scaled

    def _moves_shared(self, jacobian: Jacobian) -> Any:
        return True


class ByLength(Rule):
    """A rule that goes by the updates' lengths. The others aim at the losses as they are."""

    normalize: bool | Literal["convex"] = True
    min_length: Share = 0.0

    @property
    def normalizes(self) -> bool:
        return bool(self.normalize)

    def _coefficients(self, scaled: Floats, gram: Floats) -> Floats:
        """A vanishing update would take all of a convex sum, and stop the others from training."""
        lengths = np.sqrt(np.diag(gram))
        if not self.normalizes:
            return scaled
        floor = self.min_length * lengths.mean()
        if floor:
            scaled = scaled * np.minimum(lengths / floor, 1)
        return shares(scaled) if self.normalize == "convex" else scaled

    def _moves_shared(self, jacobian: Jacobian) -> Any:
        """An objective that moves only its own head must not hold the shared parameters still."""
        heads_only = (np.diag(jacobian.gram) == 0) & (jacobian.head_squares > 0)
        return heads_only.all() | ~heads_only


class Preferring(Rule):
    """A rule with a preference r."""

    preference: Annotated[dict[str, NotNegative], BY_OBJECTIVE] = {}

    @property
    def reads_preference(self) -> bool:
        return True

    def r(self, names: Iterable[str]) -> Floats:
        """Return the preference for these objectives, scaled to sum to 1."""
        unnamed = 0.0 if self.preference else 1.0
        return shares(np.array([self.preference.get(name, unnamed) for name in names]))

    def blind(self, objectives: Sequence[str]) -> Floats:
        return self.r(objectives)

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        if self.preference and not any(self.preference.values()):
            yield "strategy.preference needs at least one number above 0."
        if self.preference and (absent := set(objectives or ()) - set(self.preference)):
            yield f"strategy.preference has no number for {min(absent)!r}; give each objective one."


class TowardIdeal(Preferring):
    """A rule with a preference r and an ideal point z."""

    ideal: Annotated[dict[str, float], BY_OBJECTIVE] = {}

    def gaps(self, losses: Losses) -> Floats:
        """Return f − z."""
        return np.array([loss - self.ideal.get(name, 0) for name, loss in losses.items()])


def shares(weights: Floats) -> Floats:
    """Scale weights to sum to 1, so that a preference does not change the step's length."""
    return weights / (float(weights.sum()) or 1.0)
