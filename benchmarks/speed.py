"""Whole rounds on the memory back end, against a plain loop and against Ray."""

import statistics
from functools import partial

import torch

from fedpareto import Experiment

from .measuring import (
    EXAMPLES,
    cpu_seconds_of,
    in_turns,
    one_thread,
    round_cpu_seconds,
    round_seconds,
)
from .plain import PlainLoop

SGEMM_SIZE = 2048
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
        ours, plain = in_turns(
            partial(round_seconds, experiment, rounds),
            partial(PlainLoop(experiment).round_seconds, plain_rounds),
        )
        print(f"{label:40}{1e3 * ours:10.1f}{1e3 * plain:12.1f}{plain / ours:8.1f}")


@one_thread()
def against_sgemm():
    """Set the operations that a round of River Flow needs against one large product's rate."""
    loop = PlainLoop(RIVER_FLOW)
    [hidden] = RIVER_FLOW.model.hidden
    inputs = loop.clients[0][0].shape[1]
    rows = len(loop.clients) * len(loop.specs) * loop.local.steps * loop.local.batch_size
    # A layer takes one product forward and one for its gradient. A head also passes slopes back.
    needed = 2 * rows * (2 * inputs * hidden + 3 * hidden)
    square = torch.rand(SGEMM_SIZE, SGEMM_SIZE)
    product = partial(torch.mm, square, square, out=torch.empty_like(square))
    ours, sgemm = in_turns(
        partial(round_cpu_seconds, RIVER_FLOW, rounds=30),
        lambda: statistics.median(cpu_seconds_of(product) for _ in range(5)),
    )
    rate = needed / ours / 1e9
    peak = 2 * SGEMM_SIZE**3 / sgemm / 1e9
    print(f"\nRiver Flow, 100 clients: {needed / 1e9:.2f} GFLOP in {1e3 * ours:.1f} CPU ms")
    print(f"{rate:.1f} GFLOP/s, which is {rate / peak:.1%} of sgemm's {peak:.1f}")


def against_ray():
    print(f"\n{'ms per round':40}{'memory':>10}{'Ray':>12}{'ratio':>8}")
    ours, ray = round_seconds(RIVER_FLOW, 30), round_seconds(RIVER_FLOW, 6, "ray")
    print(f"{next(iter(WORK)):40}{1e3 * ours:10.1f}{1e3 * ray:12.1f}{ray / ours:8.1f}")
