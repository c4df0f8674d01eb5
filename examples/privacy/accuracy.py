"""What differential privacy costs: on four hospitals, and with ten objectives on MNIST.

The scores that a private run releases are noisy, so both parts score the model with `predict`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from pyarrow import csv, table
from sklearn.metrics import roc_auc_score

import fedpareto
from fedpareto.data.sources.mnist import read_images

MNIST_ROWS, MNIST_SITES = 30_000, 5
SEEDED = {"noise_from_seed": True}
"""The data is public, and the figures should repeat."""
MNIST_RATES = {1: 2.0, 3: 4.0, 8: 4.0}


def hospitals(files, epsilon, seeds, scratch):
    """Yield the AUC for disease over all rows, of the experiment as it is drafted."""
    draft = scratch / f"hospitals-{epsilon}.toml"
    command = [sys.executable, "-m", "fedpareto", "init", "table", *files, "--out", draft]
    command += [f"--label={name}" for name in ("disease", "thal", "ca")]
    subprocess.run([*command, f"--epsilon={epsilon}"], check=True, capture_output=True)
    ill = np.concatenate([csv.read_csv(file)["disease"].to_numpy() == "yes" for file in files])
    for seed in range(seeds):
        run = fedpareto.run(fedpareto.Experiment(draft, seed=seed, privacy=SEEDED), quiet=True)
        risks = [run.predict(file)["probability_disease_yes"] for file in files]
        yield roc_auc_score(ill, np.concatenate(risks))


def mnist(epsilon, seeds, scratch):
    """Yield the accuracy of the highest of ten yes/no outputs, on MNIST's test images at 8×8."""
    images, digits = read_images("mnist")
    small = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(images).float(), 8).flatten(1)
    columns = {f"pixel{at}": pixel.div(255).numpy().round(2) for at, pixel in enumerate(small.T)}
    labels = {f"is{digit}": np.where(digits == digit, "yes", "no") for digit in range(10)}
    rows, size = table(columns | labels), MNIST_ROWS // MNIST_SITES
    files = {f"site{at}": str(scratch / f"site{at}.csv") for at in range(MNIST_SITES)}
    for at, file in enumerate(files.values()):
        csv.write_csv(rows.slice(at * size, size), file)
    csv.write_csv(rows[-10_000:], test := scratch / "test.csv")
    declared = {
        "ranges": dict.fromkeys(columns, (-1, 1)),  # most pixels are 0, so that is the middle
        "categories": dict.fromkeys(labels, ("no", "yes")),
    }
    for seed in range(seeds):
        experiment = fedpareto.Experiment(
            seed=seed,
            rounds=40,
            data={"source": "table", "files": files, "features": [*columns]} | declared,
            objectives=dict.fromkeys(labels, "binary"),
            model={"hidden": [32]},
            local={"steps": 5, "lr": MNIST_RATES[epsilon]},
            strategy={"heads": "own", "weigh_every": 1},
            privacy={"epsilon": epsilon, "rate": 0.05, "clip": 2.0, "rows": size} | SEEDED,
        )
        found = fedpareto.run(experiment, quiet=True).predict(test)
        guesses = np.argmax([found[f"probability_{label}_yes"] for label in labels], 0)
        yield np.mean(guesses == digits[-10_000:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the hospitals' tables; else MNIST")
    parser.add_argument("--epsilon", type=int, nargs="+", choices=MNIST_RATES, default=MNIST_RATES)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for epsilon in given.epsilon:
            rest = epsilon, given.seeds, Path(folder)
            files = [file.resolve() for file in given.files]
            scores = list(hospitals(files, *rest) if files else mnist(*rest))
            print(f"ε = {epsilon}: {np.mean(scores):.3f}, of", *(f"{s:.3f}" for s in scores))
