"""Nothing that holds training is lost: by divergence, by damage, or by an older copy."""

import errno
import random
import shutil
from pathlib import Path

import pytest

import fedpareto
from fedpareto import Experiment
from fedpareto.core.errors import Diverged, FedparetoError, NoQuorum, UserError
from fedpareto.core.protocol import messages
from fedpareto.core.settings.export import changed
from fedpareto.core.storage import read_tensors, tensor_bytes
from fedpareto.server.callbacks import OnRound
from tests.problems import (
    bowls,
    clinic,
    flat,
    history_of,
    patients,
    saved_model,
    summary_of,
    train,
    write_rows,
)
from tests.sites import SiteGrid, deploy, sites_of


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr("fedpareto.report.write_report", lambda folder: None)


@pytest.fixture
def ward():
    files = {"a": patients(), "b": patients(seed=1)}
    return clinic(files, rounds=8, personal={}, strategy={"optimizer": "adam"})


def play(experiment, resume=True, until=None, **grid):
    stop = [OnRound(lambda line: line["round"] == until)]
    return deploy(experiment, SiteGrid(sites_of(experiment), **grid), resume=resume, callbacks=stop)


def personal(name="a"):
    return flat(fedpareto.load(f"state/{name}").personal_model(name))


def contents(*folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if file.name not in ("lock", "audit.jsonl")}


def test_a_run_that_diverged_at_once_holds_nothing_and_may_be_mended():
    # At this rate x − 1 is multiplied by −99 in each round.
    wild = bowls(
        {"p": ("a", [[1]])}, rounds=9, local={"steps": 1, "lr": 100}, personal={"lambda": 0}
    )
    for resume in (False, True):
        with pytest.raises(Diverged, match="keeps the model of round 0"):
            train(wild, "run", resume)
        assert saved_model("run").tolist() == [0] and summary_of("run")["rounds"] == 0
    train(changed(wild, rounds=2, local={"lr": 0.5}), "run")
    with pytest.raises(UserError, match=r"local\.lr is 100"):
        train(wild, "run", resume=True)


@pytest.mark.parametrize("deployed", [False, True])
def test_after_divergence_the_kept_models_are_what_a_resume_builds_on(ward, deployed, monkeypatch):
    from fedpareto.strategies.base import Algorithm

    def run(out, resume):
        return play(ward, resume) if deployed else train(ward, out, resume).summary

    expected, descend = train(ward), Algorithm.descend
    with monkeypatch.context() as patch:
        patch.setattr(
            Algorithm,
            "descend",
            lambda s, state, d, eta, setup: descend(
                s, state, d, 1e5 if state.round == 4 else eta, setup
            ),
        )
        for resume in (False, True):
            with pytest.raises(Diverged, match="keeps the model of round 3"):
                run("run", resume)
            assert saved_model("run").abs().max() < 2 and len(history_of("run")) == 3
    assert run("run", True)["status"] == "finished" and "diverged" not in str(
        summary_of("run")["warnings"]
    )
    mine = personal() if deployed else flat(fedpareto.load("run").personal_model("a"))
    assert (mine - flat(expected.personal_model("a"))).abs().max() < 1e-4
    assert (flat(fedpareto.load("run").model) - flat(expected.model)).abs().max() < 1e-4


def test_sites_drop_the_personal_models_of_rounds_that_were_taken_back(ward, monkeypatch):
    from fedpareto.strategies.base import Algorithm

    expected, descend = train(ward), Algorithm.descend
    with monkeypatch.context() as patch:
        patch.setattr(
            Algorithm, "descend", lambda s, state, d, eta, setup: descend(s, state, d, 1e5, setup)
        )
        with pytest.raises(Diverged, match="keeps the model of round 0"):
            play(ward, False)
    with pytest.raises(UserError, match=r"model\.hidden"):  # a second mistake keeps the run's id
        play(changed(ward, model={"hidden": [10**9]}), False)
    assert "personal-0" not in str(play(ward)["warnings"])
    assert (personal() - flat(expected.personal_model("a"))).abs().max() < 1e-4


