"""The linear RNNs against their equations, and against third-party code, which `make peers` installs and runs."""

import math
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from torch.func import functional_call
from torch.nn import functional as F

import rnnbench
from benchmarks import references
from benchmarks.references import load_fla_function
from rnnbench.cell import as_model
from rnnbench.execution.eager import Inputs, run_eager_loop
from rnnbench.models.mamba import MambaOptions
from rnnbench.models.mesanet import solve_ridge
from rnnbench.parts import MODELS
from tests.models import linear_rnn_equations as equations

CELLS = ["mingru", "lru", "mamba", "mamba2", "gla", "deltanet", "mlstm", "slstm", "rwkv7"]
CELLS += ["gated_deltanet", "kda", "mamba3", "titans", "mesanet", "rglru", "m2rnn"]
VARIANTS = [
    "self_attention forget_gate=true",
    "mamba negative_eigenvalues=true expand=1 conv=1",
    "mamba2 negative_eigenvalues=true heads=2",
    "gla decay=fixed",
    "gla decay=none",
    "deltanet gated=true negative_eigenvalues=true reflections=3",
    "deltanet negative_eigenvalues=true clip_beta=true activation=none conv=0",
]
HEADLESS = ("mingru", "lru", "mamba")
HIDDEN = 20


def parse_model(arguments, hidden=HIDDEN):
    """Return the part for `arguments`, such as "gla decay=none". A cell with heads gets 2 by default."""
    name, *options = arguments.split()
    defaults = {"name": name, "hidden": hidden} | ({} if name in HEADLESS else {"heads": 2})
    return MODELS.read_part(defaults | dict(option.split("=") for option in options))


def build_perturbed(part, inputs=HIDDEN, seed=0):
    """Build `part` with noise added to its initial weights, whose zeros and ones would hide a wrong term."""
    torch.manual_seed(seed)
    cell = part.build(inputs)
    with torch.no_grad():
        for parameter in cell.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return cell


def run_cell(cell, x):
    lengths = torch.full((len(x),), x.shape[1])
    return as_model(cell)(rnnbench.Steps(x, lengths, lengths, torch.Generator()))


def assert_agrees(cell, x, reference, tolerance):
    """Assert that `cell` and `reference` agree in the output, and in the input's and every parameter's gradient."""
    inputs = {"input": x.requires_grad_()} | dict(cell.named_parameters())
    actual, expected = run_cell(cell, x).features, reference(cell, x)
    assert actual.shape == expected.shape
    upstream = torch.randn_like(actual)
    results = ([y, *torch.autograd.grad(y, list(inputs.values()), upstream)] for y in (actual, expected))
    for name, actual_value, expected_value in zip(["output", *inputs], *results, strict=True):
        assert (actual_value - expected_value).norm() < tolerance * expected_value.norm(), name


@pytest.mark.parametrize(
    "arguments",
    [
        *CELLS,
        *VARIANTS,
        "titans expand=2 decay=false",
        "titans depth=1 momentum=false decay=false conv=2",
        "kda negative_eigenvalues=true",
        "self_attention forget_gate=true window=2",
    ],
)
@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**31), inputs=st.sampled_from([3, 12]), length=st.integers(3, 6))
def test_matches_a_naive_loop(arguments, seed, inputs, length):
    part = parse_model(arguments, hidden=12)
    equation = getattr(equations, f"compute_{part.name}")

    def run_naive_loop(cell, x):
        return torch.stack([torch.stack(list(equation(cell, part.options, example))) for example in x])

    tolerance = 1e-4 if part.name == "mlstm" else 1e-9  # the authors' code adds 1e-6 to the paper's denominator
    assert_agrees(
        build_perturbed(part, inputs, seed).double(), torch.randn(2, length, inputs).double(), run_naive_loop, tolerance
    )


