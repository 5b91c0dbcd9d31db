"""The layer: its arguments, its initial state and its masks."""

import warnings
from collections.abc import Mapping
from typing import Any, get_args

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from rnnbench.cell import Cell
from rnnbench.compiler.torch_internals import is_dynamo_loaded
from rnnbench.data.task import within
from rnnbench.errors import InputError
from rnnbench.execution.eager import Inputs
from rnnbench.layer.dispatch import Dispatcher, Result, has_hooks
from rnnbench.layer.masking import MaskedCell, fill_padding, run_later_episodes
from rnnbench.model import Model, Steps
from rnnbench.plugins.step_modules import Returns, StepModuleCell, describe_layout, is_symbolic_context, isolate_module
from rnnbench.states import map_tensors, reorder_keys, tensors_in


class RNN(nn.Module):
    """Run `cell` over sequences of (batch, time, features), in a compiled loop where that is possible.

    `cell` is a step module with `forward(x, state)`, an `rnnbench.Cell`, or the name of a built-in cell. A name takes
    `input_size` and the cell's `options`. For a step module, `options` are keywords of each call of its `forward`, and
    `returns` says whether that returns "state" or "output_and_state", if it cannot be inferred.
    """

    def __init__(
        self, cell: nn.Module | str, input_size: int | None = None, *, returns: Returns | None = None, **options: Any
    ) -> None:
        super().__init__()
        if returns not in (None, *get_args(Returns)):
            raise InputError(f"returns must be 'state' or 'output_and_state', not {returns!r}.")
        if isinstance(cell, str):
            cell, options = _build_named_cell(cell, input_size, options), {}
        if not isinstance(cell, nn.Module) or isinstance(cell, Model | nn.RNNBase):
            actual = f"the class {cell.__name__}" if isinstance(cell, type) else f"a {type(cell).__name__}"
            raise InputError(f"cell must be a module that computes one step, such as nn.GRUCell(8, 32), not {actual}.")
        if isinstance(cell, Cell) and (keys := [*options, *["returns"] * bool(returns)]):
            raise InputError(f"{keys[0]} does not apply to an rnnbench.Cell that is already built.")
        if "batch_first" in options:
            raise InputError("batch_first is not an argument of RNN: x is always (batch, time, features).")
        self.cell, self.input_size, self.returns, self.keywords = cell, input_size, returns, options
        self.compiled = False
        """Whether the last call ran a compiled kernel."""
        self._runtime = _Runtime()

    def forward(
        self, x: Tensor, state: Any = None, lengths: Any = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Return the (batch, time, outputs) outputs, and each sequence's state after its last valid step.

        `state` defaults to the cell's initial state. The outputs are zero past the (batch,) `lengths`. Where the
        (batch, time) `resets` are true, the cell's initial state is restored before that step.
        """
        # A surrounding torch.compile must not trace the compiler. Without one, its slow import is avoided.
        has_dynamo = is_dynamo_loaded() and not torch.compiler.is_exporting()
        result: Result = (torch.compiler.disable(self._run) if has_dynamo else self._run)(x, state, lengths, resets)
        return result.features, result.state

    def _run(self, x: Tensor, state: Any, lengths: Any, resets: Tensor | None) -> Result:
        _validate_input(x, self.input_size)
        is_valid = None if lengths is None else _build_validity_mask(lengths, x)
        if resets is not None:
            resets = _convert_resets(resets, x)
            resets = resets if is_valid is None else resets & is_valid
        result = self._runtime.get_unroller(self, x, state).run(x, state, is_valid, resets)
        if (state is None or resets is not None) and self._runtime.discard_if_stale(result.is_compiled):
            result = self._runtime.get_unroller(self, x, state).run(x, state, is_valid, resets)
        self.compiled = result.is_compiled
        return result


class _Runtime:
    """A layer's compiled code and issued warnings. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._key: Any = None
        self._unroller: _Unroller | None = None
        self._messages: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runtime, ()

    def get_unroller(self, layer: RNN, x: Tensor, state: Any) -> "_Unroller":
        key = layer.cell, layer.returns, id(layer.keywords), x.shape[-1], x.dtype, x.device
        unroller, is_temporary = self._unroller, is_symbolic_context()  # a tracer's tensors must not outlive it
        is_unverifiable = is_temporary and self._get_assuming_adapter() and not torch.compiler.is_exporting()
        if unroller is None or is_unverifiable or key != self._key:
            cell = layer.cell
            if not isinstance(cell, Cell):
                with torch.inference_mode(False):
                    cell = StepModuleCell(cell, x, layer.returns, state, layer.keywords)
            unroller = _Unroller(cell, f"rnnbench.RNN({type(layer.cell).__name__})", self._messages)
            if not is_temporary:
                self._key, self._unroller = key, unroller
        return unroller

    def _get_assuming_adapter(self) -> StepModuleCell | None:
        """Return the step module's adapter if it assumes that a state of None means zeros, and otherwise None."""
        cell = self._unroller and self._unroller.cell
        return cell if isinstance(cell, StepModuleCell) and cell.convention.zeros_replace_none else None

    def discard_if_stale(self, is_pure: bool) -> bool:
        """Discard the adapter, and return True, if a step module has stopped treating a state of None as zeros."""
        if (cell := self._get_assuming_adapter()) is None or is_symbolic_context():
            return False
        if (not is_pure and has_hooks(cell)) or cell.treats_none_as_zeros(is_pure):
            return False
        self._unroller = None
        return True


class _Unroller:
    """Runs `cell` with masks. `messages` are the warnings that the layer `name` has issued."""

    def __init__(self, cell: Cell, name: str, messages: set[str]) -> None:
        self.cell, self.name, self._messages = cell, name, messages
        self._dispatchers: dict[tuple[bool, bool], Dispatcher] = {}
        self._has_fixed_layout: bool | None = None
        self._starts_at_zeros = False
        if isinstance(cell, StepModuleCell):
            self._starts_at_zeros = cell.convention.start in ("zeros", "flagged")
            self._has_fixed_layout = {"none": False, "method": None}.get(cell.convention.start, True)

    def run(self, x: Tensor, state: Any, is_valid: Tensor | None, resets: Tensor | None) -> Result:
        adapter = self.cell if isinstance(self.cell, StepModuleCell) else None
        initial = self._build_initial_state(x, is_valid)
        if state is not None:
            state = adapter.wrap_state(state, len(x)) if adapter else state
            state = self._validate_state(state, initial, len(x))
        state = initial if state is None else state
        if is_valid is not None:
            x = fill_padding(x, is_valid)
        if (is_valid is None and resets is None) or self._can_mask(x, initial):
            restored = None if resets is None or self._starts_at_zeros else initial
            result = self._run_masked(x, (state, restored), is_valid, resets)
            return result._replace(state=adapter.unwrap_state(result.state)) if adapter else result
        self._warn("returns None as its state: with lengths or resets, a state that grows has no common shape")
        y, _, is_compiled = self._run_masked(x, (state, None))
        if resets is not None:
            y = run_later_episodes(lambda episodes: self.run(episodes, None, None, None).features, x, resets, y)
        return Result(y if is_valid is None else y.where(is_valid.unsqueeze(-1), 0), None, is_compiled)

    def _build_initial_state(self, x: Tensor, is_valid: Tensor | None) -> Any:
        if isinstance(self.cell, StepModuleCell):
            return self.cell.initial_state(len(x), x.shape[1], torch.default_generator)
        lengths = torch.full((len(x),), x.shape[1], device=x.device) if is_valid is None else is_valid.sum(1)
        return self.cell.start(Steps(x, lengths, lengths, torch.default_generator))

    def _validate_state(self, state: Any, initial: Any, batch_size: int) -> Any:
        """Return `state` with the key order of `initial`. Raise InputError if it cannot be a state for this batch."""
        state = reorder_keys(state, initial)
        actual, expected = ([tuple(tensor.shape) for tensor in tensors_in(part)] for part in (state, initial))
        if self._starts_at_zeros:
            is_valid = actual == expected
        else:  # the state may grow
            pairs = zip(actual, expected, strict=False)
            is_valid = all(first[:1] == second[:1] for first, second in pairs if second[:1] == (batch_size,))
        if not is_valid:
            hint = " Pass lengths by keyword, as lengths=..." if actual == [(batch_size,)] else ""
            raise InputError(f"state has tensors of shapes {actual}, and the initial state has {expected}.{hint}")
        return state

    def _can_mask(self, x: Tensor, initial: Any) -> bool:
        """Return whether the state consists of batch-first tensors, whose shapes a step does not change."""
        if self._has_fixed_layout is None:
            with isolate_module(self.cell):
                noise = self.cell.noise(initial, torch.default_generator)
                step_input = x[:, 0] if noise is None else torch.cat([x[:, 0], noise.to(x)], 1)
                next_state = reorder_keys(self.cell(step_input, map_tensors(torch.clone, initial))[1], initial)
            is_batched = all(tensor.shape[:1] == x.shape[:1] for tensor in tensors_in(initial))
            self._has_fixed_layout = is_batched and describe_layout(next_state) == describe_layout(initial)
        return self._has_fixed_layout

    def _run_masked(
        self, x: Tensor, state: tuple[Any, Any], is_valid: Tensor | None = None, resets: Tensor | None = None
    ) -> Result:
        key = resets is not None, is_valid is not None
        if key not in self._dispatchers:
            self._dispatchers[key] = Dispatcher(MaskedCell(self.cell, *key), self._warn_of_fallback)
        columns = [mask.unsqueeze(-1).to(x.dtype) for mask in (resets, is_valid) if mask is not None]
        if self.cell.defines("noise") and (noise := self.cell.noise(state[0], torch.default_generator)) is not None:
            remaining_noise: Any = [self.cell.noise(state[0], torch.default_generator) for _ in range(x.shape[1] - 1)]
            columns.insert(0, torch.stack([noise, *remaining_noise], 1).to(x))
        result = self._dispatchers[key].run(Inputs(x, torch.cat(columns, -1) if columns else None), state)
        return result._replace(state=result.state[0])

    def _warn_of_fallback(self, reason: str) -> None:
        self._warn(f"runs in the eager loop, not compiled: {reason}")

    def _warn(self, message: str) -> None:
        if message not in self._messages:
            self._messages.add(message)
            warnings.warn(f"{self.name} {message}.", stacklevel=1)


def _build_named_cell(name: str, input_size: int | None, options: Mapping[str, Any]) -> Cell:
    from rnnbench.parts import CELLS  # a layer of a module needs no plug-in loader

    if type(input_size) is not int or input_size < 1:
        raise InputError(
            f"input_size must be a positive integer, as in RNN('{name}', input_size=32), not {input_size}."
        )
    try:
        cell: Cell = CELLS.read_part({**options, "name": name}).build(input_size)
    except ValidationError as error:
        details = error.errors()[0]
        cause: Any = details.get("ctx", {}).get("error")
        key = ".".join(map(str, [*details["loc"], *([cause.key] if hasattr(cause, "key") else [])]))
        raise InputError(f"RNN('{name}'): {key}{': ' * bool(key)}{cause or details['msg']}") from None
    except ValueError as error:
        raise InputError(f"RNN('{name}'): {error}") from None
    return cell


def _validate_input(x: Tensor, input_size: int | None) -> None:
    if not isinstance(x, Tensor):
        raise InputError(f"x must be a tensor, not a {type(x).__name__}. Pad the sequences, and pass their lengths.")
    if x.dim() != 3 or not x.shape[1] or not x.is_floating_point() or input_size not in (None, x.shape[2]):
        raise InputError(
            f"x must be a floating-point tensor of (batch, time, {input_size or 'features'}) with at least one step, "
            f"not {x.dtype} of {tuple(x.shape)}."
        )


def _build_validity_mask(lengths: Any, x: Tensor) -> Tensor:
    lengths = torch.as_tensor(lengths)
    if lengths.shape != x.shape[:1] or lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise InputError(
            f"lengths must be {len(x)} integers for x of (batch, time, features) = {tuple(x.shape)}, "
            f"not {lengths.dtype} of {tuple(lengths.shape)}."
        )
    if (is_outside := (lengths < 0) | (lengths > x.shape[1])).any():
        raise InputError(f"lengths must lie between 0 and the {x.shape[1]} steps of x, not {lengths[is_outside][0]}.")
    return within(lengths.to(x.device), x.shape[1])


def _convert_resets(resets: Any, x: Tensor) -> Tensor:
    flags = torch.as_tensor(resets, device=x.device)
    if flags.shape != x.shape[:2]:
        raise InputError(f"resets must have the shape (batch, time) = {tuple(x.shape[:2])}, not {tuple(flags.shape)}.")
    if flags.dtype != torch.bool and not ((flags == 0) | (flags == 1)).all():
        raise InputError(f"resets must hold booleans, or zeros and ones, and this {flags.dtype} tensor does not.")
    return flags.bool()
