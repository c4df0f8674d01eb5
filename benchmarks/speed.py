"""Whole rounds on the memory back end, against a plain loop and against Ray."""

import statistics

import torch

from fedpareto import Experiment

from .measuring import EXAMPLES, round_seconds
from .plain import PlainLoop

TURNS = 3  # the two take turns, so that a busy spell of the machine hits both
RIVER_FLOW = Experiment(
    EXAMPLES / "river-flow.toml", data={"clients": 100}, local={"batch_size": 16}
)
LENET_CLIENTS = 100 if torch.cuda.is_available() else 10
WORK = {
    "River Flow, 100 clients, 8 objectives": (RIVER_FLOW, 30, 5),
    "Ditto on Fashion-MNIST": (Experiment(EXAMPLES / "fashion-ditto.toml"), 1000, 1000),
    f"MultiMNIST, lenet, {LENET_CLIENTS} clients": (
        Experiment(EXAMPLES / "multi-mnist.toml", data={"clients": LENET_CLIENTS}),
        6,
        4,
    ),
}


def against_loop():
    print(f"\n{'ms per round':40}{'fedpareto':>10}{'plain loop':>12}{'ratio':>8}")
    for label, (experiment, rounds, plain_rounds) in WORK.items():
        loop = PlainLoop(experiment)
        turns = [
            (round_seconds(experiment, rounds), loop.round_seconds(plain_rounds))
            for _ in range(TURNS)
        ]
        ours, plain = map(statistics.median, zip(*turns, strict=True))
        print(f"{label:40}{1e3 * ours:10.1f}{1e3 * plain:12.1f}{plain / ours:8.1f}")


def against_ray():
    print(f"\n{'ms per round':40}{'memory':>10}{'Ray':>12}{'ratio':>8}")
    ours, ray = round_seconds(RIVER_FLOW, 30), round_seconds(RIVER_FLOW, 6, "ray")
    print(f"{next(iter(WORK)):40}{1e3 * ours:10.1f}{1e3 * ray:12.1f}{ray / ours:8.1f}")
