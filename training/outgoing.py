"""What becomes of an update before it leaves: an attacker's tampering, and the sketch."""

from torch import Tensor

from fedpareto.core.protocol.messages import Train, Update
from fedpareto.core.seeds import generator

from .client import Client


def released(reply: Update, request: Train, client: Client) -> Update:
    """In a sketched round, the updates stay here until the server asks for their combination."""
    updates = tampered(reply.updates, request, client)
    if request.sketch and request.returns == "gradients":
        client.state.stash(request.round, updates)
    if request.sketch:
        updates = client.site.sketcher(request)(updates)
    return reply if updates is reply.updates else reply.model_copy(update={"updates": updates})


def tampered(updates: Tensor, request: Train, client: Client) -> Tensor:
    """A client that the experiment makes corrupt tampers with its updates."""
    if not (client.attack and updates.numel()):
        return updates
    rng = generator(client.site.job.seed, "attack", request.round, client.name)
    return client.attack.tamper(updates, request.participants, rng)
