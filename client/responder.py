"""Answering the server's requests for one client."""

import logging

from flwr.app import Message

from fedpareto.core import messages, records
from fedpareto.core.errors import DataError, FedparetoError, UserError
from fedpareto.core.flower import error_reply
from fedpareto.core.messages import Reply, Request

from .member import Member
from .site import Host
from .state import StateFolder

log = logging.getLogger(__name__)


class Responder:
    def __init__(self, name: str, host: Host, state: StateFolder) -> None:
        self.name = name
        self.state = state
        self.finished = False
        self.refusal: FedparetoError | None = None
        """Why this client cannot take part in the run, once that is known."""
        self._host = host
        self._member: Member | None = None

    def reply(self, message: Message) -> Message:
        """Answer a Flower message. A failure's details stay here if they might quote the data."""
        request = None
        try:
            request = records.decode_request(message.content)
            return Message(records.encode(self.answer(request)), reply_to=message)
        except records.BadMessage as error:
            self.refusal = UserError(f"The server's request cannot be used: {error}.")
            return error_reply(message, str(self.refusal))
        except Exception as error:
            if isinstance(request, messages.Describe | messages.Join):
                self.refusal = (
                    error if isinstance(error, FedparetoError) else UserError(repr(error))
                )
            if error is not self.refusal:
                log.error(
                    "%s: %s", self.name, error, exc_info=not isinstance(error, FedparetoError)
                )
            if isinstance(error, FedparetoError) and not isinstance(error, DataError):
                return error_reply(message, str(error))
            return error_reply(
                message, f"{type(error).__name__}; that client's log has the details"
            )

    def answer(self, request: Request) -> Reply:
        match request:
            case messages.Describe():
                self.state.check_run(request.run)
                return self._host.site(request.run, request.settings).source.describe(self.name)
            case messages.Join():
                self.state.check_run(request.run)
                site = self._host.site(request.run, request.settings)
                if self._member is None or self._member.run != request.run:
                    self._member = Member(self.name, site, request, self.state)
                self.state.remember(request, site.folder)
                return self._member.joined()
            case messages.Train():
                member = self.member(request)
                self.state.bind()
                plan = member.plan(request)
                return member.finish(plan, member.trainer.run(plan.lanes))
            case messages.Combine():
                return self.member(request).combine(request)
            case messages.Probe():
                return self.member(request).probe(request)
            case messages.Evaluate():
                return self.member(request).evaluate(request)
            case _:
                assert isinstance(request, messages.Finish)
                reply = self.member(request).close(request)
                self.finished = True
                return reply

    def member(self, request: Request) -> Member:
        """Return the joined client; in a new process, join again from the state folder."""
        if self._member is None and (join := self.state.recall()):
            site = self._host.site(join.run, join.settings)
            self._member = Member(self.name, site, join, self.state)
        if self._member is None or self._member.run != request.run:
            raise UserError(f"{self.name} has not joined this run.")
        return self._member
