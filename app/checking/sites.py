"""What `fedpareto check` shows of the sites' tables."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedpareto.core.errors import UserError, listing, printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.schema import ColumnSummary
from fedpareto.core.settings import Experiment
from fedpareto.data.drafting.writing import line_for_missing
from fedpareto.data.policy import DataPolicy
from fedpareto.data.sources import Access, Source
from fedpareto.data.sources.table import OwnTables
from fedpareto.data.tables.arrays import Flags
from fedpareto.data.tables.giveaways import giveaway_in_words
from fedpareto.data.tables.labels import APART, follow_up_of, has_label, label_columns
from fedpareto.data.tables.missing import suspected_code
from fedpareto.data.tables.site import SiteTable
from fedpareto.data.tables.table import UNKNOWN, Table
from fedpareto.data.tables.threads import for_each
from fedpareto.report.guarantee import show_privacy
from fedpareto.report.terminal import complain, say, show_table

SITES_ABREAST, MOST_SITES = 8, 200
FEW_ZEROS = 10


def check_apart(experiment: Experiment, path: Path) -> None:
    """Check what can be checked where some sites' files are not at hand."""
    for name, file in experiment.data.files.items():
        _check_file(experiment, experiment.locate(file), name)
    show_privacy(experiment)
    away = [name for name in experiment.client_names or () if name not in experiment.data.files]
    say(f"The settings are valid. The files of {printable(listing(away))} are not named here.")
    say(f"Each site checks its own with: fedpareto check {path} --data FILE")


def check_site(experiment: Experiment, file: Path, name: str) -> None:
    """Check one site's file alone, and show exactly what it would tell the server."""
    if experiment.data.source != "table":
        raise UserError('--data checks a site\'s own table, so it needs data.source = "table".')
    _check_file(experiment, file, name)
    show_privacy(experiment)


def preview_tables(experiment: Experiment, source: Source) -> None:
    """Show the sites' tables side by side, and spare the source the encoding of their rows."""
    assert isinstance(source, OwnTables)
    names = experiment.client_names or []
    source.on_demand = not experiment.start_from  # else the rows are held against that run's
    for at in range(0, min(len(names), MOST_SITES), SITES_ABREAST):
        abreast = names[at : at + SITES_ABREAST]
        show_tables(experiment, {name: source.site(name) for name in abreast})
    if len(names) > MOST_SITES:
        say(f"These are the first {MOST_SITES} of {len(names):,} sites; all are checked.")
    shown = {name: source.site(name) for name in names[:MOST_SITES]}
    _warn_of_zeros(experiment, shown)
    _require_usable_features(shown)


def _check_file(experiment: Experiment, file: Path, name: str) -> None:
    site = OwnTables(ClientJob.of(experiment), Access(file, reader="check")).site(name)
    show_tables(experiment, {name: site})
    unlisted = _unlisted(site.table, experiment)
    for text in (*site.table.warnings, *site.too_few_people(), *site.beyond_ranges()):
        complain("warning", text)
    for column, flags in unlisted.items():
        text = f"column {column} has {flags.sum()} values that data.categories does not list."
        complain("warning", printable(f"{text} They count as missing."))
    _warn_of_zeros(experiment, {name: site})
    _require_usable_features({name: site})
    summaries = {}
    if DataPolicy.of(experiment).tells_exact_figures:
        summaries = site.summaries()
        say("On joining, this site tells the server:")
        rows = ([column, _in_words(summary)] for column, summary in summaries.items())
        show_table(["column", "summary of the training rows"], rows, text_columns=2)
    else:
        say("On joining, this site tells the server no exact figure of its rows.")

    def usable(objective: str, column: str) -> int:
        rows = has_label(site.table, experiment, objective) & ~unlisted.get(column, np.False_)
        return int(rows[site.train].sum())

    held = [
        objective
        for objective, column in label_columns(experiment).items()
        if usable(objective, column) >= max(experiment.data.min_count, 1)
        and (
            not (told := summaries.get(column))
            or told.moments
            or told.categories
            or experiment.data.declares(column)
        )
    ]
    say(f"{file} can be used. It has enough labels for: {listing(held, 50) or 'no objective'}.")


