"""The server's optimisers, and the weightings that go with them."""

import pytest
import torch

from fedpareto import Experiment
from fedpareto.core.settings.export import changed
from tests.problems import bowls, clinic, flat, patients, position, train

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.1),
}


@pytest.mark.parametrize("name", ["fsmgda", "fedavg"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_server_steps_as_torch_does_and_decays_only_the_weight_matrix(name, optimizer):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 2).double(), torch.randn(5, 3).double()
    run = train(
        rounds=6,
        model=model,
        data={"p": torch.utils.data.TensorDataset(x)},
        objectives={"a": lambda output, batch: (output - 1).square().mean()},
        local={"steps": 1, "lr": 1},
        strategy={"name": name, "optimizer": optimizer, "lr": 0.1, "weight_decay": 0.3},
    )
    theirs = OPTIMIZERS[optimizer](
        [{"params": model.weight, "weight_decay": 0.3}, {"params": model.bias}]
    )
    for _ in range(6):
        theirs.zero_grad()
        (model(x) - 1).square().mean().backward()
        theirs.step()
    torch.testing.assert_close(flat(run.model), flat(model))


def test_convex_weights_are_solved_at_unit_length_and_their_coefficients_sum_to_one():
    clients = {"p": ("a", [[1, 0]]), "q": ("b", [[0, 3]])}
    run = train(bowls(clients, local={"steps": 1, "lr": 1}, strategy={"normalize": "convex"}))
    assert run.summary["weights"] == pytest.approx({"a": 0.5, "b": 0.5})
    assert position(run.model) == pytest.approx([0.75, 0.25 * 3])


def test_a_vanishing_update_does_not_stop_the_others():
    clients = {"p": ("a", [[0.001, 0]]), "q": ("b", [[0, 3.999]])}
    strategy = {"normalize": "convex", "min_length": 0.25}
    run = train(bowls(clients, local={"steps": 1, "lr": 1}, strategy=strategy))
    share = (1 / 3.999) / (1 / 3.999 + 1 / 0.5)  # the first counts as a quarter of the mean, 2
    assert position(run.model) == pytest.approx([0.001 * (1 - share), 3.999 * share], rel=1e-5)


@pytest.mark.parametrize("sketch", [0, 4096])
def test_a_regression_is_divided_by_twice_its_running_mean_and_heads_by_the_objectives(sketch):
    base = clinic({"a": patients()}, rounds=1, local={"steps": 1, "lr": 0.1})

    def head(at, **strategy):
        run = train(changed(base, strategy={"heads": "own", "sketch": sketch, **strategy}))
        return run.model.heads[at].bias.detach(), run.history[0]["losses"]["days"]

    start = [train(changed(base, strategy={"lr": 1e-30})).model.heads[at].bias for at in (0, 2)]
    for at, origin in zip((0, 2), start, strict=True):
        plain, loss = head(at)
        scaled, _ = head(at, optimizer="momentum", scale_regression=True)
        factor = 1 / (2 * (0.9 + 0.1 * loss)) if at else 1
        torch.testing.assert_close(scaled - origin, (plain - origin) * factor / 3)


def test_adam_has_a_rate_of_its_own_by_default():
    run = train(Experiment(rounds=1, data={"clients": 1}, strategy={"optimizer": "adam"}))
    assert run.history[0]["step_size"] == 0.01
