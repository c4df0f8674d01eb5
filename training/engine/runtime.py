"""The model, the losses and the device that all of a process's clients work with."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedpareto.core.errors import UserError
from fedpareto.core.objective import Metric, Objective
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.task import Task
from fedpareto.core.torch_private import (
    copy_all,
    is_batch_norm,
    is_convolution,
    tree_leaves,
    tree_map,
    tree_map_only,
)
from fedpareto.data.calling import Advice, Call, Caller, inputs_of
from fedpareto.data.policy import DataPolicy
from fedpareto.data.rows import Labelled, Store
from fedpareto.objectives.losses import ROW_LOSSES
from fedpareto.training.models import MultiHead
from fedpareto.training.models.constants import is_unchanged
from fedpareto.training.models.copying import copy_of, overlapping
from fedpareto.training.models.modes import kept_in_eval, set_mode
from fedpareto.training.models.writes import WriteWatch, frozen_parameters, frozen_was_written

from .dense import DenseModel
from .lanes import Recipe
from .optimizers import Stepping

T = TypeVar("T")
PIECE_NUMBERS = 2**19
SCORING_BYTES, GRADIENT_BYTES = 2**26, 2**30
"""What a training step would hold for the rows that are scored, or differentiated, at once."""


@dataclass(frozen=True)
class Replica:
    """One thread's copy of the model, with its tensors in the layout's order."""

    module: nn.Module
    parameters: list[Tensor]
    buffer_names: list[str]
    resting: list[nn.Module]

    def buffers(self) -> dict[str, Tensor]:
        named = dict(self.module.named_buffers(remove_duplicate=False)) if self.buffer_names else {}
        return {name: named[name] for name in self.buffer_names}


class ModelRuntime:
    """A run's model and losses on a device, with a copy of the model for each thread.

    `row_bytes` is what a step of the user's code was seen to hold for one row of a store.
    """

    def __init__(
        self,
        job: ClientJob,
        task: Task,
        model: nn.Module,
        custom: Mapping[str, Objective],
        optimizer: Callable[..., Any] | None = None,
    ) -> None:
        self.job = job
        self.task = task
        self.layout = task.layout
        self.device = choose_device(job.device)
        self._given_objectives = custom
        self.custom = {name: _on(self.device, objective) for name, objective in custom.items()}
        if self.device.type == "cuda":  # by default cuDNN rounds to TF32, and its sums vary
            torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        self.input_size = max(math.prod(task.input_shape), 1)
        self.piece_rows = max(128, PIECE_NUMBERS // self.input_size)
        self.convolutional = any(map(is_convolution, model.modules()))
        self.channels_last = self.convolutional and not (optimizer or overlapping(model))
        own_model, local = job.model.factory is not None, job.local
        self.has_users_code = own_model or any(map(self.is_users, task.specs))
        self.calls_backward = own_model  # checkpointing and some hooks need that of autograd
        self.stepping = Stepping(
            local.weight_decay,
            optimizer or local.optimizer,
            local.momentum,
            local.clip,
            inexact=not self.layout.parameters.uniform or bool(overlapping(model)),
        )
        # With BatchNorm, or a loss that is no mean, cutting a batch up would change its gradient.
        self.couples_rows = own_model and any(map(is_batch_norm, model.modules()))
        self.row_bytes: WeakKeyDictionary[Store, int] = WeakKeyDictionary()
        self._caller = Caller(model, casts=not own_model or job.data.source != "python")
        buffers = dict(model.named_buffers())
        fixed = [slot.name for slot in self.layout.frozen.slots]
        fixed += self.layout.local.names if self.layout.local else []
        self._constants = {
            name: buffers[name]
            for name in fixed
            if name in buffers
            and buffers[name].layout == torch.strided
            and not buffers[name].is_quantized
        }
        self.head_width = model.width if isinstance(model, MultiHead) else 0
        self._model = model
        self._has_frozen = own_model and bool(frozen_parameters(model))
        # Where rows are isolated, a write must be undone, and that needs the untouched weights.
        self._shares_frozen = job.model.frozen != "sent" and not DataPolicy.of(job).isolates_rows
        self._written_for_good: str | None = None
        self._local = threading.local()
        self._resident: dict[Store, Store] = {}

    @property
    def replica(self) -> Replica:
        if not hasattr(self._local, "replica"):
            shares = self._shares_frozen
            module = copy_of(self._model, share_frozen=shares).to(self.device)
            set_mode(module, resting := kept_in_eval(module), training=True)
            named = dict(module.named_parameters(remove_duplicate=False))
            for tensor in module.parameters():
                if (
                    self.channels_last
                    and tensor.dim() == 4
                    and (tensor.requires_grad or not shares)
                ):
                    # A plain `to` would keep the strides of a weight with one input channel.
                    fast = torch.empty_like(tensor, memory_format=torch.channels_last)
                    tensor.data = fast.copy_(tensor.data)
            self._local.replica = Replica(
                module,
                [named[slot.name] for slot in self.layout.parameters.slots],
                [slot.name for slot in self.layout.buffers.slots],
                resting,
            )
        replica: Replica = self._local.replica
        return replica

    @cached_property
    def dense(self) -> DenseModel | None:
        is_dense = isinstance(model := self._model, MultiHead) and model.is_dense
        return DenseModel(self.task, cast(MultiHead, model)) if is_dense else None

    def runs_dense(self, recipe: Recipe) -> bool:
        """Whether such a lane can take the backward pass that is written out."""
        heads = recipe.objectives if recipe.sum_gradients else self.task.specs
        return (
            self.dense is not None
            and not self.layout.frozen.slots
            and (recipe.sum_gradients or self.stepping.is_plain)
            and self.custom.keys().isdisjoint(heads)
        )

    def columns_of(self, recipe: Recipe) -> list[int]:
        """Return the places of a recipe's objectives among the task's."""
        return list(map(list(self.task.specs).index, recipe.objectives))

    def is_users(self, objective: str) -> bool:
        return self.task.specs[objective].kind == "custom"

    def fall_back(self) -> bool:
        """After a failed trial, change one setting that may have caused it, if any is left."""
        if self.channels_last:  # a model that calls `view` on its features needs the plain order
            self.channels_last = False
        elif not self._caller.casts:
            self._caller.casts = True
        else:
            return False
        self.forget_replicas()
        return True

    def forget_replicas(self) -> None:
        self._local = threading.local()

    def on_cpu(self) -> "ModelRuntime":
        """Return a runtime of the same model and losses that computes on the CPU."""
        if self.device.type == "cpu":
            return self
        job = self.job.model_copy(update={"device": "cpu"})
        twin = ModelRuntime(job, self.task, self._model, self._given_objectives)
        twin.channels_last = self.channels_last
        twin._caller = self._caller
        return twin

    def size_like(self, train: Store, others: Iterable[Store]) -> None:
        """No step is tried on validation or test rows, so take them to be as large as these."""
        if train in self.row_bytes:
            for store in others:
                self.row_bytes.setdefault(store, self.row_bytes[train])

    def gradient_rows(self, store: Store) -> int:
        """Return how many rows of a full batch are differentiated at once."""
        most = sys.maxsize if self.couples_rows and store in self.row_bytes else self.piece_rows
        return self._rows_within(GRADIENT_BYTES, store, min(self.job.local.batch_size, 2), most)

    def scoring_rows(self, store: Store) -> int:
        chosen, least = self.job.local.eval_batch_size, self.job.local.batch_size
        return chosen or self._rows_within(SCORING_BYTES, store, least, self.piece_rows)

    def takes_single_items(self, store: Store) -> bool:
        """Whether the items may not go together at all."""
        fit_together = store.stackable or isinstance(store, Labelled)
        return self.job.local.batch_size == 1 and not fit_together

    def _rows_within(self, budget: int, store: Store, least: int, most: int) -> int:
        if self.takes_single_items(store):
            return 1
        return min(max(budget // max(self.row_bytes.get(store, 0), 1), least), most)

    @contextmanager
    def keeping_frozen(self, module: nn.Module) -> Iterator[None]:
        """Refuse a block of work that changes a frozen parameter of this copy of the model."""
        if not self._has_frozen:
            yield
            return
        watch = WriteWatch(partial(frozen_parameters, module))
        try:
            yield
        finally:
            written = self._written_for_good or watch.first_changed()
            if written:
                self.forget_replicas()
                if self._shares_frozen:
                    self._written_for_good = written
                raise frozen_was_written(written)

    def trained_buffers(
        self, module: nn.Module, buffers: Mapping[str, Tensor], lanes: tuple[int, ...] = ()
    ) -> Tensor:
        """Pack buffers after training, which must have left the module's constant ones alone."""
        for slot in self.layout.buffers.slots:
            if buffers[slot.name].shape != (*lanes, *slot.shape):
                raise UserError(
                    f"The model's buffer {slot.name} changes its shape. Call the model once on a "
                    "batch before you hand it over, or register a cache with persistent=False."
                )
        now = dict(module.named_buffers()) if self._constants else {}
        for name, constant in self._constants.items():
            if not is_unchanged(now[name], constant):
                raise UserError(
                    f"The model's buffer {name} was taken for a constant, and training changed "
                    "it. To have it averaged, leave its module in train(), and write to it in "
                    f"every call, if only by self.{name.rpartition('.')[2]}.add_(0). If it starts "
                    "out infinite, call the model once on a batch before you hand it over."
                )
        return self.layout.buffers.pack(buffers, lanes)

    def load(self, parameters: Tensor | None, buffers: Tensor, *, training: bool) -> Replica:
        """Put a state into this thread's copy of the model. A stack brings its own parameters."""
        replica = self.replica
        if parameters is not None and self.has_users_code and not replica.module.training:
            set_mode(replica.module, replica.resting, training=True)  # unmerges adapters
        with torch.no_grad():
            if parameters is not None:
                views = self.layout.parameters.tensors(self.to_device(parameters))
                copy_all(replica.parameters, views)
            if targets := list(replica.buffers().values()):
                values = self.layout.buffers.unpack(self.to_device(buffers)).values()
                for target, value in zip(targets, values, strict=True):
                    target.detach_().copy_(value)  # a buffer may still hang on an earlier graph
        if replica.module.training != training:
            set_mode(replica.module, replica.resting, training=training)
        return replica

    def call(self, batch: Any, objectives: Sequence[str]) -> Call:
        """Return what to call the model with. A built-in model skips the heads not in use."""
        if not isinstance(self._model, MultiHead):
            torch.clear_autocast_cache()  # under the caller's autocast, it has stale weights
            return self._caller.for_batch(batch)
        x = inputs_of(batch)
        if x.is_floating_point():
            x = x.to(self.layout.parameters.dtype)
        own_heads = all(self.task.specs[name].kind in ROW_LOSSES for name in objectives)
        return (x, objectives) if own_heads else (x,), {}

    def advice(self, batch: Any) -> Advice:
        return Advice() if isinstance(self._model, MultiHead) else self._caller.advice(batch)

    def to_device(self, tree: T) -> T:
        """Move the tensors of a nest, and the objects that move their own, such as graphs."""
        if self.device.type == "cpu":
            return tree

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.to(self.device, non_blocking=True)
            return leaf.to(self.device) if hasattr(leaf, "to") else leaf

        moved: T = tree_map(move, tree, is_leaf=lambda part: hasattr(part, "to"))
        return moved

    def resident(self, store: Store, index: Tensor) -> tuple[Store, Tensor]:
        """Keep plain tensors on the device for the whole run, and gather batches there."""
        if self.device.type == "cpu" or not isinstance(store, Labelled) or store.decode:
            return store, index
        if store not in self._resident:
            self._resident[store] = replace(
                store, x=self.to_device(store.x), y=self.to_device(store.y)
            )
        return self._resident[store], self.to_device(index)


class _MovingTensors(TorchFunctionMode):
    """Brings the CPU tensors that a function holds, such as class weights, to where it computes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            device = next(device for device in devices if device.type != "cpu")
            args, kwargs = tree_map_only(Tensor, lambda t: t.to(device), (args, kwargs))
        return func(*args, **kwargs or {})


def _on(device: torch.device, objective: Objective) -> Objective:
    def moving(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with _MovingTensors():
                return function(*arguments)

        return function if device.type == "cpu" else call

    metrics = {
        name: replace(f, collect=moving(f.collect)) if isinstance(f, Metric) else moving(f)
        for name, f in objective.metrics.items()
    }
    penalty = objective.penalty and moving(objective.penalty)
    return replace(objective, loss=moving(objective.loss), metrics=metrics, penalty=penalty)


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f'device is "{setting}", and this machine has no such card. Use "auto".')
    return device
