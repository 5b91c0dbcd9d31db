"""Emit a kernel's time loop around its nests, and compile it to PTX with LLVM."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache

import llvmlite.binding as llvm

from rnnbench.compiler.cuda.function import Nest
from rnnbench.compiler.cuda.kernel import Instruction, Kernel, Synchronization
from rnnbench.compiler.cuda.memory import BlockLocation, TensorLocation
from rnnbench.compiler.cuda.rolling import get_shared_offset, roll_loop
from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.dynamic_shapes import HISTORY
from rnnbench.compiler.frontend.sizes import Size, count_elements, estimate_elements, get_terms, make_variable
from rnnbench.compiler.lowering.ir import IRBuilder
from rnnbench.compiler.lowering.values import Buffer

STEP_COUNT, LAST_HISTORY, SCRATCH, SCRATCH_BYTES = "step_count", "last_history", "scratch", "scratch_bytes"
"""The keys of a kernel's parameters, beside size variables, buffers for tensors, and allocations for their offsets."""
WARP_SIZE = 32
MAX_PARAMETERS = 512
"""A kernel's parameters may take 4096 bytes."""
MIN_CAPABILITY, MIN_ASYNC_CAPABILITY = 75, 80
TRIPLE = "nvptx64-nvidia-cuda"
READ_THREAD_INDEX = 'call i32 asm sideeffect "mov.u32 $0, %tid.x;", "=r"()'
"""Opaque to LLVM, which would otherwise hoist every nest's addresses out of the time loop and spill registers."""
SYNCHRONOUS_COPY = """
define internal void @copy_async(ptr %target, ptr %source) alwaysinline nounwind {
%element = load float, ptr %source
store float %element, ptr %target
ret void
}"""
ASYNCHRONOUS_COPY = """
declare void @llvm.nvvm.cp.async.ca.shared.global.4(ptr addrspace(3), ptr addrspace(1))
define internal void @copy_async(ptr %target, ptr %source) alwaysinline nounwind {
%shared = addrspacecast ptr %target to ptr addrspace(3)
%global = addrspacecast ptr %source to ptr addrspace(1)
call void @llvm.nvvm.cp.async.ca.shared.global.4(ptr addrspace(3) %shared, ptr addrspace(1) %global)
ret void
}"""


