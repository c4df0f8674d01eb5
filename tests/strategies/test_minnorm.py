import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.strategies import min_norm


@pytest.mark.parametrize(
    ("updates", "weights"),
    [
        ([(2e4, 0), (0, 2e4)], [0.5, 0.5]),
        ([(1e-12, 0), (0, 2e-12)], [0.8, 0.2]),
        ([(1, 2)], [1]),
        ([(-3, 2), (30, -30), (-300, 0)], [0.922858, 0.077142, 0]),
        ([(1, 0), (0, 100)], [0.9999, 0.0001]),
    ],
)
def test_known_weights_whose_step_lowers_every_objective(updates, weights):
    found = min_norm(updates)
    assert found.weights == pytest.approx(weights, abs=1e-6)
    assert (np.array(updates) @ found.direction > 0).all() and not found.stationary


def test_a_longer_parallel_update_gets_exactly_nothing():
    assert min_norm([(1, 0), (2, 0)]).weights.tolist() == [1, 0]


def test_equal_updates_leave_the_step_unique():
    assert min_norm([(1, 0), (1, 0), (0, 1)]).direction == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("updates", [[(1, 0), (-1, 0)], [(0, 0), (1, 1)], [(0, 0), (0, 0)]])
def test_a_zero_step_is_reported_as_stationary(updates):
    found = min_norm(updates)
    assert found.direction == pytest.approx([0, 0], abs=1e-12) and found.stationary


def test_normalising_solves_at_the_median_length():
    found = min_norm([(1, 0), (0, 100)], normalize=True)
    assert found.weights == pytest.approx([0.5, 0.5])
    assert found.direction == pytest.approx([25.25, 25.25])


def test_normalising_leaves_a_zero_update_out():
    assert min_norm([(0, 0), (1, 1)], normalize=True).direction == pytest.approx([1, 1])


def test_min_weight_is_a_floor():
    assert min_norm([(1, 0), (0, 100)], min_weight=0.2).weights == pytest.approx([0.8, 0.2])
    assert min_norm([(1, 0), (0, 2)], min_weight=0.1).weights == pytest.approx([0.8, 0.2])
    assert min_norm([(1, 0), (0, 2)], min_weight=0.5).weights == pytest.approx([0.5, 0.5])


@given(seed=st.integers(0, 10_000), decades=st.sampled_from([0, 3, 10]), width=st.integers(50, 200))
def test_forty_rows_of_any_scale_meet_the_optimality_conditions(seed, decades, width):
    rng = np.random.default_rng(seed)
    updates = rng.normal(size=(40, width)) * 10 ** rng.uniform(0, decades, (40, 1))
    found = min_norm(updates)
    length = np.linalg.norm(found.direction)
    slack = (updates @ found.direction - length**2) / (np.linalg.norm(updates, axis=1) * length)
    assert found.weights.min() >= 0 and found.weights.sum() == pytest.approx(1)
    assert slack.min() > -1e-9 and abs(slack[found.weights > 0]).max() < 1e-9


@pytest.mark.parametrize("updates", [[], [1, 2], [(np.nan, 0)]])
def test_what_is_no_matrix_of_numbers_is_refused(updates):
    with pytest.raises(ValueError, match="matrix of finite numbers"):
        min_norm(updates)
