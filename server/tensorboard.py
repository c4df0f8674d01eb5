"""A run's figures as TensorBoard events."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedpareto.core.errors import UserError
from fedpareto.strategies.runtime.adapter import numbers_in


def require_tensorboard() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise UserError(
            "tensorboard = true needs tensorboardX: pip install tensorboardX."
        ) from error
    return SummaryWriter


@contextmanager
def tensorboard(folder: Path, first_round: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that writes one line of metrics."""
    with require_tensorboard()(str(folder / "tensorboard"), purge_step=first_round) as writer:

        def write(line: Mapping[str, Any]) -> None:
            for tag, value in numbers_in(line):
                if tag != "round" and not tag.startswith("lambdas/"):
                    writer.add_scalar(tag, value, line["round"])

        yield write
