"""How often is a report's verdict wrong? Made-up consortia, whose true gain is known.

    python examples/verdicts.py [--consortia 100] [--first-seed 0] [--rounds 60] [--visits 1 3]

Each consortium is drafted by `init table --no-private`, and has one label. That is binary
for an even seed, and a number for an odd one.
"""

import argparse
import contextlib
import io
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score

import fedpareto
from fedpareto.commands.preparing import init
from fedpareto.core.protocol.job import ClientJob
from fedpareto.data.rows import labelled_store, whole
from fedpareto.data.sources import Access, open_source
from fedpareto.loading import Run
from fedpareto.report.worth import read_worth
from fedpareto.training.evaluation.alone import Alone

NEW_PEOPLE = 4000


@dataclass(frozen=True)
class World:
    """The `sites` have so many `people` each. A label follows the features by the `weights`."""

    weights: np.ndarray
    sites: int
    people: int
    is_binary: bool

    @classmethod
    def of(cls, seed: int, *, gains: bool) -> "World":
        """Without a gain, the label is noise, or follows one feature that any site finds alone."""
        if gains:
            return cls(np.full(12, 0.45), sites=8, people=50, is_binary=seed % 2 == 0)
        weights = np.zeros(4) if seed % 4 < 2 else np.array([1.5])
        return cls(weights, sites=3, people=150, is_binary=seed % 2 == 0)

    def rows(self, rng: np.random.Generator, people: int, visits: int) -> pd.DataFrame:
        """A person's visits have nearly the same features, and share most of their luck."""
        shape = people * visits, len(self.weights)
        x = rng.normal(size=(people, shape[1])).repeat(visits, 0) + 0.2 * rng.normal(size=shape)
        luck = 1.4 * rng.normal(size=people).repeat(visits) + 0.5 * rng.normal(size=len(x))
        y = x @ self.weights + luck
        table = pd.DataFrame(x.round(3)).add_prefix("x")
        table["y"] = (y > 0).astype(int) if self.is_binary else y.round(3)
        return table


def judged(world: World, seed: int, *, visits: int, rounds: int) -> tuple[str, dict, float]:
    """Run one consortium. Return its verdict, its gain with the interval, and the true gain."""
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"site{site}.csv") for site in range(world.sites)]
        for file in files:
            table = world.rows(rng, world.people, visits)
            table["patient_id"] = [f"{file.stem}-{row // visits}" for row in range(len(table))]
            table.to_csv(file, index=False)
        draft = Path(scratch, "experiment.toml")
        with contextlib.redirect_stdout(io.StringIO()):
            init("table", files, label=["y"], out=draft, private=False)
        run = fedpareto.run(fedpareto.Experiment(draft, rounds=rounds, seed=seed), quiet=True)
        verdict = read_worth(run.path, run.summary).answer.word
        truth = true_gain(run, world.rows(rng, NEW_PEOPLE, 1), is_binary=world.is_binary)
        return verdict, run.summary["gains"]["y"]["overall"], truth


def true_gain(run: Run, new: pd.DataFrame, *, is_binary: bool) -> float:
    """Score each site's final model on new people, and the model that it fits alone on all rows."""
    task = run._task
    source = open_source(ClientJob.of(run.experiment), Access.granted_by(run.experiment))
    spec = task.specs["y"]
    metric = roc_auc_score if is_binary else r2_score
    predictor = run._predictor(None)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        new.to_csv(file.name, index=False)
        x, _ = predictor.encode(predictor.read(predictor.open(Path(file.name))))
    rows = whole(labelled_store(x.numpy(), {}), len(new))
    gains = []
    for site in run.experiment.client_names:
        alone = Alone(task.features, source.load(site, task).train).fit(spec)(rows)
        shared = run.personal_model(site)(x)["y"].detach().numpy()
        first, second = (
            metric(new["y"], own[:, 0] * spec.scale + spec.mean) for own in (shared, alone)
        )
        gains.append(first - second)
    return float(np.mean(gains))


def tally(seeds: range, *, visits: int, rounds: int) -> dict[str, float]:
    def outcomes(gains: bool) -> list[tuple[str, dict, float]]:
        return [
            judged(World.of(seed, gains=gains), seed, visits=visits, rounds=rounds)
            for seed in seeds
        ]

    without, known = outcomes(gains=False), outcomes(gains=True)
    return {
        "yes without a gain": sum(verdict == "Yes" for verdict, _, _ in without),
        "covered": sum(gain["low"] <= truth <= gain["high"] for _, gain, truth in known),
        "yes with a gain": sum(verdict == "Yes" for verdict, _, _ in known),
        "mean true gain": round(float(np.mean([truth for _, _, truth in known])), 3),
        "mean reported gain": round(float(np.mean([gain["gain"] for _, gain, _ in known])), 3),
        "mean true gain without": round(float(np.mean([truth for _, _, truth in without])), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--consortia", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--visits", type=int, nargs="+", default=[1, 3])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    seeds = range(given.first_seed, given.first_seed + given.consortia)
    for visits in given.visits:
        print(f"{visits} rows each:", tally(seeds, visits=visits, rounds=given.rounds))
