"""The figures of reproduce.py. Each is drawn from run folders, and its numbers are printed."""

import json

import numpy as np
from matplotlib.figure import Figure

import fedpareto
from fedpareto.strategies import best_lambda


def losses(panels, out):
    """Draw the mean training loss over rounds, one curve for each value."""
    figure, grid = _panels(panels)
    for axes, (title, runs) in zip(grid, panels.items(), strict=True):
        for (value,), folders in runs.items():
            histories = [fedpareto.load(folder).history for folder in _finished(folders)]
            curves = [[np.mean(list(line["losses"].values())) for line in h] for h in histories]
            if curves:
                axes.plot(np.arange(1, len(curves[0]) + 1), np.mean(curves, 0), label=value)
                final = np.mean([_train_losses(folder) for folder in _finished(folders)])
                print(f"{title} {value}: final training loss {final:.3f}")
        axes.set(xlabel="round", ylabel="mean training loss")
        axes.legend(frameon=False)
    _save(figure, out)


def normalised_losses(panels, out):
    """Draw each objective's final loss as a share of its highest among the values."""
    figure, grid = _panels(panels, width=5.5)
    for axes, (title, runs) in zip(grid, panels.items(), strict=True):
        final = np.array([np.mean(list(map(_train_losses, own)), 0) for own in runs.values()])
        names = list(_summary(next(iter(runs.values()))[0])["global"])
        for at, ((value,), row) in enumerate(zip(runs, final, strict=True)):
            places = np.arange(len(names)) + 0.8 * ((at + 0.5) / len(runs) - 0.5)
            axes.bar(places, row / final.max(0), 0.8 / len(runs), label=value)
            print(f"{title} {value}: final training loss {row.mean():.3f}")
        axes.set_xticks(range(len(names)), names, fontsize=8)
        axes.set(ylabel="normalised training loss", ylim=(0, 1.2))
        axes.legend(frameon=False, ncols=len(runs))
    _save(figure, out)


def accuracies(panels, out):
    """Draw each method's mean test accuracy over honest clients, with its standard deviation."""
    figure, grid = _panels(panels, sharey=True, sharex=True)
    table = {}
    for axes, methods in zip(grid, panels.values(), strict=True):
        for at, (name, (folders, model)) in enumerate(methods.items()):
            found = [_summary(f)[model]["label"]["test"]["accuracy"] for f in _finished(folders)]
            if not found:
                table.setdefault(name, []).append("diverged")
                continue
            mean, std = np.mean([(own["mean"], own["std"]) for own in found], 0)
            axes.errorbar(mean, -at, xerr=std, fmt="o", color="C1" if "Ditto" in name else "C0")
            table.setdefault(name, []).append(f"{mean:.3f} ({std:.3f})")
        axes.set_yticks(-np.arange(len(methods)), methods)
        axes.set_xlabel("test accuracy")
    for row in (["", *panels], *([name, *cells] for name, cells in table.items())):
        print("|", " | ".join(row), "|")
    _save(figure, out)


def point_estimation(panels, out):
    """Draw the personal models' error and spread against lambda, with the closed form's best."""
    titles = [f"{clients} clients, {corrupt} corrupt" for clients, corrupt in panels]
    figure, grid = _panels(titles, width=5)
    for axes, title, ((clients, corrupt), runs) in zip(grid, titles, panels.items(), strict=True):
        lambdas = [float(value) for (value,) in runs]
        measured = np.array([np.mean(list(map(error_and_spread, own)), 0) for own in runs.values()])
        for label, values in zip(("error", "spread"), measured.T, strict=True):
            axes.plot(lambdas, values / values.min(), "o-", label=label)
            print(f"{title}: least {label} at lambda {lambdas[values.argmin()]}")
        data = fedpareto.load(next(iter(runs.values()))[0]).experiment.data
        problem = {key: getattr(data, key) for key in ("sigma", "samples", "tau", "tau_corrupt")}
        best = best_lambda(clients=clients, corrupt=corrupt, **problem)
        axes.axvline(best, color="grey", linestyle="--", label=f"closed form: {best:.2f}")
        axes.set(xlabel="lambda", ylabel="share of the least")
        axes.legend(frameon=False)
    _save(figure, out)


def error_and_spread(folder):
    """The mean and the standard deviation of the squared error, over honest clients and trials."""
    scores = json.loads((folder / "scores.json").read_text())["clients"].values()
    test = [client["personal"]["mean"]["test"] for client in scores]
    error, square = (np.mean([own[key] for own in test]) for key in ("error", "error_squared"))
    return error, np.sqrt(square - error**2)


def _summary(folder):
    return json.loads((folder / "summary.json").read_text())


def _finished(folders):
    return [folder for folder in folders if _summary(folder)["status"] == "finished"]


def _train_losses(folder):
    return [own["train"]["loss"]["mean"] for own in _summary(folder)["global"].values()]


def _panels(titles, width=3.0, **shared):
    figure = Figure((max(width * len(titles), 8), 3.1), layout="constrained")
    grid = figure.subplots(1, len(titles), **shared)
    for axes, title in zip(grid, titles, strict=True):
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _save(figure, out):
    figure.savefig(out / "figure.png", dpi=90)
    print(f"The figure is {out / 'figure.png'}")
