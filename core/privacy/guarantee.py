"""What a run guarantees, as figures for its summary and as sentences for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..protocol.job import ClientJob
from .accounting import Mechanism


def guarantee_of(job: ClientJob, *, simulated: bool = False) -> dict[str, Any]:
    """Return a private job's figures. Those of differential privacy are None without it."""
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
        }
    figures["secure_sum"] = job.masked
    if job.masked:
        figures["min_sites"] = job.privacy.min_sites
    return figures | {"simulated": simulated}


def in_words(figures: Mapping[str, Any]) -> Iterator[str]:
    if figures.get("simulated"):
        yield (
            "This is a simulation, and is not private: its noise follows from the seed, and "
            "nothing is masked. On real sites, the following would hold."
        )
    if figures["epsilon"]:
        unit = "row" if figures["unit"] == "row" else f"{figures['unit']}, with all its rows"
        yield (
            f"All that leaves a site has differential privacy with ε = {figures['epsilon']:g} and "
            f"δ = {figures['delta']:g} for each {unit}, even against the server."
        )
    if figures["secure_sum"] and figures["epsilon"]:
        yield "The server sees only sums over the sites that hold an objective."
    elif figures["secure_sum"]:
        yield (
            f"The server sees only row counts, and sums over at least {figures['min_sites']} "
            "sites. Without differential privacy, a sum can still give rows away."
        )


def unprotected(job: ClientJob) -> Iterator[str]:
    """Yield what stays outside a private job's guarantee."""
    yield "who takes part, timing and failures"
    if job.noisy:
        yield "the declared ranges, categories and sizes"
        yield "settings that were tuned on real rows"
        yield "a patient at several sites, who is charged once at each"
    else:
        yield "the rows, which can be read from sums"
        yield "each site's row counts"
    yield "each site's state folder, with its personal model and its own scores"
