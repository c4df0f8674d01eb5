"""Scoring a model on a client's rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpareto.core.errors import DataError, UserError, blamed_on
from fedpareto.core.objective import Metric
from fedpareto.core.protocol.scores import Score
from fedpareto.core.seeds import torch_seeded
from fedpareto.data.calling import without_gradients
from fedpareto.data.rows import Index, Rows
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.losses import prediction_of
from fedpareto.objectives.scores import pool, score_of
from fedpareto.training.engine.row_means import may_be_a_mean
from fedpareto.training.engine.runtime import ModelRuntime
from fedpareto.training.engine.unlabelled import has_no_label

from .held_pieces import HeldPieces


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
    if not len(rows):
        return {}
    pieces: dict[str, list[Score]] = {}
    own = {
        name: _OwnScores(name, runtime, losses_only=losses_only)
        for name in objectives
        if name in runtime.custom
    }
    is_cut = len(rows) > runtime.scoring_rows(rows.store)
    held = HeldPieces(len(rows)) if is_cut and any(map(runtime.is_users, own)) else None
    module = runtime.load(parameters, buffers, training=False).module
    with _seeded(runtime, rows), runtime.keeping_frozen(module):
        for index, batch, output in _forward(runtime, module, rows, objectives):
            if held:
                held.add(len(index), output, batch)
            for name in objectives:
                if name in own:
                    found = own[name].add(len(index), output, batch)
                else:
                    outputs = _as_array(prediction_of(output, name))
                    labels = rows.labels(name)[index].astype(np.float64)
                    spec = runtime.task.specs[name]
                    found = score_of(spec, outputs, labels, losses_only=losses_only)
                if found:
                    pieces.setdefault(name, []).append(found)
            del output  # or two pieces' outputs would be held at once
        scores = {name: pool(parts) if parts[1:] else parts[0] for name, parts in pieces.items()}
        for name in own.keys() & scores.keys():
            scores[name].means.update(own[name].over_the_split())
            if held and runtime.is_users(name):
                scores[name].means.update(own[name].at_once(held, rows))
    return {name: scores[name] for name in objectives if name in scores}


class _OwnScores:
    """Scores one of the user's objectives piece by piece, and gathers what its `Metric`s need."""

    def __init__(self, name: str, runtime: ModelRuntime, *, losses_only: bool) -> None:
        self._name = name
        self._runtime = runtime
        self._objective = runtime.custom[name]
        metrics = {} if losses_only else self._objective.metrics
        self._means = {key: f for key, f in metrics.items() if not isinstance(f, Metric)}
        self._wholes = {key: f for key, f in metrics.items() if isinstance(f, Metric)}
        self._collected: dict[str, list[list[Tensor]]] = {key: [] for key in self._wholes}

    def add(self, size: int, output: Any, batch: Any) -> Score | None:
        """Return a piece's means, unless it has no label."""
        objective = self._objective
        with blamed_on(f"Scoring {self._name}", DataError):
            loss = float(objective.loss(output, batch))
            if self._runtime.is_users(self._name) and has_no_label(objective, loss, output, batch):
                return None
            loss += self._penalty()
            means = {key: float(f(output, batch)) for key, f in self._means.items()}
            for key, metric in self._wholes.items():
                found = metric.collect(output, batch)
                parts = found if isinstance(found, tuple | list) else [found]
                self._collected[key].append(
                    [torch.as_tensor(t).to("cpu", copy=True) for t in parts]
                )
        return Score(rows=size, means={"loss": loss, **_defined(means)})

    def at_once(self, held: HeldPieces, rows: Rows) -> dict[str, float]:
        """Return the whole split's loss and plain metrics. One that is a mean may be left out."""
        found = {key: held.value_of(function) for key, function in self._means.items()}
        values = _defined({key: value for key, value in found.items() if value is not None})
        loss = held.value_of(self._objective.loss)
        runtime = self._runtime
        with blamed_on(f"Scoring {self._name}", DataError):
            if loss is not None:
                return values | {"loss": loss + self._penalty()}
            if may_be_a_mean(runtime, runtime.replica.module, rows, self._name):
                return values
        raise UserError(
            f"The loss of {self._name} is not a mean over rows, so it needs a whole split at once. "
            "What it reads is too large to hold, or cannot be joined along its first axis. Let "
            "the model return a small tensor with an entry for each row, or raise "
            "local.eval_batch_size to the size of the largest split."
        )

    def _penalty(self) -> float:
        penalty = self._objective.penalty
        return float(penalty(self._runtime.replica.module)) if penalty else 0.0

    def over_the_split(self) -> dict[str, float]:
        values = {}
        for key, metric in self._wholes.items():
            columns = list(zip(*self._collected[key], strict=True))
            for parts in columns:
                if not parts[0].dim() or len({part.shape[1:] for part in parts}) > 1:
                    raise UserError(
                        f"The metric {key} of {self._name} must collect tensors that can be joined "
                        "along their first axis. Flatten or pad those of ragged rows."
                    )
            with blamed_on(f"The metric {key} of {self._name}", DataError):
                values[key] = float(metric.compute(*map(torch.cat, columns)))
        return _defined(values)


def _defined(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


@torch.no_grad()
def outputs_of(
    runtime: ModelRuntime, parameters: Tensor, buffers: Tensor, rows: Rows, objective: str
) -> Floats:
    """Return a built-in objective's outputs for some rows, of which there is at least one."""
    module = runtime.load(parameters, buffers, training=False).module
    with _seeded(runtime, rows), runtime.keeping_frozen(module):
        pieces = _forward(runtime, module, rows, [objective])
        return np.concatenate([_as_array(prediction_of(out, objective)) for _, _, out in pieces])


def _as_array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()


def losses_of(scores: Mapping[str, Score]) -> dict[str, float]:
    return {name: found.means["loss"] for name, found in scores.items()}


def _seeded(runtime: ModelRuntime, rows: Rows) -> AbstractContextManager[None]:
    """Only the user's code can draw random numbers here."""
    may_draw = runtime.has_users_code or not rows.store.stackable
    return torch_seeded("score") if may_draw else nullcontext()


def _forward(
    runtime: ModelRuntime, module: nn.Module, rows: Rows, objectives: Sequence[str]
) -> Iterator[tuple[Index, Any, Any]]:
    """Yield each piece's rows, its batch and the model's output."""
    if count := -(-len(rows) // runtime.scoring_rows(rows.store)):
        for index in np.array_split(rows.index, count):
            store, at = runtime.resident(rows.store, torch.from_numpy(index))
            with blamed_on(f"Scoring a batch of {len(index)} (local.eval_batch_size)", DataError):
                batch = runtime.to_device(store.take(at))
                outputs = [without_gradients(module, runtime.call(batch, objectives))]
            yield index, batch, outputs.pop()
