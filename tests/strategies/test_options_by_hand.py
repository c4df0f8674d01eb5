"""Options that change what a round asks for, or how it averages the replies."""

import math

import numpy as np
import pytest
import torch

from fedpareto.core.errors import UserError
from fedpareto.federation.cohorts.accumulators import RunningMean
from fedpareto.federation.cohorts.sampling import ClientSampler
from fedpareto.strategies import best_lambda, min_norm
from tests.problems import bowls, half_square, position, train

ONE_FULL_STEP = {"steps": 1, "lr": 1}
"""From any start, this takes a client to the mean of its rows."""
UNEVEN = {"p": ("a", [[2], [4]])}
"""From the origin, the loss is 5 over both rows, and 2 or 8 over one."""


@pytest.mark.parametrize(("share", "f"), [(0.0, 0), (0.01, 1), (0.28, 1), (0.3, 2)])
def test_the_share_assumed_corrupt_rounds_down_but_not_to_nobody(share, f):
    rows = [1, 2, 4, 8, 16, 32, 64]
    clients = {f"c{row}": ("a", [[row]]) for row in rows}
    strategy = {"name": "fedavg", "aggregator": "k-norm", "assumed_corrupt": share}
    run = train(bowls(clients, local=ONE_FULL_STEP, strategy=strategy))
    assert position(run.model) == pytest.approx([np.mean(rows[: 7 - f])])


@pytest.mark.parametrize(("average", "weight"), [("clients", 1), ("rows", 3)])
def test_term_counts_clients_or_rows(average, weight):
    clients = {"p": ("a", [[1]] * 3), "q": ("a", [[-2]])}
    p, q = weight * math.exp(0.5), math.exp(2)
    run = train(bowls(clients, local=ONE_FULL_STEP, strategy={"name": "term", "average": average}))
    assert position(run.model) == pytest.approx([(p - 2 * q) / (p + q)])


@pytest.mark.parametrize(
    ("strategy", "exact"),
    [
        ({}, False),
        ({"rule": "linear"}, False),
        ({"rule": "chebyshev"}, True),
        ({"rule": lambda gram, losses, state: ([1], state)}, True),
        ({"aggregator": "k-loss"}, True),
        ({"name": "fedavg"}, False),
        ({"name": "fedavg", "aggregator": "k-loss"}, True),
        ({"name": "qffl"}, True),
    ],
)
def test_losses_cover_all_rows_only_where_they_steer(strategy, exact):
    run = train(bowls(UNEVEN, local={"steps": 1, "batch_size": 1}, strategy=strategy))
    assert run.history[0]["losses"]["a"] in ([5] if exact else [2, 8])


@pytest.mark.parametrize(("name", "ends"), [("fmgda", [3]), ("fsmgda", [2, 4]), ("smgda", [2, 4])])
def test_only_the_stochastic_methods_step_on_a_batch(name, ends):
    run = train(bowls(UNEVEN, local={**ONE_FULL_STEP, "batch_size": 1}, strategy={"name": name}))
    assert position(run.model)[0] in ends


@pytest.mark.parametrize(("true", "rounds"), [(True, 2), (False, 3)])
def test_a_run_stops_by_the_measure_that_it_was_given(true, rounds):
    # Each round halves the gradient, from 4. The true measure is taken after the step.
    settings = {"rounds": 9, "evaluate_every": 1, "stop_below": 2, "local": {"steps": 1, "lr": 0.5}}
    run = train(bowls({"p": ("a", [[4]])}, strategy={"true_stationarity": true}, **settings))
    assert [line["stationarity"] for line in run.history] == [16, 4, 1][:rounds]


@pytest.mark.parametrize(("halvings", "step"), [(24, 2**-24), (25, 0)])
def test_the_line_search_stays_put_after_24_halvings(halvings, step):
    def steep(output, batch):
        return 2**halvings * half_square(output, batch)

    run = train(bowls({"p": ("a", [[1]])}, loss=steep, strategy={"name": "mgda"}))
    assert run.history[0]["step_size"] == step and position(run.model) == [float(step > 0)]


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(("gap", "stationary"), [(1e-4, False), (5e-8, True)])
def test_whether_updates_cancel_does_not_depend_on_their_unit(scale, gap, stationary):
    assert min_norm(scale * np.array([[1, gap], [-1, gap]])).stationary == stationary


