"""Problems whose answers are known. The model is a point, and the rows attract it."""

import math
from typing import Any

import torch
from numpy.typing import NDArray

from fedpareto.core.schema import ObjectiveSpec, Schema
from fedpareto.core.seeds import generator
from fedpareto.data.rows import ClientData, Labelled, whole

from .base import FixedSchema


class FonsecaFleming(FixedSchema):
    """f = 1 − exp(−‖x − c‖²), with c = ±(1, 1)/√2. Clients hold f1 and f2 in turn."""

    def schema(self, name: str) -> Schema:
        specs = [ObjectiveSpec(name=f, kind="fonseca-fleming", outputs=2) for f in ("f1", "f2")]
        return Schema(input_shape=(2,), objectives=specs)

    def load(self, name: str, schema: Schema) -> ClientData:
        first = self.place_of(name) % 2 == 0
        centre = torch.full((1, 2), (1 if first else -1) / math.sqrt(2), dtype=torch.float64)
        held = torch.tensor([[0, math.nan] if first else [math.nan, 0]])
        store = Labelled(centre, held, ["f1", "f2"])
        return ClientData(whole(store, 1), whole(store, 0))

    load_corrupt = load  # there are no labels to corrupt


class PointEstimation(FixedSchema):
    """Each client estimates its own mean, drawn around 0; every dimension is a trial of its own.

    The one test row is the client's true mean.
    """

    def schema(self, name: str) -> Schema:
        size = self.job.data.dimensions
        spec = ObjectiveSpec(
            name="mean",
            kind="point-estimation",
            outputs=size,
            lower_is_better=["error", "error_squared"],
        )
        return Schema(input_shape=(size,), objectives=[spec])

    def load(self, name: str, schema: Schema) -> ClientData:
        return self._draw(name, self.job.data.tau)

    def load_corrupt(self, name: str, schema: Schema) -> ClientData:
        return self._draw(name, self.job.data.tau_corrupt)

    def _draw(self, name: str, tau: float) -> ClientData:
        data, rng = self.job.data, generator(self.job.seed, "point", name)
        truth = rng.normal(0, tau, (1, data.dimensions))
        samples = rng.normal(truth, data.sigma, (data.samples, data.dimensions))
        return ClientData(whole(_points(samples), data.samples), whole(_points(truth), 1))


def _points(points: NDArray[Any]) -> Labelled:
    return Labelled(torch.from_numpy(points), torch.zeros(len(points), 0), [])
