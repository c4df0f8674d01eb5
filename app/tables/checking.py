"""What `fedpareto check` shows."""

from collections.abc import Mapping
from pathlib import Path

from ..backends.inspection import inspect, with_clients
from ..core.errors import UserError, listing
from ..core.protocol.job import ClientJob
from ..core.settings import Experiment
from ..core.settings.export import warnings_for
from ..data.sources import Access, Source
from ..data.sources.table import OwnTables
from ..data.tables.site import SiteTable, label_columns
from ..report.outcome import byte_size
from ..report.terminal import complain, say, show_table
from ..strategies.aggregators.base import KeepsReplies
from ..strategies.base import algorithm_of
from ..strategies.runtime.costs import upload_bytes
from ..strategies.state import RunSetup

MOST_CLIENTS, MOST_OBJECTIVES = 20, 8
SITES_ABREAST, MOST_SITES = 8, 200


def check(experiment: Experiment) -> None:
    """Open the run without training, and show the data, the matrix A and the costs."""
    for text in warnings_for(experiment):
        complain("warning", text)
    experiment = with_clients(experiment)

    def show_tables(source: Source) -> None:
        if not isinstance(source, OwnTables):
            return
        names = experiment.client_names or []
        for at in range(0, min(len(names), MOST_SITES), SITES_ABREAST):
            abreast = names[at : at + SITES_ABREAST]
            _show_tables(experiment, {name: source.site(name) for name in abreast})
        if len(names) > MOST_SITES:
            say(f"These are the first {MOST_SITES} of {len(names):,} sites; all are checked.")

    setup = inspect(experiment, show_tables)
    for spec in setup.task.objectives if experiment.data.is_table else ():
        if spec.classes:
            say(f"The classes of {spec.name} are {listing(spec.classes, 20)}.")
    _show_holdings(setup)
    _show_costs(experiment, setup)
    say("The experiment is ready to run.")


def check_site(experiment: Experiment, file: Path, name: str) -> None:
    """Check one site's file alone, and show exactly what it would tell the server."""
    if experiment.data.source != "table":
        raise UserError('--data checks a site\'s own table, so it needs data.source = "table".')
    site = OwnTables(ClientJob.of(experiment), Access(file)).site(name)
    _show_tables(experiment, {name: site})
    for text in site.table.doubts:
        complain("warning", text)
    summaries = site.summaries()
    say("On joining, this site tells the server:")
    show_table(
        ["column", "summary of the training rows"],
        (
            [
                column,
                f"{m.count} values, mean {m.mean:.6g}, spread {(m.squares / m.count) ** 0.5:.6g}",
            ]
            if (m := summary.moments)
            else [column, listing(summary.categories, 30) or "nothing"]
            for column, summary in summaries.items()
        ),
        text_columns=2,
    )
    held = [
        objective
        for objective, column in label_columns(experiment).items()
        if (summary := summaries.get(column)) and (summary.moments or summary.categories)
    ]
    say(f"{file} can be used. It has enough labels for: {listing(held, 50) or 'no objective'}.")


def _show_tables(experiment: Experiment, sites: Mapping[str, SiteTable]) -> None:
    tables = [site.table for site in sites.values()]
    rows: list[list[object]] = [
        ["rows", *map(len, tables)],
        ["test rows", *(len(site.test) for site in sites.values())],
    ]
    for feature in experiment.data.features:
        if any(missing := [int((~table.known(feature)).sum()) for table in tables]):
            rows.append([f"missing {feature}", *missing])
    for objective, column in label_columns(experiment).items():
        counts = [table.known(column).sum() if column in table else "no column" for table in tables]
        rows.append([f"labels for {objective}", *counts])
    show_table(["", *sites], rows)


def _show_holdings(setup: RunSetup) -> None:
    clients, objectives = setup.clients, setup.objectives
    say("Who holds which objective, in training rows:")
    if len(clients) <= MOST_CLIENTS and len(objectives) <= MOST_OBJECTIVES:
        show_table(
            ["client", *objectives],
            (
                [
                    name + " (corrupt)" * client.corrupt,
                    *(client.labelled.get(o, "-") for o in objectives),
                ]
                for name, client in clients.items()
            ),
        )
        return
    rows = []
    for objective in objectives:
        holders = {
            name: s.labelled[objective] for name, s in clients.items() if objective in s.labelled
        }
        rows.append([objective, listing(holders, 3), len(holders), f"{sum(holders.values()):,}"])
    show_table(["objective", "held by", "clients", "rows"], rows, text_columns=2)


def _show_costs(experiment: Experiment, setup: RunSetup) -> None:
    algorithm, model = algorithm_of(experiment), setup.initial
    work = algorithm.local_work(1, setup)
    held = [len(client.labelled) for client in setup.clients.values() if client.labelled]
    uploads = [upload_bytes(algorithm, setup, count) for count in held]
    share = min((experiment.clients_per_round or len(held)) / len(held), 1)
    say(f"The model has {len(model.parameters):,} trainable parameters.")
    say(
        f"Upload per round: {byte_size(sum(uploads) * share)}, "
        f"and up to {byte_size(max(uploads))} from one client."
    )
    per_objective = work.returns == "gradients"
    sums = 8 * len(model.parameters) * (len(setup.objectives) if per_objective else 1)
    replies = model.parameters.nbytes * (sum(held) if per_objective else len(held)) * share
    whole = f"{byte_size(replies)} more, for a round's replies"
    if not isinstance(algorithm.accumulator([], 1), KeepsReplies):
        say(
            f"Server memory: {byte_size(sums)} of running sums. "
            f"A robust aggregator would need {whole}."
        )
    else:
        say(f"Server memory: {byte_size(sums)} of averages, and {whole}.")
    if work.sketch:
        say(f"Between a round's two exchanges the clients keep {byte_size(replies)} of updates.")
    each = 3 * (model.parameters.nbytes + model.buffers.nbytes)
    say(
        f"Personal models {'need' if work.personal else 'would need'} {byte_size(each)} at "
        f"each client, and {byte_size(each * len(held))} on the memory back end."
    )
