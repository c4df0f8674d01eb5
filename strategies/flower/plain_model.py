"""A model that the server knows only as an ArrayRecord."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.core.errors import UserError, printable, suggest
from fedpareto.core.layout import Layout, ModelState, Segment, Slot
from fedpareto.core.schema import ObjectiveSpec
from fedpareto.core.task import Task
from fedpareto.federation.state import RunSetup

Arrays = Mapping[str, NDArray[Any]]
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""How PyTorch names the buffers of its normalisation layers."""


class PlainModel:
    """The arrays that a round sends out, as float64 vectors.

    Whole numbers, BatchNorm's statistics and the arrays named in `buffers` are averaged. An array
    with an infinite entry is a constant, such as an attention mask. All others are trained.
    """

    def __init__(self, record: ArrayRecord, buffers: Collection[str]) -> None:
        self._sent = {name: array.numpy() for name, array in record.items()}
        for name in (name for name in buffers if name not in record):
            raise UserError(f"buffers names {name!r}, which is no array.{suggest(name, record)}")
        trained, averaged = list[Slot](), list[Slot]()
        for name, array in self._sent.items():
            if not _is_real(array) or np.isnan(array).any():
                raise UserError(f"The array {name} must hold real numbers, and no NaN.")
            if np.isfinite(array).all():
                buffer = array.dtype.kind != "f" or name.endswith(STATISTICS) or name in buffers
                slot = Slot(name=name, shape=array.shape, dtype="float64")
                (averaged if buffer else trained).append(slot)
        if not trained:
            raise UserError("initial_arrays needs the model's weights, as floating-point arrays.")
        self._layout = Layout(
            parameters=Segment(slots=trained),
            buffers=Segment(slots=averaged),
            frozen=Segment(slots=[]),
            aliases={},
        )
        self.state = self._flatten(self._sent)

    def setup(self, objectives: Sequence[str]) -> RunSetup:
        specs = [ObjectiveSpec(name=name, kind="custom", outputs=0) for name in objectives]
        return RunSetup(Task(input_shape=(), objectives=specs, layout=self._layout), self.state)

    def read(self, record: ArrayRecord) -> ModelState:
        """Flatten a reply's arrays; raise ValueError if they are another model's."""
        names: list[str] = list(record)
        if set(names) != set(self._sent) and len(names) == len(self._sent):
            listed = [str(at) for at in range(len(names))]  # a record that was made from a list
            names = list(self._sent) if listed in (names, list(self._sent)) else names
        try:
            arrays = {name: a.numpy() for name, a in zip(names, record.values(), strict=True)}
        except (TypeError, ValueError, EOFError, MemoryError) as error:
            raise ValueError("its arrays cannot be read") from error
        for name, sent in self._sent.items():
            if name not in arrays or arrays[name].shape != sent.shape or not _is_real(arrays[name]):
                raise ValueError(f"it has no array {name} of real numbers in shape {sent.shape}")
        if extra := arrays.keys() - self._sent.keys():
            raise ValueError(f"it has an array {printable(min(extra))}, which was not sent")
        return self._flatten(arrays)

    def record(self, parameters: Tensor, buffers: Tensor) -> ArrayRecord:
        """Return arrays with the names, order and types that were sent, or raise OverflowError."""
        arrays, layout = dict(self._sent), self._layout
        tensors = layout.parameters.unpack(parameters) | layout.buffers.unpack(buffers)
        for name, tensor in tensors.items():
            sent, values = self._sent[name], tensor.numpy()
            if sent.dtype.kind != "f":  # float64 does not hold every large whole number
                arrays[name] = np.where(values == sent, sent, values.round().astype(sent.dtype))
            elif (abs(values) <= np.finfo(sent.dtype).max).all():
                arrays[name] = values.astype(sent.dtype)
            else:
                raise OverflowError(f"the array {name} would no longer be finite.")
        return ArrayRecord({name: Array(array) for name, array in arrays.items()})

    def _flatten(self, arrays: Arrays) -> ModelState:
        tensors = {name: torch.from_numpy(a.astype(np.float64)) for name, a in arrays.items()}
        return self._layout.flatten(tensors)


def _is_real(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biuf"
