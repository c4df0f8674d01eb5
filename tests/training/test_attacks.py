import numpy as np
import pytest
import torch

from fedpareto import Experiment
from fedpareto.core.schema import Schema
from fedpareto.core.settings.export import changed
from fedpareto.data.corruption import corrupt_labels
from fedpareto.data.rows import labelled_store, whole
from fedpareto.objectives.kinds import classifier_spec
from fedpareto.strategies import best_lambda
from fedpareto.training.attacks import NoiseAttack
from fedpareto.training.wave import Wave
from tests.problems import EXAMPLES, bowls, figure, position, train


def test_corrupt_labels_are_flipped_or_uniform_and_gaps_stay():
    specs = [
        classifier_spec("b", ["0", "1"]),
        classifier_spec("m", list("xyz")),
    ]
    labels = {"b": np.tile([0, 1, np.nan], 1000), "m": np.zeros(3000)}
    rows = whole(labelled_store(np.zeros((3000, 1)), labels), 3000)
    y = corrupt_labels(
        rows, Schema(input_shape=(1,), objectives=specs), np.random.default_rng(0)
    ).store.y
    np.testing.assert_array_equal(y[:3, 0], [1, 0, np.nan])
    assert np.bincount(y[:, 1].long()) == pytest.approx([1000] * 3, rel=0.1)
    assert rows.store.y[:, 1].sum() == 0


def test_noise_has_each_updates_own_deviation_and_nothing_else_of_it():
    updates = torch.linspace(0, 1, 20_000) * torch.tensor([[1.0], [50.0]])
    noise = NoiseAttack().tamper(updates, 10, np.random.default_rng(0))
    torch.testing.assert_close(noise.std(1), updates.std(1), rtol=0.03, atol=0)
    assert torch.corrcoef(torch.stack([noise[0], updates[0]]))[0, 1].abs() < 0.03


@pytest.mark.parametrize("name", ["fsmgda", "fedavg"])
def test_replacement_scales_by_the_rounds_size_and_only_honest_clients_count(name):
    clients = dict.fromkeys("pqrs", ("a", [[1]]))
    attack = {"kind": "replacement", "fraction": 0.25}
    run = train(
        bowls(clients, local={"steps": 1, "lr": 1}, attack=attack, strategy={"name": name}), "run"
    )
    assert position(run.model) == [(3 + 4) / 4]
    assert (run.path / "scores.json").read_text().count('"global"') == 3


@pytest.mark.slow
def test_robust_fsmgda_stays_near_the_clean_run_where_the_mean_fails():
    clean = Experiment(evaluate_every=100, local={"batch_size": 32}, strategy={"lr": 0.2})
    attacked = changed(clean, attack={"kind": "replacement", "fraction": 0.2})

    def accuracies(experiment, aggregator="mean"):
        summary = train(changed(experiment, strategy={"aggregator": aggregator})).summary
        return np.array([figure(summary, name) for name in ("left", "right")])

    reference = accuracies(clean)
    for aggregator in ("median", "clip", "multi-krum"):
        assert (accuracies(attacked, aggregator) > reference - 0.03).all()
    assert (accuracies(attacked) < reference - 0.1).all()


def test_a_client_that_sends_zeros_cannot_freeze_a_normalised_run(monkeypatch):
    answer = Wave.answer

    def lazy(self, plan):
        replies = answer(self, plan)
        replies.updates[replies.rows_of(1)] = 0  # q is the second client of the one wave
        return replies

    monkeypatch.setattr(Wave, "answer", lazy)
    clients = {"p": ("a", [[2]]), "q": ("b", [[-2]])}
    for normalize, end in ((False, 0), (True, 2)):
        run = train(bowls(clients, rounds=30, stop_below=1e-20, strategy={"normalize": normalize}))
        assert position(run.model) == pytest.approx([end])


def test_auto_leaves_a_poisoned_global_model_and_follows_a_helpful_one():
    def choices(centres):
        clients = {f"c{at}": ("a", [[centre]] * 40) for at, centre in enumerate(centres)}
        clients["tiny"] = ("a", [[0]] * 9)
        settings = {"personal": {"lambda": "auto"}, "strategy": {"name": "ditto"}}
        return train(bowls(clients, [9.0], rounds=2, local={"lr": 0.01}, **settings)).summary[
            "lambdas"
        ]

    assert choices([1, 900]) == {"c0": 0, "c1": 0, "tiny": 1}
    assert choices([8, -200, 8])["c0"] == 2


@pytest.mark.parametrize(("clients", "fraction", "best"), [(8, 0.0, 2.133), (16, 0.5, 1.185)])
@pytest.mark.slow
def test_ditto_has_its_least_error_and_spread_at_the_closed_form_lambda(clients, fraction, best):
    problem = {"sigma": 0.8, "samples": 30, "tau": 0.1, "tau_corrupt": 0.5, "clients": clients}
    assert best_lambda(**problem, corrupt=int(clients * fraction)) == pytest.approx(best, abs=1e-3)
    step = 0.4
    grid, errors, spreads = best + step * np.arange(-2, 3), [], []
    for pull in grid:
        experiment = Experiment(
            EXAMPLES / "papers/point-estimation.toml",
            rounds=12,
            data={"clients": clients, "dimensions": 4000},
            attack={"fraction": fraction},
            personal={"lambda": pull},
        )
        summary = train(experiment).summary
        error, square = (
            figure(summary, "mean", key, "personal") for key in ("error", "error_squared")
        )
        errors.append(error)
        spreads.append(square - error**2)
    assert np.argmin(errors) == np.argmin(spreads) == 2
