"""What an attacker makes of its updates before they leave."""

from torch import Tensor

from fedpareto.core.protocol.messages import Train
from fedpareto.core.seeds import generator

from .client import Client


def tampered(updates: Tensor, request: Train, client: Client) -> Tensor:
    """A client that the experiment makes corrupt tampers with its updates."""
    if not (client.attack and updates.numel()):
        return updates
    rng = generator(client.site.job.seed, "attack", request.round, client.name)
    return client.attack.tamper(updates, request.participants, rng)
