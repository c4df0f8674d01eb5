"""The inputs on which an exported file is run, each with what `predict` gives for it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpareto.core.errors import UserError, blamed_on
from fedpareto.core.schema import Feature
from fedpareto.core.seeds import generator, torch_seeded
from fedpareto.data.calling import inputs_of
from fedpareto.data.rows import FromDataset
from fedpareto.data.tables.cells import Sheet
from fedpareto.data.tables.encoding import encode_features

from .tables import Columns, Predictor

SIZES = (5, 1, 2, 17)
"""The rows of each batch. torch exports on the first, and would take 1 row for a fixed size."""
MOST_TOKENS = 2**17
MOST_EXAMPLES = 64


@dataclass(frozen=True)
class Case:
    """The file's inputs and `predict`'s columns, both by name."""

    inputs: dict[str, NDArray[Any]]
    expected: Columns


def with_shape_of(predictor: Predictor, examples: FromDataset | None) -> Predictor:
    """Take a row's shape from the examples. A private run on ragged items has recorded none."""
    if examples is None or predictor.task.input_shape:
        return predictor
    shape = tuple(_inputs(examples).shape[1:])
    return replace(predictor, task=predictor.task.model_copy(update={"input_shape": shape}))


def tensor_batches(predictor: Predictor, examples: FromDataset | None) -> list[Tensor]:
    """Return batches that the model takes. No run records if its inputs are whole numbers."""
    with torch_seeded("export"):
        given = [] if examples is None else _example_batches(predictor, examples)
        for make in (_float_batches, _token_batches):
            made = [x for x in make(predictor) if _takes(predictor, x)]
            if given and made and made[0].dtype == given[0].dtype:
                return given + made
            if not given and len({len(x) for x in made}) > 1:
                return sorted(made, key=lambda x: len(x) != SIZES[0])
        if given:
            return given
        with blamed_on("The model cannot be exported: called on one tensor of made-up rows, it"):
            try:
                for x in _float_batches(predictor):
                    predictor.predict(x)
            except Exception as error:
                error.add_note("If it needs rows like the real ones, set data.public_examples.")
                raise
    raise UserError(
        "The model cannot be exported: it gives no finite output for made-up rows. Give a few "
        "items like the real ones, as data.public_examples."
    )


def tensor_cases(predictor: Predictor, batches: list[Tensor]) -> Iterator[Case]:
    for x in batches:
        yield Case({"x": x.numpy()}, predictor.predict(x.clone()))


def table_cases(predictor: Predictor) -> Iterator[Case]:
    """Yield tables with each category, with blank cells, and with numbers near and far."""
    features = predictor.features
    rng = generator("export")
    most = max(len(feature.categories or ()) for feature in features)
    # Without its features, a predictor takes the inputs that it would have encoded.
    of_inputs = replace(predictor, task=predictor.task.model_copy(update={"features": None}))
    for size in (*SIZES, most + 50):
        inputs = {feature.name: _column(feature, size, rng) for feature in features}
        x = encode_features(predictor.read(_sheet(predictor, inputs)), features)
        yield Case(inputs, of_inputs.predict(x))


def _column(feature: Feature, size: int, rng: np.random.Generator) -> NDArray[Any]:
    if feature.categories is not None:
        cells = np.array([*feature.categories, "", "none of its categories"], object)
        return rng.permutation(np.resize(rng.permutation(cells), size))
    spreads = rng.normal(size=size) * rng.choice([1, 4], size)
    values: NDArray[np.float64] = feature.fill + feature.scale * spreads
    values[rng.random(size) < 0.1] = np.nan
    return values.astype(np.float32)


def _sheet(predictor: Predictor, inputs: dict[str, NDArray[Any]]) -> Sheet:
    """Write the inputs as a table's cells. A column that numbers the rows keeps the blank ones."""
    columns = [[_cell(value) for value in own.tolist()] for own in inputs.values()]
    rows = [(line, [*cells, str(line)]) for line, cells in enumerate(zip(*columns, strict=True), 1)]
    sheet = Sheet.of_rows("The made-up rows", [*inputs, "made-up row"], rows, predictor.reading)
    typed = {at: np.full(len(rows), own.dtype != object) for at, own in enumerate(inputs.values())}
    return replace(sheet, typed=typed, only_data=True)


def _cell(value: str | float) -> str:
    return "" if isinstance(value, float) and math.isnan(value) else str(value)


def _inputs(examples: FromDataset) -> Tensor:
    index = torch.arange(min(len(examples.dataset), MOST_EXAMPLES))
    with blamed_on("Making a batch of data.public_examples"):
        x = inputs_of(examples.take(index))
    if not isinstance(x, Tensor):
        raise UserError("The model cannot be exported: its input must be one tensor.")
    return x


def _example_batches(predictor: Predictor, examples: FromDataset) -> list[Tensor]:
    x = _inputs(examples)
    if x.is_floating_point():
        x = x.to(predictor.task.layout.parameters.dtype)
    with blamed_on("The model cannot be exported: called on data.public_examples, it"):
        predictor.predict(x.clone())
    return [*(x[torch.arange(size) % len(x)] for size in SIZES), x]


def _float_batches(predictor: Predictor) -> Iterator[Tensor]:
    shape = predictor.task.input_shape
    dtype = predictor.task.layout.parameters.dtype
    for size in SIZES:
        yield torch.randn(size, *shape, dtype=dtype)
        yield torch.rand(size, *shape, dtype=dtype)
    normal = torch.randn(SIZES[0], *shape, dtype=dtype)
    yield from (10 * normal, 10 * normal.abs(), normal.round(), normal.relu())


def _token_batches(predictor: Predictor) -> Iterator[Tensor]:
    """Yield whole numbers: at random, and with each likely token as the rows' padding."""
    shape = predictor.task.input_shape
    count = 2
    while count < MOST_TOKENS and _runs(predictor, torch.full((2, *shape), 2 * count - 1)):
        count *= 2
    step = count // 2 if count < MOST_TOKENS else 0
    while step:
        count += step * _runs(predictor, torch.full((2, *shape), count + step - 1))
        step //= 2
    if count == MOST_TOKENS:  # nothing limits them, so they are no tokens
        count = 16
    declared = {getattr(part, "padding_idx", None) or 0 for part in predictor.model.modules()}
    for size in SIZES:
        for padding in sorted({0, 1, count - 1} | declared):
            x = (padding + torch.randint(1, count, (size, *shape))) % count
            yield x.clone()
            if shape:
                lengths = torch.randint(1, shape[-1] + 1, (*x.shape[:-1], 1))
                yield x.masked_fill(torch.arange(shape[-1]) >= lengths, padding)


def _runs(predictor: Predictor, x: Tensor) -> bool:
    """Whether the numbers are in range. A row of one token may fail as all padding."""
    mixed = x.clone()
    mixed.view(len(x), -1)[:, 1::2] = 1
    return any(_outputs(predictor, own) is not None for own in (x, mixed))


def _takes(predictor: Predictor, x: Tensor) -> bool:
    outputs = _outputs(predictor, x)
    if outputs is None:
        return False
    is_usable = torch.all if predictor.answered else torch.any
    return all(is_usable(own.isfinite()) for own in outputs.values())


def _outputs(predictor: Predictor, x: Tensor) -> dict[str, Tensor] | None:
    try:
        return predictor.outputs(x.clone())
    except Exception:  # each model refuses an input in its own way
        return None
