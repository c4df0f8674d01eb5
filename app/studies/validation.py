"""Choosing settings by validation rows. Test rows never choose."""

import statistics
from collections.abc import Collection, Mapping
from typing import Any

from fedpareto.client.agreement import differences
from fedpareto.core.errors import UserError, listing
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.privacy.choice import protection_of
from fedpareto.report.terminal import complain, say

from .template import Template

VALIDATION_FRACTION = 0.15
_MOVE_THE_ROWS = (
    "seed",
    "data.split",
    "data.group",
    "data.test_fraction",
    "data.validation_fraction",
)


def with_validation_rows(template: Template, keys: Collection[str], *, on_sites: bool) -> Template:
    """Raise unless these keys can be chosen. On one machine, set rows aside if none are."""
    for key in (key for key in keys if key in _MOVE_THE_ROWS):
        raise UserError(f"{key} changes which rows validate, so those cannot choose it.")
    experiment = template.experiment()
    require_exact_losses(experiment)
    if experiment.data.validation_fraction:
        return template
    own_sets = experiment.data.source == "python"
    if on_sites and own_sets:  # a factory may bring validation rows
        return template
    if on_sites:
        raise UserError(
            "Settings are chosen on validation rows. Set data.validation_fraction, here and in "
            "the sites' agreed file."
        )
    unless = ", unless a client has its own" * own_sets
    say(f"{VALIDATION_FRACTION:.0%} of the rows are set aside for validation{unless}.")
    return template.changed([("data.validation_fraction", VALIDATION_FRACTION)])


def require_exact_losses(experiment: Experiment) -> None:
    if not protection_of(ClientJob.of(experiment)).gives_exact_figures:
        raise UserError(
            "Settings are chosen on validation losses, which privacy.epsilon withholds, and each "
            "try would spend ε again. Choose them on public or made-up rows."
        )


def warn_of_the_agreement(agreed: Experiment, tried: Experiment) -> None:
    """Sites refuse for themselves. Their file may differ from this one, so this only warns."""
    apart = differences(ClientJob.of(tried), agreed)
    if apart:
        complain(
            "warning",
            f"Sites that agreed to this file will refuse a run in which {listing(apart)}. List "
            "the key under may_vary in their file.",
        )


def validation_losses(summary: Mapping[str, Any]) -> dict[str, float] | None:
    """Return each objective's, under the models that clients would use. None if the run failed."""
    if summary["status"] != "finished":
        return None
    scored = summary["global"] | summary["personal"]
    losses = {
        name: by_split["validation"]["loss"]["pooled"]
        for name, by_split in scored.items()
        if "validation" in by_split
    }
    lacking = [name for name in scored if name not in losses]
    if lacking or not losses:
        raise UserError(
            f"No client scored validation rows for {listing(lacking) or 'any objective'}. Raise "
            "data.validation_fraction, and choose another --out."
        )
    return losses


def least_of(candidates: Mapping[str, Mapping[str, float]]) -> str:
    """Name the candidate whose losses are lowest, each as a share of its median over them all.

    So no objective's scale decides, and no loss near 0 makes up for one that is far too high.
    """
    names = next(iter(candidates.values()))
    scales = {
        name: abs(statistics.median(losses[name] for losses in candidates.values())) or 1.0
        for name in names
    }
    totals = {
        candidate: sum(losses[name] / scales[name] for name in names)
        for candidate, losses in candidates.items()
    }
    return min(totals, key=totals.__getitem__)
