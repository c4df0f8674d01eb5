"""Time and memory as the same data and model are spread over more clients."""

from fedpareto import Experiment

from .measuring import in_fresh_process, typical_round


def main():
    print(f"\n{'FSMGDA, multi-digits':24}{'ms per round':>14}{'peak MB':>10}")
    for clients in (100, 1_000, 10_000):
        experiment = Experiment(
            rounds=12 if clients < 10_000 else 4,
            evaluate_every=100,
            data={"clients": clients},
            local={"batch_size": 8},
        )
        _, megabytes, history = in_fresh_process("run", experiment)
        print(f"{f'{clients:,} clients':24}{1e3 * typical_round(history):14.0f}{megabytes:10.0f}")
