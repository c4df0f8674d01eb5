"""Whether a site's own test set repeats its training set.

With differential privacy each side has the whole ε, so a row on both would be released twice.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedpareto.core.torch_private import tree_leaves

FEW_ROWS = 20
BY_CHANCE, AT_A_SITE = 0.02, 0.5
"""A real site refuses only gross copying, since one row must not decide whether it fails."""


def overlaps(train: Any, test: Any, tolerated: float = BY_CHANCE) -> bool:
    """Tell by where the items come from and, if they are at hand in memory, by their values.

    Test rows may equal training rows twice as often as chance suggests, and a `tolerated` share.
    """
    if not (len(train) and len(test)):
        return False
    first, second = _origins(train), _origins(test)
    if not set(map(_place, first)).isdisjoint(map(_place, second)):
        return True
    if not all(isinstance(base, TensorDataset | list | tuple) for base, _ in (*first, *second)):
        return False
    trained, tested = _values(first), _values(second)
    counts = Counter(trained)
    rarest = min(counts.values())  # above 1 in a set that is oversampled as a whole
    # Few distinct rows, such as codes, meet by chance. Good and Turing's estimate says how often.
    chance = 1 - sum(count for count in counts.values() if count == rarest) / len(trained)
    if rarest > 1 and len(counts) < FEW_ROWS:
        return False
    return sum(value in counts for value in tested) > len(tested) * (2 * chance + tolerated)


def _origins(dataset: Any) -> list[tuple[Any, int]]:
    """Follow each item back to a dataset that is no view of another, and to its place there."""
    if isinstance(dataset, Subset):
        inner = _origins(dataset.dataset)
        return [inner[int(at)] for at in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [origin for part in dataset.datasets for origin in _origins(part)]
    return [(dataset, at) for at in range(len(dataset))]


def _place(origin: tuple[Any, int]) -> Hashable:
    """Slices of one tensor share their memory."""
    base, at = origin
    if isinstance(base, TensorDataset) and base.tensors[0].stride(0):
        inputs = base.tensors[0]
        return inputs.data_ptr() + at * inputs.stride(0) * inputs.element_size()
    return id(base), at


def _values(origins: Iterable[tuple[Any, int]]) -> list[int]:
    return [hash(tuple(map(_value, tree_leaves(base[at])))) for base, at in origins]


def _value(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
        flat = leaf.detach().cpu().contiguous().reshape(-1).clone()
        return flat.view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.tobytes()
    return leaf if isinstance(leaf, str | bytes | int | float) else id(leaf)
