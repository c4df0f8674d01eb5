"""What the server knows of each of the additive model's heads, and keeps between rounds."""

import math
from dataclasses import dataclass

import numpy as np

from fedpareto.core.schema import ObjectiveSpec
from fedpareto.federation.state import RunSetup, ServerState
from fedpareto.objectives.arrays import Floats
from fedpareto.objectives.kinds import LabelKind, label_kind_of
from fedpareto.objectives.typical import Typical

CLIP = 0.8
"""A row's gradient is clipped to this, times the root of the labels that a row has."""


@dataclass(frozen=True)
class Head:
    """One label, at its `place` among the objectives, with so many training `rows`."""

    place: int
    spec: ObjectiveSpec
    kind: LabelKind
    typical: Typical
    rows: int

    def gains(self, size: float) -> Floats:
        """Return for each output what turns the sites' sum into a Newton step."""
        return size / (self.typical.curvatures * self.rows)

    def sampling_variances(self, size: float) -> Floats:
        """Return how much that step varies with the rows that were drawn, for an input of 1."""
        dispersion = size**2 if self.kind.is_squared_error else 1
        return dispersion / (self.typical.curvatures * self.rows)

    def ridges(self, size: float, noise: float) -> Floats:
        """Return the ridge of the weights' prior, and more for the `noise` on the rounds' mean."""
        tau = self.typical.prior
        return self.sampling_variances(size) / tau**2 + noise * self.gains(size) / tau


def trained_heads(setup: RunSetup) -> list[Head]:
    """Rows are counted as a private opening did, or else as the sites told."""
    heads = []
    for place, spec in enumerate(setup.task.objectives):
        if not spec.unscaled:
            rows = max(spec.rows or _told_rows(setup, spec.name), 1)
            heads.append(Head(place, spec, label_kind_of(spec), Typical.of(spec), rows))
    return heads


def clipping_bound(setup: RunSetup) -> float:
    trained = [spec.name for spec in setup.task.objectives if not spec.unscaled]
    labels = sum(_told_rows(setup, name) for name in trained)
    rows = sum(client.rows for client in setup.clients.values())
    return CLIP * math.sqrt(max(labels / max(rows, 1), 1))


def kept(state: ServerState, name: str, first: object) -> Floats:
    """Return a copy of what an earlier round kept under this name, or else of its first value."""
    return np.array(state.moments[name].numpy() if name in state.moments else first, float)


def _told_rows(setup: RunSetup, objective: str) -> int:
    return sum(client.labelled.get(objective, 0) for client in setup.clients.values())
