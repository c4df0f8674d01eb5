"""The baseline `alone`: the better of a linear and an additive model of one site's own rows."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from fedpareto.core.schema import Feature, ObjectiveSpec
from fedpareto.data.rows import Labelled, Rows
from fedpareto.objectives.alone import plain_inputs, scales_of
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds import label_kind_of
from fedpareto.training.additive.rows import through
from fedpareto.training.models.additive import Basis, own_scales

MOST_ROWS = 50_000
"""A larger site fits on so many of its rows."""
MOST_CURVES = 200
"""With more numeric features, only the linear model is fitted."""

Design = Callable[[Rows], Floats]


class Alone:
    """Fits each label on the same `train` rows. Only a table has `features`, and so curves."""

    def __init__(self, features: list[Feature] | None, train: Rows) -> None:
        if len(train) > MOST_ROWS:
            train = train.subset(np.random.default_rng(0).permutation(len(train))[:MOST_ROWS])
        self._features = features
        self._train = train

    def fit(self, spec: ObjectiveSpec) -> Callable[[Rows], Floats] | None:
        """Return the model that predicts left-out people best, unless no row has the label."""
        train = self._train
        labels = train.labels(spec.name)[train.index].astype(np.float64)
        known = ~np.isnan(labels)
        if not known.any():
            return None
        fits = [
            (
                label_kind_of(spec).fit_alone(inputs[known], labels[known], train.people[known]),
                design,
            )
            for design, inputs in self._designs
        ]
        best, design = min(fits, key=lambda pair: pair[0].loss)
        return lambda rows: best.predict(design(rows))

    @cached_property
    def _designs(self) -> list[tuple[Design, Floats]]:
        designs = [self._linear()]
        numbers = sum(feature.categories is None for feature in self._features or ())
        if self._features and 0 < numbers <= MOST_CURVES:
            designs.append(self._additive(self._features))
        return [(design, design(self._train)) for design in designs]

    def _linear(self) -> Design:
        plain = plain_inputs(self._features)
        scales = scales_of(_encoded(self._train)[:, plain])
        return lambda rows: _encoded(rows)[:, plain] / scales

    def _additive(self, features: list[Feature]) -> Design:
        basis = Basis(features, own_scales(features, _encoded(self._train)))
        return lambda rows: through(basis, rows).double().numpy() * math.sqrt(len(features))


def _encoded(rows: Rows) -> Floats:
    assert isinstance(rows.store, Labelled)
    inputs: Floats = rows.store.x[torch.from_numpy(rows.index)].flatten(1).double().numpy()
    return inputs
