"""What each feature adds to a label's score in an additive model. parts.html draws the curves."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from fedpareto.core.schema import Feature, ObjectiveSpec
from fedpareto.loading import choose_model, load
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds import label_kind_of
from fedpareto.objectives.kinds.label import prediction_column

from .drawing import short
from .outcome import number

if TYPE_CHECKING:  # it imports the readers of tables, which other reports do without
    from fedpareto.predicting.tables import Predictor

POINTS = 24
MOST_CURVES = 40
"""For each score, so many of the strongest features are drawn."""
MOST_SCORES = 60
MOST_CATEGORIES = 12


@dataclass(frozen=True)
class Curve:
    """`points` lie in the unit square, where a height of ½ adds nothing.

    A number has the `ticks` of its two ends. A category has one for each point.
    """

    feature: str
    points: list[tuple[float, float]]
    ticks: list[str]
    is_number: bool


@dataclass(frozen=True)
class Curves:
    """One score's curves, the strongest first. All reach from minus `reach` to plus `reach`."""

    title: str
    unit: str
    reach: str
    curves: list[Curve]


@dataclass(frozen=True)
class _Sweep:
    """Encoded rows that differ only in one feature, and where each lies along its axis."""

    rows: Floats
    places: Floats
    ticks: list[str]


def feature_curves(folder: Path) -> list[Curves]:
    """Draw the model that `predict` would use for this run folder or state folder."""
    predictor, _ = choose_model(load(folder), None)
    features = predictor.features
    starts = np.cumsum([0, *(feature.width for feature in features)])
    sweeps = {}
    for feature, start in zip(features, starts, strict=False):
        if feature.categories or (feature.used and feature.quantiles):
            sweeps[feature.name] = _sweep(feature, start, starts[-1])
    outputs = {
        name: predictor.outputs(torch.from_numpy(sweep.rows)) for name, sweep in sweeps.items()
    }

    def curves_of(spec: ObjectiveSpec, output: int, title: str, unit: str) -> Curves:
        effects = {}
        for name, found in outputs.items():
            scores = found[prediction_column(spec.name)][:, output].double().numpy() * spec.scale
            effects[name] = scores - np.median(scores)
        reach = max((float(abs(own).max()) for own in effects.values()), default=0) or 1.0
        strongest = sorted(effects, key=lambda name: -np.ptp(effects[name]))[:MOST_CURVES]
        numbers = {feature.name for feature in features if feature.categories is None}
        curves = []
        for name in strongest:
            points = np.column_stack([sweeps[name].places, (1 + effects[name] / reach) / 2])
            drawn = list(map(tuple, points.round(3).tolist()))
            curves.append(Curve(short(name), drawn, sweeps[name].ticks, name in numbers))
        return Curves(title, unit, number(reach), curves)

    return list(itertools.starmap(curves_of, itertools.islice(_scores(predictor), MOST_SCORES)))


def _scores(predictor: "Predictor") -> Iterator[tuple[ObjectiveSpec, int, str, str]]:
    """Yield each output that depends on the features, with its title and its unit."""
    for spec in predictor.answered:
        kind = label_kind_of(spec)
        unit = "in the label's own unit" if kind.is_squared_error else "on a logarithmic scale"
        classes = spec.classes[-kind.score_outputs :]
        for output in range(kind.score_outputs):
            title = f"{spec.name}: {classes[output]}" if classes else spec.name
            yield spec, output, title, unit


def _sweep(feature: Feature, start: int, width: int) -> _Sweep:
    if feature.categories:
        shares = np.array(feature.shares or [1] * feature.width)
        shown = np.sort(np.argsort(-shares, kind="stable")[:MOST_CATEGORIES])
        rows = np.zeros((len(shown), width))
        rows[np.arange(len(shown)), start + shown] = 1
        ticks = [short(feature.categories[at], 12) for at in shown]
        return _Sweep(rows, (np.arange(len(shown)) + 0.5) / len(shown), ticks)
    low, high = np.quantile(feature.quantiles, [0.02, 0.98], method="nearest").tolist()
    if low == high:  # nearly all values are one, or nobody counted them
        low, high = (low, low + 3) if low else (-1.0, 1.0)
    rows = np.zeros((POINTS, width))
    rows[:, start] = np.linspace(low, high, POINTS)
    ticks = [f"{feature.offset + feature.scale * z:.4g}" for z in (low, high)]
    return _Sweep(rows, np.linspace(0, 1, POINTS), ticks)
