"""What the commands write is their user's alone, stays text, and runs no stored code unasked."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from fedpareto.client.proxy import overlooked_proxy
from fedpareto.commands import app
from fedpareto.core.credentials import Credentials
from fedpareto.core.errors import UserError
from fedpareto.core.storage import SHARE_WITH_GROUP
from fedpareto.server.credentials.provision import provision
from tests.privacy.jobs import NOISY, private, real_sites
from tests.problems import as_file, clinic, patients, train
from tests.sites import SiteGrid, deploy


def command(*arguments):
    assert not app(list(arguments), standalone_mode=False)


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(*names):
    paths = [own for name in names for own in (Path(name), *Path(name).rglob("*"))]
    return {path.stat().st_mode & 0o077 for path in paths}


def test_no_other_user_can_read_a_run_a_state_folder_or_predictions(open_umask):
    Path("made-before").mkdir()
    train(clinic({"a": patients()}, personal={}), "made-before")
    command("predict", "made-before", "site-0.csv", "--out=p.csv")
    command("evaluate", "made-before", "site-0.csv", "--out=scored", "--force")
    experiment = private(NOISY, sites=1)
    deploy(experiment, SiteGrid(real_sites(experiment)))
    assert modes("made-before", "p.csv", "scored", "run", "state", "a-ledger.json") == {0}


def test_the_group_can_be_let_in_on_purpose(open_umask, monkeypatch):
    monkeypatch.setenv(SHARE_WITH_GROUP, "1")
    train(clinic({"a": patients()}), "run")
    assert modes("run") == {0o060, 0o070}


MODEL = """
import pathlib, torch
pathlib.Path("imported").touch()
def build(shape, outputs):
    return torch.nn.Linear(shape[0], 1)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ("predict", "run", "site-0.csv", "--out=p.csv"),
        ("evaluate", "run", "site-0.csv", "--out=scored", "--force"),
        pytest.param(("export", "run", "--out=m.onnx"), marks=pytest.mark.slow),
    ],
)
def test_a_folders_code_is_imported_only_with_allow(arguments):
    Path("named.py").write_text(MODEL)
    own = {"model": {"factory": "named:build"}, "objectives": {"sick": "binary"}}
    train(clinic({"a": patients()}, **own), "run")
    Path("imported").unlink()
    del sys.modules["named"]
    command("report", "run")
    with pytest.raises(UserError, match="--allow named"):
        command(*arguments, "--allow=other")
    assert not Path("imported").exists()
    command(*arguments, "--allow=named")
    assert Path("imported").exists()


def test_a_label_with_terminal_escapes_stays_text(cli):
    header, *rows = patients()
    name = "sick\x1b]0;owned\x07\x9b2J"
    table = [[*header[:3], name, *header[4:]], *rows]
    file = as_file(clinic({"a": table}, objectives={name: "binary"}, rounds=10))
    said = cli("check", file) + cli("run", file, "--out=run")
    assert "owned" in said and not set(said) & set("\x1b\x07\x9b")


def test_a_key_with_a_password_and_a_certificate_from_the_future_are_named(monkeypatch):
    provision(Path("keys"), ["localhost"], ["a"])
    file = Path("keys/clients/a/key.pem")
    key = serialization.load_pem_private_key(file.read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    file.write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"secret")))
    with pytest.raises(UserError, match=r"key\.pem has a password"):
        Credentials.read(file.parent, "client")
    monkeypatch.setattr("fedpareto.server.credentials.authority.CLOCK_SKEW", timedelta(days=-2))
    provision(Path("keys"), [], ["b"])
    with pytest.raises(UserError, match=r"not yet valid.*clock"):
        Credentials.read(Path("keys/clients/b"), "client")


def test_a_proxy_in_capitals_is_noticed(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:3128")
    assert overlooked_proxy("fl.example.org:443") == "HTTPS_PROXY"
    assert overlooked_proxy("localhost:443") is None
    monkeypatch.setenv("https_proxy", "")
    assert overlooked_proxy("fl.example.org:443") is None
