"""The user's own rule."""

import json
from collections.abc import Mapping

import numpy as np

from fedpareto.core.errors import blamed_on
from fedpareto.core.settings.parts import UsersFunction
from fedpareto.strategies.maths.minnorm import Floats

from .base import ByLength, Losses, RuleContext, State


class OwnRule(UsersFunction, ByLength):
    """Calls f(gram, losses, state), which returns the weights and the next state."""

    key = "rule"

    def weights(
        self, gram: Floats, losses: Losses, state: State, context: RuleContext
    ) -> tuple[Floats, State]:
        function = self.with_options
        with blamed_on("strategy.rule, which maps (gram, losses, state) to (weights, JSON state),"):
            weights, state = function(gram, losses, json.loads(json.dumps(state)))
            listed = [weights[name] for name in losses] if isinstance(weights, Mapping) else weights
            # A resumed run reads the state from JSON, so an unbroken one does too.
            return np.asarray(listed, float).reshape(len(gram)), json.loads(json.dumps(state))

    def reads_losses(self) -> bool:
        return bool(getattr(self.function, "reads_losses", True))
