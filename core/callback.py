"""Code that watches a run, round by round."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Line = Mapping[str, Any]
"""A round's line of metrics."""


@dataclass(frozen=True)
class Verdict:
    """What a callback concludes: stop, keep this round's model, warn, or add to the summary."""

    stop: bool = False
    keep: bool = False
    warnings: Sequence[str] = ()
    summary: Mapping[str, Any] = field(default_factory=dict)


class Callback:
    """Sees each round of a run. It changes nothing itself; the loop acts on its verdicts."""

    def on_start(self, history: Sequence[Line]) -> Verdict:
        """See the rounds that a resumed run has behind it."""
        return Verdict()

    def on_round(self, line: Line) -> Verdict:
        """Judge a round. After a stop, the loop adds an evaluation if the line has none."""
        return Verdict()

    def on_written(self, line: Line) -> None:
        """See the round's line as it was stored."""

    def on_end(self, history: Sequence[Line], summary: Mapping[str, Any]) -> Verdict:
        """Judge the outcome. Warnings count only for a run that has finished."""
        return Verdict()


def training_losses(summary: Mapping[str, Any], by_rows: bool) -> dict[str, float]:
    """Return the global model's last training losses, averaged by rows or by clients."""
    figure, scored = "pooled" if by_rows else "mean", summary["global"].items()
    return {name: splits["train"]["loss"][figure] for name, splits in scored if "train" in splits}


def numbers_in(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested figures to keys such as `global/left/test/accuracy/mean`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield f"{prefix}{key}", value
