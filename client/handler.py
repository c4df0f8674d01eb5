"""Answering the server's requests for one client."""

import logging

from flwr.app import Message

from fedpareto.core.errors import FedparetoError, UserError
from fedpareto.core.protocol import encoding, messages
from fedpareto.core.protocol.flower import REFUSAL, error_reply
from fedpareto.core.protocol.messages import Reply, Request

from . import outgoing
from .client import Client
from .site import Host
from .state import StateFolder

log = logging.getLogger(__name__)


class MessageHandler:
    """One client's side of the protocol: it takes each request to the part that answers it."""

    def __init__(self, name: str, host: Host, state: StateFolder) -> None:
        self.name = name
        self.state = state
        self.finished = False
        self.refusal: FedparetoError | None = None
        """Why this client cannot take part in the run, once that is known."""
        self._host = host
        self._client: Client | None = None

    def reply(self, message: Message) -> Message:
        """Answer a Flower message, with an error if need be."""
        request = None
        try:
            request = encoding.decode_request(message.content)
            return Message(encoding.encode(self.answer(request)), reply_to=message)
        except encoding.BadMessage as error:
            self.refusal = UserError(f"The server's request cannot be used: {error}.")
            return error_reply(message, str(self.refusal), REFUSAL)
        except Exception as error:
            known = isinstance(error, FedparetoError)
            if isinstance(request, messages.Describe | messages.Count | messages.Join):
                self.refusal = (
                    error if isinstance(error, FedparetoError) else UserError(repr(error))
                )
            if error is not self.refusal:
                log.error("%s: %s", self.name, error, exc_info=not known)
            return error_reply(message, outgoing.explain(error), REFUSAL)

    def answer(self, request: Request) -> Reply:
        return self.release(self._work_out(request), request)

    def release(self, reply: Reply, request: Request) -> Reply:
        return outgoing.release(reply, request, self._client)

    def _work_out(self, request: Request) -> Reply:
        match request:
            case messages.Describe():
                self.state.check_run(request.run)
                return self._host.site(request.run, request.settings).source.describe(self.name)
            case messages.Count():
                source = self._host.site(request.run, request.settings).source
                return source.count(self.name, request.agreed)
            case messages.Join():
                self.state.check_run(request.run)
                site = self._host.site(request.run, request.settings)
                if self._client is None or self._client.run != request.run:
                    self._client = Client(self.name, site, request, self.state)
                self.state.remember(request, site.folder)
                return self._client.joined()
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
                reply = self.client(request).close(request)
                self.finished = True
                return reply

    def client(self, request: Request) -> Client:
        """Return the joined client; in a new process, join again from the state folder."""
        if self._client is None and (join := self.state.recall()):
            site = self._host.site(join.run, join.settings)
            self._client = Client(self.name, site, join, self.state)
        if self._client is None or self._client.run != request.run:
            raise UserError(f"{self.name} has not joined this run.")
        return self._client
