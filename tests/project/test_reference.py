"""The examples against the accuracy that they should reach."""

import json

import numpy as np
import pytest

from fedpareto import Experiment
from tests.problems import EXAMPLES, figure, train

pytestmark = pytest.mark.slow


def example(name, **changes):
    return train(Experiment(EXAMPLES / f"{name}.toml", evaluate_every=10_000, **changes)).summary


def fashion(**changes):
    """A fifth of the clients and of the rounds, so that each client trains as often."""
    return example("fashion-ditto", rounds=600, data={"clients": 100}, **changes)


def test_multi_mnist(data_file):
    data_file("mnist")
    summary = example("multi-mnist")
    assert figure(summary, "left") >= 0.90 and figure(summary, "right") >= 0.89


def test_river_flow(data_file):
    data_file("river-flow")
    summary = example("river-flow")
    assert (
        np.mean([figure(summary, name, "loss", split="train") for name in summary["global"]])
        <= 0.25
    )
    assert summary["warnings"] == []
    assert "NASI2 has taken" in example("river-flow", strategy={"normalize": False})["warnings"][0]


def test_the_weighting_wins_on_unlike_scales_and_for_the_worst_client(data_file):
    data_file("fashion-mnist")

    def losses(name, **strategy):
        summary = example(f"trade-offs/{name}", strategy=strategy)
        return np.array([figure(summary, own, "loss") for own in summary["global"]])

    assert np.mean(losses("scales") / losses("scales", rule="linear")) < 0.8
    assert losses("clients").max() <= 0.6 < 0.7 < losses("clients", rule="linear").max()


def test_the_default_rule_starves_none_of_fourteen_labels(data_file):
    folder = data_file("consortia/rivers")
    meta = json.loads((folder / "meta.json").read_text())
    files = {file.stem: file for file in sorted((folder / "sites").iterdir())}
    data = {"source": "table", "files": files, "features": meta["features"]}
    default, equal, papers = (
        train(data=data, objectives=meta["labels"], strategy=strategy, evaluate_every=100).summary
        for strategy in ({}, {"rule": "linear"}, {"normalize": False})
    )
    aucs = [
        [figure(own, s, "auc", of="pooled") for s in meta["labels"]] for own in (default, equal)
    ]
    assert np.mean(aucs[0]) > np.mean(aucs[1]) - 0.005 and "starved" not in default
    worst = min(meta["labels"], key=lambda name: figure(papers, name, "auc", of="pooled"))
    assert worst in papers["starved"]
    assert not any(worst in text and "Add features" in text for text in papers["warnings"])


def test_ditto_beats_both_of_its_halves(data_file):
    data_file("fashion-mnist")
    ditto, local = fashion(), fashion(strategy={"name": "local"})
    alone, together = figure(local, "label", model="personal"), figure(ditto, "label")  # fedavg's
    assert figure(ditto, "label", model="personal") >= max(0.90, alone + 0.02, together + 0.02)


REPLACEMENT = {"kind": "replacement", "fraction": 0.2}


@pytest.mark.parametrize(
    ("changes", "personal_least", "global_range"),
    [
        ({"attack": {"kind": "labels", "fraction": 0.5}}, 0.89, (0.78, 0.84)),
        ({"attack": {"kind": "noise", "fraction": 0.5}}, 0.89, (0.79, 0.845)),
        ({"attack": REPLACEMENT, "personal": {"lambda": "auto"}}, 0.85, (0.3, 0.65)),
        ({"attack": REPLACEMENT, "strategy": {"aggregator": "clip"}}, 0.90, (0.66, 0.845)),
        ({"personal": {"lambda": "auto"}}, 0.90, (0.82, 0.88)),
    ],
)
def test_ditto_under_attack(data_file, changes, personal_least, global_range):
    data_file("fashion-mnist")
    summary = fashion(**changes)
    assert figure(summary, "label", model="personal") >= personal_least
    assert global_range[0] < figure(summary, "label") < global_range[1]
