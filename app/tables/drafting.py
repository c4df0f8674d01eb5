"""Drafting an experiment file from the sites' tables, or from their descriptions."""

import json
import logging
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from string import Template

import tomli_w

from ..core.errors import UserError, listing, printable
from ..core.names import valid_name
from ..data.tables.cells import Reading
from .description import MIN_COUNT, Description, describe_file, read_description
from .planning import Plan, plan

log = logging.getLogger(__name__)

PRIOR_ROWS = 20
"""The weight decay is that of a fixed prior on the weights, so it fades as the rows grow."""
ROUNDS_PER_PASS, LEAST_ROUND_ROWS, MOST_ROUND_ROWS = 20, 512, 8192
MOST_WARNINGS = 20


def survey(
    files: Sequence[Path], labels: Sequence[str], reading: Reading, folder: Path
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
            sites[name] = describe_file(file, reading, labels=tuple(labels))
            for note in sites[name].notes:
                log.info("%s: %s", file, printable(note))
        if file.is_file():
            paths[name] = os.path.relpath(file, folder)
    if len(set(paths.values())) < len(paths):  # each site described its own export.csv
        paths = {file.stem: paths[file.stem] for file in files if file.suffix.lower() != ".json"}
    found = plan(sites, labels)
    _announce(found)
    return found, paths


def draft(template: str, found: Plan, paths: Mapping[str, str]) -> str:
    """Fill the table template in."""
    rare = {
        label.name: label.classes
        for label in found.labels
        if label.kind != "regression" and len(label.categories) < 2 <= len(label.classes)
    }
    declared = "\n# These classes are too rare for a site to name, so they are declared:\n"
    declared += f"[data.categories]\n{entries(rare)}\n"
    return _fill(
        template,
        data_fields(found, paths) | {"declared": declared if rare else ""},
        {label.name: label.kind for label in found.labels},
        found.rows,
    )


def example(template: str) -> str:
    """Fill the table template in with names for the user to replace."""
    fields = {
        "disagreements": "",
        "columns": _columns(["age", "sex", "cp", "chol"], ["cp"]),
        "min_count": str(MIN_COUNT),
        "group": _value("patient"),
        "files": _files({"north": "north.csv", "south": "south.csv"}),
        "declared": "",
    }
    objectives = {"disease": "binary", "thal": "multiclass", "ca": "regression"}
    return _fill(template, fields, objectives, 1000)


def data_fields(found: Plan, paths: Mapping[str, str]) -> dict[str, str]:
    """Return the parts of a draft that follow from the tables, as TOML."""
    categorical = [column.name for column in found.features if not column.is_numeric]
    lines = [_columns([column.name for column in found.features], categorical)]
    if found.optional:
        lines += ["# The features that some sites lack:", f"optional = {_value(found.optional)}"]
    lines += (_comment(text) for text in _left_out(found))
    lines += (f"{key} = {_value(value)}" for key, value in _settings(found.sites.values()).items())
    if len(paths) < len(found.sites):
        lines.append(f"clients = {_value(list(found.sites))}")
    notes = "".join(_comment(text, "# - ") + "\n" for text in found.disagreements)
    return {
        "disagreements": notes and f"\n# Where the sites disagree:\n{notes}\n",
        "columns": "\n".join(lines),
        "min_count": str(max(MIN_COUNT, *(site.min_count for site in found.sites.values()))),
        "group": _value([*found.groups, "patient"][0]),
        "files": _files(paths),
    }


def entries(table: Mapping[str, object], remark: str = "") -> str:
    """Write a table's entries, one on each line."""
    keys = (tomli_w.dumps({key: 0}).removesuffix(" = 0\n") for key in table)
    lines = zip(keys, map(_value, table.values()), strict=True)
    return "\n".join(f"{key} = {value}{remark}" for key, value in lines)


def _fill(template: str, fields: Mapping[str, str], kinds: Mapping[str, str], rows: int) -> str:
    return Template(template).substitute(
        fields,
        objectives="\n".join(map(_objective_line, kinds, kinds.values())),
        round_rows=min(max(rows // ROUNDS_PER_PASS, LEAST_ROUND_ROWS), MOST_ROUND_ROWS),
        weight_decay=f"{PRIOR_ROWS / (rows * len(kinds)):.3g}",
    )


def _announce(found: Plan) -> None:
    kinds = (f"{label.name} ({label.kind})" for label in found.labels)
    log.info("Objectives: %s.", printable(listing(kinds, 50), 5000))
    for text in _left_out(found):
        log.info("%s", printable(text, 5000))
    for text in found.disagreements[:MOST_WARNINGS]:
        log.warning("%s", printable(text))
    if len(found.disagreements) > MOST_WARNINGS:
        log.warning("The draft lists all %d disagreements.", len(found.disagreements))
    for name in found.groups:
        log.warning(
            "Some rows have the same %s. If they are one person's, add group = %s under "
            "[data]. Otherwise the model is tested on people whom it has trained on, and "
            "the report flatters it.",
            *(printable(name), printable(_value(name))),
        )


def _left_out(found: Plan) -> Iterator[str]:
    for reason in dict.fromkeys(found.left_out.values()):
        names = (name for name, why in found.left_out.items() if why == reason)
        yield f"Left out, as {reason}: {listing(names, 50)}."


def _settings(sites: Iterable[Description]) -> dict[str, str | list[str]]:
    """Gather the options that the sites needed to read their files."""
    merged: dict[str, str | list[str]] = {}
    for site in sites:
        for key, value in site.settings.items():
            if key == "missing":
                merged[key] = list(dict.fromkeys([*merged.get(key, []), *value]))
            elif merged.setdefault(key, value) != value:
                raise UserError(
                    f"One site read its file with --{key} {merged[key]!r:.60} and another with "
                    f"{value!r:.60}, but data.{key} holds for all. Save the files alike."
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
