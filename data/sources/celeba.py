"""CelebA's 40 attributes (Liu, Luo, Wang and Tang, ICCV 2015), from the user's own copy."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from fedpareto.core.errors import DataError
from fedpareto.data.rows import Index, labelled_store
from fedpareto.objectives.kinds import classifier_spec

from .base import Access
from .pooled import Pool, pooled

SIDE = 64
TRAIN, TEST = "0", "2"
SKEWED_BY = 3  # skewed partitions go by the combinations of this many most balanced attributes


@pooled
def celeba(access: Access) -> Pool:
    """Images are read batch by batch. The official validation rows are left out."""
    root = access.file_of()
    attributes = _lines(root, "Anno", "list_attr_celeba.txt")
    splits = _lines(root, "Eval", "list_eval_partition.txt")
    folder = _find(root, "Img", "img_align_celeba")
    try:
        names = attributes[1]
        marks = {file: [int(mark) > 0 for mark in rest] for file, *rest in attributes[2:]}
        train, test = ([file for file, part in splits if part == side] for side in (TRAIN, TEST))
        files = train + test
        y = np.array([marks[file] for file in files])
        labels = dict(zip(names, y.T, strict=True))
    except (ValueError, LookupError) as error:
        raise DataError(f"The lists in {root} are not in CelebA's layout ({error!r}).") from error

    def decode(numbers: Tensor) -> Tensor:
        images = np.stack([_image(folder / files[int(number)]) for number in numbers])
        return torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1

    def identities() -> Index:
        by_file = {line[0]: line[-1] for line in _lines(root, "Anno", "identity_CelebA.txt")}
        return np.unique([by_file.get(file, "") for file in train], return_inverse=True)[1]

    balanced = np.argsort(abs(y.mean(0) - 0.5), kind="stable")[:SKEWED_BY]
    return Pool(
        replace(labelled_store(np.arange(len(files)), labels), decode=decode),
        [classifier_spec(name, ["no", "yes"]) for name in names],
        len(train),
        y[:, balanced] @ 2 ** np.arange(len(balanced)),
        identities,
    )


def _find(root: Path, subfolder: str, name: str) -> Path:
    """The official download has subfolders, and torchvision's has none."""
    for path in (root / subfolder / name, root / name):
        if path.exists():
            return path
    raise DataError(f"CelebA's {name} is missing: put it in {root / subfolder} or in {root}.")


def _lines(root: Path, subfolder: str, name: str) -> list[list[str]]:
    text = _find(root, subfolder, name).read_text(encoding="utf-8-sig", errors="replace")
    return [line.split() for line in text.splitlines() if line.strip()]


def _image(path: Path) -> NDArray[np.uint8]:
    try:
        with Image.open(path) as image:
            square = ImageOps.fit(image.convert("RGB"), (SIDE, SIDE), Image.Resampling.BILINEAR)
            return np.asarray(square)
    except OSError as error:
        raise DataError(f"Cannot read the image {path}: {error}") from error
