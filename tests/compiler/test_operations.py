"""The compiler against eager PyTorch: each operation, edge values, and random graphs."""

import itertools
import math
import random

import llvmlite.binding as llvm
import pytest
import torch
from torch.nn import functional as F

from rnnbench.compiler.backend import RunOptions
from rnnbench.compiler.cpu import backend, runtime
from rnnbench.compiler.cpu.backend import CpuBackend
from rnnbench.compiler.errors import OutOfRange, Unsupported
from rnnbench.compiler.scan import Scan


def run_compiled(scan, inputs, state, threads=1):
    outputs, state = scan.run_segment(
        scan.prepare_segment(inputs, state, CpuBackend()), inputs, state, RunOptions(threads)
    )[:2]
    return [*outputs, *state]


def run_eager(step, inputs, state):
    step_outputs = []
    for step_inputs in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
        outputs, state = step(step_inputs, state)
        step_outputs.append(outputs)
    return [*(torch.stack(tensor, 1) for tensor in zip(*step_outputs, strict=True)), *state]


def add_gradients(results, sources):
    generator = torch.Generator().manual_seed(1)
    total = sum(
        (tensor * torch.randn(tensor.shape, generator=generator)).sum() for tensor in results if tensor.requires_grad
    )
    sources = [tensor for tensor in sources if tensor.requires_grad]
    return results, torch.autograd.grad(total, sources, materialize_grads=True) if torch.is_tensor(total) else ()


def assert_matches_eager(step, inputs, state, weights=(), scan=None, tolerance=1e-4):
    scan, sources = scan or Scan(step), [*inputs, *state, *weights]
    actual, expected = (
        add_gradients(tensor, sources) for tensor in (run_compiled(scan, inputs, state), run_eager(step, inputs, state))
    )
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance, equal_nan=True)
    return scan


def make_random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].square())


def assign_in_place(x):
    y = x.clone()
    y[:, 1] = 0
    y[:, :, :2] *= 2
    y[torch.arange(len(x)), x[:, :, 0].argmax(1)] += 1
    return y


