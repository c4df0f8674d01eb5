import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto import pareto

POINTS = [(1, 4), (2, 2), (4, 1), (2, 3), (5, 5)]
lattices = st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=8)


def test_measures_worked_by_hand():
    assert pareto.non_dominated(POINTS).tolist() == [True, True, True, False, False]
    assert pareto.weakly_non_dominated(POINTS).tolist() == [True, True, True, True, False]
    assert (pareto.ideal(POINTS).tolist(), pareto.nadir(POINTS).tolist()) == ([1, 1], [4, 4])
    assert pareto.hypervolume(POINTS, (5, 5)) == 11
    assert pareto.stationarity([(3, 0), (0, 4)]) == pytest.approx(2.4**2)
    assert pareto.dominates((2, 2), (2, 3)) and not pareto.dominates((2, 2), (2, 2))


@given(lattices)
def test_the_non_dominated_set_follows_the_definition(points):
    expected = [not any(pareto.dominates(other, own) for other in points) for own in points]
    assert pareto.non_dominated(points).tolist() == expected


@given(lattices)
def test_hypervolume_counts_the_dominated_cells(points):
    cells = itertools.product(range(4), repeat=3)
    assert pareto.hypervolume(points, (4, 4, 4)) == sum(
        (np.array(points) <= c).all(1).any() for c in cells
    )
