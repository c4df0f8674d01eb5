import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.core.sums import Sums, Weighted

arrays = st.builds(
    Weighted, st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=2), st.integers(1, 1000)
)
sums = st.dictionaries(st.sampled_from([("a",), ("b", "x"), ("b", "y")]), arrays).map(Sums)


def test_two_sites_by_hand():
    first = Sums({("loss", "a"): Weighted([1.0], 1), ("loss", "b"): Weighted([7.0], 2)})
    second = Sums({("loss", "a"): Weighted([5.0], 3), ("update",): Weighted([0.5], 3)})
    losses = (first + second).of_kind("loss")
    assert {name: (own.values[0], own.weight) for name, own in losses.items()} == {
        "a": (4.0, 4),
        "b": (7.0, 2),
    }
    assert losses["a"].counts == [16] and (first + second).of_kind("update") == {}
    assert first["loss", "a"] == Weighted([1.0], 1)


@given(st.lists(sums, max_size=5), st.randoms(use_true_random=False))
def test_sites_add_in_any_order_to_the_weighted_mean(sites, rng):
    pooled = sum(rng.sample(sites, len(sites)), Sums())
    assert pooled.keys() == {label for site in sites for label in site}
    for label, (mean, weight) in pooled.items():
        values, weights = zip(*(site[label] for site in sites if label in site), strict=True)
        assert weight == sum(weights)
        assert list(mean) == pytest.approx(np.average(values, 0, weights), abs=1e-6)
