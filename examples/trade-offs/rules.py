"""Hold the weighting rules against each other, each with the same search for strategy.lr.

    python examples/trade-offs/rules.py scales

A cell is a mean over three seeds. Every rate, also that of each single model, is chosen on
validation rows, and the figures are of test rows. A stopped run of this script goes on.
"""

import argparse
from pathlib import Path
from statistics import fmean

import fedpareto

HERE = Path(__file__).parent
PROBLEMS = {
    "scales": (HERE / "scales.toml", (0.85, 13.6)),
    "clients": (HERE / "clients.toml", (0.4, 6.4)),
    "river-flow": (HERE.parent / "river-flow.toml", (0.005, 1.28)),
}
"""Each has its file, and the range in which nine rates are tried."""
RULES = {
    "linear": {"rule": "linear"},
    "min-norm, as in the papers": {"rule": "min-norm", "normalize": False},
    "min-norm": {"rule": "min-norm"},
    "nash": {"rule": "nash"},
    "fairgrad": {"rule": "fairgrad"},
    "chebyshev": {"rule": "chebyshev"},
    "upgrad": {"rule": "upgrad"},
    "cagrad": {"rule": "cagrad"},
}


def tuned(problem, out, strategy, baselines):
    """Return the study and its one cell, which lists the runs that each seed tried and chose."""
    changes = {f"strategy.{key}": value for key, value in strategy.items()}
    changes |= {"baselines": baselines, "evaluate_every": 1000}
    file, rates = PROBLEMS[problem]
    study = fedpareto.compare(
        file, out, tune={"strategy.lr": rates}, seeds=3, set=changes, quiet=True
    )
    return study, study.cells[0]


def loss(figures, split):
    return figures[split]["loss"]["pooled"]


def best_singles(problem, out):
    """For each seed, give each objective's test loss under its own model at its own best rate."""
    # A run that diverges trains no single models, and this rule takes the shortest steps.
    study, cell = tuned(problem, out, RULES["min-norm, as in the papers"], ["single"])
    for tried in cell["tried"]:
        found = {}
        for folder in tried.values():
            summary = fedpareto.load(study.path / folder).summary
            for name, figures in summary.get("baselines", {}).get("single", {}).items():
                found.setdefault(name, []).append(figures)
        best = {name: min(own, key=lambda f: loss(f, "validation")) for name, own in found.items()}
        yield {name: loss(figures, "test") for name, figures in best.items()}


def row(problem, out, strategy, singles):
    """Give the mean and the worst of the objectives' Δm%, or without singles of their losses."""
    study, cell = tuned(problem, out, strategy, [])
    means, worsts = [], []
    for seed, folder in enumerate(cell["runs"]):
        results = fedpareto.load(study.path / folder).summary["global"]
        losses = {name: loss(figures, "test") for name, figures in results.items()}
        if singles:
            losses = {
                name: 100 * (losses[name] / alone - 1) for name, alone in singles[seed].items()
            }
        means.append(fmean(losses.values()))
        worsts.append(max(losses.values()))
    rates = " ".join(cell["tuned"]["strategy.lr"])
    return f"mean {fmean(means):8.3f}   worst {fmean(worsts):8.3f}   at the rates {rates}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--out", type=Path, default=Path("runs/rules"))
    given = parser.parse_args()
    folder = given.out / given.problem
    singles = []
    if given.problem != "clients":  # a client with one class would learn to name nothing else
        singles = list(best_singles(given.problem, folder / "single"))
    for name in given.rules:
        print(f"{name:28}", row(given.problem, folder / name, RULES[name], singles), flush=True)
