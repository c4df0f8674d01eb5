"""SCAFFOLD (Karimireddy et al., ICML 2020), with their option II.

A client's control variate c_i estimates its own gradient, and the server's c is their mean. Steps
on g − c_i + c so head for the optimum of all clients, and do not drift toward the client's own.
"""

from collections.abc import Iterator, Sequence

from fedpareto.core.tensors import Tensor

from .base import Correction, LocalUpdate, UpdateContext


class Scaffold(LocalUpdate):
    """The change of c_i follows from the client's difference, so nothing else is uploaded."""

    state_name = "control variate"
    broadcasts = True

    def correction(self, states: Tensor, context: UpdateContext) -> Correction:
        # y ← y − η_L (g − c_i + c)
        return Correction(shift=context.broadcast - states)

    def next_states(self, states: Tensor, differences: Tensor, context: UpdateContext) -> Tensor:
        # c_i ← c_i + Δc_i
        return states + _variate_change(differences, context)

    def next_broadcast(self, difference: Tensor, share: float, context: UpdateContext) -> Tensor:
        # c ← c + |S|/N · mean(Δc_i)
        return context.broadcast + share * _variate_change(difference, context)

    def conflicts(self, objectives: Sequence[str] | None) -> Iterator[str]:
        local = self.experiment.local
        if local.optimizer != "sgd" or local.momentum:
            yield (
                "SCAFFOLD reads a client's mean gradient off its steps, which must be plain SGD. "
                "Leave out local.optimizer and local.momentum, or set strategy.optimizer."
            )


def _variate_change(difference: Tensor, context: UpdateContext) -> Tensor:
    """Δc_i = (x − y)/(K η_L) − c"""
    return -difference / (context.steps * context.lr) - context.broadcast
