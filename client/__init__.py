"""The Flower ClientApp that answers fedpareto's strategies."""

from typing import TYPE_CHECKING

from fedpareto.core.imports import on_first_use

if TYPE_CHECKING:
    from .app import client_app

__all__ = ["client_app"]
__getattr__ = on_first_use(__name__, {"client_app": ".app"})
