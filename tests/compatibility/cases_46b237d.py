"""What the folders of 46b237d hold, and how their numbers are read. Every release can run this."""

import json
from pathlib import Path

import fedpareto

SITES = ("north", "south", "west")
WARDS = ["north", "süd–ost"]
"""The typeset dash decides on which side of a stable split a row lies."""


def on_tables(data=(), **settings):
    table = {"source": "table", "features": ["age", "dose", "ward"], "categorical": ["ward"]}
    return {
        "rounds": 3,
        "data": table | {"files": {name: f"{name}.csv" for name in SITES}} | dict(data),
        "objectives": {"sick": "binary", "days": "regression"},
        "model": {"hidden": [3]},
        "local": {"steps": 2, "batch_size": 8},
        **settings,
    }


CLASSES = {"categories": {"ward": WARDS, "sick": ["no", "yes"]}}
DECLARED = CLASSES | {
    "ranges": {"age": [20, 90], "dose": [0, 5], "days": [100, 250]},
    "split": "stable",
}
NOISE = {"epsilon": 3.0, "rate": 0.25, "rows": 60}
DEATH = {"death": {"kind": "survival", "column": "days", "event": "sick"}}

EXPERIMENTS = {
    "survival": on_tables(objectives=DEATH),
    "simulated": on_tables(DECLARED, privacy=NOISE),
    "study": on_tables(rounds=2),
    "private": on_tables(DECLARED, privacy=NOISE | {"secure_sum": True}, personal={}),
    "masked": on_tables(CLASSES, privacy={"secure_sum": True}),
}
DRAFT = ("init", "table", *(f"{name}.csv" for name in SITES), "--label=sick", "--label=days")
SMALL = {"drafted": {"rounds": 3, "model": {"hidden": [3]}}}
"""What a run was started with, and its file does not say."""
COMPARE = ("compare", "study.toml", "--out=study", "--vary=local.lr=0.1")

RUNS = ("drafted", "drafted-stopped", "survival", "survival-stopped", "simulated-stopped")
DEPLOYMENTS = ("private", "private-stopped", "masked-stopped")
"""A stopped server was killed in the last round's sum, after one site had sent its part."""


def file_of(case):
    return f"{case.removesuffix('-stopped')}.toml"


def write_tables(patients):
    tables = {name: patients(60, seed) for seed, name in enumerate(SITES)}
    tables["new"] = patients(3, seed=3)
    for name, rows in tables.items():
        text = "".join(",".join(row) + "\n" for row in rows)
        Path(f"{name}.csv").write_text(text.replace("süd", WARDS[1]), "utf-8")


def train(case):
    """Play a run on one machine to its end, or stop it in its last round."""

    def interrupt(line):
        if case.endswith("-stopped") and line["round"] == 3:
            raise KeyboardInterrupt

    experiment = fedpareto.Experiment(file_of(case), **SMALL.get(Path(file_of(case)).stem, {}))
    try:
        fedpareto.run(experiment, case, quiet=True, on_round=interrupt)
    except KeyboardInterrupt:
        assert fedpareto.load(case).summary["status"] == "stopped"


def provision():
    return ("provision", "--host=127.0.0.1", "--out=keys", *(f"--client={n}" for n in SITES))


def server(case, address, *more):
    where = (f"--out={case}/run", f"--listen={address}", "--credentials=keys/server")
    return ("server", file_of(case), *where, *more)


def client(case, address, name):
    own = (f"--credentials=keys/clients/{name}", f"--state={case}/{name}", f"--data={name}.csv")
    terms = (f"--agreed={file_of(case)}", f"--ledger={case}/{name}.json")
    return ("client", f"--server={address}", *own, *terms)


def numbers_of(folder):
    run = fedpareto.load(folder)
    return {
        "rounds": [line["round"] for line in run.history],
        "model": {name: own.flatten().tolist() for name, own in run.model.state_dict().items()},
        "predictions": {name: own.tolist() for name, own in run.predict("new.csv").items()},
    }


def numbers_of_deployment(case):
    return {name: numbers_of(f"{case}/{name}") for name in ("run", *SITES)}


def numbers_of_study():
    cells = json.loads(Path("study/comparison.json").read_text())["cells"]
    return {run: numbers_of(Path("study", run)) for cell in cells for run in cell["runs"]}
