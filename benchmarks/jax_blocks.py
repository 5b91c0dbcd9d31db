"""The baseline for a small network: whole updates of one block in tuned JAX, on the shapes of `mqar` with 8 pairs.

Its batches are ready, many updates share one call, the embedding is a look-up, only the recurrence is a loop, and the
MLP and the readout run on the scored steps alone.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, HEAD_COUNT, KERNEL_SIZE, BATCH_SIZE = 32, 2, 4, 32
STEP_COUNT, ANSWER_COUNT, INPUT_SIZE, TARGET_SIZE = 24, 8, 81, 16
UPDATES_PER_CALL = 50


def normalize_rms(x, gain):
    return gain * x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)


def mix_gru(weights, x):
    def run_step(hidden, projected):
        recurrent = hidden @ weights["recurrent"]
        reset, update = jnp.split(jax.nn.sigmoid(projected[:, : 2 * WIDTH] + recurrent[:, : 2 * WIDTH]), 2, -1)
        candidate = jnp.tanh(projected[:, 2 * WIDTH :] + reset * recurrent[:, 2 * WIDTH :])
        hidden = candidate + update * (hidden - candidate)
        return hidden, hidden

    return jax.lax.scan(run_step, jnp.zeros_like(x[0]), x @ weights["projection"])[1]


def scan_delta_rule(query, key, value, beta):
    def run_step(memory, inputs):
        query, key, value, beta = inputs
        error = beta * (value - (key[..., None] * memory).sum(-2))
        memory = memory + key[..., None] * error[..., None, :]
        return memory, (query[..., None] * memory).sum(-2)

    memory = jnp.zeros((*key.shape[1:], value.shape[-1]))
    return jax.lax.scan(jax.checkpoint(run_step, prevent_cse=False), memory, (query, key, value, beta))[1]


def solve_delta_rule(*inputs):
    query, key, value, beta = (jnp.moveaxis(array, 0, 2) for array in inputs)
    interactions = jnp.tril((beta * key) @ key.mT, -1)
    errors = jax.scipy.linalg.solve_triangular(interactions, beta * value, lower=True, unit_diagonal=True)
    return jnp.moveaxis(jnp.tril(query @ key.mT) @ errors, 2, 0)


def make_deltanet(apply_rule):
    def mix_deltanet(weights, x):
        projected = jax.nn.silu(x @ weights["projection"]).reshape(STEP_COUNT, BATCH_SIZE, 3, HEAD_COUNT, -1)
        query, key, value = (projected[:, :, index] for index in range(3))
        query, key = (a * jax.lax.rsqrt(jnp.square(a).sum(-1, keepdims=True) + 1e-6) for a in (query, key))
        heads = apply_rule(query, key, value, jax.nn.sigmoid(x @ weights["beta"])[..., None])
        return normalize_rms(heads, weights["head_gain"]).reshape(x.shape) @ weights["output"]

    return mix_deltanet


DELTANET_SHAPES = {"beta": (WIDTH, HEAD_COUNT), "head_gain": (WIDTH // HEAD_COUNT,), "output": (WIDTH, WIDTH)}
MIXERS = {
    "gru": [(mix_gru, {"recurrent": (WIDTH, 3 * WIDTH)})],
    "deltanet": [(make_deltanet(rule), DELTANET_SHAPES) for rule in (scan_delta_rule, solve_delta_rule)],
}
"""Each mixer's forms, with the shapes of its own weights."""


def make_training_call(mix, mixer_shapes) -> Callable[[], object]:
    """Return a function that runs `UPDATES_PER_CALL` updates, with clipping and Adam."""

    def compute_loss(weights, inputs, targets):
        x = weights["embedding"][inputs]
        history = jnp.pad(normalize_rms(x, weights["gains"][0]), ((KERNEL_SIZE - 1, 0), (0, 0), (0, 0)))
        taps = (weights["kernel"][lag] * history[lag : lag + STEP_COUNT] for lag in range(KERNEL_SIZE))
        x = (x + mix(weights, sum(taps)))[-ANSWER_COUNT:]
        hidden = jax.nn.gelu(normalize_rms(x, weights["gains"][1]) @ weights["mlp_in"] + weights["mlp_bias"])
        logits = normalize_rms(x + hidden @ weights["mlp_out"], weights["gains"][2]) @ weights["readout"]
        return -(jax.nn.one_hot(targets, TARGET_SIZE) * jax.nn.log_softmax(logits)).sum(-1).mean()

    def run_update(state, batch):
        gradients, next_state = jax.grad(compute_loss)(state[0], *batch), ({}, {}, {})
        scale = jnp.minimum(1, jax.lax.rsqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values())))
        for name, gradient in gradients.items():
            mean = next_state[1][name] = 0.9 * state[1][name] + 0.1 * scale * gradient
            variance = next_state[2][name] = 0.999 * state[2][name] + 0.001 * jnp.square(scale * gradient)
            next_state[0][name] = state[0][name] - 1e-4 * mean / (jnp.sqrt(variance) + 1e-8)
        return next_state, None

    generator = np.random.default_rng(0)
    shapes = mixer_shapes | {
        "embedding": (INPUT_SIZE, WIDTH),
        "gains": (3, WIDTH),
        "kernel": (KERNEL_SIZE, WIDTH),
        "projection": (WIDTH, 3 * WIDTH),
        "mlp_in": (WIDTH, 2 * WIDTH),
        "mlp_bias": (2 * WIDTH,),
        "mlp_out": (2 * WIDTH, WIDTH),
        "readout": (WIDTH, TARGET_SIZE),
    }
    weights = {name: jnp.asarray(generator.normal(0, 0.2, shape), jnp.float32) for name, shape in shapes.items()}
    batches = tuple(
        jnp.asarray(generator.integers(size, size=(UPDATES_PER_CALL, count, BATCH_SIZE)))
        for size, count in ((INPUT_SIZE, STEP_COUNT), (TARGET_SIZE, ANSWER_COUNT))
    )
    zeros = jax.tree.map(jnp.zeros_like, weights)
    train = jax.jit(lambda state: jax.lax.scan(run_update, state, batches)[0])
    return lambda: jax.block_until_ready(train((weights, zeros, zeros)))
