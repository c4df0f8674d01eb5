"""One changed byte in any stored file gives the sound result or names the file."""

import random
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import fedpareto
from fedpareto.core.errors import FedparetoError, UserError
from fedpareto.core.settings.export import changed
from fedpareto.core.storage import read_json, read_tensors, tensor_bytes, write_json
from fedpareto.report import write_report
from tests.privacy.jobs import MASKED, NOISY, private, real_sites
from tests.problems import clinic, patients, saved_model, train
from tests.sites import SiteGrid, deploy


def stored_files():
    folders = (Path(name).rglob("*") for name in ("run", "state/a"))
    files = [*(file for found in folders for file in found), *Path().glob("a-ledger.json")]
    rewritten = "report.html"
    return sorted(f for f in files if f.is_file() and f.stat().st_size and f.name != rewritten)


def models():
    """The sound models' bytes, by file."""
    return {file: file.read_bytes() for file in Path().rglob("model.safetensors")}


def on_one_machine():
    objectives = {"sick": {"kind": "binary", "threshold": "balanced"}, "days": "regression"}
    experiment = clinic({"a": patients()}, objectives=objectives, personal={}, baselines=["alone"])
    experiment = changed(experiment, base_dir=str(Path.cwd()))
    train(experiment, "run")

    def resume():
        train(experiment, "run", resume=True)
        return saved_model("run").tolist()

    return ["run", "run/clients/a"], resume


def on_private_sites():
    experiment = private(NOISY | MASKED, personal={}, timeout=0.01)
    deploy(experiment, SiteGrid(real_sites(experiment)))

    def resume():
        grid = SiteGrid(real_sites(experiment))
        summary = deploy(experiment, grid, resume=True)
        return saved_model("run").tolist(), summary["global"]

    return ["run", "state/a"], resume


def predictions(folder):
    return {
        name: own.tolist() for name, own in fedpareto.load(folder).predict("site-0.csv").items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(("store", "flips"), [(on_one_machine, 1), (on_private_sites, 2)])
def test_a_flipped_byte_is_harmless_or_named_and_nothing_sound_is_overwritten(
    store, flips, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr("os.fsync", lambda file: None)
    monkeypatch.setattr("fedpareto.report.page.Chart.source", "")
    (work := tmp_path / "work").mkdir()
    with chdir(work):
        folders, resume = store()
        files = stored_files()
    shutil.copytree(work, tmp_path / "sound")
    steps = [
        *(lambda own=own: predictions(own) for own in folders),
        *(lambda own=own: write_report(Path(own)).read_text() for own in folders),
        resume,
    ]
    with chdir(work):
        sound, rng = [step() for step in steps], random.Random(0)
    for file in files * flips:
        shutil.rmtree(work)
        shutil.copytree(tmp_path / "sound", work)
        with chdir(work):
            before, content = models(), bytearray(file.read_bytes())
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
            file.write_bytes(content)
            for step, expected in zip(steps, sound, strict=True):
                caplog.clear()
                try:
                    assert step() == expected or file.name in caplog.text, file
                except FedparetoError as error:
                    assert file.name in str(error) + caplog.text, file
            assert all(now == before[own] for own, now in models().items() if own != file), file
    assert len(files) >= 11


def test_every_bit_of_a_small_file_counts():
    write_json(Path("f.json"), {"n": 1.5, "word": "süd"})
    Path("f.safetensors").write_bytes(tensor_bytes({"w": torch.tensor([1.0, -2.0])}, {"round": 3}))

    def tensors(path):
        found, notes = read_tensors(path)
        return {name: (own.dtype, own.tolist()) for name, own in found.items()}, notes

    for path, read in ((Path("f.json"), read_json), (Path("f.safetensors"), tensors)):
        sound, expected = path.read_bytes(), read(path)
        for bit in range(8 * len(sound)):
            content = bytearray(sound)
            content[bit // 8] ^= 1 << bit % 8
            path.write_bytes(content)
            try:
                assert read(path) == expected
            except UserError as error:
                assert path.name in str(error)


def test_no_prediction_comes_from_a_number_that_is_not_finite():
    run = train(clinic({"a": patients()}), "run")
    tensors, _ = read_tensors(file := Path("run/model.safetensors"))
    file.write_bytes(tensor_bytes({name: own * 3e38 for name, own in tensors.items()}, {}))
    with pytest.raises(UserError, match=r"output for \w+ is not finite"):
        fedpareto.load("run").predict("site-0.csv")
    file.write_bytes(tensor_bytes({name: own * torch.nan for name, own in tensors.items()}, {}))
    with pytest.raises(UserError, match=r"model\.safetensors.*not finite"):
        fedpareto.load(run.path).predict("site-0.csv")


def test_a_key_that_the_file_leaves_out_takes_its_stored_value():
    plain = clinic({"a": patients()}, local={})
    special = changed(plain, seed=4, data={"split": "random"}, local={"lr": 0.01}, personal={})
    train(special, "run")
    run = train(changed(plain, rounds=3), "run", resume=True)
    assert (run.experiment.seed, run.experiment.data.split) == (4, "random")
    train(changed(special, rounds=3), "whole")
    assert saved_model("run").equal(saved_model("whole"))
    with pytest.raises(UserError, match="seed is 0 and was 4"):
        train(changed(plain, seed=0), "run", resume=True)


def test_a_limit_that_the_file_no_longer_has_is_lifted():
    experiment = clinic({"a": patients()}, rounds=4)
    assert train(changed(experiment, stop_below=1e9), "run").summary["rounds"] == 1
    assert train(experiment, "run", resume=True).summary["rounds"] == 4
