"""Many clients' losses on all their training rows, or on those that they hold back."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.data.rows import Index
from fedpareto.training.engine.dense_stack import DenseStack
from fedpareto.training.planning import TRAIN
from fedpareto.training.round_store import PersonalModel

from .lane_table import LaneTable
from .population import Population


def losses_on(
    population: Population, owners: Index, *, side: int, models: Tensor, starts: Index
) -> NDArray[np.float64]:
    """Score some rows of `models`, each on the TRAIN or the HELD_BACK rows of its owner.

    An objective that the owner lacks, or that has no label among those rows, counts as 0.
    """
    runtime, held = population.runtime, population.held[owners]
    losses = np.zeros(held.shape)
    if not (len(owners) and runtime.runs_dense(population.measuring)):
        for row, owner, start in zip(losses, owners, starts, strict=True):
            client = population.clients[owner]
            rows = client.splits.train if side == TRAIN else client.splits.held_back
            found = client.losses(PersonalModel(models[start], client.join.buffers), rows)
            row[:] = [found.get(s, np.nan if side == TRAIN else 0) for s in population.objectives]
        return np.where(held, losses, 0)
    batches = population.sets.whole(population.sets.ids[owners, side])
    lanes = np.arange(len(owners))
    table = LaneTable(
        population=population,
        round=0,
        owners=owners,
        recipes=[population.measuring],
        follows=np.zeros_like(lanes),
        batches=batches,
        sets=lanes,
        models=models,
        starts=starts,
    )

    def measure(lanes: Index) -> None:
        losses[lanes] = DenseStack(runtime, table.stack(lanes)).losses().cpu().numpy()

    population.trainer.run_all([partial(measure, lanes) for lanes in table.groups()])
    return np.where(held, losses, 0)


def training_losses(population: Population, clients: Index, model: Tensor) -> NDArray[np.float64]:
    """Score one model on all training rows of each of these clients."""
    starts = np.zeros_like(clients)
    return losses_on(population, clients, side=TRAIN, models=model[None], starts=starts)
