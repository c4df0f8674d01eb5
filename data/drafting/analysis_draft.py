"""Turning a draft of either kind into that of an analysis, with the same columns and privacy."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tomlkit

from fedpareto.core.errors import UserError, listing, printable
from fedpareto.objectives.kinds import label_kind_named

from .survey import Survey, survey_of

log = logging.getLogger(__name__)

_TOP = """\
# An analysis of your own tables: the cohort, and each label's effects with intervals.
# The features are the terms. Keep only those that you planned to adjust for.
# A category's first value is its reference. To choose it, list the values in [data.categories].

[analysis]
# by = "sex"   # a column that splits the cohort table and the survival curves

"""


def for_analysis(
    found: Survey, labels: Sequence[str], times_and_events: Sequence[tuple[str, ...]]
) -> Survey:
    """Leave out the sites without a label, and the terms that would cost a whole site its rows."""
    holders = {site for label in found.labels for site in label.filled}
    holders |= {site for one in found.times_to_events for site in one.sites}
    idle = [site for site in found.sites if site not in holders]
    if idle and holders:
        log.warning("%s", printable(f"The draft leaves out {listing(idle)}, with no label."))
        sites = {site: told for site, told in found.sites.items() if site in holders}
        found = survey_of(sites, labels, times_and_events)
    partial = [column.name for column in found.features if len(column.filled) < len(found.sites)]
    return replace(
        found,
        features=[column for column in found.features if column.name not in partial],
        left_out=found.left_out | dict.fromkeys(partial, "not recorded at every site"),
    )


def as_analysis(draft: str, found: Survey, *, private: bool) -> str:
    for label in found.labels:
        if label_kind_named(label.kind).effect_measure is None:
            raise UserError(
                printable(
                    f"An analysis has no effects for {label.name}, which is {label.kind}. If it is "
                    f"a number, give --label {label.name}:regression."
                )
            )
    if private and found.times_to_events:
        raise UserError(
            "With differential privacy there are no hazard ratios: in Cox's model one patient "
            "changes every other's part, so noise cannot hide a patient. Use a binary label, such "
            "as death within a year, or add --no-private."
        )
    document: Any = tomlkit.parse(draft)
    for key in ("folds", "test_fraction", "split"):
        document["data"].pop(key, None)
    for settings in document["objectives"].values():
        if not isinstance(settings, str):
            settings.pop("threshold", None)
    kept = tomlkit.document()
    for key in ("data", "objectives", "privacy"):
        kept.add(key, document[key])
    disagreements = "".join(f"# {printable(text)}\n" for text in found.disagreements)
    return _TOP + disagreements + tomlkit.dumps(kept)
