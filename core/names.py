"""Names of clients: what is allowed, and how one becomes a folder's name."""

from urllib.parse import quote

MAX_BYTES = 64  # the longest common name that a certificate can hold


def valid_name(name: str) -> str:
    """Return the name, or raise ValueError if it cannot be a client's."""
    if not name.strip() or not name.isprintable() or len(name.encode()) > MAX_BYTES:
        raise ValueError(f"a client's name needs 1 to {MAX_BYTES} bytes of printable text")
    return name


def folder_name(name: str) -> str:
    """Escape a name so that it is one ordinary path component."""
    escaped = quote(name, safe="")
    return "%2E" + escaped[1:] if escaped.startswith(".") else escaped
