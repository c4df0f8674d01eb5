"""The Flower ClientApp that answers fedpareto's strategies, and Ditto's penalty for your own."""

from typing import TYPE_CHECKING

from fedpareto.core.imports import on_first_use

if TYPE_CHECKING:
    from .app import client_app
    from .proximal_term import proximal

__all__ = ["client_app", "proximal"]
__getattr__ = on_first_use(__name__, {"client_app": ".app", "proximal": ".proximal_term"})
