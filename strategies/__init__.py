"""Flower strategies for several objectives and for personal models, and the min-norm solve."""

from .ditto import Ditto, best_lambda
from .fmgda import FMGDA, FSMGDA
from .maths.minnorm import min_norm

__all__ = ["FMGDA", "FSMGDA", "Ditto", "best_lambda", "min_norm"]
