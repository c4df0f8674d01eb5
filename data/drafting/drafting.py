"""Drafting an experiment file from the sites' tables, or from their descriptions."""

import itertools
import json
import logging
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template

import tomli_w

from fedpareto.core.errors import UserError, listing, printable
from fedpareto.core.names import valid_name
from fedpareto.core.spelling import normalized_name
from fedpareto.data.tables.cells import Reading
from fedpareto.data.tables.events import OUTCOMES

from .description import MIN_COUNT, Description, describe_file, read_description
from .planning import Plan, Survival, plan

log = logging.getLogger(__name__)

PRIOR_ROWS = 20
"""The weight decay is that of a fixed prior on the weights, so it fades as the rows grow."""
ROUNDS_PER_PASS, LEAST_ROUND_ROWS, MOST_ROUND_ROWS = 20, 512, 8192
MOST_WARNINGS, FEW_EVENTS = 20, 15
_NO_GROUP = '# group = "patient"'


def survey(
    files: Sequence[Path],
    labels: Sequence[str],
    reading: Reading,
    folder: Path,
    survival: Sequence[tuple[str, str]] = (),
) -> tuple[Plan, dict[str, str]]:
    """Return the plan, and the paths from `folder` of the tables that are on this machine."""
    if len({file.stem for file in files}) < len(files):
        raise UserError("The clients are named after their files, so give each file its own name.")
    sites, paths = {}, {}
    for file in files:
        try:
            name = valid_name(file.stem)
        except ValueError as error:
            raise UserError(f"The clients are named after their files, and {error}.") from error
        if file.suffix.lower() == ".json":
            sites[name] = read_description(file)
            file = file.parent / Path(sites[name].file).name
        else:
            sites[name] = describe_file(
                file, reading, labels=(*labels, *itertools.chain(*survival))
            )
            for note in sites[name].notes:
                log.info("%s: %s", file, printable(note))
        if file.is_file():
            paths[name] = os.path.relpath(file, folder)
    if len(set(paths.values())) < len(paths):  # each site described its own export.csv
        paths = {file.stem: paths[file.stem] for file in files if file.suffix.lower() != ".json"}
    found = plan(sites, labels, survival)
    _announce(found)
    return found, paths


def draft(template: str, found: Plan, paths: Mapping[str, str]) -> str:
    """Fill the table template in."""
    rare = {
        label.name: label.classes
        for label in found.labels
        if label.kind != "regression" and len(label.categories) < 2 <= len(label.classes)
    }
    lines = outcome_lines(found)
    if rare := {name: classes for name, classes in rare.items() if name not in lines}:
        lines[""] = f"# These classes are too rare for a site to name:\n{entries(rare)}"
    declared = "\n".join(["\n[data.categories]", *lines.values(), ""]) if lines else ""
    if spans := {one.time.name: time_range(one) for one in found.survival if _has_few_events(one)}:
        declared += (
            "\n# A site may have too few events to tell their times, so these are declared:\n"
        )
        declared += f"[data.ranges]\n{entries(spans)}\n"
    objectives = [_objective_line(label.name, label.kind) for label in found.labels]
    objectives += [inline(one.name, survival_entries(one)) for one in found.survival]
    fields = data_fields(found, paths) | {"declared": declared}
    return _fill(template, fields, objectives, found.rows)


def survival_entries(one: Survival) -> dict[str, object]:
    return {"kind": "survival", "column": one.time.name, "event": one.event.name}


def outcome_lines(found: Plan) -> dict[str, str]:
    """Declare the values of each event column that does not speak for itself."""
    remark = "   # censoring first, then the event: check the order"
    named = {one.event.name: one.outcomes for one in found.survival if one.outcomes}
    return {name: entries({name: values}, remark) for name, values in named.items()}


def time_range(one: Survival) -> list[float]:
    """Run from 0 to a round number that few times exceed."""
    told = [column.numbers for column in one.time.sites.values() if column.numbers]
    if not told:
        raise UserError(f"No site tells the numbers in {one.time.name}, so it cannot get a range.")
    longest = float(f"{max(max(part.mean + 2 * part.spread for part in told), 1e-9):.2g}")
    return [0, int(longest) if 1 <= longest < 1e15 and longest.is_integer() else longest]


def _has_few_events(one: Survival) -> bool:
    """Whether every site may lack `min_count` events once its test rows are set aside."""
    for column in one.event.filled.values():
        told = column.numbers
        scarce = told and told.count * min(told.mean % 1, 1 - told.mean % 1) < FEW_EVENTS
        if len(column.categories) == 2 and not scarce:
            return False
    return True


def inline(name: str, table: Mapping[str, object]) -> str:
    """Write a table on one line."""
    parts = entries(table).replace("\n", ", ")
    return f"{entries({name: 0}).removesuffix('0')}{{ {parts} }}"


def example(template: str) -> str:
    """Fill the table template in with names for the user to replace."""
    fields = {
        "disagreements": "",
        "columns": _columns(["age", "sex", "cp", "chol"], ["cp"]),
        "min_count": str(MIN_COUNT),
        "group": _NO_GROUP,
        "files": _files({"north": "north.csv", "south": "south.csv"}),
        "declared": "",
    }
    objectives = {"disease": "binary", "thal": "multiclass", "ca": "regression"}
    return _fill(
        template, fields, list(map(_objective_line, objectives, objectives.values())), 1000
    )


