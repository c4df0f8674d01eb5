"""In a private run, every request comes here, and only what `Guard.answer` returns leaves."""

import hashlib
import hmac
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import NotAgreed, UserError
from fedpareto.core.privacy import blocks
from fedpareto.core.privacy.accounting import Mechanism
from fedpareto.core.privacy.blocks import Blocks, shares_of, text_of
from fedpareto.core.protocol import messages
from fedpareto.core.protocol.job import NEEDS, ClientJob
from fedpareto.core.protocol.messages import Phase, Reply, Request, phase_of
from fedpareto.core.settings.export import remove
from fedpareto.core.task import ColumnSummary

from .. import outgoing
from ..allowance import digest_of
from ..client import Client
from ..state import StateFolder
from ..terms import Terms
from .journal import NEW_RUN, Entry, Journal, StoredJournal
from .ledger import Ledger
from .masking import Masker
from .noise import SecretNoise
from .noisy import NoisyClient
from .per_row import may_be_ragged

log = logging.getLogger(__name__)

_FOR_ONE_SITE = ("accepted", "keep", "participants", "batch_size")
"""These fields of a request differ between sites, and decide nothing that leaves with noise."""
_NOT_BINDING = ("device", "evaluate_every", "baselines", "local.stack", NEEDS)
"""These keys of a job may change when its run is resumed."""


@dataclass(frozen=True)
class Safeguards:
    """What a real site brings to a private run. A simulated site has none."""

    credentials: Credentials | None = None
    ledger: Ledger | None = None


