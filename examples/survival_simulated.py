"""How near does the untuned draft come to the true risk, on times with a known hazard?"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedpareto

SITES, ROWS, NEW_ROWS = ("north", "south", "west"), 1500, 4000
CASES = {
    "linear": (lambda x: x[:, :3] @ [0.8, -0.6, 0.4], 200),
    "curved": (lambda x: 0.8 * x[:, 0] + 0.5 * (x[:, 1] ** 2 - 1) + 0.5 * np.sin(2 * x[:, 2]), 200),
    "linear, rare events": (lambda x: x[:, :3] @ [0.8, -0.6, 0.4], 3.2),
}
"""Each has a log-hazard, and the mean time to censoring. At a log-hazard of 0, events take 100."""


def write_cohort(file, count, log_hazard, follow_up, rng):
    x = rng.normal(size=(count, 6)).round(3)
    event = rng.exponential(100, count) / np.exp(log_hazard(x))
    times = np.minimum(event, rng.exponential(follow_up, count))
    rows = np.c_[x, times, event == times]
    np.savetxt(file, rows, ["%.3f"] * 7 + ["%d"], ",", header="a,b,c,d,e,f,days,died", comments="")
    return log_hazard(x), times, event == times


def concordance(risks, times, events):
    pairs = events[:, None] & (times[:, None] < times)
    return (pairs & (risks[:, None] > risks)).sum() / pairs.sum()


if __name__ == "__main__":
    for label, case in CASES.items():
        rng = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as scratch:
            for site in SITES:
                write_cohort(Path(scratch, f"{site}.csv"), ROWS, *case, rng)
            true, times, events = write_cohort(
                new := Path(scratch, "new.csv"), NEW_ROWS, *case, rng
            )
            init = ["init", "table", *(f"{site}.csv" for site in SITES), "--survival", "days:died"]
            command = [sys.executable, "-m", "fedpareto", *init, "--no-private"]
            subprocess.run(command, cwd=scratch, check=True, capture_output=True)
            run = fedpareto.run(Path(scratch, "experiment.toml"), quiet=True)
            ours = concordance(run.predict(new)["predicted_died"], times, events)
        best = concordance(true, times, events)
        print(f"{label:22}events {events.mean():4.0%}  fedpareto {ours:.3f}  true risk {best:.3f}")
