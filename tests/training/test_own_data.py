"""The forms that a user's items, labels and metrics take."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fedpareto import Metric, Objective
from fedpareto.core.errors import UserError
from fedpareto.data.sources import datasets
from fedpareto.training.engine import runtime
from tests.problems import figure, flat, train

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def entropy(output, batch):
    return functional.cross_entropy(output, batch[1])


def run(model, data, loss=entropy, **settings):
    data = data if isinstance(data, dict) else {"p": data}
    defaults = {"rounds": 1, "local": {"steps": 2}, "objectives": {"a": loss}}
    return train(model=model, data=data, **defaults | settings)


def layer(kind=nn.Linear):
    torch.manual_seed(0)
    return kind(4, 2)


def after_steps(loss, steps=2):
    """The parameters of `layer()` after plain steps on a loss of it."""
    model = layer()
    for _ in range(steps):
        gradients = torch.autograd.grad(loss(model), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
    return flat(model)


class OfNest(nn.Linear):
    def forward(self, x):
        return super().forward(torch.cat([x["scan"], *x["labs"]], 1))


class OfTwo(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class OfKeywords(nn.Linear):
    """It is called, and answers, as a Hugging Face model does."""

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        logits = super().forward(input_ids * attention_mask)
        loss = None if labels is None else functional.cross_entropy(logits, labels)
        return {"logits": logits, "loss": loss}


def nest(x):
    return {"scan": x[..., :2], "labs": (x[..., 2:3], x[..., 3:])}


def halves(x):
    return x[..., :2], x[..., 2:]


def keywords(x):
    return {"input_ids": x, "attention_mask": torch.ones_like(x)}


FORMS = {
    "nest": (OfNest, nest, lambda x, y: (nest(x), y), entropy),
    "pair": (OfTwo, halves, lambda x, y: (halves(x), y), entropy),
    "flat pair": (OfTwo, halves, lambda x, y: (*halves(x), y), lambda o, b: entropy(o, b[1:])),
    "x": (nn.Linear, np.asarray, lambda x, y: {"x": x, 1: y}, entropy),
    "float64": (nn.Linear, torch.Tensor.double, lambda x, y: (x.double().numpy(), y), entropy),
    "keywords": (
        OfKeywords,
        keywords,
        lambda x, y: {**keywords(x), "labels": y, "id": "text"},
        lambda output, batch: output["loss"],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_item_trains_and_predicts_as_one_tensor_does(form):
    kind, inputs, item, loss = FORMS[form]
    result = run(
        layer(kind), items := list(map(item, X, Y)), loss, local={"steps": 2, "eval_batch_size": 7}
    )
    torch.testing.assert_close(flat(result.model), after_steps(lambda m: entropy(m(X), (X, Y))))
    expected = functional.linear(X, result.model.weight, result.model.bias).detach().numpy()
    for rows in (inputs(X), items):
        [predicted] = result.predict(rows).values()
        np.testing.assert_allclose(predicted, expected, atol=1e-6)


class Summing(nn.Linear):
    def forward(self, x):
        return super().forward(x.sum(1))


RAGGED = [
    (x.expand(1 + at % 3, 4) / (1 + at % 3), y) for at, (x, y) in enumerate(zip(X, Y, strict=True))
]


def padded(items):
    xs, ys = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(xs, batch_first=True), torch.stack(ys)


def test_ragged_items_need_collate_and_are_told_so():
    with pytest.raises(UserError, match=r"data\.collate"):
        run(layer(Summing), RAGGED)
    result = run(layer(Summing), {"p": RAGGED, "collate": padded})
    torch.testing.assert_close(flat(result.model), after_steps(lambda m: entropy(m(X), (X, Y))))
    expected = result.model(X[:, None]).detach()
    np.testing.assert_allclose(result.predict(RAGGED)["predicted"], expected, atol=1e-6)


def test_ragged_items_need_none_in_batches_of_one():
    result = run(layer(Summing), RAGGED, local={"steps": 1, "batch_size": 1})
    expected = entropy(result.model(X[:, None]), (X, Y)).item()
    assert figure(result.summary, "a", "loss", split="train") == pytest.approx(expected)


def test_sites_and_predictions_may_have_other_lengths():
    def of_length(length):
        return X[:, None].expand(-1, length, -1) / length

    sites = {f"p{at}": TensorDataset(of_length(n), Y) for at, n in enumerate((2, 2, 4))}
    result = run(layer(Summing), sites)
    torch.testing.assert_close(flat(result.model), after_steps(lambda m: entropy(m(X), (X, Y))))
    assert result.predict(of_length(7))["predicted"].shape == (24, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8])
def test_inputs_keep_their_type(dtype):
    class Checking(nn.Linear):
        def forward(self, x):
            return super().forward(x.float() * (x.dtype == dtype))

    x = X.abs().to(dtype)
    found = flat(run(layer(Checking), TensorDataset(x, Y)).model)
    torch.testing.assert_close(found, after_steps(lambda m: entropy(m(x.float()), (x, Y))))


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_a_stream_is_read_once_unless_it_never_ends(monkeypatch):
    found = flat(run(layer(), Stream(TensorDataset(X, Y))).model)
    torch.testing.assert_close(found, after_steps(lambda m: entropy(m(X), (X, Y))))
    monkeypatch.setattr(datasets, "MOST_STREAMED_ITEMS", 100)
    with pytest.raises(UserError, match=r"IterableDataset of p goes on.*islice"):
        run(layer(), Stream(itertools.repeat((X[0], Y[0]))))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TensorDataset(X[:0], Y[:0]), "dataset of q is empty"),
        (DataLoader(TensorDataset(X, Y)), "is a DataLoader.*Give its `dataset`"),
    ],
)
def test_data_that_cannot_train_is_named_for_what_it_is(data, cause):
    with pytest.raises(UserError, match=cause):
        run(layer(), {"p": TensorDataset(X, Y), "q": data})


@pytest.mark.parametrize("draw", [np.random.normal, random.random])
def test_one_seed_gives_one_model_whatever_an_augmentation_draws_from(draw):
    class Noisy(TensorDataset):
        def __getitem__(self, at):
            return X[at] + draw(), Y[at]

    first, second, other = (flat(run(layer(), Noisy(X, Y), seed=s).model) for s in (0, 0, 1))
    assert first.equal(second) and not first.equal(other)


def by_mask(output, batch):
    losses = functional.cross_entropy(output, batch[1], reduction="none")
    return losses.sum() / (batch[1] >= 0).sum()


def guarded(output, batch):
    return entropy(output, batch) if (batch[1] >= 0).any() else torch.tensor(0.0)


@pytest.mark.parametrize("loss", [entropy, by_mask, guarded])
def test_a_piece_without_labels_counts_for_nothing(loss, monkeypatch):
    monkeypatch.setattr(runtime.ModelRuntime, "gradient_rows", lambda *_: 8)
    y = torch.cat([torch.full((16,), -100), Y[16:]])
    sites, local = dict.fromkeys("pq", TensorDataset(X, y)), {"steps": 2, "eval_batch_size": 8}
    result = run(layer(), sites, loss, strategy={"name": "fmgda"}, local=local)
    torch.testing.assert_close(flat(result.model), after_steps(lambda m: entropy(m(X), (X, y))))
    expected = entropy(result.model(X), (X, y)).item()
    assert figure(result.summary, "a", "loss", split="train") == pytest.approx(expected)


@pytest.mark.parametrize("loss", [entropy, by_mask, guarded])
def test_a_batch_without_labels_costs_no_client_its_round(loss):
    y = torch.cat([torch.full((23,), -100), Y[23:]])
    sites, local = dict.fromkeys("pq", TensorDataset(X, y)), {"steps": 2, "batch_size": 4}
    result = run(layer(), sites, loss, rounds=4, local=local, personal={})
    assert [line["clients"] for line in result.history] == [2] * 4
    losses = [line["losses"]["a"] for line in result.history]
    assert losses[0] == pytest.approx(entropy(layer()(X), (X, y)).item()) and losses[3] < losses[0]


def test_a_client_without_any_label_does_not_hold_the_objective():
    sites = {"p": TensorDataset(X, torch.full_like(Y, -100)), "q": TensorDataset(X, Y)}
    result = run(layer(), sites)
    torch.testing.assert_close(flat(result.model), after_steps(lambda m: entropy(m(X), (X, Y))))
    assert any("p: its loss of a is NaN" in text for text in result.summary["warnings"])


def test_a_loss_that_training_makes_nan_is_not_taken_for_a_lack_of_labels():
    def loss(output, batch):
        return (output.sigmoid() - 0.1).log().mean()

    with pytest.raises(UserError, match="diverged"):
        run(layer(), TensorDataset(X / 10, Y), loss, rounds=3, local={"steps": 5, "lr": 5})


def test_a_metric_sees_the_whole_split():
    x, model = X[X[:, 0].argsort()], layer()
    model.weight.data, model.bias.data = (
        torch.tensor([[-9.0, 0, 0, 0], [9, 0, 0, 0]]),
        torch.zeros(2),
    )
    rows = TensorDataset(x, (x[:, 0] > 0).long())
    metrics = {
        "f1": Metric(lambda output, batch: (batch[1], output.argmax(1)), f1_score),
        "auc": Metric(lambda output, batch: (batch[1], output[:, 1]), roc_auc_score),
        "rows": Metric(lambda output, batch: (output,), len),
        "piece": lambda output, batch: len(output),
    }
    local = {"steps": 1, "lr": 1e-9, "eval_batch_size": 4}
    summary = run(model, (rows, rows), Objective(entropy, metrics), local=local).summary
    assert [figure(summary, "a", name) for name in metrics] == [1, 1, 24, 24]


@pytest.mark.parametrize("split", [0, 1])
def test_one_nan_label_does_not_pass_for_a_batch_without_labels(split):
    with_nan = X[:, :2].clone()
    with_nan[11, 0] = torch.nan
    sets = [TensorDataset(X, with_nan if at == split else X[:, :2]) for at in (0, 1)]
    data = {"p": tuple(sets), "q": (TensorDataset(X, X[:, :2]),) * 2}
    with pytest.raises(UserError, match="Some labels are NaN"):
        run(layer(), data, lambda output, batch: functional.mse_loss(output, batch[1]))


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor


class InDataclass(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))


def test_an_output_in_a_dataclass_hides_no_nan_and_is_predicted():
    with_nan = X.clone()
    with_nan[11, 0] = torch.nan
    data = {"p": TensorDataset(with_nan, Y), "q": TensorDataset(X, Y)}
    result = run(layer(InDataclass), data, lambda output, batch: entropy(output.logits, batch))
    assert "not finite" in " ".join(result.summary["warnings"])
    assert result.predict(X)["predicted_logits"].shape == (24, 2)


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_an_optional_argument_is_passed_by_name_or_said_to_be_left_out():
    named = [({"x": x, "mask": x > 0}, y) for x, y in zip(X, Y, strict=True)]
    result = run(layer(Masked), named)
    expected = after_steps(lambda model: entropy(model(X.relu()), (X, Y)))
    torch.testing.assert_close(flat(result.model), expected)
    assert not result.summary["warnings"]
    for rows, key in ((TensorDataset(X, X > 0, Y), 2), ([{**x, "y": y} for x, y in named], "y")):
        result = run(layer(Masked), rows, lambda out, batch, key=key: entropy(out, (X, batch[key])))
        assert "forward's mask gets nothing" in result.summary["warnings"][0]
    with pytest.raises(UserError, match="Make the input a dict"):
        run(layer(Masked), [(tuple(x.values()), y) for x, y in named])
    with pytest.raises(UserError, match=r'the batch has img\. Name the input "x"'):
        run(layer(), [{"img": x} for x in X])


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x)[:, :1].squeeze()


def test_a_last_batch_of_one_is_predicted_though_the_model_squeezes_it():
    result = run(layer(Squeezed), TensorDataset(X, Y), lambda output, _: output.square().mean())
    for rows in (X[:1], X.repeat(3, 1)[:65]):
        expected = result.model(rows).detach().reshape(-1).numpy()
        assert result.predict(rows)["predicted"] == pytest.approx(expected, abs=1e-6)
