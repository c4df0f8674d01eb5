"""A stack of a dense model's lanes, which may each train other objectives."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.data.rows import Index

from .batches import BatchLoader
from .dense import Heads, linear
from .descent import descend
from .lanes import Mixture
from .outer import Gradients, Outer, add_scaled, scaled
from .runtime import ModelRuntime
from .stack import Stack, Trained


class DenseStack:
    """Trains or measures a stack. A lane that sums one objective's gradients holds only its head.

    Any other lane holds all heads, and those of the objectives that it lacks count for nothing.
    """

    stacked = True
    loss: Tensor | float = 0.0

    def __init__(self, runtime: ModelRuntime, stack: Stack) -> None:
        assert runtime.dense is not None
        self._runtime, self._model, self._stack = runtime, runtime.dense, stack
        self._loader = BatchLoader(runtime, stack)
        self._dtype = runtime.layout.parameters.dtype
        model = self._model
        if stack.recipe.sum_gradients:
            heads = np.array([[model.objectives.index(r.objectives[0])] for r in stack.recipes])
            self._heads, self._places = heads[stack.follows], model.places(heads)[stack.follows]
            self._held = Heads([model.specs[heads[0, 0]]])
        else:
            self._heads = np.arange(len(model.specs))[None].repeat(len(stack), 0)
            self._places, self._held = model.all_places, model.all_heads
        self._first = torch.zeros((), dtype=self._dtype, device=runtime.device)

    @torch.inference_mode()
    def train(self) -> Trained:
        stack, model, recipe = self._stack, self._model, self._stack.recipe
        tensors = self._tensors
        shares_start = recipe.sum_gradients and model.trunk and not np.ptp(stack.starts)
        if shares_start and self._runtime.stepping.is_plain:
            first = tensors[0][0]  # held by columns, it takes its products more quickly
            tensors[0] = first.T.contiguous().repeat(len(stack), 1, 1).mT
        totals = list(map(torch.zeros_like, tensors)) if recipe.sum_gradients else None
        descend(
            tensors,
            self,
            recipe=recipe._replace(mixture=self._mixture),
            stepping=self._runtime.stepping,
            corrections=stack.corrections(self._as_layers),
            totals=totals,
        )
        *trunk, weight, bias = (tensor.flatten(1) for tensor in totals or tensors)
        heads = bias.new_zeros(len(stack), stack.models.shape[1] - model.heads_start)
        places = self._runtime.to_device(torch.from_numpy(self._places))
        heads.scatter_(1, places.expand(len(stack), -1), torch.cat([weight, bias], 1))
        return Trained([*trunk, heads], self._by_objective(self._first))

    def gradients(self, targets: Index, weights: NDArray[np.float64], count: int) -> Trained:
        """Take one gradient of each lane at their common model, from a single forward pass.

        Each is added, by its weight, to the one of `count` vectors that its target names. The
        lanes of one target have the same objective.
        """
        stack, model, runtime = self._stack, self._model, self._runtime
        x = runtime.to_device(stack.models[stack.starts[0]][None])
        trunk, start = self._trunk(x), model.heads_start
        heads = model.as_layer(x[0, start:][runtime.to_device(torch.from_numpy(self._places))])
        labels, counted = self._loader.labels(*self._labelled, self._dtype)
        vectors, losses = x.new_zeros(count, x.shape[1]), x.new_zeros(())
        for span in self._loader.spans:
            inputs, places = self._loader.distinct_inputs(span)
            trace, rows = model.features(trunk, inputs[None], None), counted[0, :, span]
            outputs = linear(trace.inputs[-1][0][places], *heads)
            weighted = rows * self._tensor(weights)[:, None, None]
            slopes = self._held.slopes(outputs, labels[0, :, span], weighted)
            losses = losses + (self._held.losses(outputs, labels[0, :, span]) * rows).sum(1)
            for target in np.unique(targets).tolist():
                lanes = np.flatnonzero(targets == target)
                head, first = [t[lanes[0]][None] for t in heads], start + self._places[lanes[0], 0]
                vector, chosen = vectors[target][None], runtime.to_device(torch.from_numpy(lanes))
                own = vector[:, first : first + self._places.shape[1]]
                totals = [*self._trunk(vector), *model.as_layer(own)]
                at = trace.rows(places[chosen].flatten())
                gradients = model.backward(trunk + head, at, slopes[chosen].flatten(0, 1)[None])
                decay = runtime.stepping.weight_decay * (span.start == 0) * weights[lanes].sum()
                for total, gradient, v in zip(totals, gradients, trunk + head, strict=True):
                    add_scaled(total, gradient, 1)
                    if decay:
                        total.add_(v, alpha=decay)
        return Trained([vectors], self._by_objective(losses))

    def losses(self) -> Tensor:
        """Return each lane's mean losses on its batch, worked out in float64."""
        labels, counted = self._loader.labels(*self._labelled, torch.float64)
        losses = labels.new_zeros(())
        for span in self._loader.spans:
            _, outputs = self._model.forward(self._tensors, self._loader.inputs(0, span), None)
            found = self._held.losses(outputs.double(), labels[0, :, span]) * counted[0, :, span]
            losses = losses + found.sum(1)
        return self._by_objective(losses)

    def __call__(self, step: int) -> Gradients:
        """Give `descend` a step's gradients."""
        labels, counted, weights = (tensor[step % len(tensor)] for tensor in self._labels)
        model, tensors, total = self._model, self._tensors, list[Outer | Tensor]()
        for span in self._loader.spans:
            x, mask = self._loader.inputs(step, span), self._loader.mask(span)
            trace, outputs = model.forward(tensors, x, mask)
            if not step:
                losses = self._held.losses(outputs, labels[:, span])
                self._first = self._first + (losses * counted[:, span]).sum(1)
            slopes = self._held.slopes(outputs, labels[:, span], weights[:, span])
            gradients = model.backward(tensors, trace, slopes)
            if total:
                pairs = zip(total, gradients, strict=True)
                gradients = [add_scaled(so_far.to_dense(), more, 1) for so_far, more in pairs]
            total = gradients
        return list(map(scaled, total, self._mixture.gradients)) if self._mixture else total

    @cached_property
    def _tensors(self) -> list[Tensor]:
        """Each lane's own parameters. A batched product is fast only into a contiguous tensor."""
        stack, model = self._stack, self._model
        trunk = [stack.copies(start, stop).view(-1, *shape) for start, stop, shape in model.trunk]
        places = torch.from_numpy(self._places).expand(len(stack), -1)
        heads = stack.copies(model.heads_start).gather(1, places)
        return self._runtime.to_device(trunk + model.as_layer(heads))

    @property
    def _labelled(self) -> tuple[list[str], Index]:
        if not self._stack.recipe.sum_gradients:
            return self._model.objectives, self._heads
        used, chosen = np.unique(self._heads, return_inverse=True)
        return [self._model.objectives[at] for at in used], chosen.reshape(self._heads.shape)

    @cached_property
    def _labels(self) -> tuple[Tensor, Tensor, Tensor]:
        """The labels, their weights in an objective's mean, and their weights in a lane's loss."""
        labels, counted = self._loader.labels(*self._labelled, self._dtype)
        if self._stack.recipe.sum_gradients:
            return labels, counted, counted
        shares = self._tensor(self._shares[self._stack.follows])
        return labels, counted, counted * shares[:, None]

    @cached_property
    def _shares(self) -> NDArray[np.float64]:
        """How much each objective counts in each recipe's loss."""
        names = self._model.objectives
        shares = np.zeros((len(self._stack.recipes), len(names)))
        for row, recipe in zip(shares, self._stack.recipes, strict=True):
            row[list(map(names.index, recipe.objectives))] = recipe.weights
        return shares

    @cached_property
    def _mixture(self) -> Mixture | None:
        """The recipes' factors, spread over the lanes and over the outputs of all heads."""
        recipes, depth = self._stack.recipes, len(self._model.trunk)
        decays = self._runtime.stepping.weight_decay and not recipes[0].sum_gradients
        if not (recipes[0].mixture or decays):
            return None
        factors = np.ones((3, len(recipes), depth + 2 * len(self._held.outputs)))
        for at, recipe in enumerate(recipes):
            factors[:, at] = recipe.mixture[1:] if recipe.mixture else 1
        factors[1, :, depth::2] *= self._shares != 0  # only what the loss reaches decays

        def spread(table: NDArray[np.float64]) -> tuple[Tensor | float, ...]:
            layers = [table[:, at, None] for at in range(0, depth, 2)]
            layers.append(table[:, depth::2].repeat(self._held.outputs, 1))
            spread: list[Tensor | float] = []
            for layer in layers:
                if (layer == layer[0, 0]).all():
                    spread += [float(layer[0, 0])] * 2
                else:
                    spread += (bias := self._tensor(layer[self._stack.follows]))[..., None], bias
            return tuple(spread)

        return Mixture((), *map(spread, factors))

    def _trunk(self, vectors: Tensor) -> list[Tensor]:
        return [vectors[:, at:stop].unflatten(1, shape) for at, stop, shape in self._model.trunk]

    def _as_layers(self, vectors: Tensor) -> list[Tensor]:
        """Lay whole vectors out as the tensors of lanes that hold all heads."""
        places = torch.from_numpy(self._model.all_places[0])
        heads = vectors[:, self._model.heads_start :][:, places]
        return self._runtime.to_device(self._trunk(vectors) + self._model.as_layer(heads))

    def _by_objective(self, losses: Tensor) -> Tensor:
        if not self._stack.recipe.sum_gradients:
            return losses
        heads = self._runtime.to_device(torch.from_numpy(self._heads))
        return losses.new_zeros(len(losses), len(self._model.specs)).scatter_(1, heads, losses)

    def _tensor(self, values: NDArray[np.float64]) -> Tensor:
        return self._runtime.to_device(torch.from_numpy(values).to(self._dtype))
