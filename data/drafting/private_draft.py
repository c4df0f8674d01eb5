"""Drafting an experiment with differential privacy. It holds only what descriptions tell."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tomlkit
from tomlkit.items import Table

from fedpareto.core.errors import UserError, listing, printable
from fedpareto.core.spelling import normalized_name
from fedpareto.objectives.kinds import label_kind_named

from .description import TableDescription, rough
from .drafting import (
    data_table,
    event_settings,
    example_columns,
    label_settings,
    objectives_table,
    put_files,
    put_group,
    put_outcomes,
    with_drafted_settings,
)
from .survey import JointColumn, Survey
from .writing import as_text, note, put

log = logging.getLogger(__name__)

EPSILON = 3.0
LEAST_SITES = 3
"""With fewer sites there is no secure sum, and each adds the whole noise."""
MANY_ROWS = 10_000
"""Above this, δ must fall below its default to stay well under one in a site's rows."""
_UNIT = "makes the patient the unit of privacy, in place of the row"

TEMPLATE = """\
# Your own tables, with differential privacy. Paths are relative to this file.
# These settings need no tuning. Check the features and the objectives' kinds.
# All sites and the server see this file, so the guarantee does not cover what it says.
rounds = 64
seed = 0
baselines = ["constant", "alone"]   # each site compares in its own report

[data]

[objectives]

[privacy]
epsilon = 3.0       # for the whole run; less is more private
delta = 1e-5
secure_sum = true   # the server sees only sums over sites
colluders = 1       # epsilon holds even if so many sites side with the server

[model]
name = "additive"   # a curve for each feature

[local]
steps = 1

[personal]
kind = "refit"      # each site fits the shared model to its own rows, and keeps the result
"""


def draft_private(found: Survey, paths: Mapping[str, str], *, epsilon: float) -> str:
    found = _without_unnamed_categories(found)
    sizes = {name: _size(site, found.group) for name, site in found.sites.items()}
    document = _filled(_data(found, paths), _objectives(found), sizes, epsilon=epsilon)
    return as_text(document, found.disagreements)


def private_example(epsilon: float) -> str:
    """Fill the template in with names for the user to replace."""
    sizes = {"north": 900, "south": 400, "west": 600}
    data = example_columns()
    put_group(data, None, _UNIT)
    put_files(data, {name: f"{name}.csv" for name in sizes})
    categories = tomlkit.table()
    put(categories, {"cp": [1, 2, 3, 4], "disease": ["no", "yes"]})
    data.add("categories", categories)
    objectives = {"disease": with_drafted_settings("binary"), "ca": {"kind": "regression"}}
    return as_text(_filled(data, objectives, sizes, epsilon=epsilon))


def _filled(
    data: Table,
    objectives: Mapping[str, Mapping[str, Any]],
    sizes: Mapping[str, int],
    *,
    epsilon: float,
) -> Any:
    document: Any = tomlkit.parse(TEMPLATE)
    document["data"] = data
    document["objectives"] = objectives_table(objectives)
    privacy = document["privacy"]
    privacy["epsilon"] = float(epsilon)
    if max(sizes.values()) > MANY_ROWS:
        privacy["delta"] = float(f"{0.1 / max(sizes.values()):.0e}")
    if len(sizes) < LEAST_SITES:
        del privacy["secure_sum"], privacy["colluders"]
    else:
        privacy["colluders"] = (len(sizes) - 1) // 2
    rows = tomlkit.table()
    note(rows, "Each site's rough size.")
    put(rows, sizes)
    privacy.add("rows", rows.add(tomlkit.nl()))
    return document


def _size(site: TableDescription, group: str | None) -> int:
    """Count a site's patients if the draft groups rows by them, and else its rows."""
    key = normalized_name(group or "")
    people = [column.people for column in site.columns if normalized_name(column.name) == key]
    return rough(max(people, default=0) or site.rows)


def _without_unnamed_categories(found: Survey) -> Survey:
    """Only declared categories can be used, and only common ones may be declared."""
    unnamed = [c.name for c in found.features if not (c.is_numeric or c.categories)]
    if not unnamed:
        return found
    log.info("Left out, as too rare to name: %s.", printable(listing(unnamed, 50), 5000))
    features = [column for column in found.features if column.name not in unnamed]
    if not features:
        raise UserError("No feature has values that are common enough for a site to name them.")
    left_out = found.left_out | dict.fromkeys(unnamed, "too rare to name")
    return replace(found, features=features, left_out=left_out)


def _data(found: Survey, paths: Mapping[str, str]) -> Table:
    data = data_table(found, paths)
    put(data, _decimal(found))
    put(data, {"test_fraction": 0.3})
    put_group(data, found.group, _UNIT)
    put_files(data, paths)
    values = {c.name: c.categories for c in found.features if not c.is_numeric}
    values |= {label.name: _classes(label) for label in found.labels if label.has_classes}
    categories = tomlkit.table()
    note(categories, "Any other value counts as missing.")
    put_outcomes(categories, found)
    put(categories, {name: own for name, own in values.items() if name not in categories})
    data.add("categories", categories)
    return data


def _objectives(found: Survey) -> dict[str, dict[str, Any]]:
    """A private run does not ask who holds a label, so the holders are named."""

    def with_holders(settings: dict[str, Any], holders: list[str]) -> dict[str, Any]:
        return settings | {"clients": holders} if len(holders) < len(found.sites) else settings

    objectives = {
        label.name: with_holders(label_settings(label), list(label.filled))
        for label in found.labels
    }
    for one in found.times_to_events:
        objectives[one.name] = with_holders(event_settings(one), one.sites)
    return objectives


def _classes(label: JointColumn) -> list[str]:
    """A rare class stays out, unless it is the yes to a common no."""
    classes = label.classes
    if len(classes) > (label_kind_named(label.kind).most_classes or len(classes)):
        raise UserError(
            f"{label.name} has two values at each site, but {listing(classes)} in all. Spell them "
            f"alike at every site, or give --label {label.name}:multiclass."
        )
    if len(classes) < 2:
        raise UserError(
            f"The values of {label.name} are too rare for a description to name them. Draft "
            "without that column, and then add it with its values in [data.categories]."
        )
    return classes


def _decimal(found: Survey) -> dict[str, str]:
    """In a private run no cell settles how another is read, so the decimal mark is stated."""
    sites = found.sites.values()
    marks = {site.decimal for site in sites if site.decimal}
    if len(marks) != 1 or any("decimal" in site.settings for site in sites):
        return {}
    return {"decimal": marks.pop()}
