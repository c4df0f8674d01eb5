"""The server's view of its clients: opening a run, and asking them things."""

from .charter import Charter, Seat
from .federation import Federation

__all__ = ["Charter", "Federation", "Seat"]
