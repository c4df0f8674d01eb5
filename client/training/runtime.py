"""The model, the losses and the device that all of a process's clients work with."""

import copy
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedpareto.core.errors import UserError
from fedpareto.core.layout import Segment
from fedpareto.core.losses import ROW_LOSSES
from fedpareto.core.models import MultiHead
from fedpareto.core.objective import Objective
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.task import Task
from fedpareto.data.rows import Labelled, Store, inputs_of

from .lanes import Recipe

T = TypeVar("T")
PIECE_NUMBERS = 2**19


@dataclass(frozen=True)
class Replica:
    """One thread's copy of the model, with its tensors in the layout's order."""

    module: nn.Module
    parameters: list[Tensor]
    buffer_names: list[str]

    def buffers(self) -> dict[str, Tensor]:
        return {name: self.module.get_buffer(name) for name in self.buffer_names}


class ModelRuntime:
    """A run's model and losses on a device, with a copy of the model for each thread."""

    def __init__(
        self, job: ClientJob, task: Task, model: nn.Module, custom: Mapping[str, Objective]
    ) -> None:
        self.job = job
        self.task = task
        self.layout = task.layout
        self.device = choose_device(job.device)
        self.custom = {name: _on(self.device, objective) for name, objective in custom.items()}
        if self.device.type == "cuda":  # by default cuDNN rounds to TF32, and its sums vary
            torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        self.input_size = max(math.prod(task.input_shape), 1)
        self.piece_rows = max(128, PIECE_NUMBERS // self.input_size)
        self.convolutional = any(isinstance(m, nn.modules.conv._ConvNd) for m in model.modules())
        self.channels_last = self.convolutional
        self.head_width = model.width if isinstance(model, MultiHead) else 0
        self._model = model
        self._local = threading.local()
        self._resident: dict[Store, Store] = {}

    @property
    def replica(self) -> Replica:
        if not hasattr(self._local, "replica"):
            module = copy.deepcopy(self._model).to(self.device).train()
            for tensor in module.parameters():
                if self.channels_last and tensor.dim() == 4:
                    # A plain `to` would keep the strides of a weight with one input channel.
                    fast = torch.empty_like(tensor, memory_format=torch.channels_last)
                    tensor.data = fast.copy_(tensor.data)
            self._local.replica = Replica(
                module,
                [module.get_parameter(slot.name) for slot in self.layout.parameters.slots],
                [slot.name for slot in self.layout.buffers.slots],
            )
        replica: Replica = self._local.replica
        return replica

    def head_kind(self, recipe: Recipe) -> tuple[str, int] | None:
        """Return the head's kind and width, if a lane sums gradients for one of a dense model."""
        spec = self.task.specs[recipe.objectives[0]]
        dense = isinstance(self._model, MultiHead) and self._model.is_dense
        plain = (
            dense
            and recipe.sum_gradients
            and spec.kind in ROW_LOSSES
            and not self.layout.frozen.slots
        )
        return (spec.kind, spec.outputs) if plain else None

    @cached_property
    def dense_parts(self) -> tuple[Segment, dict[str, tuple[int, Segment]]]:
        """A dense model's trunk, and each head with its start in the vector of parameters."""
        assert isinstance(self._model, MultiHead)
        slots, sizes = self.layout.parameters.slots, self.layout.parameters.sizes
        depth = len(slots) - 2 * len(self._model.objectives)
        places = zip(self._model.objectives, range(depth, len(slots), 2), strict=True)
        heads = {s: (sum(sizes[:at]), Segment(slots=slots[at : at + 2])) for s, at in places}
        return Segment(slots=slots[:depth]), heads

    def drop_channels_last(self) -> None:
        self.channels_last = False
        self._local = threading.local()

    def load(self, parameters: Tensor | None, buffers: Tensor, *, training: bool) -> Replica:
        """Put a state into this thread's copy of the model. A stack brings its own parameters."""
        replica = self.replica
        with torch.no_grad():
            if parameters is not None:
                views = self.layout.parameters.views(self.to_device(parameters))
                torch._foreach_copy_(replica.parameters, views)
            if targets := list(replica.buffers().values()):
                torch._foreach_copy_(
                    targets, list(self.layout.buffers.unpack(self.to_device(buffers)).values())
                )
        if replica.module.training != training:
            replica.module.train(training)
        return replica

    def arguments(self, batch: Any, objectives: Sequence[str]) -> tuple[Any, ...]:
        """Return what to call the model with. A built-in model skips the heads not in use."""
        x = inputs_of(batch)
        if x.is_floating_point():
            x = x.to(self.layout.parameters.dtype)
        own_heads = all(self.task.specs[name].kind in ROW_LOSSES for name in objectives)
        return (x, objectives) if own_heads and isinstance(self._model, MultiHead) else (x,)

    def to_device(self, tree: T) -> T:
        if self.device.type == "cpu":
            return tree
        moved: T = tree_map_only(Tensor, lambda t: t.to(self.device, non_blocking=True), tree)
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
    def moving(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def call(output: Any, batch: Any) -> Any:
            with _MovingTensors():
                return function(output, batch)

        return function if device.type == "cpu" else call

    metrics = {name: moving(metric) for name, metric in objective.metrics.items()}
    return replace(objective, loss=moving(objective.loss), metrics=metrics)


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f'device is "{setting}", and this machine has no such card. Use "auto".')
    return device
