"""Three sites' files of real data, to try the commands on."""

from pathlib import Path

import numpy as np

from fedpareto.core.errors import UserError

from .bundled import read_bundled

SITES = {"north": 230, "south": 180, "west": 139, "new": 20}
MEANS = (
    *("radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity"),
    *("concave_points", "symmetry", "fractal_dimension"),
)
"""The data's first columns. Their standard errors follow, and then their worst values."""
DIAGNOSES = ("malignant", "benign")
CREDIT = """\
north.csv, south.csv, west.csv and new.csv hold the Breast Cancer Wisconsin (Diagnostic) data:
W. H. Wolberg, O. L. Mangasarian, N. Street and W. Street, UCI Machine Learning Repository,
https://doi.org/10.24432/C5DW2B, CC BY 4.0. They are written from scikit-learn's copy.

Each row is a fine-needle sample of a breast mass. Ten columns are the means of measurements of its
cell nuclei. The labels are `diagnosis`, and `worst_area`, the area of the largest nuclei.

The rows are real, but the sites and `sample_id` are not: the rows were dealt at random and then
numbered. south.csv has semicolons and decimal commas, west.csv lacks `worst_area`, and new.csv has
no labels.
"""


def sample_files() -> dict[str, str]:
    """Return each file's text by its name."""
    x, classes = read_bundled("breast_cancer.csv", skip=1)
    header = ["sample_id", *MEANS, "diagnosis", "worst_area"]
    area = 2 * len(MEANS) + MEANS.index("area")
    order, start = np.random.RandomState(0).permutation(len(x)), 0
    files = {"sample-credit.txt": CREDIT}
    for site, count in SITES.items():
        rows = [
            [
                f"{site[0].upper()}{number:03}",
                *(f"{value:g}" for value in x[row, : len(MEANS)]),
                DIAGNOSES[classes[row]],
                f"{x[row, area]:g}",
            ]
            for number, row in enumerate(order[start : start + count], start + 1)
        ]
        width, start = len(header) - {"west": 1, "new": 2}.get(site, 0), start + count
        text = "".join(",".join(row[:width]) + "\n" for row in [header, *rows])
        files[f"{site}.csv"] = (
            text.translate(str.maketrans(",.", ";,")) if site == "south" else text
        )
    return files


def write_files(files: dict[str, str], folder: Path) -> list[str]:
    """Write some new files, and return their names."""
    for name in files:
        if (folder / name).exists():
            raise UserError(
                f"{folder / name} already exists, and is never overwritten. Choose a folder with "
                "--out."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return sorted(files)
