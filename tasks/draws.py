"""Sampling functions that several tasks share."""

import torch
from torch import Tensor


def distinct(count: int, picks: int, among: int, generator: torch.Generator) -> Tensor:
    """Return (count, picks) integers below `among`, sampled without replacement within each row."""
    return torch.rand(count, among, generator=generator).topk(picks).indices


def too_few_keys(keys: int, length: int) -> str | None:
    return f"it exceeds task.keys={keys}; increase that option" if length > keys else None
