"""Each row's own loss and gradient. The model sees one row at a time, so none can sway another."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import grad

from fedpareto.core.layout import ModelState, tensors_of
from fedpareto.core.torch_private import tree_map_only
from fedpareto.data.rows import Index, Store
from fedpareto.objectives.losses import ROW_LOSSES, prediction_of
from fedpareto.training.engine.runtime import ModelRuntime, Replica
from fedpareto.training.engine.stacking import with_parameters
from fedpareto.training.failures import failing_here
from fedpareto.training.models.writes import WriteWatch, frozen_parameters

from .class_weights import ClassWeights
from .made_up import ROWS, row_of
from .units import Units, clipped_sum

log = logging.getLogger(__name__)

Weights = Mapping[str, float]


class Batch(NamedTuple):
    """Some rows as the user's code gets them, and their labels of the built-in objectives."""

    items: Any
    labels: dict[str, Tensor]


def watch_state(replica: Replica) -> WriteWatch:
    """Watch all of a model's stored tensors, through which one row could reach the next."""
    saved = set(tensors_of(replica.module))

    def tensors() -> dict[str, Tensor]:
        named = replica.module.named_parameters()
        trained: dict[str, Tensor] = {name: p for name, p in named if p.requires_grad}
        buffers = {name: b for name, b in replica.module.named_buffers() if name in saved}
        return trained | frozen_parameters(replica.module) | buffers

    return WriteWatch(tensors)


class PerRow:
    """Works on any model: with `torch.vmap` if it `stacks`, and else in a loop.

    Whatever the user's model writes to its tensors is undone before it sees the next row.
    """

    def __init__(
        self, runtime: ModelRuntime, store: Store, initial: ModelState, *, stacks: bool = False
    ) -> None:
        self.runtime = runtime
        self.store = store
        self.segment = runtime.layout.parameters
        self._buffers = initial.buffers
        self._stacks = stacks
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
        return self.runtime.to_device(Batch(store.take(at), labels))

    def reach(self, made_up: Batch, objective: str) -> list[int]:
        """List the parameters that an objective's loss depends on."""
        found = self._by_tensor(made_up, {objective: 1.0})
        return [at for at, gradient in enumerate(found) if gradient is not None]

    def can_stack(self, made_up: Batch, weights: Weights) -> bool:
        """Whether `torch.vmap` gives the gradients that the loop does."""
        expected = torch.stack([self._gradient(row_of(made_up, at), weights) for at in range(ROWS)])
        try:
            with warnings.catch_warnings(action="ignore"):  # of a rule that vmap lacks
                found = self._stacked_gradients(made_up, weights)
                self.load(self._parameters, training=True)
                self._stacked_gradients(made_up, weights)
        except Exception:  # vmap has no rule for what the model does, whatever it raises
            return False
        return bool((found - expected).norm() <= 1e-3 * expected.norm())

    def gradients(self, index: Index, weights: Weights) -> Tensor:
        """Return each row's gradient of Σ w_s f_s, as a row of the result."""
        blank = torch.zeros(self.segment.size, device=self.runtime.device)
        return self._for_each(
            index,
            lambda batch: self._stacked_gradients(batch, weights),
            lambda row: self._gradient(row, weights),
            blank,
        )

    def clipped_sum(
        self, units: Units, weights: Weights, factors: Sequence[float], bound: float
    ) -> Tensor:
        """Sum the units' gradients, each scaled by a factor for each tensor and then clipped."""
        total = torch.zeros(self.segment.size, dtype=torch.float64, device=self.runtime.device)
        scale = total.new_tensor(np.repeat(factors, self.segment.sizes))
        for vectors in units.means(lambda index: self.gradients(index, weights), len(total)):
            total += clipped_sum(vectors.mul_(scale), bound)
        return total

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
        return self._for_each(index, lambda batch: self._over_rows(outcome, batch), outcome, blank)

    def losses(self, objective: str, output: Any, batch: Batch) -> Tensor:
        """Return each row's loss, or an own objective's mean. Without a label, it is 0."""
        if own := self.runtime.custom.get(objective):
            loss: Tensor = own.loss(output, batch.items).reshape(1)
            return loss.where(~loss.isnan(), 0)
        prediction = prediction_of(output, objective)
        label = batch.labels[objective].to(prediction.dtype)
        losses = ROW_LOSSES[self.runtime.task.specs[objective].kind](prediction, label.nan_to_num())
        return losses.mul(~label.isnan())

    def dropout_mask(self, rows: int) -> Tensor | None:
        runtime = self.runtime
        if not (self._training and (drops := runtime.job.model.drops)):
            return None
        return (torch.rand(rows, runtime.head_width, device=runtime.device) >= drops) / (1 - drops)

    def _for_each(
        self,
        index: Index,
        stacked: Callable[[Any], Tensor],
        single: Callable[[Any], Tensor],
        blank: Tensor,
    ) -> Tensor:
        """A row on which the model or the loss fails is `blank`, so that no error tells of it."""
        with ClassWeights() if self.runtime.has_users_code else nullcontext():
            if self._stacks:
                together = None
                with suppress(Exception):  # the loop finds the row
                    together = stacked(self.batch(index))
                if not self._undo_writes() and together is not None:
                    return together
            found = [blank] * len(index)
            for at, row in enumerate(index[:, None]):
                with failing_here("The work on one row", noisy=True):
                    found[at] = single(self.batch(row))
                self._undo_writes()
        return torch.stack(found)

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
        return model(*args, **kwargs, **({} if mask is None else {"mask": mask}))

    def _total(self, model: Callable[..., Any], batch: Batch, weights: Weights) -> Tensor:
        output = self._output(model, batch, list(weights))
        return torch.stack(
            [w * self.losses(s, output, batch).mean() for s, w in weights.items()]
        ).sum()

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

    def _stacked_gradients(self, batch: Batch, weights: Weights) -> Tensor:
        replica = self.runtime.replica
        named = zip(self.segment.slots, replica.parameters, strict=True)
        parameters = {slot.name: tensor.detach() for slot, tensor in named}

        def total(values: dict[str, Tensor], row: Batch) -> Tensor:
            return self._total(with_parameters(replica.module, values), row, weights)

        def gradient(row: Batch) -> Tensor:
            return torch.cat([part.flatten() for part in grad(total)(parameters, row).values()])

        return self._over_rows(gradient, batch)

    def _over_rows(self, function: Callable[[Any], Tensor], batch: Batch) -> Tensor:
        """Call a function on each row of a batch, as a batch of its own."""
        rows = tree_map_only(Tensor, lambda tensor: tensor.unsqueeze(1), batch)
        most = self.runtime.gradient_rows(self.store)
        found: Tensor = torch.vmap(function, randomness="different", chunk_size=most)(rows)
        return found
