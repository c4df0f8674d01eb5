"""The clients' steps, seen only through a run's results. Each answer is worked out by hand."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedpareto
from tests.problems import Point, bowls, half_square, position, train


@pytest.mark.parametrize("name", ["fsmgda", "fedavg", "local"])
def test_every_round_draws_another_mini_batch(name):
    # A step of 1 ends at its batch's mean. The rows are unit vectors, so that names the batch.
    def batch_of(round):
        clients, local = {"p": ("a", np.eye(32).tolist())}, {"steps": 1, "lr": 1, "batch_size": 4}
        run = train(bowls(clients, rounds=round, local=local, strategy={"name": name}))
        end = position(run.personal_model("p") if name == "local" else run.model)
        assert sorted(end) == [0] * 28 + [1 / 4] * 4
        return tuple(np.flatnonzero(end))

    assert len({batch_of(round) for round in (1, 2, 3)}) == 3


@pytest.mark.parametrize("stack", [True, False])
def test_dittos_loss_is_the_mean_of_a_clients_objectives(stack):
    # F = (½(x − 2)² + ½(x − 6)²)/2 has the gradient x − 4. The first step of ¼ goes from 0 to 1.
    rows = TensorDataset(torch.full((1, 1), 2.0, dtype=torch.float64))
    experiment = fedpareto.Experiment(
        rounds=1,
        model=Point([0.0]),
        data=dict.fromkeys("pqrs", rows),
        objectives={"a": half_square, "b": lambda output, batch: half_square(output - 4, batch)},
        local={"steps": 2, "lr": 0.25, "stack": stack},
        strategy={"name": "ditto"},
        personal={"lambda": 2.0},
    )
    run = train(experiment)
    assert position(run.model) == pytest.approx([1 - (1 - 4) / 4])
    assert position(run.personal_model("p")) == pytest.approx([1 - (1 - 4 + 2 * (1 - 0)) / 4])
