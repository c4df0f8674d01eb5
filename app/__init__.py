"""Federated learning with several objectives at once, on Flower and PyTorch."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.objective import Objective
    from .core.settings import Experiment
    from .loading import load
    from .running import run

__all__ = ["Experiment", "Objective", "load", "run"]

# Flower and Ray read these when they are imported, and every process that we start inherits them.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0"
)
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

_HOMES = {
    "Experiment": ".core.settings",
    "Objective": ".core.objective",
    "load": ".loading",
    "run": ".running",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line answers without loading torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
