"""Differential privacy: sites add Gaussian noise to all that depends on their rows."""

import hashlib
import secrets

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import Reply, Request
from fedpareto.privacy.answers import Answerable, Disclosure, Summed, UnderNoise, round_of
from fedpareto.privacy.journal import Entry
from fedpareto.privacy.protection import Protection, SiteContext

from .accounting import Mechanism
from .ledger import Ledger
from .noise import SecretNoise


class Noise(Protection):
    """Each answer gets fresh noise, and is entered in the site's ledger before it leaves."""

    is_binding = True
    hides_failures = True
    gives_exact_figures = False

    def __init__(self, job: ClientJob) -> None:
        super().__init__(job)
        self._mechanism = Mechanism.of(job)  # raises if it does not cover the job

    def covers(self, query: Answerable) -> bool:
        return isinstance(query, UnderNoise)

    def disclosure(self, query: UnderNoise) -> Disclosure:
        return query.discloses_noisy

    def may_evaluate(self, round: int) -> bool:
        """The test rows are released once: for the last model, or else for a front's points."""
        return round == self.job.rounds and not self.job.work.front_points

    def open(self, context: SiteContext, token: str) -> None:
        ledger = self._ledger(context)
        if ledger:
            ledger.require_room(context.run, token, self.job)

    def work_out(self, query: UnderNoise, request: Request, context: SiteContext) -> Reply:
        phase = query.phase_of(request) if isinstance(query, Summed) else ""
        ledger = self._ledger(context)
        if ledger and phase:
            ledger.require_unanswered(context.journal.token, round=round_of(request), phase=phase)
        noise = self.fresh_noise(context.name, round_of(request), phase)
        return query.answer_noisy(request, context.site, noise)

    def send(self, query: Summed, phase: str, entry: Entry, context: SiteContext) -> Reply:
        """The journal has the answer by now, so a crash before it is entered costs no round."""
        ledger = self._ledger(context)
        if ledger:
            ledger.release(
                context.run,
                context.journal.token,
                self.job,
                round=entry.round,
                phase=phase,
                answer=entry.answer,
            )
        return entry.reply

    def fresh_noise(self, site: str, round: int, phase: str) -> SecretNoise:
        """Key the noise from the operating system, unless a simulation asks for the seed."""
        if not self._mechanism.settings.noise_from_seed:
            return SecretNoise(secrets.token_bytes(32))
        purpose = ascii((self.job.seed, site, round, phase))
        return SecretNoise(hashlib.sha256(purpose.encode()).digest())

    @property
    def shares_noise(self) -> bool:
        return self.job.shares_noise

    def noise_at_one_site(self, release: str) -> float:
        return self._mechanism.at_one_site(release)

    @property
    def step_noise(self) -> float:
        if not self._mechanism.steps:
            return 0.0
        settings = self._mechanism.settings
        return self.noise_at_one_site("steps") * settings.clip / settings.rate

    def check_beforehand(self) -> None:
        self._mechanism.releases()

    def _ledger(self, context: SiteContext) -> Ledger | None:
        ledger = context.safeguards.ledger if context.safeguards else None
        return ledger if ledger and ledger.counts(self.job) else None
