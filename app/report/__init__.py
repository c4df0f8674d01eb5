"""Results for people: report.html, and the terminal, which must start without torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedpareto.core.errors import UserError

__all__ = ["reporting", "write_report"]


def write_report(folder: Path) -> Path:
    from fedpareto.core.storage import write_atomic
    from fedpareto.server.folder import TASK
    from fedpareto.training.state import RECORD

    from .analysis import write_tables
    from .comparison import comparison_page
    from .evaluation import EVALUATION, evaluation_page
    from .front import FRONT, front_page
    from .page import render
    from .run import run_page
    from .search import SEARCH, search_page
    from .site import site_page
    from .tabulation import COMPARISON

    pages = {
        TASK: run_page,
        COMPARISON: comparison_page,
        FRONT: front_page,
        SEARCH: search_page,
        EVALUATION: evaluation_page,
        RECORD: site_page,
    }
    write_tables(folder)
    for manifest, build in pages.items():
        if (folder / manifest).is_file():
            write_atomic(folder / "report.html", render(build, folder).encode(), sync=False)
            return folder / "report.html"
    raise UserError(f"{folder} holds no comparison, front or search, and no run that has started.")


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Write a run's report after the block, however it ends, if the block left an outcome."""
    from fedpareto.server.folder import SUMMARY

    def stamp() -> int | None:
        return (folder / SUMMARY).stat().st_mtime_ns if (folder / SUMMARY).is_file() else None

    before = stamp()
    try:
        yield
    finally:
        if stamp() != before:
            write_report(folder)
