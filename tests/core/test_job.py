"""What clients are told of an experiment."""

import pickle

import pytest

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import NEEDS, ClientJob
from fedpareto.core.settings.registry import STRATEGIES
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
    job = ClientJob.decode(ClientJob.of(Experiment(strategy={"name": name})).encode())
    expected = {"ditto": (True, (1,)), "local": (False, (0,))}.get(name, (True, ()))
    assert (job.global_model, job.ditto_lambdas) == expected


@pytest.mark.parametrize("name", STRATEGIES)
def test_reading_a_job_imports_none_of_the_servers_code(name):
    strategy = {"name": name, "rule": "absent:rule", "aggregator": "absent:aggregator"}
    assert ClientJob.decode({"strategy": strategy}).work.steps >= 1


def test_a_default_that_the_source_would_change_is_sent():
    data = {"source": "table", "features": ["x"], "min_count": 1}
    job = ClientJob.of(Experiment(data=data, objectives={"y": "binary"}))
    assert ClientJob.decode(job.encode()).data.min_count == 1


def test_a_job_from_a_later_release_is_refused_and_nothing_in_it_is_skipped():
    assert ClientJob.of(Experiment(attack={"kind": "mine:flip"})).encode()[NEEDS] == ["own-attack"]
    with pytest.raises(UserError, match=r"needs telepathy\. Upgrade"):
        ClientJob.decode({NEEDS: ["telepathy"]})
    with pytest.raises(UserError, match=r"Unknown key local\.shield"):
        ClientJob.decode({"local": {"shield": 1.0}})


def test_an_experiment_can_be_pickled():
    experiment = Experiment(strategy={"name": "term", "tilt": 3}, attack={"kind": "noise"})
    assert pickle.loads(pickle.dumps(experiment)) == experiment
