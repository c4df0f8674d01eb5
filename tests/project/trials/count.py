import csv
import json
import math
import tomllib
from pathlib import Path

import numpy as np

import fedpareto
from fedpareto.commands import app


def command(line):
    return app(line.split(), standalone_mode=False)


def write(name, seed, rows=400):  # the rate is 1 without the drug, and 3 with it
    rng = np.random.default_rng(seed)
    drug = np.arange(rows) % 2
    visits = rng.poisson(1 + 2 * drug).clip(0, 6)
    lines = [f"{d},{rng.normal():.3f},{v}" for d, v in zip(drug, visits, strict=True)]
    Path(f"{name}.csv").write_text("\n".join(["drug,noise,visits", *lines]))
    return drug, visits


for seed, site in enumerate("abc"):
    write(site, seed)
drug, visits = write("new", 9)

assert not command("init table a.csv b.csv c.csv --label visits --no-private")
assert tomllib.loads(Path("experiment.toml").read_text("utf-8"))["objectives"] == {
    "visits": "count"
}
assert not command("check experiment.toml")
assert not command("run experiment.toml --out run --set rounds=60")
summary = fedpareto.load("run").summary
assert summary["personal"] and summary["gains"]["visits"]["metric"] == "r2"
assert "visits" in Path("run/report.html").read_text("utf-8")
# The rates have variance 1, and a count about its rate has 2, so R² is near 1/3.
for model in (summary["global"], summary["baselines"]["alone"]):
    assert abs(model["visits"]["test"]["r2"]["pooled"] - 1 / 3) < 0.1
assert abs(summary["baselines"]["constant"]["visits"]["test"]["r2"]["pooled"]) < 0.01

assert not command("predict run new.csv --out predicted.csv")
with Path("predicted.csv").open() as file:
    rates = np.array([float(row["predicted_visits"]) for row in csv.DictReader(file)])
assert abs(rates[drug == 0].mean() - 1) < 0.2 and abs(rates[drug == 1].mean() - 3) < 0.3

assert not command("evaluate run new.csv --out scored")
scores = json.loads(Path("scored/scores.json").read_text())["visits"]
chances = [
    math.exp(-rate) * rate**k / math.factorial(k) for rate, k in zip(rates, visits, strict=True)
]
assert math.isclose(scores["loss"]["value"], -np.log(chances).mean(), rel_tol=1e-5)
assert math.isclose(scores["mae"]["value"], abs(rates - visits).mean(), rel_tol=1e-5)

held_out = {"folds": 0, "test_fraction": 0.3}
masked = fedpareto.Experiment(
    "experiment.toml", rounds=60, data=held_out, privacy={"secure_sum": True}
)
r2 = fedpareto.run(masked, quiet=True).summary["global"]["visits"]["test"]["r2"]["pooled"]
assert abs(r2 - 1 / 3) < 0.1

assert not command("init table a.csv b.csv c.csv --label visits:count --out private.toml")
private = fedpareto.Experiment("private.toml", privacy={"noise_from_seed": True})
rates = fedpareto.run(private, quiet=True).predict("new.csv")["predicted_visits"]
assert rates[drug == 0].mean() < 1.7 < 2.3 < rates[drug == 1].mean()
