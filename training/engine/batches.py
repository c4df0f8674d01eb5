"""The batches of a stack of lanes, on the training device."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpareto.core.seeds import generator
from fedpareto.core.torch_private import tree_map
from fedpareto.data.rows import Index

from .runtime import ModelRuntime
from .stack import Stack


@dataclass(frozen=True)
class Piece:
    """Some of a step's rows, lane after lane.

    A row counts `share` times in an own loss, and by its entry in `weights` in a built-in one,
    whose `labels` have 0 for a missing one. `mask` is the dropout of a built-in model, by lane,
    row and unit.
    """

    batch: Any
    shape: tuple[int, ...]
    share: float
    labels: dict[str, Tensor]
    weights: dict[str, Tensor]
    mask: Tensor | None

    def by_lane(self) -> "Piece":
        """Give each tensor of the batch an axis of lanes, and then one of rows."""
        batch = tree_map(lambda tensor: tensor.unflatten(0, self.shape), self.batch)
        return replace(self, batch=batch)


class BatchLoader:
    """Gathers each step's rows for a stack. A large full batch comes in several `spans`."""

    def __init__(self, runtime: ModelRuntime, stack: Stack) -> None:
        self._runtime = runtime
        self._stack = stack
        self.recipe = recipe = stack.recipe
        self.width = width = stack.batches.shape[2]
        most = runtime.gradient_rows(stack.stores[0][0]) if recipe.full_batch else width
        count = -(-width // most)
        edges = [width * at // count for at in range(count + 1)]
        self.spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        ends = itertools.pairwise(itertools.accumulate((n for _, n in stack.stores), initial=0))
        self._lanes = list(itertools.starmap(slice, ends))
        self._runs = [
            runtime.resident(store, torch.from_numpy(stack.batches[:, lanes]))
            for (store, _), lanes in zip(stack.stores, self._lanes, strict=True)
        ]
        # A step of size 0 only measures, so it drops nothing.
        self._dropout = runtime.job.model.drops if recipe.lr else 0.0
        self._streams = [generator(*seed, "dropout") for seed in stack.seeds if self._dropout]

    def pieces(self, step: int) -> Iterator[Piece]:
        step %= len(self._stack.batches)
        labels, weights = self._labels_and_weights
        for span in self.spans:
            first, *rest = (store.take(rows[step, :, span].flatten()) for store, rows in self._runs)
            batch = tree_map(lambda *leaves: torch.cat(leaves), first, *rest) if rest else first
            yield Piece(
                batch=self._runtime.to_device(batch),
                shape=(len(self._stack), span.stop - span.start),
                share=1 / self.width,
                labels={name: own[step, :, span] for name, own in labels.items()},
                weights={name: own[step, :, span] for name, own in weights.items()},
                mask=self.mask(span),
            )

    def inputs(self, step: int, span: slice) -> Tensor:
        """Return a built-in model's inputs, by lane and row."""
        step %= len(self._stack.batches)
        parts = [store.inputs(rows[step, :, span].flatten()) for store, rows in self._runs]
        return self._flat(parts).view(len(self._stack), span.stop - span.start, -1)

    def distinct_inputs(self, span: slice) -> tuple[Tensor, Tensor]:
        """Return the first step's inputs, each once, and their places by lane and row."""
        parts, places, count = [], [], 0
        for (store, _), lanes in zip(self._stack.stores, self._lanes, strict=True):
            batches = self._stack.batches[0, lanes, span]
            rows, inverse = np.unique(batches, return_inverse=True)
            resident, index = self._runtime.resident(store, torch.from_numpy(rows))
            parts.append(resident.inputs(index))
            places.append(inverse.reshape(batches.shape) + count)
            count += len(rows)
        return self._flat(parts), self._runtime.to_device(torch.from_numpy(np.concatenate(places)))

    def labels(
        self, objectives: Sequence[str], chosen: Index, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return labels and their weights, by step, lane, row and that lane's `chosen` objective.

        The weights make a mean over a lane's own labelled rows. A missing label is given as 0.
        """
        stack, parts = self._stack, []
        for (store, _), lanes in zip(stack.stores, self._lanes, strict=True):
            columns = np.array([store.names.index(name) for name in objectives])[chosen[lanes]]
            parts.append(store.y.numpy()[stack.batches[:, lanes, :, None], columns[:, None]])
        labels = np.concatenate(parts, 1)
        counted = ~np.isnan(labels) & (np.arange(self.width) < stack.sizes[:, None])[..., None]
        weights = counted / np.maximum(counted.sum(2, keepdims=True), 1)
        labels[~counted] = 0
        found = torch.from_numpy(labels), torch.from_numpy(weights)
        return self._runtime.to_device((found[0].to(dtype), found[1].to(dtype)))

    def mask(self, span: slice) -> Tensor | None:
        """Each lane draws for its own rows from its own stream, so a stack changes no mask."""
        if not self._dropout:
            return None
        shape = len(self._streams), span.stop - span.start, self._runtime.head_width
        draws = np.zeros(shape, np.float32)
        for lane, rng, size in zip(draws, self._streams, self._stack.sizes, strict=True):
            rng.random(dtype=np.float32, out=lane[: max(size - span.start, 0)])
        kept = (draws >= self._dropout) * np.float32(1 / (1 - self._dropout))
        return self._runtime.to_device(torch.from_numpy(kept))

    @cached_property
    def _labels_and_weights(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        if not (names := [s for s in self.recipe.objectives if s not in self._runtime.custom]):
            return {}, {}
        every = np.tile(np.arange(len(names)), (len(self._stack), 1))
        labels, weights = self.labels(names, every, self._runtime.layout.parameters.dtype)
        by_name = dict(zip(names, labels.unbind(3), strict=True))
        return by_name, dict(zip(names, weights.unbind(3), strict=True))

    def _flat(self, parts: list[Tensor]) -> Tensor:
        x = self._runtime.to_device(torch.cat(parts) if parts[1:] else parts[0])
        return x.flatten(1).to(self._runtime.layout.parameters.dtype)
