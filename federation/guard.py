"""In a private run, every request comes here, and only what `Guard.answer` returns leaves."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from fedpareto.client.safeguards import Safeguards
from fedpareto.core.errors import NotAgreed, UserError
from fedpareto.core.protocol import digests, messages
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Phase, Reply, Request, phase_of
from fedpareto.core.task import ColumnSummary
from fedpareto.privacy import sums as blocks
from fedpareto.privacy.dp.accounting import Mechanism
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.dp.per_row import may_be_ragged
from fedpareto.privacy.dp.steps import NoisyClient
from fedpareto.privacy.journal import NEW_RUN, Entry, Journal, StoredJournal
from fedpareto.privacy.secure_sum.masking import Masker
from fedpareto.privacy.sums import Blocks, shares_of, text_of
from fedpareto.training import outgoing
from fedpareto.training.client import Client
from fedpareto.training.failures import failing_here
from fedpareto.training.state import StateFolder

from .shapes import require_shapes
from .terms import Terms

log = logging.getLogger(__name__)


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
        self._journal = StoredJournal(self.state) if real else Journal(self.job.seed, self.name)
        if self.job.noisy:
            Mechanism.of(self.job)  # raises if it does not cover the job
        ledger = self.safeguards and self.safeguards.ledger
        self._ledger = ledger if ledger and ledger.counts(self.job) else None
        self._job_digest = digests.of_job(self.job)
        self._noisy: tuple[Client, NoisyClient] | None = None
        self._join: tuple[messages.Join, dict[str, str]] | None = None

    def answer(self, request: Request) -> Reply:
        Terms(self.job, (), self.name).check(request)
        with self._journal.locked():
            opening, started = isinstance(request, messages.Opening), not self.state.is_free()
            self._journal.bind(self.run, self._job_digest, opening=opening, started=started)
            if opening and self._ledger:  # before any data is read
                self._ledger.require_room(self.run, self._journal.token, self.job)
            if isinstance(request, messages.Join):
                require_shapes(request, request.task)
                self._journal.fix(self._choices_in(request), may_change=not started)
            elif not opening:
                join = self.client(request).join
                require_shapes(request, join.task)
                self._journal.fix(self._choices_in(join), may_change=False)
            return self._dispatch(request)

    def _choices_in(self, join: messages.Join) -> dict[str, str]:
        """Hash what a `Join` fixes for the run: for all sites alike, and for this one."""
        if self._join is None or self._join[0] is not join:
            self._join = join, {"start": digests.of_start(join), "role": digests.of_role(join)}
        return self._join[1]

    def _dispatch(self, request: Request) -> Reply:
        match request:
            case messages.Describe():
                told = self.plainly(request)
                assert isinstance(told, messages.Description)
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
                with failing_here("Storing the final models", noisy=self.job.noisy):
                    self._keep_warnings(self.plainly(request))
                return messages.Finished(warnings=[])
            case messages.Collect():
                return self._collect(request, request.round, request.by_rows)
            case messages.Tally() if request.cards:
                return self._collect(request, 0, by_rows=False)
        entry = self._once(request)
        self._enter_in_ledger(phase_of(request), entry)
        if not self.job.masked:
            return entry.reply
        found = self._blocks(request, entry.reply)
        return messages.Ready(card=self._masker.card(found, entry.request, entry.answer))

    def _once(self, request: Request) -> Entry:
        """Work an answer out, unless the journal has it."""
        round, phase = getattr(request, "round", 0), phase_of(request)
        if isinstance(request, messages.Opening):
            view = digests.of_request(request, "settings", "work")
        else:
            start = self._choices_in(self.client(request).join)["start"]
            view = start + digests.of_request(request, *digests.FOR_ONE_SITE)
        digest = hashlib.sha256(f"{self._job_digest} {phase} {view}".encode()).hexdigest()
        if entry := self._journal.recall(round, phase, digest):
            return entry
        if round:
            self.state.bind()
        reply = self._with_noise(request) if self.job.noisy else self._exactly(request)
        self._journal.keep(phase, entry := Entry(round, digest, reply))
        return entry

    def _enter_in_ledger(self, phase: Phase, entry: Entry) -> None:
        """The journal has the answer by now, so a crash in between costs no round."""
        if self._ledger:
            token, round = self._journal.token, entry.round
            self._ledger.release(
                self.run, token, self.job, round=round, phase=phase, answer=entry.answer
            )

    def _fresh_noise(self, request: Request) -> SecretNoise:
        assert self.job.privacy is not None and isinstance(request, messages.AboutModel)
        if self.job.privacy.noise_from_seed:
            keys = (self.job.seed, self.name, request.round, phase_of(request))
            return SecretNoise(hashlib.sha256(ascii(keys).encode()).digest())
        return SecretNoise(secrets.token_bytes(32))

    def _with_noise(self, request: Request) -> Reply:
        client, noisy = self.client(request), self._noisy_client(request)
        noise = self._fresh_noise(request)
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
            with failing_here("Training the personal model", noisy=True):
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
        self, request: messages.Collect | messages.Tally, round: int, by_rows: bool
    ) -> messages.Masked:
        if (entry := self._journal.entry(round, phase := phase_of(request))) is None:
            raise UserError(f"This site has no answer at hand for the {phase} of round {round}.")
        found, masker, cards = self._blocks(request, entry.reply), self._masker, request.cards
        masker.require_sound(cards, masker.card(found, entry.request, entry.answer), entry.request)
        context = _context(request, entry.request)
        names, shares = tuple(card.name for card in cards), shares_of(cards, self.job, by_rows)
        own = {text: float(of[self.name]) for text, of in shares.items() if self.name in of}
        sealed = replace(entry, context=context, names=names, shares=own)
        same_sum = (entry.names, entry.shares) == (names, own) and entry.context in ("", context)
        if entry.names and not same_sum:
            raise NotAgreed(
                f"This site has masked its answer of round {round} for another set of sites, and "
                f"two sums would give the difference away. {NEW_RUN}"
            )
        self._require_hidden(round, phase, names, [text_of(label) in shares for label in found])
        self._enter_in_ledger(phase, entry)
        if not entry.context:
            self._journal.seal(phase, sealed)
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


def _context(request: messages.Collect | messages.Tally, answered: str) -> str:
    """Hash all that the masks depend on: the request that was answered, and the one to collect it.

    A site may renew its certificate in mid-sum, so the proofs of the cards are left out.
    """
    unproven = {"certificate": "", "signature": ""}
    cards = [card.model_copy(update=unproven) for card in request.cards]
    collect = digests.of_request(request.model_copy(update={"cards": cards}), "settings", "work")
    return hashlib.sha256(f"{answered} {collect}".encode()).hexdigest()
