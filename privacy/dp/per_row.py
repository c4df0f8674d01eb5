"""Each row's own loss and gradient. The model sees one row at a time, so none can sway another."""

import logging
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.func import grad

from fedpareto.core.layout import ModelState
from fedpareto.core.torch_private import tree_map_only
from fedpareto.data.rows import Index, Store
from fedpareto.objectives.losses import ROW_LOSSES, prediction_of
from fedpareto.training.engine.runtime import ModelRuntime, Replica
from fedpareto.training.engine.stacking import with_parameters
from fedpareto.training.failures import failing_here
from fedpareto.training.models.writes import WriteWatch, frozen_parameters

from .alike import only_alike
from .clipping import ClippedSum, without_nan_rows
from .made_up import ROWS, row_of
from .row_gradients import Explicit, Gradients, RowGradients, numbers_in, sum_by_tensor
from .single_row import SingleRow
from .units import Units

log = logging.getLogger(__name__)

T = TypeVar("T")
Weights = Mapping[str, float]
STACK_NUMBERS = 2**23
"""The gradients of the rows that are stacked hold at most so many numbers."""
SMALL_MODEL = 2**14
"""Up to so many parameters, whole gradients cost less than a pass for each size of unit."""


class Batch(NamedTuple):
    """Some rows as the user's code gets them, and their labels of the built-in objectives."""

    items: Any
    labels: dict[str, Tensor]


def watch_state(replica: Replica) -> WriteWatch:
    """Watch all of a model's parameters and buffers, through which one row could reach the next."""

    def tensors() -> dict[str, Tensor]:
        named = dict(replica.module.named_parameters())
        watched: dict[str, Tensor] = {name: p for name, p in named.items() if p.requires_grad}
        if len(watched) < len(named):
            watched |= frozen_parameters(replica.module)
        return watched | dict(replica.module.named_buffers())

    return WriteWatch(tensors, no_more=True)


def _without_nan(
    gradients_of: Callable[[Index, Weights], Tensor], index: Index, weights: Weights
) -> Tensor:
    """Return each row's gradient, without the objectives in which it is NaN.

    A mean over no labels is 0/0, whose gradient is NaN even at weight 0. So such rows are taken
    again, for each objective apart.
    """
    found = gradients_of(index, weights)
    spoilt = found.isnan().any(1)
    if spoilt.any():
        found[spoilt] = 0
        for name, weight in weights.items() if len(weights) > 1 else ():
            own = gradients_of(index[spoilt.cpu().numpy()], {name: weight})
            found[spoilt] += own.masked_fill(own.isnan().any(1, keepdim=True), 0)
    return found


def _generator_states() -> tuple[object, ...]:
    """Return where the global generators of Python and numpy stand."""
    return random.getstate(), repr(np.random.get_state(legacy=False))


