"""A real site's door: it vets each request, and logs each reply before it leaves."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flwr.app import Message

from fedpareto.core.errors import FedparetoError, NotAgreed, UserError, printable
from fedpareto.core.names import valid_name
from fedpareto.core.protocol import digests, encoding, messages
from fedpareto.core.protocol.flower import REFUSAL, error_reply
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import WorkPlan
from fedpareto.core.settings import Experiment
from fedpareto.core.task import Task
from fedpareto.federation.answering import answer
from fedpareto.federation.participant import Participant
from fedpareto.federation.queries.table import query_of, require_implied
from fedpareto.federation.terms import Terms
from fedpareto.privacy.choice import protection_of
from fedpareto.privacy.protection import Protection
from fedpareto.privacy.safeguards import Safeguards
from fedpareto.training import failures
from fedpareto.training.site import Host, Permissions
from fedpareto.training.state import StateFolder

from .agreement import Agreement
from .allowance import spend
from .disclosure import ERROR, content_of, disclose
from .home import SiteFolder

log = logging.getLogger(__name__)

MOST_OPENINGS = 3
"""How many differing openings a site answers. Their differences can give single rows away."""


@dataclass
class SiteHandler:
    """Answers a server that the site need not trust, until one run has finished.

    With `many_runs`, a new run gets a folder of its own under the site's, unless it is the first
    and `top_first` is set. `refusal` says why this site cannot go on, once that is known.
    """

    folder: SiteFolder
    host: Host
    agreement: Agreement | None = None
    many_runs: bool = False
    top_first: bool = True
    openings: dict[str, set[str]] = field(default_factory=dict)
    """By kind, the different openings since a run last finished."""
    safeguards: Safeguards = field(default_factory=Safeguards)

    def __post_init__(self) -> None:
        self.name = self.folder.name
        self.finished = False
        self.refusal: FedparetoError | None = None
        self._joined = ("", "")
        """The run and the digest of the stored `Join`, if that was vetted since any opening."""
        self._participant: Participant | None = None
        self._terms: Terms | None = None
        self._offered: tuple[str, ClientJob] | None = None
        self._protection: Protection | None = None
        self._finish: messages.Finish | None = None

    def reply(self, message: Message) -> Message:
        """Answer a Flower message, with an error if need be."""
        request = None
        try:
            request = encoding.decode_request(message.content)
            site = self._admit(request)
            reply = answer(site, request)
        except Exception as error:
            return error_reply(message, self._fail(error, request), REFUSAL)
        for warning in getattr(reply, "warnings", ()):
            log.warning("%s: %s", self.name, warning)
        disclosure = site.terms.protection.disclosure(query_of(request))
        assert isinstance(reply, disclosure.reply), "a query must disclose what it answers"
        content = encoding.encode(reply)
        details = {"round": request.round} if hasattr(request, "round") else {}
        self.folder.audit.write(
            request.run,
            disclosure.name,
            encoding.size_of(content),
            **details,
            held=disclosure.holds,
            content=content_of(reply),
        )
        if isinstance(request, messages.Finish):
            self.finished, self._finish = True, request
            self.openings.clear()
        return Message(content, reply_to=message)

    @property
    def keeps_scores(self) -> bool:
        """Whether the run leaves the server without this site's own scores."""
        return self._protection is not None and self._protection.is_binding

    @property
    def shortfall(self) -> str | None:
        """Say so if the final model is that of an earlier round than the job's last."""
        if self._finish is None or self._offered is None:
            return None
        played, planned = self._finish.round, self._offered[1].rounds
        return (
            f"It is the model of round {played}, of {planned} planned."
            if played < planned
            else None
        )

    def write_scores(self, show: Callable[[Path], object] | None = None) -> StateFolder | None:
        """Store how each model of the finished run does here, `show` that, and return its folder.

        A client that stays must not stop over one of its rows, for the server would see that.
        """
        if self._finish is None or self._participant is None:
            return None
        with failures.failing_here("Scoring the final models", noisy=self._hides_failures):
            state = self._participant.write_scores(self._finish)
            if show:
                show(state.path)
            return state
        return None

    @property
    def _hides_failures(self) -> bool:
        return self._protection is not None and self._protection.hides_failures

    def _admit(self, request: messages.Request) -> Participant:
        """Return the handler of the request's run, or raise if the site may not answer."""
        try:
            valid_name(request.run)
        except ValueError as error:
            raise encoding.BadMessage("its run has no proper id") from error
        state = self.folder.for_run(request.run, top_first=self.top_first, many=self.many_runs)
        if isinstance(request, messages.Opening):
            self._joined = ("", "")
            self._take_job(request, state, offered=True)
        elif self._joined[0] != request.run:
            self._take_stored_job(request.run, state)
        if self._terms:
            require_implied(request, self._terms)
            spend(state.path, self._terms.job, request, self._joined[1])
        assert self._participant is not None
        return self._participant

    def _take_stored_job(self, run: str, state: StateFolder) -> None:
        """Answers follow from the stored `Join`, which need not be the job last offered."""
        if (state.record() or {}).get("run") != run or (join := state.recall()) is None:
            raise UserError(f"{self.name} has not joined this run.")
        self._take_job(join, state, offered=False)
        if self._terms:
            require_implied(join, self._terms)
        self._joined = (run, digests.of_request(join) if self._terms else "")

    def _take_job(self, opening: messages.Opening, state: StateFolder, *, offered: bool) -> None:
        job = ClientJob.decode(opening.settings, opening.work)
        host = self.host
        is_new = self._offered != (opening.run, job)
        record = _record_of(opening.run, state)
        joined = record["settings"] if record else None
        agreed = self.agreement.match(job, joined) if self.agreement else []
        if record and not state.is_free() and _front_points(record) != job.work.front_points:
            raise NotAgreed("A run that has begun cannot change the points of its front.")
        self.safeguards.admit(job, agreed)
        protection = protection_of(job)
        if agreed:
            stands = record and not (protection.is_binding or state.is_free())
            trained = Task.model_validate(record["task"]) if record and stands else None
            self._terms = Terms(job, agreed, self.name, trained)
            host = Host(self._with_earlier_states(_widened(host.permissions, agreed[0])))
        if agreed and job.data.is_table and isinstance(opening, messages.Join) and offered:
            self.folder.enter_in(self.safeguards.list_of_folders)
        if offered:
            self._count_opening(opening, job)
        if offered and (is_new or isinstance(opening, messages.Describe)):
            details: dict[str, Any] = {
                "agreed": self.agreement is not None,
                "held": list(disclose(job)),
            }
            details["code_from_server"] = self.safeguards.code_from_server
            self.folder.audit.write(opening.run, "job", 0, **details, settings=opening.settings)
        if offered and is_new:
            self._announce(opening.run, job)
        if is_new or self._participant is None or self._participant.state.path != state.path:
            self._participant = Participant(self.name, host, state, self.safeguards)
        self._offered = (opening.run, job)
        self._protection = protection

    def _with_earlier_states(self, permissions: Permissions) -> Permissions:
        """Let a run find the rows that this site's earlier runs have trained on."""
        folders = self.folder.with_those_in(self.safeguards.list_of_folders)
        access = permissions.access
        return replace(permissions, access=replace(access, earlier=[*access.earlier, *folders]))

    def _count_opening(self, opening: messages.Opening, job: ClientJob) -> None:
        """Count what decides an opening's answer: the job's view of the data, and any task."""
        view = job.model_dump_json(include={"seed", "data", "objectives"})
        ignored = (
            "run",
            "settings",
            "work",
            "assigned",
            "corrupt",
            "parameters",
            "buffers",
            "frozen",
            "cards",
        )
        if self.agreement and isinstance(opening, messages.Describe):
            return
        kind = type(opening).__name__ + getattr(opening, "phase", "")
        seen = self.openings.setdefault(kind, set())
        digest = view + digests.of_request(opening, *ignored)
        if len(seen | {digest}) > MOST_OPENINGS:
            raise NotAgreed(
                f"The server has opened {MOST_OPENINGS} runs that differ, and finished none. More "
                "could give single rows away, so this client takes no other until it is "
                "restarted. Ask the server's operator why."
            )
        seen.add(digest)

    def _announce(self, run: str, job: ClientJob) -> None:
        if self.agreement:
            log.info("Run %s is an agreed job.", run)
            return
        log.info("The server offers run %s.", run)
        for sentence in disclose(job):
            log.info("  %s", printable(sentence, 5000))
        log.info("  To take only a job that you have agreed to, add --agreed EXPERIMENT.toml.")

    def _fail(self, error: Exception, request: messages.Request | None) -> str:
        """Log a failure here, and return what the server is told of it."""
        if isinstance(error, encoding.BadMessage):
            error = self.refusal = UserError(f"The server's request cannot be used: {error}.")
        elif isinstance(error, NotAgreed) or isinstance(request, messages.Opening):
            self.refusal = error if isinstance(error, FedparetoError) else UserError(repr(error))
        if error is not self.refusal:
            log.error("%s: %s", self.name, error, exc_info=not isinstance(error, FedparetoError))
        reason = failures.explain(error, noisy=self._hides_failures)
        details: dict[str, Any] = {"refused": reason} if self.refusal else {"content": reason}
        if isinstance(request, messages.Opening):
            details["settings"] = request.settings
        run = printable(request.run, 64) if request else None
        self.folder.audit.write(run, ERROR[0], len(reason.encode()), held=ERROR[1], **details)
        return reason


def _record_of(run: str, state: StateFolder) -> dict[str, Any] | None:
    record = state.record()
    return record if record and record["run"] == run else None


def _front_points(record: dict[str, Any]) -> int:
    return WorkPlan.model_validate(record["work"]).front_points


def _widened(permissions: Permissions, agreed: Experiment) -> Permissions:
    """Agreeing to an experiment allows the code and the attack that it names."""
    if not agreed.client_code and agreed.attack is None:
        return permissions
    attack = permissions.allow_attack or agreed.attack is not None
    return replace(
        permissions, own_code=agreed.client_code, folder=Path(agreed.base_dir), allow_attack=attack
    )
