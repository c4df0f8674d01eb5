import math

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, Krum, MultiKrum
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.federation.cohorts.accumulators import LONG_UPDATE, RunningMean
from fedpareto.strategies.base import algorithm_of
from tests.memory_grid import MemoryGrid
from tests.problems import bowls, position, train

UPDATES = [(0, 1), (2, 0), (3, 0), (3, 4), (-60, 80)]  # norms 1, 2, 3, 5 and 100
LOSSES = [5, 4, 1, 2, 9]


def aggregate(name, updates, warnings=None):
    accumulator = algorithm_of(Experiment(strategy={"aggregator": name})).accumulator(["a"], 1)
    for update, loss in zip(updates, LOSSES * 9, strict=False):
        accumulator.add(["a"], torch.tensor(np.array([update]), dtype=torch.float32), [1], [loss])
    [result] = accumulator.result(["a"]).tolist()
    if warnings is not None:
        warnings += accumulator.warnings
    return result


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mean", (-10.4, 17)),
        ("median", (2, 1)),
        ("trimmed-mean", (5 / 3, 5 / 3)),
        ("clip", (1, 1.16)),  # the last two become (1.8, 2.4) and (−1.8, 2.4)
        ("krum", (2, 0)),  # its two nearest are at 1 and 5; the others' sums are 15, 11 and 33
        ("multi-krum", (2, 1.25)),
        ("k-norm", (2, 1.25)),
        ("k-loss", (0, 1)),
    ],
)
def test_an_answer_worked_by_hand(name, expected):
    assert aggregate(name, UPDATES, warnings := []) == pytest.approx(expected)
    assert not warnings


@pytest.mark.parametrize("length", [2, LONG_UPDATE + 1])
def test_a_wave_is_averaged_in_float64_by_key_and_weight(length):
    updates = torch.tensor([2.0**100, 4, 3, 8, -(2.0**100), 6])[:, None].repeat(1, length)
    places, weights = np.array([0, 1, 2, 1, 0, 0]), np.array([2.0**40, 1, 5, 3, 2.0**40, 2.0**41])
    mean = RunningMean("abc")
    mean.add_many("abc", places, updates, weights, np.zeros(6))
    assert mean.result(["a", "b", "c"]).unique(dim=1).tolist() == [[3], [7], [3]]


@pytest.mark.parametrize(("name", "count"), [("krum", 4), ("median", 2), ("trimmed-mean", 1)])
def test_too_few_replies_for_the_guarantee_are_announced(name, count):
    assert all(map(math.isfinite, aggregate(name, UPDATES[:count], warnings := [])))
    assert f"Aggregator {name} needs" in warnings[0] and f"only {count}" in warnings[0]


@settings(max_examples=20)
@given(seed=st.integers(0, 999), count=st.integers(5, 14))
def test_flowers_own_agree_on_finite_replies(seed, count, tmp_path):
    MemoryGrid(Experiment(), tmp_path)  # lets Flower make messages
    updates = np.random.default_rng(seed).normal(size=(count, 6)).astype(np.float32)
    corrupt = count // 5
    theirs = {
        "median": FedMedian(),
        "trimmed-mean": FedTrimmedAvg(beta=0.2),
        "krum": Krum(num_malicious_nodes=corrupt),
        "multi-krum": MultiKrum(num_malicious_nodes=corrupt, num_nodes_to_select=count - corrupt),
    }
    for name, strategy in theirs.items():
        replies = [
            Message(
                RecordDict(
                    {"arrays": ArrayRecord([row]), "metrics": MetricRecord({"num-examples": 1})}
                ),
                reply_to=Message(RecordDict(), 2, "train"),
            )
            for row in updates
        ]
        [expected] = strategy.aggregate_train(1, replies)[0].to_numpy_ndarrays()
        assert aggregate(name, updates) == pytest.approx(expected, abs=1e-6)


def fair_round(clients, **strategy):
    return position(train(bowls(clients, local={"steps": 1, "lr": 0.5}, strategy=strategy)).model)


TWO = {"p": ("a", [[1]]), "q": ("a", [[-2]])}  # differences 0.5 and −1; losses 0.5 and 2


def test_term_weighs_by_the_exponential_of_the_loss():
    p, q = math.exp(0.5), math.exp(2)
    assert fair_round(TWO, name="term") == pytest.approx([(0.5 * p - q) / (p + q)])
    assert fair_round(TWO, name="term", tilt=1e4) == [-1]


def test_qffl_follows_q_fedavg():
    # L = 2, so Δw = −1 and 2, Δ = −0.5 and 4, and h = 1 + 1 and 4 + 4.
    assert fair_round(TWO, name="qffl") == pytest.approx([-3.5 / 10])


def test_fedmgda_plus_keeps_its_weights_within_epsilon_of_uniform():
    clients = {**TWO, "r": ("a", [[4]])}  # at the median length, the differences are 1, −1 and 1
    assert fair_round(clients, name="fedmgda+", epsilon=0.1) == pytest.approx(
        [1 - 2 * (1 / 3 + 0.1)]
    )
    assert fair_round(clients, name="fedmgda+", epsilon=1.0) == pytest.approx([0], abs=1e-6)
