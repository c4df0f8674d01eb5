"""A run's guarantee in sentences, from the figures that its summary has."""

from collections.abc import Iterator, Mapping
from typing import Any


def in_words(figures: Mapping[str, Any]) -> Iterator[str]:
    if figures.get("noise_from_seed"):
        yield (
            "This is a simulation, and is not private: its noise follows from the seed, and "
            "nothing is masked. On real sites, the following would hold."
        )
    elif figures.get("simulated"):
        yield (
            "This is a simulation: one process saw all rows, and the folder holds each site's "
            "exact results. On real sites, the following would hold."
        )
    if figures.get("code_from_server"):
        yield (
            "On Flower's runtime the server ships the code that the sites run, so nothing is "
            "guaranteed against the server. The following holds only if that code was fedpareto's."
        )
    if figures["epsilon"]:
        unit = "row" if figures["unit"] == "row" else f"{figures['unit']}, with all its rows"
        against = "" if figures.get("code_from_server") else ", even against the server"
        yield (
            f"All that leaves a site has differential privacy with ε = {figures['epsilon']:g} and "
            f"δ = {figures['delta']:g} for each {unit}{against}."
        )
    if figures["secure_sum"] and figures["epsilon"]:
        yield "The server sees only sums over the sites that hold an objective."
    elif figures["secure_sum"]:
        yield (
            f"The server sees only row counts, and sums over at least {figures['min_sites']} "
            "sites. Without differential privacy, a sum can still give rows away."
        )


def unprotected(figures: Mapping[str, Any]) -> Iterator[str]:
    """Yield what stays outside the guarantee."""
    yield "who takes part, timing and failures"
    if figures["epsilon"]:
        yield "the declared ranges, categories and sizes"
        yield "settings that were tuned on real rows"
        yield "a patient at several sites, who is charged once at each"
    else:
        yield "the rows, which can be read from sums"
        yield "each site's row counts"
    yield "each site's state folder, with its personal model and its own scores"
