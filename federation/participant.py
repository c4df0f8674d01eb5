"""Answering the server's requests for one client in one run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedpareto.core.errors import UserError
from fedpareto.core.protocol import digests, messages
from fedpareto.core.protocol.messages import Reply, Request
from fedpareto.core.storage import write_json
from fedpareto.objectives.offsets import closing_of
from fedpareto.training.answering import train
from fedpareto.training.client import Client
from fedpareto.training.evaluation.evaluate import evaluate
from fedpareto.training.evaluation.own_scores import own_scores
from fedpareto.training.evaluation.withholding import safe_residuals, safe_scores
from fedpareto.training.site import Host
from fedpareto.training.state import SCORES, StateFolder

if TYPE_CHECKING:
    from fedpareto.client.safeguards import Safeguards

    from .guard import Guard


class MessageHandler:
    """One client's side of the protocol: it takes each request to the part that answers it."""

    def __init__(
        self, name: str, host: Host, state: StateFolder, safeguards: Safeguards | None = None
    ) -> None:
        self.name = name
        self.state = state
        self._host = host
        self._safeguards = safeguards
        self.joined: Client | None = None
        self._guard: Guard | None = None

    def answer(self, request: Request) -> Reply:
        if isinstance(request, messages.Opening):
            job = self._host.site(request).job
        else:
            job = self.client(request).site.job
        if not job.private:
            return self._plainly(request)
        if self._guard is None or self._guard.job is not job:
            from .guard import Guard

            self._guard = Guard(
                self.name,
                request.run,
                job,
                self.state,
                self._safeguards,
                self._plainly,
                self.client,
            )
        return self._guard.answer(request)

    def write_scores(self, finish: messages.Finish) -> StateFolder:
        """Store how each model of the finished run does here, and return its folder."""
        client = self.client(finish)
        write_json(self.state.path / SCORES, own_scores(client, self._closed(finish)))
        return self.state

    def client(self, request: Request) -> Client:
        """Return the joined client; in a new process, join again from the state folder."""
        if self.joined is None and (join := self.state.recall()):
            self.joined = Client(self.name, self._host.site(join), join, self.state)
        if self.joined is None or self.joined.join.run != request.run:
            raise UserError(f"{self.name} has not joined this run.")
        return self.joined

    def _closed(self, finish: messages.Finish) -> messages.Finish:
        """In a private run, offsets and the constant baseline follow from this site's own rows."""
        client = self.client(finish)
        job, specs = client.site.job, client.join.task.objectives
        if not (job.private and (job.offsets or job.baselines)):
            return finish
        constants, priors = closing_of(specs, [client.closer.residuals(finish).sums])
        closing = messages.Closing(constants=constants, priors=priors)
        return finish.model_copy(update={"closing": closing})

    def _plainly(self, request: Request) -> Reply:
        match request:
            case messages.Describe():
                return self._host.site(request).source.describe(self.name)
            case messages.Count():
                return self._host.site(request).source.count(self.name, request.agreed)
            case messages.Join():
                site, client = self._host.site(request), self.joined
                if client is None or client.site is not site or not _same(client.join, request):
                    self.joined = client = Client(self.name, site, request, self.state)
                self.state.remember(request, site.folder)
                return client.joined()
            case messages.Train():
                return train(self.client(request), request)
            case messages.Combine():
                return self.client(request).combine(request)
            case messages.Probe():
                return self.client(request).probe(request)
            case messages.SumResiduals():
                client = self.client(request)
                return safe_residuals(client.closer.residuals(request), client)
            case messages.Evaluate():
                client = self.client(request)
                return safe_scores(evaluate(client, request), client)
            case messages.Finish():
                return self.client(request).close(self._closed(request))
        raise UserError(f"A run without secure sums has no {type(request).__name__}.")


def _same(first: messages.Join, second: messages.Join) -> bool:
    return digests.of_request(first) == digests.of_request(second)
