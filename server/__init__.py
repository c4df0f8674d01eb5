"""The Flower ServerApp that runs an experiment into a run folder."""

from typing import TYPE_CHECKING

from fedpareto.core.imports import on_first_use

if TYPE_CHECKING:
    from .app import server_app

__all__ = ["server_app"]
__getattr__ = on_first_use(__name__, {"server_app": ".app"})
