"""Run one of the papers' experiments, and draw its figure.

Every experiment is a few calls of `fedpareto compare`, which are printed as they run, so a
stopped one goes on where it was. The default sizes suit two cores; --full takes the full ones.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

import figures

HERE = Path(__file__).parent
ATTACKS = {
    "no attack": "{fraction=0}",
    "labels, 50%": '{kind="labels",fraction=0.5}',
    "noise, 50%": '{kind="noise",fraction=0.5}',
    "replacement, 20%": '{kind="replacement",fraction=0.2}',
}
BASELINES = {
    "local": '{name="local"}',
    "term": '{name="term"}',
    "qffl": '{name="qffl"}',
    "median": '{name="fedavg",aggregator="median"}',
    "clip": '{name="fedavg",aggregator="clip"}',
    "multi-krum": '{name="fedavg",aggregator="multi-krum"}',
}
NON_IID = ["data.partition=classes"]


class Study:
    def __init__(self, arguments):
        self.full, self.data = arguments.full, arguments.data
        self.out = arguments.out / (arguments.experiment + "-full" * self.full)

    def compare(self, name, file, settings, vary):
        """Run a comparison, and return the run folders of each combination of values."""
        folder = self.out / name
        command = ["fedpareto", "compare", str(HERE / file), "--out", str(folder)]
        command += [f"--set={setting}" for setting in settings]
        command += [f"--vary={key}={','.join(map(str, values))}" for key, values in vary.items()]
        command += ["--seeds=3"] * self.full
        print("$", shlex.join(command), flush=True)
        if status := subprocess.call([sys.executable, "-m", *command]):
            sys.exit(status)
        cells = json.loads((folder / "comparison.json").read_text())["cells"]
        return {tuple(c["settings"].values()): [folder / run for run in c["runs"]] for c in cells}

    def own_data(self):
        if self.data is None:
            sys.exit("This experiment needs your own copy of its data: give --data PATH.")
        return f"data.path={self.data.resolve()}"


def multi_mnist(study):
    size = ["rounds=100"] if study.full else ["rounds=30", "local.batch_size=32"]
    batches, steps = ([16, 64, 128, 256], [1, 5, 10, 20]) if study.full else ([8, 128], [1, 5, 10])
    panels = {}
    for label, split in (("iid", []), ("non-iid", NON_IID)):
        settings = [*size, *split, "evaluate_every=100"]
        for title, key, values in (("batch", "batch_size", batches), ("K", "steps", steps)):
            panels[f"{label}: {title}"] = study.compare(
                f"{label}-{key}", "../multi-mnist.toml", settings, {f"local.{key}": values}
            )
    figures.losses(panels, study.out)


def river_flow(study):
    settings = ["rounds=500" if study.full else "rounds=100", "evaluate_every=100"]
    varied = {"K": ("steps", [1, 5, 10, 20]), "batch": ("batch_size", [16, 64, 256])}
    panels = {
        title: study.compare(key, "../river-flow.toml", settings, {f"local.{key}": values})
        for title, (key, values) in varied.items()
    }
    figures.normalised_losses(panels, study.out)


def forty_objectives(study):
    """CelebA if --data names it, and else its stand-in."""
    file = "celeba.toml" if study.data else "../forty-objectives.toml"
    size = [study.own_data()] if study.data else ["rounds=200"] * study.full
    vary = {"local.batch_size": [8, 32, 128]}
    panels = {
        f"{label}: batch": study.compare(label, file, [*size, *split], vary)
        for label, split in (("iid", []), ("non-iid", NON_IID))
    }
    figures.losses(panels, study.out)


def ditto(study, file, settings):
    attacks = {"attack": ATTACKS.values()}
    own = study.compare("ditto", file, settings, {**attacks, "personal.lambda": [1, "auto"]})
    others = study.compare("baselines", file, settings, {**attacks, "strategy": BASELINES.values()})
    panels = {
        title: {
            "global (fedavg)": (own[attack, "1"], "global"),
            **{
                name: (others[attack, strategy], "personal" if name == "local" else "global")
                for name, strategy in BASELINES.items()
            },
            "Ditto, lambda 1": (own[attack, "1"], "personal"),
            "Ditto, auto": (own[attack, "auto"], "personal"),
        }
        for title, attack in ATTACKS.items()
    }
    figures.accuracies(panels, study.out)


def ditto_fashion(study):
    size = ["model.name=cnn", "rounds=5000"] if study.full else ["rounds=600", "data.clients=100"]
    ditto(study, "../fashion-ditto.toml", size)


def ditto_writers(study):
    size = ["model.name=cnn"] if study.full else ["rounds=400", "data.clients=50"]
    ditto(study, "writers-ditto.toml", size)


def ditto_vehicle(study):
    ditto(study, "vehicle-ditto.toml", [study.own_data()])


def point_estimation(study):
    lambdas = [0.5, 0.8, 1.2, 1.6, 2.1, 2.7, 3.5]
    size = [f"data.dimensions={200_000 if study.full else 20_000}"]
    panels = {}
    for clients, corrupt in ((8, 0), (16, 8)):
        settings = [*size, f"data.clients={clients}", f"attack.fraction={corrupt / clients}"]
        runs = study.compare(
            f"{corrupt}-corrupt", "point-estimation.toml", settings, {"personal.lambda": lambdas}
        )
        panels[clients, corrupt] = runs
    figures.point_estimation(panels, study.out)


EXPERIMENTS = {
    function.__name__.replace("_", "-"): function
    for function in (
        multi_mnist,
        river_flow,
        forty_objectives,
        ditto_fashion,
        ditto_writers,
        ditto_vehicle,
        point_estimation,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--full", action="store_true", help="full size, and three seeds")
    parser.add_argument("--data", type=Path, help="your copy of CelebA or of Vehicle")
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    chosen = parser.parse_args()
    EXPERIMENTS[chosen.experiment](Study(chosen))
