"""An own loss that is no mean over rows, on a split that goes through the model in pieces."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedpareto import Objective
from fedpareto.core.errors import UserError
from fedpareto.training.engine import runtime
from fedpareto.training.evaluation import held_pieces
from tests.problems import figure, flat
from tests.training.test_own_data import X, Y, after_steps, entropy, layer, run

ROWS = TensorDataset(X, Y)
PIECES = {"steps": 1, "eval_batch_size": 5}


def gap(output, batch):
    return output[:, 0].mean() - output[:, 0] @ batch[1].float() / batch[1].sum().clamp(min=1)


LOSSES = {
    "parity": lambda output, batch: gap(output, batch) ** 2,
    "with a penalty": lambda output, batch: entropy(output, batch) + output.var(0).sum(),
    "all pairs": lambda output, batch: (output @ output.T).logsumexp(1).mean(),
}


def weighted(output, batch):
    return functional.cross_entropy(output, batch[1], weight=torch.tensor([1.0, 9.0]))


@pytest.mark.parametrize("loss", [*LOSSES.values(), weighted])
def test_the_score_is_the_whole_splits(loss):
    result = run(layer(), ROWS, Objective(loss, {"gap": gap}), local=PIECES)
    for key, function in (("loss", loss), ("gap", gap)):
        expected = function(result.model(X), (X, Y)).item()
        assert figure(result.summary, "a", key, split="train") == pytest.approx(expected, rel=1e-4)


@dataclass
class Answer:
    logits: torch.Tensor
    scale: torch.Tensor


class Pooling(nn.Linear):
    def forward(self, x):
        return Answer(super().forward(x.sum(1)), self.bias.exp())


def test_what_the_loss_does_not_read_need_not_be_joined():
    def collate(items):
        x, y = zip(*items, strict=True)
        return {"x": nn.utils.rnn.pad_sequence(x, True), "y": torch.stack(y)}

    def loss(output, batch):
        return gap(output.logits * output.scale, (None, batch["y"])) ** 2

    items = [(x.repeat(1 + at // 5, 1), y) for at, (x, y) in enumerate(ROWS)]
    result = run(layer(Pooling), {"p": items, "collate": collate}, loss, local=PIECES)
    expected = loss(result.model(collate(items)["x"]), collate(items)).item()
    assert figure(result.summary, "a", "loss", split="train") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_it_is_refused_where_the_outputs_cannot_be_held(name, monkeypatch):
    monkeypatch.setattr(held_pieces, "HELD_BYTES", 10)
    with pytest.raises(UserError, match=r"loss of a is not a mean.*eval_batch_size"):
        run(layer(), ROWS, LOSSES[name], local=PIECES)


def test_a_mean_needs_nothing_held(monkeypatch):
    monkeypatch.setattr(held_pieces, "HELD_BYTES", 10)
    result = run(layer(), ROWS, local=PIECES)
    expected = entropy(result.model(X), (X, Y)).item()
    assert figure(result.summary, "a", "loss", split="train") == pytest.approx(expected)
    some_missing = TensorDataset(X, Y.where(X[:, 1] > -0.5, -100))
    assert run(layer(), some_missing, local=PIECES).summary["status"] == "finished"


def test_a_loss_over_all_pairs_is_refused_before_it_takes_the_memory(monkeypatch):
    monkeypatch.setattr(held_pieces, "WORK_BYTES", 1000)
    with pytest.raises(UserError, match="too large"):
        run(layer(), ROWS, LOSSES["all pairs"], local=PIECES)


def test_a_full_gradient_is_the_whole_splits_or_refused(monkeypatch):
    monkeypatch.setattr(runtime, "PIECE_NUMBERS", 1)  # pieces of 128 rows
    x, y, loss = torch.randn(300, 4), torch.arange(300) // 200, LOSSES["all pairs"]
    result = run(layer(), TensorDataset(x, y), loss, strategy={"name": "fmgda"})
    torch.testing.assert_close(flat(result.model), after_steps(lambda m: loss(m(x), (x, y))))
    monkeypatch.setattr(runtime, "GRADIENT_BYTES", 1000)
    with pytest.raises(UserError, match="mini-batches"):
        run(layer(), TensorDataset(x, y), loss, strategy={"name": "fmgda"})
