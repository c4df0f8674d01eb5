"""A protected site's one way out. It binds the server to its choices, and answers only once."""

import hashlib
from typing import Any

from fedpareto.core.protocol import digests
from fedpareto.core.protocol.messages import Join, Opening, Reply, Request
from fedpareto.training.state import StateFolder

from .answers import Answerable, Summed, round_of
from .journal import Entry
from .protection import Protection, SiteContext
from .shapes import require_shapes


class Guard:
    """Takes each request of one run through the journal and the protection."""

    def __init__(self, protection: Protection, context: SiteContext, state: StateFolder) -> None:
        self._protection = protection
        self._context = context
        self._state = state
        self._journal = context.journal
        self._job_digest = digests.of_job(protection.job)
        self._join: Join | None = None
        self._choices: dict[str, str] = {}

    def answer(self, query: Answerable, request: Request) -> Reply:
        """Return what may leave for a query that the protection covers."""
        with self._journal.locked():
            self._bind(request)
            if not isinstance(query, Summed):
                return self._protection.work_out(query, request, self._context)
            phase = query.phase_of(request)
            entry = self._once(query, phase, request)
            return self._protection.send(query, phase, entry, self._context)

    def _bind(self, request: Request) -> None:
        """Hold the server to the job, the task and the first model that the run began with."""
        is_opening = isinstance(request, Opening)
        started = not self._state.is_free()
        run = self._context.run
        if is_opening and not started:
            # A run that the budget refuses must not displace one whose opening has been paid for.
            self._protection.open(self._context, self._journal.token_for(run, self._job_digest))
        self._journal.bind(run, self._job_digest, opening=is_opening, started=started)
        if is_opening and started:
            self._protection.open(self._context, self._journal.token)
        if isinstance(request, Join):
            self._fix(request, request, may_change=not started)
        elif not is_opening:
            self._fix(self._context.site.client(request).join, request, may_change=False)
            # Before any work on the rows, whose hidden failure would else leave the folder free.
            self._state.bind()

    def _fix(self, join: Join, request: Request, *, may_change: bool) -> None:
        require_shapes(request, join.task)
        if join is not self._join:
            self._choices = {"start": digests.of_start(join), "role": digests.of_role(join)}
            self._join = join
        self._journal.fix(self._choices, may_change=may_change)

    def _once(self, query: Any, phase: str, request: Request) -> Entry:
        """Work an answer out, unless the journal has it."""
        round = round_of(request)
        digest = self._digest_of(phase, request)
        entry = self._journal.recall(round, phase, digest)
        if entry is None:
            entry = Entry(round, digest, self._protection.work_out(query, request, self._context))
            self._journal.keep(phase, entry)
        return entry

    def _digest_of(self, phase: str, request: Request) -> str:
        """Hash all that decides an answer, and that must be the same for all sites."""
        if isinstance(request, Opening):
            view = digests.of_request(request, "settings", "work")
        else:
            common = digests.of_request(request, *self._protection.for_one_site)
            view = self._choices["start"] + common
        return hashlib.sha256(f"{self._job_digest} {phase} {view}".encode()).hexdigest()
