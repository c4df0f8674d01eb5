"""Ways to draw that stay legible however many objectives, clients or rounds there are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fedpareto.core.errors import printable

from .page import COLOURS, WIDE, canvas

MOST_POINTS = 300
MOST_NAMES = 40

Series = Mapping[int, float]
"""A value for each round that has one."""


def short(name: str, most: int = 24) -> str:
    return printable(name if len(name) <= most else name[: most - 1] + "…")


def thinned(series: Series) -> tuple[Any, Any]:
    """Return rounds and values; a long series is averaged in stretches, after its first point."""
    points = np.array(list(series.items()), float).reshape(-1, 2)
    if len(points) > MOST_POINTS:
        stretches = np.array_split(points[1:], MOST_POINTS)
        points = np.array([points[0], *(stretch.mean(0) for stretch in stretches)])
    return points[:, 0], points[:, 1]


def curves(named: Mapping[str, Series], label: str, *, log: bool = False) -> Figure:
    """Draw a curve per name. Among many, only the mean and the extremes stand out."""
    figure, axes = canvas()
    if len(named) > len(COLOURS):
        for series in named.values():
            axes.plot(*thinned(series), color="#c8c8c8", linewidth=0.7)
        order = sorted(named, key=lambda name: thinned(named[name])[1][-1])
        rounds = sorted({round for series in named.values() for round in series})
        mean = {r: float(np.mean([s[r] for s in named.values() if r in s])) for r in rounds}
        named = {
            f"mean of {len(named)}": mean,
            f"highest: {order[-1]}": named[order[-1]],
            f"lowest: {order[0]}": named[order[0]],
        }
    lines = [
        axes.plot(*thinned(series), marker="." if len(series) < 30 else "")[0]
        for series in named.values()
    ]
    if any(named):
        legend(figure, lines, list(named))
    over_rounds(
        axes, label, [value for series in named.values() for value in series.values()] * log
    )
    return figure


def over_rounds(axes: Axes, label: str, log_if_wide: Sequence[float] = ()) -> None:
    """Label the axes. Positive values that span over a factor of 30 get a logarithmic scale."""
    axes.set(xlabel="round", ylabel=label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    if log_if_wide and 0 < 30 * min(log_if_wide) < max(log_if_wide):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())


def legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    labels = [short(name, 44) for name in names]
    if figure.get_figwidth() > WIDE and len(names) > len(COLOURS):
        figure.legend(handles, labels, loc="outside right upper")
        return
    columns = max(int(figure.get_figwidth() * 13) // (max(map(len, labels)) + 7), 1)
    figure.legend(handles, labels, loc="outside upper left", ncols=columns, columnspacing=1.2)


def heat_map(
    values: Any, rows: Sequence[str], label: str, extent: tuple[float, float]
) -> tuple[Figure, Axes]:
    """Draw a row per name, over the given range of columns; NaN stays blank."""
    wide = len(rows) > len(COLOURS)
    figure, axes = canvas(wide=wide, height=max(3.2, 1 + 0.13 * min(len(rows), MOST_NAMES)))
    box = (extent[0] - 0.5, extent[1] + 0.5, len(rows) - 0.5, -0.5)
    top = np.nanmax(values) or 1
    image = axes.imshow(
        values,
        "Blues",
        aspect="auto",
        interpolation="nearest",
        extent=box,
        vmin=-0.15 * top,
        vmax=1.35 * top,
    )
    figure.colorbar(image, label=label, aspect=30, pad=0.02).ax.set_ylim(0, top)
    axes.grid(False)
    name_ticks(axes.yaxis, rows)
    return figure, axes


def name_ticks(axis: Axis, names: Sequence[str], most: int = MOST_NAMES) -> None:
    """Name every position, or every so many."""
    places = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(
        places, [short(names[at], 16) for at in places], fontsize=7 if len(places) > 12 else 9
    )
