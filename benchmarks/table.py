"""`fedpareto check` on a million rows and 50 columns, against pyarrow reading the same file.

Times are of the CPU, summed over threads, and the better of two. Start-up is
what `check` takes on a hundred rows.
"""

import io
import re
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv

from fedpareto import Experiment

from .measuring import in_fresh_process

ROWS, COLUMNS, BLOCK = 1_000_000, 50, 20_000
REPEATS = 2
NAMES = [f"x{at}" for at in range(COLUMNS - 1)]


def check(file, model):
    """Return the CPU seconds and the peak megabytes."""
    data = {"source": "table", "features": NAMES, "files": {"site": file}}
    data["split"] = "stable" if model == "tabular" else "random"
    experiment = Experiment(data=data, objectives={"y": "binary"}, model={"name": model})
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _, megabytes, _ = in_fresh_process("check", experiment)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, megabytes


def arrow_seconds(file, delimiter, point):
    began = time.process_time()
    pyarrow.csv.read_csv(
        file,
        parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter),
        convert_options=pyarrow.csv.ConvertOptions(decimal_point=point),
    )
    return time.process_time() - began


def main():
    rng, text = np.random.default_rng(0), io.StringIO()
    block = np.c_[rng.normal(50, 20, (BLOCK, COLUMNS - 1)), rng.integers(2, size=BLOCK)]
    np.savetxt(text, block, ["%.4f"] * (COLUMNS - 1) + ["%d"], ",")
    header = ",".join([*NAMES, "y"]) + "\n"
    body = re.sub(r"[^,\n]*00,", ",", text.getvalue())  # one number in a hundred is missing
    titles = ("file, MB", "pyarrow", "start-up", "beyond it", "ratio", "peak MB")
    print(f"\n{'1,000,000 rows, 50 columns':28}" + "".join(f"{title:>10}" for title in titles))
    for label, marks, model in (
        ("commas", ",.", "mlp"),
        ("decimal commas", ";,", "mlp"),
        ("commas, as init drafts", ",.", "tabular"),
    ):
        top, rows = (part.translate(str.maketrans(",.", marks)) for part in (header, body))
        with tempfile.TemporaryDirectory() as scratch:
            small, large = Path(scratch, "small.csv"), Path(scratch, "large.csv")
            small.write_text(top + "".join(rows.splitlines(True)[:100]))
            with large.open("w") as stream:
                stream.writelines([top, *[rows] * (ROWS // BLOCK)])
            arrow = min(arrow_seconds(large, *marks) for _ in range(REPEATS))
            start, _ = min(check(small, model) for _ in range(REPEATS))
            seconds, megabytes = min(check(large, model) for _ in range(REPEATS))
            print(
                f"{label:28}{large.stat().st_size / 1e6:10.0f}{arrow:10.1f}{start:10.1f}"
                f"{seconds - start:10.1f}{(seconds - start) / arrow:10.1f}{megabytes:10.0f}"
            )
