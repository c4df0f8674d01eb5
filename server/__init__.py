"""The Flower ServerApp that runs an experiment into a run folder."""

from .app import server_app

__all__ = ["server_app"]
