"""Models that draw or have buffers, and own datasets, train in a stack as they do in a loop."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset, default_collate

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.seeds import torch_seeded
from fedpareto.core.settings.export import changed
from fedpareto.training.engine import collating
from fedpareto.training.engine.draws import Draws, vmap_for
from tests.problems import flat, train
from tests.traits import TRAITS, Block

CPU = torch.device("cpu")


class Items:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        return self.x[at], self.y[at]


class Augmented(Items):
    def __getitem__(self, at):
        noise = torch.randn(4) + np.random.rand() + random.random()
        return self.x[at] + noise / 5, self.y[at]


class Named(Items):
    def __getitem__(self, at):
        return self.x[at], self.y[at], f"row {at}"


def squared_error(output, batch):
    return functional.mse_loss(output[:, 0], batch[1])


def experiment_with(middle, kind=TensorDataset, loss=squared_error, sizes=(30, 30, 5), **more):
    torch.manual_seed(0)
    data = {f"c{at}": kind(torch.randn(n, 4), torch.randn(n)) for at, n in enumerate(sizes)}
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Tanh(), nn.Linear(4, 2))
    objectives = {"a": loss, "b": lambda output, _: output[:, 1].square().mean()}
    local = {"steps": 3, "batch_size": 8}
    base = Experiment(
        rounds=2, model=model, data=data, objectives=objectives, local=local, personal={}
    )
    return changed(base, **more)


def state_of(run):
    models = [run.model, *map(run.personal_model, run.experiment.client_names)]
    return torch.cat([t.flatten().double() for m in models for t in m.state_dict().values()])


def assert_stack_equals_loop(experiment, stacks):
    state = torch.get_rng_state()
    stacked = state_of(train(experiment))
    assert max(stacks) > 1 and torch.get_rng_state().equal(state)
    stacks.clear()
    torch.manual_seed(5)
    looped = state_of(train(changed(experiment, local={"stack": False})))
    assert not stacks
    torch.testing.assert_close(stacked, looped, rtol=0, atol=1e-5)


DRAWS = {
    "dropout": functional.dropout,
    "transposed dropout": lambda x: functional.dropout(x.T, 0.3).T,
    "dropout in place": lambda x: functional.dropout((2 * x).T, 0.3, inplace=True).T,
    "dropout of a constant": lambda x: x + functional.dropout(torch.ones(3)),
    "alpha dropout": lambda x: functional.alpha_dropout(x, 0.3, training=True),
    "channel dropout": lambda x: functional.dropout1d(x[..., None])[..., 0],
    "randn_like": lambda x: x + torch.randn_like(x),
    "rand": lambda x: x * torch.rand(len(x), 1),
    "randint": lambda x: x + torch.randint(5, x.shape),
    "bernoulli": lambda x: x * torch.bernoulli(x.sigmoid()),
    "in place": lambda x: x * torch.empty_like(x).uniform_(),
    "normal": lambda x: torch.normal(x, 0.5),
    "gumbel": functional.gumbel_softmax,
}


@settings(max_examples=30)
@given(
    names=st.lists(st.sampled_from(list(DRAWS)), min_size=1, max_size=3),
    seeds=st.lists(st.tuples(st.integers(0, 9)), min_size=1, max_size=4),
    rows=st.integers(1, 9),
)
def test_a_lane_draws_what_it_would_alone_whoever_shares_its_stack(names, seeds, rows):
    def function(x):
        return torch.stack([DRAWS[name](x) for name in names])

    x = torch.linspace(-1, 1, len(seeds) * rows * 3).view(len(seeds), rows, 3)
    stacked = vmap_for(Draws.ANYTHING, seeds, CPU)(function)
    found = torch.stack([stacked(x), stacked(x)], 1)
    for seed, own_x, own in zip(seeds, x, found, strict=True):
        with torch_seeded(*seed):
            torch.testing.assert_close(own, torch.stack([function(own_x), function(own_x)]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[torch.randperm(3)],
        lambda x: x + torch.rand(3, generator=torch.Generator()),
    ],
)
def test_a_draw_that_is_not_lane_by_lane_is_refused(function):
    with pytest.raises(NotImplementedError):
        vmap_for(Draws.ANYTHING, [(0,), (1,), (2,)], CPU)(function)(torch.ones(3, 3))


def encoder():
    layer = nn.TransformerEncoderLayer(2, 1, 4, 0.2, batch_first=True, layer_norm_eps=0.1)
    return Block(lambda b, x: b.layer(x.view(-1, 2, 2)).flatten(1), layer=layer)


@pytest.mark.parametrize(
    ("middle", "kind", "more"),
    [
        (nn.Dropout, TensorDataset, {}),
        (lambda: nn.BatchNorm1d(4), TensorDataset, {"strategy": {"name": "scaffold"}}),
        (TRAITS["reassigned buffer"], Items, {"strategy": {"name": "fmgda"}}),
        (lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), Augmented, {}),
        (nn.Identity, Items, {"loss": lambda o, b: squared_error(o + torch.randn_like(o), b)}),
        pytest.param(encoder, TensorDataset, {}, marks=pytest.mark.slow),
    ],
)
def test_a_stack_gives_the_loops_models_and_buffers(middle, kind, more, stacks):
    assert_stack_equals_loop(experiment_with(middle(), kind, **more), stacks)


def test_small_groups_and_stacks_on_two_threads_change_no_draw(stacks, monkeypatch):
    middle = nn.Sequential(nn.Dropout(), Block(lambda _, x: DRAWS["rand"](x)))
    experiment = experiment_with(middle, Augmented, sizes=[20] * 6, rounds=1)
    whole = state_of(train(experiment))
    assert set(stacks) == {6}
    monkeypatch.setattr(collating, "MOST_AT_ONCE", 1500)
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(state_of(train(experiment)), whole, rtol=0, atol=1e-6)
    finally:
        torch.set_num_threads(1)
    assert set(stacks) == {6, 4, 2}


def test_a_model_with_several_inputs_by_name_is_stacked(stacks):
    class TwoInputs(nn.Linear):
        def forward(self, scan, dose):
            return super().forward(scan * dose[:, None])

    def named(x, y):
        return [({"scan": row, "dose": row[0]}, label) for row, label in zip(x, y, strict=True)]

    experiment = experiment_with(nn.Identity(), named, model={"factory": TwoInputs(4, 2)})
    assert_stack_equals_loop(experiment, stacks)


def test_a_collate_function_sees_each_batch_apart_and_may_reuse_its_tensor(stacks, monkeypatch):
    def centred(items):
        x, y = default_collate(items)
        return x - x.mean(0), y

    def reusing(items, kept=torch.zeros(64, 4)):  # noqa: B008
        x, y = centred(items)
        return kept[: len(x)].copy_(x), y

    experiment = experiment_with(nn.Identity(), Items, data={"collate": reusing}, rounds=1)
    found = state_of(train(experiment))
    assert stacks
    monkeypatch.setattr(collating, "MOST_FOR_A_CLIENT", 0)
    torch.testing.assert_close(found, state_of(train(experiment)), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("middle", "kind"),
    [
        (Block(lambda _, x: x * random.random()), TensorDataset),
        (Block(lambda _, x: x + np.random.rand()), Items),
        (Block(lambda _, x: x if torch.rand(()) < 0.5 else -x), TensorDataset),
        (nn.Dropout(), Named),
    ],
)
def test_what_a_stack_cannot_hold_takes_the_loop_and_repeats(middle, kind, stacks):
    experiment = experiment_with(middle, kind, rounds=1)
    first = flat(train(experiment).model)
    assert flat(train(experiment).model).equal(first) and not stacks


def test_batches_too_large_to_hold_are_read_step_by_step(stacks, monkeypatch):
    experiment = experiment_with(nn.Dropout(), Items, sizes=(30, 30), rounds=1)
    held = state_of(train(experiment))
    stacks.clear()
    monkeypatch.setattr(collating, "MOST_FOR_A_CLIENT", 200)
    torch.testing.assert_close(state_of(train(experiment)), held, rtol=0, atol=1e-5)
    assert not stacks


@pytest.mark.parametrize("kind", [TensorDataset, Items])
def test_a_failure_in_a_stack_names_the_client_and_the_cause(kind):
    def forward(_, x):
        if len(x) == 20:
            raise ValueError("twenty rows")
        return x

    with pytest.raises(UserError, match=r"step of c0.*twenty rows"):
        train(experiment_with(Block(forward), kind, local={"batch_size": 20}))


LINEAR_USES = {
    "twice": lambda b, x: b.layer(b.layer(x).tanh()),
    "also directly": lambda b, x: b.layer(x) + x @ b.layer.weight,
    "changed in place": lambda b, x: b.layer(x).relu_(),
    "on sequences": lambda b, x: b.layer(torch.stack([x, x.square()])).mean(0),
    "on a parameter": lambda b, x: x * b.layer(b.query) * b.query,
    "on a constant": lambda b, x: x * b.layer(torch.ones(4)),
    "without a gradient": lambda b, x: x + b.layer(x).detach(),
    "without a bias": lambda b, x: x + functional.linear(x.detach(), b.layer.weight).relu_(),
}


@pytest.mark.parametrize("use", LINEAR_USES)
def test_however_a_linear_layer_is_used_a_stack_takes_the_loops_steps(use, stacks):
    torch.manual_seed(0)
    middle = Block(LINEAR_USES[use], layer=nn.Linear(4, 4), query=nn.Parameter(torch.randn(4)))
    settings = {"rounds": 1, "sizes": (30, 30), "local": {"lr": 0.2}}
    assert_stack_equals_loop(experiment_with(middle, **settings), stacks)


def remembering(block, x):
    block.last = x.detach()
    return x


def listing(block, x):
    block.seen = [x.square().mean()]
    return x


def caching(block, x):
    if not hasattr(block, "ones"):
        block.ones = torch.ones_like(x[0])
    return x * block.ones


@pytest.mark.slow
@pytest.mark.parametrize("forward", [remembering, listing, caching])
def test_a_model_that_keeps_a_tensor_takes_the_loop(forward, stacks):
    found = state_of(train(experiment_with(Block(forward), Items, rounds=1)))
    assert not stacks
    plain = state_of(train(experiment_with(nn.Identity(), Items, rounds=1)))
    torch.testing.assert_close(found, plain, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_loss_that_keeps_a_tensor_never_gets_one_of_a_stack():
    log = []

    def logged(output, batch):
        log.append(squared_error(output, batch).detach())
        return squared_error(output, batch)

    train(experiment_with(nn.Identity(), Items, logged, rounds=1))
    assert torch.stack(log).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random])
def test_draws_that_the_probe_did_not_see_follow_the_seed(draw):
    middle = Block(lambda block, x: x * draw() if block.training and len(x) > 8 else x)
    experiment = experiment_with(middle, Items, local={"batch_size": 16})
    first = state_of(train(experiment))
    torch.manual_seed(5)
    looped = state_of(train(changed(experiment, local={"stack": False})))
    torch.testing.assert_close(first, looped, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_weak_branch_draws_what_it_would_in_the_loop():
    def forward(block, x):
        return x + 0.01 * functional.dropout(x.T * 1, 0.3, block.training, inplace=True).T

    experiment = experiment_with(Block(forward), rounds=1)
    looped = state_of(train(changed(experiment, local={"stack": False})))
    torch.testing.assert_close(state_of(train(experiment)), looped, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_dataset_that_fetches_batches_is_asked_for_each_apart(stacks):
    asked = []

    class Fetching(Items):
        def __getitems__(self, rows):
            asked.append(len(rows))
            return [self[row] for row in rows]

    train(experiment_with(nn.Identity(), Fetching, sizes=(30, 30), rounds=1))
    assert stacks and 8 in asked and 16 not in asked
