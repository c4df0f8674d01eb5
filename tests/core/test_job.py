"""What clients are told of an experiment."""

import pickle

import pytest

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.strategies.registry import STRATEGIES
from tests.problems import EXAMPLES

FILES = sorted(file for file in EXAMPLES.rglob("*.toml") if file.name != "pyproject.toml")


def test_no_setting_of_the_servers_reaches_a_client():
    plain = {"data": {"clients": 3}, "objectives": {"own": "mine:loss"}}
    steered = Experiment(
        data={"clients": 3, "assignment": "identity"},
        objectives={"own": {"factory": "mine:loss", "clients": ["client-0"]}},
        clients_per_round=2,
        sampling="size",
        timeout=5,
        min_clients=2,
        stop_below=0.1,
        tensorboard=True,
        start_from="/a",
        base_dir="/b",
        strategy={"name": "smgda", "rule": "mine:rule", "options": {"a": 1}, "lr": 0.3},
    )
    assert ClientJob.of(steered).encode() == ClientJob.of(Experiment(**plain)).encode()


@pytest.mark.parametrize("file", FILES, ids=str)
def test_a_job_arrives_whole(file):
    job = ClientJob.of(Experiment(file))
    assert ClientJob.decode(job.encode(), job.work) == job


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_job_says_which_models_there_are(name):
    sent = ClientJob.of(Experiment(strategy={"name": name}))
    job = ClientJob.decode(sent.encode(), sent.work)
    expected = {"ditto": (True, (1,)), "local": (False, (0,))}.get(name, (True, ()))
    assert (job.global_model, job.ditto_lambdas) == expected


def test_every_value_is_sent_so_that_no_default_decides():
    sent = ClientJob.of(Experiment()).encode()
    assert (sent["data"]["split"], sent["local"]["lr"], sent["seed"]) == ("stable", 0.1, 0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda sent: sent["local"].update(shield=1.0), "local.shield"),
        (lambda sent: sent["data"].pop("split"), "data.split"),
        (lambda sent: sent["data"].update(path="/etc/passwd"), "data.path"),
        (lambda sent: sent.update(strategy={"rule": "absent:rule"}), "strategy.rule"),
        (lambda sent: sent.update(privacy={"trusted_server": True}), "trusted_server"),
    ],
)
def test_a_key_that_is_unknown_missing_or_not_the_servers_to_send_is_refused(change, named):
    job = ClientJob.of(Experiment())
    change(sent := job.encode())
    with pytest.raises(UserError, match=named):
        ClientJob.decode(sent, job.work)


def test_an_experiment_can_be_pickled():
    experiment = Experiment(strategy={"name": "term", "tilt": 3}, attack={"kind": "noise"})
    assert pickle.loads(pickle.dumps(experiment)) == experiment
