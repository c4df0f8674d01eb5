"""Predicting with the user's own model, from inputs like those that it trained on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.torch_private import tree_leaves, tree_map, tree_map_only
from fedpareto.data.calling import Caller, without_gradients
from fedpareto.data.rows import FromDataset
from fedpareto.objectives.kinds.label import prediction_column

from .tables import Columns, Predictor

Collate = Callable[[list[Any]], Any]


@torch.no_grad()
def predict_own(
    predictor: Predictor, rows: Any, size: int, collate: Callable[[], Collate] | None
) -> Columns:
    """Predict `size` rows at a time. `collate` is looked up only if the rows are items."""
    caller, parts = Caller(predictor.model, casts=False), dict[str, list[Tensor]]()
    shape, misfits = predictor.task.input_shape, set[str]()
    with blamed_on(f"Predicting, with a model that trained on rows of shape {shape},"):
        for count, batch, whole in _batches(rows, size, collate):
            for name, part in (found := _outputs(predictor, caller, batch, whole)).items():
                pieces = parts.setdefault(name, [])
                row_shape = pieces[0].shape[1:] if pieces else () if len(found) == 1 else None
                squeezed = count == 1 and part.shape == row_shape
                pieces.append(part[None] if squeezed else part)
                if pieces[-1].shape[:1] != (count,):
                    misfits.add(name)
    if not (parts := {name: pieces for name, pieces in parts.items() if name not in misfits}):
        raise UserError("This model returns no tensor with a row per input; call its `.model`.")
    labelled = {prediction_column(spec.name): spec.name for spec in predictor.answered}
    columns: Columns = {}
    for name, pieces in parts.items():
        if name in labelled:
            columns |= _predictions(predictor, labelled[name], torch.cat(pieces))
        else:
            columns[name] = _joined(pieces)
    return columns


def _predictions(predictor: Predictor, objective: str, outputs: Tensor) -> Columns:
    if not outputs.isfinite().all():
        raise UserError(f"The model's output for {objective} is not finite. Check the inputs.")
    return predictor.kind_of(objective).predictions(outputs.double().numpy())


def _outputs(predictor: Predictor, caller: Caller, batch: Any, whole: bool) -> dict[str, Tensor]:
    def fitted(model: nn.Module) -> Any:
        def call(x: Any) -> Any:
            return without_gradients(model, caller.for_batch(x) if whole else caller.for_input(x))

        return call

    fallback = None if predictor.fallback is None else fitted(predictor.fallback)
    calling = replace(predictor, model=fitted(predictor.model), fallback=fallback)
    with suppress(Exception):
        return calling.forward(batch)
    caller.casts = True
    return calling.forward(batch)


def _batches(
    rows: Any, size: int, collate: Callable[[], Collate] | None
) -> Iterator[tuple[int, Any, bool]]:
    """Yield each batch with its rows, and whether it is a whole one and not only the input."""
    rows = list(rows) if isinstance(rows, IterableDataset) else rows
    if _are_items(rows, collated=collate is not None):
        store = FromDataset(rows, collate=collate() if collate else None)
        for index in torch.arange(len(rows)).split(size):
            yield len(index), store.take(index), True
        return
    if isinstance(rows, Sequence) and not any(hasattr(leaf, "shape") for leaf in tree_leaves(rows)):
        rows = torch.as_tensor(rows)
    nest = tree_map(_as_tensor, dict(rows) if isinstance(rows, Mapping) else rows)
    counts = {leaf.shape[:1] for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)} - {()}
    if len(counts) != 1:
        raise UserError(
            "Give the model's inputs as a tensor or an array, as a tuple or a dict of those with "
            f"equally many rows, or as a dataset, and not as this {type(rows).__name__}."
        )
    [(count,)] = counts
    for start in range(0, max(count, 1), size):
        yield (
            min(size, count - start),
            _part(nest, start, size),
            isinstance(nest, Mapping) and "x" in nest,
        )


def _are_items(rows: Any, *, collated: bool) -> bool:
    if isinstance(rows, list):
        leaves = tree_leaves(rows[:1])
        numbers = all(isinstance(leaf, int | float | np.generic) for leaf in leaves)
        nested = bool(rows) and isinstance(rows[0], tuple | list) and not numbers
        return bool(rows) and (collated or nested or isinstance(rows[0], Mapping))
    plain = isinstance(rows, tuple | Mapping) or hasattr(rows, "__array__")
    return not plain and hasattr(rows, "__getitem__") and hasattr(rows, "__len__")


def _as_tensor(leaf: Any) -> Any:
    is_array = hasattr(leaf, "__array__") and not isinstance(leaf, Tensor)
    return torch.tensor(np.ascontiguousarray(leaf)) if is_array else leaf


def _part(nest: Any, start: int, size: int) -> Any:
    return tree_map_only(Tensor, lambda t: t[start : start + size] if t.dim() else t, nest)


def _joined(pieces: list[Tensor]) -> NDArray[Any]:
    """Outputs whose length varies with the batch become an array of arrays."""
    pieces = [p.float() if p.is_floating_point() and p.itemsize < 4 else p for p in pieces]
    if len({piece.shape[1:] for piece in pieces}) > 1:
        return np.fromiter((row.numpy() for piece in pieces for row in piece), object)
    whole = torch.cat(pieces)
    return (whole.squeeze(1) if whole.dim() == 2 else whole).numpy()
