"""FedAvg on thousands of clients with three rows each, where a round is nearly all bookkeeping.

The clients come as one table that `split_by` shares out, or as own datasets with an own model.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from pyarrow import csv, table
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset

from fedpareto import Experiment

from .measuring import in_fresh_process, round_seconds, typical_round

ROWS, INPUTS, HIDDEN, STEPS, LR = 3, 8, 16, 2, 0.1
FEW, MANY, TURNS = 2_000, 100_000, 3


def rows_of(client):
    x = torch.randn(ROWS, INPUTS, generator=torch.Generator().manual_seed(client))
    return x, x[:, :2].sum(1)


def dataset(name):
    return TensorDataset(*rows_of(int(name.removeprefix("client-"))))


def model(*_):
    return nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))


def loss(output, batch):
    return functional.mse_loss(output[:, 0], batch[1])


def experiments(clients, scratch):
    x, y = map(torch.cat, zip(*map(rows_of, range(clients)), strict=True))
    features = {f"x{at}": column.numpy() for at, column in enumerate(x.T)}
    owners = [f"client-{at // ROWS}" for at in range(len(y))]
    csv.write_csv(table({**features, "y": y.numpy(), "owner": owners}), file := scratch / "all.csv")
    data = {"source": "table", "path": str(file), "split_by": "owner", "features": [*features]}
    common = {"rounds": 5, "strategy": {"name": "fedavg"}, "local": {"steps": STEPS, "lr": LR}}
    return {
        "one table": Experiment(
            data=data | {"test_fraction": 0.0, "min_count": 1},
            objectives={"y": "regression"},
            model={"name": "mlp", "hidden": [HIDDEN]},
            **common,
        ),
        "own datasets and model": Experiment(
            base_dir=str(Path(__file__).parents[1]),
            data={"source": "python", "factory": f"{__name__}:dataset", "clients": clients},
            objectives={"y": {"factory": f"{__name__}:loss"}},
            model={"factory": f"{__name__}:model"},
            **common,
        ),
    }


def plain_round_seconds(clients, rounds=4):
    """A loop over clients in plain PyTorch, with one model and one optimiser for all."""
    net, seconds = model(), []
    parameters = list(net.parameters())
    optimiser, x = torch.optim.SGD(parameters, LR), parameters_to_vector(parameters).detach()
    for _ in range(rounds):
        began, total = time.perf_counter(), torch.zeros_like(x)
        for batch in clients:
            vector_to_parameters(x.clone(), parameters)
            for _ in range(STEPS):
                optimiser.zero_grad()
                loss(net(batch[0]), batch).backward()
                optimiser.step()
            total += parameters_to_vector(parameters).detach()
        x = total / len(clients)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def against_loop():
    print(f"\n{f'ms per round, {FEW:,} clients':40}{'fedpareto':>10}{'plain loop':>12}{'ratio':>8}")
    clients = list(map(rows_of, range(FEW)))
    with tempfile.TemporaryDirectory() as scratch:
        for label, experiment in experiments(FEW, Path(scratch)).items():
            turns = [
                (round_seconds(experiment, 30), plain_round_seconds(clients)) for _ in range(TURNS)
            ]
            ours, plain = map(statistics.median, zip(*turns, strict=True))
            print(f"{label:40}{1e3 * ours:10.1f}{1e3 * plain:12.1f}{plain / ours:8.1f}")


def at_scale():
    print(f"\n{f'{MANY:,} clients':28}{'ms per round':>14}{'whole run, s':>14}{'peak MB':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        for label, experiment in experiments(MANY, Path(scratch)).items():
            seconds, megabytes, history = in_fresh_process("run", experiment)
            print(f"{label:28}{1e3 * typical_round(history):14.0f}{seconds:14.0f}{megabytes:10.0f}")
