import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchjd.aggregation import FairGrad

from fedpareto.strategies.maths.fairgrad import fair_weights
from tests.problems import bowls, position, train

AWKWARD = [
    [(2e4, 0), (0, 2e4)],
    [(1e-12, 0), (0, 2e-12)],
    [(1, 2)],
    [(-3, 2), (30, -30), (-300, 0)],
    [(1, 0), (0, 100)],
    [(1, 0), (2, 0)],
    [(1, 0), (1, 0), (0, 1)],
    [(1, 0), (-1, 0)],
    [(0, 0), (1, 1)],
    [(0, 0), (0, 0)],
]


def step_of(updates, **strategy):
    """From the origin, a bowl's gradient is minus its centre, and the step is at a rate of 1."""
    clients = {f"c{at}": (f"f{at}", [list(row)]) for at, row in enumerate(updates)}
    run = train(bowls(clients, local={"steps": 1, "lr": 1}, strategy=strategy))
    return np.array(position(run.model))


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("alpha", [0.5, 1, 2, 5])
@settings(max_examples=15)
@given(seed=st.integers(0, 999), count=st.integers(2, 8))
def test_it_points_where_torchjds_fairgrad_does(alpha, seed, count):
    rng = np.random.default_rng(seed)
    updates = rng.normal(size=(count, 12)) * rng.uniform(0.5, 2, (count, 1))
    ours = fair_weights(updates @ updates.T, alpha) / np.linalg.norm(updates, axis=1) @ updates
    theirs = FairGrad(alpha)(torch.from_numpy(updates)).numpy()
    assert unit(ours) == pytest.approx(unit(theirs), abs=1e-4)


@pytest.mark.parametrize("alpha", [0.1, 1, 2, 10])
@settings(max_examples=20)
@given(
    seed=st.integers(0, 999), decades=st.sampled_from([0, 3, 10]), width=st.sampled_from([3, 60])
)
def test_forty_rows_of_any_scale_get_finite_weights(alpha, seed, decades, width):
    rng = np.random.default_rng(seed)
    updates = rng.normal(size=(40, width)) * 10 ** rng.uniform(0, decades, (40, 1))
    weights = fair_weights(updates @ updates.T, alpha)
    assert weights.min() >= 0 and weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("rule", ["nash", "fairgrad"])
@pytest.mark.parametrize("updates", AWKWARD)
def test_an_awkward_round_gives_a_finite_step_that_raises_no_objective(rule, updates):
    step, lengths = step_of(updates, rule=rule), np.linalg.norm(updates, axis=1)
    assert np.linalg.norm(step) <= lengths.max() * (1 + 1e-9)
    assert (np.array(updates) @ step >= -1e-7 * lengths.max() ** 2).all()


def test_steps_worked_by_hand_have_the_median_length():
    updates = [(1, 0, 0), (0, 8, 0), (0, 0, 27)]
    assert step_of(updates, rule="nash") == pytest.approx(8 * unit(np.ones(3)))
    # For orthogonal updates, w = length^(−2α / (1 + α)). At α = 2, w · length is length^(−1/3).
    assert step_of(updates, rule="fairgrad") == pytest.approx(8 * unit(np.array([1, 1 / 2, 1 / 3])))
    assert step_of(updates, rule="fairgrad", alpha=1) == pytest.approx(8 * unit(np.ones(3)))