@dataclass
class Guard:
    """`plainly` answers as a site without privacy would, and `client` gives the joined client."""

    name: str
    run: str
    job: ClientJob
    state: StateFolder
    safeguards: Safeguards | None
    plainly: Callable[[Request], Reply]
    client: Callable[[Request], Client]

    def __post_init__(self) -> None:
        real = self.safeguards is not None
        self._journal = (
            StoredJournal(self.state.path) if real else Journal(self.job.seed, self.name)
        )
        if self.job.noisy:
            Mechanism.of(self.job)  # raises if it does not cover the job
        self._job_digest = _digest_of_job(self.job)
        self._noisy: tuple[Client, NoisyClient] | None = None
        self._charged = ""

    def answer(self, request: Request) -> Reply:
        Terms(self.job, (), self.name).check(request)
        with self._journal.locked():
            opening, started = isinstance(request, messages.Opening), not self.state.is_free()
            self._journal.bind(self.run, self._job_digest, opening=opening, started=started)
            reply = self._dispatch(request)
            ledger = self.safeguards and self.safeguards.ledger
            if ledger and self.job.noisy and self._charged != self._journal.token:
                ledger.charge(self.run, self._journal.token, self.job)
                self._charged = self._journal.token
        return reply

    def _dispatch(self, request: Request) -> Reply:
        match request:
            case messages.Describe():
                told = self.plainly(request)
                assert isinstance(told, messages.Description)
                if self.job.masked and self.safeguards and not self._masker.signs:
                    log.warning("Without credentials, a server could pose as the other sites.")
                columns = dict.fromkeys([] if self.job.noisy else told.columns, ColumnSummary())
                known = told.known
                if known and self.job.noisy and self.job.model.factory and may_be_ragged(self.job):
                    known = known.model_copy(update={"input_shape": ()})
                return messages.Description(name=self.name, known=known, columns=columns)
            case messages.Join():
                self._keep_warnings(joined := self.plainly(request))
                if self.job.noisy:
                    return self._noisy_client(request).joined()
                return joined.model_copy(update={"warnings": []})
            case messages.Finish():
                with outgoing.failing_here("Storing the final models", noisy=self.job.noisy):
                    self._keep_warnings(self.plainly(request))
                return messages.Finished(warnings=[])
            case messages.Collect():
                return self._collect(request, request.round, request.cards, request.by_rows)
            case messages.Tally() if request.cards:
                return self._collect(request, 0, request.cards, by_rows=False)
        entry = self._once(request)
        if not self.job.masked:
            return entry.reply
        found = self._blocks(request, entry.reply)
        return messages.Ready(card=self._masker.card(found, entry.request))

    def _once(self, request: Request) -> Entry:
        """Work an answer out, unless the journal has it."""
        round, phase = getattr(request, "round", 0), phase_of(request)
        if isinstance(request, messages.Opening):
            view = digest_of(request, "settings", "work")
        else:
            task = self.client(request).join.task.model_dump_json(exclude_defaults=True)
            view = task + digest_of(request, "run", *_FOR_ONE_SITE)
        digest = hashlib.sha256(f"{self._job_digest} {phase} {view}".encode()).hexdigest()
        if entry := self._journal.recall(round, phase, digest):
            return entry
        if round:
            self.state.bind()
        reply = self._with_noise(request, digest) if self.job.noisy else self._exactly(request)
        self._journal.keep(phase, entry := Entry(round, digest, reply))
        return entry

    def _with_noise(self, request: Request, digest: str) -> Reply:
        client, noisy = self.client(request), self._noisy_client(request)
        noise = SecretNoise(
            hmac.digest(self._journal.secret, digest.encode() + noisy.data_digest, "sha256")
        )
        if isinstance(request, messages.Evaluate):
            return (
                messages.NoisyScores(sums={})
                if client.join.corrupt
                else noisy.scores(request, noise)
            )
        assert isinstance(request, messages.Train)
        updates = noisy.train(request, noise)
        if request.personal and client.splits.objectives:  # it stays here, and so has no noise
            alone = {"returns": "nothing", "mix": None, "exact_losses": False}
            with outgoing.failing_here("Training the personal model", noisy=True):
                self._keep_warnings(self.plainly(request.model_copy(update=alone)))
        return messages.NoisyUpdate(updates=outgoing.tampered(updates, request, client))

    def _exactly(self, request: Request) -> Reply:
        """Return what goes into a secure sum without noise."""
        match request:
            case messages.Tally():
                fields = {key: getattr(request, key) for key in ("run", "settings", "work")}
                if request.agreed:
                    return self.plainly(messages.Count(**fields, agreed=request.agreed))
                return self.plainly(messages.Describe(**fields))
            case messages.Combine():
                return self.plainly(self._own_part(request))
            case messages.Evaluate() if self.client(request).join.corrupt:
                return messages.Evaluation(scores={})
        self._keep_warnings(reply := self.plainly(request))
        if isinstance(request, messages.Train) and isinstance(reply, messages.Update):
            return reply.model_copy(update={"buffers": reply.buffers - request.buffers})
        return reply

    def _own_part(self, request: messages.Combine) -> messages.Combine:
        """All sites get one coefficient for each objective. This one takes its share of each."""
        client, sketched = self.client(request), self._journal.entry(request.round, "train")
        names = list(client.join.task.specs)
        if (
            not sketched
            or sketched.shares is None
            or {len(request.shared), len(request.own)} != {len(names)}
        ):
            raise NotAgreed("A combination needs this round's summed sketches, and all objectives.")
        shares = {
            s: sketched.shares.get(text_of(("update", s)), 0) for s in client.splits.objectives
        }
        parts = {
            key: [getattr(request, key)[names.index(s)] * share for s, share in shares.items()]
            for key in ("shared", "own")
        }
        return request.model_copy(update=parts)

    def _collect(
        self, request: Request, round: int, cards: list[messages.Card], by_rows: bool
    ) -> messages.Masked:
        if (entry := self._journal.entry(round, phase := phase_of(request))) is None:
            raise UserError(f"This site has no answer at hand for the {phase} of round {round}.")
        found, masker = self._blocks(request, entry.reply), self._masker
        context = masker.context(cards, masker.card(found, entry.request), entry.request, by_rows)
        if entry.context not in ("", context):
            raise NotAgreed(
                f"This site has masked its answer of round {round} for another set of sites, and "
                f"two sums would give the difference away. {NEW_RUN}"
            )
        names, shares = tuple(card.name for card in cards), shares_of(cards, self.job, by_rows)
        self._require_hidden(round, phase, names, [text_of(label) in shares for label in found])
        if not entry.context:
            own = {text: float(of[self.name]) for text, of in shares.items() if self.name in of}
            self._journal.seal(phase, replace(entry, context=context, names=names, shares=own))
        return masker.mask(found, cards, shares, context)

    def _require_hidden(
        self, round: int, phase: Phase, names: tuple[str, ...], summed: list[bool]
    ) -> None:
        """One vector for all objectives would show the head of one that has too few holders."""
        if (
            phase == "train"
            and self.job.work.returns in ("difference", "mixture")
            and not all(summed)
        ):
            raise NotAgreed("An objective of this site has fewer holders than privacy.min_sites.")
        sketched = self._journal.entry(round, "train") if phase == "combine" else None
        if phase == "combine" and (sketched is None or sketched.names != names):
            raise NotAgreed("A combination must be summed over the same sites as its sketches.")

    def _blocks(self, request: Request, reply: Reply) -> Blocks:
        match reply:
            case messages.Description():
                return blocks.of_columns(reply)
            case messages.Counts():
                return blocks.of_counts(reply, self.job.data.features)
            case messages.Update() | messages.NoisyUpdate():
                each = phase_of(request) != "train" or self.job.work.returns == "gradients"
                return blocks.of_update(reply, *self._weights(request), each)
            case messages.Combination():
                return {("update",): blocks.Block(reply.update.numpy())}
            case messages.NoisyScores():
                return blocks.of_noisy_scores(reply.sums)
        assert isinstance(reply, messages.Evaluation)
        return blocks.of_evaluation(reply)

    def _weights(self, request: Request) -> tuple[int, dict[str, int]]:
        """Return the rows that this site has told the server of, in all and by objective."""
        if self.job.noisy:
            told = self._noisy_client(request).joined()
            return told.rows, told.labelled
        splits = self.client(request).splits
        return len(splits.train), {s: len(rows) for s, rows in splits.by_objective.items()}

    def _noisy_client(self, request: Request) -> NoisyClient:
        client = self.client(request)
        if self._noisy is None or self._noisy[0] is not client:
            self._noisy = client, NoisyClient(client)
        return self._noisy[1]

    @cached_property
    def _masker(self) -> Masker:
        credentials, secret = (self.safeguards or Safeguards()).credentials, self._journal.secret
        simulated = self.safeguards is None
        return Masker(self.name, self.run, self.job, secret, credentials, simulated=simulated)

    def _keep_warnings(self, reply: Reply) -> None:
        for warning in getattr(reply, "warnings", ()):
            log.warning("%s: %s", self.name, warning)


def _digest_of_job(job: ClientJob) -> str:
    """Under differential privacy the rounds are binding too, since σ was fixed for their number."""
    tables = job.encode()
    for key in _NOT_BINDING + ("rounds",) * (not job.noisy):
        remove(tables, key)
    work = job.work.model_dump(exclude={"true_stationarity"}, exclude_defaults=True)
    return hashlib.sha256(json.dumps([tables, work], sort_keys=True).encode()).hexdigest()