@pytest.mark.parametrize("arguments", VARIANTS)  # test_conformance.py checks the defaults
def test_passes_check(arguments):
    name, *options = arguments.split()
    assert [finding for finding in rnnbench.check(name, options) if finding.fault] == []


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("scale", [0, 300])
def test_zero_and_huge_inputs_give_finite_gradients(name, scale):
    cell = build_perturbed(parse_model(name))
    x = (scale * torch.randn(4, 12, HIDDEN)).requires_grad_()
    gradients = torch.autograd.grad(run_cell(cell, x).features.sum(), [x, *cell.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mamba", (1, 16, 40)), ("mamba2", (2, 64, 20)), ("mamba3", (2, 64, 20)), ("m2rnn", (2, 16, 10))]
    + [(name, (2, 10, 10)) for name in ("gla", "deltanet", "mlstm", "rwkv7", "kda", "mesanet")],
)
def test_traces_give_the_matrix_state_by_head(name, shape):
    cell, x = parse_model(name).build(3), torch.randn(2, 3)
    before = cell.initial_state(2, 1, torch.Generator())
    assert cell.traces(x, before, cell(x, before)[1])["state"].shape == (2, *shape)


def test_a_clipped_reflection_keeps_parity_for_a_thousand_steps():
    cell = parse_model(
        "deltanet heads=1 negative_eigenvalues=true clip_beta=true activation=none conv=0", hidden=2
    ).build(2)
    with torch.no_grad():
        cell.project.weight.zero_()[2] = 100  # the key is the first axis, and the value is 0
        cell.to_beta.weight.copy_(torch.tensor([[-3.0, 3.0]]))
        bits = torch.randint(2, (8, 1000), generator=torch.Generator().manual_seed(0))
        state = run_eager_loop(cell, Inputs(F.one_hot(bits).float()), torch.ones(8, 1, 2, 2)).state
    torch.testing.assert_close(state[:, 0, 0, 0], (-1.0) ** bits.sum(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e20])
def test_ridge_solve_is_accurate_at_any_scale_of_the_target(scale):
    keys, target = torch.randn(2, 1, 8, 8, generator=torch.Generator().manual_seed(0)).split([7, 1], dim=2)
    matrix, ridge, target = keys.mT @ keys, torch.ones(2, 1, 8), target.squeeze(2)
    expected = scale * torch.linalg.solve(matrix + torch.eye(8), target)
    torch.testing.assert_close(solve_ridge(matrix, ridge, scale * target, 30), expected, rtol=0, atol=1e-4 * scale)


def test_initial_values_are_the_papers():
    def spans_range(values, low, high):
        margin = 0.1 * (high - low)
        return low - 1e-4 <= values.min() < low + margin and high - margin < values.max() <= high + 1e-4

    torch.manual_seed(0)
    lru, mamba, rwkv7 = (parse_model(name, 256).build(4) for name in ("lru", "mamba", "rwkv7"))
    mamba2, mlstm = (parse_model(f"{name} heads=128", 256).build(4) for name in ("mamba2", "mlstm"))
    radius = torch.exp(-lru.nu.exp())
    assert spans_range(radius, 0.9, 0.999) and spans_range(lru.theta.exp(), 0, 2 * math.pi)
    torch.testing.assert_close(lru.log_gamma.exp(), (1 - radius**2).sqrt())
    assert all(spans_range(F.softplus(cell.discretise.bias).log10(), -3, -1) for cell in (mamba, mamba2))
    torch.testing.assert_close(mamba.discretise.log_rate.exp().T, torch.arange(1.0, 17).expand(512, 16))
    assert spans_range(mamba2.discretise.log_rate.exp(), 1, 16)
    assert spans_range(mlstm.to_gates.bias[128:], 3, 6)
    assert rwkv7.decay_bias[[0, -1]].tolist() == [-8, 3]
    torch.testing.assert_close(rwkv7.to_key.weight.T @ rwkv7.to_key.weight, 0.01 * torch.eye(4))
    assert spans_range(torch.sigmoid(-parse_model("rglru", 256).build(4).rate), 0.9, 0.999)
    assert not parse_model("slstm").build(4).from_state.any()


@pytest.mark.parametrize(
    ("arguments", "hidden", "message"),
    [
        ("deltanet heads=4", 30, "multiple of 4"),
        ("rwkv7 heads=none", 129, "multiple of 2"),
        ("mamba3 state_size=3", 8, "greater than or equal to 4"),
        ("self_attention forget_gate=maybe", 8, "valid boolean"),
        ("mamba2 heads=3", 32, "multiple of 3"),
        ("rwkv7", 2, "at least 4"),
        ("lru min_radius=0.9 max_radius=0.5", 8, "at most max_radius"),
    ],
)
def test_impossible_options_are_rejected(arguments, hidden, message):
    with pytest.raises(ValidationError, match=message):
        parse_model(arguments, hidden)


@pytest.mark.parametrize(
    ("name", "head_counts"),
    [("deltanet", [1, 1, 2, 4]), ("mamba2", [1, 4, 8, 16]), ("rwkv7", [1, 2, 4, 8]), ("m2rnn", [2, 8, 16, 32])],
)
def test_default_heads_are_as_wide_as_the_authors(name, head_counts):
    part = MODELS.read_part(name)  # as in `blocks` and under a budget, `hidden` is set after validation
    assert [part.build(4, hidden=hidden).heads for hidden in (32, 128, 256, 512)] == head_counts


@pytest.mark.parametrize(
    ("block_span", "mixer", "expected_spans"),
    [
        (4, "mamba2", {"mixer.cell.conv": 4}),
        (2, "kda", {"mixer.cell.conv": 2}),
        (0, "mamba2", {}),
        (0, {"name": "mamba2", "conv": 3}, {"mixer.cell.conv": 3}),
        (4, {"name": "mamba2", "conv": 0}, {"conv": 4}),
        (4, "gla", {"conv": 4}),
    ],
)
def test_a_block_has_at_most_one_convolution(block_span, mixer, expected_spans):
    model = MODELS.read_part({"name": "blocks", "layers": 1, "hidden": 8, "conv": block_span, "mixer": mixer}).build(3)
    filters = {name: len(weight) for name, weight in model.named_parameters() if name.endswith("conv.weight")}
    assert filters == {f"layers.0.{name}.weight": span for name, span in expected_spans.items()}


def test_a_subclass_with_the_documented_options_has_no_convolution():
    cell = MODELS.read_part("mamba").kind(3, MambaOptions(hidden=4))
    assert cell.initial_state(2, 1, torch.Generator()).shape == (2, 1, 16, 8)


def test_forgetting_attention_in_chunks_equals_a_naive_loop():
    part = parse_model("self_attention forget_gate=true window=3 heads=1", hidden=4)

    def run_naive_loop(layer, x):
        return torch.stack(list(equations.compute_self_attention(layer, part.options, x[0]))).unsqueeze(0)

    assert_agrees(build_perturbed(part, 4).double(), torch.randn(1, 70, 4).double(), run_naive_loop, 1e-9)


@pytest.mark.parametrize("positions", ["rotary", "alibi"])
def test_a_forget_gate_of_one_changes_nothing(positions):
    gated = parse_model(f"self_attention forget_gate=true positions={positions}").build(3)
    ungated = parse_model(f"self_attention positions={positions}").build(3)
    torch.nn.init.constant_(gated.to_forget.bias, 100)
    ungated.load_state_dict(gated.state_dict(), strict=False)
    x = torch.randn(2, 9, 3)
    torch.testing.assert_close(run_cell(gated, x).features, run_cell(ungated, x).features)


def run_mingru_pytorch(cell, x):
    """Its layer has no bias, so the cell's bias enters as the weight of a constant input."""
    from minGRU_pytorch import minGRU

    weight = torch.cat([cell.project.weight, cell.project.bias.unsqueeze(1)], dim=1)
    return functional_call(minGRU(HIDDEN), {"to_hidden_and_gate.weight": weight}, F.pad(x, (0, 1), value=1))


def run_fla_gla(cell, x):
    q, k, v, gate = map(cell.by_head, cell.project(x).chunk(4, dim=-1))
    if cell.decay == "fixed":
        mixed = load_fla_function("retention", "naive_retention")(
            *(tensor.transpose(1, 2) for tensor in (q, k, v))
        ).transpose(1, 2)
    else:
        log_decay = cell.by_head(F.logsigmoid(cell.to_decay(x)) / 16) if cell.decay == "gated" else torch.zeros_like(k)
        mixed = load_fla_function("gla", "naive_recurrent_gla")(q, k, v, log_decay)[0]
    return cell.output((cell.norm(mixed) * F.silu(gate)).flatten(2))


def run_fla_delta_product(cell, x):
    rule = load_fla_function("gated_delta_product", "naive_recurrent_gated_delta_product")
    options = {"scale": cell.key_width**-0.5, "num_householder": cell.reflections}
    return references.run_deltanet(cell, x, lambda *tensors: rule(*tensors, **options)[0])


def make_chunked_reference(name):
    return partial(references.run_deltanet, rule=partial(references.CHUNKED_DELTA_RULES[name], chunk=8))


def run_fla_rwkv7(cell, x):
    """RWKV-7 is a case of the diagonal-plus-low-rank rule, which is what fla's own layer calls."""
    x_r, x_w, x_k, x_v, x_a, x_g = (torch.lerp(x, F.pad(x, (0, 0, 1, -1)), shift) for shift in cell.shift)
    k, a = cell.to_key(x_k), torch.sigmoid(cell.rate_bias + cell.to_rate(x_a))
    u = F.normalize(cell.by_head(k * cell.removal_scale), dim=-1)
    log_w = -0.6065306597 * torch.sigmoid(cell.decay_bias + cell.to_decay(x_w))
    k = k + k * (a - 1) * cell.replacement_mix
    r, k, v, a, log_w = map(cell.by_head, (cell.to_receptance(x_r), k, cell.to_value(x_v), a, log_w))
    heads_first = (tensor.transpose(1, 2) for tensor in (r * cell.key_width**0.5, k, v, -u, u * a, log_w))
    mixed = load_fla_function("generalized_delta_rule/dplr", "dplr_recurrence")(*heads_first)[0].transpose(1, 2)
    mixed = F.group_norm(mixed.reshape(-1, HIDDEN), cell.heads, cell.norm.weight, cell.norm_bias, 64e-5).view_as(x)
    correct_output = load_fla_function("rwkv7", "naive_gate_output_correction")
    return cell.output(correct_output(mixed, r, k, cell.by_head(cell.bonus_scale), v, cell.to_gate(x_g)))


def run_xlstm_mlstm(cell, x):
    weights = {
        "qkv_opreact.weight": cell.project.weight,
        "ifgate_preact.weight": cell.to_gates.weight,
        "ifgate_preact.bias": cell.to_gates.bias,
        "multihead_norm.weight": cell.norm.weight,
        "out_proj.weight": cell.output.weight,
    }
    return references.run_peer_layer("mlstm", cell, x, weights, chunk=8)


def run_xlstm_slstm(cell, x):
    from xlstm.blocks.slstm.cell import sLSTMCell, sLSTMCellConfig
    from xlstm.components.ln import MultiHeadLayerNorm

    layer = sLSTMCell(sLSTMCellConfig(HIDDEN, cell.heads, backend="vanilla", dtype="float32"))
    by_gate = cell.from_input(x).unflatten(-1, (cell.heads, 4, -1)).transpose(2, 3).flatten(2)
    weights = {"_recurrent_kernel_": cell.from_state.mT, "_bias_": torch.zeros(4 * HIDDEN)}
    hidden = functional_call(layer, weights, by_gate, strict=True)[0]
    norm = MultiHeadLayerNorm(HIDDEN, residual_weight=False)
    return functional_call(norm, {"weight": cell.norm.weight}, hidden).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("arguments", "package", "reference"),
    [
        ("mingru", "minGRU_pytorch", run_mingru_pytorch),
        ("mamba", "mambapy", references.run_mamba),
        ("mamba2", "transformers", partial(references.run_mamba2, chunk=8)),
        ("gla", "fla", run_fla_gla),
        ("gla decay=fixed", "fla", run_fla_gla),
        ("gla decay=none", "fla", run_fla_gla),
        ("deltanet", "fla", make_chunked_reference("fla")),
        ("deltanet gated=true", "fla", make_chunked_reference("fla, gated")),
        ("deltanet gated=true negative_eigenvalues=true", "transformers", make_chunked_reference("transformers")),
        ("deltanet negative_eigenvalues=true reflections=2", "fla", run_fla_delta_product),
        ("deltanet gated=true negative_eigenvalues=true reflections=3", "fla", run_fla_delta_product),
        ("gated_deltanet", "transformers", partial(references.run_gated_deltanet, chunk=8)),
        ("gated_deltanet", "fla", make_chunked_reference("fla, gated")),
        ("kda", "transformers", partial(references.run_kda_layer, chunk=8)),
        ("kda negative_eigenvalues=true", "fla", references.run_kda),
        ("titans depth=1", "fla", references.run_titans),
        ("titans depth=1 momentum=false decay=false", "fla", references.run_titans),
        ("mesanet", "fla", references.run_mesanet),
        ("rglru", "transformers", references.run_rglru),
        ("self_attention forget_gate=true", "fla", references.run_forgetting_attention),
        ("self_attention forget_gate=true window=5", "fla", references.run_forgetting_attention),
        ("mlstm", "xlstm", run_xlstm_mlstm),
        ("slstm", "xlstm", run_xlstm_slstm),
        ("rwkv7", "fla", run_fla_rwkv7),
    ],
)
def test_matches_outside_code(arguments, package, reference):
    if not find_spec(package):
        pytest.skip(f"needs {package}: run `make peers`")
    assert_agrees(build_perturbed(parse_model(arguments)), torch.randn(3, 24, HIDDEN), reference, tolerance=1e-4)
