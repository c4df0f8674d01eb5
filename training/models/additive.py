"""The additive model: a curve for each feature, and a head for each label that adds them up.

A row's encoded inputs become the *basis*, whose length is about 1 however many features it has:

- A number's z-score, a flag for a missing value, and some waves in its rank.
- A flag for each category.

All are centred. A wave adds little to a row's length, so a curve costs next to no noise.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedpareto.core.schema import QUANTILE_COUNT, Feature, Schema
from fedpareto.objectives.arrays import Flags, Floats, Index, midpoints
from fedpareto.objectives.typical import Typical

from .heads import MultiHead

CUT = 3.0
MISSING, CATEGORY = 1.4, math.sqrt(2)
"""The lengths of the flags."""
WAVES = 6
_ORDERS = np.arange(1, WAVES + 1)
_HEIGHTS = math.sqrt(2) * 0.4 / np.maximum(_ORDERS - 1, 1)
CONSTANT = 0.5
"""A bias is the weight of an input that always has this value."""
LARGEST_INPUT = 1e30

# Each number has a row of scales. One whose scale is unknown goes by its sign.
_CENTRE, _SPREAD, _MISSING_SHARE, _BY_SIGN, _FIRST_QUANTILE = range(5)
_SCALES = _FIRST_QUANTILE + QUANTILE_COUNT


class Basis(nn.Module):
    """Maps encoded inputs to the basis, on some `scales`: the agreed ones, or a site's own."""

    def __init__(self, features: Sequence[Feature], scales: Floats) -> None:
        super().__init__()
        numbers, categories = _places(features)
        has_flag = _have_flags(features)
        of_numbers = scales[: len(numbers) * _SCALES].reshape(-1, _SCALES)
        quantiles = of_numbers[:, _FIRST_QUANTILE:].astype(np.float32)
        ranks = np.array([_ranks(own) for own in quantiles]).reshape(quantiles.shape)
        gaps = np.diff(quantiles)
        constants = {
            "numbers": numbers,
            "flags": numbers + has_flag,
            "has_flag": has_flag.astype(float),
            "categories": categories,
            "centres": of_numbers[:, _CENTRE],
            "spreads": of_numbers[:, _SPREAD],
            "missing_shares": of_numbers[:, _MISSING_SHARE],
            "by_sign": of_numbers[:, _BY_SIGN] > 0,
            "knots": quantiles[:, :-1],
            "gaps": np.where(gaps > 0, gaps, 1),
            "first_ranks": ranks[:, 0],
            "rises": np.diff(ranks),
            "frequencies": math.pi * _ORDERS,
            "heights": _HEIGHTS,
            "wave_means": np.cos(math.pi * _ORDERS * ranks[..., None]).mean(1),
            "category_shares": scales[len(numbers) * _SCALES :],
        }
        for name, values in constants.items():
            tensor = torch.tensor(values)
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            self.register_buffer(name, tensor, persistent=False)
        self.width = len(numbers) * (2 + WAVES) + len(categories)
        self._factor = 1 / math.sqrt(len(features))
        self._has_numbers = bool(len(numbers))
        self._has_categories = bool(len(categories))

    def forward(self, x: Tensor) -> Tensor:
        parts = self._of_numbers(x) if self._has_numbers else []
        if self._has_categories:
            flags = x.index_select(1, self.get_buffer("categories"))
            parts.append(CATEGORY * (flags - self.get_buffer("category_shares")))
        return torch.cat(parts, 1) * self._factor

    def _of_numbers(self, x: Tensor) -> list[Tensor]:
        own = self.get_buffer
        values = x.index_select(1, own("numbers")).clamp(-LARGEST_INPUT, LARGEST_INPUT)
        missing = x.index_select(1, own("flags")) * own("has_flag")
        measured = torch.where(own("by_sign"), values.sign(), values)
        z = ((measured - own("centres")) / own("spreads")).clamp(-CUT, CUT)
        ramps = ((values[:, :, None] - own("knots")) / own("gaps")).clamp(0, 1)
        ranks = own("first_ranks") + (ramps * own("rises")).sum(2)
        waves = torch.cos(ranks[:, :, None] * own("frequencies")) - own("wave_means")
        waves = waves * own("heights") * (1 - missing)[:, :, None]
        return [z * (1 - missing), MISSING * (missing - own("missing_shares")), waves.flatten(1)]


class SideBySide(nn.Module):
    """The basis on the agreed scales, and then that on a site's own."""

    def __init__(self, agreed: Basis, own: Basis) -> None:
        super().__init__()
        self.agreed = agreed
        self.own = own

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.agreed(x), self.own(x)], 1)


