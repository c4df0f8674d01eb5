"""A model's state as three flat vectors."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from .errors import UserError, listing
from .record import Record
from .torch_private import is_extra_state

_FIT_FLOAT32 = ("float32", "float16", "bfloat16", "complex64")


@dataclass(frozen=True)
class ModelState:
    """What is trained, what is averaged (such as BatchNorm's statistics), and what never moves."""

    parameters: Tensor
    buffers: Tensor
    frozen: Tensor


class Slot(Record):
    """One tensor of the state_dict. A vector holds a complex number as two real ones."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @cached_property
    def real_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.dtype.startswith("complex") else self.shape

    @property
    def size(self) -> int:
        return math.prod(self.real_shape)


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
        narrow = all(slot.dtype in _FIT_FLOAT32 for slot in self.slots)
        return torch.float32 if narrow else torch.float64

    @cached_property
    def uniform(self) -> bool:
        """Whether every tensor has the vector's type, so that a view of the vector can be it."""
        return all(getattr(torch, slot.dtype) == self.dtype for slot in self.slots)

    def pack(self, tensors: Mapping[str, Tensor], lanes: tuple[int, ...] = ()) -> Tensor:
        """Join the slots' tensors into a vector, or into one for each of their leading `lanes`."""
        parts = []
        for slot in self.slots:
            numbers = as_real(tensors[slot.name].detach())
            parts.append(numbers.reshape(*lanes, slot.size).to(self.dtype))
        return torch.cat(parts, -1) if parts else torch.zeros(*lanes, 0)

    def views(self, vector: Tensor) -> list[Tensor]:
        """View a vector, or a stack of vectors, as the slots' tensors."""
        lanes = vector.shape[:-1]
        parts = vector.split_with_sizes(self.sizes, -1)
        return [p.view((*lanes, *s.real_shape)) for p, s in zip(parts, self.slots, strict=True)]

    def tensors(self, vector: Tensor) -> list[Tensor]:
        """Return the slots' tensors in their own types, as views where that can be."""
        return self.views(vector) if self.uniform else list(self.unpack(vector).values())

    def unpack(self, vector: Tensor) -> dict[str, Tensor]:
        """Return the slots' tensors in their own types; a counter is rounded."""
        tensors = {}
        for slot, view in zip(self.slots, self.views(vector), strict=True):
            dtype = getattr(torch, slot.dtype)
            if dtype.is_complex:
                view = torch.complex(*view.unbind(-1))
            elif not dtype.is_floating_point:
                view = view.round()
            tensors[slot.name] = view.to(dtype)
        return tensors

    def mask(self, slots: Sequence[bool]) -> Tensor:
        """Spread one flag per slot over the vector."""
        return torch.tensor(slots).repeat_interleave(torch.tensor(self.sizes))


class LocalTensors(Record):
    """The constants that each party builds itself, and the hash by which they are checked."""

    names: list[str]
    sha256: str


class Layout(Record):
    """Where each tensor of a model's state_dict lies. A tied tensor is stored once."""

    parameters: Segment
    buffers: Segment
    frozen: Segment
    aliases: dict[str, str]
    local: LocalTensors | None = None

    @classmethod
    def of(
        cls, model: nn.Module, constants: Collection[str] = (), *, frozen_local: bool = False
    ) -> "Layout":
        """`constants` names the buffers that count as frozen."""
        groups: dict[str, list[Slot]] = {"parameters": [], "buffers": [], "frozen": []}
        first_names: dict[int, str] = {}
        aliases, local, tensors = {}, [], tensors_of(model)
        kinds = {id(p): "parameters" if p.requires_grad else "frozen" for p in model.parameters()}
        kinds |= {id(tensors[name]): "frozen" for name in constants}
        for name, tensor in tensors.items():
            kind = kinds.get(id(tensor), "buffers")
            if not _fits_a_vector(tensor):
                if kind == "parameters":
                    raise UserError(f"The parameter {name} is sparse; make it dense, or freeze it.")
                kind = "unsendable"
            if kind == "unsendable" or (kind == "frozen" and frozen_local):
                local.append(name)
            elif first_names.setdefault(id(tensor), name) != name:
                aliases[name] = first_names[id(tensor)]
            else:
                dtype = str(tensor.dtype).removeprefix("torch.")
                groups[kind].append(Slot(name=name, shape=tuple(tensor.shape), dtype=dtype))
        if not groups["parameters"]:
            raise UserError("The model needs trainable parameters, and has none.")
        built = LocalTensors(names=local, sha256=sha256_of(map(tensors.get, local)))
        segments = {key: Segment(slots=slots) for key, slots in groups.items()}
        return cls(aliases=aliases, local=built if local else None, **segments)

    @property
    def names(self) -> list[str]:
        """The names of the tensors that are sent and stored."""
        segments = (self.parameters, self.buffers, self.frozen)
        return [*(slot.name for segment in segments for slot in segment.slots), *self.aliases]

    def fits(self, model: nn.Module) -> bool:
        """Whether this is the model's layout, whichever of its buffers count as constants."""
        local = self.local.names if self.local else []

        def outline(layout: Layout) -> object:
            rest = layout.buffers.slots + layout.frozen.slots
            return (
                layout.parameters.model_dump(),
                {slot.name: (slot.shape, slot.dtype) for slot in rest if slot.name not in local},
                {alias: name for alias, name in layout.aliases.items() if alias not in local},
            )

        return outline(self) == outline(Layout.of(model))

    def require_local(self, model: nn.Module) -> None:
        """Raise unless the model has the very constants that the run's other parties built."""
        if self.local and self.local.sha256 != sha256_of(
            map(tensors_of(model).get, self.local.names)
        ):
            raise UserError(
                f"model.factory builds other frozen weights here than the run began with (of "
                f"{listing(self.local.names, 3)}): their hash differs. They are neither sent nor "
                "stored, so load the same file or revision of them everywhere."
            )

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

    def load(self, model: nn.Module, state: ModelState) -> None:
        """Put a state into a model. Its local constants and its extra state stay as built."""
        whole, stored = model.state_dict(), self.state_dict(state)
        for name in tensors_of(model).keys() - set(self.local.names if self.local else ()):
            del whole[name]
        whole.update(stored)
        model.load_state_dict(whole)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the state_dict's own tensors, without what `get_extra_state` adds."""
    return {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and not is_extra_state(name)
    }


def sha256_of(tensors: Iterable[Tensor | None]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr(tensor if tensor is None else (tensor.dtype, *tensor.shape)).encode())
        for part in () if tensor is None else _dense_parts(tensor.detach().cpu()):
            flat = as_real(part).contiguous().view(-1)
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    return [tensor.dequantize() if tensor.is_quantized else tensor]


def _fits_a_vector(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_quantized:
        return False
    wide = tensor.dtype in (torch.int64, torch.uint64)
    return not wide or bool((tensor.double().abs() < 2**53).all())
