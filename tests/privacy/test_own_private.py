"""A user's own model and data, under differential privacy and in secure sums."""

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from fedpareto import Objective
from fedpareto.core.errors import UserError
from fedpareto.privacy.dp.noise import SecretNoise
from tests.problems import flat, train
from tests.training import test_own_data as data
from tests.training.test_own_models import Adapted
from tests.training.test_plain_loop import X, Y, build, squared_error

NOISY = {"epsilon": 3.0, "rate": 1.0, "rows": 10, "clip": 100.0}
ROWS = TensorDataset(X, Y)
CASES = {
    "a layer used twice": lambda: {"model": build(["used twice", "tied"])},
    "a local backbone": lambda: {"model": {"factory": Adapted(), "frozen": "local"}},
    "momentum": lambda: {"model": build([]), "local": {"momentum": 0.9, "clip": 0.2}},
    "ragged items": lambda: {
        "model": data.layer(data.Summing),
        "rows": data.RAGGED[:12],
        "loss": data.entropy,
        "collate": data.padded,
    },
}


def run(privacy, model, rows=ROWS, loss=squared_error, local=(), **more):
    return train(
        rounds=1,
        model=model,
        data={
            **dict.fromkeys("pqr", (Subset(rows, range(10)), Subset(rows, range(10, 12)))),
            "split": "stable",
            **more,
        },
        objectives={"a": loss},
        local={"steps": 2, **dict(local)},
        privacy=privacy,
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("privacy", [NOISY, {"secure_sum": True}], ids=["noisy", "masked"])
def test_privacy_without_its_noise_changes_nothing(privacy, case, monkeypatch):
    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total)
    found, expected = (flat(run(chosen, **CASES[case]()).model) for chosen in (privacy, None))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("trait", "cause"),
    [
        ("reassigned buffer", r"changes 1\.mean"),
        ("scripted", r"changes 1\.1\.running_mean"),
        ("max_norm", r"changes 1\.table\.weight"),
        ("reentrant checkpoint", "use_reentrant=False"),
        ("bfloat16", "all float32"),
    ],
)
def test_what_differential_privacy_cannot_train_is_refused(trait, cause):
    with pytest.raises(UserError, match=cause):
        run(NOISY, build([trait]))


def test_a_penalty_is_refused_with_its_substitute():
    with pytest.raises(UserError, match=r"local\.weight_decay"):
        run(NOISY, build([]), loss=Objective(squared_error, penalty=lambda m: m[0].weight.sum()))


def test_own_metrics_are_said_to_be_left_out():
    loss = Objective(squared_error, {"m": squared_error})
    summary = run(NOISY | {"epsilon": 1e3, "noise_from_seed": True}, build([]), loss=loss).summary
    assert list(summary["global"]["a"]["test"]) == ["loss"]
    assert any("not its metrics" in text for text in summary["warnings"])
