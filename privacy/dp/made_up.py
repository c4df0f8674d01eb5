"""Batches that have the form of a site's, and none of its values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedpareto.core.torch_private import tree_leaves, tree_map

ROWS = 4
LEAST_BATCHES = 8
MOST_CLASSES = 256
"""A part that takes a larger number than this is taken to have no upper limit."""

Filler = Callable[[Tensor, int], Tensor]
"""Makes values of a tensor's shape and type, for the batch with some number."""


def plain_batch(like: Any, runs: Callable[[Any], bool]) -> Any:
    """Return a batch that `runs`, if 0 and 1 do. A length cannot be 0, and some codes not 1."""
    for whole in ([0, 1], [1], [0]):
        batch = tree_map(partial(_plain, whole=whole), like)
        if runs(batch):
            return batch
    return tree_map(partial(_plain, whole=[0, 1]), like)


def varied_batches(plain: Any, runs: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield batches that run, with values of all kinds that each part takes, and every class."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(plain) if isinstance(leaf, Tensor)}
    fillers: dict[int, list[Filler]] = {}
    count = LEAST_BATCHES
    for key, tensor in tensors.items():

        def takes(value: float, key: int = key) -> bool:
            return runs(_replaced(plain, {key: torch.full_like(tensors[key], value)}))

        values = _whole_numbers(tensor, takes)
        fillers[key] = [partial(_in_turn, values=values)] if values else []
        if tensor.is_floating_point():
            fillers[key] += [_normal if takes(-2.5) else _uniform]
        if tensor.numel() == ROWS:
            count = max(count, len(values) * len(fillers[key]) // (ROWS - 1) + 2)
    for number in range(count):
        filled = {}
        for place, (key, own) in enumerate(fillers.items()):
            if own:
                filled[key] = own[(number + place) % len(own)](tensors[key], number // len(own))
        batch = _replaced(plain, filled)
        if runs(batch):
            yield batch


def row_of(batch: Any, at: int) -> Any:
    """Return one row of a made-up batch, as a batch of its own."""

    def is_column(part: Any) -> bool:
        is_texts = isinstance(part, list | tuple) and set(map(type, part)) == {str}
        return is_texts or isinstance(part, Tensor)

    return tree_map(
        lambda part: part[at : at + 1] if is_column(part) else part, batch, is_leaf=is_column
    )


def _plain(like: Any, whole: list[int]) -> Any:
    if not isinstance(like, Tensor):
        return "" if isinstance(like, str) else like
    if like.is_floating_point() and like.dim() > 1:
        return torch.rand_like(like)
    by_row = torch.tensor(whole).repeat(len(like))[: len(like)]
    return by_row.view(-1, *[1] * (like.dim() - 1)).expand_as(like).to(like).contiguous()


def _whole_numbers(tensor: Tensor, takes: Callable[[float], bool]) -> list[int]:
    """List the classes, tokens or lengths that a part can hold."""
    small = [value for value in (0, 1) if takes(value)]
    if tensor.dtype == torch.bool or 1 not in small:
        return small
    low = 1
    high = min(MOST_CLASSES, 127) if tensor.itemsize == 1 else MOST_CLASSES
    if takes(high):  # a mask, a count or a group
        return small + list(range(2, 8)) * (tensor.numel() == ROWS)
    while high - low > 1:
        middle = (low + high) // 2
        if takes(middle):
            low = middle
        else:
            high = middle
    return list(range(small[0], low + 1))


def _in_turn(like: Tensor, number: int, values: list[int]) -> Tensor:
    """Labels overlap from batch to batch, so that each class meets the next one."""
    places = torch.randint(len(values), like.shape)
    if like.numel() == ROWS:
        places = (number * (ROWS - 1) + torch.randperm(ROWS)).view(like.shape) % len(values)
    return torch.tensor(values)[places].to(like)


def _normal(like: Tensor, number: int) -> Tensor:
    return torch.randn_like(like) * (1 + number % 3)


def _uniform(like: Tensor, number: int) -> Tensor:
    return torch.rand_like(like)


def _replaced(batch: Any, tensors: dict[int, Tensor]) -> Any:
    return tree_map(lambda leaf: tensors.get(id(leaf), leaf), batch)
