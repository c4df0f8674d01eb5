"""A cluster's work, with its workers in this process. Every message is pickled, as on Ray."""

import itertools
import logging
import math
import pickle
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fedpareto
from fedpareto import Experiment
from fedpareto.backends.stopping import Stopped
from fedpareto.cluster import calls, connecting, entry, files, run_files, sharded_clients
from fedpareto.cluster.base import MOST_TRIES, Cluster, Worker, WorkerDied
from fedpareto.cluster.own_code import own_modules
from fedpareto.cluster.parcel import Parcel
from fedpareto.cluster.resources import Slots, slots_on
from fedpareto.core.callback import numbers_in
from fedpareto.core.errors import Diverged, FedparetoError, UserError
from fedpareto.core.settings.export import changed, given
from fedpareto.core.storage import lock_on
from tests.problems import clinic, patients, saved_model, summary_of, train, write_rows

ADDRESS = "localhost:6379"
DITTO = {"strategy": {"name": "ditto"}, "personal": {"lambda": "auto"}}


class LocalWorker(Worker):
    def __init__(self, cluster):
        self.cluster = cluster
        self.callee = calls.Callee()

    def _send(self, method, message):
        name = pickle.loads(message).func.__name__
        if self.callee and self.cluster.kills(name):
            self.callee = None
        outcome = self.callee and getattr(self.callee, method)(message)
        self.cluster.traffic.append((name, len(outcome or b"")))

        def wait():
            if outcome is None:
                raise WorkerDied("It was killed.")
            return outcome

        return wait


class LocalCluster(Cluster):
    """`kills` gets the name of each call, and says whether its worker dies at it."""

    def __init__(self):
        self.kills = lambda name: False
        self.traffic = []
        self.tasks = []
        self.starts = 0

    def kill_at(self, method, count):
        seen = itertools.count(1)
        self.kills = lambda name: name == method and next(seen) == count

    @contextmanager
    def workers(self, most, device):
        self.starts += 1
        yield [LocalWorker(self) for _ in range(min(most, 2))]

    def run_tasks(self, tasks):
        for place, (call, _) in enumerate(tasks):
            self.tasks.append(call.func.__name__)
            yield place, calls.result_of(calls.Callee().run(calls.dumps(call)))


@pytest.fixture
def cluster(monkeypatch):
    local = LocalCluster()

    @contextmanager
    def connected(address):
        yield local if address else None

    for user in ("running", "studies.batch"):
        monkeypatch.setattr(f"fedpareto.{user}.connected", connected)
    monkeypatch.setattr("fedpareto.running.reporting", nullcontext)
    monkeypatch.setattr("fedpareto.cluster.parcel.own_modules", lambda *_: {})
    monkeypatch.setattr("fedpareto.cluster.parcel.install", lambda _: None)
    monkeypatch.setattr(sharded_clients, "MOST_REPLIES_IN_A_BATCH", 2)
    monkeypatch.setattr(files, "BATCH_FILES", 5)
    return local


def sharded(experiment, out="sharded", **options):
    return fedpareto.run(experiment, out, cluster=ADDRESS, quiet=True, **options)


def clinics(**settings):
    """The names are not in order, and one site lacks a label."""
    sizes = {"d": 30, "b": 50, "c": 12, "a": 20, "e": 40}
    sites = {name: patients(rows, rows) for name, rows in sizes.items()}
    sites["e"] = [row[:3] + row[4:] for row in sites["e"]]
    return changed(clinic(sites, data={"min_count": 1}), **settings)


def one_label(**settings):
    sites = {name: patients(40, seed, exceptions=True) for seed, name in enumerate("abc")}
    return changed(clinic(sites, objectives={"sick": "binary"}), **settings)


def analysis():
    settings = given(one_label())
    return Experiment(data=settings["data"], objectives=settings["objectives"], analysis={})


def squared(output, batch):
    return (output[:, 0] - batch[1]).square().mean()


def own(*, rows=(8, 12, 6, 9), **settings):
    """A model with buffers, on datasets that are read row by row."""
    torch.manual_seed(0)
    data = {
        f"c{at}": list(TensorDataset(torch.randn(count, 3), torch.randn(count)))
        for at, count in enumerate(rows)
    }
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    objectives = {"a": squared, "b": lambda output, _: output[:, 1].square().mean()}
    local = {"steps": 2, "batch_size": 4}
    base = Experiment(rounds=2, model=model, data=data, objectives=objectives, local=local)
    return changed(base, **settings)