@pytest.mark.parametrize("deployed", [False, True])
def test_a_lower_rate_mends_a_run_whose_personal_models_alone_diverged(ward, deployed):
    def run(lr, resume):
        experiment = changed(ward, local={"lr": lr}, personal={"lambda": 10}, rounds=12)
        return play(experiment, resume) if deployed else train(experiment, "run", resume).summary

    with pytest.raises(Diverged, match="not finite"):
        run(10, False)
    summary = run(0.01, True)
    assert summary["status"] == "finished" and "has diverged, and was" in str(summary["warnings"])
    assert summary["personal"]["sick"]["train"]["loss"]["worst"] < 1


def test_a_personal_model_whose_large_weights_are_right_is_built_on():
    # Each step halves the distance to 8,000.
    far = bowls({"p": ("a", [[8000]])}, local={"steps": 1, "lr": 0.5}, personal={"lambda": 0})
    train(far, "run")
    assert train(changed(far, rounds=2), "run", True).personal_model("p").x.tolist() == [6000]


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"hidden": [10**9]}},
        {"strategy": {"sketch": 10**12}},
        {"local": {"lr": 1e300}},
        {"local": {"lr": 1e30}},
    ],
)
@pytest.mark.parametrize("resume", [False, True])
def test_a_setting_beyond_all_reason_gets_a_message_and_the_mended_run_starts(change, resume):
    mended = Experiment(rounds=2, data={"clients": 2}, local={"steps": 2})
    with pytest.raises(UserError, match=r"model\.hidden|strategy\.sketch|local\.lr"):
        train(changed(mended, **change), "run")
    assert train(mended, "run", resume and Path("run").exists()).summary["status"] == "finished"


def test_sites_go_on_from_their_newest_personal_model_after_the_server_is_restored(ward):
    play(ward, False, until=2)
    shutil.copytree("run", "copy")
    play(ward, until=6)
    trained = personal()
    shutil.rmtree("run")
    Path("copy").rename("run")
    summary = play(changed(ward, rounds=2))
    assert personal().equal(trained)
    assert "a: its personal-2.safetensors is missing" in summary["warnings"][0]
    assert "personal model of round 6" in summary["warnings"][0]


def test_the_quorum_holds_for_the_last_figures_and_a_resume_mends_them(ward):
    def lose_b(name, request, reply):
        return None if name == "b" and isinstance(request, messages.Evaluate) else reply

    with pytest.raises(NoQuorum, match=r"Round 8 failed 3 times: its figures need 2 clients.*b \("):
        play(everyone := changed(ward, min_clients=2), False, tamper=lose_b)
    assert summary_of("run")["status"] == "stopped"
    assert play(everyone)["global"]["sick"]["test"]["loss"]["std"] > 0


