"""Flower strategies for several objectives and for personal models, and the min-norm solve."""

from typing import TYPE_CHECKING

from fedpareto.core.imports import on_first_use

from .ditto import best_lambda
from .maths.minnorm import min_norm

if TYPE_CHECKING:
    from .runtime.forms import FMGDA, FSMGDA, Ditto

__all__ = ["FMGDA", "FSMGDA", "Ditto", "best_lambda", "min_norm"]
__getattr__ = on_first_use(__name__, dict.fromkeys(__all__, ".runtime.forms"))
