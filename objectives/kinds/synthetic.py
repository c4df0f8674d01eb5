"""The problems whose answers are known. The model is a point, and the rows attract it."""

from typing import Any

from fedpareto.core.objective import Objective

from .base import ObjectiveKind


def _squared_distance(point: Any, batch: Any) -> Any:
    return (point - batch[0]).square().sum(-1).mean()


class FonsecaFleming(ObjectiveKind):
    objective = Objective(lambda point, batch: -(-_squared_distance(point, batch)).expm1())


class PointEstimation(ObjectiveKind):
    objective = Objective(
        lambda point, batch: _squared_distance(point, batch) / 2,
        metrics={
            "error": lambda point, batch: (point - batch[0]).pow(2).mean(),
            "error_squared": lambda point, batch: (point - batch[0]).pow(4).mean(),
        },
    )