def additive_model(schema: Schema) -> MultiHead:
    """Return the first shared model, which is the best constant as far as the schema knows."""
    basis = agreed_basis(schema)
    model = MultiHead(basis, basis.width, {spec.name: spec.outputs for spec in schema.objectives})
    for spec, head in zip(schema.objectives, model.heads, strict=True):
        assert isinstance(head, nn.Linear)
        nn.init.zeros_(head.weight)
        head.bias.data = head.bias.new_tensor(Typical.of(spec).outputs)
    return model


def refitted_model(schema: Schema, parameters: Tensor, scales: Tensor) -> MultiHead:
    """Return a site's refit, from the two vectors of its stored personal model."""
    agreed = agreed_basis(schema)
    trunk = SideBySide(agreed, Basis(schema.features or (), scales.numpy()))
    outputs = {spec.name: spec.outputs for spec in schema.objectives}
    model = MultiHead(trunk, 2 * agreed.width, outputs)
    nn.utils.vector_to_parameters(parameters, model.parameters())
    return model.eval()


def agreed_basis(schema: Schema) -> Basis:
    """The inputs are z-scores on the agreed scales already."""
    features = schema.features or []
    numbers, shares = [], []
    for feature in features:
        if feature.categories is not None:
            shares += feature.shares or [1 / max(feature.width, 1)] * feature.width
            continue
        missing, zeros = feature.missing_share, feature.zero_share
        if feature.quantiles:
            numbers += [0.0, 1.0, missing, 0.0, *_quantiles_of(np.array(feature.quantiles))]
        else:
            spread = max(math.sqrt(zeros * (1 - zeros)), 1 / CUT) if zeros else 1.0
            numbers += [1 - zeros, spread, missing, 1.0, *np.zeros(QUANTILE_COUNT)]
    return Basis(features, np.array([*numbers, *shares]))


def own_scales(features: Sequence[Feature], x: Floats) -> Floats:
    """Measure the scales of a site's encoded rows."""
    numbers, categories = _places(features)
    scales = []
    for at, has_flag in zip(numbers, _have_flags(features), strict=True):
        missing = has_flag & (x[:, at + has_flag] > 0)
        values = x[~missing, at].clip(-LARGEST_INPUT, LARGEST_INPUT)
        if not len(values) or values.min() == values.max():
            values, spread = np.zeros(1), LARGEST_INPUT  # nothing can be learnt from it here
        else:
            spread = float(values.std())
        scales += [values.mean(), spread, missing.mean(), 0.0, *_quantiles_of(values)]
    return np.array([*scales, *x[:, categories].mean(0)])


def made_up_rows(features: Sequence[Feature], count: int) -> Tensor:
    """Draw encoded rows whose features are spread as agreed, and do not depend on each other."""
    rng = np.random.default_rng(0)
    columns = []
    for feature in features:
        if feature.categories is not None:
            shares = feature.shares or [1 / max(feature.width, 1)] * feature.width
            chosen = np.cumsum(shares).searchsorted(rng.random(count))
            columns += [chosen == place for place in range(feature.width)]
            continue
        missing, zeros = feature.missing_share, feature.zero_share
        values = rng.choice(feature.quantiles, count) if feature.quantiles else None
        columns += [rng.random(count) > zeros if values is None else values]
        columns += [rng.random(count) < missing]
    return torch.tensor(np.column_stack(columns), dtype=torch.float32)


def _places(features: Sequence[Feature]) -> tuple[Index, Index]:
    """Return the places of the numbers among the inputs, and those of the categories' flags."""
    numbers: list[int] = []
    categories: list[int] = []
    start = 0
    for feature in features:
        if feature.categories is None:
            numbers.append(start)
        else:
            categories += range(start, start + feature.width)
        start += feature.width
    return np.array(numbers, np.int64), np.array(categories, np.int64)


def _have_flags(features: Sequence[Feature]) -> Flags:
    """Say of each number whether a flag for a missing value follows it."""
    return np.array([feature.flag for feature in features if feature.categories is None], bool)


def _quantiles_of(values: Floats) -> Floats:
    picked: Floats = np.sort(values)[(midpoints(QUANTILE_COUNT) * len(values)).astype(int)]
    return picked.clip(-LARGEST_INPUT, LARGEST_INPUT)


def _ranks(quantiles: Floats) -> Floats:
    """Rank sorted values from 0 to 1. The commonest, often 0, takes at most a fifth."""
    _, places, counts = np.unique(quantiles, return_inverse=True, return_counts=True)
    weights = counts.astype(float)
    if len(weights) > 1:
        weights[counts.argmax()] = min(counts.max(), (counts.sum() - counts.max()) / 4)
    ranks: Floats = (weights.cumsum() - weights / 2) / weights.sum()
    return ranks[places]
