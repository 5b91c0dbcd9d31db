"""The linear RNNs as their papers write them: one example and one head at a time, with dense transition matrices,
complex numbers, and no stabilisers. Each yields the outputs for a sequence of vectors, from a cell's weights."""

import math

import torch
from torch.nn.functional import gelu, silu, softplus


def rms_normalise(x, eps=1e-5):
    return x / (x.square().mean() + eps).sqrt()


def standardise(x, eps=1e-5):
    return rms_normalise(x - x.mean(), eps)


def l2_normalise(x, eps=1e-6):
    return x / (x @ x + eps).sqrt()


def convolve(cell, options, us):
    """Return the causal convolution of the rows of `us` with the cell's filter, whose last row weighs the present."""
    span = 4 if options.conv is None else options.conv
    if not span:
        return us
    bias = 0 if cell.conv.bias is None else cell.conv.bias
    return [
        bias + sum(cell.conv.weight[-1 - lag] * us[t - lag] for lag in range(min(span, t + 1))) for t in range(len(us))
    ]


def compute_mingru(cell, options, xs):
    (W, W_z), (b, b_z) = cell.project.weight.chunk(2), cell.project.bias.chunk(2)
    h = 0
    for x in xs:
        z, c = torch.sigmoid(W_z @ x + b_z), torch.stack([s + 0.5 if s >= 0 else s.sigmoid() for s in W @ x + b])
        h = (1 - z) * h + z * c
        yield h


def compute_lru(cell, options, xs):
    eigenvalues = torch.exp(-cell.nu.exp() + 1j * cell.theta.exp())
    B, C = torch.complex(*cell.to_state.chunk(2)), torch.complex(*cell.output.weight.chunk(2, dim=1)).conj()
    h = 0
    for x in cell.encoder(xs):
        h = eigenvalues * h + cell.log_gamma.exp() * (B @ (x + 0j))
        yield (C @ h).real + cell.skip * x


def compute_ssm_decay(step, log_rate, options):
    decay = torch.exp(-step * log_rate.exp())
    return 2 * decay - 1 if options.negative_eigenvalues else decay


def compute_mamba(cell, options, xs):
    N, channels = options.state_size, options.expand * options.hidden
    h = [xs.new_zeros(N)] * channels
    us, zs = cell.project(xs).chunk(2, dim=1)
    for u, z in zip(map(silu, convolve(cell, options, us)), silu(zs), strict=True):
        selected = cell.select.weight @ u
        B, C = selected[-2 * N : -N], selected[-N:]
        step = softplus(cell.to_step.weight @ selected[: -2 * N] + cell.discretise.bias)
        for c in range(channels):
            h[c] = compute_ssm_decay(step[c], cell.discretise.log_rate[:, c], options) * h[c] + step[c] * B * u[c]
        yield cell.output.weight @ (z * (torch.stack(h) @ C + cell.skip * u))


def compute_mamba2(cell, options, xs):
    N, channels, heads = options.state_size, options.expand * options.hidden, cell.heads
    S = [0] * heads
    zs, us, steps = cell.project(xs).split([channels, channels + 2 * N, heads], dim=1)
    for z, convolved, step in zip(zs, convolve(cell, options, us), steps, strict=True):
        u, B, C = convolved.split([channels, N, N])
        step, y = softplus(step + cell.discretise.bias), []
        for h, v in enumerate(silu(u).chunk(heads)):
            S[h] = compute_ssm_decay(step[h], cell.discretise.log_rate[h], options) * S[h] + step[h] * silu(B).outer(v)
            y.append(S[h].T @ silu(C) + cell.skip[h] * v)
        yield cell.output.weight @ (cell.norm.weight * rms_normalise(silu(z) * torch.cat(y)))


def compute_gla(cell, options, xs):
    heads, width = cell.heads, options.hidden // cell.heads
    S = [xs.new_zeros(width, width)] * heads
    for x in xs:
        (q, k, v, r), y = (cell.project.weight @ x).view(4, heads, width), []
        for h in range(heads):
            if options.decay == "gated":
                a = cell.to_decay(x).view(heads, width)[h].sigmoid() ** (1 / 16)
            else:
                a = xs.new_full([width], 1 - 2 ** (-5 - h) if options.decay == "fixed" else 1)
            S[h] = a.diag() @ S[h] + k[h].outer(v[h])
            y.append(silu(r[h]) * cell.norm.weight * rms_normalise(S[h].T @ q[h] / math.sqrt(width)))
        yield cell.output.weight @ torch.cat(y)


