"""A site's training rows in the additive model's basis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedpareto.core.task import Task
from fedpareto.data.rows import Labelled, Rows, person_weights
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.typical import Typical
from fedpareto.training.models.additive import agreed_basis

PIECE_ROWS = 4096


@dataclass(frozen=True)
class Piece:
    """Some rows, and how much each counts. `labels` has the held ones, NaN where missing."""

    inputs: Floats
    labels: dict[str, Floats]
    weights: Floats


class AdditiveRows:
    """Works the basis out once. With `by_person`, all rows of one person count as one row."""

    def __init__(self, task: Task, rows: Rows, held: Sequence[str], *, by_person: bool) -> None:
        self.task = task
        self.typical = {spec.name: Typical.of(spec) for spec in task.objectives}
        self._inputs = through(agreed_basis(task), rows).nan_to_num(0, 0, 0).numpy()
        self._labels = {name: rows.labels(name)[rows.index].astype(float) for name in held}
        self._weights = person_weights(rows.people) if by_person else np.ones(len(rows))

    def pieces(self) -> Iterator[Piece]:
        for start in range(0, len(self._weights), PIECE_ROWS):
            some = slice(start, start + PIECE_ROWS)
            labels = {name: own[some] for name, own in self._labels.items()}
            yield Piece(self._inputs[some].astype(float), labels, self._weights[some])


@torch.no_grad()
def through(module: nn.Module, rows: Rows) -> Tensor:
    """Pass some rows' inputs through a module, piece by piece."""
    store = rows.store
    assert isinstance(store, Labelled)
    pieces = torch.from_numpy(rows.index).split(PIECE_ROWS)
    return torch.cat([module(store.inputs(index)) for index in pieces])


def heads_of(task: Task, vector: Floats) -> dict[str, tuple[Floats, Floats]]:
    """View a vector like the parameters as each objective's weights and biases."""
    views = task.layout.parameters.views(torch.from_numpy(vector))
    arrays = [view.numpy() for view in views]
    return dict(zip(task.specs, zip(arrays[::2], arrays[1::2], strict=True), strict=True))