W, V, Z = (
    make_random(6, 5, seed=1),
    make_random(5, seed=2),
    torch.view_as_complex(make_random(5, 5, 2, seed=3).detach()).requires_grad_(),
)
HEADS = make_random(3, 5, 4, seed=4)
FUNCTIONS = {  # of (batch, 3, 5)
    "activations": lambda x: (F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.elu(x), F.mish(x)),
    "more activations": lambda x: (F.leaky_relu(x), F.softplus(x), F.logsigmoid(x), F.hardtanh(x), F.hardsigmoid(x)),
    "gates": lambda x: (F.glu(x[..., :4]), F.softsign(x), F.selu(x), x.clamp(-0.5, 0.7), torch.maximum(x, V)),
    "norms": lambda x: (F.layer_norm(x, [5], V, V), F.rms_norm(x, [5], V), F.normalize(x, dim=1), F.group_norm(x, 3)),
    "statistics": lambda x: (x.mean(), x.var(1), x.std(-1), x.norm(dim=2), x.logsumexp(1), x.prod(2), x.sum((1, 2)))[
        1:
    ],
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), F.cosine_similarity(x, x.flip(1), dim=2)),
    "einsum": lambda x: (torch.einsum("bhk,hkv->bhv", x, HEADS), torch.einsum("bik,bjk->bij", x, x), x @ V, x @ W.T),
    "scans": lambda x: (x.cumsum(1), x.cumsum(-1), x.sigmoid().cumprod(2)),
    "extremes": lambda x: (
        *x.max(2),
        *x.min(1, keepdim=True),
        x.argmax(1),
        x.amax((1, 2)),
        (x > 0).any(1),
        (x > 0).all(2),
    ),
    "sorting": lambda x: (*x.sort(2), *x.sort(1, descending=True), *x.topk(2), *x.topk(2, largest=False), x.argsort(1)),
    "gather": lambda x: (
        x.gather(2, x.argsort(2)[..., :2]),
        x[torch.arange(len(x)), x[..., 0].argmax(1)],
        x[:, [2, 0]],
    ),
    "scatter": lambda x: (x.scatter(2, x.argmax(2, True), 3.0), x.scatter_add(1, (x > 0).long(), x.sin())),
    "lookup": lambda x: (F.embedding(x.argmax(2), W), W[x.argmin(2)], F.one_hot(x.argmax(2), 5) * x),
    "data movement": lambda x: (
        x.roll(2, 2),
        F.pad(x, (1, -1, 2, 0), value=2),
        x[..., ::2],
        x.mT.flatten(1),
        x.repeat(1, 2, 1),
    ),
    "matrices": lambda x: (
        x.tril(),
        x.triu(1),
        torch.diag_embed(x[:, 0]),
        x.diagonal(1, 1, 2),
        torch.stack(x.unbind(2), 1),
        x * torch.eye(3, 5),
    ),
    "integers": lambda x: ((9 * x).long() % 4, (9 * x).long() // -3, (x > 0) ^ (x < 1), (x.argmax(1) * 2 - 1).abs()),
    "powers": lambda x: (x**2, x**3, x.abs() ** x, 2**x, x.abs() ** 1.5, x.abs().sqrt(), x.remainder(0.7), x.expm1()),
    "trigonometry": lambda x: (x.sin(), x.cos(), x.atan(), torch.atan2(x, V), x.erf(), x.sinh()),
    "complex": lambda x: (
        ((x + 1j * x.flip(1)) @ Z).real,
        (torch.exp(1j * x - 0.1) * Z[0].conj()).imag,
        (x + Z[1]).abs(),
    ),
    "polar": lambda x: (torch.view_as_real(torch.polar(x.exp(), V * x) / Z[2]),),
    "in place": lambda x: (assign_in_place(x), torch.zeros_like(x).add_(x).mul_(x).masked_fill_(x > 1, 0)),
    "custom gradients": lambda x: (Surrogate.apply(x), x + (x.round() - x).detach(), x @ Surrogate.apply(W).T),
    "loop invariants": lambda x: (x * -V.exp(), x @ (W * (W > 0)).T + x @ W.T, x @ torch.linalg.inv(W[:5].detach())),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operation_and_gradient_match_eager(name):
    def step(inputs, state):
        return list(FUNCTIONS[name](inputs[0])), []

    assert_matches_eager(step, [make_random(19, 2, 3, 5)], [], [W, V, Z, HEADS])


@pytest.mark.parametrize("cls", [torch.nn.RNNCell, torch.nn.GRUCell, torch.nn.LSTMCell])
def test_torch_cells_match_eager(cls):
    cell, is_lstm = cls(3, 4), cls is torch.nn.LSTMCell

    def step(inputs, state):
        next_state = list(cell(inputs[0], tuple(state))) if is_lstm else [cell(inputs[0], state[0])]
        return next_state[:1], next_state

    assert_matches_eager(
        step, [make_random(3, 5, 3)], [make_random(3, 4, seed=k) for k in range(1 + is_lstm)], list(cell.parameters())
    )


EDGE_VALUES = [0.0, 1e-30, 1e-8, 1e-4, 0.29, 0.31, 0.49, 0.51, 1, 2, 2.5, 3, 20, 80, 88.6, 89, 1e10, 3e38, math.inf]
EDGE_VALUES = torch.tensor([*EDGE_VALUES, *(-value for value in EDGE_VALUES), math.nan])
UNARY = "exp expm1 log log1p sigmoid tanh erf sqrt rsqrt reciprocal abs sign floor ceil round trunc relu sin cos isnan"


def test_unary_functions_match_eager_on_edge_values():
    def step(inputs, state):
        return [getattr(torch, name)(inputs[0]) for name in UNARY.split()] + [F.softplus(inputs[0])], []

    samples = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    x = torch.cat([EDGE_VALUES, samples, 10 * samples, (10 * samples).exp()])[:, None, None]
    with torch.no_grad():
        results = zip(
            [*UNARY.split(), "softplus"], run_compiled(Scan(step), [x], []), run_eager(step, [x], []), strict=True
        )
    for name, actual, expected in results:
        torch.testing.assert_close(actual, expected, rtol=2e-6, atol=3e-38, equal_nan=True, msg=f"{name}: {{}}".format)


def test_binary_functions_match_eager_on_edge_values():
    def step(inputs, state):
        (x,), (a, b) = inputs, inputs[0].unbind(1)
        binary = [a + b, a * b, a / b, a**b, torch.maximum(a, b), torch.minimum(a, b), a < b, a != b]
        return [*binary, x.amax(1), x.argmax(1), x.softmax(1), *x.sort(dim=1, stable=True), x.topk(1)[0]], []

    x = torch.tensor(list(itertools.product(EDGE_VALUES.tolist(), repeat=2)))[:, None]
    with torch.no_grad():
        actual, expected = run_compiled(Scan(step), [x], []), run_eager(step, [x], [])
    torch.testing.assert_close(actual, expected, rtol=3e-5, atol=3e-38, equal_nan=True)


def make_random_step(seed):
    """Return a step of ten random operations on a (batch, rows, columns) state, with its sizes and weights."""
    rng = random.Random(seed)
    rows, width = rng.choice([1, 2, 3, 7]), rng.choice([1, 3, 17])
    mix, project = make_random(rows, rows, seed=seed), make_random(width, rows, seed=seed + 1)
    operations = [
        lambda a, b: a + b,
        lambda a, b: a * b.tanh(),
        lambda a, b: a / (1 + b.square()),
        lambda a, b: torch.where(a > 0.1, a, b),
        lambda a, b: a.softmax(2) - b.log_softmax(1),
        lambda a, b: a - b.mean(2, keepdim=True),
        lambda a, b: a * b.amax(1, keepdim=True).sigmoid(),
        lambda a, b: mix @ a,
        lambda a, b: (a @ b.mT).tanh() @ b / a.shape[2],
        lambda a, b: a.roll(1, 2) + b.flip(1),
        lambda a, b: torch.cat([a[..., 1:], b[..., :1]], 2),
        lambda a, b: (a.cumsum(2) / a.shape[2]).sin(),  # unscaled, it would amplify rounding errors step by step
        lambda a, b: a.gather(2, (b.detach().abs().nan_to_num(0, 0) > 0.5).long()),
        lambda a, b: a.mT.flatten(1).view(a.shape) * 0.5,
        lambda a, b: F.softplus(a) - b.detach(),
    ]
    program = [(rng.choice(operations), rng.randrange(2 + k), rng.randrange(2 + k)) for k in range(10)]

    def step(inputs, state):
        values = [state[0], (inputs[0] @ project).unsqueeze(2).expand_as(state[0])]
        for operation, first, second in program:
            values.append(operation(values[first], values[second]))
        return [(values[-2] + values[-3]).mean(2)], [(values[-1] + values[-4]).tanh()]

    return step, rows, width, [mix, project]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_at_odd_sizes_with_nan_and_infinity(seed):
    step, rows, width, weights = make_random_step(seed)
    scan = Scan(step, [((1, rows, columns), (1, width)) for columns in (10, 20)])
    for batch, time, columns in [(5, 3, 2), (17, 1, 9), (33, 4, 41)]:
        assert_matches_eager(
            step, [make_random(batch, time, width)], [make_random(batch, rows, columns, seed=1)], weights, scan, 1e-3
        )
    x, state = make_random(7, 2, width).detach(), make_random(7, rows, 5).detach()
    state[1, 0, 0], state[2, -1, 3], x[3, 1, 0] = math.nan, math.inf, math.nan
    assert_matches_eager(step, [x.requires_grad_()], [state.requires_grad_()], [], scan, 1e-3)


def run_recurrent_step(inputs, state):
    hidden = torch.tanh(state[0] @ W[:5] + inputs[0] * V)
    return [hidden], [hidden, torch.cat([state[1], hidden[:, :, None] + state[1].mean(2, True)], 2), state[2] + 1]


def make_recurrent_arguments(batch=37, time=21):
    return [make_random(batch, time, 5)], [
        make_random(batch, 5, seed=1),
        make_random(batch, 5, 2, seed=2),
        torch.zeros(batch).long(),
    ]


@pytest.mark.parametrize(
    "limits",
    [{"MAX_SEGMENT_STEPS": 4}, {"MAX_SEGMENT_STEPS": 1, "MIN_RECOMPUTED_BYTES": 0}, {"MAX_CALL_INSTRUCTIONS": 1}],
)
def test_segmentation_and_recomputation_preserve_results(limits, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(runtime if hasattr(runtime, name) else backend, name, value)

    def step(inputs, state):
        outputs, next_state = run_recurrent_step(inputs, state)
        return [outputs[0] + next_state[1].mean(2)], next_state

    scan = assert_matches_eager(step, *make_recurrent_arguments(), [W, V])
    with torch.no_grad():
        assert_matches_eager(
            step, *[[tensor.detach() for tensor in tensors] for tensors in make_recurrent_arguments()], scan=scan
        )


def write_outer_product(matrix, x):
    return 0.9 * matrix + 0.1 * x[:, :, :, None] * x[:, :, None, :].cos()


def run_delta_step(inputs, state):
    """Two matrices, of which the second depends on the first, and a vector. It sums over each subset of the axes."""
    (x,), (first, second, vector) = inputs, state
    first = write_outer_product(first, x - 0.1 * (first * x[..., None]).sum(2))
    second = x.sigmoid()[..., None] * second - 0.1 * first
    sums = [(second * first).sum(axes).flatten(1) for axes in (1, 2, 3, (1, 2), (1, 3), (2, 3))]
    return [0.1 * torch.cat([*sums, vector], 1)], [first, second, vector.tanh() + x[:, 0]]


def make_matrix_step(update, read=lambda matrix, x: (matrix * x[..., None]).sum(2)):
    def step(inputs, state):
        matrix = update(state[0], inputs[0])
        return [read(matrix, inputs[0])], [matrix]

    return step


def make_matrix_arguments(step_count, matrix_count=1, size=18):
    matrices = [make_random(19, 4, size, size, seed=seed) for seed in range(1, matrix_count + 1)]
    return [make_random(19, step_count, 4, size)], matrices


def list_rematerialized(scan, inputs, state):
    return scan.prepare_segment(inputs, state, CpuBackend()).compiled.executable.program.rematerialized


def test_rematerialized_matrices_match_eager_loop_in_any_segmentation(monkeypatch):
    scan = Scan(run_delta_step)
    limits = [{}, {}, {}, {"MAX_SEGMENT_STEPS": 12}, {"MIN_RECOMPUTED_BYTES": 0}, {"MAX_GROUP_INSTRUCTIONS": 2**40}]
    for step_count, new_limits in zip((1, 8, 17, 19, 20, 21), limits, strict=True):
        for name, value in new_limits.items():
            monkeypatch.setattr(backend, name, value)
        inputs, matrices = make_matrix_arguments(step_count, matrix_count=2)
        state = [*matrices, make_random(19, 18)]
        assert_matches_eager(run_delta_step, inputs, state, scan=scan, tolerance=1e-3)
    assert list_rematerialized(scan, inputs, state) == [0, 1]


def test_rematerialization_is_reported_as_recomputation_and_can_be_disabled():
    scan, (inputs, state) = Scan(make_matrix_step(write_outer_product)), make_matrix_arguments(10, size=16)
    segment = scan.prepare_segment(inputs, state, CpuBackend())
    results = [scan.run_segment(segment, inputs, state, RunOptions(may_recompute=flag)) for flag in (True, False)]
    assert [result.recomputes for result in results] == [True, False]
    actual, expected = (add_gradients(result.outputs, [*inputs, *state]) for result in results)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "step",
    [
        make_matrix_step(lambda matrix, x: write_outer_product(matrix, x).tanh()),
        make_matrix_step(lambda matrix, x: write_outer_product(matrix.mT, x)),
        make_matrix_step(write_outer_product, lambda matrix, x: matrix.amax(3)),
    ],
    ids=["nonlinear", "transposed", "maximum"],
)
def test_matrix_that_cannot_be_rematerialized_matches_eager_loop(step):
    arguments = make_matrix_arguments(10, size=16)
    assert list_rematerialized(assert_matches_eager(step, *arguments), *arguments) == []


def test_thread_count_preserves_results_bitwise(monkeypatch):
    monkeypatch.setattr(backend, "MAX_GROUP_INSTRUCTIONS", 1)
    scan, (inputs, state) = Scan(run_recurrent_step), make_recurrent_arguments(batch=70)
    one, three = (
        add_gradients(run_compiled(scan, inputs, state, threads)[:2:2], [W, V, *inputs]) for threads in (1, 3)
    )
    torch.testing.assert_close(one, three, rtol=0, atol=0)


def test_unread_state_yields_no_nan_and_keeps_its_gradient():
    def step(inputs, state):
        return [inputs[0] * V], [(inputs[0] * V).relu().sqrt()]

    x, state = make_random(6, 3, 5), [torch.zeros(6, 5)]
    assert torch.autograd.grad(run_compiled(Scan(step), [x], state)[0].sum(), V)[0].isfinite().all()
    assert_matches_eager(step, [x.abs() * V.detach().sign()], state, [V])


@pytest.mark.parametrize(
    "function", [lambda x, k: x.gather(1, k), lambda x, k: x.scatter(1, k, 1.0), lambda x, k: 7 // (k + 9)]
)
def test_out_of_range_index_raises_without_memory_access(function):
    scan = Scan(lambda inputs, state: ([function(inputs[0], state[0])], list(state)))
    index = torch.zeros(6, 1).long()
    run_compiled(scan, [make_random(6, 2, 5)], [index])
    index[4] = -9
    with pytest.raises(OutOfRange):
        run_compiled(scan, [make_random(6, 2, 5)], [index])


def test_step_is_recompiled_when_shape_guard_fails():
    def step(inputs, state):
        return [state[0][:, -100:].sum(1, keepdim=True) / math.sqrt(min(state[0].shape[1], 30))], [state[0] + inputs[0]]

    scan = Scan(step, [((1, size), (1, 1)) for size in (40, 50)])
    for size in (60, 10, 300):
        assert_matches_eager(step, [make_random(5, 2, 1)], [make_random(5, size)], scan=scan)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.linalg.inv(x.view(-1, 2, 2)).flatten(1), "linalg_inv"),
        (lambda x: x.double().exp().float(), "float64"),
        (lambda x: x[x > 0.5].sum() + x, "index"),
        (lambda x: x - x.mean(0), "mixes the examples"),
        (lambda x: x * x.tolist()[0][0], "tolist"),
    ],
)
def test_unsupported_step_raises_with_reason(function, reason):
    with pytest.raises(Unsupported, match=reason):
        run_compiled(Scan(lambda inputs, state: ([function(inputs[0])], [])), [make_random(6, 2, 4)], [])


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_generated_code_compiles_for_other_platforms(triple):
    def step(inputs, state):
        return [tensor for name in ("scatter", "softmax", "integers") for tensor in FUNCTIONS[name](inputs[0])], []

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    program = Scan(step).prepare_segment([make_random(6, 2, 3, 5)], [], CpuBackend()).compiled.executable.program
    for code in (program.forward, program.backward):
        assert (
            llvm.Target.from_triple(triple)
            .create_target_machine()
            .emit_object(llvm.parse_assembly(code.format_module()))
        )