class PerRow:
    """Works on any model: in a loop, or with `torch.vmap` if a trial has given its `row_numbers`.

    Whatever the user's model writes to its tensors is undone before it sees the next row. Ways to a
    gradient differ where numbers overflow, so only a unit's own rows decide which way it takes.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        store: Store,
        initial: ModelState,
        *,
        row_numbers: int | None = None,
    ) -> None:
        self.runtime = runtime
        self.store = store
        self.segment = runtime.layout.parameters
        self._buffers = initial.buffers
        self._row_numbers = row_numbers
        self._has_logged_a_write = False
        self.load(initial.parameters, training=False)

    def load(self, parameters: Tensor, *, training: bool) -> None:
        """Go on from this model. Its buffers are the initial ones, since none may learn."""
        self._parameters = parameters
        self._training = training
        replica = self.runtime.load(parameters, self._buffers, training=training)
        is_own = self.runtime.job.model.factory is not None
        self._watch = watch_state(replica) if is_own else WriteWatch(dict)

    def batch(self, index: Index) -> Batch:
        store, at = self.runtime.resident(self.store, torch.from_numpy(index))
        labels = dict(zip(store.names, store.y[at].unbind(1), strict=True)) if store.names else {}
        return self.runtime.to_device(Batch(only_alike(store).take(at), labels))

    def reach(self, made_up: Batch, objective: str) -> list[int]:
        """List the parameters that an objective's loss depends on."""
        found = self._by_tensor(made_up, {objective: 1.0})
        return [at for at, gradient in enumerate(found) if gradient is not None]

    def try_stacking(self, made_up: Batch, weights: Weights) -> int | None:
        """Return the numbers that a row takes, if stacked rows get the loop's gradients.

        Only torch's random draws differ between stacked rows. Any other would be shared, and one
        row could then change which of the others share it.
        """

        def looped(rows: Index, weights: Weights) -> Tensor:
            return torch.stack(
                [self._gradient(row_of(made_up, at), weights) for at in rows.tolist()]
            )

        def stacked(rows: Index, weights: Weights) -> Tensor:
            return self._flat(self._stacked_gradients(made_up, weights), ROWS)[rows.tolist()]

        expected = _without_nan(looped, np.arange(ROWS), weights)
        generators = _generator_states()
        try:
            with warnings.catch_warnings(action="ignore"):  # of a rule that vmap lacks
                found = _without_nan(stacked, np.arange(ROWS), weights)
                self.load(self._parameters, training=True)
                numbers = numbers_in(self._stacked_gradients(made_up, weights))
                if self._watch.first_changed() or _generator_states() != generators:
                    return None
        except Exception:  # vmap has no rule for what the model does, whatever it raises
            return None
        finally:
            self.runtime.forget_replicas()  # vmap may have left one of its own tensors in a buffer
        if (found - expected).norm() <= 1e-3 * expected.norm():
            return max(numbers // ROWS, 1)
        return None

    def gradients(self, index: Index, weights: Weights) -> Tensor:
        """Return each row's gradient of Σ w_s f_s, as a row of the result."""
        return _without_nan(self._gradients, index, weights)

    def _gradients(self, index: Index, weights: Weights) -> Tensor:
        blank = torch.zeros(self.segment.size, device=self.runtime.device)

        def stacked(rows: Index) -> Tensor:
            return self._flat(self._stacked_gradients(self.batch(rows), weights), len(rows))

        single = partial(self._gradient, weights=weights)
        return self._for_each(index, stacked, single, blank)

    def clipped_sum(
        self, units: Units, weights: Weights, factors: Sequence[float], bound: float
    ) -> Tensor:
        """Sum the units' gradients, each scaled by a factor for each tensor and then clipped."""
        total = ClippedSum(self.segment, factors=factors, bound=bound, device=self.runtime.device)
        is_small = self.segment.size <= SMALL_MODEL
        if self._row_numbers is None or (is_small and self.runtime.job.data.group):
            self._add_whole(total, units, weights)
            return total.total
        most_rows = self._stack_rows()
        fits = units.sizes <= most_rows
        for piece in units.where(fits).by_size().pieces(most_rows):
            self._add_stacked(total, piece, weights)
        if not fits.all():
            self._add_whole(total, units.where(~fits), weights)
        return total.total

    def _stack_rows(self) -> int:
        """Return how many rows go through the model at once."""
        if self._row_numbers is None:
            return 1
        most = max(STACK_NUMBERS // self._row_numbers, 1)
        return min(most, self.runtime.gradient_rows(self.store))

    def _add_whole(self, total: ClippedSum, units: Units, weights: Weights) -> None:
        """Add units by way of each row's whole gradient."""
        for means in units.means(lambda index: self.gradients(index, weights), self.segment.size):
            total.add_means(means)

    def _add_stacked(
        self, total: ClippedSum, units: Units, weights: Weights, *, apart: bool = False
    ) -> None:
        """Add units tensor by tensor. Those that are not finite are taken again, `apart`."""
        gradients_of = self._gradients_apart if apart else self._stacked_gradients
        gradients = self._attempt(lambda: gradients_of(self.batch(units.index), weights))
        if gradients is not None:
            left_out = total.add(gradients, units)
            if len(left_out.index) and not apart:
                self._add_stacked(total, left_out, weights, apart=True)
        elif len(units.sizes) > 1:
            for piece in units.pieces(len(units.index) // 2):
                self._add_stacked(total, piece, weights, apart=apart)
        else:
            self._add_whole(total, units, weights)

    def _gradients_apart(self, batch: Batch, weights: Weights) -> Gradients:
        """Take each objective by itself, and leave it out for the rows in which it is NaN."""
        terms: dict[int, list[RowGradients]] = defaultdict(list)
        for name, weight in weights.items():
            inputs = tree_map_only(Tensor, torch.clone, batch)  # the model may write to them
            gradients = self._stacked_gradients(inputs, {name: weight})
            for at, gradient in without_nan_rows(gradients).items():
                terms[at].append(gradient)
        return sum_by_tensor(terms)

    @torch.no_grad()
    def outcomes(self, index: Index, objective: str) -> Tensor:
        """Return each row's loss and, for a built-in objective, its outputs after it."""

        def outcome(row: Batch) -> Tensor:
            output = self._output(self.runtime.replica.module, row, [objective])
            loss = self.losses(objective, output, row)[:, None]
            if objective in self.runtime.custom:
                return loss[0]
            return torch.cat([loss, prediction_of(output, objective)], 1)[0]

        outputs = self.runtime.task.specs[objective].outputs * (
            objective not in self.runtime.custom
        )
        blank = torch.full((1 + outputs,), torch.nan, device=self.runtime.device)
        return self._for_each(
            index, lambda rows: self._over_rows(outcome, self.batch(rows)), outcome, blank
        )

    def losses(self, objective: str, output: Any, batch: Batch) -> Tensor:
        """Return each row's loss, or an own objective's mean. Without a label, it is 0."""
        if objective in self.runtime.custom:
            return self._own_loss(objective, output, batch).reshape(1)
        prediction = prediction_of(output, objective)
        label = batch.labels[objective].to(prediction.dtype)
        losses = ROW_LOSSES[self.runtime.task.specs[objective].kind](prediction, label.nan_to_num())
        return losses.mul(~label.isnan())

    def _own_loss(self, objective: str, output: Any, batch: Batch) -> Tensor:
        with SingleRow():
            loss: Tensor = self.runtime.custom[objective].loss(output, batch.items)
        return loss.masked_fill(loss.isnan(), 0)

    def dropout_mask(self, rows: int) -> Tensor | None:
        runtime = self.runtime
        if not (self._training and (drops := runtime.job.model.drops)):
            return None
        return (torch.rand(rows, runtime.head_width, device=runtime.device) >= drops) / (1 - drops)

    def _for_each(
        self,
        index: Index,
        stacked: Callable[[Index], Tensor],
        single: Callable[[Batch], Tensor],
        blank: Tensor,
    ) -> Tensor:
        """A row on which the model or the loss fails is `blank`, so that no error tells of it."""
        if self._row_numbers is not None:
            if len(index) <= self._stack_rows():
                together = self._attempt(lambda: stacked(index))
                if together is not None:
                    return together
            if len(index) > 1:
                halves = np.array_split(index, 2)
                return torch.cat([self._for_each(half, stacked, single, blank) for half in halves])
        found = [blank] * len(index)
        for at, row in enumerate(index[:, None]):
            with failing_here("The work on one row", noisy=True):
                found[at] = single(self.batch(row))
            self._undo_writes()
        return torch.stack(found)

    def _attempt(self, work: Callable[[], T]) -> T | None:
        """Return the result of work on stacked rows, unless it fails or changes the model."""
        result = None
        with suppress(Exception):  # the caller finds the row
            result = work()
        if self._undo_writes():
            return None
        return result

    def _undo_writes(self) -> bool:
        """Go on with a fresh copy of the model if it has changed itself, and say whether it has."""
        name = self._watch.first_changed()
        if name is None:
            return False
        if not self._has_logged_a_write:
            log.error("The model changes %s. That is undone, and the server is not told.", name)
        self._has_logged_a_write = True
        self.runtime.forget_replicas()
        self.load(self._parameters, training=self._training)
        return True

    def _output(self, model: Callable[..., Any], batch: Batch, objectives: Sequence[str]) -> Any:
        args, kwargs = self.runtime.call(batch.items, objectives)
        mask = self.dropout_mask(1)
        if mask is not None:
            kwargs = {**kwargs, "mask": mask}
        if not self.runtime.has_users_code:
            return model(*args, **kwargs)
        with SingleRow():  # a model may work out its own loss
            return model(*args, **kwargs)

    def _total(self, model: Callable[..., Any], batch: Batch, weights: Weights) -> Tensor:
        return self._weighted_loss(self._output(model, batch, list(weights)), batch, weights)

    def _weighted_loss(self, output: Any, batch: Batch, weights: Weights) -> Tensor:
        terms = []
        for name, weight in weights.items():
            if name in self.runtime.custom:
                loss = self._own_loss(name, output, batch)
            else:
                loss = self.losses(name, output, batch).mean()
            terms.append(weight * loss)
        return reduce(torch.add, terms).reshape(())

    def _by_tensor(self, batch: Batch, weights: Weights) -> Sequence[Tensor | None]:
        replica = self.runtime.load(None, self._buffers, training=self._training)
        if not (total := self._total(replica.module, batch, weights)).requires_grad:
            return [None] * len(replica.parameters)
        return torch.autograd.grad(total, replica.parameters, allow_unused=True)

    def _gradient(self, row: Batch, weights: Weights) -> Tensor:
        pairs = zip(self._by_tensor(row, weights), self.runtime.replica.parameters, strict=True)
        return torch.cat(
            [(torch.zeros_like(v) if g is None else g.to_dense()).flatten() for g, v in pairs]
        )

    def _stacked_gradients(self, batch: Batch, weights: Weights) -> Gradients:
        replica = self.runtime.replica
        named = zip(self.segment.slots, replica.parameters, strict=True)
        parameters = {slot.name: tensor.detach() for slot, tensor in named}

        def total(values: dict[str, Tensor], row: Batch) -> Tensor:
            return self._total(with_parameters(replica.module, values), row, weights)

        def gradient(row: Batch) -> list[Tensor]:
            return [part.flatten() for part in grad(total)(parameters, row).values()]

        return dict(enumerate(map(Explicit, self._over_rows(gradient, batch))))

    def _flat(self, gradients: Gradients, rows: int) -> Tensor:
        """Return the whole gradients, with the shape (rows, parameters)."""
        segment = self.segment
        vectors = torch.zeros(rows, segment.size, dtype=segment.dtype, device=self.runtime.device)
        parts = vectors.split_with_sizes(segment.sizes, 1)
        for at, gradient in gradients.items():
            parts[at].copy_(gradient.explicit())
        return vectors

    def _over_rows(self, function: Callable[[Batch], T], batch: Batch) -> T:
        """Call a function on each row of a batch, as a batch of its own."""
        rows = tree_map_only(Tensor, lambda tensor: tensor.unsqueeze(1), batch)
        found: T = torch.vmap(function, randomness="different")(rows)
        return found
