"""The server's steps, seen only through a run's results. Each answer is worked out by hand."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fedpareto
from tests.problems import bowls, half_square, position, train, write_rows

ONE_FULL_STEP = {"steps": 1, "lr": 1}
"""From any start, this takes a client to the mean of its rows."""


def test_a_rule_sees_mean_gradients_and_its_weights_apply_to_their_sums():
    # Two steps of ½ toward c have the gradients −c and −c/2: Δ = −1.5c, and Δ/K = −0.75c.
    seen = []

    def rule(gram, losses, state):
        seen.append(np.array(gram))
        return [1, 0.5], state

    clients = {"p": ("a", [[4, 0]]), "q": ("b", [[4, 8]])}
    run = train(bowls(clients, local={"steps": 2, "lr": 0.5}, strategy={"rule": rule}))
    np.testing.assert_allclose(seen[0], [[3 * 3, 3 * 3], [3 * 3, 3 * 3 + 6 * 6]])
    assert position(run.model) == pytest.approx([0.5 * (6 + 0.5 * 6), 0.5 * 0.5 * 12])


@pytest.mark.parametrize("name", ["fedavg", "ditto"])
def test_the_server_takes_its_rates_share_of_the_mean_difference(name):
    clients = {"p": ("a", [[4]]), "q": ("a", [[8]])}
    run = train(bowls(clients, [2.0], local=ONE_FULL_STEP, strategy={"name": name, "lr": 0.25}))
    assert position(run.model) == pytest.approx([2 + 0.25 * (6 - 2)])


@pytest.mark.parametrize("name", ["fedavg", "ditto"])
@pytest.mark.parametrize(("average", "end"), [("clients", (2 + 6) / 2), ("rows", (3 * 2 + 6) / 4)])
def test_differences_are_averaged_by_clients_or_by_rows(name, average, end):
    clients = {"p": ("a", [[2]] * 3), "q": ("a", [[6]])}
    run = train(bowls(clients, local=ONE_FULL_STEP, strategy={"name": name, "average": average}))
    assert position(run.model) == pytest.approx([end])


@pytest.mark.parametrize(
    ("aggregator", "loss"), [("mean", 17.5), ("median", 2), ("trimmed-mean", 2), ("clip", 2)]
)
def test_a_robust_run_steers_by_the_median_loss(aggregator, loss):
    # The holders of a report ½, 2 and 50, and those of b all 8. With p = 2, weights go as losses.
    clients = {f"a{c}": ("a", [[c]]) for c in (1, 2, 10)} | dict.fromkeys("pqr", ("b", [[4]]))
    strategy = {"rule": "global-criterion", "aggregator": aggregator}
    weights = train(bowls(clients, local=ONE_FULL_STEP, strategy=strategy)).summary["weights"]
    assert weights == pytest.approx({"a": loss / (loss + 8), "b": 8 / (loss + 8)})


@pytest.mark.parametrize(("curvature", "step"), [(1.79, 1), (1.81, 0.5), (3.62, 0.25)])
def test_mgda_halves_its_step_until_the_loss_falls_by_a_tenth_of_the_prediction(curvature, step):
    # At curvature h, a step s gains 1 − sh/2 of its prediction: a tenth or more while sh ≤ 1.8.
    def steep(output, batch):
        return curvature * half_square(output, batch)

    run = train(bowls({"p": ("a", [[1]])}, loss=steep, strategy={"name": "mgda"}))
    assert run.history[0]["step_size"] == step
    assert position(run.model) == pytest.approx([step * curvature])


class Logit(nn.Module):
    """Gives every row the same probability, ⅓ at first."""

    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.tensor([math.log(1 / 2)]))

    def forward(self, rows):
        return {"sick": self.x.expand(len(rows), 1)}


def q_fedavg(corrupt):
    """Σ F δ / Σ (F + δ²), in twelfths, for three honest clients and one with flipped labels."""
    honest, flipped = (math.log(1.5) + share * math.log(2) for share in (3 / 4, 1 / 4))
    squares = (3 * 5**2 + corrupt**2) / 12**2
    return (3 * honest * 5 + flipped * corrupt) / (3 * honest + flipped + squares)


# Three in four labels are positive, so an honest client moves the logit by ¾ − ⅓, or 5 twelfths.
# With flipped labels that is ¼ − ⅓, or −1. As noise it is 0, since one number has no deviation,
# and as a replacement among four clients it is −4. These are the server's steps, in twelfths.
KINDS = ("labels", "noise", "replacement")
MEANS = [(15 - 1) / 4, (15 + 0) / 4, (15 - 4) / 4]
MOVES = {
    **dict.fromkeys(["fsmgda", "fmgda", "smgda", "mgda", "fedavg", "ditto"], MEANS),
    # The corrupt client's loss is lower by ½ ln 2, so at a tilt of 2 it counts half.
    "term": [(15 - 1 / 2) / 3.5, (15 + 0) / 3.5, (15 - 4 / 2) / 3.5],
    "qffl": [q_fedavg(-1), q_fedavg(0), q_fedavg(-4)],
    # A corrupt update gets the median length and the most weight, ¼ + 0.1. Zero is left out.
    "fedmgda+": [5 * (0.65 - 0.35), 5, 5 * (0.65 - 0.35)],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MOVES)
def test_what_each_attack_does_to_each_strategys_step(name, kind):
    rows = [["age", "sick"], *([str(age), "1" if age % 4 else "0"] for age in range(20))]
    files = {client: write_rows(f"{client}.csv", rows) for client in "pqrs"}
    experiment = fedpareto.Experiment(
        rounds=1,
        data={"source": "table", "files": files, "features": ["age"], "test_fraction": 0.0},
        objectives={"sick": "binary"},
        model=Logit(),
        local=ONE_FULL_STEP,
        strategy={"name": name, **({"tilt": 2.0} if name == "term" else {})},
        attack={"kind": kind, "fraction": 0.25},
    )
    [end] = position(train(experiment).model)
    assert 12 * (end - math.log(1 / 2)) == pytest.approx(MOVES[name][KINDS.index(kind)], abs=1e-4)


@pytest.mark.parametrize("name", ["fmgda", "smgda", "fedavg", "ditto", "term"])
def test_noise_reaches_the_model_with_the_deviation_of_the_update_that_it_replaces(name):
    # Both clients have the update c, of mean 5 and deviation 3, so the model ends at (c + noise)/2.
    centre = np.tile([2.0, 8.0], 5000)
    clients = dict.fromkeys("pq", ("a", [centre.tolist()]))
    settings = {"local": ONE_FULL_STEP, "strategy": {"name": name}, "attack": {"kind": "noise"}}
    noise = 2 * np.array(position(train(bowls(clients, **settings)).model)) - centre
    assert [noise.mean(), noise.std()] == pytest.approx([0, 3], abs=0.1)
    assert np.corrcoef(noise, centre)[0, 1] == pytest.approx(0, abs=0.04)
