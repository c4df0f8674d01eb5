"""Flower strategies for several objectives and for personal models, and the min-norm solve."""

from typing import TYPE_CHECKING

from fedpareto.core.imports import on_first_use

if TYPE_CHECKING:
    from fedpareto.strategies.flower.forms import FMGDA, FSMGDA, Ditto
    from fedpareto.strategies.maths.minnorm import min_norm

    from .ditto import best_lambda

__all__ = ["FMGDA", "FSMGDA", "Ditto", "best_lambda", "min_norm"]
__getattr__ = on_first_use(
    __name__,
    {
        "FMGDA": ".flower.forms",
        "FSMGDA": ".flower.forms",
        "Ditto": ".flower.forms",
        "best_lambda": ".ditto",
        "min_norm": ".maths.minnorm",
    },
)