def compute_deltanet(cell, options, xs):
    heads, width, n = cell.heads, options.hidden // cell.heads, options.reflections
    S, identity = [xs.new_zeros(width, width)] * heads, torch.eye(width)
    activation = silu if options.activation == "silu" else torch.clone
    for x, convolved in zip(xs, convolve(cell, options, cell.project(xs)), strict=True):
        vectors, y = convolved.view(1 + 2 * n, heads, width), []
        betas = (cell.to_beta.weight @ x).view(n, heads).sigmoid()
        betas = (1.2 * betas - 0.1).clip(0, 1) if options.clip_beta else betas
        betas = 2 * betas if options.negative_eigenvalues else betas
        for h in range(heads):
            if options.gated:
                step = softplus(cell.to_step.weight[h] @ x + cell.discretise.bias[h])
                S[h] = torch.exp(-step * cell.discretise.log_rate[h].exp()) * S[h]
            for j in range(n):
                k, v, beta = l2_normalise(activation(vectors[1 + j, h])), silu(vectors[1 + n + j, h]), betas[j, h]
                S[h] = (identity - beta * k.outer(k)) @ S[h] + beta * k.outer(v)
            y.append(
                cell.norm.weight * rms_normalise(S[h].T @ l2_normalise(activation(vectors[0, h])) / math.sqrt(width))
            )
        yield cell.output.weight @ (torch.cat(y) * (silu(cell.to_gate.weight @ x) if options.gated else 1))


def compute_mlstm(cell, options, xs):
    heads, width = cell.heads, options.hidden // cell.heads
    C, n = [0] * heads, [0] * heads
    for x in xs:
        (q, k, v, o), y = (cell.project.weight @ x).view(4, heads, width), []
        i, f = cell.to_gates(x).view(2, heads)
        for h in range(heads):
            C[h] = f[h].sigmoid() * C[h] + i[h].exp() * k[h].outer(v[h]) / math.sqrt(width)
            n[h] = f[h].sigmoid() * n[h] + i[h].exp() * k[h] / math.sqrt(width)
            y.append(o[h].sigmoid() * standardise(C[h].T @ q[h] / max((n[h] @ q[h]).abs(), 1)))
        yield cell.output.weight @ (cell.norm.weight * torch.cat(y))


def compute_slstm(cell, options, xs):
    heads, width = cell.heads, options.hidden // cell.heads
    R = torch.block_diag(*cell.from_state).T
    h, c, n = xs.new_zeros(heads, width), 0, 0
    for x in xs:
        i, f, z, o = (cell.from_input(x) + R @ h.flatten()).view(heads, 4, width).unbind(1)
        c = f.sigmoid() * c + i.exp() * z.tanh()
        n = f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
        yield cell.norm.weight * torch.cat([standardise(head) for head in h])


def compute_rwkv7(cell, options, xs):
    """As in the paper, the state is value × key, and is multiplied from the right."""
    heads, width = cell.heads, options.hidden // cell.heads
    S, previous = [xs.new_zeros(width, width)] * heads, torch.zeros_like(xs[0])
    for x in xs:
        x_r, x_w, x_k, x_v, x_a, x_g = (1 - cell.shift) * x + cell.shift * previous
        r, k, v = cell.to_receptance.weight @ x_r, cell.to_key.weight @ x_k, cell.to_value.weight @ x_v
        d = cell.decay_bias + cell.to_decay.up @ torch.tanh(cell.to_decay.down @ x_w)
        w = torch.exp(-torch.exp(-softplus(-d) - 0.5))
        a = torch.sigmoid(cell.rate_bias + cell.to_rate.up @ cell.to_rate.down @ x_a)
        g = cell.to_gate.up @ torch.sigmoid(cell.to_gate.down @ x_g)
        removal, replacement = k * cell.removal_scale, k * torch.lerp(torch.ones_like(a), a, cell.replacement_mix)
        y, previous = [], x
        for h, index in enumerate(torch.arange(options.hidden).chunk(heads)):
            u = l2_normalise(removal[index], 1e-12)
            S[h] = S[h] @ (w[index].diag() - u.outer(a[index] * u)) + v[index].outer(replacement[index])
            bonus = r[index] @ (cell.bonus_scale[index] * replacement[index]) * v[index]
            y.append(cell.norm.weight[index] * standardise(S[h] @ r[index], 64e-5) + cell.norm_bias[index] + bonus)
        yield cell.output.weight @ (g * torch.cat(y))


