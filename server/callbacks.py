"""The callbacks that serve the user: her own function, a display, and TensorBoard."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedpareto.core.callback import Callback, Line, Verdict, numbers_in
from fedpareto.core.errors import UserError
from fedpareto.core.storage import make_folder


@dataclass(frozen=True)
class OnRound(Callback):
    """Hands each round's line to a function, which ends the run by returning True."""

    function: Callable[[dict[str, Any]], object]

    def on_round(self, line: Line) -> Verdict:
        answer = self.function(copy.deepcopy(dict(line)))
        # A comparison of numpy's or torch's numbers counts too; a count of written bytes does not.
        return Verdict(stop=getattr(answer, "tolist", lambda: answer)() is True)


@dataclass(frozen=True)
class Display(Callback):
    """Shows each round's line once it is stored."""

    show: Callable[[Line], None]

    def on_written(self, line: Line) -> None:
        self.show(line)


class TensorBoard(Callback):
    """Writes a run's figures as TensorBoard events."""

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError as error:
            raise UserError("tensorboard = true needs: pip install tensorboardX.") from error
        make_folder(folder / "tensorboard")
        self._open = partial(SummaryWriter, str(folder / "tensorboard"))
        self._writer: Any = None

    def on_start(self, history: Sequence[Line]) -> Verdict:
        self._writer = self._open(purge_step=len(history) + 1)
        return Verdict()

    def on_written(self, line: Line) -> None:
        for tag, value in numbers_in(line):
            if tag != "round" and not tag.startswith("lambdas/"):
                self._writer.add_scalar(tag, value, line["round"])

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        if self._writer:
            self._writer.close()
        return Verdict()
