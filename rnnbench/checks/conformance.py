"""The checks of `rnnbench check`, for errors in a model or a task that would silently invalidate results."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rnnbench.cell import Cell, Unrolled, as_model
from rnnbench.checks.agreement import FUSED_LENGTHS, find_fused_error, perturb_zero_weights
from rnnbench.checks.leaks import Leak, find_leak, format_leak, is_step_loop, reads_ahead_in_training
from rnnbench.data.spaces import Bits, Symbols
from rnnbench.data.streams import stream
from rnnbench.data.task import Batch, Task, within
from rnnbench.data.trees import fixed_tree
from rnnbench.errors import InputError
from rnnbench.evaluation.scoring import score_baseline
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.devices import use_torch_settings
from rnnbench.execution.eager import Executor
from rnnbench.model import Component, Output, Steps, convert_to_double
from rnnbench.parts import Part
from rnnbench.plugins.user_code import format_user_traceback
from rnnbench.states import tensors_in

INPUT_SIZE, ANSWER_COUNT = 5, 2
LENGTHS = (7, 23, 4)  # either side of 20, where an automatic slot count doubles
BATCH_SIZES = (3, 32, 256)  # the last two are the defaults of training and testing
CAUSALITY_LENGTHS = (12, 30)
CHUNKED_LENGTHS = (256, 1024)
"""For plug-ins also: multiples of the usual chunk sizes, at which a layer may take another code path."""


class Finding(NamedTuple):
    check: str
    fault: str | None
    """The error message, or None if the check passed."""


class Remark(Finding):
    """A skipped check or an informational message, whose text is in `check`."""


class CheckFailure(Exception):
    pass


def assert_that(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailure(message)


def _run_check(check: str, function: Callable[[], str | None]) -> Finding:
    """Return the Finding named `check`, or a Remark if `function` returns a message."""
    try:
        if remark := function():
            return Remark(remark, None)
    except (CheckFailure, InputError) as failure:
        return Finding(check, str(failure))
    except Exception as error:
        return Finding(check, format_user_traceback(error) or f"{type(error).__name__}: {error}")
    return Finding(check, None)


def _is_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def _draw_input(batch_size: int, length: int, key: str = "x") -> Tensor:
    return torch.randn(batch_size, length, INPUT_SIZE, generator=stream(key))


@contextmanager
def _use_float64_default() -> Iterator[None]:
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class _ModelChecks:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.is_plugin = any(nested_part.sources for nested_part in part.walk())
        self.build_model()

    def build_model(self) -> None:
        torch.manual_seed(0)
        self.model = as_model(self.part.build(INPUT_SIZE))
        perturb_zero_weights(self.model)

    def build_steps(self, x: Tensor, lengths: tuple[int, ...] | None = None) -> Steps:
        counts = torch.tensor(lengths or (x.shape[1],) * len(x))
        input_lengths = (counts - ANSWER_COUNT).clamp(min=1)
        trees = [fixed_tree("left", leaves) for leaves in input_lengths.tolist()]
        self.generator = stream("check")
        return Steps(x, counts, input_lengths, self.generator, trees=trees)

    def run_model(self, x: Tensor, lengths: tuple[int, ...] | None = None, training: bool = False) -> Output:
        torch.default_generator.manual_seed(0)
        output: Output = self.model.train(training)(self.build_steps(x, lengths))
        return output

    def check_shapes(self) -> None:
        for batch, time in ((3, 6), (1, 2), (2, 30)):
            features, expected = self.run_model(_draw_input(batch, time)).features, (batch, time, self.model.outputs)
            shape = tuple(features.shape)
            assert_that(shape == expected, f"the features are {shape}, not {expected}: (batch, time, outputs)")
            assert_that(features.isfinite().all(), "some features are NaN or infinite")

    def describe_state_change(self) -> str:
        """Return a hint if the first step changes the state's shapes, which is the likely cause of a shape error."""
        if isinstance(self.model, Unrolled):
            with suppress(Exception):  # the first step fails too, and its error is the one to show
                steps = self.build_steps(_draw_input(3, 6))
                state = self.model.cell.start(steps)
                initial = [tuple(tensor.shape) for tensor in tensors_in(state)]
                next_shapes = [tuple(tensor.shape) for tensor in tensors_in(self.model.cell(steps.x[:, 0], state)[1])]
                if initial != next_shapes:
                    return f"\nThe initial state has the shapes {initial}, but the first step returned {next_shapes}."
        return ""

    def run_without_gradients(self) -> None:
        try:
            with torch.no_grad():
                self.run_model(_draw_input(3, 6))
        except RuntimeError as error:
            raise CheckFailure(
                "forward fails under torch.no_grad(), which validation and testing use. Put an inner autograd.grad "
                "inside `with torch.enable_grad():`, and call requires_grad_() on the tensor to differentiate by.\n"
                + (format_user_traceback(error) or str(error))
            ) from None

    def _draw_steps(self, batch_size: int, length: int, index: int) -> Steps:
        return self.build_steps(_draw_input(batch_size, length, key=f"leaks {index}"))

    def _require_no_leak(self, leak: Leak, batch_size: int, length: int, training: bool = False) -> str | None:
        """Fail the check if the model has `leak`. Return a remark if an earlier leak makes the test inconclusive."""
        draw_steps, leaks = partial(self._draw_steps, batch_size, length), list(Leak)
        detected: Leak | None
        if training and leak is Leak.LATER_STEPS:
            detected = leak if reads_ahead_in_training(self.model, draw_steps) else None
        else:
            with torch.set_grad_enabled(training):
                detected = find_leak(self.model.train(training), draw_steps, leaks[: leaks.index(leak) + 1])
        if detected is leak:
            raise CheckFailure(format_leak(leak, training, f"at batch size {batch_size} and length {length}"))
        return detected and f"dependence on {leak.value} is not checked, since features depend on {detected.value}"

    def check_repeatable(self) -> None:
        self._require_no_leak(Leak.EARLIER_BATCHES, 3, 6)

    def _compute_loss(self, x: Tensor, training: bool) -> Tensor:
        output = self.run_model(x, training=training)
        total = (output.features * torch.randn(output.features.shape, generator=stream("weights"))).sum()
        return total + sum(term.sum() for term in (output.log_prob, output.bonus) if term is not None)

    def check_gradients(self) -> None:
        self.model.zero_grad()
        if (total := self._compute_loss(_draw_input(3, 6), training=True)).requires_grad:
            total.backward()
        for name, parameter in self.model.named_parameters():
            if parameter.grad is None:
                assert_that(not parameter.requires_grad, f"no gradient reaches {name}")
            else:
                assert_that(parameter.grad.isfinite().all(), f"the gradient of {name} is NaN or infinite")
        if all(module.exact_gradients for module in self.model.modules() if isinstance(module, Component)):
            try:
                with _use_float64_default():
                    self.build_model()
                    convert_to_double(self.model)
                    self._compare_with_finite_differences()
            except RuntimeError as error:  # a model may support only float32
                if "double" not in str(error).lower():
                    raise
            finally:
                self.build_model()

    def _compare_with_finite_differences(self) -> None:
        x, direction = _draw_input(3, 6).requires_grad_(), 1e-6 * _draw_input(3, 6, key="direction")
        total = self._compute_loss(x, training=False)
        (gradient,) = torch.autograd.grad(total, x, materialize_grads=True) if total.requires_grad else (0 * x,)
        difference = (self._compute_loss(x + direction, False) - self._compute_loss(x - direction, False)) / 2
        assert_that(
            torch.isclose((gradient * direction).sum(), difference, rtol=1e-4, atol=1e-11),
            "the gradient differs from finite differences. Is something detached? "
            "If by design, set exact_gradients = False",
        )

    def check_causality(self) -> str | None:
        if not self.model.causal or self.model.one_vector:
            return "causality is not checked, since it reads the whole input by design"
        for length in CAUSALITY_LENGTHS:
            for training in (False, True):
                if remark := self._require_no_leak(Leak.LATER_STEPS, 3, length, training):
                    return remark
        if self.is_plugin and not is_step_loop(self.model):
            for length in CHUNKED_LENGTHS:
                try:
                    self._require_no_leak(Leak.LATER_STEPS, 3, length)
                except CheckFailure:
                    raise
                except Exception as error:  # a model may have a maximum length
                    return f"causality holds below length {length}, where forward raises {type(error).__name__}"
        return None

    def _run_with_executor(self, executor: Executor, time: int, training: bool) -> None:
        with torch.set_grad_enabled(training):
            self.model.train(training)(self.build_steps(_draw_input(2, time))._replace(executor=executor))

    def check_fused(self) -> str | None:
        if message := find_fused_error(self.model, self.build_steps(_draw_input(2, FUSED_LENGTHS[-1]))):
            raise CheckFailure(message)
        executor = Executor()
        for time in FUSED_LENGTHS[1:]:
            self._run_with_executor(executor, time, training=False)
        return None if "fused" in executor.used_methods else "it uses no fused kernel to compare with forward"

    def check_compilation(self) -> str | None:
        reasons: list[str] = []
        self._run_with_executor(executor := CompilingExecutor(note=reasons.append), FUSED_LENGTHS[1], training=True)
        if not reasons and "compiled" not in executor.used_methods:
            return self._explain_compilation_opt_out()
        return " ".join(reasons) or None

    def _explain_compilation_opt_out(self) -> str:
        cells = [module for module in self.model.modules() if isinstance(module, Cell)]
        for cell in cells:
            if not cell.gains_by_compiling:
                return f"its step is not compiled, since {type(cell).__name__}.gains_by_compiling is False"
            if cell.fused_is_faster(2):
                return f"its step is not compiled, since {type(cell).__name__}.fused_is_faster returns True"
        return "its step is not compiled, since the model does not run the cell through as_model or unroll"

    def has_user_cell(self) -> bool:
        cells = (module for module in self.model.modules() if isinstance(module, Cell))
        return any(not type(cell).__module__.startswith("rnnbench.") for cell in cells)

    def check_padding(self) -> None:
        x = _draw_input(len(LENGTHS), max(LENGTHS))
        unpadded = within(torch.tensor(LENGTHS), x.shape[1])
        features = self.run_model(x, LENGTHS).features
        refilled = x.where(unpadded.unsqueeze(-1), 9 * _draw_input(len(x), x.shape[1], key="padding"))
        if not _is_close(features[unpadded], self.run_model(refilled, LENGTHS).features[unpadded]):
            raise CheckFailure("the padding's values change features")
        if torch.equal(self.generator.get_state(), stream("check").get_state()):  # the model draws no noise
            for row, length in enumerate(LENGTHS):
                isolated = self.run_model(x[row : row + 1, :length]).features[0]
                padded = self.run_model(x[row : row + 1], (length,)).features[0, :length]
                if not _is_close(isolated, padded):
                    raise CheckFailure("an example's features change with the amount of padding after it")
                padded = self.run_model(x[[row, row]], (length, max(LENGTHS))).features[0, :length]
                duplicated = self.run_model(x[[row, row], :length]).features[0]
                if _is_close(isolated, duplicated) and not _is_close(isolated, padded):
                    hint = "If the state follows the length, say so in state_size"
                    raise CheckFailure(f"an example's features change beside a longer one. {hint}")

    def check_batch_independence(self) -> str | None:
        for batch_size in BATCH_SIZES if self.is_plugin else BATCH_SIZES[:1]:
            if remark := self._require_no_leak(Leak.OTHER_EXAMPLES, batch_size, 8):
                return remark
            self._require_no_leak(Leak.OTHER_EXAMPLES, batch_size, 8, training=True)
        return None


