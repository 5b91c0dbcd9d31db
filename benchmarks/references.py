"""Our cells' layers, computed for a whole sequence by third-party code. `make peers` installs that code.

Each function maps (batch, time, inputs) to (batch, time, hidden) with the cell's own weights, so gradients reach them.
The tests check that they agree with the cells, and the benchmark times them.
"""

import re
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.func import functional_call
from torch.nn import functional as F

from benchmarks.peer_layers import BUILDERS

CORRECTIONS = {
    # The code divides only the second term, where the comment above it, and the layer norm's gradient, divide both.
    "titans": ("D * grad - grad.sum(-1, keepdim=True) / (rstd * D)", "(D * grad - grad.sum(-1, True)) / (rstd * D)"),
}
"""By fla operator, a faulty expression and its replacement."""


@cache
def load_fla_function(operator, function):
    """Load `function` from the `naive.py` of fla's `operator` by path, since importing `fla.ops` needs Triton."""
    directory, namespace = Path(find_spec("fla").origin).parent / "ops" / operator, {}
    source = (directory / "naive.py").read_text()
    source = re.sub(
        rf"from fla\.ops\.{operator}\.(\w+) import .*", lambda match: (directory / f"{match[1]}.py").read_text(), source
    )
    if operator in CORRECTIONS:
        source = source.replace(*CORRECTIONS[operator])
    exec(source, namespace)
    return namespace[function]


@cache
def build_peer_layer(name, cell, chunk):
    return BUILDERS[name](cell, chunk)


def run_peer_layer(name, cell, x, weights, chunk=None):
    """Run the third-party layer for the mixer `name`, with all its parameters replaced by `weights`."""
    weights = {f"layer.{key}": weight for key, weight in weights.items()}
    return functional_call(build_peer_layer(name, cell, chunk), weights, x, strict=True)


def get_conv_weights(cell, prefix="conv1d"):
    """Return the parameters of the cell's convolution, in the layout of an `nn.Conv1d` called `prefix`."""
    bias = {} if cell.conv.bias is None else {f"{prefix}.bias": cell.conv.bias}
    return {f"{prefix}.weight": cell.conv.weight.T.unsqueeze(1).contiguous()} | bias


def convolve(cell, x):
    """Apply the cell's convolution to all steps of `x`, (batch, time, channels)."""
    weight = cell.conv.weight.T.unsqueeze(1)
    return F.conv1d(F.pad(x.mT, (cell.conv.span - 1, 0)), weight, cell.conv.bias, groups=x.shape[2]).mT.contiguous()


def normalise_vectors(x):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def run_mamba(cell, x):
    """mambapy's layer and parallel scan."""
    weights = {
        "in_proj.weight": cell.project.weight,
        "x_proj.weight": cell.select.weight,
        "dt_proj.weight": cell.to_step.weight,
        "dt_proj.bias": cell.discretise.bias,
        "A_log": cell.discretise.log_rate.T.contiguous(),
        "D": cell.skip,
        "out_proj.weight": cell.output.weight,
    }
    return run_peer_layer("mamba", cell, x, weights | get_conv_weights(cell))


def run_mamba2(cell, x, chunk):
    """transformers' Mamba-2 layer."""
    weights = {
        "in_proj.weight": cell.project.weight,
        "dt_bias": cell.discretise.bias,
        "A_log": cell.discretise.log_rate,
        "D": cell.skip,
        "norm.weight": cell.norm.weight,
        "out_proj.weight": cell.output.weight,
    }
    return run_peer_layer("mamba2", cell, x, weights | get_conv_weights(cell), chunk)


def get_delta_weights(cell):
    """Return the parameters that transformers' Gated DeltaNet and KDA layers name alike."""
    weights = dict(zip(("q_proj.weight", "k_proj.weight", "v_proj.weight"), cell.project.weight.chunk(3), strict=True))
    weights |= {"b_proj.weight": cell.to_beta.weight, "o_norm.weight": cell.norm.weight}
    return weights | {"o_proj.weight": cell.output.weight} | get_conv_weights(cell)


def run_gated_deltanet(cell, x, chunk):
    """transformers' Gated DeltaNet layer, of OLMo Hybrid."""
    weights = {
        "a_proj.weight": cell.to_step.weight,
        "g_proj.weight": cell.to_gate.weight,
        "dt_bias": cell.discretise.bias,
        "A_log": cell.discretise.log_rate,
    }
    return run_peer_layer("gated_deltanet", cell, x, weights | get_delta_weights(cell), chunk)


