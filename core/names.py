"""Names of clients: what is allowed, and how one becomes a folder's name."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

MAX_BYTES = 64  # the longest common name that a certificate can hold
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.", re.IGNORECASE)
CLIENTS = "clients"
"""The folder of a run on one machine that holds its clients' state folders."""


def valid_name(name: str) -> str:
    """Return the name, or raise ValueError if it cannot be a client's."""
    if not name.strip() or not name.isprintable() or len(name.encode()) > MAX_BYTES:
        raise ValueError(f"a client's name needs 1 to {MAX_BYTES} bytes of printable text")
    return name


def folder_name(name: str) -> str:
    """Escape a name so that it is one ordinary path component."""
    escaped = quote(name, safe="")
    return "%2E" + escaped[1:] if escaped.startswith(".") else escaped


def client_folders(parent: Path, names: Iterable[str]) -> dict[str, Path]:
    """Give each client a folder of its own in `parent`, on any file system.

    A folder that exists is kept. A new one gets a suffix if Windows reserves its name, or if it
    differs from another only by case.
    """
    present = {path.name for path in parent.iterdir()} if parent.is_dir() else set()
    plain = {name: folder_name(name) for name in names}
    spellings = Counter(folder.lower() for folder in {*present, *plain.values()})

    def choose(folder: str) -> str:
        digest = hashlib.sha256(folder.encode()).hexdigest()[:8]
        suffixed = f"{folder.replace('.', '%2E')}+{digest}"
        clashes = spellings[folder.lower()] > 1 or _RESERVED_ON_WINDOWS.fullmatch(folder)
        return suffixed if folder not in present and (clashes or suffixed in present) else folder

    return {name: parent / choose(folder) for name, folder in plain.items()}