def check_model(part: Part) -> list[Finding]:
    with use_torch_settings():
        checks = _ModelChecks(part)
        if (shapes := _run_check("shapes", checks.check_shapes)).fault:
            # The other checks would fail with the same error.
            return [shapes._replace(fault=f"{shapes.fault}{checks.describe_state_change()}")]
        if (inference := _run_check("runs without gradients", checks.run_without_gradients)).fault:
            return [shapes, inference]
        model_checks: dict[str, Callable[[], str | None]] = {
            "repeatable": checks.check_repeatable,
            "gradients": checks.check_gradients,
            "fused agrees with forward": checks.check_fused,
            "causality": checks.check_causality,
            "no effect of padding": checks.check_padding,
            "no leak between examples": checks.check_batch_independence,
        }
        findings = [shapes, inference, *(_run_check(name, function) for name, function in model_checks.items())]
        if checks.has_user_cell() and not any(finding.fault for finding in findings):
            findings.append(_run_check("the step compiles in the compiled loop", checks.check_compilation))
        return findings


class _TaskChecks:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.lengths = [length for length in (1, 2, 3, 5, 8, 16, 33, 64) if not task.refusal(length)]

    def draw_batch(self, length: int, seed: int = 0) -> Batch:
        return self.task.draw(16, length, stream(seed))

    def check_shapes(self) -> None:
        task = self.task
        assert_that(self.lengths, "it refuses every length that was tried")
        for batch in map(self.draw_batch, self.lengths):
            for name in ("inputs", "targets"):
                space, values = getattr(task, name), getattr(batch, name)
                shape, expected = tuple(values.shape), ("batch", "time", *space.shape)
                if len(shape) < 2 or shape[0] != 16 or shape[2:] != space.shape:
                    raise CheckFailure(f"the {name} are {shape}, not {expected}")
                limit = space.size if isinstance(space, Symbols) else 2 if isinstance(space, Bits) else None
                is_valid = values.isfinite() if limit is None else (values >= 0) & (values < limit) & (values % 1 == 0)
                assert_that(is_valid.all(), f"some {name} are outside their {type(space).__name__}")
            answer_count = {"one": 1, "steps": batch.inputs.shape[1]}.get(task.answers, batch.targets.shape[1])
            if batch.targets.shape[1] != answer_count:
                raise CheckFailure(f"answers = '{task.answers}' needs {answer_count} target(s) for each example")
            assert_that(task.scored(batch).any(), "no answer is scored")

    def check_repeatable(self) -> None:
        first, repeat, other = (self.task.spell(self.draw_batch(self.lengths[-1], seed)) for seed in (0, 0, 1))
        if json.dumps(first) != json.dumps(repeat):
            raise CheckFailure("the same generator gave other examples. Draw only from it")
        assert_that(first != other, "another generator gave the same examples")

    def check_scores(self) -> None:
        try:
            score_baseline(self.task, 0, self.lengths[-1], [self.draw_batch(self.lengths[-1])])
        except KeyError:
            raise CheckFailure(
                f"the task's metric '{self.task.metric.name}' is missing from the values that measure returns"
            ) from None


def check_task(part: Part) -> list[Finding]:
    with use_torch_settings():
        checks = _TaskChecks(part.build())
        if (shapes := _run_check("shapes", checks.check_shapes)).fault:
            return [shapes]
        return [shapes, _run_check("repeatable", checks.check_repeatable), _run_check("scores", checks.check_scores)]
