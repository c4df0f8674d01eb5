"""Attacks on a private run, and the same attacks on a run whose protection has been removed."""

import math

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto.core.protocol import messages
from fedpareto.privacy.dp import clipping
from fedpareto.privacy.dp.noise import SecretNoise
from tests.privacy.jobs import RANGES, private, recorded
from tests.problems import patients, train

CANARIES = 1200


def detection(epsilon):
    """Each canary is alone on its coordinate, and half of them train. Return the attacker's AUC."""
    member, model = torch.arange(CANARIES) % 2 == 0, nn.Linear(CANARIES, 1, bias=False)
    nn.init.zeros_(model.weight)
    experiment = fedpareto.Experiment(
        rounds=1,
        model=model,
        data={"a": TensorDataset(1000 * torch.eye(CANARIES)[member])},
        objectives={"pull": lambda output, batch: -output.mean()},
        local={"steps": 240},
        strategy={"name": "fedavg"},
        privacy={"epsilon": epsilon, "rate": 0.05, "rows": CANARIES // 2, "noise_from_seed": True},
    )
    return roc_auc_score(member, train(experiment).model.weight.detach()[0])


def allowed(epsilon, delta=1e-5):
    """The area under the best ROC curve that (ε, δ) allows is at most this."""
    return 1 / (1 + math.exp(-epsilon)) + 2 * delta


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "expected"), [(1, 0.57), (3, 0.66), (8, 0.75)])
def test_a_canary_is_detected_no_better_than_epsilon_allows(epsilon, expected):
    found = detection(epsilon)
    assert found < allowed(epsilon) and found == pytest.approx(expected, abs=0.04)


def test_the_audit_fails_without_the_noise(monkeypatch):
    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total.double())
    assert detection(8) > allowed(8)


def test_the_audit_fails_without_the_clipping(monkeypatch):
    monkeypatch.setattr(clipping, "clip_factors", lambda norms, bound: torch.ones_like(norms))
    assert detection(8) > allowed(8)


def recovered(privacy):
    """Divide each hidden unit's weight gradients by its bias gradient, and count the rows found."""
    rows, hidden = patients(40), 8
    experiment = private(
        privacy,
        files={"a": rows},
        data={"ranges": RANGES, "test_fraction": 0.0, "min_count": 1},
        rounds=40,
        local={"steps": 1, "batch_size": 1},
        strategy={"name": "fedavg"},
    )
    _, passed = recorded(experiment)
    updates = [reply.updates[0] for _, asked, reply in passed if type(asked) is messages.Train]
    guesses = torch.cat(
        [u[: 4 * hidden].view(hidden, 4) / u[4 * hidden : 5 * hidden, None] for u in updates]
    )
    truth = torch.tensor(
        [
            [(float(age) - 55) / 35, (float(dose) - 2.5) / 2.5, ward == "north", ward != "north"]
            for age, dose, ward, *_ in rows[1:]
        ]
    )
    return int(((guesses[:, None] - truth).abs().amax(2) < 0.02).any(0).sum())


def test_the_inversion_reads_rows_from_batches_of_one():
    assert recovered(None) >= 20


def test_the_inversion_reads_no_row_at_epsilon_8():
    assert recovered({"epsilon": 8.0, "rate": 1 / 40, "rows": 40}) == 0
