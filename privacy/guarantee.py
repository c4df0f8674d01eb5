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
        ("epsilon", "epsilon_if_all_collude", "delta", "noise_multiplier", "steps", "rate")
    )
    if job.noisy:
        mechanism = Mechanism.of(job)
        releases = mechanism.releases()
        training = next((own for own in releases if own.name in ("steps", "gradients")), None)
        figures = {
            "epsilon": job.privacy.epsilon,
            "epsilon_if_all_collude": mechanism.epsilon_if_all_collude,
            "delta": job.privacy.delta,
            "noise_multiplier": training.noise_multiplier if training else 0.0,
            "steps": training.count if training else 0,
            "rate": training.rate if training else job.privacy.rate,
            "unit": job.data.group or "row",
            "noise_from_seed": job.privacy.noise_from_seed,
            "releases": [asdict(release) for release in releases],
        }
    if job.shares_noise:
        figures["colluders"] = job.privacy.colluders
    figures["secure_sum"] = job.masked
    if job.masked:
        figures["min_sites"] = job.privacy.min_sites
    return figures | {"simulated": simulated, "code_from_server": code_from_server}
