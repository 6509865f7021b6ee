"""Derives seeds, and seeds every generator."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Hashes `parts` into a seed, from which neither they nor any other seed can be worked out."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6], "big")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


@contextmanager
def reseeding_ignored() -> Iterator[None]:
    """For a suite's generator that sets a seed of its own, and so would give every call the same inputs."""
    stock = torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all
    torch.manual_seed = torch.cuda.manual_seed = torch.cuda.manual_seed_all = lambda seed: torch.default_generator  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all = stock


def next_host_numbers() -> tuple[float, float]:
    """From Python's and numpy's generators. After a seed, they show whether anything has drawn from those since."""
    return random.random(), np.random.random()