def run_kda_layer(cell, x, chunk):
    """transformers' Kimi Linear layer. Its output gate has no bias, so a forward hook adds the cell's."""
    weights = {
        "forget_gate.f_a_proj.weight": cell.to_step[0].weight,
        "forget_gate.f_b_proj.weight": cell.to_step[1].weight,
        "forget_gate.dt_bias": cell.step_bias,
        "forget_gate.A_log": cell.log_rate.view(1, 1, -1, 1),
        "g_a_proj.weight": cell.to_gate[0].weight,
        "g_b_proj.weight": cell.to_gate[1].weight,
    }
    gate_projection = build_peer_layer("kda", cell, chunk).layer.g_b_proj
    with gate_projection.register_forward_hook(lambda module, inputs, output: output + cell.to_gate[1].bias):
        return run_peer_layer("kda", cell, x, weights | get_delta_weights(cell), chunk)


def run_kda(cell, x, chunk=None):
    """fla's recurrence, or its chunked form, inside the cell's projections."""
    q, k, v = map(cell.by_head, F.silu(convolve(cell, cell.project(x))).chunk(3, dim=-1))
    log_decay = -cell.log_rate.exp().unsqueeze(-1) * cell.by_head(F.softplus(cell.to_step(x) + cell.step_bias))
    rule = load_fla_function("kda", "naive_recurrent_kda")
    if chunk:
        rule = partial(load_fla_function("kda", "naive_chunk_kda"), chunk_size=chunk)
    mixed = rule(normalise_vectors(q), normalise_vectors(k), v, log_decay, cell.max_beta * cell.to_beta(x).sigmoid())[0]
    return cell.output(cell.norm(mixed).flatten(2) * cell.to_gate(x).sigmoid())


def run_rglru(cell, x):
    """transformers' recurrent block, of RecurrentGemma."""
    weights = {
        "rg_lru.recurrent_param": cell.rate,
        "linear_out.weight": cell.output.weight,
        "linear_out.bias": cell.output.bias,
    }
    for index, (branch, gate) in enumerate([("x", "input"), ("y", "recurrent")]):
        weights[f"linear_{branch}.weight"] = cell.project.weight.chunk(2)[index]
        weights[f"linear_{branch}.bias"] = cell.project.bias.chunk(2)[index]
        weights[f"rg_lru.{gate}_gate_weight"] = cell.gate_weight.chunk(2, dim=2)[index]
        weights[f"rg_lru.{gate}_gate_bias"] = cell.gate_bias.view(cell.heads, -1).chunk(2, dim=1)[index]
    return run_peer_layer("rglru", cell, x, weights | get_conv_weights(cell, "conv_1d"))


def run_mesanet(cell, x, chunk=None):
    """fla's direct solve, or its chunked conjugate gradients, inside the cell's projections."""
    q, k = (normalise_vectors(cell.by_head(part)) for part in F.silu(convolve(cell, cell.project(x))).chunk(2, dim=-1))
    ridge = cell.by_head(F.softplus(cell.ridge) + 0.25)
    rule = load_fla_function("mesa_net", "naive_mesa_net_exact")
    if chunk:
        rule = partial(load_fla_function("mesa_net", "naive_mesa_net_CG"), chunk_size=chunk)
    mixed = rule(q, k, cell.by_head(cell.to_value(x)), F.logsigmoid(cell.to_decay(x)), ridge, cell.to_beta(x).sigmoid())
    return cell.output(cell.norm(mixed[0]).flatten(2))


def project_titans(cell, x):
    """Return q, k, v, θ, α and η, each (batch, time, heads, ...), and the inner norm's scale and bias."""
    q, k, v = map(cell.by_head, F.silu(convolve(cell, cell.project(x))).chunk(3, dim=-1))
    theta, alpha, eta = (
        gate and gate(x).sigmoid().unsqueeze(-1) for gate in (cell.to_rate, cell.to_decay, cell.to_momentum)
    )
    norm = cell.by_head(cell.memory_scale), cell.by_head(cell.memory_bias)
    return normalise_vectors(q), normalise_vectors(k), v, theta / cell.key_width, alpha, eta, norm


