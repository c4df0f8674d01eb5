"""The user's own rule."""

import inspect
import json
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedpareto.core.errors import blamed_on
from fedpareto.core.settings.parts import UsersFunction
from fedpareto.strategies.maths.minnorm import Floats

from .base import ByLength, Losses, Preferring, RuleContext, State
from .torchjd import apply_weighting, as_weighting


class OwnRule(UsersFunction, ByLength, Preferring):
    """Calls f(gram, losses, state), which returns the weights and the next state.

    A function with a parameter `preference` also gets that. A TorchJD weighting is taken as it is.
    """

    key = "rule"

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        if self._weighting is not None:
            with blamed_on("strategy.rule"):
                return apply_weighting(self._weighting, gram, state, context)
        function = self.with_options
        if self.reads_preference and (self.preference or "preference" not in self.options):
            shares = dict(zip(losses, self.r(losses).tolist(), strict=True))
            function = partial(function, preference=shares)
        with blamed_on("strategy.rule, which maps (gram, losses, state) to (weights, JSON state),"):
            weights, state = function(gram, losses, json.loads(json.dumps(state)))
            listed = [weights[name] for name in losses] if isinstance(weights, Mapping) else weights
            # A resumed run reads the state from JSON, so an unbroken one does too.
            return np.asarray(listed, float).reshape(len(gram)), json.loads(json.dumps(state))

    def reads_losses(self) -> bool:
        return self._weighting is None and bool(getattr(self.function, "reads_losses", True))

    @property
    def reads_preference(self) -> bool:
        with blamed_on("strategy.rule"):
            return "preference" in inspect.signature(self.function).parameters

    @property
    def normalizes(self) -> bool:
        """A user's rule may aim at the losses as they are, so it is normalised only on request."""
        return "normalize" in self.experiment.strategy.model_fields_set and bool(self.normalize)

    def derived(self) -> dict[str, Any]:
        return {"normalize": self.normalizes and self.normalize}

    def warnings(self) -> Iterator[str]:
        if self.preference and not self.reads_preference:
            yield "strategy.preference has no effect, since your own rule has no such parameter."

    @cached_property
    def _weighting(self) -> Any:
        with blamed_on("strategy.rule, made with strategy.options,"):
            return as_weighting(self.function, self.options)
