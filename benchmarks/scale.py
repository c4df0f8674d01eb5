"""Time and memory as the same data and model are spread over more clients."""

import statistics

from fedpareto import Experiment

from .measuring import in_fresh_process, typical_round

TURNS = 3  # the sizes take turns, so that a slow minute of the machine hits all of them


def measure(clients):
    experiment = Experiment(
        rounds=12 if clients < 10_000 else 3,
        evaluate_every=100,
        data={"clients": clients},
        local={"batch_size": 8},
    )
    _, megabytes, history = in_fresh_process("run", experiment)
    return 1e3 * typical_round(history), megabytes


def main():
    sizes = (100, 1_000, 10_000)
    turns = [[measure(clients) for clients in sizes] for _ in range(TURNS)]
    print(f"\n{'FSMGDA, multi-digits':24}{'ms per round':>14}{'peak MB':>10}")
    for clients, results in zip(sizes, zip(*turns, strict=True), strict=True):
        milliseconds, megabytes = map(statistics.median, zip(*results, strict=True))
        print(f"{f'{clients:,} clients':24}{milliseconds:14.0f}{megabytes:10.0f}")
