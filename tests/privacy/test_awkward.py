"""Small and awkward tables at ε = 1, where the noise hides nearly all."""

import numpy as np
import pytest

import fedpareto
from tests.problems import train, write_rows

FEATURES = ["year", "ph", "dose", "lab", "cost"]
NUMBERS = ["next_year", "next_ph", "days"]


def awkward(rng, count):
    """Years, pH, mostly zeros, codes of 999 and a long tail, as features and as labels."""
    a, b, c = rng.normal(size=(3, count))
    return {
        "year": np.round(2010 + 5 * a),
        "ph": np.round(7.4 + 0.05 * b, 2),
        "dose": np.where(rng.random(count) < 0.85, 0, np.round(np.exp(c), 2)),
        "lab": np.where(rng.random(count) < 0.1, 999, np.round(5 + c, 1)),
        "cost": np.round(np.exp(9 + 1.5 * rng.normal(size=count))),
        "next_year": np.round(2015 + 3 * a + 3 * rng.normal(size=count)),
        "next_ph": np.round(7.4 + 0.03 * b + 0.03 * rng.normal(size=count), 3),
        "days": np.where(rng.random(count) < 0.7, 0, np.round(5 + 2 * c).clip(1)),
        "sick": (rng.random(count) < 1 / (1 + np.exp(1.5 - a))).astype(int),
    }


def written(path, columns):
    cells = zip(*([f"{value:.10g}" for value in own] for own in columns.values()), strict=True)
    return write_rows(path, [list(columns), *cells])


def losses_over_a_constant(seed):
    """Return each loss on new rows over that of the site's own mean, for a site and for all."""
    rng = np.random.default_rng(seed)
    sites, rows = [(3, 30), (5, 30), (2, 30), (10, 30), (4, 300)][seed % 5]
    tables = {f"s{at}": awkward(rng, rows) for at in range(sites)}
    privacy = {"epsilon": 1.0, "rows": rows, "noise_from_seed": True}
    if sites > 2:
        privacy |= {"secure_sum": True, "colluders": (sites - 1) // 2}
    experiment = fedpareto.Experiment(
        seed=seed,
        data={
            "source": "table",
            "features": FEATURES,
            "files": {name: written(f"{name}.csv", own) for name, own in tables.items()},
            "categories": {"sick": [0, 1]},
            "test_fraction": 0.0,
        },
        objectives={"sick": "binary"} | dict.fromkeys(NUMBERS, "regression"),
        model={"name": "additive"},
        personal={"kind": "refit"},
        privacy=privacy,
    )
    run, new = train(experiment), awkward(rng, 500)
    file = written("new.csv", new)
    found = {}
    for client in ("s0", None):
        answers = run.predict(file, client=client)
        guesses = {name: answers.get(f"predicted_{name}") for name in NUMBERS}
        for name, guess in (guesses | {"sick": answers["probability_sick_1"]}).items():
            if guess is not None:
                constant = np.square(new[name] - tables["s0"][name].mean()).mean()
                found[client, name] = np.square(new[name] - guess).mean() / constant
    return found


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]
)
def test_no_prediction_is_wild(seed):
    found = losses_over_a_constant(seed)
    assert max(found["s0", name] for name in [*NUMBERS, "sick"]) < 2.5
    assert max(found.values()) < 3
