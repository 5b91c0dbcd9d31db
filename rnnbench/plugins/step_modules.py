"""Adapt a step module, an `nn.Module` with `forward(x, state)`, to a `Cell`. Specs and `RNN` share this adapter."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rnnbench.cell import Cell
from rnnbench.compiler.torch_internals import is_being_traced, is_transform_active, suspend_saved_tensor_hooks
from rnnbench.errors import InputError
from rnnbench.execution.attributes import preserve_attributes, snapshot_side_effects
from rnnbench.execution.devices import fork_global_generators
from rnnbench.execution.recording import record_step
from rnnbench.plugins.user_code import call_user_code
from rnnbench.states import list_leaves, map_tensors, refill, reorder_keys, strip_values, tensors_in

Returns = Literal["state", "output_and_state"]
STATE_METHODS = ("initial_state", "init_state", "init_hidden", "zero_state")
SIZE_ATTRIBUTES = ("state_size", "hidden_size", "hidden_dim", "hidden", "units", "num_units")
TORCH_CELL_STEPS = (nn.RNNCell.forward, nn.GRUCell.forward, nn.LSTMCell.forward)
PROBE_BATCH_SIZE = 7
"""Larger than a state's tensor count, so that a module cannot unpack one tensor as if it were a tuple."""


class Convention(NamedTuple):
    returns: Returns
    outputs: int
    start: Literal["method", "zeros", "flagged", "none"]
    """The initial state: a method's result; zeros; a `FlaggedState`; or None, if the state changes its layout."""
    method: str = ""
    structure: Any = None
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shape of each tensor of `structure`, without the batch axis."""
    zeros_replace_none: bool = False
    """Whether `start` rests on the observation that the module treats None as zeros."""


class FlaggedState(NamedTuple):
    """The state of a module that builds its own initial state, other than zeros, when it receives None."""

    inner: Any
    has_started: Tensor
    """(batch, 1), which is 0 where the module must receive None in place of `inner`."""


def describe_layout(state: Any) -> list[Any]:
    """Return the leaves of `state`, with each tensor as its shape."""
    return [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in list_leaves(state)]


def select_rows(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    """Return the state whose rows are those of `if_true` where the (batch,) `condition` holds, else of `if_false`."""
    pairs = zip(tensors_in(reorder_keys(if_true, if_false)), tensors_in(if_false), strict=True)
    rows = (torch.where(condition.view(-1, *[1] * (second.dim() - 1)), first, second) for first, second in pairs)
    return refill(if_false, rows)


def is_symbolic_context() -> bool:
    """Return whether a transform, a tracer or a dispatch mode is active, whose tensors may have no plain values."""
    is_jit_tracing: bool = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_transform_active() or is_being_traced() or is_jit_tracing or torch.compiler.is_exporting()


@contextmanager
def isolate_module(module: nn.Module) -> Iterator[None]:
    """Context manager that undoes the side effects of calling `module`, unless that initializes a lazy module."""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        yield
        return
    with fork_global_generators(), preserve_attributes(module), suspend_saved_tensor_hooks():
        yield


class StepModuleCell(Cell):
    """`module` as a cell. `x` is an example of one step's input, and `keywords` go to each call of `module`.

    `example_state` gives the state's layout to a module that neither accepts None nor builds its own state.
    """

    def __init__(
        self,
        module: nn.Module,
        x: Tensor,
        returns: Returns | None = None,
        example_state: Any = None,
        keywords: Mapping[str, Any] = {},
    ) -> None:
        super().__init__(outputs=0)
        self.module, self.keywords = module, keywords
        self.exact_gradients = getattr(module, "exact_gradients", True)
        self.dtype_reference: Tensor
        """An empty buffer, which follows `to()` even if the module has no parameter."""
        self.register_buffer("dtype_reference", torch.empty(0, dtype=x.dtype, device=x.device), persistent=False)
        probe_input = torch.arange(PROBE_BATCH_SIZE * x.shape[-1]).cos().abs().view(PROBE_BATCH_SIZE, x.shape[-1])
        self._probe_input = probe_input.to(x.device, x.dtype)
        self.convention = self._infer_convention(self._probe_input, returns, example_state)
        self.outputs = self.convention.outputs

    def initial_state(self, batch: int, length: int, generator: torch.Generator) -> Any:
        if self.convention.start == "method":
            return self._call_state_method(self.convention.method, batch)
        if self.convention.start == "none":
            return None
        zeros = self._build_zeros(self.convention, batch)
        return (
            zeros if self.convention.start == "zeros" else FlaggedState(zeros, self.dtype_reference.new_zeros(batch, 1))
        )

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        returns = self.convention.returns
        if self.convention.start != "flagged":
            return self._call_module(x, state, returns)
        continued, started = self._call_module(x, state.inner, returns), self._call_module(x, None, returns)
        output, inner = select_rows(state.has_started[:, 0] > 0.5, continued, started)
        return output, FlaggedState(inner, torch.ones_like(state.has_started))

    def wrap_state(self, state: Any, batch_size: int) -> Any:
        """Return the cell's state for the module's `state`."""
        is_flagged = self.convention.start == "flagged"
        return FlaggedState(state, self.dtype_reference.new_ones(batch_size, 1)) if is_flagged else state

    def unwrap_state(self, state: Any) -> Any:
        return state.inner if isinstance(state, FlaggedState) else state

    @torch.no_grad()
    def treats_none_as_zeros(self, is_pure: bool) -> bool:
        """Return whether the module gives equal results from None and from zeros. `is_pure` skips its isolation."""
        x, results = self._probe_input, []
        for state in (None, self._build_zeros(self.convention, len(x))):
            with nullcontext() if is_pure else isolate_module(self.module):
                results.append(self._call_module(x, state, self.convention.returns))
        return _are_equal(*results)

    def _call_module(self, x: Tensor, state: Any, returns: Returns) -> tuple[Tensor, Any]:
        result = call_user_code(self.module, x, state, **self.keywords)
        if returns == "state":
            return tensors_in(result)[0], result
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(f"{type(self.module).__name__}.forward did not return a pair of an output and a state")
        return result[0], result[1]

    def _call_state_method(self, name: str, batch_size: int) -> Any:
        method, reference = getattr(self.module, name), self.dtype_reference
        parameters = inspect.signature(method).parameters
        keywords = {key: getattr(reference, key) for key in ("device", "dtype") if key in parameters}
        state = call_user_code(method, batch_size, **keywords)
        return map_tensors(lambda tensor: tensor.to(reference.device, self._get_dtype(tensor)), state)

    def _get_dtype(self, tensor: Tensor) -> torch.dtype:
        dtype = self.dtype_reference.dtype
        return dtype if tensor.is_floating_point() else dtype.to_complex() if tensor.is_complex() else tensor.dtype

    def _build_zeros(self, convention: Convention, batch_size: int) -> Any:
        pairs = zip(tensors_in(convention.structure), convention.shapes, strict=True)
        zeros = (
            self.dtype_reference.new_zeros(batch_size, *shape, dtype=self._get_dtype(tensor)) for tensor, shape in pairs
        )
        return refill(convention.structure, zeros)

    def _iter_initial_states(self, example_state: Any) -> Iterator[dict[str, Callable[[int], Any]]]:
        """Yield groups of candidates, most reliable first. Each is a label, and a function of the batch size."""
        for name in STATE_METHODS:
            if callable(getattr(self.module, name, None)):
                yield {name: lambda batch_size, name=name: self._call_state_method(name, batch_size)}  # type: ignore[misc]
        yield {"None": lambda batch_size: None}

        def make_builder(state: Any) -> Callable[[int], Any]:
            return lambda batch_size: map_tensors(lambda tensor: tensor.new_zeros(batch_size, *tensor.shape[1:]), state)

        if example_state is not None:
            yield {"the given state": make_builder(example_state)}
        sizes = [getattr(self.module, name, None) for name in SIZE_ATTRIBUTES]
        weights = [weight for weight in self.module.parameters() if not nn.parameter.is_lazy(weight)]
        sizes += sorted({size for weight in weights for size in weight.shape} - {1})
        for size in dict.fromkeys(size for size in sizes if type(size) is int):
            row = self.dtype_reference.new_zeros(1, size)
            states = {"a tensor": row, "a pair": (row,) * 2, "a triple": (row,) * 3, "a tuple of one": (row,)}
            yield {f"{label} of width {size}": make_builder(state) for label, state in states.items()}

    def _try_convention(self, x: Tensor, state: Any, returns: Returns) -> Convention:
        """Return the convention with zeros as its start. Raise an exception unless two steps from `state` work."""
        output, first = self._call_module(x, state, returns)
        next_output, second = self._call_module(x, first, returns)
        if output.dim() != 2 or len(output) != len(x) or next_output.shape != output.shape:
            raise ValueError(f"its output has the shape {tuple(output.shape)}, not (batch, features)")
        if len({len(list_leaves(part)) for part in (first, second, first if state is None else state)}) > 1:
            raise ValueError("it returns a state of another structure than it receives")
        shapes = tuple(tuple(tensor.shape[1:]) for tensor in tensors_in(first))
        if state is not None and describe_layout(first) == describe_layout(second):
            shapes_before = tuple(tuple(tensor.shape[1:]) for tensor in tensors_in(state))
            if shapes_before != shapes:
                raise ValueError(f"it returns a state of the shapes {shapes} for one of {shapes_before}")
        is_batched = all(tensor.shape[:1] == (len(x),) for tensor in tensors_in(first))
        is_fixed = is_batched and describe_layout(first) == describe_layout(second)
        structure = strip_values(map_tensors(Tensor.detach, first))
        return Convention(returns, output.shape[1], "zeros" if is_fixed else "none", "", structure, shapes)

    def _infer_convention(self, x: Tensor, returns: Returns | None, example_state: Any) -> Convention:
        name = type(self.module).__name__
        errors: dict[str, str] = {}
        choices: list[Returns] = [returns] if returns else ["state", "output_and_state"]
        for builders in self._iter_initial_states(example_state):
            matches = {}
            for label, choice in ((label, choice) for label in builders for choice in choices):
                try:
                    with isolate_module(self.module):
                        matches[label, choice] = self._try_convention(x, builders[label](len(x)), choice)
                except Exception as error:
                    errors.setdefault(label, f"{type(error).__name__}: {error}".splitlines()[0])
            if len(matches) > 1:  # `state[1]` also works on a tensor, unless its batch has one row
                for_one_row = {}
                for label, choice in matches:
                    with suppress(Exception), isolate_module(self.module):
                        self._try_convention(x[:1], builders[label](1), choice)
                        for_one_row[label, choice] = matches[label, choice]
                matches = for_one_row or matches
            if len({choice for _, choice in matches}) > 1:
                raise InputError(
                    f"{name}.forward returns a pair, which may be its state, or its output and its state. "
                    "Set returns to 'state' or 'output_and_state'."
                )
            for (label, _), convention in matches.items():
                if label in STATE_METHODS:
                    return convention._replace(start="method", method=label)
                if label == "None":
                    return self._resolve_none(x, convention) if convention.start == "zeros" else convention
                if convention.start == "zeros":
                    return convention
        attempts = "".join(f"\n  with {label} as the state: {error}" for label, error in list(errors.items())[:3])
        raise InputError(
            f"{name}.forward(x, state) failed on a probe x with {x.shape[1]} features of {x.dtype}. "
            f"Check the input's width and dtype, or give it a method initial_state(batch).{attempts}"
        )

    def _resolve_none(self, x: Tensor, convention: Convention) -> Convention:
        """Return `convention` if the module treats None as zeros, and otherwise the one that passes None."""
        if getattr(self.module.forward, "__func__", None) in TORCH_CELL_STEPS:
            return convention
        if x.is_meta or is_symbolic_context():  # values cannot be compared
            return convention._replace(start="flagged")
        results, external_tensors = [], []
        for state in (None, self._build_zeros(convention, len(x))):
            with isolate_module(self.module):
                snapshot = snapshot_side_effects(self.module)

                def call_step(state: Any = state) -> list[Any]:
                    results.append(self._call_module(x, state, convention.returns))
                    return []

                external_tensors.append(record_step(call_step, [x, *tensors_in(state)]).external_tensors)
                has_side_effect = snapshot_side_effects(self.module) != snapshot
        # A learned initial state may be zeros so far, but it is a tensor that only the call with None reads.
        reads_initial_state = not has_side_effect and external_tensors[0].keys() - external_tensors[1].keys()
        if reads_initial_state or not _are_equal(*results):
            return convention._replace(start="flagged")
        return convention._replace(zeros_replace_none=not has_side_effect)


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second), strict=False)
    return all(torch.equal(*pair) or torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)
