"""The batches of one lane, or of a stack of lanes, on the training device."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fedpareto.core.seeds import generator
from fedpareto.data.rows import Labelled, Store

from .lanes import Lane
from .runtime import ModelRuntime


@dataclass(frozen=True)
class Piece:
    """Some of a step's rows, lane after lane.

    A row's loss counts `share` times or, where labels are missing or lanes are padded, by its
    entry in `weights`, so that each lane's total is a mean over its own labelled rows. `mask`
    is the dropout of a built-in model, by lane, row and unit.
    """

    batch: Any
    shape: tuple[int, ...]
    share: float
    weights: dict[str, Tensor]
    mask: Tensor | None


class BatchLoader:
    """Gathers each step's rows for some lanes, padding the shorter batches.

    With `as_one`, each lane has one objective, and its labels pass for the first lane's.
    """

    def __init__(
        self, runtime: ModelRuntime, lanes: Sequence[Lane], *, as_one: bool = False
    ) -> None:
        self._runtime = runtime
        self.recipe = recipe = lanes[0].recipe
        steps = max(len(lane.batches) for lane in lanes)
        self.width = width = max(lane.batches.shape[1] for lane in lanes)
        most = runtime.gradient_rows(lanes[0].rows.store) if recipe.full_batch else width
        self.piece_count = -(-width // most)

        index = np.empty((steps, len(lanes), width), np.int64)
        padded = any(lane.batches.shape[1] < width for lane in lanes)
        uneven = [
            name
            for name in recipe.objectives
            if padded or (not as_one and any(name in lane.rows.gaps for lane in lanes))
        ]
        counted = {name: np.zeros(index.shape, np.float32) for name in uneven}
        for at, lane in enumerate(lanes):
            size = lane.batches.shape[1]
            index[:, at, :size] = lane.rows.index[lane.batches]
            if size < width:
                index[:, at, size:] = lane.rows.index[0]
            for name, flags in counted.items():
                known = None if as_one else lane.rows.gaps.get(name)
                flags[:, at, :size] = 1 if known is None else known[lane.batches]
        self._weights = {
            name: runtime.to_device(torch.from_numpy(flags / flags.sum(2, keepdims=True).clip(1)))
            for name, flags in counted.items()
        }
        self._labels = {}
        if as_one:
            columns = [
                lane.rows.labels(*lane.recipe.objectives)[index[:, at]]
                for at, lane in enumerate(lanes)
            ]
            self._labels[recipe.objectives[0]] = runtime.to_device(
                torch.from_numpy(np.stack(columns, 1))
            )
        # Neighbours that share a store are gathered from it in one call.
        self._runs: list[tuple[Store, Tensor]] = []
        start = 0
        for store, run in itertools.groupby(lane.rows.store for lane in lanes):
            stop = start + len(list(run))
            self._runs.append(runtime.resident(store, torch.from_numpy(index[:, start:stop])))
            start = stop
        self._shape = index.shape[:2]
        # A step of size 0 only measures, so it drops nothing.
        self._dropout = runtime.job.model.drops if recipe.lr else 0.0
        self._streams = [
            (generator(*lane.seed, "dropout"), lane.batches.shape[1])
            for lane in (lanes if self._dropout else ())
        ]

    def pieces(self, step: int) -> Iterator[Piece]:
        step %= self._shape[0]
        edges = [self.width * at // self.piece_count for at in range(self.piece_count + 1)]
        for start, stop in itertools.pairwise(edges):
            parts = [(store, index[step, :, start:stop].flatten()) for store, index in self._runs]
            if self._labels:
                inputs = [cast(Labelled, store).x.index_select(0, rows) for store, rows in parts]
                labels = {s: y[step, :, start:stop].flatten() for s, y in self._labels.items()}
                batch = torch.cat(inputs) if inputs[1:] else inputs[0], labels
            else:
                first, *rest = (store.take(rows) for store, rows in parts)
                batch = tree_map(lambda *leaves: torch.cat(leaves), first, *rest) if rest else first
            weights = {
                name: counted[step, :, start:stop] for name, counted in self._weights.items()
            }
            shape = (self._shape[1], stop - start)
            yield Piece(
                self._runtime.to_device(batch),
                shape,
                1 / self.width,
                weights,
                self._mask(start, stop),
            )

    def _mask(self, start: int, stop: int) -> Tensor | None:
        """Each lane draws for its own rows from its own stream, so a stack changes no mask."""
        if not self._dropout:
            return None
        draws = np.zeros((len(self._streams), stop - start, self._runtime.head_width), np.float32)
        for lane_draws, (rng, size) in zip(draws, self._streams, strict=True):
            rng.random(dtype=np.float32, out=lane_draws[: max(size - start, 0)])
        kept = (draws >= self._dropout) * np.float32(1 / (1 - self._dropout))
        return self._runtime.to_device(torch.from_numpy(kept))
