"""A measure, a key or a promise holds, or the run says that it does not."""

import logging

import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto.core.settings.export import changed
from fedpareto.strategies import FSMGDA
from fedpareto.training.client import Client
from tests.memory_grid import MemoryGrid
from tests.problems import bowls, position, train

TWO = {"p": ("a", [[3, 0]]), "q": ("b", [[0, 4]])}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"heads": "own"}])
def test_a_small_sketch_cannot_pass_for_convergence(options):
    settings = {"data": {"source": "digit-grid", "clients": 2}, "local": {"steps": 1}}
    exact = train(**settings, rounds=1, strategy=options).history[0]["stationarity"]
    run = train(**settings, rounds=2, stop_below=1e-9, strategy={"sketch": 16, **options})
    assert run.summary["rounds"] == 2 and not run.summary["pareto_stationary"]
    assert exact < run.history[0]["stationarity"] < 8 * exact
    assert "sketch = 16 is too small for 40 objectives" in run.summary["warnings"][0]


def test_a_sketched_run_measures_the_direction_that_it_took():
    run = train(bowls(TWO, local={"steps": 1}, strategy={"sketch": 4096, "normalize": False}))
    assert run.history[0]["stationarity"] == pytest.approx(2.4**2) and not run.summary["warnings"]


@pytest.mark.parametrize(("norm", "told"), [(nn.BatchNorm1d, True), (nn.LayerNorm, False)])
def test_mgda_names_the_limit_of_its_promise(norm, told):
    data = {"p": TensorDataset(torch.arange(12.0).view(4, 3))}
    objectives = {"a": lambda output, batch: output.square().mean()}
    run = train(
        rounds=1, model=norm(3), data=data, objectives=objectives, strategy={"name": "mgda"}
    )
    assert ("an objective may rise" in str(run.summary["warnings"])) == told


@pytest.mark.parametrize("name", ["fmgda", "mgda", "fsmgda", "smgda", "ditto", "local"])
def test_the_batch_size_has_its_effect_on_personal_models_or_gets_the_warning(name):
    clients = {"p": ("a", [[row] for row in range(9)])}
    small, large = (
        train(bowls(clients, local={"batch_size": size}, personal={}, strategy={"name": name}))
        for size in (4, 512)
    )
    same = position(small.personal_model("p")) == position(large.personal_model("p"))
    assert same == ("local.batch_size has no effect" in str(small.summary["warnings"]))
    assert same == (name in ("fmgda", "mgda"))


def test_a_key_that_is_said_to_have_no_effect_has_none():
    clients = {"p": ("a", [[1]]), "q": ("a", [[2]] * 3)}
    plain = bowls(clients, strategy={"name": "term", "average": "rows"})
    run = train(changed(plain, strategy={"aggregator": "median"}))
    assert run.summary["warnings"] == ["strategy.aggregator has no effect with strategy term."]
    assert position(run.model) == position(train(plain).model)


def test_the_summary_has_its_warnings_whatever_the_logging():
    logging.disable(logging.WARNING)
    try:
        run = train(
            bowls(TWO, strategy={"rule": "epsilon-constraint", "limits": {"b": -1}, "q": 2})
        )
    finally:
        logging.disable(logging.NOTSET)
    unused, unmet = run.summary["warnings"]
    assert "strategy.q has no effect" in unused and "The limit b <= -1 is not met" in unmet


@pytest.mark.parametrize(
    ("strategy", "told"),
    [
        ({"schedule": "cosine"}, True),
        ({"schedule": "corollary", "name": "fedavg"}, True),
        ({"rule": "lexicographic"}, True),
        ({"schedule": "inverse-sqrt"}, False),
    ],
)
def test_adding_rounds_to_a_run_that_was_paced_by_their_number_warns(strategy, told, monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)
    experiment = bowls(TWO, rounds=2, strategy=strategy)
    train(experiment, "run")
    assert not train(experiment, "run", resume=True).summary["warnings"]
    warnings = train(changed(experiment, rounds=4), "run", resume=True).summary["warnings"]
    assert ("from 2 to 4 makes a jump at round 3" in str(warnings)) == told


def test_a_subclass_that_changes_the_arrays_is_evaluated_on_them_and_clients_keep_them(tmp_path):
    class Zeroing(FSMGDA):
        def aggregate_train(self, server_round, replies):
            _, metrics = super().aggregate_train(server_round, replies)
            return ArrayRecord({"x": torch.zeros(2, dtype=torch.float64)}), metrics

    experiment = bowls(TWO, [1.0, 1.0])
    result = Zeroing(experiment).start(MemoryGrid(experiment, tmp_path), ArrayRecord(), 2)
    assert result.evaluate_metrics_clientapp[2]["global/a/train/loss/mean"] == 4.5
    kept = fedpareto.load(tmp_path / "p", model=experiment.model.factory).model
    assert position(kept) == [0, 0]


@pytest.mark.parametrize(("reads_losses", "passes"), [(True, 2), (False, 0)])
def test_an_own_rule_can_do_without_the_pass_over_all_rows(reads_losses, passes, monkeypatch):
    def rule(gram, losses, state):
        return 1 / gram.diagonal(), state

    calls, probe = [], Client.probe
    monkeypatch.setattr(Client, "probe", lambda *both: calls.append(1) or probe(*both))
    rule.reads_losses = reads_losses
    run = train(rounds=1, data={"clients": 2}, strategy={"rule": rule}, local={"stack": False})
    assert len(calls) == passes and run.summary["status"] == "finished"
