import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tests.problems import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PINS = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
PYTHONS = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{n}" for n in range(30)))


def test_every_pinned_version_installs_on_the_oldest_python_that_we_support():
    needs = {
        package.name: package.metadata["Requires-Python"] or ""
        for package in metadata.distributions()
        if f"{package.name}=={package.version}" in PINS
    }
    assert "flwr" in needs
    too_new = {name: need for name, need in needs.items() if PYTHONS[0] not in SpecifierSet(need)}
    assert too_new == {}


def test_users_get_the_release_of_torch_that_is_tested():
    [tested] = [Version(pin.removeprefix("torch==")) for pin in PINS if pin.startswith("torch==")]
    [torch] = [own for own in map(Requirement, PROJECT["dependencies"]) if own.name == "torch"]
    releases = [f"{major}.{minor}.0" for major in range(1, 5) for minor in range(30)]
    assert list(torch.specifier.filter(releases)) == [f"{tested.major}.{tested.minor}.0"]
    assert f"{tested}+cpu" in torch.specifier


def test_the_readme_names_the_pythons_that_pip_accepts():
    readme = (ROOT / "README.md").read_text("utf-8")
    [sentence] = re.findall(r"^With Python .*", readme, re.M)
    assert re.findall(r"3\.\d+", sentence) == PYTHONS


@pytest.mark.slow
@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    "options", [[], ["--all-extras", "--constraint", ROOT / "constraints.txt"]], ids=["pip", "make"]
)
def test_no_python_that_we_support_needs_a_compiler(python, options):
    """This reads the package index, and installs nothing."""
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", ROOT / "pyproject.toml"]
    target = ["--python", sys.executable, "--python-version", python, "--only-binary", ":all:"]
    subprocess.run([*resolve, *target, *options], check=True, timeout=600)
