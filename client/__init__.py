"""The Flower ClientApp that answers fedpareto's strategies."""

from .app import client_app

__all__ = ["client_app"]
