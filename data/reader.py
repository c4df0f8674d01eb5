"""Who reads the rows decides what a message may quote, and what may fail."""

from typing import Literal

Reader = Literal["site", "owner", "check"]
"""A real site in a run, the owner of all the data in a run on one machine, or `fedpareto check`."""
