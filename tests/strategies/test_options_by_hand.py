"""Options that change what a round asks for, or how it averages the replies."""

import math

import numpy as np
import pytest

from fedpareto.core.errors import UserError
from fedpareto.strategies import best_lambda, min_norm
from fedpareto.strategies.maths.sampling import sample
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
        assert sample(holdings, None, 2, np.random.default_rng(seed)) == ["left", "right"]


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
