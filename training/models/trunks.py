"""Small trunks. Each function returns the trunk and the width of its output."""

import math
from collections.abc import Sequence

from torch import nn

MIN_SIDE = 16


def dense(
    shape: Sequence[int], hidden: Sequence[int], activation: type[nn.Module] = nn.ReLU
) -> tuple[nn.Module, int]:
    layers: list[nn.Module] = [nn.Flatten()]
    width = math.prod(shape)
    for units in hidden:
        layers += [nn.Linear(width, units), activation()]
        width = units
    return nn.Sequential(*layers), width


def lenet(shape: Sequence[int]) -> tuple[nn.Module, int]:
    return _convolutional(shape, channels=(10, 20), padding=0, hidden=50)


def cnn(shape: Sequence[int]) -> tuple[nn.Module, int]:
    return _convolutional(shape, channels=(32, 64), padding=2, hidden=1024)


def _convolutional(
    shape: Sequence[int], channels: Sequence[int], padding: int, hidden: int
) -> tuple[nn.Module, int]:
    depth, *sides = shape
    layers: list[nn.Module] = []
    for out in channels:
        layers += [nn.Conv2d(depth, out, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()]
        depth, sides = out, [(side + 2 * padding - 4) // 2 for side in sides]
    layers += [nn.Flatten(), nn.Linear(depth * math.prod(sides), hidden), nn.ReLU()]
    return nn.Sequential(*layers), hidden
