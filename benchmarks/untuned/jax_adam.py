"""JAX trains a residual network of 200 million weights with Adam. A round is five jitted steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

BLOCKS, WIDTH, INNER_WIDTH, ROWS, STEPS = 6, 2048, 8192, 4096, 5
RATE, BETA_1, BETA_2 = 1e-4, 0.9, 0.999


def start() -> None:
    jax.devices("gpu")


def loss_of(weights: Any, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    values = inputs
    for up, down in weights:
        values = values + jax.nn.gelu(values @ up) @ down
    return jnp.mean((values - targets) ** 2)


@partial(jax.jit, donate_argnums=0)
def update(state: Any, inputs: jax.Array, targets: jax.Array) -> tuple[Any, jax.Array]:
    weights, means, squares, count = state
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs, targets)
    count += 1
    means = jax.tree.map(lambda mean, new: BETA_1 * mean + (1 - BETA_1) * new, means, gradients)
    squares = jax.tree.map(lambda square, new: BETA_2 * square + (1 - BETA_2) * new**2, squares, gradients)
    rate = RATE * jnp.sqrt(1 - BETA_2**count) / (1 - BETA_1**count)
    weights = jax.tree.map(
        lambda weight, mean, square: weight - rate * mean / (jnp.sqrt(square) + 1e-8), weights, means, squares
    )
    return (weights, means, squares, count), loss


def build() -> Callable[[], float]:
    keys = iter(jax.random.split(jax.random.key(0), 2 * BLOCKS + 2))

    def normal(rows: int, columns: int) -> jax.Array:
        return jax.random.normal(next(keys), (rows, columns))

    weights = [(0.01 * normal(WIDTH, INNER_WIDTH), 0.01 * normal(INNER_WIDTH, WIDTH)) for _ in range(BLOCKS)]
    means, squares = jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights)
    state = weights, means, squares, jnp.zeros((), "float32")
    inputs, targets = normal(ROWS, WIDTH), normal(ROWS, WIDTH)
    jax.block_until_ready((state, inputs, targets))

    def train() -> float:
        nonlocal state
        for _ in range(STEPS):
            state, loss = update(state, inputs, targets)
        jax.block_until_ready(state)
        return float(loss)

    return train
