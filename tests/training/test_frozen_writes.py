"""A frozen parameter that the model writes to is refused by its name, however that is done."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedpareto.core.errors import UserError
from fedpareto.training.models.writes import WriteWatch
from tests.training.test_own_data import X, Y, entropy, layer, run
from tests.traits import Block

ROWS = TensorDataset(X, Y)


def late(block, weight):
    if (weight - block.teacher).norm() > 0.2:
        block.teacher.copy_(weight)


WRITES = {
    "in place": lambda block, weight: block.teacher.lerp_(weight, 0.5),
    "through data": lambda block, weight: block.teacher.data.lerp_(weight, 0.5),
    "new data": lambda block, weight: setattr(block.teacher, "data", weight.clone()),
    "replaced": lambda block, weight: setattr(block, "teacher", nn.Parameter(weight + 0, False)),
    "numpy": lambda block, weight: block.teacher.numpy().put(0, weight[0, 0].item()),
    "late": late,
    "in scoring": lambda block, weight: block.training or block.teacher.copy_(weight),
}


def pair(write, *, trainable=False):
    def forward(block, x):
        with torch.no_grad():
            write(block, block.layer.weight.detach())
        return block.layer(x)

    return Block(forward, layer=layer(), teacher=nn.Parameter(layer().weight.detach(), trainable))


@pytest.mark.parametrize("frozen", ["sent", pytest.param("local", marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", WRITES)
def test_a_write_is_refused(way, frozen):
    model = {"factory": pair(WRITES[way]), "frozen": frozen}
    with pytest.raises(UserError, match="frozen parameter teacher"):
        run(model, dict.fromkeys("pq", ROWS), local={"steps": 20})


def test_a_write_that_changes_nothing_is_no_fault():
    model = pair(lambda block, weight: block.teacher.clamp_(-9, 9))
    assert run(model, ROWS).model.teacher.equal(layer().weight)


@pytest.mark.parametrize("way", ["in place", "through data"])
def test_a_teacher_that_is_not_frozen_moves_as_in_a_plain_loop(way):
    model = pair(
        lambda block, weight: block.training and WRITES[way](block, weight), trainable=True
    )
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(6):
        optimizer.zero_grad()
        entropy(plain(X), (X, Y)).backward()
        optimizer.step()
    trained = run(model, ROWS, rounds=2, local={"steps": 3}).model
    torch.testing.assert_close(trained.teacher, plain.teacher)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("change", [torch.neg, lambda t: t / 2, lambda t: t.roll(1, 0)])
def test_the_checksums_miss_no_regular_change(dtype, change):
    tensors = {"queue": torch.rand(512, 512).to(dtype)}
    watch = WriteWatch(lambda: tensors)
    assert watch.first_changed() is None
    tensors["queue"] = change(tensors["queue"])
    assert watch.first_changed() == "queue"
