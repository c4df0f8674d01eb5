"""With noise, a loss has its effect or is refused, and no real row decides which."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset, default_collate

from fedpareto.core.errors import UserError
from fedpareto.privacy.dp import trial
from fedpareto.privacy.dp.noise import SecretNoise
from fedpareto.privacy.dp.per_row import PerRow
from fedpareto.privacy.dp.trial import PrivateTrial
from tests.privacy.jobs import PATHS
from tests.problems import flat, train
from tests.training.test_frozen_writes import WRITES, pair
from tests.traits import Block

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(12) % 5
WEIGHTS = torch.tensor([1.0, 1.0, 1.0, 1.0, 3.0])


@pytest.fixture(autouse=True)
def no_noise(monkeypatch):
    monkeypatch.setattr(SecretNoise, "release", lambda self, total, deviation: total)


@pytest.fixture
def at_a_site(monkeypatch):
    tried = PrivateTrial.run
    monkeypatch.setattr(PrivateTrial, "run", lambda *given: tried(*given[:-1], "site"))


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 5)


def run(loss, model=None, rows=None, **data):
    return train(
        rounds=1,
        model=model or linear(),
        data={"p": rows or TensorDataset(X, Y), **data},
        objectives={"a": loss},
        local={"steps": 1},
        privacy={"epsilon": 3.0, "rate": 1.0, "rows": 12, "clip": 1e3},
    )


def assert_one_step(result, loss, model=None):
    model = model or linear()
    loss(model).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(flat(result.model), flat(model), rtol=0, atol=1e-5)


def by_row(output, batch):
    return functional.cross_entropy(output, batch[1].long(), reduction="none")


def entropy(output, batch):
    return by_row(output, batch).mean()


def by_hand(output, batch):
    weights = WEIGHTS[batch[1].long()]
    return by_row(output, batch) @ weights / weights.sum()


def torchs(output, batch):
    return functional.cross_entropy(output, batch[1], WEIGHTS)


def parity(output, batch):
    men = (batch[0][:, 1] > 0).float()
    return entropy(output, batch) + ((men - men.mean()) * output[:, 0]).mean().abs()


NO_MEANS = {
    "torch's": torchs,
    "a module": lambda out, batch: nn.NLLLoss(WEIGHTS)(out.log_softmax(1), batch[1]),
    "by hand": by_hand,
    "parity": parity,
    "a sum": lambda out, batch: by_row(out, batch).sum(),
    "a root": lambda out, batch: entropy(out, batch).sqrt(),
    "the worst": lambda out, batch: by_row(out, batch).max(),
    "with chance": lambda out, batch: by_hand(out + torch.randn_like(out), batch),
}


@pytest.mark.parametrize("name", NO_MEANS)
def test_a_loss_that_is_no_mean_is_refused_whatever_the_rows(name):
    with pytest.raises(UserError, match="class weights"):
        run(NO_MEANS[name], rows=TensorDataset(X.abs(), Y * 0))


def test_neither_float_labels_nor_a_head_of_zeros_hide_weights():
    model = nn.Linear(4, 5)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    with pytest.raises(UserError, match="couples rows"):
        run(by_hand, model, TensorDataset(X, Y.float()))


@pytest.mark.parametrize("ignored", [0, 4])
def test_an_ignored_class_counts_for_nothing(ignored):
    result = run(lambda out, batch: functional.cross_entropy(out, batch[1], ignore_index=ignored))
    assert_one_step(result, lambda model: (by_row(model(X), (X, Y)) * (ignored != Y)).mean())


def test_the_mend_has_its_effect():
    result = run(lambda out, batch: (by_row(out, batch) * WEIGHTS[batch[1]]).mean())
    assert_one_step(result, lambda model: (by_row(model(X), (X, Y)) * WEIGHTS[Y]).mean())


def test_without_public_rows_a_site_gives_weights_their_effect(at_a_site, caplog):
    result = run(torchs, collate=default_collate)
    assert_one_step(result, lambda model: (by_row(model(X), (X, Y)) * WEIGHTS[Y]).mean())
    assert "class weights" in caplog.text
    assert result.summary["warnings"] == run(entropy, collate=default_collate).summary["warnings"]
    with pytest.raises(UserError, match="couples rows"):
        run(by_hand, collate=default_collate, public_examples=TensorDataset(-X, Y))


@pytest.mark.parametrize("loss", [torchs, by_hand])
def test_on_one_machine_an_item_lends_its_shape(loss):
    with pytest.raises(UserError, match="class weights"):
        run(loss, rows=TensorDataset(X, Y * 0), collate=default_collate)


def test_what_only_real_rows_show_stays_in_the_log(caplog):
    def loss(output, batch):
        return by_hand(output, batch) if (batch[0] == 77).any() else entropy(output, batch)

    plain = run(loss).summary
    assert "couples rows" not in caplog.text
    marked = run(loss, rows=TensorDataset(X.index_fill(1, torch.tensor(0), 77), Y)).summary
    assert "couples rows" in caplog.text
    assert (marked["status"], marked["warnings"]) == (plain["status"], plain["warnings"])


class Visits(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = nn.LSTM(1, 5, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, True, False)
        return self.rnn(packed)[1][0][-1]


def test_packed_sequences_train():
    lengths = 1 + torch.arange(12) % 4
    rows = TensorDataset(X, lengths, Y)
    result = run(lambda out, batch: entropy(out, batch[1:]), Visits(), rows)
    assert_one_step(result, lambda model: entropy(model(X, lengths), (X, Y)), Visits())


def test_a_failed_trial_names_public_examples_and_they_mend_it():
    def loss(output, batch):
        return entropy(output, (None, batch[1] - 10))

    rows = TensorDataset(X, Y + 10)
    with pytest.raises(UserError, match=r"made-up rows.*data\.public_examples"):
        run(loss, rows=rows)
    result = run(loss, rows=rows, public_examples=TensorDataset(-X, Y + 10))
    assert_one_step(result, lambda model: entropy(model(X), (X, Y)))


@pytest.mark.parametrize("way", ["in place", "through data", "replaced", "in scoring"])
def test_a_teacher_is_refused(way):
    with pytest.raises(UserError, match="teacher"):
        run(entropy, pair(WRITES[way]), TensorDataset(X, Y % 2))


@pytest.mark.parametrize("frozen", ["sent", "local"])
def test_a_write_that_no_trial_saw_reaches_no_other_row(frozen):
    def forward(block, x):
        output = block.layer(x) * block.scale.clone()
        if (x == 77).any():
            block.scale.data = block.scale.data + 1
        return output

    def build():
        return Block(forward, layer=linear(), scale=nn.Parameter(torch.ones(5), False))

    x = X.clone()
    x[3, 0] = 77
    result = run(entropy, {"factory": build(), "frozen": frozen}, TensorDataset(x, Y))
    assert_one_step(result, lambda model: entropy(model.layer(x), (x, Y)), build())


@pytest.mark.parametrize("start", [torch.ones(()), None])
def test_a_buffer_that_is_not_stored_carries_nothing_to_another_row(start):
    def forward(block, x):
        output = block.layer(x) * (1 if block.scale is None else block.scale)
        if (x == 77).any():
            block.scale = torch.tensor(2.0)
        return output

    model = Block(forward, layer=linear())
    model.register_buffer("scale", start, persistent=False)
    x = X.clone()
    x[3, 0] = 77
    result = run(entropy, model, TensorDataset(x, Y))
    assert_one_step(result, lambda layer: entropy(layer(x), (x, Y)))


def test_a_running_maximum_that_no_trial_moved_reaches_no_other_row():
    def forward(block, x):
        if block.training:
            block.most = torch.maximum(block.most, x.amax())
        return block.layer(x / block.most)

    model = Block(forward, layer=linear())
    model.register_buffer("most", torch.tensor(20.0), persistent=False)
    x = X.index_put((torch.tensor(3), torch.tensor(0)), torch.tensor(77.0))
    result = run(entropy, model, TensorDataset(x, Y))
    scaled = x / x.amax(1, keepdim=True).clamp(min=20)
    assert_one_step(result, lambda layer: entropy(layer(scaled), (x, Y)))


MASK = torch.arange(12) % 3 == 0


def masked(output, batch):
    return (by_row(output, batch) * batch[2]).sum() / batch[2].sum()


@pytest.mark.parametrize("path", PATHS)
def test_a_row_without_one_label_counts_for_its_other_objectives(path, monkeypatch):
    seen, gradients = [], PerRow.gradients
    monkeypatch.setattr(trial, "choose_path", lambda *_, **__: PATHS[path])

    def spy(self, index, weights):
        if not seen:
            seen.append(gradients(self, np.arange(12), {"a": 1.0, "b": 2.0}))
        return gradients(self, index, weights)

    monkeypatch.setattr(PerRow, "gradients", spy)
    train(
        rounds=1,
        model=linear(),
        data={"p": TensorDataset(X, Y, MASK)},
        objectives={"a": entropy, "b": masked},
        privacy={"epsilon": 3.0, "rate": 1.0, "rows": 12},
    )
    slopes = (linear()(X).softmax(1) - functional.one_hot(Y)) * (1 + 2 * MASK[:, None])
    torch.testing.assert_close(seen[0][:, -5:], slopes)


def test_a_mask_of_floats_needs_examples():
    rows = TensorDataset(X, Y, MASK.float())
    with pytest.raises(UserError, match=r"bool.*data\.public_examples"):
        run(masked, rows=rows)
    result = run(masked, rows=rows, public_examples=TensorDataset(-X, Y, MASK.float()))
    assert_one_step(result, lambda model: (by_row(model(X), (X, Y)) * MASK).mean())
