"""What the folders of a1e2a81 hold, and how their numbers are read."""

import csv
import json
from pathlib import Path

import fedpareto

SITES = ("north", "south")
"""South has no column `days`."""


RUNS = ("fsmgda", "ditto", "fmgda")
COMPARE = ("compare", "comparison.toml", "--out=comparison", "--vary=local.lr=0.1,0.3")
FRONT = ("front", "front.toml", "--out=front", "--points=2")
MORE = ("--resume", "--set=rounds=5")


def server(address, *more):
    return ("server", "deployed.toml", "--out=deployed", f"--listen={address}", "--insecure", *more)


def client(address, name):
    own = (f"--name={name}", f"--state=state/{name}", f"--data={name}.csv")
    return ("client", f"--server={address}", "--insecure", "--agreed=deployed.toml", *own)


def numbers_of_run(folder):
    run = fedpareto.load(folder)
    return _of_global(run) | {name: _of_personal(run, name) for name in SITES}


def numbers_of_deployment():
    states = {name: fedpareto.load(f"state/{name}") for name in SITES}
    return _of_global(fedpareto.load("deployed")) | {
        name: {"global": _parameters(own.model), **_of_personal(own, name)}
        for name, own in states.items()
    }


def numbers_of_comparison():
    with Path("comparison/comparison.csv").open(encoding="utf-8-sig") as file:
        losses = [row for row in csv.DictReader(file) if row["metric"] == "loss"]
    cells = json.loads(Path("comparison/comparison.json").read_text())["cells"]
    return {
        "models": {
            folder: _parameters(fedpareto.load(Path("comparison", folder)).model)
            for cell in cells
            for folder in cell["runs"]
        },
        "losses": {
            f"{row['local.lr']} {row['split']}": [float(row[key]) for key in ("mean", "seeds")]
            for row in losses
        },
    }


def numbers_of_front():
    front = json.loads(Path("front/front.json").read_text())
    points = [
        {key: point[key] for key in ("preference", "losses", "dominated")}
        | {"model": _parameters(fedpareto.load(Path("front", Path(point["run"]).name)).model)}
        for point in front["points"]
    ]
    return {"points": points} | {key: front[key] for key in ("ideal", "nadir", "hypervolume")}


def _of_global(run):
    return {
        "rounds": [line["round"] for line in run.history],
        "status": run.summary["status"],
        "model": _parameters(run.model),
        "predictions": {name: own.tolist() for name, own in run.predict("new.csv").items()},
    }


def _of_personal(run, site):
    """No promise covers what a personal model says about a label that its site lacks."""
    predictions = {
        name: own.tolist()
        for name, own in run.predict("new.csv", site).items()
        if site == "north" or "days" not in name
    }
    return {"model": _parameters(run.personal_model(site)), "predictions": predictions}


def _parameters(model):
    return {name: tensor.flatten().tolist() for name, tensor in model.state_dict().items()}
