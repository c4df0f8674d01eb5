import runpy

import pytest
import torch
from torch import nn

import fedpareto
from fedpareto import Experiment, Objective
from fedpareto.core.errors import UserError
from tests.problems import EXAMPLES, figure, flat, train


@pytest.mark.slow
def test_the_researchers_script_is_short_and_learns(capsys):
    script = EXAMPLES / "own-model/train.py"
    torch.manual_seed(0)
    runpy.run_path(script)
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
    assert len(script.read_text().splitlines()) < 30


@pytest.mark.slow
def test_a_fairness_penalty_on_the_same_output_narrows_the_gap(data_file):
    data_file("heart-disease")
    gaps, losses = [], []
    for share in (0.99, 0.1):
        strategy = {"preference": {"disease": share, "parity": 1 - share}}
        summary = train(
            Experiment(EXAMPLES / "fairness/experiment.toml", rounds=100, strategy=strategy)
        ).summary
        gaps.append(figure(summary, "parity", "gap", split="train"))
        losses.append(figure(summary, "disease", "loss", split="train"))
    assert gaps[1] < gaps[0] / 2 and losses[1] > losses[0]


@pytest.mark.slow
def test_the_flower_datasets_example_learns():
    pytest.importorskip("flwr_datasets")
    summary = train(Experiment(EXAMPLES / "flower-datasets/experiment.toml")).summary
    assert figure(summary, "digit", model="personal") > 0.85


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"x": torch.ones(2) * index / 20 + torch.rand(2), "y": float(index)}


def own(**changes):
    loss = Objective(lambda out, batch: (out[:, 0] - batch["y"]).square().mean())
    settings = {"model": nn.Linear(2, 1), "data": {"a": Noisy()}, "objectives": {"y": loss}}
    return Experiment(rounds=2, local={"lr": 0.01, "batch_size": 4}, **settings | changes)


def test_a_dataset_that_draws_random_numbers_repeats_and_the_callers_model_is_untouched():
    model = nn.Linear(2, 1)
    before, first = flat(model), train(own(model=model), "run")
    assert flat(train(own(model=model)).model).equal(flat(first.model))
    assert flat(model).equal(before) and not flat(first.model).equal(before)
    with pytest.raises(UserError, match=r"load\(path, model=\.\.\.\)"):
        _ = fedpareto.load("run").model
    assert flat(fedpareto.load("run", model=model).model).equal(flat(first.model))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": nn.Linear(3, 1)}, "with rows of shape"),
        ({"model": nn.Linear(2, 1).requires_grad_(False)}, "needs trainable parameters"),
        ({"objectives": {"y": lambda out, batch: out}}, "must return one number"),
        ({"objectives": {"y": lambda out, batch: out.detach().mean()}}, "no trainable parameter"),
        ({"objectives": {"y": lambda out, batch: batch["z"]}}, "test_api.py, line"),
        ({"strategy": {"rule": lambda gram, losses, state: [1, 2, 3]}}, "strategy.rule"),
        ({"data": {"a": torch.utils.data.DataLoader(Noisy())}}, "Dataset"),
    ],
)
def test_a_mistake_in_the_users_code_is_named(changes, words):
    with pytest.raises(UserError, match=words):
        train(own(**changes))


def test_a_step_that_fails_on_one_clients_rows_names_the_client():
    def rows(count):
        return torch.utils.data.TensorDataset(torch.randn(count, 2))

    experiment = fedpareto.Experiment(
        model=torch.nn.BatchNorm1d(2),
        data={"large": rows(20), "tiny": rows(1)},
        objectives={"square": lambda output, batch: output.square().mean()},
    )
    with pytest.raises(UserError, match=r"A step of tiny, on a batch of 1,.*more than 1 value"):
        train(experiment)


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda y: (y, 2 * y, y.sum()), ["predicted_0", "predicted_1"]),
        (lambda y: {0: y, "twice": 2 * y}, ["predicted_0", "predicted_twice"]),
    ],
)
def test_predict_returns_each_part_of_an_own_models_output(wrap, names):
    class Wrapped(nn.Linear):
        def forward(self, x):
            return wrap(super().forward(x))

    objectives = {"small": lambda out, batch: out[0].square().mean()}
    run = train(
        Experiment(rounds=1, model=Wrapped(2, 1), data={"a": Noisy()}, objectives=objectives)
    )
    found = run.predict(torch.ones(3, 2))
    once = (run.model.weight.sum() + run.model.bias).item()
    assert list(found) == names and found[names[1]] == pytest.approx([2 * once] * 3)
