"""Scoring a model on a client's rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.errors import DataError, blamed_on
from fedpareto.core.losses import prediction_of
from fedpareto.core.scores import Score, pool, score_of
from fedpareto.core.seeds import torch_seeded
from fedpareto.data.rows import Rows

from .training.runtime import ModelRuntime


@torch.no_grad()
def score(
    runtime: ModelRuntime,
    parameters: Tensor,
    buffers: Tensor,
    rows: Rows,
    objectives: Sequence[str],
    *,
    losses_only: bool = False,
) -> dict[str, Score]:
    """Score each objective on the rows that have its label; one with no such rows is left out."""
    pieces: dict[str, list[Score]] = {}
    with torch_seeded("score"):
        for size, batch, output in _forward(runtime, parameters, buffers, rows, objectives):
            for name in objectives:
                found: Score | None
                if objective := runtime.custom.get(name):
                    measures = {
                        "loss": objective.loss,
                        **({} if losses_only else objective.metrics),
                    }
                    with blamed_on(f"Scoring {name}", DataError):
                        means = {key: float(f(output, batch)) for key, f in measures.items()}
                    defined = {k: v for k, v in means.items() if k == "loss" or math.isfinite(v)}
                    found = Score(rows=size, means=defined)
                else:
                    outputs, labels = prediction_of(output, name).cpu(), batch[1][name].cpu()
                    found = score_of(
                        runtime.task.specs[name], outputs, labels, losses_only=losses_only
                    )
                if found:
                    pieces.setdefault(name, []).append(found)
    return {name: pool(parts) if parts[1:] else parts[0] for name, parts in pieces.items()}


@torch.no_grad()
def outputs_of(
    runtime: ModelRuntime, parameters: Tensor, buffers: Tensor, rows: Rows, objective: str
) -> Tensor:
    """Return a built-in objective's outputs for some rows, of which there is at least one."""
    with torch_seeded("score"):
        pieces = _forward(runtime, parameters, buffers, rows, [objective])
        return torch.cat(
            [prediction_of(output, objective).cpu() for _, _, output in pieces]
        ).double()


def losses_of(scores: Mapping[str, Score]) -> dict[str, float]:
    return {name: found.means["loss"] for name, found in scores.items()}


def _forward(
    runtime: ModelRuntime,
    parameters: Tensor,
    buffers: Tensor,
    rows: Rows,
    objectives: Sequence[str],
) -> Iterator[tuple[int, Any, Any]]:
    """Yield each piece's size, its batch and the model's output."""
    if count := -(-len(rows) // runtime.piece_rows):
        module = runtime.load(parameters, buffers, training=False).module
        for index in np.array_split(rows.index, count):
            store, at = runtime.resident(rows.store, torch.from_numpy(index))
            batch = runtime.to_device(store.take(at))
            yield len(index), batch, module(*runtime.arguments(batch, objectives))