def run_titans(cell, x):
    """fla's Titans or TTT update at depth 1, which gives the memory after each step.

    The memory is read here as the papers read it, with the function that was trained: fla's residual is Wᵀq, not q.
    fla's TTT also trains a bias, which is discarded after each step.
    """
    q, k, v, theta, alpha, eta, norm = project_titans(cell, x)
    memories = [cell.initial_weights[0].expand(len(x), -1, -1, -1)]
    for end in range(1, x.shape[1] + 1):
        if cell.to_momentum:  # its loss has no factor ½
            q_t, k_t, v_t, *gates = (tensor[:, :end] for tensor in (q, k, v, theta / 2, alpha, eta))
            update = partial(load_fla_function("titans", "chunk_titans_linear_ref"), chunk_size=1, use_chunk=False)
            memories.append(update(q_t, k_t, v_t, *norm, *gates, initial_state=memories[0], output_final_state=True)[1])
        else:
            q_t, k_t, v_t, rate = (tensor[:, end - 1 : end].clone() for tensor in (q, k, v, theta))
            update = partial(load_fla_function("ttt", "chunk_ttt_linear_ref"), mini_batch_size=1)
            memories.append(update(q_t, k_t, v_t, *norm, rate, initial_state=memories[-1], output_final_state=True)[1])
    retrieved = torch.einsum("bthk,bthkv->bthv", q, torch.stack(memories[1:], 1))
    mixed = q + F.layer_norm(retrieved, retrieved.shape[-1:], eps=1e-6) * norm[0] + norm[1]
    return cell.output(F.gelu(cell.to_gate(x)) * cell.norm(mixed.flatten(2)))


def run_titans_mini_batches(cell, x, chunk):
    """fla's chunked Titans, for timing only: it takes all gradients of a chunk at the chunk's first weights."""
    q, k, v, theta, alpha, eta, norm = project_titans(cell, x)
    memory = cell.initial_weights[0].expand(len(x), -1, -1, -1)
    rule = load_fla_function("titans", "chunk_titans_linear_ref")
    mixed = rule(q, k, v, *norm, theta / 2, alpha, eta, chunk_size=chunk, initial_state=memory)[0]
    return cell.output(F.gelu(cell.to_gate(x)) * cell.norm(mixed.flatten(2)))


def run_forgetting_attention(layer, x):
    """fla's attention with a forget gate, inside the layer's projections."""
    q, k, v = layer.project(x).unflatten(-1, (3, layer.heads, -1)).unbind(2)
    attend = load_fla_function("forgetting_attn", "naive_forgetting_attn")
    return layer.join(attend(q, k, v, F.logsigmoid(layer.to_forget(x)), window_size=layer.window).flatten(2))


def run_deltanet(cell, x, rule):
    """A delta rule, `rule(q, k, v, log_decay, beta)`, inside the cell's projections.

    Its tensors are (batch, time, heads, ...). Those of k, v and β have a time step for each reflection.
    """

    def split_updates(tensor):
        return cell.by_head(tensor.reshape(len(x), x.shape[1] * cell.reflections, -1))

    query, keys, values = F.silu(convolve(cell, cell.project(x))).split(cell.widths, dim=-1)
    beta = split_updates(cell.max_beta * cell.to_beta(x).sigmoid()).squeeze(-1)
    log_decay = x.new_zeros(*x.shape[:2], cell.heads)
    if cell.gated:
        log_decay = -cell.discretise.log_rate.exp() * F.softplus(cell.to_step(x) + cell.discretise.bias)
    mixed = rule(
        normalise_vectors(cell.by_head(query)),
        normalise_vectors(split_updates(keys)),
        split_updates(values),
        log_decay,
        beta,
    )
    mixed = cell.norm(mixed).flatten(2)
    return cell.output(mixed * F.silu(cell.to_gate(x)) if cell.gated else mixed)


def run_transformers_rule(q, k, v, log_decay, beta, chunk):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    return torch_chunk_gated_delta_rule(q, k, v, log_decay, beta, chunk_size=chunk)[0]


def run_fla_gated_rule(q, k, v, log_decay, beta, chunk):
    return load_fla_function("gated_delta_rule", "naive_chunk_gated_delta_rule")(
        q, k, v, log_decay, beta, chunk_size=chunk
    )[0]


def run_fla_ungated_rule(q, k, v, log_decay, beta, chunk):
    """It has no decay, and needs a length that is a multiple of the chunk."""
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v, beta))
    return load_fla_function("delta_rule", "delta_rule_chunkwise")(*heads_first, chunk_size=chunk)[0].transpose(1, 2)


CHUNKED_DELTA_RULES = {
    "transformers": run_transformers_rule,
    "fla, gated": run_fla_gated_rule,
    "fla": run_fla_ungated_rule,
}
