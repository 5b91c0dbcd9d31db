"""The LSTM and DeltaNet in tuned JAX: only the recurrence is in the loop, which may be unrolled."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, silu


def run_lstm(weights, x, unroll):
    def run_step(state, gates):
        h, c = state
        i, f, g, o = jnp.split(gates + h @ weights["state"], 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    initial = jnp.zeros(x.shape[1:])
    return jax.lax.scan(run_step, (initial, initial), x @ weights["gates"], unroll=unroll)[1]


def run_deltanet(weights, x, unroll, heads=2):
    def run_step(state, inputs):
        query, key, value, beta = inputs
        error = value - jnp.sum(key[..., None] * state, -2)
        state = state + key[..., None] * (beta[..., None] * error)[..., None, :]
        return state, jnp.sum(query[..., None] * state, -2)

    def normalize(vectors, reduce):
        return vectors * jax.lax.rsqrt(reduce(vectors**2, -1, keepdims=True) + 1e-6)

    query, key, value = jnp.split(silu(x @ weights["qkv"]).reshape(*x.shape[:2], 3 * heads, -1), 3, 2)
    inputs = normalize(query, jnp.sum), normalize(key, jnp.sum), value, sigmoid(x @ weights["state"][:, :heads])
    mixed = jax.lax.scan(run_step, jnp.zeros((*key.shape[1:], key.shape[-1])), inputs, unroll=unroll)[1]
    return normalize(mixed, jnp.mean).reshape(x.shape) @ weights["output"]


def list_gradient_steps(name: str, hidden: int, batch: int, step_count: int) -> list[Callable[[], object]]:
    """Return a forward and backward pass of the layer `name` for each of several unroll factors."""
    rng, layer = np.random.default_rng(0), {"lstm": run_lstm, "deltanet": run_deltanet}[name]
    widths = {"gates": 4, "state": 4, "qkv": 3, "output": 1}
    weights = {key: jnp.asarray(rng.normal(0, 0.05, (hidden, n * hidden)), jnp.float32) for key, n in widths.items()}
    x = jnp.asarray(rng.normal(size=(step_count, batch, hidden)), jnp.float32)
    gradient = jax.jit(
        jax.grad(lambda weights, x, unroll: jnp.square(layer(weights, x, unroll)).mean()), static_argnums=2
    )
    return [partial(lambda unroll: jax.block_until_ready(gradient(weights, x, unroll)), unroll) for unroll in (1, 8)]