def _require_usable_features(sites: Mapping[str, SiteTable]) -> None:
    for name, site in sites.items():
        for feature, label in site.giveaways.items():
            raise UserError(printable(f"{name}: {giveaway_in_words(feature, label)}"))
    apart = [set(site.apart_from_labels) for site in sites.values()]
    for feature in sorted(set.intersection(*apart) if apart else ()):
        raise UserError(printable(f"{listing(sites)}: column {feature} {APART}"))


def _warn_of_zeros(experiment: Experiment, sites: Mapping[str, SiteTable]) -> None:
    """Name each number that is 0 throughout a site, unless the other sites show it to be a flag."""
    for column in experiment.data.features:
        told = {
            name: site.table.numbers[column][site.table.known(column)]
            for name, site in sites.items()
            if column in site.table.numbers
        }
        zeros = [name for name, own in told.items() if len(own) >= FEW_ZEROS and not own.any()]
        others = [own for own in told.values() if own.any()]
        if zeros and not (others and all(np.isin(own, (0, 1)).all() for own in others)):
            text = (
                f"{listing(zeros)}: column {column} is 0 in every row. If that means "
                '"not measured", put this line under [data]: '
                + line_for_missing(experiment.data, column, 0)
            )
            complain("warning", printable(text, 5000))


def _in_words(summary: ColumnSummary) -> str:
    told = summary.moments
    if told:
        return f"{told.count} values, mean {told.mean:.6g}, spread {told.spread:.6g}"
    return listing(summary.categories, 30) or "nothing"


def _unlisted(table: Table, experiment: Experiment) -> dict[str, Flags]:
    """Flag the rows of each column whose value is none of its declared categories."""
    found = {
        column: words.recoded(declared) == UNKNOWN
        for column, words in table.words.items()
        if (declared := experiment.data.categories_of(column))
    }
    return {column: rows for column, rows in found.items() if rows.any()}


def _suspected_codes(table: Table) -> dict[str, float | None]:
    return for_each(table.numbers, lambda name: suspected_code(table.numbers[name]), len(table))


def show_tables(experiment: Experiment, sites: Mapping[str, SiteTable]) -> None:
    tables = [site.table for site in sites.values()]
    rows: list[list[object]] = [["rows", *map(len, tables)]]
    if experiment.cross_validated != "test" and experiment.analysis is None:
        rows.append(["test rows", *(len(site.test) for site in sites.values())])
    for feature in experiment.data.features:
        missing = [
            "no column" if feature in table.absent else int(np.count_nonzero(~table.known(feature)))
            for table in tables
        ]
        if any(missing):
            rows.append([f"missing {feature}", *missing])
    for objective, column in label_columns(experiment).items():
        event = experiment.event_columns.get(objective)
        counts = [
            has_label(table, experiment, objective).sum()
            if column in table and (event or column) in table
            else "no column"
            for table in tables
        ]
        rows.append([f"labels for {objective}", *counts])
        if event:
            followed = (follow_up_of(table, experiment, objective) for table in tables)
            events = (((times >= 0) & (struck == 1)).sum() for times, struck in followed)
            rows.append([f"events for {objective}", *events])
    show_table(["", *sites], rows)
    for line in dict.fromkeys(
        f"{table.origin}: {note}" for table in tables for note in table.notes
    ):
        say(printable(line))
    for name, table in zip(sites, tables, strict=True):
        for column, code in _suspected_codes(table).items():
            if code is not None:
                text = (
                    f"{name}: column {column} has {code:.0f}, apart from all its other values. If "
                    'that means "not measured", add it to data.missing, by this line: '
                    + line_for_missing(experiment.data, column, int(code))
                )
                complain("warning", printable(text))
