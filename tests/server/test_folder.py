import signal
from pathlib import Path

import pytest

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.settings.export import changed
from fedpareto.server.folder import RunFolder
from tests.deployment import NO_REPORT, dying_before_rename
from tests.problems import as_file, flat, history_of, train

SMALL = Experiment(
    rounds=6, clients_per_round=2, data={"clients": 4}, model={"hidden": [4]}, personal={}
)


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)


def assert_same_models(first, second):
    assert flat(first.model).equal(flat(second.model))
    for name in first.experiment.client_names:
        assert flat(first.personal_model(name)).equal(flat(second.personal_model(name)))


def test_the_run_folder_follows_the_interface_and_runs_again():
    run = train(SMALL, "run")
    assert {"format": 2, "strategy": "fsmgda", "rounds": 6}.items() <= run.summary.items()
    for model in ("global", "personal"):
        assert list(run.summary[model]["left"]["test"]["accuracy"]) == [
            "pooled",
            "mean",
            "std",
            "worst",
        ]
    assert [line["round"] for line in run.history if line["seconds"] > 0] == [1, 2, 3, 4, 5, 6]
    assert_same_models(train(Experiment("run/experiment.toml")), run)


def test_resume_adds_rounds_to_a_finished_run():
    train(changed(SMALL, rounds=2), "run")
    assert_same_models(train(SMALL, "run", resume=True), train(SMALL))
    assert len(history_of("run")) == len(train(SMALL, "run", resume=True).history) == 6


def test_a_simulation_killed_between_its_clients_and_its_own_checkpoint_resumes(processes):
    eager = NO_REPORT + "import fedpareto.backends.memory as m; m.CHECKPOINT_SECONDS = 0"
    prelude = eager + dying_before_rename("state.safetensors", 5)
    processes.start("run", as_file(SMALL), "--out", "run", prelude=prelude).finish(-signal.SIGKILL)
    assert_same_models(train(SMALL, "run", resume=True), train(SMALL))


@pytest.mark.parametrize("file", ["run.json", "experiment.toml"])
def test_a_run_killed_while_it_made_its_folder_resumes(processes, file):
    prelude = dying_before_rename(file, 1)
    processes.start("run", as_file(SMALL), "--out", "run", prelude=prelude).finish(-signal.SIGKILL)
    assert_same_models(train(SMALL, "run", resume=True), train(SMALL))


@pytest.mark.parametrize("file", ["experiment.toml", "checkpoint/best.pt"])
def test_a_users_own_file_is_not_taken_for_the_start_of_a_run(file):
    Path("run/checkpoint").mkdir(parents=True)
    Path("run", file).write_text("mine")
    with pytest.raises(UserError, match="never overwritten"):
        train(SMALL, "run", resume=True)
    assert Path("run", file).read_text() == "mine"


def test_an_existing_folder_is_never_overwritten():
    train(SMALL, "run")
    before = Path("run/metrics.jsonl").read_bytes()
    for experiment, resume, words in (
        (SMALL, False, "never overwritten"),
        (changed(SMALL, seed=1), True, "seed is 1 and was 0"),
        (changed(SMALL, rounds=2), True, "already run 6 rounds"),
    ):
        with pytest.raises(UserError, match=words):
            train(experiment, "run", resume)
    with (
        RunFolder.claim(Path("run"), SMALL, resume=True),
        pytest.raises(UserError, match="Another process"),
    ):
        train(SMALL, "run", resume=True)
    with pytest.raises(UserError, match="no run folder"):
        train(SMALL, "typo", resume=True)
    assert Path("run/metrics.jsonl").read_bytes() == before


def test_start_from_takes_an_earlier_model_that_fits():
    earlier = train(SMALL, "run")
    still = changed(SMALL, start_from=earlier.path, rounds=1, strategy={"lr": 1e-30})
    assert flat(train(still).model).equal(flat(earlier.model))
    with pytest.raises(UserError, match="does not fit this experiment's model"):
        train(changed(still, model={"hidden": [5]}))


def test_tensorboard_gets_every_rounds_figures():
    train(changed(SMALL, tensorboard=True), "run")
    [events] = Path("run/tensorboard").iterdir()
    assert events.read_bytes().count(b"weights/left") == 6


def test_a_moved_folder_still_loads():
    run = train(SMALL, "run")
    expected = flat(run.personal_model("client-1"))
    assert flat(fedpareto.load(Path("run").rename("moved")).personal_model("client-1")).equal(
        expected
    )
