"""Drafting an experiment file from the sites' tables, or from their descriptions."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Table

from fedpareto.core.errors import UserError, listing, printable
from fedpareto.core.names import valid_name
from fedpareto.core.settings.sections import EVERY_COLUMN
from fedpareto.core.spelling import normalized_name
from fedpareto.data.tables.events import OUTCOMES
from fedpareto.data.tables.reading import Reading
from fedpareto.objectives.kinds import Content, kind_drafted_for, label_kind_named
from fedpareto.objectives.registry import LABEL_KINDS

from .analysis_draft import for_analysis
from .description import MIN_COUNT, TableDescription, examine_file, read_description
from .outcomes import choose_positives, require_even_follow_up, without_giveaways, without_strangers
from .survey import KIND_WITH_EVENT, JointColumn, Survey, TimeToEvent, survey_of
from .writing import as_text, note, put

log = logging.getLogger(__name__)

PRIOR_ROWS = 20
"""The weight decay is that of a fixed prior on the weights, so it fades as the rows grow."""
ROUNDS_PER_PASS = 20
LEAST_ROUND_ROWS = 512
MOST_ROUND_ROWS = 8192
MOST_WARNINGS = 20
FEW_EVENTS = 15
FOLDS = 5
_KEEPS_TOGETHER = "keeps a patient's rows on one side of the split"
_EXAMPLE_LABELS: dict[str, Content] = {"disease": "two values", "thal": "codes", "ca": "numbers"}


def survey_files(
    files: Sequence[Path],
    reading: Reading,
    *,
    labels: Sequence[str],
    times_and_events: Sequence[tuple[str, ...]],
    folder: Path,
    rare_values: bool,
    positives: Sequence[str] = (),
    predicts: bool = True,
) -> tuple[Survey, dict[str, str]]:
    """Return the survey, and the paths from `folder` of the tables that are on this machine.

    Without `rare_values`, a table gives only those categories that its description would.
    """
    if len({file.stem for file in files}) < len(files):
        raise UserError("The clients are named after their files, so give each file its own name.")
    without_kinds = [label.rpartition(":")[0] for label in labels if ":" in label]
    wanted = (*labels, *without_kinds, *itertools.chain(*times_and_events))
    sites = {}
    paths = {}
    samples = []
    for file in files:
        try:
            name = valid_name(file.stem)
        except ValueError as error:
            raise UserError(f"The clients are named after their files, and {error}.") from error
        if file.suffix.lower() == ".json":
            sites[name] = read_description(file)
            file = file.parent / Path(sites[name].file).name
        else:
            sites[name], sample = examine_file(file, reading, labels=wanted)
            samples.append(sample)
            for text in sites[name].notes:
                log.info("%s: %s", file, printable(text))
            if not rare_values:
                columns = [own.model_copy(update={"seen": []}) for own in sites[name].columns]
                sites[name] = sites[name].model_copy(update={"columns": columns})
        if file.is_file():
            paths[name] = os.path.relpath(file, folder)
    if len(set(paths.values())) < len(paths):  # each site described its own export.csv
        paths = {file.stem: paths[file.stem] for file in files if file.suffix.lower() != ".json"}
    found = survey_of(sites, labels, times_and_events)
    if not predicts:
        found = for_analysis(found, labels, times_and_events)
        paths = {name: path for name, path in paths.items() if name in found.sites}
    require_even_follow_up(found, samples)
    found = without_strangers(found, samples)
    found = without_giveaways(found, samples) if predicts else found
    choose_positives(found, samples, positives)
    _announce(found)
    return found, paths


def draft(template: str, found: Survey, paths: Mapping[str, str]) -> str:
    """Fill the table template in."""
    data = data_table(found, paths)
    _put_split(data, max(MIN_COUNT, *(site.min_count for site in found.sites.values())))
    put_group(data, found.group, _KEEPS_TOGETHER)
    put_files(data, paths)
    categories = tomlkit.table()
    put_outcomes(categories, found)
    rare = {
        label.name: label.classes
        for label in found.labels
        if label.has_classes
        and len(label.categories) < 2 <= len(label.classes)
        and label.name not in categories
    }
    if rare:
        note(categories, "These classes are too rare for a site to name:")
        put(categories, rare)
    if categories:
        data.add("categories", categories)
    timed = [one for one in found.times_to_events if one.time.pooled.has_moments]
    scarce = [one for one in timed if _has_few_events(one)]
    if scarce:
        ranges = tomlkit.table()
        note(ranges, "A site may have too few events to tell their times, so these are declared:")
        put(ranges, {one.time.name: _time_range(one) for one in scarce})
        data.add("ranges", ranges)
    objectives = {label.name: label_settings(label) for label in found.labels}
    objectives |= {one.name: event_settings(one) for one in found.times_to_events}
    return as_text(
        _filled(template, data, objectives, rows=found.rows), found.disagreements + found.suspicions
    )


def example(template: str) -> str:
    """Fill the table template in with names for the user to replace."""
    data = example_columns()
    _put_split(data, MIN_COUNT)
    put_group(data, None, _KEEPS_TOGETHER)
    put_files(data, {"north": "north.csv", "south": "south.csv"})
    objectives = {
        name: with_drafted_settings(kind_drafted_for(content))
        for name, content in _EXAMPLE_LABELS.items()
    }
    return as_text(_filled(template, data, objectives, rows=1000))


def example_columns() -> Table:
    return _columns_table(["age", "sex", "cp", "chol"], ["cp"])


def data_table(found: Survey, paths: Mapping[str, str]) -> Table:
    """Begin [data] with what follows from the tables: their columns, and how they are read."""
    categorical = [column.name for column in found.features if not column.is_numeric]
    data = _columns_table([column.name for column in found.features], categorical)
    if found.optional:
        note(data, "The features that some sites lack:")
        put(data, {"optional": found.optional})
    if found.known_in_advance:
        note(data, "Each of these alone tells a label. Keep it only if it is known beforehand:")
        put(data, {"known_in_advance": found.known_in_advance})
    for text in _left_out(found):
        note(data, text)
    settings: dict[str, Any] = _settings(found.sites)
    if found.unknown_outcomes:
        everywhere = {EVERY_COLUMN: settings["missing"]} if "missing" in settings else {}
        settings["missing"] = everywhere | found.unknown_outcomes
    put(data, settings)
    if len(paths) < len(found.sites):
        put(data, {"clients": list(found.sites)})
    return data


def put_group(data: Table, group: str | None, remark: str) -> None:
    if group:
        put(data, {"group": group}, remark)
    else:
        note(data, f'group = "patient"   # {remark}')


def put_files(data: Table, paths: Mapping[str, str]) -> None:
    if not paths:
        note(data, "Each site passes its own file, with --data.")
        return
    files = tomlkit.table()
    note(files, "These paths serve runs on one machine; a deployed client passes --data.")
    put(files, paths)
    data.add("files", files)


def put_outcomes(categories: Table, found: Survey) -> None:
    """Declare the values of each event column that does not speak for itself."""
    outcomes = {one.event.name: one.outcomes for one in found.times_to_events if one.outcomes}
    put(categories, outcomes, "censoring first, then the event: check the order")


def event_settings(one: TimeToEvent) -> dict[str, Any]:
    start = {"start": one.start.name} if one.start else {}
    return {"kind": KIND_WITH_EVENT, **start, "column": one.time.name, "event": one.event.name}


def objectives_table(objectives: Mapping[str, Mapping[str, Any]]) -> Table:
    """Write [objectives]. One that has only a kind is written as that kind."""
    table = tomlkit.table()
    kinds = ", ".join(f'"{kind}"' for kind in LABEL_KINDS)
    note(table, f"The kinds are {kinds}.")
    for name, settings in objectives.items():
        put(table, {name: settings if len(settings) > 1 else settings["kind"]})
    return table


def label_settings(label: JointColumn) -> dict[str, Any]:
    positive = {} if label.positive is None else {"positive": label.positive}
    return {"kind": label.kind, **positive} | with_drafted_settings(label.kind)


def with_drafted_settings(kind: str) -> dict[str, Any]:
    return {"kind": kind, **label_kind_named(kind).drafted_settings}


def _columns_table(features: list[str], categorical: list[str]) -> Table:
    data = tomlkit.table()
    put(data, {"source": "table", "features": features})
    note(data, "The features that are categories, also if they are written as numbers:")
    put(data, {"categorical": categorical})
    return data


def _put_split(data: Table, min_count: int) -> None:
    put(data, {"folds": FOLDS}, 'each row is tested by a model that never saw it; or "sites"')
    put(data, {"test_fraction": 0}, "so the final model can learn from all rows")
    put(data, {"split": "stable"}, "new rows move no old row to another fold")
    put(data, {"min_count": min_count}, "a client withholds whatever covers fewer rows")


def _filled(
    template: str, data: Table, objectives: Mapping[str, Mapping[str, Any]], *, rows: int
) -> Any:
    document: Any = tomlkit.parse(template)
    document["data"] = data
    document["objectives"] = objectives_table(objectives)
    round_rows = min(max(rows // ROUNDS_PER_PASS, LEAST_ROUND_ROWS), MOST_ROUND_ROWS)
    document["local"]["round_rows"] = round_rows
    document["strategy"]["weight_decay"] = float(f"{PRIOR_ROWS / (rows * len(objectives)):.3g}")
    return document


def _time_range(one: TimeToEvent) -> list[float]:
    """Run from 0 to a round number that few times exceed."""
    told = [column.numbers for column in one.time.sites.values() if column.numbers]
    longest = float(f"{max(max(part.mean + 2 * part.spread for part in told), 1e-9):.2g}")
    return [0, int(longest) if 1 <= longest < 1e15 and longest.is_integer() else longest]


def _has_few_events(one: TimeToEvent) -> bool:
    """Whether every site may lack `min_count` events once its test rows are set aside."""
    for column in one.event.filled.values():
        told = column.numbers
        scarce = told and told.count * min(told.mean % 1, 1 - told.mean % 1) < FEW_EVENTS
        if len(column.categories) == 2 and not scarce:
            return False
    return True


def _announce(found: Survey) -> None:
    kinds = [f"{label.name} ({label.kind})" for label in found.labels]
    kinds += [f"{one.name} ({KIND_WITH_EVENT})" for one in found.times_to_events]
    log.info("Objectives: %s.", printable(listing(kinds, 50), 5000))
    for text in _left_out(found):
        log.info("%s", printable(text, 5000))
    for name, unknown in found.unknown_outcomes.items():
        log.warning(
            "In %s, the draft takes %s for a missing outcome. If it is a real one, take it out of "
            "data.missing.",
            *map(printable, (name, listing(unknown))),
        )
    for text in found.disagreements[:MOST_WARNINGS] + found.suspicions[:MOST_WARNINGS]:
        log.warning("%s", printable(text))
    if len(found.disagreements) > MOST_WARNINGS:
        log.warning("The draft lists all %d disagreements.", len(found.disagreements))
    for one in found.times_to_events:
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


def _left_out(found: Survey) -> Iterator[str]:
    for reason in dict.fromkeys(found.left_out.values()):
        names = (name for name, why in found.left_out.items() if why == reason)
        yield f"Left out, as {reason}: {listing(names, 50)}."


def _settings(sites: Mapping[str, TableDescription]) -> dict[str, str | list[str]]:
    """Gather the options that the sites needed to read their files."""
    merged: dict[str, str | list[str]] = {}
    for site in sites.values():
        for key, value in site.settings.items():
            if key == "missing":
                merged[key] = list(dict.fromkeys([*merged.get(key, []), *value]))
            elif merged.setdefault(key, value) != value:
                flag = key.replace("_", "-")
                raise UserError(
                    f"One site read its file with --{flag} {merged[key]!r:.60} and another with "
                    f"{value!r:.60}, but data.{key} holds for all. Save the files alike."
                )
    for name, site in sites.items():
        if "decimal" in merged and set(site.assumed) - {merged["decimal"]}:
            raise UserError(
                f"One site read its file with --decimal {merged['decimal']!r}, but data.decimal "
                f"holds for all, and would change the numbers of {name}. Save the files alike."
            )
    return merged
