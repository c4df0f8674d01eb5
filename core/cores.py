"""How many cores this process may use, and how the processes that it starts share them."""

import os


def usable_cores() -> int:
    """Count the cores within the process's affinity, as Slurm sets it, and a container's quota."""
    import joblib

    return int(joblib.cpu_count())


def chosen_threads() -> int | None:
    """Return the user's OMP_NUM_THREADS, or None if it gives no positive number."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    return None


def thread_environment(processes: int) -> dict[str, str]:
    """Return the variables that give each of so many processes its share of the cores.

    There are none if the user has chosen a number of threads, which each process then inherits.
    """
    if chosen_threads():
        return {}
    share = max(usable_cores() // processes, 1)
    return {"OMP_NUM_THREADS": str(share)}
