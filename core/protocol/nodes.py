"""What the server may ask of nodes whose names it knows. None of it needs Flower."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping

from fedpareto.core.warning_log import WarningLog

from .messages import Reply, Request


class NamedNodes(ABC):
    """Nodes whose names are vouched for, and whose replies come in the requests' order."""

    in_process = False
    """Whether the nodes are the caller's own objects, which answer as they are asked."""

    def __init__(self) -> None:
        self.warnings = WarningLog()

    @abstractmethod
    def get_node_ids(self) -> Iterable[int]: ...

    @abstractmethod
    def name_of(self, node_id: int) -> str | None:
        """Return the name of a node, or None once it is gone."""

    def dismiss(self, node_id: int, reason: str) -> None:  # noqa: B027
        """Tell a node why it cannot take part, where the transport has a way to."""

    def conclude(self, reason: str) -> None:  # noqa: B027
        """Tell each node that was not sent the final model, busy or not, that the run is over."""

    def removed(self) -> Collection[str]:
        """Return the clients that can never connect again."""
        return ()

    def expect(self, message_bytes: int) -> None:  # noqa: B027
        """Learn how large the run's vectors are, so that a transport can refuse larger replies."""


class OwnNodes(NamedNodes):
    """Simulated nodes. They never leave, and take requests as they are, not encoded."""

    in_process = True

    @abstractmethod
    def answers(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Reply]]:
        """Yield each node's reply lazily. A node's failure is raised here and now."""
