"""What every local update is. Settings are validated with these, so they import no torch."""

import json
from dataclasses import dataclass
from typing import ClassVar

from pydantic import ValidationError

from fedpareto.core import registry
from fedpareto.core.errors import NotAgreed, printable
from fedpareto.core.protocol.work import WorkPlan
from fedpareto.core.settings.parts import Part
from fedpareto.core.tensors import Tensor


@dataclass(frozen=True)
class UpdateContext:
    """What the server and all clients of a round know.

    Attributes:
        model: The global parameters x from which the round starts, of shape (d,).
        broadcast: The server's own vector, of shape (d,). It is empty if the update has none.
        steps: K, the number of local steps.
        lr: η_L, their size.
    """

    model: Tensor
    broadcast: Tensor
    steps: int
    lr: float


@dataclass(frozen=True)
class Correction:
    """What is added to the gradient in each local step from y: pull · (y − x) + shift.

    Attributes:
        pull: How hard y is drawn toward the global model x.
        shift: A constant for each client, of shape (clients, d), or (d,) if all have the same.
    """

    pull: float = 0.0
    shift: Tensor | None = None


class LocalUpdate(Part):
    """What a client does around its local steps. This one does nothing.

    Its fields are its keys in [strategy]. It works on many clients at once, with a row for each,
    and holds no state itself: states are passed in, and the next ones returned. It never sees a
    client's rows. So with differential privacy, all that it works out follows from noisy steps.

    Attributes:
        state_name: What a client keeps between its rounds, if anything. That is a vector like the
            parameters. It starts at zero, and is stored by round, as a personal model is.
        broadcasts: Whether the server keeps such a vector too, and sends it with the model. It
            stands for a mean over all clients, in which one that has not trained counts as zero.
    """

    state_name: ClassVar[str | None] = None
    broadcasts: ClassVar[bool] = False

    def correction(self, states: Tensor, context: UpdateContext) -> Correction:
        """Return what this round's steps add to their gradients.

        Args:
            states: The clients' states, of shape (clients, d). Without any, d is 0.
            context: The round.
        """
        return Correction()

    def next_states(self, states: Tensor, differences: Tensor, context: UpdateContext) -> Tensor:
        """Return the clients' states after their steps, of shape (clients, d).

        Args:
            states: Those from before the steps.
            differences: y − x at each client, of shape (clients, d). It must not be changed.
            context: The round.
        """
        return states

    def next_broadcast(self, difference: Tensor, share: float, context: UpdateContext) -> Tensor:
        """At the server, return its vector for the next round, of shape (d,).

        Args:
            difference: The average of the differences of the clients that answered.
            share: Those clients' part of all clients, by count or by rows as in that average.
            context: The round.
        """
        return context.broadcast


def update_of(work: WorkPlan) -> LocalUpdate:
    """Make the update that a job names, from that update's own module."""
    if work.update is None:
        return LocalUpdate()
    code = registry.TABLES["update"].get(work.update)
    if code is None:
        raise NotAgreed(printable(f"This site knows no local update {work.update!r}."))
    settings = json.dumps(work.update_settings)
    try:
        update: LocalUpdate = registry.load(code).model_validate_json(settings)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise NotAgreed(
            printable(f"The job's strategy.{key} does not fit the local update {work.update}.")
        ) from error
    return update
