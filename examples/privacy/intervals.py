"""How often do a private analysis's intervals cover the truth, and how wide are they?

    python examples/privacy/intervals.py [--studies 500] [--rows 1000 3000 10000] [--epsilon 1 3]

Each made-up study has six sites with their own intercepts, one binary label and seven correlated
terms. It is drafted by `init table --analysis`. The exact intervals are statsmodels'.
"""

import argparse
import contextlib
import io
import itertools
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import fedpareto
from fedpareto.commands.preparing import init

SITES = 6
EFFECTS = np.array([0.6, -0.4, 0.3, 0.0, 0.2, -0.4, 0.8])
"""The log odds ratios of five numbers and of two flags."""


def site_rows(rng: np.random.Generator, count: int) -> pd.DataFrame:
    x = 0.9 * rng.normal(size=(count, 7)) + 0.45 * rng.normal(size=(count, 1))
    x += 0.2 * rng.normal(size=7)
    x[:, 5:] = x[:, 5:] > [0.7, 0]
    logits = x @ EFFECTS - 1.3 + 0.3 * rng.normal()
    table = pd.DataFrame(x.round(3)).add_prefix("x")
    return table.assign(sick=(rng.logistic(size=count) < logits).astype(int))


def study(seed: int, rows: int, epsilon: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Return whether each interval covers the truth, and its width over the exact one's."""
    rng = np.random.default_rng([seed, rows])
    sites = [site_rows(rng, rows // SITES) for _ in range(SITES)]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        files = [Path(scratch, f"site{at}.csv") for at in range(SITES)]
        for file, table in zip(files, sites, strict=True):
            table.to_csv(file, index=False)
        draft = Path(scratch, "experiment.toml")
        init("table", files, label=["sick"], out=draft, epsilon=epsilon, analysis=True)
        experiment = fedpareto.Experiment(draft, seed=seed, privacy={"noise_from_seed": True})
        found = fedpareto.run(experiment, quiet=True).to_pandas()
    if found.empty:
        return None
    low, high = np.log(found[["low", "high"]].to_numpy()).T
    pooled = pd.concat(sites)
    intercepts = np.eye(SITES).repeat(rows // SITES, 0)
    design = np.column_stack([pooled.drop(columns="sick"), intercepts])
    exact = sm.Logit(pooled["sick"].to_numpy(), design).fit(disp=0).conf_int()[: len(EFFECTS)]
    return (low < EFFECTS) & (high > EFFECTS), (high - low) / np.ptp(exact, axis=1)


def cell(studies: int, rows: int, epsilon: float) -> dict[str, float]:
    printed = list(filter(None, (study(seed, rows, epsilon) for seed in range(studies))))
    if not printed:
        return {"printed": 0}
    covered, widths = map(np.array, zip(*printed, strict=True))
    return {
        "printed": len(printed),
        "covered": round(float(covered.mean()), 3),
        "covered for the worst term": round(float(covered.mean(0).min()), 3),
        "width": round(float(np.median(widths)), 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=500)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 3000, 10000])
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    for rows, epsilon in itertools.product(given.rows, given.epsilon):
        print(f"{rows} rows, ε = {epsilon:g}:", cell(given.studies, rows, epsilon), flush=True)
