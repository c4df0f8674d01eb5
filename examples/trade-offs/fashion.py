"""Two problems on Fashion-MNIST at 14×14 pixels, for scales.toml and clients.toml."""

import functools

import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fedpareto import Objective
from fedpareto.data.sources.mnist import TRAIN_ROWS, read_images

GARMENTS = {"t-shirts": 0, "pullovers": 2, "shirts": 6}
SHOP_ROWS = 2000


@functools.cache
def images():
    """Return the pixels, centred on the training rows' mean, and the garments' classes."""
    pixels, classes = read_images("fashion-mnist")
    small = F.avg_pool2d(torch.tensor(pixels)[:, None].float() / 255, 2).flatten(1)
    return small - small[:TRAIN_ROWS].mean(0), torch.tensor(classes)


def shop(name):
    """Each of four shops has its own training, validation and test rows, of every garment."""
    x, y = images()
    number = int(name.removeprefix("client-"))
    own = torch.arange(number, TRAIN_ROWS, 4)
    test = torch.arange(TRAIN_ROWS + number, len(y), 4)
    sides = own[:SHOP_ROWS], own[-SHOP_ROWS // 2 :], test
    return tuple(TensorDataset(x[rows], y[rows]) for rows in sides)


def specialist(name):
    """Each of three clients has only one garment, which is its class."""
    x, y = images()
    rows = (y == GARMENTS[name]).nonzero()[:, 0]
    own, test = rows[rows < TRAIN_ROWS], rows[rows >= TRAIN_ROWS]
    label = list(GARMENTS).index(name)
    sides = own[:-1000], own[-1000:], test
    return tuple(TensorDataset(x[side], torch.full((len(side),), label)) for side in sides)


def naming(classes):
    return Objective(
        loss=lambda output, batch: F.cross_entropy(output["garment"], batch[1]),
        metrics={"accuracy": accuracy},
        outputs=classes,
    )


def accuracy(output, batch):
    return (output["garment"].argmax(1) == batch[1]).float().mean()


one_of_ten = naming(10)
one_of_three = naming(3)
pixels = Objective(lambda output, batch: F.mse_loss(output["pixels"], batch[0]), outputs=14 * 14)
