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
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    seed, numpys, pythons = derive(*keys), np.random.get_state(legacy=False), random.getstate()
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpys)
            random.setstate(pythons)
