"""`fedpareto check` on a million rows and 50 columns, against pyarrow reading the same file.

Both use their default threads, and CPU times are summed over them. Each time is the best of three,
taken in turns. Start-up is what `check` takes on a few hundred rows.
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

ROWS, COLUMNS, BLOCK, FEW_ROWS = 1_000_000, 50, 20_000, 400
REPEATS = 3
NAMES = [f"x{at}" for at in range(COLUMNS - 1)]
WORDS = ["north", "south", "east", "west", "centre", "far north", "far south"]
CASES = {
    "commas": (",.", "mlp", 0, None),
    "decimal commas": (";,", "mlp", 0, None),
    "commas, as init drafts": (",.", "tabular", 0, None),
    "whole numbers": (",", "tabular", 0, None),
    "5 columns of words": (",.", "tabular", 5, None),
    "and split_by one of them": (",.", "tabular", 5, NAMES[0]),
}
"""The delimiter and the decimal mark (none for whole numbers), the model, the columns of words,
and `data.split_by`."""


def check(file, model, words, split_by):
    """Return the CPU seconds, the wall seconds and the peak megabytes."""
    features = [name for name in NAMES if name != split_by]
    data = {
        "source": "table",
        "features": features,
        "categorical": [name for name in NAMES[:words] if name in features],
        "split": "stable" if model == "tabular" else "random",
        **({"path": file, "split_by": split_by} if split_by else {"files": {"site": file}}),
    }
    experiment = Experiment(data=data, objectives={"y": "binary"}, model={"name": model})
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall, megabytes, _ = in_fresh_process("check", experiment)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, wall, megabytes


def by_arrow(file, delimiter, point="."):
    """Return the CPU seconds and the wall seconds."""
    cpu, wall = time.process_time(), time.perf_counter()
    pyarrow.csv.read_csv(
        file,
        parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter),
        convert_options=pyarrow.csv.ConvertOptions(decimal_point=point),
    )
    return time.process_time() - cpu, time.perf_counter() - wall


def lines_of(marks, words):
    """Return the header and a block of rows."""
    rng, text = np.random.default_rng(0), io.StringIO()
    block = np.c_[rng.normal(50, 20, (BLOCK, COLUMNS - 1)), rng.integers(2, size=BLOCK)]
    number, scale = ("%.4f", 1) if marks[1:] else ("%d", [100] * (COLUMNS - 1) + [1])
    np.savetxt(text, (block * scale)[:, words:], [number] * (COLUMNS - 1 - words) + ["%d"], ",")
    numbers = re.sub(r"[^,\n]*00,", ",", text.getvalue())  # one number in a hundred is missing
    rows = zip(rng.choice(WORDS, (BLOCK, words)), numbers.splitlines(), strict=True)
    lines = [[*NAMES, "y"], *([*cells, rest] for cells, rest in rows)]
    local = str.maketrans(",."[: len(marks)], marks)
    return [",".join(line).translate(local) + "\n" for line in lines]


def main():
    titles = "".join(f"{title:>10}" for title in ("pyarrow", "start-up", "beyond it", "ratio"))
    print(f"\n{'':36}{'CPU seconds':>40}{'wall seconds':>40}")
    print(f"{'1,000,000 rows, 50 columns':26}{'file, MB':>10}{titles * 2}{'peak MB':>10}")
    for label, (marks, model, words, split_by) in CASES.items():
        header, *rows = lines_of(marks, words)
        with tempfile.TemporaryDirectory() as scratch:
            small, large = Path(scratch, "small.csv"), Path(scratch, "large.csv")
            small.write_text(header + "".join(rows[:FEW_ROWS]))
            with large.open("w") as stream:
                stream.writelines([header, *["".join(rows)] * (ROWS // BLOCK)])
            size, arrows, starts, wholes = large.stat().st_size, [], [], []
            for _ in range(REPEATS):
                starts.append(check(small, model, words, split_by))
                wholes.append(check(large, model, words, split_by))
                arrows += [by_arrow(large, *marks) for _ in range(2)]  # the second finds its memory
        arrow, start, whole = (np.min(times, axis=0) for times in (arrows, starts, wholes))
        beyond = (whole - start)[:2]
        figures = np.c_[arrow, start[:2], beyond, beyond / arrow].ravel()
        shown = "".join(f"{figure:10.1f}" for figure in figures)
        print(f"{label:26}{size / 1e6:10.0f}{shown}{whole[2]:10.0f}", flush=True)
