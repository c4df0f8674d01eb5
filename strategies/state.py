"""Where a run stands between two rounds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .rules import State


@dataclass(frozen=True)
class ServerState:
    """`accepted` gives each client's last round that counted.

    `first_loss` is the typical loss of round 1, by which divergence is judged.
    """

    round: int
    parameters: Tensor
    buffers: Tensor
    accepted: Mapping[str, int] = field(default_factory=dict)
    rule_state: State = field(default_factory=dict)
    first_loss: float | None = None

    def about_model(self, run: str, client: str) -> dict[str, Any]:
        """Return the fields that every request with the global model has."""
        return {
            "run": run,
            "round": self.round,
            "accepted": self.accepted.get(client, 0),
            "parameters": self.parameters,
            "buffers": self.buffers,
        }


@dataclass(frozen=True)
class Step:
    """What an algorithm makes of a round's replies."""

    parameters: Tensor
    rule_state: State = field(default_factory=dict)
    log: Mapping[str, Any] = field(default_factory=dict)
