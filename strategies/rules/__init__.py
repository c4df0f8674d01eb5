"""The table of weighting rules. A rule maps (Gram matrix, losses, state) to (weights, state)."""

from . import chebyshev, constrained, scalarising
from .base import BuiltInRule, RuleContext, State

__all__ = ["RULES", "RuleContext", "State"]

RULES: dict[str, BuiltInRule] = {
    "min-norm": scalarising.min_norm,
    "linear": scalarising.linear,
    "global-criterion": scalarising.global_criterion,
    "utility": scalarising.utility,
    "chebyshev": chebyshev.chebyshev,
    "wc-mgda": chebyshev.wc_mgda,
    "epsilon-constraint": constrained.epsilon_constraint,
    "lexicographic": constrained.lexicographic,
}
