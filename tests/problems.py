"""Small problems whose answers can be worked out by hand, and small tables."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fedpareto

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
FOLDERS = [
    "core",
    "objectives",
    "data",
    "training",
    "privacy",
    "federation",
    "strategies",
    "client",
    "server",
    "app",
]
"""The source, from the lowest layer to the highest."""


class Point(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, rows):
        return self.x.expand_as(rows)


def half_square(output, batch):
    return (output - batch[0]).square().sum(-1).mean() / 2


def bowls(clients, start=None, loss=half_square, **settings):
    """f = ½‖x − c‖². `clients` maps each name to its objective and its rows c."""
    rows = {name: torch.tensor(own, dtype=torch.float64) for name, (_, own) in clients.items()}
    width = next(iter(rows.values())).shape[1]
    return fedpareto.Experiment(
        model=Point(start or [0.0] * width),
        data={
            "clients": list(clients),
            "factory": lambda name: TensorDataset(rows[name]),
            "assignment": {name: [objective] for name, (objective, _) in clients.items()},
        },
        objectives={objective: loss for objective, _ in clients.values()},
        **{"rounds": 1, **settings},
    )


def train(experiment=None, out=None, resume=False, **settings):
    experiment = experiment or fedpareto.Experiment(**settings)
    return fedpareto.run(experiment, out, resume=resume, quiet=True)


def position(model):
    return model.x.tolist()


def flat(model):
    return torch.cat([tensor.flatten().double() for tensor in model.state_dict().values()])


def saved_model(folder):
    return torch.cat(
        [own.flatten() for _, own in sorted(load_file(Path(folder, "model.safetensors")).items())]
    )


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def history_of(folder):
    file = Path(folder, "metrics.jsonl")
    return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []


def figure(summary, objective, metric="accuracy", model="global", split="test", of="mean"):
    return summary[model][objective][split][metric][of]


def patients(count=60, seed=0, exceptions=False):
    """Made-up rows under a header: two numbers, a category, and a label of each kind.

    Age settles `sick`, and dose settles `grade`. With `exceptions`, one row in ten departs.
    """
    rng = np.random.default_rng(seed)
    rows = [["age", "dose", "ward", "sick", "grade", "days"]]
    for _ in range(count):
        age, dose = int(rng.integers(20, 90)), round(float(rng.uniform(0, 5)), 2)
        ward, grade = str(rng.choice(["north", "süd"])), 3 if dose < 1.7 else 6 if dose < 3.3 else 7
        is_exception = exceptions and len(rows) % 10 == 0
        sick = "yes" if (age > 55) != is_exception else "no"
        grade = {3: 7, 6: 3, 7: 6}[grade] if is_exception else grade
        rows.append(list(map(str, [age, dose, ward, sick, grade, round(100 + age + 10 * dose, 1)])))
    return rows


def write_rows(path, rows, delimiter=","):
    Path(path).write_text("".join(delimiter.join(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def clinic(files, data=(), **settings):
    """An experiment on tables like `patients`. `files` maps each client to its rows or its path."""
    paths = {
        name: own if isinstance(own, str) else write_rows(f"site-{at}.csv", own)
        for at, (name, own) in enumerate(files.items())
    }
    table = {"source": "table", "features": ["age", "dose", "ward"], "categorical": ["ward"]}
    defaults = {
        "rounds": 2,
        "objectives": {"sick": "binary", "grade": "multiclass", "days": "regression"},
        "model": {"hidden": [8]},
        "local": {"steps": 2, "batch_size": 16},
    }
    table |= {"files": paths, **dict(data)}
    settling = [name for name in ("age", "dose") if name in table["features"]]
    return fedpareto.Experiment(data={"known_in_advance": settling, **table}, **defaults | settings)


def as_file(experiment, path="experiment.toml", trusting=True):
    """Write a file that sites can agree to. Without ε, it trusts the server."""
    from fedpareto.core.settings.export import changed, to_toml

    if trusting and experiment.data.is_own and not experiment.noisy:
        experiment = changed(experiment, privacy={"trusted_server": True})
    Path(path).write_text(to_toml(experiment), encoding="utf-8")
    return path
