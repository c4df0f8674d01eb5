"""The limit on open files, which bounds how many clients a server can hold."""

import sys

SPARE_FILES = 128
"""What the server needs for itself: checkpoints, gRPC's pollers, and modules that load late."""


def make_room(connections: int) -> int:
    """Raise the soft limit as far as so many connections need. Return how many now fit.

    Each takes a socket, and a file while a large reply waits its turn.
    """
    if sys.platform == "win32":  # its sockets do not count as open files
        return connections
    import resource

    wanted = 2 * connections + SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return connections
    soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(soft - SPARE_FILES, 0) // 2
