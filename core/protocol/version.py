"""The protocol's version. A server and its sites must speak the same one."""

import re

PROTOCOL = 2

_SERVERS = re.compile(r"the server speaks (\d{1,9})\b")


def mismatch(site: str, sites: object, servers: object) -> str:
    """Say which of a site and the server must upgrade, given the protocol that each speaks."""
    spoken = [
        int(str(own)) if re.fullmatch(r"\d{1,9}", str(own)) else 0 for own in (sites, servers)
    ]
    behind = site if spoken[0] < spoken[1] else "the server"
    return (
        f"{site} speaks protocol {spoken[0]} and the server speaks {spoken[1]}. Upgrade fedpareto "
        f"at {behind}."
    )


def named_in(refusal: str) -> int | None:
    """Return the server's protocol, if that is why it refused a site."""
    found = _SERVERS.search(refusal)
    return int(found[1]) if found else None
