"""The manual's commands and code really run, and it names every key."""

import re
import shutil
from pathlib import Path

import pytest

from fedpareto import Experiment
from fedpareto.core.settings.explain import keys_of
from tests.problems import EXAMPLES, ROOT, patients, summary_of, train, write_rows
from tests.project.manual import TUTORIALS, assert_shown, blocks, fenced, run_commands, section

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def the_readers_files():
    for seed, name in enumerate(("north", "south", "new")):
        write_rows(f"{name}.csv", patients(100, seed))
    script = (EXAMPLES / "own-model/train.py").read_text().partition("experiment =")[0]
    Path("mine.py").write_text(
        f"{script}\nload = lambda name: site(0)\nbuild = lambda shape, outputs: nn.Linear(8, 3)"
    )


def follow_commands(text, processes):
    """Run each `sh` block, and hold a `text` block against the output of the one before it."""
    printed = ""
    for language, block in fenced(text):
        if language == "sh":
            printed = run_commands(block, processes)
        elif language == "text":
            assert_shown(block, printed)


@pytest.mark.slow
def test_drafting_from_the_sample_files(processes):
    run_commands("fedpareto init clinics", processes)
    follow_commands(section("own-tables.md", "Draft the experiment"), processes)


@pytest.mark.slow
def test_judging_and_predicting_on_the_sample_files(processes):
    run_commands("fedpareto init clinics", processes)
    follow_commands(section("judging.md", "Was it worth it?"), processes)
    follow_commands(section("judging.md", "Predict"), processes)


@pytest.mark.slow
def test_comparing_and_tuning(processes):
    follow_commands(section("studies.md", "Compare settings"), processes)
    follow_commands(section("studies.md", "Tune settings"), processes)
    for study in ("attack", "rules", "search"):
        assert Path(f"runs/{study}/report.html").exists()


@pytest.mark.slow
def test_tracing_a_front_and_picking_a_point(processes, data_file):
    data_file("heart-disease")
    file = shutil.copytree(EXAMPLES / "fairness", Path("examples/fairness")) / "experiment.toml"
    file.write_text(file.read_text().replace("rounds = 300", "rounds = 10"))
    follow_commands(section("studies.md", "Trace the Pareto front"), processes)
    assert Path("runs/front/report.html").exists()
    assert summary_of("runs/next")["status"] == "finished"


@pytest.mark.slow
def test_the_analysis_of_framingham(processes, data_file):
    shutil.copytree(data_file("consortia/framingham/sites"), ".", dirs_exist_ok=True)
    follow_commands(section("own-tables.md", "Get odds ratios and a cohort table"), processes)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text("utf-8"), re.M)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in TUTORIALS and (blocks(p, "toml") or blocks(p, "python"))],
    ids=str,
)
@pytest.mark.usefixtures("the_readers_files")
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
    keys, _ = (ROOT / "docs/experiment-file.md").read_text("utf-8").split("\n## Sources\n")
    for part in keys.split("\n## ")[1:]:
        title = part.splitlines()[0]
        table = re.findall(r"\[(\w+)\]", title)
        for cell in re.findall(r"^\| (`.*?) \|", part, re.MULTILINE):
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
