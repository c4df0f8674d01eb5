"""What `fedpareto check` shows."""

from dataclasses import replace
from functools import partial

from fedpareto.backends.inspection import inspect, with_clients
from fedpareto.core.errors import listing, printable
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings import Experiment
from fedpareto.data.sources import Access
from fedpareto.federation.cohorts.accumulators import KeepsReplies
from fedpareto.federation.costs import upload_bytes
from fedpareto.federation.state import RunSetup
from fedpareto.objectives.analysis.terms import terms_of
from fedpareto.privacy.choice import protection_of
from fedpareto.privacy.protection import Protection
from fedpareto.report.guarantee import show_privacy
from fedpareto.report.outcome import byte_size
from fedpareto.report.terminal import say, show_table
from fedpareto.strategies.base import algorithm_of

MOST_CLIENTS, MOST_OBJECTIVES = 20, 8


def check(experiment: Experiment) -> None:
    """Open the run without training, and show the data, the matrix A and the costs."""
    access = Access.granted_by(experiment)
    experiment = with_clients(experiment, access)
    protection = protection_of(ClientJob.of(experiment))
    preview = None
    if experiment.data.is_table:
        from .sites import preview_tables

        preview = partial(preview_tables, experiment)
    setup = inspect(experiment, preview, replace(access, reader="check"))
    for spec in setup.task.objectives if experiment.data.is_table else ():
        if spec.classes:
            positive = f" The positive one is {spec.classes[-1]}." * (spec.outputs == 1)
            say(f"The classes of {spec.name} are {listing(spec.classes, 20)}.{positive}")
        if event := experiment.event_columns.get(spec.name):
            ends = listing((f"{edge:g}" for edge in spec.edges[1:]), 20)
            about = "about " * bool(spec.rows)  # a private opening finds them anew in each run
            say(f"The intervals of {spec.name} end at {about}{ends}.")
            if values := experiment.data.categories_of(event):
                say(printable(f"In {event}, {values[1]} is an event and {values[0]} is censoring."))
    _show_holdings(setup, declared=not protection.gives_exact_figures)
    if experiment.fold_count:
        say(f"{experiment.fold_count} models train beside the final one, each without one fold.")
    if experiment.analysis is not None:
        terms = terms_of(setup.task.features or (), noisy=False)
        say(printable(f"The terms are {listing((term.name for term in terms), 100)}.", 5000))
    elif not experiment.only_scores:
        _show_costs(experiment, protection, setup)
    show_privacy(experiment)
    say("The experiment is ready to run.")


def _show_holdings(setup: RunSetup, *, declared: bool) -> None:
    clients, objectives = setup.clients, setup.objectives
    say(f"Who holds which objective, in {'declared ' * declared}training rows:")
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


def _show_costs(experiment: Experiment, protection: Protection, setup: RunSetup) -> None:
    algorithm, model = algorithm_of(experiment), setup.initial
    work = algorithm.local_work(1, setup)
    held = [len(client.labelled) for client in setup.clients.values() if client.labelled]
    uploads = [upload_bytes(algorithm, protection, setup, count) for count in held]
    share = min((experiment.clients_per_round or len(held)) / len(held), 1)
    say(f"The model has {len(model.parameters):,} trainable parameters.")
    say(
        f"Upload per round: {byte_size(sum(uploads) * share)}, "
        f"and up to {byte_size(max(uploads))} from one client."
    )
    if work.returns == "sums":  # such a model is small, and has no choice of methods
        return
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