def data_fields(found: Plan, paths: Mapping[str, str]) -> dict[str, str]:
    """Return the parts of a draft that follow from the tables, as TOML."""
    categorical = [column.name for column in found.features if not column.is_numeric]
    lines = [_columns([column.name for column in found.features], categorical)]
    if found.optional:
        lines += ["# The features that some sites lack:", f"optional = {_value(found.optional)}"]
    lines += (_comment(text) for text in _left_out(found))
    lines += (f"{key} = {_value(value)}" for key, value in _settings(found.sites).items())
    if len(paths) < len(found.sites):
        lines.append(f"clients = {_value(list(found.sites))}")
    notes = "".join(_comment(text, "# - ") + "\n" for text in found.disagreements)
    return {
        "disagreements": notes and f"\n# Where the sites disagree:\n{notes}\n",
        "columns": "\n".join(lines),
        "min_count": str(max(MIN_COUNT, *(site.min_count for site in found.sites.values()))),
        "group": f"group = {_value(found.group)}" if found.group else _NO_GROUP,
        "files": _files(paths),
    }


def entries(table: Mapping[str, object], remark: str = "") -> str:
    """Write a table's entries, one on each line."""
    keys = (tomli_w.dumps({key: 0}).removesuffix(" = 0\n") for key in table)
    lines = zip(keys, map(_value, table.values()), strict=True)
    return "\n".join(f"{key} = {value}{remark}" for key, value in lines)


def _fill(template: str, fields: Mapping[str, str], objectives: Sequence[str], rows: int) -> str:
    return Template(template).substitute(
        fields,
        objectives="\n".join(objectives),
        round_rows=min(max(rows // ROUNDS_PER_PASS, LEAST_ROUND_ROWS), MOST_ROUND_ROWS),
        weight_decay=f"{PRIOR_ROWS / (rows * len(objectives)):.3g}",
    )


def _announce(found: Plan) -> None:
    kinds = [f"{label.name} ({label.kind})" for label in found.labels]
    kinds += [f"{one.name} (survival)" for one in found.survival]
    log.info("Objectives: %s.", printable(listing(kinds, 50), 5000))
    for text in _left_out(found):
        log.info("%s", printable(text, 5000))
    for text in found.disagreements[:MOST_WARNINGS]:
        log.warning("%s", printable(text))
    if len(found.disagreements) > MOST_WARNINGS:
        log.warning("The draft lists all %d disagreements.", len(found.disagreements))
    for one in found.survival:
        if values := one.outcomes:
            log.warning(
                "In %s, %s is taken for an event and %s for censoring. If that is wrong, swap them "
                "in [data.categories].",
                *map(printable, (one.event.name, values[1], values[0])),
            )
        else:
            events = [
                word
                for word in one.event.classes
                if normalized_name(word) in dict(OUTCOMES).values()
            ]
            log.info(
                "In %s, %s is taken for an event. If it means that none happened, list the two "
                "values in [data.categories], with that one first.",
                *map(printable, (one.event.name, listing(events or ["1"]))),
            )
    if found.group:
        log.warning(
            "Some rows have the same %s, so the draft sets data.group, which keeps a person's rows "
            "on one side of the split. If that column names no people, remove the line.",
            found.group,
        )
    elif found.groups:
        log.warning(
            "Some rows have the same %s, but not every file has that column. If they are one "
            "person's, add it to the other files, and set data.group. Otherwise the model is "
            "tested on people whom it has trained on, and the report flatters it.",
            listing(found.groups),
        )


def _left_out(found: Plan) -> Iterator[str]:
    for reason in dict.fromkeys(found.left_out.values()):
        names = (name for name, why in found.left_out.items() if why == reason)
        yield f"Left out, as {reason}: {listing(names, 50)}."


def _settings(sites: Mapping[str, Description]) -> dict[str, str | list[str]]:
    """Gather the options that the sites needed to read their files."""
    merged: dict[str, str | list[str]] = {}
    for site in sites.values():
        for key, value in site.settings.items():
            if key == "missing":
                merged[key] = list(dict.fromkeys([*merged.get(key, []), *value]))
            elif merged.setdefault(key, value) != value:
                raise UserError(
                    f"One site read its file with --{key} {merged[key]!r:.60} and another with "
                    f"{value!r:.60}, but data.{key} holds for all. Save the files alike."
                )
    for name, site in sites.items():
        if "decimal" in merged and set(site.assumed) - {merged["decimal"]}:
            raise UserError(
                f"One site read its file with --decimal {merged['decimal']!r}, but data.decimal "
                f"holds for all, and would change the numbers of {name}. Save the files alike."
            )
    return merged


def _columns(features: Sequence[str], categorical: Sequence[str]) -> str:
    return (
        f"features = {_value(features)}\n"
        "# The features that are categories, also if they are written as numbers:\n"
        f"categorical = {_value(categorical)}"
    )


def _files(paths: Mapping[str, str]) -> str:
    if not paths:
        return "# Each site passes its own file, with --data."
    note = "# These paths serve runs on one machine; a deployed client passes --data."
    return f"{note}\n[data.files]\n{entries(paths)}"


def _objective_line(name: str, kind: str) -> str:
    """At a probability of one half, a rare yes would never be predicted."""
    line = entries({name: kind})
    balanced = '{ kind = "binary", threshold = "balanced" }'
    return line.removesuffix('"binary"') + balanced if kind == "binary" else line


def _comment(text: str, lead: str = "# ") -> str:
    plain = printable(text, 5000)
    return textwrap.fill(plain, 100, initial_indent=lead, subsequent_indent="#   ")


def _value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
