"""What the opening of a run fixes."""

from dataclasses import dataclass, field

from fedpareto.core.layout import ModelState
from fedpareto.core.record import Record
from fedpareto.core.task import Task


class ClientInfo(Record):
    """A client's training rows, and how many have a label for each objective that it holds."""

    rows: int
    labelled: dict[str, int]
    corrupt: bool


@dataclass
class RunSetup:
    """`clients` is the matrix A, and grows when a client joins late.

    `reach` lists, for each objective, the parameter tensors in its autograd graph.
    """

    task: Task
    initial: ModelState
    clients: dict[str, ClientInfo] = field(default_factory=dict)
    reach: dict[str, list[int]] = field(default_factory=dict)

    @property
    def objectives(self) -> list[str]:
        return list(self.task.specs)

    def private(self) -> list[bool]:
        """Flag the parameter tensors that only one objective reaches."""
        counts = [0] * len(self.task.layout.parameters.slots)
        for reached in self.reach.values():
            for at in reached:
                counts[at] += 1
        return [count == 1 for count in counts]
