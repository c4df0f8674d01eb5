"""Whatever a release offered is still offered. Anything new must be optional."""

import json
import tomllib

import pytest

from fedpareto.core import migrations
from fedpareto.core.settings.export import flatten
from tests.compatibility import interface
from tests.compatibility.release import FIXTURES, RELEASES


@pytest.fixture(params=RELEASES)
def folder(request):
    return FIXTURES / request.param


def released(folder, part):
    return json.loads((folder / "interface.json").read_text())[part]


def breaks(before, now):
    """List the ways in which a call that worked before could fail, or mean something else."""
    for name, old in before.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        needed = [own[:2] for own in old if own[2] == "required"]  # these may gain a default
        new = [[*own[:2], "required"] if own[:2] in needed else own for own in now[name]]
        yield from (f"{name} has lost or changed {own}" for own in old if own not in new)
        yield from (f"{name} needs {own}" for own in new if own[2] == "required" and own not in old)
        first, second = ([p for p in own if p[1].startswith("positional")] for own in (old, new))
        if second[: len(first)] != first:
            yield f"{name} takes {second} in place of {first}"


def test_every_public_name_takes_the_parameters_that_it_took(folder):
    assert list(breaks(released(folder, "names"), interface.names())) == []


def test_a_run_and_a_solution_have_the_attributes_that_they_had(folder):
    now = interface.attributes(FIXTURES / "46b237d/drafted")
    assert list(breaks(released(folder, "attributes"), now)) == []


def test_every_command_takes_the_flags_that_it_took(folder):
    """CHANGELOG.md has the one default that changed: a draft of tables is private."""
    now = interface.commands()
    now["fedpareto init"] += [["--private", "switch", "False"]]
    assert ["--private", "switch", "None"] in now["fedpareto init"]
    [by] = [flag for flag in now["fedpareto evaluate"] if flag[0] == "--by"]
    by[1] = "value"  # it may now be repeated
    assert list(breaks(released(folder, "commands"), now)) == []


def test_a_default_changes_only_with_a_migration_that_keeps_the_old_value(folder):
    before = released(folder, "keys")
    now = interface.keys(among=before)
    assert now.keys() == before.keys()
    stored = flatten(migrations.settings({"data": {"source": "table"}}, 1))
    # Every run that this key bears on has stored it, and no site is ever sent it.
    del before["strategy.normalize"]
    for file in folder.rglob("experiment.toml"):
        strategy = tomllib.loads(file.read_text())["strategy"]
        assert strategy.get("rule") != "min-norm" or "normalize" in strategy
    for key in (key for key in before if now[key] != before[key]):
        assert key in migrations.CHANGED_DEFAULTS and stored[key] == before[key]


def test_only_a_new_optional_parameter_at_the_end_counts_as_no_break():
    a, b = ["a", "positional_or_keyword", "required"], ["b", "positional_or_keyword", "1"]
    extra = ["c", "positional_or_keyword", "None"]
    assert not any(breaks({"f": [a, b]}, {"f": [a, b, extra], "g": []}))
    assert not any(breaks({"f": [a, b]}, {"f": [[*a[:2], "None"], b]}))
    assert any(breaks({"f": [a, b]}, {})) and any(breaks({"f": [b]}, {"f": [[*b[:2], "required"]]}))
    for now in ([a], [a, extra, b], [a, [*b[:2], "2"]], [a, b, ["c", "keyword_only", "required"]]):
        assert any(breaks({"f": [a, b]}, {"f": now}))