def damages():
    names = [
        "experiment.toml",
        "metrics.jsonl",
        "summary.json",
        "model.safetensors",
        "task.json",
        "scores.json",
    ]
    run = [
        *names,
        *(
            f"checkpoint/{name}"
            for name in ("run.json", "initial.safetensors", "state.safetensors")
        ),
    ]
    state = ["client.json", "initial.safetensors", "model.safetensors", "personal-6.safetensors"]
    state += ["data.json", "rows.safetensors", "started", "audit.jsonl"]
    files = [f"run/{name}" for name in run] + [f"state/a/{name}" for name in state]
    return [(file, harm) for file in files for harm in ("delete", "truncate", "older")]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """A run as it stood after rounds 2, 6 and 8."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("played"))
        files = {
            name: str(home / write_rows(f"{name}.csv", patients(seed=at)))
            for at, name in enumerate("ab")
        }
        experiment = clinic(files, rounds=8, personal={}, strategy={"optimizer": "adam"})
        for until in (2, 6, 8):
            play(experiment, until > 2, until)
            for folder in ("run", "state"):
                shutil.copytree(folder, f"{until}/{folder}")
    return experiment, home


def test_the_damages_cover_every_stored_file(played):
    stored = {str(file.relative_to(played[1] / "6")) for file in contents(played[1] / "6")}
    assert {file for file, _ in damages()} == {f for f in stored if "state/b" not in f} | {
        "state/a/audit.jsonl"
    }


@pytest.mark.slow
@pytest.mark.parametrize(("file", "harm"), damages())
def test_a_resume_after_any_damage_is_sound_or_names_the_file_and_loses_nothing(played, file, harm):
    experiment, home = played
    shutil.copytree(home / "6", ".", dirs_exist_ok=True)
    path, older = Path(file), home / "2" / file
    if harm == "truncate":
        path.write_bytes(
            path.read_bytes()[: random.Random(file).randrange(path.stat().st_size or 1)]
        )
    else:
        path.unlink()
        if harm == "older":  # a personal model's name holds its round
            source = older if older.exists() else older.with_name("personal-2.safetensors")
            shutil.copy(source, path.with_name(source.name))
    before = contents("run", "state")
    try:
        summary = play(experiment)
    except UserError as error:
        assert path.name in str(error)
        kept = {
            f: c
            for f, c in before.items()
            if f.parts[0] == file.split("/")[0] or f.suffix == ".safetensors"
        }
        assert all(
            f.stat().st_size == len(c) if f.parts[0] != path.parts[0] else f.read_bytes() == c
            for f, c in kept.items()
        )
        return
    assert saved_model("run").equal(saved_model(home / "8/run")) and len(history_of("run")) == 8
    unbroken = flat(fedpareto.load(home / "8/state/a").personal_model("a"))
    assert personal().equal(unbroken) or path.name in str(summary["warnings"])
    assert len(history_of("run")) == summary["rounds"]


def rewrite(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


def shorten(path):
    tensors, notes = read_tensors(path)
    path.write_bytes(tensor_bytes(tensors | {"parameters": tensors["parameters"][1:]}, notes))


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("checkpoint", shutil.rmtree),
        ("task.json", rewrite('"reach"', '"react"')),
        ("checkpoint/run.json", rewrite('"run"', '"rum"')),
        ("metrics.jsonl", rewrite('"round"', '"sound"')),
        ("metrics.jsonl", rewrite('"round": 2', '"round": 1')),
        ("checkpoint/state.safetensors", lambda path: shutil.copy("run/model.safetensors", path)),
        ("checkpoint/state.safetensors", shorten),
        ("checkpoint/initial.safetensors", shorten),
    ],
)
def test_a_file_that_reads_well_and_holds_something_else_is_named(played, file, harm):
    shutil.copytree(played[1] / "6", ".", dirs_exist_ok=True)
    harm(path := Path("run", file))
    before = contents("run", "state")
    with pytest.raises(UserError, match=path.name):
        play(played[0])
    assert contents("run", "state") == before


def test_a_personal_model_of_another_size_is_set_aside_and_an_operators_copy_stays(played):
    shutil.copytree(played[1] / "6", ".", dirs_exist_ok=True)
    copy = shutil.copy(
        path := Path("state/a/personal-6.safetensors"), "state/a/personal-6 copy.safetensors"
    )
    shorten(path)
    assert f"{path.name} is damaged" in play(played[0])["warnings"][0]
    assert Path(copy).exists() and path.with_name(f"damaged-{path.name}").exists()


def test_a_full_disk_is_no_mistake_of_the_users(ward, monkeypatch):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", full)
    for start in (lambda: train(ward, "run"), lambda: sites_of(ward)):
        with pytest.raises(FedparetoError, match="No space left") as caught:
            start()
        assert caught.value.exit_status == 1


@pytest.mark.parametrize("deployed", [False, True])
def test_a_site_whose_data_has_changed_says_so_before_it_trains(ward, deployed):
    def resume():
        return play(ward) if deployed else train(ward, "run", resume=True).summary

    play(ward, False, until=2) if deployed else train(changed(ward, rounds=2), "run")
    header, *rows = patients()
    write_rows("site-0.csv", [header, *([str(365 * int(row[0])), *row[1:]] for row in rows)])
    with pytest.raises(UserError, match="data has changed since the run began: age now lies far"):
        resume()
    assert len(history_of("run")) == 2
    write_rows("site-0.csv", patients(seed=7))
    assert "a: its data has changed since the run began" in str(resume()["warnings"])