class BlockBuilder(IRBuilder):
    """Emits the calls of a kernel's nests, for a GPU or for the host. A subclass sets `example` and `shared_memory`."""

    example: Size
    shared_memory: str

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(lanes=1)
        self.kernel = kernel
        self.parameters: dict[Hashable, str] = {}
        """The type of each of the kernel's parameters, in order."""

    def add_parameter(self, key: Hashable, ir_type: str) -> int:
        """Return the index of the parameter `key`."""
        self.parameters.setdefault(key, ir_type)
        if len(self.parameters) > MAX_PARAMETERS:
            raise Unsupported(f"its CUDA kernel needs more than the limit of {MAX_PARAMETERS} parameters")
        return list(self.parameters).index(key)

    def emit_call(self, nest: Nest, thread: str, iteration: Size, offsets: Mapping[Hashable, Size]) -> None:
        """Call `nest`. `offsets` replace those of some of its buffers in shared memory."""
        arguments = [f"i64 {thread}"]
        for key, (ir_type, _) in nest.arguments.items():
            if key in offsets:
                value = self.emit_address(self.shared_memory, "i8", offsets[key])
            elif key == HISTORY:
                value = self.emit_size(make_variable(HISTORY) + self._get_step(iteration))
            elif not isinstance(key, Buffer):
                value = self.load_argument(key, ir_type)
            elif isinstance(location := self.kernel.locations[key], TensorLocation):
                value = self._emit_tensor_address(location, iteration)
            else:
                value = self._emit_block_address(location, iteration)
            arguments.append(f"{ir_type} {value}")
        self.emit_statement(f"call void @nest{nest.index}({', '.join(arguments)})")

    def _get_step(self, iteration: Size) -> Size:
        return make_variable(STEP_COUNT) - 1 - iteration if self.kernel.is_reversed else iteration

    def _emit_tensor_address(self, location: TensorLocation, iteration: Size) -> str:
        step_count = make_variable(STEP_COUNT)
        if location.looks_ahead:
            operands = [("i64", self.emit_size(size)) for size in (iteration + 1, step_count - 1)]
            iteration = make_variable(self.emit_pure(self.format_call("i64", "smin.i64", *operands)))
        row: Size = 0 if location.scope == "batch" else self.example
        if location.scope == "step":
            row = row * (step_count + location.extra_rows) + self._get_step(iteration) + location.shift
        offset = make_variable(self.emit_pure(f"bitcast i64 {self.emit_size(row)} to i64")) * _get_max_bytes(
            location.key
        )
        return self.emit_address(self.load_argument(location.key, "ptr"), "i8", offset)

    def _emit_block_address(self, location: BlockLocation, iteration: Size) -> str:
        allocation, layout = location.allocation, self.kernel.static_layout
        if (offset := layout.offsets.get(allocation)) is None:  # its size, and so its memory space, varies by launch
            register = self.load_argument(allocation, "i64")
            is_shared = self.emit_pure(f"icmp slt i64 {register}, {layout.shared_limit}")
            base = self.emit_pure(f"select i1 {is_shared}, ptr {self.shared_memory}, ptr {self._emit_scratch_base()}")
            address = self.emit_address(base, "i8", make_variable(register))
        else:
            base = self.shared_memory if offset < layout.shared_limit else self._emit_scratch_base()
            address = self.emit_address(base, "i8", offset)
        if allocation.copy_count == 1:
            return address
        half = make_variable(self.emit_pure(f"and i64 {self.emit_size(iteration + location.half)}, 1"))
        return self.emit_address(address, "i8", half * _get_max_bytes(allocation.buffer))

    def _emit_scratch_base(self) -> str:
        """Return the address to which the offset of a spilled allocation is added."""
        offset = self.example * make_variable(SCRATCH_BYTES) - self.kernel.static_layout.shared_limit
        return self.emit_address(self.load_argument(SCRATCH, "ptr"), "i8", offset)

    def format_module(self, header: Iterable[str]) -> str:
        """Return the nests, and the emitted code as the body of the function that `header` opens."""
        declarations = self.declarations | self.kernel.code.declarations
        functions = [nest.format_function() for nest in self.kernel.nests]
        return "\n".join([*header, "step:", *self._scopes[0].lines, "ret void", "}", *functions, *declarations])


def _get_max_bytes(buffer: Buffer) -> Size:
    """Return the size of `buffer` at the last step."""
    terms = get_terms(count_elements(buffer.shape) * buffer.dtype.itemsize)
    total: Size = 0
    for names, coefficient in terms.items():
        total += coefficient * count_elements(
            make_variable(LAST_HISTORY if name == HISTORY else name) for name in names
        )
    return total


