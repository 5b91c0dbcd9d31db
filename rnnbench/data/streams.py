"""Keyed randomness: every generator is derived from a key such as (seed, "train", step), so no RNG state is stored."""

import random
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=7).digest())


def stream(*key: int | str) -> torch.Generator:
    """Return a CPU generator seeded from `key`, so that every device gets the same examples."""
    return torch.Generator().manual_seed(derive_seed(*key))


def gumbel(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Return Gumbel noise of `shape`. The argmax of logits plus this noise is a sample from their softmax."""
    return -torch.log(-torch.log(torch.rand(shape, generator=generator).clamp(min=1e-20)))


def seed_global_generators(device: torch.device, *key: int | str) -> None:
    """Seed the global generators of torch, NumPy and `random`, which initialisers, dropout and plug-ins draw from."""
    seed = derive_seed("global", *key)
    # torch.manual_seed visits every backend, which costs a small model a tenth of its update.
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
    # torch and NumPy both use MT19937 with a 32-bit seed, so the same bits would correlate their draws.
    np.random.seed(seed >> 24)
    random.seed(seed)