def test_a_sample_finds_the_cover_that_greed_misses():
    holdings = {"largest": "bcde", "left": "abc", "right": "def"}
    for seed in range(9):
        assert ClientSampler([*holdings], [*holdings.values()], None).draw(
            2, np.random.default_rng(seed)
        ) == ["left", "right"]


def test_limits_on_every_objective_leave_none_to_minimise():
    with pytest.raises(UserError, match="must leave out at least one objective"):
        train(bowls(UNEVEN, strategy={"rule": "epsilon-constraint", "limits": {"a": 1.0}}))


def test_the_highest_floor_gives_equal_weights():
    clients = {"p": ("a", [[1]]), "q": ("b", [[9]])}
    run = train(bowls(clients, local=ONE_FULL_STEP, strategy={"min_weight": 0.5}))
    assert position(run.model) == pytest.approx([5])


def test_the_best_lambda_with_and_without_corrupt_clients():
    problem = {"sigma": 6, "samples": 2, "tau": 3, "clients": 5}
    assert best_lambda(**problem) == pytest.approx(36 / 2 / 9)
    assert best_lambda(**problem, corrupt=2, tau_corrupt=7) == pytest.approx(18 * 5 / (45 + 20))


def test_both_measures_are_of_mean_gradients_and_the_true_one_of_all_rows():
    # Two steps of ½ toward 3 have the gradients −3 and −1.5, and end at 2.25.
    local, strategy = {"steps": 2, "lr": 0.5}, {"name": "fmgda", "true_stationarity": True}
    summary = train(bowls(UNEVEN, local=local, strategy=strategy)).summary
    assert summary["stationarity"] == pytest.approx(2.25**2)
    assert summary["true_stationarity"] == pytest.approx(0.75**2)
    local = {**ONE_FULL_STEP, "batch_size": 1}
    summary = train(bowls(UNEVEN, local=local, strategy={"true_stationarity": True})).summary
    assert summary["true_stationarity"] == pytest.approx(1)  # from 2 or 4, to 3


def test_a_running_mean_weighs_each_objective_apart_and_leaves_out_an_idle_one():
    mean = RunningMean("abc", by_rows=True)
    mean.add(list("abc"), torch.tensor([[4.0], [4.0], [4.0]]), [1, 1, 3], [0] * 3)
    mean.add(["c"], torch.tensor([[8.0]]), [1], [0])
    assert mean.result(["a", "c"]).tolist() == [[4], [5]]


def test_a_sample_too_small_to_cover_every_objective_covers_the_most():
    holdings = {"p": "abc", "q": "ab", "r": "de", "s": "f", "t": "c"}
    for seed in range(9):
        assert ClientSampler([*holdings], [*holdings.values()], None).draw(
            2, np.random.default_rng(seed)
        ) == ["p", "r"]


def test_mgda_goes_by_the_objective_that_falls_least():
    # The weights are (1, 0). A step of 1 solves a, but leaves b at ½.
    def bowl(output, batch):
        return half_square(output, batch) * (4 if batch[0].mean() < 1 else 1)

    clients = {"p": ("a", [[1]]), "q": ("b", [[0.5]])}
    run = train(bowls(clients, loss=bowl, strategy={"name": "mgda", "normalize": False}))
    assert run.history[0]["step_size"] == 0.5


def test_the_line_search_counts_the_fall_of_the_weight_decay():
    # From 3, the loss ½ (x − 3)² + ¼ x² falls from 2.25 to 1.6875 at 1.5.
    settings = {"local": {"weight_decay": 0.5}, "strategy": {"name": "mgda"}}
    assert position(train(bowls({"p": ("a", [[3]])}, [3.0], **settings)).model) == [1.5]
    # For ½ x² + ½ x², a whole step swings from 3 to −3, where nothing has fallen.
    settings["local"] = {"weight_decay": 1.0}
    assert position(train(bowls({"p": ("a", [[0]])}, [3.0], **settings)).model) == [0]
