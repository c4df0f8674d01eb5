"""Five made-up clinics' files, large enough to show what a private run is worth."""

import numpy as np
from numpy.typing import NDArray

SITES = {"centre": 2600, "north": 1700, "east": 1100, "south": 700, "west": 300, "new": 20}
WARDS = {"cardiology": 0.5, "general": 0.0, "geriatrics": 0.3, "surgery": -0.6}
"""What each ward adds to a patient's frailty."""
ILLNESSES = (
    *("anaemia", "angina", "arthritis", "asthma", "cancer", "dementia", "depression", "diabetes"),
    *("epilepsy", "fall", "gout", "heart_failure", "infection", "pneumonia", "stroke", "ulcer"),
)
"""Each adds a little. A small site has too few rows to learn so many effects."""
LACKING = {"west": ["days"], "north": ["readmitted"], "new": ["readmitted", "days", "cost"]}
CREDIT = """\
centre.csv, north.csv, east.csv, south.csv, west.csv and new.csv are made up. A random number
generator drew every patient, so they say nothing about medicine.

Each row is a stay in hospital. The labels are whether the patient was `readmitted`, the `days` of
the stay, and its `cost`. north.csv lacks `readmitted`, west.csv lacks `days`, south.csv has
semicolons and decimal commas, and new.csv has no labels.
"""


def clinic_files() -> dict[str, str]:
    """Return each file's text by its name."""
    files = {"clinics-credit.txt": CREDIT}
    for seed, (site, count) in enumerate(SITES.items()):
        columns = {"stay_id": [f"{site[0].upper()}{number:04}" for number in range(1, count + 1)]}
        for name, values in _patients(np.random.RandomState(seed), count).items():
            if name not in LACKING.get(site, ()):
                columns[name] = list(map(_cell, values))
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        text = "".join(",".join(row) + "\n" for row in rows)
        in_commas = text.translate(str.maketrans(",.", ";,"))
        files[f"{site}.csv"] = in_commas if site == "south" else text
    return files


def _patients(rng: np.random.RandomState, count: int) -> dict[str, NDArray[np.generic]]:
    """Some values are worse the higher they are, and others at both ends."""
    z = rng.normal(size=(9, count))
    age, bmi, pressure, pulse, sodium, glucose, creatinine, albumin, haemoglobin = z
    ward = rng.choice(list(WARDS), count)
    smoker = rng.random(count) < 0.25
    stays = rng.poisson(0.7, count)
    illnesses = rng.random((len(ILLNESSES), count)) < 0.15
    frailty = (
        0.5 * age
        + 0.4 * creatinine
        - 0.4 * albumin
        - 0.3 * haemoglobin
        + 0.2 * pulse
        + 0.7 * (abs(bmi) + abs(pressure) + abs(sodium))
        + 0.5 * glucose.clip(0)
        + 0.4 * smoker
        + 0.3 * stays
        + np.array([WARDS[name] for name in ward])
        + 0.4 * illnesses.sum(0)
        - 3.2
    )
    days = np.round(8 + 2 * frailty + rng.normal(0, 2, count)).clip(1)
    return {
        "age": np.round(66 + 11 * age).clip(18, 100),
        "ward": ward,
        "smoker": np.where(smoker, "yes", "no"),
        "earlier_stays": stays,
        "bmi": np.round(26 + 4 * bmi, 1),
        "pressure": np.round(130 + 18 * pressure),
        "pulse": np.round(78 + 12 * pulse),
        "sodium": np.round(139 + 3.5 * sodium),
        "glucose": np.round(6 * np.exp(0.25 * glucose), 1),
        "creatinine": np.round(85 * np.exp(0.35 * creatinine)),
        "albumin": np.where(rng.random(count) < 0.2, np.nan, np.round(38 + 5 * albumin)),
        "haemoglobin": np.round(13 + 1.7 * haemoglobin, 1),
        **dict(zip(ILLNESSES, illnesses.astype(int), strict=True)),
        "readmitted": np.where(rng.logistic(size=count) < 1.2 * frailty - 1.2, "yes", "no"),
        "days": days,
        "cost": np.round(3000 + 450 * days + 500 * frailty + rng.normal(0, 700, count), -1),
    }


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:g}"
    return str(value)
