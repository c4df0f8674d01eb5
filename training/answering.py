"""A client's answer to a request for training."""

from fedpareto.core.protocol.messages import Train, Update

from .client import Client
from .outgoing import released


def train(client: Client, request: Train) -> Update:
    """Do the request's work, and return what may leave the client."""
    client.state.bind()
    plan = client.plan(request)
    return released(client.finish(plan, client.trainer.run(plan.lanes)), request, client)
