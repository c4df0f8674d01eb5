"""What a plain PyTorch loop trains, we train, with the same result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedpareto import Objective
from tests.problems import train
from tests.traits import OWN_TYPES, TRAITS

EVERY_TRAIT = TRAITS | OWN_TYPES
STEPS, LR = 3, 0.05
X = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))
Y = X[:, :2] * X[:, 2:]


def build(names, dtype=torch.float32):
    torch.manual_seed(0)
    blocks = [EVERY_TRAIT[name]() for name in names]
    model = nn.Sequential(nn.Linear(4, 4), *blocks, nn.Tanh(), nn.Linear(4, 2))
    return model.double() if dtype == torch.float64 else model


def squared_error(output, batch):
    return functional.mse_loss(output, batch[1].to(output.dtype))


def plain_loop(model, local, rounds=1, penalty=lambda model: 0):
    parameters, x = [p for p in model.parameters() if p.requires_grad], X.to(model[0].weight.dtype)
    decay, chosen = local.get("weight_decay", 0), local.get("optimizer")
    for _ in range(rounds):
        if chosen == "adamw":
            optimizer = torch.optim.AdamW(parameters, LR, weight_decay=decay)
        elif chosen:
            optimizer = chosen(parameters, LR, **{"weight_decay": decay} if decay else {})
        else:
            optimizer = torch.optim.SGD(
                parameters, LR, local.get("momentum", 0), weight_decay=decay
            )

        def closure():
            model.zero_grad()
            (loss := squared_error(model(x), (x, Y)) + penalty(model)).backward()
            for p in parameters:
                p.grad = p.grad if p.grad is None else p.grad.to_dense()
            if "clip" in local:
                nn.utils.clip_grad_norm_(parameters, local["clip"])
            return loss

        for _ in range(STEPS):
            optimizer.step(closure)
    return model


def federated(
    model, local, strategy="fsmgda", rounds=1, objective=squared_error, dtype=X.dtype, clients="p"
):
    return train(
        rounds=rounds,
        model=model,
        data=dict.fromkeys(clients, TensorDataset(X.to(dtype), Y)),
        objectives={"error": objective},
        local={"steps": STEPS, "lr": LR, **local},
        strategy={"name": strategy},
    )


def assert_same(found, expected):
    ours, plain = (
        {name: t.to_dense() for name, t in model.state_dict().items() if torch.is_tensor(t)}
        for model in (found, expected)
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", EVERY_TRAIT)
def test_each_trait_trains_as_in_a_plain_loop(name):
    """Two clients with the same rows share a stack, wherever the trait allows one."""
    clients = "p" if name == "autocast" else "pq"  # a stack rounds to bfloat16 at other places
    assert_same(federated(build([name]), {}, clients=clients).model, plain_loop(build([name]), {}))


def check_a_drawn_model(data, optimizer):
    names = data.draw(st.lists(st.sampled_from(list(EVERY_TRAIT)), min_size=1, max_size=4))
    local = {
        **({"optimizer": "adamw"} if optimizer == "adamw" else {}),
        **data.draw(st.sampled_from([{}, {"weight_decay": 0.1}, {"clip": 0.2}])),
    }
    if "tied by data" in names:  # torch decays such memory twice, in an order of its own
        local.pop("weight_decay", None)
    strategy = data.draw(st.sampled_from(["fsmgda", "fmgda", "fedavg"]))
    # Adam blows the rounding between two rounds up, so only float64 can be held to two.
    wide = not OWN_TYPES.keys() & set(names) and data.draw(st.booleans())
    dtype, rounds = (torch.float64, 2) if wide else (torch.float32, 1)
    run = federated(build(names, dtype), local, strategy, rounds, dtype=dtype)
    assert_same(run.model, plain_loop(build(names, dtype), local, rounds))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@settings(max_examples=10)
@given(data=st.data())
def test_a_model_drawn_from_the_traits_matches_a_plain_loop(data, optimizer):
    check_a_drawn_model(data, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@settings(max_examples=100)
@given(data=st.data())
def test_many_more_drawn_models_match(data, optimizer):
    check_a_drawn_model(data, optimizer)


@pytest.mark.parametrize(
    "local",
    [
        {"momentum": 0.9, "weight_decay": 0.1, "clip": 0.2},
        {"optimizer": torch.optim.RMSprop},
        {"optimizer": torch.optim.AdamW, "weight_decay": 0.3},
        {"optimizer": lambda parameters, lr: torch.optim.LBFGS(parameters, lr, max_iter=3)},
    ],
    ids=["momentum", "rmsprop", "adamw", "lbfgs"],
)
def test_other_optimisers_match_and_start_afresh_in_each_round(local):
    model = lambda: build(["unused"], torch.float64)  # noqa: E731
    run = federated(model(), local, rounds=2, dtype=torch.float64)
    assert_same(run.model, plain_loop(model(), local, rounds=2))


def test_a_penalty_is_part_of_the_loss():
    def penalty(model):
        return model[0].weight.abs().sum() / 10

    run = federated(build([]), {}, objective=Objective(squared_error, penalty=penalty))
    assert_same(run.model, expected := plain_loop(build([]), {}, penalty=penalty))
    loss = run.summary["global"]["error"]["train"]["loss"]["pooled"]
    assert loss == pytest.approx((squared_error(expected(X), (X, Y)) + penalty(expected)).item())
    assert not run.summary["warnings"]


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_model_is_stored_under_the_names_inside(wrap):
    assert_same(federated(wrap(build([])), {}).model, plain_loop(build([]), {}))


def test_the_callers_model_stays_as_it_is():
    federated(model := build(["batch norm", "gradient hook", "calibrated"]), {})
    assert_same(model, build(["batch norm", "gradient hook", "calibrated"]))
    assert all(parameter.grad is None for parameter in model.parameters())
