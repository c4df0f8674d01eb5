"""The parts of a page, and their HTML."""

import base64
import hashlib
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .cards import ScoreCard
from .gains import fixed, gain_text, metric_name
from .worth import Worth

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#444444"]
WIDE = 8
"""A figure of more inches than this takes the page's whole width."""
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name with a dollar sign is no formula
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": f"cycler(color={[colour[1:] for colour in COLOURS]})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: Figure

    @property
    def wide(self) -> bool:
        return bool(self.figure.get_figwidth() > WIDE)

    @property
    def source(self) -> str:
        image = io.BytesIO()
        self.figure.savefig(image, format="svg", dpi=144, metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


@dataclass(frozen=True)
class Grid:
    """A table. The first `text_columns` hold text, and a folded one opens on a click."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    caption: str = ""
    folded: bool = False


@dataclass
class Page:
    title: str
    sentence: str
    warnings: Sequence[str] = ()
    tables: list[Grid] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    appendix: list[Grid] = field(default_factory=list)
    settings: str = ""
    lead: str = ""
    """Who was absent. It stands before all else."""
    worth: Worth | None = None
    """If given, its answer stands in the sentence's place."""
    notes: list[str] = field(default_factory=list)
    cards: dict[str, list[ScoreCard]] = field(default_factory=dict)
    curves: Sequence[object] = ()
    """An additive model's `feature_curves`."""
    bars: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each label, how much its metric falls when a feature is shuffled."""
    methods: str = ""
    stops: Sequence[object] = ()
    """The `Stop`s of the control that moves along a front."""


def canvas(*, wide: bool = False, height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(11.2 if wide else 5.5, height), layout="constrained")
    return figure, figure.add_subplot()


def render(build: Callable[[Path], Page], folder: Path) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    pages.filters |= {"gain_text": gain_text, "metric_name": metric_name, "fixed": fixed}
    # The one script that a page may run is this file, which holds nothing of the user's.
    script = resources.files(__package__).joinpath("control.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    pages.globals |= {"script": script, "script_hash": f"sha256-{digest}"}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type,unused-ignore]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        return pages.get_template("page.html").render(page=build(folder))
