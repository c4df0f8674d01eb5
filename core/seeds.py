"""Randomness as a pure function of the run's seed and a purpose."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*keys: int | str) -> int:
    """Hash the keys to a 63-bit seed that is the same in every process."""
    digest = hashlib.blake2b(ascii(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(*keys: int | str) -> np.random.Generator:
    """Return the random stream that belongs to the keys."""
    return np.random.Generator(np.random.PCG64(derive(*keys)))


@contextmanager
def torch_seeded(*keys: int | str) -> Iterator[None]:
    """Seed the global generators of torch, numpy and Python for a block, and then restore them."""
    with restoring_generators():
        seed_generators(*keys)
        yield


def seed_generators(*keys: int | str) -> None:
    """Seed the global generators of torch, numpy and Python."""
    seed = derive(*keys)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Leave the global generators as they were before a block."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    numpys = np.random.get_state(legacy=False)
    pythons = random.getstate()
    with torch.random.fork_rng(devices):
        try:
            yield
        finally:
            np.random.set_state(numpys)
            random.setstate(pythons)
