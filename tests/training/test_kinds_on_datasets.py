"""The built-in kinds of label, as objectives on the user's own datasets."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedpareto.core.errors import UserError
from fedpareto.privacy.dp.noise import SecretNoise
from tests.problems import figure, flat, train
from tests.training.test_own_data import X, Y

DOSE = 3 * X[:, 1] + 5
GRADE = torch.arange(24) % 3


def linear(outputs=1):
    torch.manual_seed(0)
    return nn.Linear(4, outputs)


def run(rows, objectives, model=None, data=(), **settings):
    settings = {"rounds": 1, "local": {"steps": 2}} | settings
    data = {"p": rows, "q": rows, **dict(data)}
    return train(model=model or linear(), data=data, objectives=objectives, **settings)


def by_hand(loss, outputs=1):
    model = linear(outputs)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model(X)).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    "rows",
    [
        TensorDataset(X, DOSE),
        TensorDataset(X, DOSE[:, None]),
        [(x, {"dose": float(y)}) for x, y in zip(X, DOSE, strict=True)],
        [{"x": x, "dose": y} for x, y in zip(X, DOSE, strict=True)],
    ],
)
def test_regression_is_a_squared_error(rows):
    result = run(rows, {"dose": "regression"})
    plain = by_hand(lambda output: functional.mse_loss(output[:, 0], DOSE))
    expected = plain(X)[:, 0].detach()
    assert result.predict(X)["predicted_dose"] == pytest.approx(expected.numpy(), abs=1e-5)
    error = (expected - DOSE).abs().mean().item()
    assert figure(result.summary, "dose", "mae", split="train") == pytest.approx(error, rel=1e-5)


def test_a_missing_label_is_left_out():
    result = run(TensorDataset(X, DOSE.where(Y == 1, torch.nan)), {"dose": "regression"})
    plain = by_hand(lambda output: functional.mse_loss(output[Y == 1, 0], DOSE[Y == 1]))
    torch.testing.assert_close(flat(result.model), flat(plain), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("classes", "first"), [(["low", "mid", "high"], 0), ([1, 2, 3], 1)])
def test_classes_are_declared(classes, first):
    rows, data = TensorDataset(X, GRADE + first), {"categories": {"grade": classes}}
    found = run(rows, {"grade": "multiclass"}, linear(3), data).predict(X)
    logits = by_hand(lambda output: functional.cross_entropy(output, GRADE), 3)(X)
    assert found["predicted_grade"].tolist() == [str(classes[at]) for at in logits.argmax(1)]


def test_kinds_and_own_objectives_share_a_built_in_model():
    def own(output, batch):
        return functional.mse_loss(output["own"][:, 0], batch[3])

    rows = TensorDataset(X, Y, DOSE, -DOSE)
    objectives = {"sick": "binary", "dose": "regression", "own": own}
    result = run(rows, objectives, {"name": "linear"}, rounds=25, local={"steps": 20})
    assert result.predict(X)["predicted_dose"] == pytest.approx(DOSE.numpy(), abs=0.3)
    assert figure(result.summary, "sick", "auc", split="train") > 0.95


@pytest.mark.parametrize("model", [linear(), {"name": "linear"}])
def test_privacy_without_its_noise_changes_nothing(model, monkeypatch):
    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total)
    rows = TensorDataset(X[:20], DOSE[:20]), TensorDataset(X[20:], DOSE[20:])
    data = {"ranges": {"dose": [-5, 15]}}
    private, plain = (
        run(rows, {"dose": "regression"}, model, data, privacy=privacy)
        for privacy in ({"epsilon": 3.0, "rate": 1.0, "rows": 20, "clip": 100.0}, None)
    )
    torch.testing.assert_close(flat(private.model), flat(plain.model), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "kind", "named"),
    [
        (TensorDataset(X, GRADE), "multiclass", r"data\.categories\.y"),
        (TensorDataset(X, GRADE), "binary", "item 2 of p is 2"),
        (TensorDataset(X, Y, DOSE), "regression", "Name the labels"),
        (TensorDataset(X, X), "regression", "one number"),
        ([(x, {"z": 1.0}) for x in X], "regression", "Nobody holds the objective y"),
        (TensorDataset(X, DOSE), {"kind": "survival", "event": "died"}, "needs a table"),
    ],
)
def test_labels_that_are_not_clear_are_refused(rows, kind, named):
    with pytest.raises(UserError, match=named):
        run(rows, {"y": kind})
