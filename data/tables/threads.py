"""Working on a long table's columns side by side. pyarrow and numpy let go of Python's lock."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fedpareto.core.cores import usable_cores

MANY_ROWS = 50_000
MOST_THREADS = 8  # each holds a few copies of its column

Part = TypeVar("Part")
Result = TypeVar("Result")


def for_each(
    parts: Collection[Part], work: Callable[[Part], Result], rows: int
) -> dict[Part, Result]:
    """Return each part's result, or raise the first one's error, as a loop would."""
    if rows < MANY_ROWS:
        return {part: work(part) for part in parts}
    import pyarrow

    with ThreadPoolExecutor(min(pyarrow.cpu_count(), usable_cores(), MOST_THREADS)) as pool:
        return dict(zip(parts, pool.map(work, parts), strict=True))
