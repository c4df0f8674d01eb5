"""MNIST (LeCun, Cortes and Burges), its writers (Yadav and Bottou) and Fashion-MNIST (Zalando)."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedpareto.core.seeds import generator
from fedpareto.data.downloads import fetch
from fedpareto.data.rows import Index

from .base import Access
from .images import overlay, standardised, ten_class_pool
from .pooled import Pool, pooled

TRAIN_ROWS = 60_000
URLS = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "fashion-mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/"
        "b2617bb6d3ffa2e429640350f613e3291e10b141/data/fashion/"
    ),
    "qmnist": (
        "https://raw.githubusercontent.com/facebookresearch/qmnist/"
        "c5d0468d749822b3dfc4fcb7110a1e94d541b1c1/"
    ),
}
_CHECKSUMS = {
    "mnist": {
        "train-images-idx3": "6bbc9ace898e44ae57da46a324031adb",
        "train-labels-idx1": "a25bea736e30d166cdddb491f175f624",
        "t10k-images-idx3": "2646ac647ad5339dbf082846283269ea",
        "t10k-labels-idx1": "27ae3e4e09519cfbb04c329615203637",
    },
    "fashion-mnist": {
        "train-images-idx3": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "train-labels-idx1": "9018921c3c673c538a1fc5bad174d6f9",
        "t10k-images-idx3": "8181f5470baa50b63fa0f6fddb340f0a",
        "t10k-labels-idx1": "15d484375f8d13e6eb1aabb0c3f46965",
    },
}


@pooled
def mnist(_: Access) -> Pool:
    images, labels = read_images("mnist")
    pool = ten_class_pool(standardised(images, TRAIN_ROWS), {"label": labels}, TRAIN_ROWS)
    return replace(pool, owners=_writers)


@pooled
def fashion_mnist(_: Access) -> Pool:
    images, labels = read_images("fashion-mnist")
    x = standardised(images, TRAIN_ROWS, by_pixel=True)
    return ten_class_pool(x, {"label": labels}, TRAIN_ROWS)


@pooled
def multi_mnist(_: Access) -> Pool:
    """Each digit with a partner from its own split, on a 36x36 canvas shrunk to 28x28."""
    images, labels = read_images("mnist")
    rng = generator("multi-mnist")
    tests = len(labels) - TRAIN_ROWS
    partners = np.r_[rng.permutation(TRAIN_ROWS), TRAIN_ROWS + rng.permutation(tests)]
    joined = torch.from_numpy(overlay(images, images[partners], canvas=(36, 36), offset=(6, 6)))
    small = torch.nn.functional.interpolate(joined[:, None], (28, 28), mode="bilinear")
    x = standardised(small[:, 0].numpy(), TRAIN_ROWS)
    return ten_class_pool(x, {"left": labels, "right": labels[partners]}, TRAIN_ROWS)


def read_images(name: str) -> tuple[NDArray[Any], Index]:
    train_x, train_y, test_x, test_y = (
        _idx(fetch(name, f"{URLS[name]}{stem}-ubyte.gz", md5), "u1")
        for stem, md5 in _CHECKSUMS[name].items()
    )
    return np.r_[train_x, test_x], np.r_[train_y, test_y].astype(np.int64)


def _writers() -> Index:
    url = f"{URLS['qmnist']}qmnist-train-labels-idx2-int.gz"
    return _idx(fetch("mnist", url, "1d43300e7f41ddcbf7fd006cbe865af9"), ">i4")[:, 2].astype(
        np.int64
    )


def _idx(content: bytes, dtype: str) -> NDArray[Any]:
    """Read the IDX format: the fourth byte counts the axes, whose sizes follow."""
    shape = np.frombuffer(content, ">i4", count=content[3], offset=4)
    return np.frombuffer(content, dtype, offset=4 + shape.nbytes).reshape(shape)
