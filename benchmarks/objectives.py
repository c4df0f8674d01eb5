"""Weights first against FSMGDA: the time of a round, and the loss that each reaches."""

import statistics

import fedpareto
from fedpareto import Experiment
from fedpareto.core.settings.export import changed

from .measuring import EXAMPLES

FORTY = Experiment(EXAMPLES / "forty-objectives.toml", model={"hidden": [900]})
RIVER_FLOW = Experiment(EXAMPLES / "river-flow.toml", data={"assignment": 0.5})
SEEDS = (0, 1, 2)


def measure(experiment, split, **strategy):
    """Return a round's milliseconds, and the mean and the worst objective's loss.

    The time is a mean, so that the rounds which weigh count by their share. It leaves out the
    first five rounds, which warm up, and the last five, of which one evaluates.
    """
    once = changed(experiment, evaluate_every=experiment.rounds, strategy=strategy)
    run = fedpareto.run(once, quiet=True)
    losses = [figures[split]["loss"]["pooled"] for figures in run.summary["global"].values()]
    seconds = statistics.fmean(line["seconds"] for line in run.history[5:-5])
    return 1e3 * seconds, statistics.fmean(losses), max(losses)


def main():
    print(f"\n{'40 objectives, 900 hidden':28}{'ms per round':>14}{'test loss':>12}{'worst':>8}")
    found = {
        "FSMGDA": measure(FORTY, "test"),
        "weights first": measure(FORTY, "test", weights_first=True),
        "one lane, equal weights": measure(FORTY, "test", weights_first=True, rule="linear"),
    }
    for label, (milliseconds, mean, worst) in found.items():
        print(f"{label:28}{milliseconds:14.1f}{mean:12.4f}{worst:8.3f}")
    print(f"weights first is {found['FSMGDA'][0] / found['weights first'][0]:.1f} times as fast")

    print(f"\n{'River Flow, half of A':28}{'FSMGDA':>14}{'weights first':>15}  (training loss)")
    for seed in SEEDS:
        experiment = changed(RIVER_FLOW, seed=seed)
        plain, mixed = (measure(experiment, "train", weights_first=on)[1] for on in (False, True))
        print(f"{f'seed {seed}':28}{plain:14.4f}{mixed:15.4f}  {mixed / plain - 1:+.1%}")
