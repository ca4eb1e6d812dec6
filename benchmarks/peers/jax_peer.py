"""JAX under jit, on the CPU, waiting for every result."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.peers import Adapter, Formulations
from benchmarks.peers.jax_further import FURTHER
from benchmarks.pullbacks import joined
from benchmarks.tables.core import Workload


def _conv2d_channels_last(x: Array, w: Array) -> Array:
    x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    y = lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return y.transpose(0, 3, 1, 2)


def _attention(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(*(x.swapaxes(0, 1) for x in (q, k, v)), scale=0.125).swapaxes(0, 1)


FORMULATIONS: dict[str, Formulations] = FURTHER | {
    "conv2d": {"conv": lambda x, w: lax.conv(x, w, (1, 1), "VALID"), "channels last": _conv2d_channels_last},
    "softmax": {"softmax": jax.nn.softmax},
    "bias_gelu": {"gelu": lambda x, bias, residual: jax.nn.gelu(x + bias, approximate=True) + residual},
    "attention": {
        "dot_product_attention": _attention,
        "softmax": lambda q, k, v: jax.nn.softmax(q @ k.swapaxes(1, 2) * 0.125) @ v,
    },
}


def _blocking(function: Callable[..., Array]) -> Callable[..., Array]:
    compiled = jax.jit(function)
    return lambda *arguments: jax.block_until_ready(compiled(*arguments))


def _written(row: str, workload: Workload) -> Formulations:
    return FORMULATIONS.get(row, {"reference": partial(workload.reference, jnp)})


def _formulations(row: str, workload: Workload) -> Formulations:
    return {name: _blocking(function) for name, function in _written(row, workload).items()}


def _both_passes(function: Callable[..., Array], *arguments: Array) -> tuple[Array, ...]:
    out, pullback = jax.vjp(function, *arguments[:-1])
    return out, *pullback(arguments[-1])


def _with_backward(row: str, workload: Workload) -> Formulations:
    return {name: _blocking(partial(_both_passes, function)) for name, function in _written(row, workload).items()}


ADAPTER = Adapter(_formulations, lambda x: jax.device_put(x, jax.devices("cpu")[0]).block_until_ready())
GRADIENTS = Adapter(_with_backward, ADAPTER.from_numpy, joined)
