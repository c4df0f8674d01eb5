"""The user's own aggregator."""

from collections.abc import Sequence

from fedpareto.core.errors import blamed_on
from fedpareto.core.settings.parts import UsersFunction
from fedpareto.core.tensors import Tensor, returned_vector
from fedpareto.federation.cohorts.accumulators import Accumulator, KeepsReplies, Replies

from .base import Aggregator, Average


class OwnAggregator(UsersFunction, Aggregator):
    """Calls f(updates, weights), with float64 tensors and weights that sum to 1."""

    key = "aggregator"
    average: Average = "clients"

    def accumulator(self, keys: Sequence[str]) -> Accumulator:
        return KeepsReplies(keys, self.average == "rows", self._call)

    def _call(self, replies: Replies) -> Tensor:
        updates, function = replies.updates.double(), self.with_options
        with blamed_on("strategy.aggregator, which maps tensors (n, d) and (n,) to one of (d,),"):
            found = function(updates, replies.weights / replies.weights.sum())
            if not (average := returned_vector(found, updates[0])).isfinite().all():
                raise ValueError("it returned numbers that are not finite")
        return average