class DeviceModule(BlockBuilder):
    """The kernel `run`, for compute capability `capability` (80 for 8.0) and above."""

    def __init__(self, kernel: Kernel, capability: int) -> None:
        super().__init__(kernel)
        self._is_asynchronous = capability >= MIN_ASYNC_CAPABILITY
        block = self.emit_pure(self.format_call("i32", "nvvm.read.ptx.sreg.ctaid.x"))
        self.example = make_variable(self.emit_pure(f"zext i32 {block} to i64"))
        self.shared_memory = self.emit_pure("addrspacecast ptr addrspace(3) @shared_memory to ptr")
        self._emit_runs([kernel.prologue], 0)
        with self.open_loop(make_variable(STEP_COUNT)) as loop:
            for runs in roll_loop(kernel):
                self._emit_runs(runs, loop.index)
        self._emit_runs([kernel.epilogue], make_variable(STEP_COUNT))
        parameters = ", ".join(f"{ir_type} %p{index}" for index, ir_type in enumerate(self.parameters.values()))
        self.text = self.format_module(
            [
                f'target triple = "{TRIPLE}"',
                "@shared_memory = external addrspace(3) global [0 x i8], align 16",
                ASYNCHRONOUS_COPY if self._is_asynchronous else SYNCHRONOUS_COPY,
                f"define ptx_kernel void @run({parameters}) convergent nounwind {{",
            ]
        )

    def load_argument(self, key: Hashable, ir_type: str) -> str:
        return self.emit_pure(f"bitcast {ir_type} %p{self.add_parameter(key, ir_type)} to {ir_type}")

    def _emit_runs(self, runs: Sequence[Sequence[Instruction]], iteration: Size) -> None:
        """Emit `runs` as a loop around the first. They differ only in their offsets in shared memory."""
        first_thread = 0
        with self.open_loop(len(runs), may_unroll=False) as loop:
            for instructions in zip(*runs, strict=True):
                if nests := [nest for nest in instructions if isinstance(nest, Nest)]:
                    offsets = self._load_offsets(nests, loop.index)
                    self.emit_call(nests[0], self._emit_thread_index(first_thread), iteration, offsets)
                    first_thread += math.ceil(estimate_elements([nests[0].iteration_count]) / WARP_SIZE) * WARP_SIZE
                elif instructions[0] is Synchronization.BARRIER:
                    self.emit_statement(self.format_call("void", "nvvm.barrier0"))
                    first_thread = 0
                elif self._is_asynchronous:
                    self.emit_statement(self.format_call("void", "nvvm.cp.async.wait.all"))

    def _emit_thread_index(self, first_thread: int) -> str:
        """Count from `first_thread`. The nests of a level start on different warps, so small ones run concurrently."""
        thread_count = self.kernel.code.thread_count
        shifted = self.emit_pure(f"add i32 {self.emit_pinned(READ_THREAD_INDEX)}, {-first_thread % thread_count}")
        return self.emit_pure(f"zext i32 {self.emit_pure(f'urem i32 {shifted}, {thread_count}')} to i64")

    def _load_offsets(self, nests: Sequence[Nest], index: Size) -> dict[Hashable, Size]:
        """Return the offsets of `nests[index]` that differ among `nests`, by the key that the first nest has."""
        offsets: dict[Hashable, Size] = {}
        for keys in zip(*(nest.arguments for nest in nests), strict=True):
            if len(set(values := [get_shared_offset(self.kernel, key) for key in keys])) > 1:
                table, elements = f"@offsets{len(self.declarations)}", ", ".join(f"i32 {value}" for value in values)
                self.declarations[f"{table} = internal addrspace(4) constant [{len(values)} x i32] [{elements}]"] = None
                address = self.emit_pure(f"getelementptr i32, ptr addrspace(4) {table}, i64 {self.emit_size(index)}")
                offset = self.emit_pinned(f"load i32, ptr addrspace(4) {address}")
                offsets[keys[0]] = make_variable(self.emit_pure(f"zext i32 {offset} to i64"))
        return offsets

    def compile_ptx(self) -> str:
        return _compile_ptx(self.text, self._is_asynchronous, self.kernel.code.thread_count)


@lru_cache(maxsize=64)
def _compile_ptx(module_text: str, is_asynchronous: bool, thread_count: int) -> str:
    """The driver compiles PTX for any later GPU, so the target is the earliest that has the kernel's instructions."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    capability = MIN_ASYNC_CAPABILITY if is_asynchronous else MIN_CAPABILITY
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=f"sm_{capability}", features="+ptx70", opt=2)
    module = llvm.parse_assembly(module_text)
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    # Without launch bounds, a thread may get so many registers that the block cannot launch. LLVM's own syntax for them
    # differs between versions.
    bounds = f".maxntid {thread_count}, 1, 1\n.minnctapersm 1"
    return re.sub(r"\.entry run\([^)]*\)", rf"\g<0>\n{bounds}", machine.emit_assembly(module))
