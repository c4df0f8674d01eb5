"""Made-up sites whose labels follow their features with some luck, and experiments on them."""

import numpy as np
import pandas as pd

import fedpareto
from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.sources import Access, open_source

FEATURES = ["age", "glucose", "sex"]


def ward(count, seed):
    rng = np.random.default_rng(seed)
    age, glucose = rng.uniform(30, 90, count).round(1), rng.normal(110, 25, count).round(1)
    risk = (age - 60) / 15 + (glucose - 110) / 25
    return pd.DataFrame(
        {
            "age": age,
            "glucose": glucose,
            "sex": rng.choice(["f", "m"], count),
            "sick": np.where(risk + rng.logistic(size=count) > 0.5, "yes", "no"),
            "days": (10 + 2 * risk + rng.normal(0, 2, count)).round(2),
        }
    )


def wards(count=90, names="abc", first_seed=0):
    return {name: ward(count, seed) for seed, name in enumerate(names, first_seed)}


def saved(table, name):
    table.to_csv(name, index=False)
    return name


def trial(sites=None, data=(), **settings):
    files = {name: saved(table, f"{name}.csv") for name, table in (sites or wards()).items()}
    table = {"source": "table", "features": FEATURES, "categorical": ["sex"], "files": files}
    defaults = {
        "rounds": 3,
        "objectives": {"sick": {"kind": "binary", "threshold": "balanced"}, "days": "regression"},
        "model": {"hidden": [8]},
        "local": {"steps": 2, "batch_size": 32},
    }
    return fedpareto.Experiment(data=table | dict(data), **defaults | settings)


def loaded(run, name):
    """Return a site's rows as the run had them."""
    source = open_source(ClientJob.of(run.experiment), Access.granted_by(run.experiment))
    return source.load(name, run._task)
