"""What secure sums and differential privacy cost in time."""

import tempfile
import timeit
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from pyarrow import csv, table
from torch import nn

from fedpareto import Experiment
from fedpareto.core.settings.export import changed

from .measuring import round_seconds

ROWS, RATE, STEPS = 6000, 0.05, 50


def secure_sums():
    plain = Experiment(data={"clients": 10}, model={"hidden": [930, 930]}, local={"steps": 10})
    masked = changed(plain, privacy={"secure_sum": True})
    bare, hidden = (round_seconds(experiment, 8, "grpc") for experiment in (plain, masked))
    print("\nms per round over gRPC, 10 sites, 2 objectives, a million parameters, K = 10")
    print(f"plain {1e3 * bare:,.0f}, masked {1e3 * hidden:,.0f}: {hidden / bare:.2f} times")


def loop_step_seconds(hidden, batch):
    """A step of SGD in bare PyTorch, with the ten losses taken in one call."""
    hidden_layers = [m for pair in pairwise([64, *hidden]) for m in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*hidden_layers, nn.Linear(hidden[-1], 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rows, labels = torch.rand(batch, 64), torch.rand(batch, 10).round()

    def step():
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(rows), labels).backward()
        optimizer.step()

    return float(np.median(timeit.repeat(step, number=STEPS, repeat=5))) / STEPS


def private_steps():
    """One site takes many steps on one lane, so a round is nearly all steps."""
    rng = np.random.default_rng(0)
    columns = {f"x{at}": rng.random(ROWS).round(2) for at in range(64)}
    labels = {f"y{at}": rng.choice(["no", "yes"], ROWS) for at in range(10)}
    batch = round(RATE * 0.7 * ROWS)
    print(f"\nms per step, 64 inputs, 10 objectives, {batch} rows")
    with tempfile.TemporaryDirectory() as scratch:
        csv.write_csv(table(columns | labels), file := Path(scratch, "site.csv"))
        data = {"source": "table", "files": {"site": str(file)}, "features": [*columns]}
        data |= {"split": "stable", "test_fraction": 0.3}
        data |= {"ranges": dict.fromkeys(columns, (0, 1))}
        data |= {"categories": dict.fromkeys(labels, ("no", "yes"))}
        for label, hidden in (("32 hidden units", [32]), ("a million parameters", [965, 965])):
            plain = Experiment(
                data=data,
                objectives=dict.fromkeys(labels, "binary"),
                model={"hidden": hidden},
                local={"steps": STEPS, "lr": 0.01, "batch_size": batch},
                strategy={"weights_first": True, "heads": "own", "weigh_every": 100},
            )
            private = changed(plain, privacy={"epsilon": 3, "rate": RATE, "rows": ROWS})
            bare, noisy = (1e3 * round_seconds(each, 7) / STEPS for each in (plain, private))
            print(
                f"{label:22}plain {bare:.2f}, private {noisy:.2f}: {noisy / bare:.1f} times; "
                f"bare PyTorch {1e3 * loop_step_seconds(hidden, batch):.2f}"
            )
