"""A builder of LLVM IR text. Each pure instruction is emitted once, in the outermost loop that it depends on."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from rnnbench.compiler.frontend.sizes import Size, get_terms, make_variable

REGISTER = re.compile(r"%v\d+")
LoopBody = Callable[[list[Size], list[str]], list[str] | None]
"""(index, loop-carried registers) -> their values for the next iteration."""


@dataclass
class Scope:
    """The body of the function, of a loop or of a branch."""

    block: str
    """The label of its current basic block."""
    conditional: bool = False
    lines: list[str] = field(default_factory=list)
    registers: dict[str, str] = field(default_factory=dict)
    """The register that holds each pure instruction's result."""


@dataclass
class Loop:
    index: Size
    carried: list[str]
    """The loop-carried registers. The body assigns their next values, and after the loop they hold the results."""


class IRBuilder(ABC):
    """Builds one function on vectors of `lanes` elements. A subclass defines how it receives its arguments."""

    has_libm = True
    """Whether the target links the C math library, which LLVM calls for `sin`, `frem` and the like."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.accesses: dict[Hashable, dict[int, set[Size]]] = {}
        """For each buffer, the offsets that each loop nest reads or writes."""
        self.declarations: dict[str, None] = {}
        self._scopes = [Scope("step")]
        self._depths: dict[str, int] = {}
        self._counter, self._nest_index = count(), 0

    @abstractmethod
    def load_argument(self, key: Hashable, ir_type: str) -> str:
        """Return the register that holds this step's address of the buffer `key`, or value of the variable `key`."""

    def get_alignment(self, itemsize: int) -> int:
        """Return the alignment, in bytes, of a buffer whose elements have `itemsize` bytes."""
        return 1

    def record_store(self, buffer: Hashable, overwrites: bool = False) -> None:  # noqa: B027
        """Hook for a back end that reorders nests: this one stores to `buffer`, and `overwrites` an earlier nest."""

    def _allocate_register(self, depth: int) -> str:
        register = f"%v{next(self._counter)}"
        self._depths[register] = depth
        return register

    def _find_depth(self, instruction: str, guarded: bool) -> int:
        depths = [self._depths[register] for register in REGISTER.findall(instruction)]
        if guarded:
            depths += [depth for depth, scope in enumerate(self._scopes) if scope.conditional]
        return max(depths, default=0)

    def emit_pure(self, instruction: str, guarded: bool = False) -> str:
        """Return the register of `instruction`, which is hoisted and shared. If `guarded`, it stays in its branch."""
        for scope in self._scopes:
            if instruction in scope.registers:
                return scope.registers[instruction]
        depth = self._find_depth(instruction, guarded)
        register = self._scopes[depth].registers[instruction] = self._allocate_register(depth)
        self._scopes[depth].lines.append(f"{register} = {instruction}")
        return register

    def emit_pinned(self, instruction: str) -> str:
        """Return the register of `instruction`, which is neither hoisted nor shared."""
        register = self._allocate_register(len(self._scopes) - 1)
        self.emit_statement(f"{register} = {instruction}")
        return register

    def emit_statement(self, statement: str) -> None:
        self._scopes[-1].lines.append(statement)

    def format_call(self, return_type: str, intrinsic: str, *arguments: tuple[str, str]) -> str:
        """Declare `intrinsic`, and return the text of a call. Each of `arguments` is a type and a value."""
        argument_types = ", ".join(ir_type for ir_type, _ in arguments)
        self.declarations[f"declare {return_type} @llvm.{intrinsic}({argument_types})"] = None
        return f"call {return_type} @llvm.{intrinsic}({', '.join(map(' '.join, arguments))})"

    def set_flag(self, flag: Hashable, condition: str) -> None:
        """Set a byte of the buffer `flag` for each lane in which `condition` holds."""
        mask_type, flag_type = f"<{self.lanes} x i1>", f"<{self.lanes} x i8>"
        address, flags = self.load_argument(flag, "ptr"), self.emit_pure(f"zext {mask_type} {condition} to {flag_type}")
        depth = self._find_depth(flags, guarded=True)
        old, new = self._allocate_register(depth), self._allocate_register(depth)
        self._scopes[depth].lines += [
            f"{old} = load {flag_type}, ptr {address}, align 1",
            f"{new} = or {flag_type} {old}, {flags}",
            f"store {flag_type} {new}, ptr {address}, align 1",
        ]

    def _emit_terms(self, size: Size) -> list[str]:
        """Return the terms of `size` as integers: the outermost loop's first, and the constant last."""
        terms = []
        for names, coefficient in get_terms(size).items():
            factors = [name if name.startswith("%") else self.load_argument(name, "i64") for name in names]
            term = str(coefficient)
            for factor in sorted(factors, key=self._depths.__getitem__):
                term = factor if term == "1" else self.emit_pure(f"mul nsw i64 {term}, {factor}")
            terms.append(term)
        return sorted(terms, key=lambda term: self._depths.get(term, len(self._scopes)))

    def emit_size(self, size: Size) -> str:
        total, *terms = self._emit_terms(size)
        for term in terms:
            total = self.emit_pure(f"add nsw i64 {total}, {term}")
        return total

    def emit_quotient(self, size: Size, divisor: int) -> Size:
        return make_variable(self.emit_pure(f"udiv i64 {self.emit_size(size)}, {divisor}"))

    def emit_address(self, base: str, ir_type: str, offset: Size) -> str:
        for term in self._emit_terms(offset):
            base = base if term == "0" else self.emit_pure(f"getelementptr {ir_type}, ptr {base}, i64 {term}")
        return base

    def emit_element_address(self, buffer: Hashable, ir_type: str, offset: Size) -> str:
        self.accesses.setdefault(buffer, {}).setdefault(self._nest_index, set()).add(offset)
        return self.emit_address(self.load_argument(buffer, "ptr"), ir_type, offset)

    def may_overwrite(self, old: Hashable, new: Hashable) -> bool:
        """Return whether the buffer `new` can alias `old`: no element of `old` is read after its address is written."""
        reads, writes = self.accesses.get(old, {}), self.accesses[new]
        last_read, first_write = max(reads, default=-1), min(writes)
        if last_read != first_write:
            return last_read < first_write
        return reads[last_read] <= writes[first_write] and len(writes[first_write]) == 1

    def begin_nest(self) -> None:
        """Start a loop nest. It reuses no value of an earlier one, which would raise the register pressure."""
        self._nest_index += 1
        self._scopes[0].registers.clear()

    @contextmanager
    def open_loop(
        self, trip_count: Size, ir_type: str = "", initial: Sequence[str] = (), may_unroll: bool = True
    ) -> Iterator[Loop]:
        """Emit a serial loop around the block. `initial` are its carried registers' first values, of `ir_type`."""
        if not may_unroll:
            self.declarations['!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'] = None
        if trip_count == 1:
            yield Loop(0, list(initial))
            return
        label, end = f"loop{next(self._counter)}", self.emit_size(trip_count)
        outer, depth = self._scopes[-1], len(self._scopes)
        index, carried = self._allocate_register(depth), [self._allocate_register(depth) for _ in initial]
        self._scopes.append(body := Scope(f"{label}.body"))
        yield (loop := Loop(make_variable(index), list(carried)))
        self._scopes.pop()
        phis = [("i64", index, "0", f"%{label}.next")]
        phis += [(ir_type, *registers) for registers in zip(carried, initial, loop.carried, strict=True)]
        outer.lines += [
            f"br label %{label}",
            f"{label}:",
            *(
                f"{register} = phi {phi_type} [{first_value}, %{outer.block}], [{next_value}, %{body.block}]"
                for phi_type, register, first_value, next_value in phis
            ),
            f"%{label}.more = icmp slt i64 {index}, {end}",
            f"br i1 %{label}.more, label %{label}.body, label %{label}.end",
            f"{label}.body:",
            *body.lines,
            f"%{label}.next = add nuw nsw i64 {index}, 1",
            f"br label %{label}" + ("" if may_unroll else ", !llvm.loop !0"),
            f"{label}.end:",
        ]
        outer.block, loop.carried = f"{label}.end", carried
        self._depths |= dict.fromkeys(carried, depth - 1)

    def emit_loops(
        self, shape: Sequence[Size], body: LoopBody, ir_type: str = "", initial: Sequence[str] = ()
    ) -> list[str]:
        """Emit a serial loop for each axis of `shape` around `body`, and return the last carried values."""

        def emit_axis(index: list[Size], carried: list[str]) -> list[str]:
            if len(index) == len(shape):
                return body(index, carried) or []
            with self.open_loop(shape[len(index)], ir_type, carried) as loop:
                loop.carried = emit_axis([*index, loop.index], loop.carried)
            return loop.carried

        return emit_axis([], list(initial))

    def emit_branch(
        self, condition: str, ir_type: str | None, if_true: Callable[[], str | None], if_false: Callable[[], str | None]
    ) -> str:
        """Emit a branch on the scalar `condition`. Return the taken arm's value, if the arms have an `ir_type`."""
        label, outer, incoming = f"if{next(self._counter)}", self._scopes[-1], []
        lines = [f"br i1 {condition}, label %{label}.true, label %{label}.false"]
        for name, emit_arm in ((f"{label}.true", if_true), (f"{label}.false", if_false)):
            self._scopes.append(scope := Scope(name, conditional=True))
            value = emit_arm()
            self._scopes.pop()
            lines += [f"{name}:", *scope.lines, f"br label %{label}.end"]
            incoming.append(f"[{value}, %{scope.block}]")
        outer.lines += [*lines, f"{label}.end:"]
        outer.block = f"{label}.end"
        return self.emit_pinned(f"phi {ir_type} {', '.join(incoming)}") if ir_type else ""
