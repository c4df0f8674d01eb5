"""Federated learning with several objectives at once, on Flower and PyTorch.

    import fedpareto

    experiment = fedpareto.Experiment("experiment.toml", rounds=50)
    run = fedpareto.run(experiment, "runs/first")
    run.predict("new.csv")

`load` opens a finished run again. `Objective` and `Metric` describe an objective of your own.
`compare`, `front` and `search` are studies of many runs.
"""

import os
from typing import TYPE_CHECKING

from fedpareto.core import registry as _registry
from fedpareto.core.imports import on_first_use

# Importing a registry enters its tables in `core/registry.py`.
from fedpareto.data import registry as _sources  # noqa: F401
from fedpareto.federation import registry as _statistics  # noqa: F401
from fedpareto.objectives import registry as _kinds  # noqa: F401
from fedpareto.strategies import registry as _strategies  # noqa: F401
from fedpareto.training import registry as _attacks  # noqa: F401

if TYPE_CHECKING:
    from fedpareto.core.objective import Metric, Objective
    from fedpareto.core.settings import Experiment

    from .loading import load
    from .running import run
    from .studies.api import compare, front, search

__all__ = ["Experiment", "Metric", "Objective", "compare", "front", "load", "run", "search"]

# The settings copy a model that is given as an object, with code from a higher folder than theirs.
_registry.register("model", {"copy": "training.models.copying:copy_of"})

# Flower and Ray read these when they are imported, and every process that we start inherits them.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0"
)
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

__getattr__ = on_first_use(
    __name__,
    {
        "Experiment": ".core.settings",
        "Metric": ".core.objective",
        "Objective": ".core.objective",
        "load": ".loading",
        "run": ".running",
        "compare": ".studies.api",
        "front": ".studies.api",
        "search": ".studies.api",
    },
)


def __dir__() -> list[str]:
    return __all__
