"""The parts of a run's page that are about single clients."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker

from .drawing import MOST_NAMES, heat_map, name_ticks, over_rounds, short
from .gains import metric_name
from .outcome import MODELS, Result, number
from .page import COLOURS, Chart, Grid, canvas

FEW = 12
MOST_ROWS = 1000


def by_client(
    scores: Mapping[str, Any], top: Sequence[Result]
) -> tuple[str, dict[str, dict[str, float]]]:
    """Return the commonest headline metric, and each model's mean of it at each client."""
    if not top:
        return "", {}
    [((split, metric), _)] = Counter((result.split, result.metric) for result in top).most_common(1)
    means: dict[str, dict[str, float]] = {}
    for model in MODELS:
        for name, by_model in scores.items():
            found = [by.get(split, {}).get(metric) for by in by_model.get(model, {}).values()]
            if values := [value for value in found if value is not None]:
                means.setdefault(model, {})[name] = float(np.mean(values))
    return f"{split} {metric_name(metric)}", means


def spread(scores: Mapping[str, Any], top: Sequence[Result]) -> Iterator[Chart]:
    label, means = by_client(scores, top)
    if not means:
        return
    figure, axes = canvas()
    if len(means) == 2:
        names = [name for name in means["global"] if name in means["personal"]]
        x, y = ([means[model][name] for name in names] for model in MODELS)
        few = len(names) <= FEW
        axes.scatter(
            x, y, 30 if few else 12, alpha=1 if few else 0.4, linewidths=0, rasterized=not few
        )
        axes.axline((min(x + y, default=0),) * 2, slope=1, color="#888888", linewidth=1)
        for name, point in zip(names * few, zip(x, y, strict=True), strict=False):
            axes.annotate(short(name), point, (4, 4), textcoords="offset points", fontsize=8)
        axes.set(xlabel=f"global model's {label}", ylabel=f"personal model's {label}")
        axes.margins(0.1)
        caption = (
            "A dot is an honest client's mean over its objectives. On the line, both do alike."
        )
        yield Chart("Global against personal", caption, figure)
        return
    [(model, values)] = means.items()
    if len(values) <= FEW:
        axes.scatter(list(values.values()), range(len(values)))
        name_ticks(axes.yaxis, list(values))
        axes.set_ylim(len(values) - 0.5, -0.5)
    else:
        axes.hist(list(values.values()), 25)
        axes.set_ylabel("clients")
    axes.set_xlabel(label)
    yield Chart("Each client", f"The {model} model's mean over a client's objectives.", figure)


def holdings(clients: Mapping[str, Any], objectives: list[str]) -> Chart:
    rows = [
        [client["labelled"].get(name, np.nan) for client in clients.values()] for name in objectives
    ]
    figure, axes = heat_map(np.array(rows), objectives, "training rows", (0, len(clients) - 1))
    name_ticks(axes.xaxis, list(clients), FEW)
    for at in range(1, len(objectives)):
        axes.axhline(at - 0.5, color="white")
    for at in range(1, len(clients) * (len(clients) <= MOST_NAMES)):
        axes.axvline(at - 0.5, color="white")
    for label in axes.get_xticklabels() if len(clients) > 4 else ():
        label.set(rotation=40, rotation_mode="anchor", horizontalalignment="right")
    caption = f"The matrix A, for {len(clients):,} clients. A blank means not held."
    return Chart("Who holds which objective", caption, figure)


def lambdas(counts: Mapping[float, int]) -> Iterator[Chart]:
    if counts:
        figure, axes = canvas()
        axes.bar(
            [f"{value:g}" for value in sorted(counts)], [counts[v] for v in sorted(counts)], 0.6
        )
        axes.set(xlabel="lambda", ylabel="clients")
        axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        yield Chart("Chosen lambda", "Each client's latest choice; 0 trains alone.", figure)


def absences(history: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    names = sorted({name for line in history for name in line.get("missed", ())})
    if not names:
        return
    places = {name: at for at, name in enumerate(names)}
    marks = [(line["round"], places[name]) for line in history for name in line.get("missed", ())]
    figure, axes = canvas()
    x, y = zip(*marks, strict=True)
    axes.scatter(x, y, 20, color=COLOURS[1], marker="s", linewidths=0, rasterized=True)
    axes.set(xlim=(0.5, len(history) + 0.5), ylim=(len(names) - 0.5, -0.5))
    name_ticks(axes.yaxis, names, 20)
    over_rounds(axes, "")
    yield Chart("Missed rounds", "Clients that were away, late, or sent an unusable reply.", figure)


def table(
    clients: Mapping[str, Any],
    scores: Mapping[str, Any],
    top: Sequence[Result],
    history: Sequence[Mapping[str, Any]],
) -> Grid:
    label, means = by_client(scores, top)
    missed = Counter(name for line in history for name in line.get("missed", ()))
    rows = [
        [
            name + " (corrupt)" * client["corrupt"],
            *(f"{count:,}" for count in (client["rows"], len(client["labelled"]), missed[name])),
            *(number(values.get(name)) for values in means.values()),
        ]
        for name, client in clients.items()
    ]
    header = [
        "client",
        "training rows",
        "objectives",
        "missed rounds",
        *(f"{m} {label}" for m in means),
    ]
    caption = f"The first {MOST_ROWS:,}; scores.json has them all." * (len(rows) > MOST_ROWS)
    return Grid("Clients", header, rows[:MOST_ROWS], caption=caption, folded=True)
