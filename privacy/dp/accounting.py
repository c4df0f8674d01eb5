"""How much noise a run needs for its ε, by dp-accounting's privacy loss distributions."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedpareto.core.errors import NotAgreed, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.private import MOST_RELEASES
from fedpareto.core.settings.sections import Privacy

from .additive_budget import Share, shares_of_additive

MOST_FOR_STATISTICS = 0.9
"""The largest share of a budget that may go on statistics."""


@dataclass(frozen=True)
class Release:
    """So many Gaussian releases from the "train" or the "test" `rows`, each on a Poisson sample."""

    name: str
    rows: str
    count: int
    noise_multiplier: float
    rate: float


@dataclass(frozen=True)
class Mechanism:
    """A job's noisy releases. Their noise is that of the `honest` sites together.

    From the training rows come `steps` subsampled Gaussians, all alike, and the `sums` over all
    rows. Those add up in μ² = 1/σ², so each takes its share of the μ² that the whole ε would allow.
    The additive model has only sums.
    """

    settings: Privacy
    steps: int
    training_share: float
    sums: Mapping[str, Share]
    honest: int
    has_scores: bool = True

    @classmethod
    def of(cls, job: ClientJob) -> "Mechanism":
        assert job.privacy is not None
        _require_covered(job)
        steps = job.work.releases(job.rounds)
        if steps > MOST_RELEASES:
            raise UserError(f"A run with privacy.epsilon takes at most {MOST_RELEASES:,} steps.")
        if job.only_scores:
            return cls(job.privacy, 0, 1.0, {}, _honest_sites(job))
        test_share = job.data.test_fraction if job.data.is_table else 0
        sums = {name: Share(1, share) for name, share in job.work.statistics.items()}
        mechanism = cls(job.privacy, steps, 1 - test_share, sums, _honest_sites(job))
        if not job.model.is_additive:
            return mechanism
        sites = job.client_count or 1
        noise = mechanism.score_noise * math.sqrt(sites / mechanism.honest)
        rows = sum(map(mechanism.rows_of, job.client_names or [""] * sites))
        rest = 1 - sum(job.work.statistics.values())
        additive = shares_of_additive(job, noise=noise, rows=rows, budget=rest)
        return replace(mechanism, steps=0, sums=sums | additive, has_scores=job.analysis is None)

    @property
    def noise_multiplier(self) -> float:
        """σ of a step: the noise's standard deviation, in units of the clipping bound."""
        if not self.steps:
            return 0.0
        spent = sum(share.of_budget for share in self.sums.values())
        return self._noise(self.settings.rate, self.steps, spent)

    @property
    def score_noise(self) -> float:
        """σ₁, for the one release from the test rows."""
        return self._noise(1.0, 1)

    def at_one_site(self, release: str) -> float:
        """Return the noise that each site adds to a release, in units of its sensitivity."""
        [whole] = (own.noise_multiplier for own in self.releases() if own.name == release)
        return whole / math.sqrt(self.honest)

    def releases(self) -> tuple[Release, ...]:
        """List all that leaves a site. No row is on both sides, so each side has the whole ε."""
        releases = [
            Release(name, "train", count, self.score_noise * math.sqrt(count / share), 1.0)
            for name, (count, share) in self.sums.items()
        ]
        if self.steps:
            rate = self.settings.rate
            releases.append(Release("steps", "train", self.steps, self.noise_multiplier, rate))
        scores = Release("scores", "test", 1, self.score_noise, 1.0)
        return (*releases, scores) if self.has_scores else tuple(releases)

    @property
    def epsilon_if_all_collude(self) -> float:
        """The ε that one site's own noise gives, if every other site sides with the server."""
        assert self.settings.epsilon is not None
        if self.honest == 1:
            return self.settings.epsilon
        alone = tuple(
            replace(own, noise_multiplier=self.at_one_site(own.name)) for own in self.releases()
        )
        return _epsilon_of_run(alone, self.settings.delta)

    def rows_of(self, site: str) -> int:
        """Return a site's declared training rows, or its patients where rows are grouped."""
        rows = self.settings.rows
        if isinstance(rows, dict) and site not in rows:
            raise UserError(f"privacy.rows gives no size for {site or 'the sites'}.")
        return max(round((rows[site] if isinstance(rows, dict) else rows) * self.training_share), 1)

    def _noise(self, rate: float, steps: int, spent: float = 0.0) -> float:
        assert self.settings.epsilon is not None
        return least_noise(self.settings.epsilon, self.settings.delta, rate, steps, spent=spent)


