"""Sources made of the 8x8 digits inside scikit-learn (Alpaydin and Kaynak, UCI, CC BY 4.0)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpareto.core.seeds import generator
from fedpareto.data.bundled import read_bundled
from fedpareto.data.rows import Index, labelled_store
from fedpareto.objectives.kinds import classifier_spec

from .base import Access
from .images import overlay, standardised, ten_class_pool
from .pooled import Pool, pooled

TRAIN_DIGITS = 1400
TRAIN_ROWS, TEST_ROWS = 10_000, 2_000
CORNERS = ("nw", "ne", "sw", "se")


@pooled
def multi_digits(_: Access) -> Pool:
    """Two overlapping digits on a 10x13 canvas."""
    (left, right), labels = _draw(2)
    x = standardised(overlay(left, right, canvas=(10, 13), offset=(2, 5)), TRAIN_ROWS)
    return ten_class_pool(x, {"left": labels[0], "right": labels[1]}, TRAIN_ROWS)


@pooled
def digit_grid(_: Access) -> Pool:
    """Four digits in a square, with 40 questions such as `nw-7`: is the top left digit a 7?"""
    (nw, ne, sw, se), digits = _draw(len(CORNERS))
    x = standardised(np.block([[nw, ne], [sw, se]]), TRAIN_ROWS)
    labels = {
        f"{corner}-{digit}": found == digit
        for corner, found in zip(CORNERS, digits, strict=True)
        for digit in range(10)
    }
    objectives = [classifier_spec(name, ["no", "yes"]) for name in labels]
    return Pool(labelled_store(x, labels), objectives, TRAIN_ROWS, digits[0])


def _draw(places: int) -> tuple[NDArray[Any], Index]:
    """Draw a digit for each place of each row. Test rows use digits that training never sees."""
    pixels, digits = read_bundled("digits.csv.gz")
    rng = generator("digits")
    train, test = np.split(rng.permutation(len(digits)), [TRAIN_DIGITS])
    chosen = np.c_[rng.choice(train, (places, TRAIN_ROWS)), rng.choice(test, (places, TEST_ROWS))]
    return pixels.reshape(-1, 8, 8).astype(np.float32)[chosen], digits[chosen]
