"""What a person sees in a terminal: messages, progress and tables. Users' text is never markup."""

import importlib.util
import io
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from fedpareto.core.errors import printable

from .outcome import Result, figure_columns, number, sentence

REPEAT_SECONDS = 3600
PLAIN_LINES, PLAIN_SECONDS = 20, 30
PIPE_WIDTH = 240

_out = Console(markup=False, highlight=False, emoji=False)
_err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str = "") -> None:
    _out.print(_as_text(text), soft_wrap=True)


def complain(label: str, text: str) -> None:
    style = "bold red" if label == "error" else "yellow"
    _err.print(Text.assemble((f"{label}: ", style), _as_text(text)), soft_wrap=True)


@contextmanager
def silenced(quiet: bool = True) -> Iterator[None]:
    """Print nothing while the block runs."""
    before = _out.quiet
    _out.quiet = _err.quiet = before or quiet
    try:
        yield
    finally:
        _out.quiet = _err.quiet = before


def _as_text(text: str) -> str:
    """Blank out whatever a terminal would act on, but for the ends of lines."""
    return "\n".join(printable(line, len(line)) for line in text.split("\n"))


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    """Print a table whose first columns hold text, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for at, title in enumerate(header):
        table.add_column(
            printable(title), justify="left" if at < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = (
        _out
        if _out.is_terminal or _out.quiet
        else Console(markup=False, highlight=False, emoji=False, width=PIPE_WIDTH)
    )
    console.print(table)


def show_summary(summary: Mapping[str, Any], top: Sequence[Result]) -> None:
    columns = figure_columns(top)
    header = ["model", "objective", "metric", *columns.values()]
    rows = [[own.model, own.objective, own.measure, *own.cells(columns)] for own in top]
    if summary["weights"]:
        header.append("weight")
        for row, own in zip(rows, top, strict=True):
            row.append(
                number(summary["weights"].get(own.objective) if own.model == "global" else None)
            )
    if rows:
        show_table(header, rows, text_columns=3)
    say(sentence(summary, top))


class _Speaker(logging.Handler):
    """Prints the package's log, and holds back a warning that was just given."""

    def __init__(self) -> None:
        super().__init__()
        self._last_said: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        text, now = record.getMessage(), time.monotonic()
        if record.levelno < logging.WARNING:
            say(text)
        elif now - self._last_said.get(text, -REPEAT_SECONDS) >= REPEAT_SECONDS:
            self._last_said[text] = now
            complain("warning", self.format(record))


@contextmanager
def speaking(quiet: bool = False) -> Iterator[None]:
    """Show the package's log while the block runs, unless something already does."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does
    logger = logging.getLogger("fedpareto")
    handler, level = logging.NullHandler() if quiet or logger.handlers else _Speaker(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def progress(rounds: int, quiet: bool = False) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that shows a round's line: on a live bar, or else now and then as text."""
    live = _can_draw_a_bar() and not quiet
    columns = (
        TextColumn("round"),
        MofNCompleteColumn(),
        BarColumn(bar_width=None),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
    )
    bar = Progress(*columns, console=_out, refresh_per_second=4)
    task, last = bar.add_task("", total=rounds), time.monotonic()

    def show(line: Mapping[str, Any]) -> None:
        nonlocal last
        round = line["round"]
        if live:
            bar.update(task, completed=round, description=_brief(line))
        elif not quiet and (
            round in (1, rounds)
            or round % max(rounds // PLAIN_LINES, 1) == 0
            or time.monotonic() - last > PLAIN_SECONDS
        ):
            last = time.monotonic()
            say(f"round {round}/{rounds}  {_brief(line)}")

    with bar if live else nullcontext():
        yield show


def _can_draw_a_bar() -> bool:
    if _out.is_jupyter:  # there, rich draws in a widget
        return importlib.util.find_spec("ipywidgets") is not None
    return _out.is_terminal


def _brief(line: Mapping[str, Any]) -> str:
    losses, weights = line.get("losses", {}), line.get("weights", {})
    if len(losses) <= 3:
        text = " ".join(f"{name} {number(loss)}" for name, loss in losses.items())
        text = text and f"loss {text}"  # a private round tells none
        shares = "/".join(f"{weight:.2f}" for weight in weights.values())
    else:
        text = f"mean loss {number(sum(losses.values()) / len(losses))}"
        heaviest = max(weights, key=weights.get, default="")
        shares = heaviest and f"up to {weights[heaviest]:.2f} ({heaviest})"
    return printable(f"{text}  weights {shares}".lstrip() if shares else text)
