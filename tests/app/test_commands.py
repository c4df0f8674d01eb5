import subprocess
import sys
from pathlib import Path

import pytest

from fedpareto import Experiment
from fedpareto.commands.preparing import TEMPLATES
from tests.problems import as_file, clinic, patients, write_rows


def test_help_answers_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fedpareto", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


@pytest.mark.slow
def test_help_shows_its_brackets_plainly(cli):
    shown = cli("run", "--help")
    assert " [required]" in shown and "\\" not in shown


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("local.step=3", "Did you mean local.steps?"),
        ("strategy.aggregator=meen", "Did you mean 'mean'?"),
        ("data.assignment={client-0=['left']}", "Nobody holds the objective right"),
        ("strategy.preference={lft=1}", "Did you mean 'left'?"),
        ("model.name=lenet", "needs images of at least"),
        ("model.factory=nowhere:build", "No module named 'nowhere'"),
    ],
)
def test_a_mistake_ends_with_status_2_before_any_training(cli, change, words):
    Path("e.toml").write_text("seed = 0")
    output = cli("run", "e.toml", "--out", "run", "--set", change, status=2)
    assert words in output.splitlines()[-1] and "round 1" not in output and not Path("run").exists()


@pytest.mark.parametrize("template", sorted(set(TEMPLATES) - {"table"}))
def test_each_template_checks_out(cli, template):
    cli("init", template)
    output = cli("check", "experiment.toml")
    assert "Upload per round" in output and "warning" not in output
    assert "never overwritten" in cli("init", template, status=2)


def test_init_drafts_from_the_users_files(cli):
    rows = [
        ["Patient ID", *patients()[0]],
        *([f"P{n}", *row] for n, row in enumerate(patients(exceptions=True)[1:])),
    ]
    write_rows("north.csv", [["Export"], *rows], ";")
    write_rows("st mary.csv", [row[:-1] for row in rows])
    cli(
        "init", "table", "north.csv", "st mary.csv", "--label=SICK", "--label=grade", "--label=days"
    )
    drafted = Experiment("experiment.toml")
    assert (drafted.data.features, drafted.data.categorical) == (["age", "dose", "ward"], ["ward"])
    assert [own.kind for own in drafted.objectives.values()] == [
        "binary",
        "multiclass",
        "regression",
    ]
    assert drafted.client_names == ["north", "st mary"]
    cli("init", "table", "--out", "blank.toml")
    assert Experiment("blank.toml").data.source == "table"


def test_init_keeps_a_label_binary_that_sites_spell_differently(cli):
    coded = [[{"yes": "1", "no": "0"}.get(cell, cell) for cell in row] for row in patients()]
    files = write_rows("a.csv", patients()), write_rows("b.csv", [row[:-1] for row in coded])
    output = cli("init", "table", *files, "--label=sick", "--no-private")
    assert "sick (binary)" in output and "Column days is missing at b" in output


def test_check_shows_rows_gaps_and_labels_and_a_site_can_check_alone(cli):
    gappy = [row[:5] for row in patients(40)]
    gappy[1][0] = gappy[2][0] = gappy[3][3] = "?"
    file = as_file(clinic({"[red]a": patients(), "b": gappy}))
    lines = [" ".join(line.split()) for line in cli("check", file).splitlines()]
    shown = {"[red]a b", "rows 60 40", "missing age 0 2", "labels for sick 60 39"}
    assert shown | {"labels for days 60 no column", "[red]a 42 42 42"} <= set(lines)
    Path("site-0.csv").unlink()
    assert "enough labels for: sick, grade." in cli("check", file, "--data", "site-1.csv")


def test_check_shows_every_site_of_a_large_consortium(cli):
    file = as_file(clinic({f"site{n}": patients(40 + n) for n in range(10)}))
    lines = [" ".join(line.split()) for line in cli("check", file).splitlines()]
    assert {"rows 40 41 42 43 44 45 46 47", "site8 site9", "rows 48 49"} <= set(lines)


def test_init_leaves_out_ids_that_restart_at_each_site_and_keeps_a_label_of_many_classes(cli):
    header, *rows = patients(300)
    table = [
        ["PatientID", "number", "code", *header],
        *([f"{n % 7}", f"{n}", f"{n % 25}x", *row] for n, row in enumerate(rows)),
    ]
    files = write_rows("a.csv", table), write_rows("b.csv", table)
    cli("init", "table", *files, "--label=code", "--no-private")
    assert Experiment("experiment.toml").data.features == header
    assert "4x and 5 more" in cli("check", "experiment.toml", "--set=data.test_fraction=0.0")
