"""A model's state as three flat vectors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from .errors import UserError
from .record import Record


@dataclass(frozen=True)
class ModelState:
    """What is trained, what is averaged (such as BatchNorm's statistics), and what never moves."""

    parameters: Tensor
    buffers: Tensor
    frozen: Tensor


class Slot(Record):
    """One tensor of the state_dict."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Segment(Record):
    """The tensors that share one vector, in order."""

    slots: list[Slot]

    @cached_property
    def sizes(self) -> list[int]:
        return [slot.size for slot in self.slots]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def dtype(self) -> torch.dtype:
        """Float32, unless only float64 holds every slot exactly, counters included."""
        narrow = all(slot.dtype in ("float32", "float16", "bfloat16") for slot in self.slots)
        return torch.float32 if narrow else torch.float64

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = [tensors[slot.name].detach().reshape(-1).to(self.dtype) for slot in self.slots]
        return torch.cat(parts) if parts else torch.zeros(0)

    def views(self, vector: Tensor) -> list[Tensor]:
        """View a vector, or a stack of vectors, as the slots' tensors."""
        lanes = vector.shape[:-1]
        parts = vector.split_with_sizes(self.sizes, -1)
        return [p.view((*lanes, *slot.shape)) for p, slot in zip(parts, self.slots, strict=True)]

    def unpack(self, vector: Tensor) -> dict[str, Tensor]:
        """Return the slots' tensors in their own types; a counter is rounded."""
        tensors = {}
        for slot, view in zip(self.slots, self.views(vector), strict=True):
            dtype = getattr(torch, slot.dtype)
            tensors[slot.name] = (view if dtype.is_floating_point else view.round()).to(dtype)
        return tensors

    def mask(self, slots: Sequence[bool]) -> Tensor:
        """Spread one flag per slot over the vector."""
        return torch.tensor(slots).repeat_interleave(torch.tensor(self.sizes))


class Layout(Record):
    """Where each tensor of a model's state_dict lies. A tied tensor is stored once."""

    parameters: Segment
    buffers: Segment
    frozen: Segment
    aliases: dict[str, str]

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        groups: dict[str, list[Slot]] = {"parameters": [], "buffers": [], "frozen": []}
        first_names: dict[int, str] = {}
        aliases = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
                raise UserError(f"The model's {name} is not a tensor with a known shape.")
            if first_names.setdefault(id(tensor), name) != name:
                aliases[name] = first_names[id(tensor)]
                continue
            dtype = str(tensor.dtype).removeprefix("torch.")
            groups[_group(tensor)].append(Slot(name=name, shape=tuple(tensor.shape), dtype=dtype))
        if {slot.dtype for slot in groups["parameters"]} not in ({"float32"}, {"float64"}):
            raise UserError("The model needs trainable parameters, all float32 or all float64.")
        return cls(aliases=aliases, **{key: Segment(slots=slots) for key, slots in groups.items()})

    def flatten(self, tensors: Mapping[str, Tensor]) -> ModelState:
        """Pack a state_dict; raise ValueError if it is another model's."""
        segments = (self.parameters, self.buffers, self.frozen)
        for slot in (slot for segment in segments for slot in segment.slots):
            if slot.name not in tensors or tuple(tensors[slot.name].shape) != slot.shape:
                raise ValueError(f"it has no tensor {slot.name} of shape {slot.shape}")
        return ModelState(*(segment.pack(tensors).cpu() for segment in segments))

    def state_dict(self, state: ModelState) -> dict[str, Tensor]:
        tensors = self.parameters.unpack(state.parameters)
        tensors |= self.buffers.unpack(state.buffers) | self.frozen.unpack(state.frozen)
        return tensors | {alias: tensors[name] for alias, name in self.aliases.items()}


def _group(tensor: Tensor) -> str:
    if isinstance(tensor, nn.Parameter):
        return "parameters" if tensor.requires_grad else "frozen"
    # A buffer that starts out infinite is a constant, such as an attention mask.
    return "buffers" if tensor.isfinite().all() else "frozen"
