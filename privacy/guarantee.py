"""What a run guarantees, as the figures of its summary."""

from dataclasses import asdict
from typing import Any

from fedpareto.core.protocol.job import ClientJob
from fedpareto.privacy.dp.accounting import Mechanism


def guarantee_of(
    job: ClientJob, *, simulated: bool = False, code_from_server: bool = False
) -> dict[str, Any]:
    """Return a private job's figures. Those of differential privacy are None without it.

    On Flower's runtime the sites run `code_from_server`, which could leave the protection out.
    """
    assert job.privacy is not None
    figures: dict[str, Any] = dict.fromkeys(
        ("epsilon", "delta", "noise_multiplier", "steps", "rate")
    )
    if job.noisy:
        mechanism = Mechanism.of(job)
        figures = {
            "epsilon": job.privacy.epsilon,
            "delta": job.privacy.delta,
            "noise_multiplier": mechanism.noise_multiplier,
            "steps": mechanism.steps,
            "rate": job.privacy.rate,
            "unit": job.data.group or "row",
            "noise_from_seed": job.privacy.noise_from_seed,
            "releases": [asdict(release) for release in mechanism.releases()],
        }
    figures["secure_sum"] = job.masked
    if job.masked:
        figures["min_sites"] = job.privacy.min_sites
    return figures | {"simulated": simulated, "code_from_server": code_from_server}
