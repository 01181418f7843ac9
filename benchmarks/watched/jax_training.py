"""A small network that JAX trains. Its steps are short, so an allocator's share of them is large."""

import time
from typing import Any

import numpy

LAYERS, WIDTH, ROWS, RATE = 4, 512, 256, 1.0


class Training:
    def __init__(self) -> None:
        import jax  # only now, so that the caller can choose its allocator
        import jax.numpy as jnp

        def loss_of(weights: list[Any], batch: Any) -> Any:
            values = batch
            for weight in weights:
                values = jnp.tanh(jnp.dot(values, weight, precision="highest"))
            return jnp.mean((values - batch) ** 2)

        def update(weights: list[Any], batch: Any) -> tuple[list[Any], Any]:
            loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
            return jax.tree.map(lambda weight, gradient: weight - RATE * gradient, weights, gradients), loss

        normal = numpy.random.default_rng(0).standard_normal
        self._weights = [jax.device_put(normal((WIDTH, WIDTH), "f4") / WIDTH**0.5) for _ in range(LAYERS)]
        self._batch = jax.device_put(normal((ROWS, WIDTH), "f4"))
        self._update = jax.jit(update)
        self.nbytes = sum(weight.nbytes for weight in self._weights)
        self.platform = self._batch.device.platform

    def step(self) -> Any:
        """Gives the loss, and does not wait for it."""
        self._weights, loss = self._update(self._weights, self._batch)
        return loss


# What a worker of the benchmark is asked to do.
_training: Training


def start(is_pooled: bool) -> None:
    global _training
    if is_pooled:
        import vrampool

        vrampool.install("jax")
    _training = Training()
    if _training.platform != "gpu":
        raise RuntimeError(f"JAX runs on the {_training.platform}")
    if is_pooled and not vrampool.stats().by_library.get("jax"):
        raise RuntimeError(f"JAX is not on the pool: {vrampool.install('jax')}")


def time_steps(count: int) -> float:
    """Microseconds a step."""
    began = time.perf_counter()
    for _ in range(count):
        loss = _training.step()
    loss.block_until_ready()
    return (time.perf_counter() - began) / count * 1e6
