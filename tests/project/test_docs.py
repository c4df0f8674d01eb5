"""The manual's commands and code really run, and it names every key."""

import re
import shutil
from pathlib import Path

import pytest

from fedpareto import Experiment
from fedpareto.core.settings.explain import keys_of
from tests.problems import EXAMPLES, ROOT, patients, summary_of, train, write_rows
from tests.project.manual import TUTORIALS, blocks, run_commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def _the_readers_files():
    for seed, name in enumerate(("north", "south", "new")):
        write_rows(f"{name}.csv", patients(100, seed))
    script = (EXAMPLES / "own-model/train.py").read_text().partition("experiment =")[0]
    Path("mine.py").write_text(
        f"{script}\nload = lambda name: site(0)\nbuild = lambda shape, outputs: nn.Linear(8, 3)"
    )


@pytest.mark.slow
def test_the_commands_pages_studies(processes):
    run_commands("".join(blocks(ROOT / "docs/commands.md", "sh")), processes)
    assert all(
        Path(f"runs/{study}/report.html").exists()
        for study in ("attack", "front", "rules", "search")
    )


@pytest.mark.slow
def test_the_steering_pages_commands(processes, data_file):
    data_file("heart-disease")
    file = shutil.copytree(EXAMPLES / "fairness", Path("examples/fairness")) / "experiment.toml"
    file.write_text(file.read_text().replace("rounds = 300", "rounds = 10"))
    run_commands("".join(blocks(ROOT / "docs/steering.md", "sh")), processes)
    assert summary_of("runs/next")["status"] == "finished"


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in TUTORIALS and (blocks(p, "toml") or blocks(p, "python"))],
    ids=str,
)
def test_the_docs_code(page, capsys):
    for block in blocks(page, "toml"):
        Path("experiment.toml").write_text(block, encoding="utf-8")
        assert train(Experiment("experiment.toml", rounds=1)).summary["status"] == "finished"
    for block in blocks(page, "python"):
        exec(block, {})
        assert capsys.readouterr().out


def test_the_researchers_script_is_in_the_docs_as_it_is():
    assert (EXAMPLES / "own-model/train.py").read_text() in blocks(
        ROOT / "docs/own-model.md", "python"
    )


def test_every_key_is_in_the_reference_under_its_table():
    documented = set()
    for section in (ROOT / "docs/experiment-file.md").read_text("utf-8").split("\n## ")[1:]:
        title = section.splitlines()[0]
        table = re.findall(r"\[(\w+)\]", title)
        for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) * (title != "Sources"):
            documented |= {(*table, key) for key in re.findall(r"`(\w+)`", cell)}
        documented |= {(name,) for name in table}
    assert documented == {tuple(part for part in key if part != "*") for key in keys_of(Experiment)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=str)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