def _require_covered(job: ClientJob) -> None:
    """The plan of the work comes from the server, so it is judged here, and not in the settings."""
    work = job.work
    covered = ("sums",) if job.model.is_additive else ("mixture", "difference", "nothing")
    if work.steps < 1 or work.returns not in covered:
        raise NotAgreed("privacy.epsilon does not cover the work that this job plans.")
    if sum(work.statistics.values()) > MOST_FOR_STATISTICS:
        raise NotAgreed("The job's statistics would leave too little of ε for its training.")
    if job.shares_noise and work.steps > 1:
        raise NotAgreed("privacy.colluders needs local.steps = 1.")


def _honest_sites(job: ClientJob) -> int:
    """Count the sites whose noise one site relies on, itself included."""
    assert job.privacy is not None
    if job.privacy.colluders is None or job.client_count is None:
        return 1  # without a number of sites, no secure sum is given
    return job.client_count - job.privacy.absent - job.privacy.colluders


@functools.cache
def _epsilon_of_run(releases: Sequence[Release], delta: float) -> float:
    """Return the ε of the worse side, rounded up to three decimals."""
    from dp_accounting import get_epsilon_gaussian

    found = []
    for side in ("train", "test"):
        own = [release for release in releases if release.rows == side]
        mu = math.sqrt(sum(r.count / r.noise_multiplier**2 for r in own if r.rate == 1))
        whole = get_epsilon_gaussian(1 / mu, delta) if mu else 0.0
        for steps in (release for release in own if release.rate < 1):  # there is at most one
            noise = steps.noise_multiplier
            grain = 1e-3 * max(1, noise**-2)  # with little noise, the loss spreads far
            whole = epsilon_of(noise, delta, steps.rate, steps.count, grain, beside=mu and 1 / mu)
        found.append(whole)
    return math.ceil(max(found) * 1000) / 1000


def epsilon_of(
    noise: float, delta: float, rate: float, steps: int, grain: float = 1e-4, *, beside: float = 0.0
) -> float:
    """Return an upper bound on ε. It is tighter with a finer `grain` of the privacy loss.

    `beside` is the σ of one more release from all rows, if there is one.
    """
    from dp_accounting.pld import PLDAccountant

    accountant = PLDAccountant(value_discretization_interval=grain)
    accountant.compose(_event(noise, rate, steps))
    if beside:
        accountant.compose(_event(beside, 1, 1))
    return float(accountant.get_epsilon(delta))


@functools.cache
def least_noise(
    epsilon: float, delta: float, rate: float, steps: int, *, spent: float = 0.0
) -> float:
    """Return the least σ that meets ε, rounded up to four digits so that all machines agree.

    Other releases have `spent` a share of the μ² that ε allows.

    The search comes down from a σ that is enough even without sampling. One that is far too small
    would spread the privacy loss over more points than memory holds.
    """
    from dp_accounting import get_sigma_gaussian
    from scipy.optimize import brentq

    if 1 - (1 - rate) ** steps <= 2 * delta:
        raise UserError(
            "privacy.delta is at least half the chance that a row is ever sampled, so a sampled "
            "row would have little protection. Lower it, or raise privacy.rate."
        )

    beside = least_noise(epsilon, delta, 1.0, 1) / math.sqrt(spent) if spent else 0.0

    @functools.cache
    def excess(noise: float, grain: float) -> float:
        found = epsilon_of(noise, delta, rate, steps, epsilon * grain, beside=beside)
        return math.log(min(max(found / epsilon, 1e-9), 1e9))

    def root(noise: float, factor: float, grain: float) -> float:
        enough = excess(noise, grain) <= 0
        while (excess(other := noise / factor if enough else noise * factor, grain) <= 0) == enough:
            noise = other
        return float(brentq(excess, noise, other, (grain,), rtol=(factor - 1) / 100))

    # A coarse search costs next to nothing, and leaves the fine one a few steps.
    grain = min(1e-3, 0.01 / math.sqrt(steps))
    noise = root(
        get_sigma_gaussian(epsilon, delta) * math.sqrt(steps / (1 - spent)), 1.5, 10 * grain
    )
    noise = root(noise, 1.02, grain)
    digits = 3 - math.floor(math.log10(noise))
    noise = round(noise, digits)
    while excess(noise, grain) > 0:
        noise = round(noise + 10.0**-digits, digits)
    return noise


def _event(noise: float, rate: float, steps: int) -> object:
    import dp_accounting

    if rate == 1:
        return dp_accounting.GaussianDpEvent(noise / math.sqrt(steps))
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.SelfComposedDpEvent(step, steps)
