"""What the stored folders hold, and how their numbers are read. Every release can run this."""

import csv
import json
from pathlib import Path

import fedpareto

FIXTURES = Path(__file__).parent / "fixtures"
SITES = ("north", "south")
"""South has no column `days`."""


def on_tables(objectives=("sick", "grade", "days"), **settings):
    kinds = {"sick": "binary", "grade": "multiclass", "days": "regression"}
    return {
        "rounds": 3,
        "data": {
            "source": "table",
            "features": ["age", "dose", "ward"],
            "categorical": ["ward"],
            "files": {name: f"{name}.csv" for name in SITES},
        },
        "objectives": {name: kinds[name] for name in objectives},
        "model": {"hidden": [3]},
        "local": {"steps": 2, "batch_size": 8},
        **settings,
    }


RUNS = {
    "fsmgda": on_tables(
        strategy={
            "rule": "epsilon-constraint",
            "limits": {"sick": 0.6, "days": 0.9},
            "heads": "own",
        },
        personal={"lambda": 0.5},
    ),
    "ditto": on_tables(["sick"], strategy={"name": "ditto"}, personal={"lambda": "auto"}),
    "fmgda": on_tables(["sick", "days"], strategy={"name": "fmgda"}, personal={"lambda": 0.5}),
}
EXPERIMENTS = {
    **RUNS,
    "deployed": on_tables(
        ["sick", "days"], strategy={"rule": "chebyshev", "sketch": 16}, personal={"lambda": "auto"}
    ),
    "comparison": on_tables(["sick"], rounds=2, strategy={"name": "fedavg"}),
    "front": {"rounds": 3, "data": {"source": "fonseca-fleming"}, "strategy": {"name": "fmgda"}},
}
COMPARE = ("compare", "comparison.toml", "--out=comparison", "--vary=local.lr=0.1,0.3")
FRONT = ("front", "front.toml", "--out=front", "--points=2")
MORE = ("--resume", "--set=rounds=5")


def write_tables(patients):
    """Write the sites' tables, and new rows to predict."""
    tables = {
        "north": patients(64, seed=1),
        "south": [row[:-1] for row in patients(60, seed=2)],
        "new": [row[:3] for row in patients(3, seed=3)],
    }
    for name, rows in tables.items():
        Path(f"{name}.csv").write_text("".join(",".join(row) + "\n" for row in rows), "utf-8")


def server(address, *more):
    return ("server", "deployed.toml", "--out=deployed", f"--listen={address}", "--insecure", *more)


def client(address, name):
    own = (f"--name={name}", f"--state=state/{name}", f"--data={name}.csv")
    return ("client", f"--server={address}", "--insecure", *own)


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
