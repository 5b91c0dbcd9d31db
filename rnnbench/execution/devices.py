"""The device, and the process-wide settings of torch that a trial runs under."""

import ctypes
import os
import platform
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import RLock
from typing import Any

import numpy as np
import torch

from rnnbench.compiler.torch_internals import EXTENSION_PATH

OMP_PAUSE_SOFT = 1
_settings_lock = RLock()


def is_device_available(device_type: str, worker_index: int = 0) -> bool:
    """Return whether `device_type` works. A CUDA kernel is launched, since torch also counts unsupported GPUs."""
    if device_type != "cuda":
        return torch.backends.mps.is_available() if device_type == "mps" else True
    try:
        return (
            torch.cuda.is_available()
            and torch.ones(2, device=get_worker_device(device_type, worker_index)).sum().item() == 2
        )
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError):
        return False


def get_worker_device(device_type: str, worker_index: int = 0) -> torch.device:
    """Return the device of worker `worker_index`. GPUs are assigned round-robin."""
    return (
        torch.device("cuda", worker_index % max(1, torch.cuda.device_count()))
        if device_type == "cuda"
        else torch.device(device_type)
    )


@cache
def disable_malloc_trimming() -> None:
    """glibc returns large blocks to the system immediately, and faulting them in again can double a step's time."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 512 * 2**20)


@cache
def _load_torch_library() -> ctypes.CDLL:
    """Return a handle whose symbols include those of the OpenMP runtime that torch is linked with."""
    return ctypes.CDLL(EXTENSION_PATH)


def set_thread_count(thread_count: int) -> None:
    """Set torch's intra-op thread count. Call it under `use_torch_settings`.

    Denormal flushing is a per-thread flag, which a GNU OpenMP worker inherits once, when it is created. So the workers
    are shut down around multi-threaded work, and the next parallel region creates them with the current flag.
    Single-threaded work leaves them alone: in a forked child they do not exist, and waiting for them would deadlock.
    """
    pause = getattr(_load_torch_library(), "omp_pause_resource_all", None)  # OpenMP 5.0
    if pause and max(thread_count, torch.get_num_threads()) > 1:
        pause(OMP_PAUSE_SOFT)
    torch.set_num_threads(thread_count)


@contextmanager
def _use_ieee_float32() -> Iterator[None]:
    """Context manager that disables TF32 and bfloat16 for float32 operators. By default only cuDNN uses TF32."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn  # their per-operator attributes have no type stubs
    operators: list[Any] = [torch.backends.cuda.matmul, cudnn.rnn, cudnn.conv, mkldnn.matmul, mkldnn.rnn, mkldnn.conv]
    previous_precisions = [operator.fp32_precision for operator in operators]

    def set_precisions(precisions: list[str]) -> None:
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision

    # torch also has two legacy flags. Reading one raises RuntimeError if the per-operator precisions contradict it.
    allow_tf32 = True
    with suppress(RuntimeError):
        allow_tf32 = cudnn.allow_tf32
    cudnn.allow_tf32 = False
    set_precisions(["ieee"] * len(operators))
    matmul_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        cudnn.allow_tf32 = allow_tf32
        torch.set_float32_matmul_precision(matmul_precision)
        set_precisions(previous_precisions)


@contextmanager
def fork_global_generators() -> Iterator[None]:
    """Context manager that restores the global random states of torch, NumPy and `random` on exit."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def use_torch_settings() -> Iterator[None]:
    """Context manager for one thread, IEEE float32 and flushed denormals. It holds a process-wide lock.

    On exit it restores those settings, and the global random states of torch, NumPy and `random`.
    """
    disable_malloc_trimming()
    with _settings_lock, fork_global_generators(), _use_ieee_float32(), torch.enable_grad():
        thread_count, was_flushing = torch.get_num_threads(), sys.float_info.min / 2 == 0
        torch.set_num_threads(1)
        # Sharp attention weights and vanishing gradients underflow, and CPUs are many times slower on denormals.
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            set_thread_count(1)
            torch.set_flush_denormal(was_flushing)
            torch.set_num_threads(thread_count)