def files_of(folder):
    return sorted(files.paths_in(Path(folder)))


def assert_same_runs(ours, theirs):
    assert files_of(ours.path) == files_of(theirs.path)
    for path in files_of(ours.path):
        if path.endswith(".safetensors") and "checkpoint" not in path:
            found, due = (load_file(run.path / path) for run in (ours, theirs))
            torch.testing.assert_close(found, due, rtol=1e-5, atol=1e-5)
    assert ours.summary["warnings"] == theirs.summary["warnings"]
    for line, other in zip(ours.history, theirs.history, strict=True):
        assert line.get("missed") == other.get("missed")
        assert line["upload_bytes"] == other["upload_bytes"]
        found, due = (dict(numbers_in(own | {"seconds": 0})) for own in (line, other))
        assert found == pytest.approx(due, rel=1e-3, abs=1e-5, nan_ok=True)


DECLARED = {
    "ranges": {"age": [20, 90], "dose": [0, 5], "days": [100, 250]},
    "categories": {"ward": ["north", "süd"], "sick": ["no", "yes"], "grade": [3, 6, 7]},
}
VALIDATED = {"validation_fraction": 0.2}
NOISE = {"epsilon": 5.0, "rows": 30, "rate": 0.5, "noise_from_seed": True}
SLOW = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("problem", "settings"),
    [
        SLOW(
            clinics,
            {"strategy": {"name": "fedavg", "average": "rows"}, "local": {"round_rows": 90}},
        ),
        (clinics, {"strategy": {"sketch": 64, "true_stationarity": True}}),
        SLOW(clinics, {"strategy": {"weights_first": True}, "clients_per_round": 2}),
        SLOW(clinics, {"strategy": {"name": "scaffold"}, "personal": {"lambda": "auto"}}),
        SLOW(clinics, {"strategy": {"aggregator": "median"}, "attack": {"kind": "noise"}}),
        SLOW(clinics, {"privacy": {"secure_sum": True}, "data": DECLARED}),
        SLOW(own, {"strategy": {"sketch": 32, "average": "rows"}}),
        (own, DITTO | {"strategy": {"name": "ditto", "aggregator": "k-loss"}}),
        SLOW(clinics, {"strategy": {"name": "mgda"}}),
        SLOW(clinics, {"baselines": ["constant", "single"]}),
        SLOW(clinics, {"data": {"folds": 2}, **DITTO}),
        SLOW(clinics, {"data": {"folds": "sites"}}),
        SLOW(clinics, {"privacy": NOISE, "data": DECLARED}),
        SLOW(clinics, {"model": {"name": "additive"}, "rounds": 4, "local": {"steps": 1}}),
        SLOW(clinics, {"strategy": {"name": "local"}, "keep": "best", "data": VALIDATED}),
        SLOW(one_label, {"data": {"assignment": "per-client"}}),
        SLOW(analysis, {}),
        SLOW(own, {"strategy": {"name": "mgda"}}),
        SLOW(own, {"strategy": {"name": "scaffold"}, "clients_per_round": 3}),
        SLOW(own, {"strategy": {"weights_first": True}, "local": {"round_rows": 30}}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value))[:70],
)
def test_shards_give_one_machines_folder(problem, settings, cluster):
    experiment = problem(**settings)
    assert_same_runs(sharded(experiment), train(experiment, "alone"))


def test_what_a_round_sends_the_driver_hardly_grows_with_the_clients(cluster):
    def sent(clients):
        cluster.traffic.clear()
        wide = nn.Sequential(nn.Linear(3, 500), nn.BatchNorm1d(500), nn.Linear(500, 2))
        sharded(own(rows=[4] * clients, model=wide, rounds=1), None)
        return sum(size for name, size in cluster.traffic if name == "train")

    assert sent(8) < 1.01 * sent(2)


@pytest.mark.slow
def test_a_client_whose_update_is_not_finite_is_left_out(cluster):
    def poison(update, *_):
        return update * math.nan

    experiment = own(attack={"kind": poison, "fraction": 0.25})
    run = sharded(experiment)
    assert len(run.history[0]["missed"]) == 1
    assert_same_runs(run, train(experiment, "alone"))


