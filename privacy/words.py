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
        guarantee = (
            f"differential privacy with ε = {figures['epsilon']:g} and δ = {figures['delta']:g} "
            f"for each {unit}{against}"
        )
        if "colluders" in figures:
            yield f"All that the server learns has {guarantee}."
            yield _about_collusion(figures["colluders"], figures["epsilon_if_all_collude"])
        else:
            yield f"All that leaves a site has {guarantee}."
            yield f"ε stays {figures['epsilon']:g} if all other sites side with the server."
        yield "A smaller ε means that less can be learnt about any one person."
    if figures["secure_sum"] and figures["epsilon"]:
        yield "The server sees only sums over sites."
    elif figures["secure_sum"]:
        yield (
            f"The server sees only row counts, and sums over at least {figures['min_sites']} "
            "sites. Without differential privacy, a sum can still give rows away."
        )


def _about_collusion(colluders: int, if_all_collude: float) -> str:
    helpers = {0: "no site sides", 1: "at most one site sides"}.get(
        colluders, f"at most {colluders} sites side"
    )
    return (
        f"The sites share the noise, so that holds as long as {helpers} with the server. If all "
        f"other sites did, a site's own rows would still have ε = {if_all_collude:.3g}."
    )


def unprotected(figures: Mapping[str, Any]) -> Iterator[str]:
    """Yield what stays outside the guarantee."""
    yield "who takes part, timing and failures"
    if figures["epsilon"]:
        yield "the declared ranges, categories and sizes"
        yield "settings that were tuned on real rows"
        yield "a patient at several sites, who counts once for each"
    else:
        yield "the rows, which can be read from sums"
        yield "each site's row counts"
    yield "each site's state folder, with its personal model and its own scores"
