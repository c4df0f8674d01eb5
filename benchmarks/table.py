"""Loading a table of a million rows and 50 columns, as `fedpareto check` does."""

import io
import re
import tempfile
from pathlib import Path

import numpy as np

from fedpareto import Experiment

from .measuring import in_fresh_process

ROWS, COLUMNS, BLOCK = 1_000_000, 50, 20_000


def main():
    rng, text = np.random.default_rng(0), io.StringIO()
    names = [f"x{at}" for at in range(COLUMNS - 1)]
    block = np.c_[rng.normal(50, 20, (BLOCK, COLUMNS - 1)), rng.integers(2, size=BLOCK)]
    np.savetxt(text, block, ["%.4f"] * (COLUMNS - 1) + ["%d"], ",")
    header = ",".join([*names, "y"]) + "\n"
    body = re.sub(r"[^,\n]*00,", ",", text.getvalue())  # one number in a hundred is missing
    forms = {"commas": str.maketrans("", ""), "decimal commas": str.maketrans(",.", ";,")}
    print(f"\n{'1,000,000 rows, 50 columns':28}{'file, MB':>10}{'seconds':>10}{'peak MB':>10}")
    for label, marks in forms.items():
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "large.csv")
            with file.open("w") as stream:
                stream.writelines(
                    [header.translate(marks), *[body.translate(marks)] * (ROWS // BLOCK)]
                )
            data = {"source": "table", "features": names, "files": {"site": file}}
            experiment = Experiment(data=data, objectives={"y": "binary"})
            seconds, megabytes, _ = in_fresh_process("check", experiment)
            print(f"{label:28}{file.stat().st_size / 1e6:10.0f}{seconds:10.1f}{megabytes:10.0f}")
