"""Simulated times with a known hazard, and the textbook's figures for them."""

import numpy as np

import fedpareto
from tests.problems import write_rows

OBJECTIVE = {"kind": "survival", "column": "days", "event": "died"}


def cohort(count, seed):
    """Return features, the log of each row's hazard ratio, times and events. The base is 1/100."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).round(3)
    risks = x @ [0.8, -0.6, 0]
    event, end = 100 * rng.exponential(size=count) / np.exp(risks), rng.exponential(200, count)
    return x, risks, np.minimum(event, end).round(2), event <= end


def write_cohort(name, count, seed, words=("0", "1"), event="died"):
    x, _, times, events = cohort(count, seed)
    rows = [[*map(str, [*x[at], times[at]]), words[int(events[at])]] for at in range(count)]
    return write_rows(f"{name}.csv", [["a", "b", "c", "days", event], *rows])


def study(data=(), rows=120, words=("0", "1"), **settings):
    files = {name: write_cohort(name, rows, seed, words) for seed, name in enumerate("nsw")}
    table = {"source": "table", "features": ["a", "b", "c"], "files": files, "split": "stable"}
    defaults = {
        "rounds": 3,
        "objectives": {"death": OBJECTIVE},
        "model": {"name": "linear"},
        "local": {"steps": 5, "batch_size": 32},
    }
    return fedpareto.Experiment(data=table | dict(data), **defaults | settings)


def pairs_of(risks, times, events):
    """Go through every pair: flag those that count, and say how right each is."""
    tied = (times[:, None] == times) & ~events
    counted = events[:, None] & ((times[:, None] < times) | tied)
    return counted, counted * (np.sign(risks[:, None] - risks) + 1) / 2


def harrell(risks, times, events):
    counted, right = pairs_of(risks, times, events)
    return right.sum() / counted.sum()


def kaplan_meier(times, events, until):
    steps = np.unique(times[events & (times <= until)])
    return np.prod([1 - (events & (times == t)).sum() / (times >= t).sum() for t in steps])
