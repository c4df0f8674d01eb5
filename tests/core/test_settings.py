from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpareto import Experiment
from fedpareto.core.errors import UserError
from fedpareto.core.protocol.job import ClientJob
from fedpareto.core.settings.experiment import load_experiment
from fedpareto.core.settings.export import filled_in, warnings_for
from fedpareto.core.settings.overrides import apply, parse_value, split_values
from tests.problems import EXAMPLES, ROOT, as_file


def load(text, *changes):
    Path("e.toml").write_text(text, encoding="utf-8")
    return load_experiment(Path("e.toml"), changes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("roundz = 3", "Unknown key roundz. Did you mean rounds?"),
        ("[local]\nbatchsize = 3", "Did you mean local.batch_size?"),
        ("[data]\nrounds = 3", "Unknown key data.rounds. Did you mean rounds?"),
        ("[stratgy]\nname = 'ditto'", "Did you mean strategy?"),
        ("rounds = -1", "rounds cannot be -1: it should be greater than or equal to 0"),
        ("rounds = 0", "rounds = 0 trains nothing, so it needs start_from"),
        ("rounds = true", "rounds cannot be True"),
        ("[local]\nlr = 'fast'", "local.lr cannot be 'fast': it should be a valid number"),
        ("[local]\nlr = nan", "local.lr cannot be nan"),
        ("[strategy]\nname = 'Dito'", "Did you mean 'ditto'?"),
        ("[strategy]\nrule = 'chebychev'", "Did you mean 'chebyshev'?"),
        ("[personal]\nlambda = -1", "personal.lambda cannot be -1"),
        ("[objectives]\ny = 'binry'", "Did you mean 'binary'?"),
        ("model = 'mlp'", "model cannot be 'mlp': it should be a table"),
        ("clients_per_round = 11", "only 10 clients"),
        ("[strategy]\nsketch = 64\naggregator = 'median'", "needs whole updates"),
        ("[strategy]\nrule = 'epsilon-constraint'", "needs strategy.limits"),
        ("[data]\nassignment = { clinet-0 = ['left'] }", "Did you mean 'client-0'?"),
        ("[data]\nsource = 'table'\nfeatures = ['y']\n[objectives]\ny = 'binary'", "also in data"),
        ("rounds = \n", "line 1"),
    ],
)
def test_a_mistake_is_one_paragraph_that_names_file_key_and_mend(text, words):
    with pytest.raises(UserError) as caught:
        load(text)
    assert words in str(caught.value)
    assert str(caught.value).startswith("e.toml") and "\n" not in str(caught.value)


FILES = [*EXAMPLES.rglob("*.toml"), *(ROOT / "app/templates").glob("[fd]*.toml")]


@pytest.mark.parametrize("file", sorted(f for f in FILES if f.name != "pyproject.toml"), ids=str)
def test_the_filled_in_settings_load_again_unchanged_and_without_warnings(file):
    first = Experiment(file)
    second = Experiment(as_file(first, trusting=False))
    assert filled_in(second) == filled_in(first)
    assert warnings_for(first) == warnings_for(second) == []


def test_the_server_rate_defaults_by_strategy():
    assert filled_in(Experiment(local={"lr": 0.3}))["strategy"]["lr"] == 0.3
    assert (
        filled_in(Experiment(local={"lr": 0.3}, strategy={"name": "ditto"}))["strategy"]["lr"] == 1
    )


def test_a_key_that_the_strategy_does_not_use_gets_a_warning():
    experiment = Experiment(strategy={"name": "ditto", "normalize": True})
    assert warnings_for(experiment) == ["strategy.normalize has no effect with strategy ditto."]


def test_clients_are_told_no_path():
    data = {"source": "table", "features": ["x"], "files": {"a": "/secret/a.csv"}}
    told = ClientJob.of(
        Experiment(data=data, objectives={"y": "binary"}, start_from="/secret")
    ).encode()
    assert "secret" not in str(told) and "base_dir" not in told
    assert told["data"]["clients"] == ["a"]


def test_keywords_go_over_a_file_and_take_python_values(tmp_path):
    Path("e.toml").write_text("\ufeffrounds = 3\r\n[local]\r\nsteps = 4\r\n", encoding="utf-8")
    experiment = Experiment("e.toml", local={"lr": np.float32(0.5)}, model={"hidden": (3, 4)})
    assert (experiment.rounds, experiment.local.steps, experiment.local.lr) == (3, 4, 0.5)
    assert experiment.model.hidden == [3, 4] and experiment.base_dir == str(tmp_path)


def test_set_takes_dotted_keys_toml_values_and_bare_words():
    experiment = load(
        "seed = 0", "strategy.name=ditto", "model.hidden=[3, 4]", "personal.lambda=auto"
    )
    assert (experiment.strategy.name, experiment.model.hidden) == ("ditto", [3, 4])
    assert ClientJob.of(experiment).ditto_lambdas == (0, 0.1, 1, 2)
    with pytest.raises(UserError, match="KEY=VALUE"):
        load("seed = 0", "rounds")
    with pytest.raises(UserError, match="rounds is a value"):
        apply({"rounds": 1}, ["rounds.x=1"])


nested = st.recursive(
    st.integers() | st.text("a,[]{}", max_size=4), lambda own: st.lists(own, max_size=3)
)


@given(st.lists(nested, min_size=1, max_size=4))
def test_commas_inside_brackets_and_quotes_do_not_split(values):
    assert list(map(parse_value, split_values(",".join(map(repr, values))))) == values
