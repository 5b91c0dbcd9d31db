"""The baseline: forward and backward pass of an NTM (LSTM 100, memory 128×20, 41 steps) in tuned JAX.

The step is recomputed in the backward pass, slots are the innermost axis, and content matching is an einsum.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, softmax, softplus

HIDDEN, SLOTS, WIDTH, STEPS = 100, 128, 20, 41


def address_memory(head, memory, previous_weights):
    key, strength, gate, shift, sharpness = jnp.split(head, [WIDTH, WIDTH + 1, WIDTH + 2, WIDTH + 5], -1)
    key, gate, shift = jnp.tanh(key), sigmoid(gate), softmax(shift)
    norms = ((memory**2).sum(1) + 1e-12) * ((key**2).sum(-1, keepdims=True) + 1e-12)
    match = softmax(softplus(strength) * jnp.einsum("bmn,bm->bn", memory, key) * jax.lax.rsqrt(norms))
    interpolated = gate * match + (1 - gate) * previous_weights
    shifted = sum(shift[:, i : i + 1] * jnp.roll(interpolated, i - 1, -1) for i in range(3))
    return softmax((1 + softplus(sharpness)) * jnp.log(shifted + 1e-12))


def compute_loss(weights, inputs):
    def run_step(state, x):
        h, c, memory, read_weights, write_weights, read = state
        i, f, g, o = jnp.split(jnp.concatenate([x, read, h], -1) @ weights["gates"], 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        heads = h @ weights["heads"]
        read_head, write_head, erase, add = jnp.split(heads, [WIDTH + 6, 2 * WIDTH + 12, 3 * WIDTH + 12], -1)
        read_weights = address_memory(read_head, memory, read_weights)
        write_weights = address_memory(write_head, memory, write_weights)
        read = jnp.einsum("bn,bmn->bm", read_weights, memory)
        memory += write_weights[:, None] * (jnp.tanh(add)[..., None] - memory * sigmoid(erase)[..., None])
        return (h, c, memory, read_weights, write_weights, read), jnp.concatenate([h, read], -1)

    batch = inputs.shape[1]
    zero, one_hot = jnp.zeros((batch, HIDDEN)), jnp.zeros((batch, SLOTS)).at[:, 0].set(1)
    initial_state = zero, zero, jnp.full((batch, WIDTH, SLOTS), 1e-6), one_hot, one_hot, jnp.zeros((batch, WIDTH))
    _, outputs = jax.lax.scan(jax.checkpoint(run_step, prevent_cse=False), initial_state, inputs)
    return jnp.square(outputs @ weights["out"]).mean()


def make_gradient_step(batch: int) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    shapes = {"gates": (9 + WIDTH + HIDDEN, 4 * HIDDEN), "heads": (HIDDEN, 4 * WIDTH + 12), "out": (HIDDEN + WIDTH, 8)}
    weights = {name: jnp.asarray(rng.normal(size=shape) * 0.1, jnp.float32) for name, shape in shapes.items()}
    inputs, compiled = jnp.asarray(rng.random((STEPS, batch, 9)), jnp.float32), jax.jit(jax.grad(compute_loss))
    return lambda: jax.block_until_ready(compiled(weights, inputs))
