"""Checking an address that the user gives."""

import re

from fedpareto.core.errors import UserError


def require_address(option: str, address: str, example: str = "fl.example.org:9092") -> None:
    found = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address, re.ASCII)
    if not found or int(found[2]) > 65535:
        raise UserError(f"{option} should be HOST:PORT, as in {example}, not {address!r}.")
