import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.problems import FOLDERS, ROOT, figure, summary_of

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout(tmp_path):
    """A git repository of the source as it stands."""
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, f"source/{folder}", ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, "source")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ("init -q", "add .", "commit -qm source"):
        subprocess.run([*git, *command.split()], cwd="source", check=True)
    return tmp_path / "source"


def assert_demo_runs_from(requirement):
    """Install it alone into a new environment, which borrows the dependencies of this one."""
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    [packages] = Path("env").glob("lib/*/site-packages")
    subprocess.run(["env/bin/pip", "install", "-q", "--no-deps", requirement], check=True)
    (packages / "borrowed.pth").write_text(os.linesep.join(site.getsitepackages()))
    where = subprocess.check_output(
        ["env/bin/python", "-c", "import fedpareto; print(fedpareto.__file__)"], text=True
    )
    assert str(packages) in where
    subprocess.run(["env/bin/fedpareto", "demo", "--out", "run"], check=True)
    assert figure(summary_of("run"), "left") >= 0.92 and Path("run/report.html").exists()


def test_the_wheel_holds_every_file_and_runs_the_demo(checkout):
    expected = {
        "fedpareto/" + file.relative_to(checkout).as_posix().removeprefix("app/")
        for folder in FOLDERS
        for file in (checkout / folder).rglob("*.*")
    }
    subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", checkout], check=True)
    [wheel] = Path("dist").glob("*.whl")
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name
    } == expected
    assert_demo_runs_from(wheel)


def test_an_install_from_a_git_url_runs_the_demo(checkout):
    assert_demo_runs_from(f"git+{checkout.as_uri()}")
