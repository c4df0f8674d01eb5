import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.federation.cohorts.sampling import ClientSampler


@given(
    rows=st.lists(
        st.sets(st.sampled_from("abcdef"), min_size=1, max_size=3), min_size=1, max_size=8
    ),
    count=st.integers(1, 8),
    seed=st.integers(0, 99),
)
def test_a_sample_covers_every_objective_whenever_its_size_allows(rows, count, seed):
    holdings = {f"c{at}": row for at, row in enumerate(rows)}
    drawn = ClientSampler([*holdings], [*holdings.values()], None).draw(
        count, np.random.default_rng(seed)
    )
    assert len(set(drawn)) == min(count, len(rows))
    everything = set().union(*rows)
    possible = any(
        set().union(*own) == everything for own in itertools.combinations(rows, len(drawn))
    )
    assert (set().union(*map(holdings.get, drawn)) == everything) == possible


def test_sampling_by_size_is_proportional():
    rng, urn = np.random.default_rng(0), ClientSampler(["a", "b"], ["x", "x"], [1, 3])
    counts = Counter(urn.draw(1, rng)[0] for _ in range(4000))
    assert counts["b"] / 4000 == pytest.approx(0.75, abs=0.02)
