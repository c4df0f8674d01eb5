"""What every query is: one exchange, with all that the site and the server need for it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from fedpareto.core.errors import NotAgreed, listing, printable
from fedpareto.core.names import valid_name
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.limits import require
from fedpareto.core.protocol.messages import BadMessage, Opening, Reply, Request, WithFolds, fold_of
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.sums import Sums
from fedpareto.federation.participant import Participant
from fedpareto.federation.state import ClientInfo, RunSetup
from fedpareto.federation.terms import Terms
from fedpareto.privacy.answers import Answerable, Summed
from fedpareto.privacy.protection import Protection

RequestT = TypeVar("RequestT", bound=Request)

Verdicts = dict[str, bool]
"""By field of a request, whether the job implies its value."""

MODEL_FIELDS = ("parameters", "buffers", "accepted", "keep")
"""The model's values, and the rounds whose personal models the site goes on from and keeps."""

SPARE_EVALUATIONS = 5


class Quota(NamedTuple):
    """How often a job implies one `kind` of request.

    A round that is `due` may have `each` of them. A run may have `spare` more, as a resumed or
    stopped one needs.
    """

    kind: str
    due: bool
    each: int = 1
    spare: int = SPARE_EVALUATIONS


@dataclass(frozen=True)
class Sender:
    """Whose reply is checked. Until a node has described itself, its `name` is empty."""

    name: str
    known_setup: RunSetup | None
    job: ClientJob

    @property
    def setup(self) -> RunSetup:
        assert self.known_setup is not None, "only an opening is answered before the task is fixed"
        return self.known_setup

    @property
    def objectives(self) -> list[str]:
        return list(self.setup.clients[self.name].labelled)

    def held(self, objective: str) -> ObjectiveSpec:
        """Return an objective that the reply speaks of, or raise if the sender does not hold it."""
        require(objective in self.setup.clients[self.name].labelled, "objectives")
        return self.setup.task.specs[objective]

    def require_name(self, claimed: str) -> None:
        try:
            valid_name(claimed)
        except ValueError as error:
            raise BadMessage(str(error)) from error
        if self.name and claimed != self.name:
            raise BadMessage(f"it speaks under the name {claimed}")


class Query(Answerable, Generic[RequestT]):
    """One exchange. It keeps no state.

    Attributes:
        request: The message that asks.
        discloses: The reply, with its name and its sentence in the audit log.
        servers_choices: The fields of the request that may have any value. Any other needs a
            verdict, so a field that nobody has thought about is refused.
        serves_scoring: Whether it is asked in a run that only scores a model.

    To be answered in a private run, a query also derives from `UnderMasks` or `UnderNoise`.
    """

    request: ClassVar[type[Request]]
    servers_choices: ClassVar[tuple[str, ...]] = ()
    serves_scoring: ClassVar[bool] = False

    @abstractmethod
    def answer(self, request: RequestT, site: Participant) -> Reply:
        """At the site: work the exact reply out."""

    @abstractmethod
    def check(self, request: RequestT, reply: Any, sender: Sender) -> None:
        """At the server: raise BadMessage unless the reply is within its limits."""

    def is_planned_by(self, job: ClientJob, protection: Protection) -> bool:
        """Whether a run of this job has any use for the query."""
        return True

    def verdicts(self, request: RequestT, terms: Terms) -> Verdicts:
        """At the site: judge the fields that are not the server's choice."""
        return {}

    def quota(self, request: RequestT, job: ClientJob) -> Quota | None:
        """Return None if asking again tells nothing new, or is limited in another way."""
        return None

    def is_asked(self, protection: Protection) -> bool:
        """The server asks, and a site answers, by this one rule."""
        job = protection.job
        if job.only_scores and not self.serves_scoring:
            return False
        return self.is_planned_by(job, protection) and protection.covers(self)

    def require_implied(self, request: RequestT, terms: Terms) -> None:
        """At the site: raise NotAgreed unless the job implies this request."""
        kind = type(request).__name__
        if not self.is_asked(terms.protection):
            raise NotAgreed(f"The agreed job implies no request of the kind {kind}.")
        verdicts = {"fold": fold_of(request) <= terms.job.fold_count} | self.verdicts(
            request, terms
        )
        settled = {"run", *self.servers_choices}
        if isinstance(request, Opening):
            settled |= {"settings", "work"}  # they are matched with the agreement beforehand
        fields = [key for key in type(request).model_fields if key not in settled]
        wrong = [_shown(request, key) for key in fields if not verdicts.get(key)]
        if wrong:
            text = f"The agreed job implies no {kind} with this {listing(wrong)}."
            raise NotAgreed(printable(text))


@dataclass(frozen=True)
class Answered:
    """What an answer belongs to. `client` has the rows that its site told the server of."""

    job: ClientJob
    phase: str
    client: ClientInfo | None


class SummedQuery(Query[RequestT], Summed):
    """A query whose replies can be pooled, by the server or by a secure sum."""

    @abstractmethod
    def sums(self, reply: Any, answered: Answered) -> Sums:
        """Return a reply's numbers. The site and the server both call this."""

    def told_by(self, site: Participant, reply: Any) -> ClientInfo | None:
        """Return the site's rows as the server knows them, if they weigh its numbers."""
        return None

    def sums_at(self, site: Participant, phase: str, reply: Any) -> Sums:
        return self.sums(reply, Answered(site.job, phase, self.told_by(site, reply)))


def fold_verdicts(request: WithFolds, terms: Terms, *, is_due: bool = True) -> Verdicts:
    """The folds' models may have any values, and must be as many as the job has for one site."""
    job = terms.job
    count = is_due * min(job.fold_count, 1 if job.data.folds == "sites" else job.fold_count)
    verdicts = {"untrained": not request.untrained or (count > 0 and job.data.folds == "sites")}
    for key in ("parameters", "buffers"):
        models = getattr(request, f"fold_{key}")
        shape = None if models is None else tuple(models.shape)
        verdicts[f"fold_{key}"] = shape == (
            (count, *getattr(request, key).shape) if count else None
        )
    return verdicts


def _shown(request: Request, key: str) -> str:
    value = getattr(request, key)
    return f"{key} = {value!r:.60}" if isinstance(value, int | float | str | list) else key
