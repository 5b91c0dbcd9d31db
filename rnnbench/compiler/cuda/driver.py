"""Load and launch PTX through the CUDA driver's C API, which needs neither the toolkit nor a Python package."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

import numpy as np
import torch

from rnnbench.compiler.cuda.codegen import DeviceModule
from rnnbench.compiler.cuda.kernel import Kernel
from rnnbench.compiler.errors import Unsupported

# From cuda.h
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CUDA_ERROR_OUT_OF_MEMORY = 2


@cache
def _load_library() -> ctypes.CDLL:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise Unsupported(f"the CUDA driver's library {name} cannot be loaded ({error})") from None


def _call_driver(name: str, *arguments: Any) -> None:
    library = _load_library()
    if status := getattr(library, name)(*arguments):
        library.cuGetErrorString(status, byref(description := c_char_p()))
        error_class = torch.OutOfMemoryError if status == CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error_class(f"{name} failed with CUDA error {status}: {(description.value or b'unknown').decode()}")


def _get_device(device_index: int) -> c_int:
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGet", byref(device := c_int()), device_index)
    return device


def query_shared_limit(device_index: int) -> int:
    """Return the most bytes of shared memory that one block can have."""
    attribute = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    _call_driver("cuDeviceGetAttribute", byref(limit := c_int()), attribute, _get_device(device_index))
    return limit.value


@cache
def _get_primary_context(device_index: int) -> c_void_p:
    _call_driver("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), _get_device(device_index))
    return context


@contextmanager
def _use_device(device_index: int) -> Iterator[None]:
    """Context manager that makes PyTorch's context current. Autograd's threads may have none, or another device's."""
    _call_driver("cuCtxPushCurrent_v2", _get_primary_context(device_index))
    try:
        yield
    finally:
        _call_driver("cuCtxPopCurrent_v2", byref(c_void_p()))


@cache
def _load_function(ptx: str, device_index: int, shared_limit: int) -> c_void_p:
    """Equal kernels share a module, which stays loaded: a queued launch may still use it."""
    with _use_device(device_index):
        _call_driver("cuModuleLoadData", byref(module := c_void_p()), ptx.encode())
        _call_driver("cuModuleGetFunction", byref(function := c_void_p()), module, b"run")
        _call_driver("cuFuncSetAttribute", function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_limit)
    return function


class DeviceKernel:
    def __init__(self, kernel: Kernel, device_index: int, capability: int) -> None:
        module = DeviceModule(kernel, capability)
        self.kernel, self.parameters, self._device_index = kernel, list(module.parameters), device_index
        self._function = _load_function(module.compile_ptx(), device_index, kernel.static_layout.shared_limit)

    def launch(self, arguments: Sequence[int], block_count: int, step_count: int, shared_bytes: int) -> None:
        """Queue the kernel on PyTorch's current stream."""
        values = np.array(arguments, dtype=np.int64)
        pointers = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.int64)
        stream = c_void_p(torch.cuda.current_stream(self._device_index).cuda_stream)
        dimensions = map(c_uint, (block_count, 1, 1, self.kernel.code.thread_count, 1, 1, shared_bytes))
        with _use_device(self._device_index):
            _call_driver("cuLaunchKernel", self._function, *dimensions, stream, c_void_p(pointers.ctypes.data), None)
