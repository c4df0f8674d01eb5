"""The answer to "was it worth it?", in the report and the terminal."""

import re
from pathlib import Path

import pytest

from fedpareto.report.conclusion import show_conclusion
from fedpareto.report.gains import Comparison, Finding, finding_of
from fedpareto.report.outcome import headlines, results
from fedpareto.report.worth import Worth, answer_of, read_worth
from tests.problems import clinic, patients, train


def gain(low, high, rows=200):
    return {"rows": rows, "gain": (low + high) / 2, "low": low, "high": high}


def labels(*intervals, useless=False):
    return [
        Comparison(f"y{at}", "auc", 0.5, 0.7, 0.7, gain(*interval), useless)
        for at, interval in enumerate(intervals)
    ]


def text_of(page):
    return " ".join(re.sub(r"<[^>]*>", " ", Path(page).read_text(encoding="utf-8")).split())


@pytest.mark.parametrize(
    ("found", "finding"),
    [
        (gain(0.001, 0.2), Finding.BETTER),
        (gain(-0.2, -0.001), Finding.WORSE),
        (gain(-0.001, 0.2), Finding.UNCLEAR),
        (gain(-0.05, 0.019), Finding.NO_GAIN),
        (gain(0.1, 0.9, rows=9), Finding.TOO_FEW),
        (gain(0, 0, rows=20), Finding.TOO_FEW),  # twenty equal answers prove no equality
        (gain(0, 0, rows=500), Finding.NO_GAIN),
        (None, Finding.TOO_FEW),
    ],
)
def test_a_finding_claims_no_more_than_its_interval(found, finding):
    assert finding_of(found) is finding


WIN, NARROW_WIN, LOSS = (0.1, 0.2), (0.001, 0.2), (-0.2, -0.1)
AHEAD, BEHIND, LEVEL = (-0.1, 0.2), (-0.2, 0.1), (-0.01, 0.01)


@pytest.mark.parametrize(
    ("found", "word"),
    [
        (labels(NARROW_WIN), "Yes"),
        (labels(WIN, *[BEHIND] * 13), "Yes"),
        (labels(NARROW_WIN, *[AHEAD] * 13), "Probably"),
        (labels(NARROW_WIN, *[AHEAD] * 6, *[BEHIND] * 7), "Not proven"),
        (labels(AHEAD, AHEAD), "Not proven"),
        (labels(WIN, LOSS), "In part"),
        (labels(AHEAD, LOSS), "No"),
        (labels(LEVEL, LEVEL), "No"),
        (labels(WIN, useless=True), "No"),
    ],
)
def test_the_answer_allows_for_chance_among_many_labels(found, word):
    assert answer_of(found).word == word


def test_sites_are_sorted_by_what_they_found():
    sites = {"both": labels(WIN, LOSS), "level": labels(LEVEL), "open": labels(LEVEL, AHEAD)}
    worth = Worth("test", [], [], sites, {"level": ["y1"]})
    assert {kind: lines for kind, _, lines in worth.groups()} == {
        "BETTER": ["both on y0 +0.150 (+0.100 to +0.200)"],
        "WORSE": ["both on y1 -0.150 (-0.200 to -0.100)"],
        "NO_GAIN": ["level"],
        "UNCLEAR": ["open"],
        "NEW": ["level: y1"],
    }


@pytest.mark.parametrize(
    ("metrics", "on_tables", "elsewhere"),
    [
        ("loss accuracy auc brier", "auc", "accuracy"),
        ("loss accuracy brier", "brier", "accuracy"),
        ("loss accuracy balanced_accuracy", "accuracy", "accuracy"),
        ("loss rmse r2 mae", "r2", "rmse"),
        ("loss rmse", "rmse", "rmse"),
    ],
)
def test_the_headline_metric(metrics, on_tables, elsewhere):
    figures = {metric: {} for metric in metrics.split()}
    summary = {"global": {"y": {"train": figures, "test": figures}}}
    for table, metric in ((True, on_tables), (False, elsewhere)):
        [result] = headlines(results(summary), table=table)
        assert (result.split, result.metric) == ("test", metric)


@pytest.mark.drawn
def test_the_report_and_the_terminal_show_each_sites_gain_and_its_new_labels(capsys):
    files = {"<a>": patients(150), "b": [row[:4] for row in patients(150, 1)]}
    objectives = {"sick": {"kind": "binary", "threshold": 0.4}, "days": "regression"}
    settings = {"rounds": 10, "local": {"lr": 0.02, "steps": 3}, "baselines": ["constant", "alone"]}
    settings |= {"model": {"name": "linear"}, "strategy": {"heads": "own"}}
    summary = train(clinic(files, objectives=objectives, **settings), "run").summary
    worth = read_worth(Path("run"), summary)
    assert worth.new == {"b": ["days"]} and worth.labels[0].constant == 0.5
    # days is exactly linear, so a site's linear model cannot be beaten.
    assert worth.labels[1].finding is Finding.WORSE and worth.answer.word == "No"
    show_conclusion(Path("run"))
    found, page = summary["gains"]["days"]["sites"]["<a>"], text_of("run/report.html")
    for text in (capsys.readouterr().out, page):
        assert all(words in text for words in ("worth it? No:", "b: days", "kept the last round"))
        assert f"{found['gain']:+.3f} ({found['low']:+.3f} to {found['high']:+.3f})" in text
    assert "&lt;a&gt;" in page and "above a threshold of 0.4." in page
    assert "ROC curve" in page and "Calibration" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "baselines", "words"),
    [
        ({"test_fraction": 0.0}, ["constant", "alone"], "there are no test rows"),
        ({}, ["constant"], 'Add "alone" to baselines'),
    ],
)
def test_a_run_that_cannot_answer_says_why(data, baselines, words, capsys):
    objectives = {"days": "regression"}
    train(clinic({"a": patients()}, data, objectives=objectives, baselines=baselines), "run")
    show_conclusion(Path("run"))
    assert words in capsys.readouterr().out and "Unknown:" in text_of("run/report.html")


@pytest.mark.parametrize(
    ("large", "notes"),
    [(0.01, ["One site accounts for most of the gain on y (+0.010 without small)."]), (0.05, [])],
)
def test_a_gain_that_rests_on_one_site_is_given_without_it(large, notes):
    def compared(size, rows):
        found = gain(size - 0.02, size + 0.02, rows) | {"variance": 1}
        return [Comparison("y", "auc", 0.5, 0.7, 0.7 + size, found)]

    sites = {"large": compared(large, 900), "small": compared(0.25, 100)}
    overall = compared(0.9 * large + 0.025, 1000)
    assert list(Worth("test", overall, overall, sites, {}).discrepancies()) == notes
