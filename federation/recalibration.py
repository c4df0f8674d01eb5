"""Recalibrating a cross-validated run's models, from the rows that the folds' models never saw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.protocol.messages import UnseenSums
from fedpareto.core.protocol.scores import Recalibration, RecalibrationSums
from fedpareto.core.task import Task
from fedpareto.objectives.recalibration import for_all_rows, newton_step, recalibrated

from .queries.folds import RECALIBRATION_STEPS
from .state import ServerState

SETTLED = 0.01
Lines = dict[str, Recalibration]


def recalibrate(
    state: ServerState,
    *,
    task: Task,
    job: ClientJob,
    centres: Mapping[str, list[float]],
    ask: Callable[[Lines], Mapping[str, UnseenSums]],
) -> tuple[ServerState, Lines]:
    """Return the state with its heads recalibrated, and each objective's line.

    The final model's line is fitted on all folds. A fold's own takes its last step on the other
    folds alone, so that its test rows have next to no say in it.
    """
    lines = {name: Recalibration(centre=centre) for name, centre in centres.items()}
    for _ in range(RECALIBRATION_STEPS):
        tried = lines
        sums = _by_fold(ask(tried), job)
        lines = _stepped(tried, sums)
        if all(_distance(lines[name], tried[name]) < SETTLED for name in lines):
            break
    folds = []
    for own in state.folds:
        others = [(fold, told) for fold, told in sums if fold != own.fold]
        folds.append(_with_lines(own, _stepped(tried, others), task))
    lines = {name: for_all_rows(line, 1 - 1 / len(folds)) for name, line in lines.items()}
    return replace(_with_lines(state, lines, task), folds=tuple(folds)), lines


def _by_fold(
    replies: Mapping[str, UnseenSums], job: ClientJob
) -> list[tuple[int, dict[str, RecalibrationSums]]]:
    left_out = {job.left_out_of(fold): fold for fold in range(1, job.fold_count + 1)}
    return [
        (left_out.get(site, fold), told)
        for site, reply in replies.items()
        for fold, told in enumerate(reply.folds, 1)
    ]


def _stepped(lines: Lines, sums: Sequence[tuple[int, Mapping[str, RecalibrationSums]]]) -> Lines:
    return {
        name: newton_step(line, [told[name] for _, told in sums if name in told])
        for name, line in lines.items()
    }


def _distance(one: Recalibration, other: Recalibration) -> float:
    return max(abs(one.level - other.level), abs(one.slope - other.slope))


def _with_lines(state: ServerState, lines: Lines, task: Task) -> ServerState:
    """A built-in model ends in a linear head for each objective, which can take the line in."""
    parameters = state.parameters.clone()
    views = task.layout.parameters.views(parameters)[-2 * len(task.objectives) :]
    for spec, weights, biases in zip(task.objectives, views[::2], views[1::2], strict=True):
        if spec.name in lines:
            weights *= lines[spec.name].slope
            moved = recalibrated(spec, biases.numpy().astype(np.float64), lines[spec.name])
            biases.copy_(torch.from_numpy(moved))
    return replace(state, parameters=parameters)
