import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.strategies.base import algorithm_of
from fedpareto.strategies.registry import RULES
from fedpareto.strategies.rules.base import RuleContext

SETTINGS = {
    "preference": {"a": 0.5, "b": 0.3, "c": 0.2, "d": 0.05},
    "limits": {"b": 0.4, "d": 1.0},
    "order": list("cabd"),
    "utility": lambda f: -f["a"] * f["b"] - sum(f.values()),
}


def weigh(rule, gram, losses, strategy=SETTINGS, step=0.1, elapsed=0.3, state=None):
    chosen = algorithm_of(Experiment(strategy={"rule": rule, **strategy})).weighting
    context = RuleContext(sorted(losses), step, elapsed)
    weights, state = chosen.weights(np.array(gram, float), losses, state or {}, context)
    json.dumps(state, allow_nan=False)
    return weights


@pytest.mark.parametrize("rule", [name for name, code in RULES.items() if "torchjd" not in code])
@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    order=st.permutations(range(4)),
    family=st.sampled_from(["plain", "spread", "tiny", "huge", "zero row", "flat"]),
)
def test_weights_are_finite_and_follow_a_reordering(rule, seed, order, family):
    rng = np.random.default_rng(seed)
    updates = rng.normal(size=(4, 2 if family == "flat" else 9))
    scales = {"spread": 10 ** rng.uniform(-1, 1, (4, 1)), "tiny": 1e-9, "huge": 1e4}
    updates *= scales.get(family, 1)
    updates[0] *= family != "zero row"
    losses = list(zip("abcd", rng.uniform(0, 2, 4), strict=True))
    first = weigh(rule, updates @ updates.T, dict(losses))
    second = weigh(rule, updates[order] @ updates[order].T, dict(losses[at] for at in order))
    assert np.isfinite(first).all() and first.min() >= 0 and first.sum() > 0
    if family == "flat":  # the weights need not be unique, but the step is
        assert second @ updates[order] == pytest.approx(first @ updates, abs=1e-4)
    else:
        assert second == pytest.approx(first[order], abs=1e-4)


def test_weights_worked_by_hand():
    losses, wish = {"a": 1.0, "b": 3.0}, {"preference": {"a": 3, "b": 1}}
    assert weigh("linear", np.eye(2), losses, wish) == pytest.approx([0.75, 0.25])
    assert weigh("global-criterion", np.eye(2), losses, {"p": 3}) == pytest.approx([0.1, 0.9])
    assert weigh("utility", np.eye(2), losses) == pytest.approx([4, 2])
    # With no step to predict, this is the softmax of (0.49, 0.5) at a temperature of 0.01.
    near = weigh("chebyshev", np.eye(2), {"a": 0.98, "b": 1.0}, {}, step=0)
    assert near == pytest.approx([1 / (1 + math.e), 1 / (1 + 1 / math.e)])
    # α maximises 0.5α + 0.55(1 − α) − 0.3 · 0.25 (α² + (1 − α)²) at 1/3.
    assert weigh("wc-mgda", np.eye(2), {"a": 1.0, "b": 1.1}, {}) == pytest.approx([1 / 3, 2 / 3])