def test_a_cluster_and_one_machine_resume_each_other(cluster):
    experiment = own(**DITTO, rounds=3, evaluate_every=1)
    sharded(changed(experiment, rounds=1))
    train(changed(experiment, rounds=2), "sharded", resume=True)
    assert_same_runs(sharded(experiment, resume=True), train(experiment, "alone"))
    first, second = (Path("sharded/clients", name, "model.safetensors") for name in ("c0", "c1"))
    assert first.samefile(second)


@pytest.mark.parametrize(
    ("method", "count", "checkpoint_seconds"),
    [
        SLOW("train", 6, 30),
        ("train", 6, 0),
        SLOW("Shard", 2, 30),
        SLOW("changed_files", 9, 0),
        SLOW("confirm_files", 6, 30),
    ],
)
def test_a_death_costs_no_result_and_repeats_no_callback(
    method, count, checkpoint_seconds, cluster, monkeypatch
):
    def stop_after_three(line):
        seen.append(line["round"])
        return line["round"] == 3

    monkeypatch.setattr("fedpareto.backends.memory.CHECKPOINT_SECONDS", checkpoint_seconds)
    experiment = own(**DITTO, rounds=9)
    seen = []
    cluster.kill_at(method, count)
    run = sharded(experiment, on_round=stop_after_three)
    assert cluster.starts == 2 and seen == [1, 2, 3]
    assert_same_runs(run, fedpareto.run(experiment, "alone", quiet=True, on_round=stop_after_three))


def test_workers_that_keep_dying_end_the_run_and_it_can_be_resumed(cluster):
    cluster.kills = lambda name: name == "train"
    with pytest.raises(FedparetoError, match=r"died at the same work 4 times.*add --resume"):
        sharded(own())
    assert cluster.starts == MOST_TRIES
    assert train(own(), "sharded", resume=True).summary["status"] == "finished"


def test_a_stop_stands_though_a_worker_is_dead(cluster):
    def stop(line):
        cluster.kills = lambda name: True
        raise Stopped(2)

    with pytest.raises(Stopped):
        sharded(own(), on_round=stop)
    assert cluster.starts == 1


def test_files_whose_writing_was_interrupted_are_fetched_again(cluster, monkeypatch):
    def stop_once(*_):
        monkeypatch.setattr(sharded_clients, "write_files", files.write_files)
        raise Stopped(2)

    monkeypatch.setattr(sharded_clients, "write_files", stop_once)
    with pytest.raises(Stopped):
        sharded(own(**DITTO))
    assert summary_of("sharded")["status"] == "stopped"
    assert len(list(Path("sharded/clients").glob("*/personal-2.safetensors"))) == 4


def test_a_mistake_reads_as_on_one_machine(cluster):
    def broken(output, batch):
        raise KeyError("missing")

    messages = []
    for run in (sharded, train):
        with pytest.raises(UserError) as caught:
            run(own(objectives={"a": broken}), "run")
        messages.append((type(caught.value), str(caught.value)))
        assert not Path("run").exists()
    assert messages[0] == messages[1] and __file__ in messages[0][1]


def _diverge_in(folder):
    logging.getLogger("fedpareto.test").warning("Look at %s.", folder)
    raise Diverged(f"see {folder}")


def test_an_error_and_a_warning_name_the_drivers_folder(tmp_path, caplog):
    scratch = files.Scratch(tmp_path / "run")
    outcome = calls.Callee().hold(calls.dumps(partial(_diverge_in, scratch.path)))
    caplog.clear()
    with pytest.raises(Diverged) as caught:
        calls.result_of(outcome)
    assert str(caught.value) == str(Diverged(f"see {tmp_path / 'run'}"))
    assert caplog.messages == [f"Look at {tmp_path / 'run'}."]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_view_travels_without_the_rest_of_its_storage(dtype):
    whole = torch.arange(100_000).to(dtype).view(1000, 100)
    for view in (whole[3:5], whole[:9, 2], whole[1:2, 7], whole[4, 4], whole[:0]):
        message = calls.dumps(view)
        assert len(message) < 2500
        torch.testing.assert_close(pickle.loads(message), view, rtol=0, atol=0)


def test_a_worker_names_the_clients_of_one_file(cluster, monkeypatch):
    header, *rows = patients(60)
    owned = [[*row, f"site {at % 3}"] for at, row in enumerate(rows)]
    path = write_rows("all.csv", [[*header, "site"], *owned])
    run = sharded(clinic({}, data={"path": path, "split_by": "site"}, rounds=1))
    assert cluster.tasks == ["_call"]
    assert sorted(path.name for path in Path("sharded/clients").iterdir()) == [
        f"site%20{at}" for at in range(3)
    ]
    assert run.history[0]["clients"] == 3


