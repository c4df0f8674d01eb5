"""Answering the server's requests for one client in one run."""

from fedpareto.core.errors import UserError
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.messages import Reply, Request

from . import outgoing
from .client import Client
from .site import Host
from .state import StateFolder


class MessageHandler:
    """One client's side of the protocol: it takes each request to the part that answers it."""

    def __init__(self, name: str, host: Host, state: StateFolder) -> None:
        self.name = name
        self.state = state
        self._host = host
        self._client: Client | None = None

    def answer(self, request: Request) -> Reply:
        return self.release(self._work_out(request), request)

    def release(self, reply: Reply, request: Request) -> Reply:
        return outgoing.release(reply, request, self._client)

    def client(self, request: Request) -> Client:
        """Return the joined client; in a new process, join again from the state folder."""
        if self._client is None and (join := self.state.recall()):
            self._client = Client(self.name, self._host.site(join), join, self.state)
        if self._client is None or self._client.join.run != request.run:
            raise UserError(f"{self.name} has not joined this run.")
        return self._client

    def _work_out(self, request: Request) -> Reply:
        match request:
            case messages.Describe():
                return self._host.site(request).source.describe(self.name)
            case messages.Count():
                return self._host.site(request).source.count(self.name, request.agreed)
            case messages.Join():
                site, client = self._host.site(request), self._client
                if client is None or client.site is not site or not _same(client.join, request):
                    self._client = client = Client(self.name, site, request, self.state)
                self.state.remember(request, site.folder)
                return client.joined()
            case messages.Train():
                client = self.client(request)
                self.state.bind()
                plan = client.plan(request)
                return client.finish(plan, client.trainer.run(plan.lanes))
            case messages.Combine():
                return self.client(request).combine(request)
            case messages.Probe():
                return self.client(request).probe(request)
            case messages.SumResiduals():
                return self.client(request).closer.residuals(request)
            case messages.Evaluate():
                return self.client(request).evaluate(request)
            case _:
                assert isinstance(request, messages.Finish)
                return self.client(request).close(request)


def _same(first: messages.Join, second: messages.Join) -> bool:
    return first.model_dump() == second.model_dump() and first.parameters.equal(second.parameters)
