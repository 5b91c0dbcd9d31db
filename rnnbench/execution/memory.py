"""Read the process's memory limits, recognise allocation failures, and refuse oversized tensors."""

import errno
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PROCESS_CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
OUT_OF_MEMORY_PATTERN = re.compile(
    "allocate memory|not enough memory"  # torch's CPU allocator: on Linux and macOS, and on Windows
    "|bad_alloc|bad allocation"  # C++
    "|(CUDA|HIP|backend|error:) out of memory"  # the allocators and drivers of CUDA, ROCm and MPS
    "|Invalid buffer size|STATUS_ALLOC_FAILED"  # MPS, and cuBLAS and cuDNN
    # A tensor size beyond 64 bits. A scalar that overflows its dtype is not a memory error.
    "|calculation overflowed|numel: integer multiplication overflow|invalid size, possible overflow"
    "|argument '(size|repeats|pad)' failed to unpack .*Overflow"
)
PAGING_FILE_TOO_SMALL = 1455
"""A Windows error code."""
FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.randint),
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
}
MIN_WEIGHT_COPIES = 6
"""The copies of a weight in training: its value, its gradient, the best and latest values, and their serializations."""


def _iter_cgroup_limit_files() -> Iterator[Path]:
    """Yield the limit files of this process's cgroup and its ancestors. Slurm sets the limit on an ancestor."""
    try:
        lines = os.fsdecode(PROCESS_CGROUP_FILE.read_bytes()).splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        process_group = PurePosixPath(path.lstrip("/"))
        for group in (process_group, *process_group.parents):
            if not controllers:  # version 2
                yield CGROUP_ROOT / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes"


def get_memory_limit() -> int:
    """Return this process's memory limit in bytes. It ignores current usage, so that a check is deterministic."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):  # Linux and FreeBSD
        limits += [psutil.Process().rlimit(resource)[0] for resource in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    for file in _iter_cgroup_limit_files():
        with suppress(OSError, ValueError):  # not mounted here, or no limit
            limits.append(int(file.read_bytes()))
    return int(min(limit for limit in limits if limit > 0))


def get_free_memory() -> int:
    """Return the additional bytes that this process can currently allocate."""
    return int(min(psutil.virtual_memory().available, get_memory_limit() - psutil.Process().memory_info().rss))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. On most devices, only its message shows that."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) == PAGING_FILE_TOO_SMALL
    has_message = isinstance(error, RuntimeError | TypeError) and OUT_OF_MEMORY_PATTERN.search(str(error))
    return bool(has_message) or isinstance(error, MemoryError | torch.OutOfMemoryError)


class MemoryLimit(TorchFunctionMode):
    """Raises MemoryError if new tensors exceed `max_bytes`, at four bytes per element, in total or `per_tensor`.

    With memory overcommit, the allocation would succeed, and the process would be killed when it fills the tensor.
    """

    def __init__(self, max_bytes: float, per_tensor: bool = False) -> None:
        super().__init__()
        self.remaining_bytes, self.per_tensor = max_bytes, per_tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FACTORIES:
            shapes = (argument for argument in (*args, (kwargs or {}).get("size")) if isinstance(argument, Sequence))
            byte_count = 4 * math.prod(next(shapes, [argument for argument in args if isinstance(argument, int)]))
            if byte_count > self.remaining_bytes:
                raise MemoryError
            self.remaining_bytes -= 0 if self.per_tensor else byte_count
        return func(*args, **kwargs or {})
