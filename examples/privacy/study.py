"""How do Ditto's fairness and robustness combine with differential privacy?

For each ε and attack, this prints the mean and the spread of the honest clients' test accuracy.
Private sites do not release those scores, so they are read from each simulated site's own folder.
"""

import argparse
import json
import statistics
from pathlib import Path

import fedpareto

SETTINGS = Path(__file__).with_suffix(".toml")
ATTACKS, CORRUPT_SHARE = ("none", "replacement"), 0.2
TRAINING_ROWS = 60_000


def accuracies(run, model):
    """Return the mean and the spread of one model's test accuracy over the honest clients."""
    if "privacy" not in run.summary:
        found = run.summary[model]["label"]["test"]["accuracy"]
        return found["mean"], found["std"]
    clients = json.loads((run.path / "task.json").read_text())["clients"]
    files = [run.path / "clients" / n / "scores.json" for n in clients if not clients[n]["corrupt"]]
    scores = [json.loads(file.read_text())["scores"][model] for file in files]
    each = [own["label"]["test"]["accuracy"] for own in scores]
    return statistics.fmean(each), statistics.pstdev(each)


def study(epsilons, clients, **settings):
    """Yield ε, the attack, and the accuracies of the global model, of Ditto's and alone."""

    def train(**changes):
        experiment = fedpareto.Experiment(SETTINGS, data={"clients": clients}, **settings | changes)
        return fedpareto.run(experiment, quiet=True)

    attacks = {kind: {"kind": kind, "fraction": CORRUPT_SHARE} for kind in ATTACKS} | {"none": None}
    # A model that is trained alone never leaves. An attack only decides which clients count.
    local, ditto = {"strategy": {"name": "local"}}, {"personal": {"lambda": "auto"}}
    alone = {kind: accuracies(train(**local, attack=attacks[kind]), "personal") for kind in ATTACKS}
    for epsilon in epsilons:
        privacy = {"epsilon": epsilon, "rate": 0.1, "clip": 10.0, "rows": TRAINING_ROWS // clients}
        privacy["noise_from_seed"] = True  # so that the figures repeat
        for kind in ATTACKS:
            run = train(**ditto, privacy=privacy if epsilon else None, attack=attacks[kind])
            together = [accuracies(run, model) for model in ("global", "personal")]
            yield epsilon, kind, [*together, alone[kind]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[8, 1, 0.1])
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print(f"{'ε':6}{'attack':13}{'global':17}{'Ditto':17}alone")
    rest = {"rounds": given.rounds, "seed": given.seed}
    for epsilon, kind, found in study([None, *given.epsilon], given.clients, **rest):
        cells = (f"{mean:.3f} ± {spread:.3f}" for mean, spread in found)
        print(f"{f'{epsilon:g}' if epsilon else '-':6}{kind:13}" + "    ".join(cells), flush=True)
