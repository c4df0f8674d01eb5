"""The folds' models, which play each round beside the final one and with its clients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.work import LocalWork

from .cohorts.drawn import DrawnCohort
from .state import RunSetup, ServerState

Play = Callable[[ServerState, DrawnCohort], ServerState]


def play_folds(
    before: ServerState, cohort: DrawnCohort, *, job: ClientJob, work: LocalWork, play: Play
) -> tuple[ServerState, ...]:
    """Return each fold's state after the `cohort`'s round, whose first `work` this is.

    A client that fails in one fold is left out of the rest, and of the final model's round. So all
    that it keeps is of the same rounds.
    """
    first = cohort.setup.first_state()
    states = before.folds or [replace(first, fold=fold) for fold in range(1, job.fold_count + 1)]
    cohorts = [
        cohort.of_fold(
            replace(state, round=before.round + 1, accepted=before.accepted),
            without=job.left_out_of(state.fold),
        )
        for state in states
    ]
    if job.trains_folds_together:
        cohort.fetch_with(cohorts, work)
    played = []
    for state, own in zip(states, cohorts, strict=True):
        own.failures |= cohort.failures
        try:
            played.append(
                play(state, own) if own.has_clients else replace(state, round=before.round + 1)
            )
        finally:
            cohort.failures |= own.failures
    return tuple(played)


def fold_models(
    state: ServerState, job: ClientJob, setup: RunSetup
) -> Callable[[str], dict[str, Any]]:
    """Return what gives, for a client's name, the fields of a request that carries the folds."""
    if not state.folds:
        return lambda _: {}
    if job.data.folds != "sites":
        fields = _stacked(state.folds)
        return lambda _: fields
    by_site = {job.left_out_of(own.fold): own for own in state.folds}
    sole = sole_holders(setup)
    return lambda name: (
        _stacked([by_site[name]])
        | {"untrained": [objective for objective, holder in sole.items() if holder == name]}
    )


def sole_holders(setup: RunSetup) -> dict[str, str]:
    """Map each objective that just one client holds to that client."""
    holders = {
        objective: [name for name, client in setup.clients.items() if objective in client.labelled]
        for objective in setup.objectives
    }
    return {objective: names[0] for objective, names in holders.items() if len(names) == 1}


def _stacked(states: Sequence[ServerState]) -> dict[str, Any]:
    return {
        "fold_parameters": torch.stack([state.parameters for state in states]),
        "fold_buffers": torch.stack([state.buffers for state in states]),
    }