@pytest.mark.slow
def test_a_run_starts_from_an_earlier_one_that_the_workers_can_read(cluster):
    first = train(clinics(), "first").path
    experiment = clinics(start_from="first", seed=1)
    assert_same_runs(sharded(experiment), train(experiment, "alone"))
    parcel = Parcel.of(experiment, whole_run=False)
    first.rename("moved")
    with pytest.raises(UserError, match="The runs of start_from do not travel"):
        parcel.open()


def test_a_worker_needs_only_its_own_clients_files(cluster):
    parcel = Parcel.of(clinics(), whole_run=False)
    Path("site-0.csv").unlink()
    assert parcel.open(["a", "b"]).rounds == 2
    with pytest.raises(UserError, match=r"has no .*site-0.csv. Data files do not travel"):
        parcel.open(["a", "d"])


@pytest.mark.slow
def test_a_study_comes_back_and_goes_on(cluster):
    fedpareto.compare(own(**DITTO, rounds=1), "study", cluster=ADDRESS, quiet=True)
    fedpareto.compare(own(**DITTO), "study", cluster=ADDRESS, quiet=True)
    assert cluster.tasks == ["_run", "_call", "_run"]
    [folder] = Path("study/runs").glob("*/*")
    assert saved_model(folder).equal(saved_model(train(own(**DITTO), "alone").path))
    assert files_of(folder) == sorted([*files_of("alone"), "./report.html"])


def study(rounds):
    fedpareto.compare(own(**DITTO, rounds=rounds), "study", cluster=ADDRESS, quiet=True)
    [folder] = Path("study/runs").glob("*/seed-0")
    return folder


@pytest.mark.slow
def test_the_users_files_in_a_studys_run_neither_travel_nor_change(cluster):
    def while_she_works(tasks):
        for place, (call, device) in enumerate(tasks):
            assert b"a patient" not in calls.dumps(call)
            (folder / "notes.txt").write_text(call.func.__name__)
            [(_, value)] = LocalCluster.run_tasks(cluster, [(call, device)])
            yield place, value

    folder = study(1)
    (folder / "predictions.csv").write_text("a patient")
    (folder / "data").symlink_to(Path.cwd())
    cluster.run_tasks = while_she_works
    assert summary_of(study(2))["rounds"] == 2
    assert (folder / "notes.txt").read_text() == "_run"
    assert (folder / "predictions.csv").exists() and (folder / "data").is_symlink()


@pytest.mark.slow
def test_a_study_leaves_a_folder_to_the_process_that_runs_in_it(cluster):
    folder = study(1)
    with lock_on(folder / "checkpoint/lock"), pytest.raises(UserError, match="Another process"):
        study(2)
    with pytest.raises(UserError, match="Another process"):
        run_files.create(folder, {})
    assert summary_of(folder)["rounds"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["metrics.jsonl", "state.safetensors", "summary.json"])
def test_a_study_goes_on_after_a_run_came_back_in_part(name, cluster, monkeypatch):
    def stop_at_the_file(folder, contents):
        before = itertools.takewhile(lambda path: not path.endswith(name), contents)
        files.write_files(folder, {path: contents[path] for path in before})
        raise Stopped(2)

    study(1)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(run_files, "write_files", stop_at_the_file)
        study(3)
    due = train(own(**DITTO, rounds=3), "alone")
    assert summary_of(study(3))["personal"] == due.summary["personal"]


@pytest.mark.slow
def test_code_that_is_edited_meanwhile_travels_as_it_first_was(cluster, monkeypatch):
    def install_and_edit(modules):
        sent.append(modules["edited"].content)
        with Path("edited.py").open("a") as file:
            file.write("# more\n")

    sent = []
    Path("edited.py").write_text("def loss(output, batch): return output.square().mean()\n")
    monkeypatch.setattr("fedpareto.cluster.parcel.own_modules", own_modules)
    monkeypatch.setattr("fedpareto.cluster.parcel.install", install_and_edit)
    experiment = own(objectives={"a": "edited:loss"})
    cluster.kill_at("train", 1)
    sharded(experiment)
    assert sent == sent[:1] * 4
    sent.clear()
    fedpareto.compare(experiment, "study", seeds=2, cluster=ADDRESS, quiet=True)
    assert sent == sent[:1] * 2


