"""Randomness as a pure function of the run's seed and a purpose."""

import hashlib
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
    """Seed torch's global generators for a block, and leave the caller's as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(derive(*keys))
        if devices:
            torch.cuda.manual_seed_all(derive(*keys))
        yield
