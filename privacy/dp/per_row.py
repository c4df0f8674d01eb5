"""Each row's own loss and gradient. The model sees one row at a time, so none can sway another."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import grad

from fedpareto.core.errors import DataError, UserError
from fedpareto.core.layout import ModelState
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.torch_private import is_batch_norm, tree_map_only
from fedpareto.data.rows import FromDataset, Index, Store
from fedpareto.objectives.losses import ROW_LOSSES, prediction_of
from fedpareto.training.engine.runtime import ModelRuntime
from fedpareto.training.engine.stacking import with_parameters
from fedpareto.training.failures import failing_here
from fedpareto.training.models.constants import is_unchanged

from .units import Units, clipped_sum

Weights = Mapping[str, float]
DUMMY_ROWS = 4


def may_be_ragged(job: ClientJob) -> bool:
    """Whether a user's items may differ in shape, so that any one's shape would tell of it."""
    own = job.data.collate is not None or job.local.batch_size == 1
    return job.data.source == "python" and own


class PerRow:
    """Works on any model: with `torch.vmap` where a trial shows that it can, and else in a loop.

    The trial runs on dummy rows, so that `reach` and any refusal say nothing of the real ones.
    No dummy can be made for ragged items. A real one is tried, and every parameter then counts as
    reached, since the parts that a real item reaches would tell of it. `at_site`, a failure on that
    item stays in the log, for the server chooses the weights on which it is tried.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        store: Store,
        initial: ModelState,
        objectives: Sequence[str],
        *,
        at_site: bool = False,
    ) -> None:
        self.runtime = runtime
        self.store = store
        self.segment = runtime.layout.parameters
        self._buffers = initial.buffers
        self._training = False
        self._stacks = False
        self._require_supported(objectives)
        self.load(initial.parameters, training=False)
        ragged = isinstance(store, FromDataset) and may_be_ragged(runtime.job)
        with torch_seeded("dummy"), torch.enable_grad():
            if ragged:
                self._try_real_item(initial, objectives, at_site)
                self.reach = {name: list(range(len(self.segment.slots))) for name in objectives}
                return
            dummy = tree_map_only(Tensor, _made_up, self.batch(np.zeros(DUMMY_ROWS, np.int64)))
            self.reach = self._try(initial, objectives, dummy)
            if objectives:
                self._require_independent_rows(objectives, dummy)
                self._stacks = self._can_stack(dict.fromkeys(objectives, 1.0), dummy)

    def _try(
        self, initial: ModelState, objectives: Sequence[str], batch: Any
    ) -> dict[str, list[int]]:
        """Return what each objective reaches, or raise if a step changes the model."""
        if objectives and self.runtime.job.model.factory is not None:
            self._require_still(initial, objectives, batch)
        return {name: self._reach(name, batch) for name in objectives}

    def _try_real_item(self, initial: ModelState, objectives: Sequence[str], at_site: bool) -> None:
        try:
            item = tree_map_only(Tensor, torch.clone, self.batch(np.zeros(1, np.int64)))
            self._try(initial, objectives, item)
        except Exception as error:
            refuses_the_model = isinstance(error, UserError) and not isinstance(error, DataError)
            with failing_here("The trial on one item", noisy=at_site and not refuses_the_model):
                raise

    def load(self, parameters: Tensor, *, training: bool) -> None:
        """Go on from this model. Its buffers are the initial ones, since none may learn."""
        self._training = training
        self.runtime.load(parameters, self._buffers, training=training)

    def batch(self, index: Index) -> Any:
        store, at = self.runtime.resident(self.store, torch.from_numpy(index))
        return self.runtime.to_device(store.take(at))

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

        def outcome(row: Any) -> Tensor:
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

    def losses(self, objective: str, output: Any, batch: Any) -> Tensor:
        """Return each row's loss, or an own objective's mean. Without a label, it is 0."""
        if own := self.runtime.custom.get(objective):
            loss: Tensor = own.loss(output, batch).reshape(1)
            return loss.where(~loss.isnan(), 0)
        prediction = prediction_of(output, objective)
        label = batch[1][objective].to(prediction.dtype)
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
        if self._stacks:
            with suppress(Exception):  # the loop finds the row
                return stacked(self.batch(index))
        found = [blank] * len(index)
        for at, row in enumerate(index[:, None]):
            with failing_here("The work on one row", noisy=True):
                found[at] = single(self.batch(row))
        return torch.stack(found)

    def _output(self, model: Callable[..., Any], batch: Any, objectives: Sequence[str]) -> Any:
        args, kwargs = self.runtime.call(batch, objectives)
        mask = self.dropout_mask(1)
        return model(*args, **kwargs, **({} if mask is None else {"mask": mask}))

    def _total(self, model: Callable[..., Any], batch: Any, weights: Weights) -> Tensor:
        output = self._output(model, batch, list(weights))
        return torch.stack(
            [w * self.losses(s, output, batch).mean() for s, w in weights.items()]
        ).sum()

    def _by_tensor(self, batch: Any, weights: Weights) -> Sequence[Tensor | None]:
        replica = self.runtime.load(None, self._buffers, training=self._training)
        if not (total := self._total(replica.module, batch, weights)).requires_grad:
            return [None] * len(replica.parameters)
        return torch.autograd.grad(total, replica.parameters, allow_unused=True)

    def _gradient(self, row: Any, weights: Weights) -> Tensor:
        pairs = zip(self._by_tensor(row, weights), self.runtime.replica.parameters, strict=True)
        return torch.cat(
            [(torch.zeros_like(v) if g is None else g.to_dense()).flatten() for g, v in pairs]
        )

    def _stacked_gradients(self, batch: Any, weights: Weights) -> Tensor:
        replica = self.runtime.replica
        named = zip(self.segment.slots, replica.parameters, strict=True)
        parameters = {slot.name: tensor.detach() for slot, tensor in named}

        def total(values: dict[str, Tensor], row: Any) -> Tensor:
            return self._total(with_parameters(replica.module, values), row, weights)

        def gradient(row: Any) -> Tensor:
            return torch.cat([part.flatten() for part in grad(total)(parameters, row).values()])

        return self._over_rows(gradient, batch)

    def _over_rows(self, function: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Call a function on each row of a batch, as a batch of its own."""
        rows = tree_map_only(Tensor, lambda tensor: tensor.unsqueeze(1), batch)
        most = self.runtime.gradient_rows(self.store)
        found: Tensor = torch.vmap(function, randomness="different", chunk_size=most)(rows)
        return found

    def _reach(self, objective: str, dummy: Any) -> list[int]:
        found = self._by_tensor(dummy, {objective: 1.0})
        return [at for at, gradient in enumerate(found) if gradient is not None]

    def _require_supported(self, objectives: Sequence[str]) -> None:
        runtime = self.runtime
        for name, part in runtime.load(None, self._buffers, training=True).module.named_modules():
            if is_batch_norm(part) and part.training:
                raise UserError(
                    f"The model's {name} is a BatchNorm, which mixes rows, so privacy.epsilon "
                    "cannot bound what one row does. Use GroupNorm or LayerNorm."
                )
        if not self.segment.uniform:
            raise UserError("privacy.epsilon needs parameters that are all float32 or all float64.")
        for name in objectives:
            if name in runtime.custom and runtime.custom[name].penalty:
                raise UserError(
                    f"privacy.epsilon does not take the penalty of {name}. Use local.weight_decay."
                )

    def _require_still(self, initial: ModelState, objectives: Sequence[str], dummy: Any) -> None:
        """Refuse a model that learns in its forward pass, where no clipping or noise reaches."""
        replica = self.runtime.load(initial.parameters, initial.buffers, training=True)
        before = {
            name: t.detach().clone() for name, t in (self._named() | replica.buffers()).items()
        }
        self._output(replica.module, dummy, objectives)
        for name, tensor in (self._named() | replica.buffers()).items():
            if not is_unchanged(before[name], tensor.detach()):
                raise UserError(
                    f"The model's forward pass changes {name}, and with privacy.epsilon only "
                    "clipped gradients may change a model. Put that layer in eval(), or use "
                    "one that keeps no state."
                )
        self.load(initial.parameters, training=False)

    @torch.no_grad()
    def _require_independent_rows(self, objectives: Sequence[str], dummy: Any) -> None:
        module = self.runtime.replica.module
        for name in objectives if self.runtime.has_users_code else ():
            together = self._total(module, dummy, {name: 1.0})
            by_row = torch.stack([self._total(module, row, {name: 1.0}) for row in _rows(dummy)])
            if (together - by_row.mean()).abs() > 1e-3 * by_row.abs().mean() + 1e-6:
                raise UserError(
                    f"The loss of {name} on a batch is not the mean of its rows' losses, so the "
                    "model or the loss couples rows, which privacy.epsilon does not allow. For "
                    'class weights, use reduction="none" and take the mean.'
                )

    def _can_stack(self, weights: Weights, dummy: Any) -> bool:
        expected = torch.stack([self._gradient(row, weights) for row in _rows(dummy)])
        try:
            found = self._stacked_gradients(dummy, weights)
            self.load(self.segment.pack(self._named()), training=True)
            self._stacked_gradients(dummy, weights)
        except Exception:  # vmap has no rule for what the model does, whatever it raises
            return False
        return bool((found - expected).norm() <= 1e-3 * expected.norm())

    def _named(self) -> dict[str, Tensor]:
        names = (slot.name for slot in self.segment.slots)
        return dict(zip(names, self.runtime.replica.parameters, strict=True))


def _rows(dummy: Any) -> list[Any]:
    picks = (operator.itemgetter(slice(at, at + 1)) for at in range(DUMMY_ROWS))
    return [tree_map_only(Tensor, pick, dummy) for pick in picks]


def _made_up(tensor: Tensor) -> Tensor:
    """Return what passes for inputs and for labels: random values below 1, or 0 and 1 in turn."""
    turns = (torch.arange(len(tensor), device=tensor.device) % 2).view(
        -1, *[1] * (tensor.dim() - 1)
    )
    if tensor.is_floating_point() and tensor.dim() > 1:
        return torch.rand_like(tensor)
    return turns.expand_as(tensor).to(tensor.dtype).contiguous()