def test_a_stand_in_stays_in_the_workers_own_folder(tmp_path):
    scratch = files.Scratch(Path(tmp_path.anchor, "..", "run"))
    assert scratch.path.resolve().parent.name.startswith("fedpareto-worker-")


def test_neither_a_namesake_of_a_loaded_module_nor_an_installed_one_travels(tmp_path, monkeypatch):
    sources = {"nets.py": b"import pickle, big", "pickle.py": b"", "site-packages/big.py": b""}
    files.write_files(tmp_path, sources)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert own_modules(["nets"], tmp_path).keys() == {"nets"}


@pytest.mark.slow
def test_a_front_and_a_search_read_data_only_in_tasks(cluster):
    fedpareto.front(own(), points=2, cluster=ADDRESS, quiet=True)
    assert cluster.tasks[0] == "_call" and cluster.tasks.count("_run") >= 2
    cluster.tasks.clear()
    space = {"local.lr": (0.01, 0.1)}
    fedpareto.search(clinics(), space=space, trials=2, cluster=ADDRESS, quiet=True)
    assert cluster.tasks == ["_run", "_run"]


def test_own_code_travels_with_what_it_imports_and_no_more(tmp_path):
    sources = {
        "nets.py": "import torch\nfrom parts import sizes\ndef build():\n from lazy.x import y",
        "parts/__init__.py": "",
        "parts/sizes.py": "from .deep import WIDTH",
        "parts/deep.py": "WIDTH = 7",
        "lazy/x.py": "y = 1",
        "unused.py": "",
    }
    files.write_files(tmp_path, {path: text.encode() for path, text in sources.items()})
    modules = Parcel.of(Experiment(model={"factory": "nets:build"}), whole_run=False).modules
    assert modules.keys() == {"nets", "parts", "parts.sizes", "parts.deep", "lazy", "lazy.x"}
    files.write_files(tmp_path, dict.fromkeys(sources) | {"parts/deep.py": b"WIDTH = 'stale'"})
    script = (
        "import pickle, sys; from fedpareto.cluster.own_code import install;"
        "install(pickle.load(sys.stdin.buffer)); import parts.sizes, lazy.x;"
        "print(parts.sizes.WIDTH, lazy.x.__file__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(modules))
    assert printed.decode().strip() == f"7 {tmp_path / 'lazy' / 'x.py'}"


def test_workers_get_cores_and_whole_cards():
    nodes = [{"CPU": 8.0, "GPU": 2.0}, {"CPU": 5.0}, {"memory": 1.0}]
    assert slots_on(nodes, "cpu", 2) == Slots(count=6, num_cpus=2, num_gpus=0)
    assert slots_on(nodes, "cpu", 64) == Slots(count=1, num_cpus=8, num_gpus=0)
    assert slots_on(nodes, "cuda", 1) == Slots(count=2, num_cpus=1, num_gpus=1)
    assert slots_on(nodes, "auto", 1) == slots_on(nodes, "cuda", 1)
    assert slots_on(nodes[1:], "auto", 1) == Slots(count=5, num_cpus=1, num_gpus=0)
    for at, device, text in [(1, "cuda", "GPU"), (0, "cuda:1", "Ray chooses"), (2, "cpu", "core")]:
        with pytest.raises(UserError, match=text):
            slots_on(nodes[at:], device, 1)


def test_a_worker_with_another_release_or_none_says_so(monkeypatch):
    installed = entry.metadata.version("fedpareto")
    assert entry.complaint(installed) is None
    assert f"has fedpareto {installed}, and this machine has 9.9" in entry.task("9.9", b"")
    monkeypatch.setattr(sys, "path", [])
    assert "has no fedpareto" in entry.complaint(installed)


def test_what_cannot_use_a_cluster_is_refused_before_any_connection(monkeypatch):
    experiment = Experiment(rounds=1)
    monkeypatch.setattr(connecting, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="Leave out --backend grpc"):
        sharded(experiment, backend="grpc")
    with pytest.raises(UserError, match="--listen waits for real ones"):
        fedpareto.compare(experiment, cluster=ADDRESS, listen="localhost:1", insecure=True)
    with pytest.raises(UserError, match="--cluster should be HOST:PORT"):
        fedpareto.run(experiment, cluster="auto")
    with pytest.raises(UserError, match="needs Ray"):
        sharded(experiment)
    assert not Path("sharded").exists()
