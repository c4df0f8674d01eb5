"""One client in one run, as its queries see it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, TypeVar

from fedpareto.core.errors import UserError
from fedpareto.core.protocol import digests
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import (
    Closing,
    Finish,
    Finished,
    Join,
    Joined,
    Opening,
    Request,
    Update,
    fold_of,
)
from fedpareto.core.storage import write_json
from fedpareto.data.sources import Source
from fedpareto.objectives.offsets import closing_of
from fedpareto.privacy.dp.steps import NoisyClient
from fedpareto.privacy.guard import Guard
from fedpareto.privacy.journal import Journal, StoredJournal
from fedpareto.privacy.protection import SiteContext
from fedpareto.training.client import Client
from fedpareto.training.evaluation.own_scores import own_scores
from fedpareto.training.failures import on_own_rows
from fedpareto.training.site import Host
from fedpareto.training.state import SCORES, StateFolder

from .terms import Terms

if TYPE_CHECKING:
    from fedpareto.privacy.safeguards import Safeguards

log = logging.getLogger(__name__)
Warned = TypeVar("Warned", Joined, Update, Finished)


class Participant:
    """Keeps what a client has loaded between requests. A simulated one has no `safeguards`.

    After `take_up`, `terms` are those of the request's job. If that is protected, there is a
    `guard`, with its `journal`.
    """

    terms: Terms
    journal: Journal

    def __init__(
        self, name: str, host: Host, state: StateFolder, safeguards: Safeguards | None = None
    ) -> None:
        self.name = name
        self.state = state
        self.joined: Client | None = None
        self.guard: Guard | None = None
        self._host = host
        self._safeguards = safeguards
        self._job: ClientJob | None = None
        self._noisy: tuple[Client, NoisyClient] | None = None

    @property
    def job(self) -> ClientJob:
        return self.terms.job

    def take_up(self, request: Request) -> None:
        """Get ready for the job that an opening carries, or else for the one that was joined."""
        if isinstance(request, Opening):
            job = self._host.site(request).job
        else:
            job = self.client(request).site.job
        if job is self._job:
            return
        self.terms = Terms(job, (), self.name)
        self.guard = self._guard_of(request.run) if self.terms.protection.is_binding else None
        self._job = job

    def source(self, opening: Opening) -> Source:
        return self._host.site(opening).source

    def join(self, request: Join) -> Client:
        """Load the client's rows for a task, unless it has just joined that very one."""
        site = self._host.site(request)
        client = self.joined
        if client is None or client.site is not site or not _same(client.join, request):
            client = Client(self.name, site, request, self.state)
        self.joined = client
        self.state.remember(request, site.folder)
        return client

    def client(self, request: Request) -> Client:
        """Return the joined client, in the request's fold. A new process joins from the folder."""
        if self.joined is None:
            join = self.state.recall()
            if join:
                self.joined = Client(self.name, self._host.site(join), join, self.state)
        if self.joined is None or self.joined.join.run != request.run:
            raise UserError(f"{self.name} has not joined this run.")
        return self.joined.in_fold(fold_of(request))

    def noisy_client(self) -> NoisyClient:
        assert self.joined is not None
        if self._noisy is None or self._noisy[0] is not self.joined:
            self._noisy = self.joined, NoisyClient(self.joined)
        return self._noisy[1]

    def keep_warnings(self, reply: Warned) -> Warned:
        """Write a reply's warnings to the site's own log, and return it without them."""
        for warning in reply.warnings:
            log.warning("%s: %s", self.name, warning)
        return reply.model_copy(update={"warnings": []})

    def with_own_closing(self, finish: Finish) -> Finish:
        """A guarded site works its offsets and its constant baseline out from its own rows."""
        if self.guard is None or not (self.job.fits_at_close or self.job.site_baselines):
            return finish
        client = self.client(finish)
        residuals = client.closing_evaluator.residuals(finish)
        constants, priors = closing_of(client.join.task.objectives, [residuals.sums])
        return finish.model_copy(update={"closing": Closing(constants=constants, priors=priors)})

    def write_scores(self, finish: Finish) -> StateFolder:
        """Store how each model of the finished run does here, and return its folder."""
        if self.job.analysis is not None:
            return self.state
        with on_own_rows("Scoring the final models", self.job):
            scores = own_scores(self.client(finish), self.with_own_closing(finish))
            write_json(self.state.path / SCORES, scores)
        return self.state

    def _guard_of(self, run: str) -> Guard:
        if self._safeguards is None:
            self.journal = Journal(self.job.seed, self.name)
        else:
            self.journal = StoredJournal(self.state)
        context = SiteContext(
            name=self.name, run=run, journal=self.journal, safeguards=self._safeguards, site=self
        )
        return Guard(self.terms.protection, context, self.state)


def _same(first: Join, second: Join) -> bool:
    return digests.of_request(first) == digests.of_request(second)
