"""What a notebook shows. A console of rich's in its Jupyter mode stands in for the kernel."""

import io
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

import fedpareto
from tests.problems import bowls, figure, train


@pytest.fixture
def shown(monkeypatch):
    """The outputs of a cell, in a notebook without ipywidgets."""
    outputs = []
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    console = Console(force_jupyter=True, highlight=False)
    monkeypatch.setattr("fedpareto.report.terminal._out", console)
    monkeypatch.setattr("rich.jupyter.display", lambda segments, text: outputs.append(text))
    return outputs


@pytest.mark.filterwarnings("error:.*ipywidgets")
def test_without_ipywidgets_the_rounds_are_shown_as_lines(shown):
    fedpareto.run(bowls({"a": ("near", [[1.0]])}, rounds=3))
    assert [line.split()[1] for line in shown] == ["1/3", "2/3", "3/3"]


def test_a_quiet_run_shows_nothing(shown):
    train(bowls({"a": ("near", [[1.0]])}))
    assert shown == []


def test_a_run_shows_its_results_as_html_and_as_text():
    run = train(rounds=1, data={"clients": 2})
    text = io.StringIO()
    run._repr_pretty_(SimpleNamespace(text=text.write), cycle=False)
    for objective in ("left", "right"):
        accuracy = f"{figure(run.summary, objective, of='pooled'):.3f}"
        [row] = [line for line in text.getvalue().splitlines() if objective in line]
        assert accuracy in row
        assert f"<td>{accuracy}</td>" in run._repr_html_()
