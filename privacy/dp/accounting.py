"""How much noise a run needs for its ε, by dp-accounting's privacy loss distributions."""

import functools
import math
from dataclasses import dataclass

from fedpareto.core.errors import NotAgreed, UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.private import MOST_RELEASES
from fedpareto.core.settings.sections import Privacy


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
    """A job's noisy releases from its training rows: `steps` subsampled Gaussians, all alike."""

    settings: Privacy
    steps: int
    training_share: float

    @classmethod
    def of(cls, job: ClientJob) -> "Mechanism":
        assert job.privacy is not None
        if job.work.steps < 1 or job.work.returns not in ("mixture", "difference", "nothing"):
            raise NotAgreed("privacy.epsilon does not cover the work that this job plans.")
        if (steps := job.work.releases(job.rounds)) > MOST_RELEASES:
            raise UserError(f"A run with privacy.epsilon takes at most {MOST_RELEASES:,} steps.")
        return cls(job.privacy, steps, 1 - job.data.test_fraction * job.data.is_table)

    @property
    def noise_multiplier(self) -> float:
        """σ: the noise's standard deviation, in units of the clipping bound."""
        return self._noise(self.settings.rate, self.steps) if self.steps else 0.0

    @property
    def score_noise(self) -> float:
        """σ₁, for the one release from the test rows."""
        return self._noise(1.0, 1)

    def releases(self) -> tuple[Release, ...]:
        """List all that leaves a site. No row is on both sides, so each side has the whole ε."""
        scores = Release("scores", "test", 1, self.score_noise, 1.0)
        steps = Release("steps", "train", self.steps, self.noise_multiplier, self.settings.rate)
        return (steps, scores) if self.steps else (scores,)

    def rows_of(self, site: str) -> int:
        """Return a site's declared training rows, or its patients where rows are grouped."""
        rows = self.settings.rows
        if isinstance(rows, dict) and site not in rows:
            raise UserError(f"privacy.rows gives no size for {site}.")
        return max(round((rows[site] if isinstance(rows, dict) else rows) * self.training_share), 1)

    def _noise(self, rate: float, steps: int) -> float:
        assert self.settings.epsilon is not None
        return least_noise(self.settings.epsilon, self.settings.delta, rate, steps)


def epsilon_of(noise: float, delta: float, rate: float, steps: int, grain: float = 1e-4) -> float:
    """Return an upper bound on ε. It is tighter with a finer `grain` of the privacy loss."""
    from dp_accounting.pld import PLDAccountant

    accountant = PLDAccountant(value_discretization_interval=grain)
    return float(accountant.compose(_event(noise, rate, steps)).get_epsilon(delta))


@functools.cache
def least_noise(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """Return the least σ that meets ε, rounded up to four digits so that all machines agree.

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

    @functools.cache
    def excess(noise: float, grain: float) -> float:
        found = epsilon_of(noise, delta, rate, steps, epsilon * grain)
        return math.log(min(max(found / epsilon, 1e-9), 1e9))

    def root(noise: float, factor: float, grain: float) -> float:
        enough = excess(noise, grain) <= 0
        while (excess(other := noise / factor if enough else noise * factor, grain) <= 0) == enough:
            noise = other
        return float(brentq(excess, noise, other, (grain,), rtol=(factor - 1) / 100))

    # A coarse search costs next to nothing, and leaves the fine one a few steps.
    grain = min(1e-3, 0.01 / math.sqrt(steps))
    noise = root(get_sigma_gaussian(epsilon, delta) * math.sqrt(steps), 1.5, 10 * grain)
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
