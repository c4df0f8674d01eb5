"""A command imports no heavy package that it does not use."""

import subprocess
import sys

import pytest

HEAVY = {
    *("torch", "torch._dynamo", "sympy", "flwr", "grpc", "cryptography", "dp_accounting", "onnx"),
    *(
        "sklearn",
        "scipy.special",
        "scipy.optimize",
        "scipy.stats",
        "matplotlib",
        "pyarrow",
        "pandas",
        "ray",
    ),
}
DRAFT = "init table north.csv south.csv west.csv --label diagnosis --no-private"


def heavy_imports(script):
    ending = "\nimport sys; print(); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script + ending], text=True)
    return HEAVY & set(printed.splitlines()[-1].split())


def after(*commands):
    calls = [f"assert not app({line.split()}, standalone_mode=False)" for line in commands]
    return heavy_imports("\n".join(["from fedpareto.commands import app", *calls]))


def test_preparing_needs_no_torch():
    assert after("--help", "init fsmgda --out digits.toml", "init sample") == set()
    assert after("describe south.csv --out south.json --missing -9", DRAFT) == {"pyarrow"}
    assert after(DRAFT.replace("--no-private", "--out private.toml")) == {"pyarrow"}


def test_credentials_need_cryptography_alone():
    commands = "provision --out keys --host localhost --client a", "enrol --name b --out b"
    assert after(*commands) == {"cryptography"}


@pytest.mark.slow
def test_training_and_using_a_model_import_only_what_they_use():
    after("init sample", DRAFT, "init fsmgda --out digits.toml")
    assert after("check digits.toml") == {"torch"}
    assert after("check experiment.toml") == {"torch", "pyarrow"}
    trained = after("run experiment.toml --out run --set rounds=1")
    assert trained <= {"torch", "pyarrow", "matplotlib", "scipy.special", "scipy.optimize"}
    at_a_site = "check experiment.toml --data north.csv", "predict run new.csv --out predicted.csv"
    assert after(*at_a_site) == {"torch", "pyarrow"}
    loading = "import fedpareto, fedpareto.report.site_runs; fedpareto.load('run').model"
    assert heavy_imports(loading) == {"torch"}
    assert after("report run") == {"torch", "matplotlib"}
