"""Compile IR to machine code for the host CPU, with llvmlite."""

import ctypes
import os
from functools import cache, lru_cache
from threading import Lock
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from rnnbench.compiler.errors import Unsupported

_lock = Lock()
if hasattr(os, "register_at_fork"):  # a child process must not inherit the lock while another thread holds it
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _get_cpu_features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


@cache
def count_accumulators(lanes: int) -> int:
    """Return how many vectors of `lanes` floats a matrix product can keep in registers, beside its operands."""
    features = _get_cpu_features()
    if features.get("avx512f"):
        return 16 if lanes <= 16 else 24 * 16 // lanes
    register_count, width = (16, 8 if features.get("avx") else 4) if features.get("sse2") else (32, 4)
    return min(16, max(2, 3 * register_count // 4 // max(1, lanes // width)))


class Kernel:
    """A function `run(table, rows)`. It releases the GIL, so several threads can call it at once."""

    def __init__(self, module_text: str) -> None:
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise Unsupported(f"this system does not allow executable memory ({error.strerror})") from None
        features = _get_cpu_features().flatten()
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
        )
        module = llvm.parse_assembly(module_text)
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self.function = signature(self._engine.get_function_address("run"))

    def __call__(self, table: np.ndarray) -> None:
        """`table` is contiguous int64, (rows, columns), with at least one row."""
        self.function(table.ctypes.data, len(table))


_build_cached_kernel = lru_cache(maxsize=64)(Kernel)


def compile_module(module_text: str) -> Kernel:
    """Return the kernel of `module_text`. Equal steps, such as those of two layers, share one."""
    with _lock:
        return _build_cached_kernel(module_text)