compute_gated_deltanet = compute_deltanet


def compute_kda(cell, options, xs):
    heads, width = cell.heads, options.hidden // cell.heads
    S, identity = [xs.new_zeros(width, width)] * heads, torch.eye(width)
    for x, convolved in zip(xs, convolve(cell, options, cell.project(xs)), strict=True):
        (q, k, v), y = silu(convolved).view(3, heads, width), []
        betas = (2 if options.negative_eigenvalues else 1) * cell.to_beta(x).sigmoid()
        steps = softplus(cell.to_step(x) + cell.step_bias).view(heads, width)
        for h in range(heads):
            a, key = torch.exp(-cell.log_rate[h].exp() * steps[h]), l2_normalise(k[h])
            S[h] = (identity - betas[h] * key.outer(key)) @ a.diag() @ S[h] + betas[h] * key.outer(v[h])
            y.append(cell.norm.weight * rms_normalise(S[h].T @ l2_normalise(q[h]) / math.sqrt(width)))
        yield cell.output.weight @ (cell.to_gate(x).sigmoid() * torch.cat(y))


def compute_mamba3(cell, options, xs):
    """The paper's first form: the transition rotates the state, and B and C are not rotated."""
    N, channels, heads = options.state_size, options.expand * options.hidden, cell.heads
    S, previous = ([xs.new_zeros(N, channels // heads)] * heads for _ in range(2))
    for x in xs:
        z, u, B, C, step, A, mix, omega = cell.project(x).split([channels, channels, N, N, heads, heads, heads, N // 4])
        step, y = softplus(step + cell.step_bias), []
        for h, v in enumerate(u.chunk(heads)):
            rotation = torch.eye(N, dtype=xs.dtype)
            for i, angle in enumerate(step[h] * math.pi * omega.tanh()):
                j = N // 4 + i
                rotation[[i, i, j, j], [i, j, i, j]] = torch.stack(
                    [angle.cos(), angle.sin(), -angle.sin(), angle.cos()]
                )
            rate = 1 + A[h] if A[h] >= 0 else 1 / (1 - A[h])
            transition = torch.exp(-step[h] * rate) * rotation
            current = (cell.key_norm.weight * rms_normalise(B) + cell.key_bias.view(heads, N)[h]).outer(v)
            weight = mix[h].sigmoid()
            S[h] = transition @ (S[h] + (1 - weight) * step[h] * previous[h]) + weight * step[h] * current
            previous[h] = current
            query = cell.query_norm.weight * rms_normalise(C) + cell.query_bias.view(heads, N)[h]
            y.append(S[h].T @ query + cell.skip[h] * v)
        yield cell.output.weight @ (silu(z) * torch.cat(y))


def compute_titans(cell, options, xs):
    """Autograd gives the gradient of the inner loss."""
    heads, width = cell.heads, options.hidden // cell.heads
    W = [[weight[h] for weight in cell.initial_weights] for h in range(heads)]
    M = [[0] * options.depth] * heads

    def predict(h, x):
        z = x @ W[h][0] if options.depth == 1 else gelu(x @ W[h][0]) @ W[h][1]
        return x + cell.memory_scale.chunk(heads)[h] * standardise(z, 1e-6) + cell.memory_bias.chunk(heads)[h]

    for x, convolved in zip(xs, convolve(cell, options, cell.project(xs)), strict=True):
        (q, k, v), y = silu(convolved).view(3, heads, width), []
        for h in range(heads):
            theta = cell.to_rate(x)[h].sigmoid() / width
            eta = cell.to_momentum(x)[h].sigmoid() if options.momentum else 0
            alpha = cell.to_decay(x)[h].sigmoid() if options.decay else 0
            W[h] = [weight.clone() for weight in W[h]]  # a partial derivative: nothing else depends on the copy
            loss = (predict(h, l2_normalise(k[h])) - v[h]).square().sum() / 2
            gradients = torch.autograd.grad(loss, W[h], create_graph=True)
            M[h] = [eta * momentum - theta * gradient for momentum, gradient in zip(M[h], gradients, strict=True)]
            W[h] = [(1 - alpha) * weight + momentum for weight, momentum in zip(W[h], M[h], strict=True)]
            y.append(predict(h, l2_normalise(q[h])))
        mixed = cell.norm.weight * standardise(torch.cat(y), 1e-6) + cell.norm.bias
        yield cell.output.weight @ (gelu(cell.to_gate(x)) * mixed)


def compute_mesanet(cell, options, xs):
    """Each step solves the weighted ridge regression on all earlier pairs directly."""
    heads, width = cell.heads, options.hidden // cell.heads
    vectors = silu(torch.stack(list(convolve(cell, options, cell.project(xs))))).view(-1, 2, heads, width)
    values, ridge = cell.to_value(xs).view(-1, heads, width), 0.25 + softplus(cell.ridge).view(heads, width)
    betas, gammas = cell.to_beta(xs).sigmoid(), cell.to_decay(xs).sigmoid()
    for t in range(len(xs)):
        y = []
        for h in range(heads):
            K = torch.stack([l2_normalise(k) for k in vectors[: t + 1, 1, h]])
            weights = torch.stack([betas[s, h] * gammas[s + 1 : t + 1, h].prod() for s in range(t + 1)]).diag()
            Phi = torch.linalg.solve(K.T @ weights @ K + ridge[h].diag(), K.T @ weights @ values[: t + 1, h])
            y.append(cell.norm.weight * rms_normalise(Phi.T @ l2_normalise(vectors[t, 0, h])))
        yield cell.output.weight @ torch.cat(y)


def compute_rglru(cell, options, xs):
    W_i, W_r = (torch.block_diag(*blocks).T for blocks in cell.gate_weight.chunk(2, dim=2))
    b_i, b_r = (bias.flatten() for bias in cell.gate_bias.view(cell.heads, -1).chunk(2, dim=1))
    (us, gates), h = cell.project(xs).chunk(2, dim=1), 0
    for u, gate in zip(convolve(cell, options, us), gates, strict=True):
        a = torch.sigmoid(-cell.rate) ** (8 * torch.sigmoid(W_r @ u + b_r))
        h = a * h + (1 - a**2).sqrt() * torch.sigmoid(W_i @ u + b_i) * u
        yield cell.output(gelu(gate, approximate="tanh") * h)


def compute_m2rnn(cell, options, xs):
    N, hidden, heads = options.state_size, options.hidden, cell.heads
    S = [xs.new_zeros(N, hidden // heads)] * heads
    us, steps, gates = cell.project(xs).split([2 * N + hidden, heads, hidden], dim=1)
    for convolved, step, gate in zip(convolve(cell, options, us), steps, gates, strict=True):
        (q, k, values), y = silu(convolved).split([N, N, hidden]), []
        for h, v in enumerate(values.chunk(heads)):
            f = torch.sigmoid(-step[h] - cell.discretise.bias[h]) ** cell.discretise.log_rate[h].exp()
            S[h] = f * S[h] + (1 - f) * torch.tanh(S[h] @ cell.transition[h] + k.outer(v))
            y.append(S[h].T @ q + cell.skip.chunk(heads)[h] * v)
        yield cell.output.weight @ (cell.norm.weight * rms_normalise(silu(gate) * torch.cat(y)))


def compute_self_attention(layer, options, xs):
    """The Forgetting Transformer: the product of the later forget gates multiplies each exponentiated score."""
    heads, width = layer.heads, options.hidden // layer.heads
    q, k, v = layer.project(xs).view(-1, 3, heads, width).unbind(1)
    f = layer.to_forget(xs).sigmoid()
    for t in range(len(xs)):
        y, steps = [], range(max(0, t + 1 - (options.window or len(xs))), t + 1)
        for h in range(heads):
            weights = torch.stack(
                [f[s + 1 : t + 1, h].prod() * torch.exp(q[t, h] @ k[s, h] / width**0.5) for s in steps]
            )
            y.append(weights @ v[steps, h] / weights.sum())
        yield layer.join(torch.cat(y))
