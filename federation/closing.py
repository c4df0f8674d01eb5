"""The exchanges at the end of a run, beside its last evaluation."""

from typing import Any, NamedTuple

from fedpareto.core.errors import NoQuorum, listing
from fedpareto.core.protocol.messages import (
    AboutModel,
    Closing,
    DescribeSubgroups,
    EvaluateSubgroups,
    Residuals,
    Spreads,
    SubgroupScores,
    SumResiduals,
    SumUnseen,
    Thresholds,
    UnseenSums,
    WithFolds,
)
from fedpareto.objectives.offsets import closing_of
from fedpareto.training.evaluation.subgroups import subgroup_figures

from .cohorts.base import Failure
from .evaluation import Results
from .exchange import Exchange, ReplyT
from .federation import OFFLINE, Federation
from .folds import fold_models, sole_holders
from .queries.folds import UNSEEN
from .queries.residuals import RESIDUALS
from .recalibration import Lines, recalibrate
from .state import ServerState
from .subgroups import cuts_of


class Closed(NamedTuple):
    """A run's final models, and what its closing has worked out, as far as it had any."""

    state: ServerState
    closing: Closing | None = None
    results: Results | None = None


def closing_for(federation: Federation, state: ServerState) -> Closing | None:
    """Work out the constant baseline and the priors of the offsets, if the job has use for them."""
    if not RESIDUALS.is_asked(federation.protection):
        return None
    replies = _of_all(federation, ask_honest(federation, SumResiduals, state), Residuals)
    sums = [reply.sums for reply in replies.values()]
    constants, priors = closing_of(federation.setup.task.objectives, sums)
    return Closing(constants=constants, priors=priors)


def recalibrated_run(
    federation: Federation, state: ServerState
) -> tuple[ServerState, dict[str, Any]]:
    """Return the state to close the run on, and what a summary says of its recalibration."""
    if federation.job.data.folds == "sites" and state.folds:
        for objective, site in sole_holders(federation.setup).items():
            federation.warnings.add(
                f"Only {site} holds {objective}, so no model without that site can be tested on it."
            )
    is_robust = dict(federation.experiment.strategy)["aggregator"] != "mean"
    if is_robust or not UNSEEN.is_asked(federation.protection):  # one site's sums could sway it
        return state, {}
    closing = closing_for(federation, state)
    assert closing is not None

    def ask(lines: Lines) -> dict[str, UnseenSums]:
        exchange = ask_honest(federation, SumUnseen, state, recalibrations=lines)
        return _of_all(federation, exchange, UnseenSums)

    final, lines = recalibrate(
        state, task=federation.setup.task, job=federation.job, centres=closing.constants, ask=ask
    )
    told = {name: {"level": line.level, "slope": line.slope} for name, line in lines.items()}
    return final, {"recalibration": told}


def subgroup_results(
    federation: Federation, state: ServerState, closing: Closing | None, thresholds: Thresholds
) -> dict[str, Any]:
    names = federation.honest_at_hand(federation.awaited, state.round)
    exchange = federation.prepare(dict.fromkeys(names, DescribeSubgroups(run=federation.run)))
    spreads = _of_all(federation, exchange, Spreads).values()
    cuts = {column: cuts_of(column, spreads) for column in federation.job.subgroups}
    exchange = ask_honest(
        federation,
        EvaluateSubgroups,
        state,
        closing=closing,
        thresholds=thresholds,
        cuts={column: own for column, own in cuts.items() if own is not None},
    )
    scores = [reply.scores for reply in _of_all(federation, exchange, SubgroupScores).values()]
    figures = subgroup_figures(federation.setup.task, scores, cuts)
    for column in (column for column in cuts if column not in figures):
        federation.warnings.add(
            f"There are no results by {column}: no site has that column with groups of test rows "
            "that are large enough to tell (data.min_count)."
        )
    return figures


def ask_honest(
    federation: Federation, kind: type[AboutModel], state: ServerState, **more: Any
) -> Exchange:
    folds_for = fold_models(state, federation.job, federation.setup)
    requests = {}
    for name in federation.honest_at_hand(federation.awaited, state.round):
        folds = folds_for(name) if issubclass(kind, WithFolds) else {}
        requests[name] = kind(**federation.about_model(state, name), **folds, **more)
    return federation.prepare(requests)


def _of_all(federation: Federation, exchange: Exchange, kind: type[ReplyT]) -> dict[str, ReplyT]:
    """Return the replies, or raise if a client is absent that the run may not go without."""
    failures: dict[str, Failure] = {}
    replies = dict(federation.receive(exchange, kind, failures))
    absent = {n: failures.get(n, OFFLINE) for n in federation.honest_holders() if n not in replies}
    if federation.lacks_someone(absent):
        names = listing(f"{name} ({failure.reason})" for name, failure in absent.items())
        raise NoQuorum(f"its closing needs all clients. Absent: {names}.")
    return replies
