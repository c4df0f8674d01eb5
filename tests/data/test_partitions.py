import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto.core.errors import UserError
from fedpareto.core.settings.sections import Data
from fedpareto.data.partitions import partition

TRAIN, TEST = np.arange(60_000) % 10, np.arange(10_000) % 10


def deal(train, test, clients, seed=0, **settings):
    dealt = partition(Data(**settings), train, test, clients, np.random.default_rng(seed))
    for labels, parts in zip((train, test), dealt, strict=True):
        assert len(parts) == clients
        assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    return dealt


@pytest.mark.parametrize("least", [40, 60])
def test_a_skewed_partition_of_many_clients_gives_each_its_least(least):
    train, _ = deal(TRAIN, TEST, 1000, partition="dirichlet", alpha=0.1, min_rows=least)
    assert min(map(len, train)) >= least
    assert np.mean([np.bincount(TRAIN[rows]).max() / len(rows) for rows in train]) > 0.5


def test_an_impossible_least_is_refused():
    with pytest.raises(UserError, match="impossible"):
        deal(TRAIN, TEST, 1000, partition="dirichlet", alpha=0.1, min_rows=61)


@given(
    kind=st.sampled_from(["iid", "classes", "dirichlet"]),
    sizes=st.sampled_from(["equal", "lognormal"]),
    alpha=st.sampled_from([1e-3, 0.1, 10.0]),
    clients=st.integers(2, 100),
    seed=st.integers(0, 99),
)
def test_rare_classes_leave_no_row_out_and_no_client_empty(kind, sizes, alpha, clients, seed):
    labels = np.array([0] * 98 + [1, 2])
    train, _ = deal(labels, labels[::-3], clients, seed, partition=kind, sizes=sizes, alpha=alpha)
    assert min(map(len, train)) >= 1


def test_test_rows_are_dealt_like_training_rows():
    train, test = deal(
        TRAIN, TEST, 20, partition="classes", classes_per_client=2, sizes="lognormal"
    )
    for own, held_out in zip(train, test, strict=True):
        counts = np.bincount(TRAIN[own], minlength=10)
        assert np.count_nonzero(counts) == 2
        assert np.bincount(TEST[held_out], minlength=10) == pytest.approx(counts / 6, abs=1)


def test_equal_sizes_are_equal():
    assert set(map(len, deal(TRAIN, TEST, 7)[0])) == {8571, 8572}
