"""The second set of rows in JAX."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.peers import Formulations
from benchmarks.tables.further import BINS, STEPS


def _channels_last(x: Array, w: Array, step: int = 1, padding: str = "VALID") -> Array:
    return lax.conv_general_dilated(x, w, (step, step), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _convolutions(step: int, padding: str) -> Formulations:
    def turned(x: Array, w: Array) -> Array:
        return _channels_last(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), step, padding).transpose(0, 3, 1, 2)

    return {"conv": lambda x, w: lax.conv(x, w, (step, step), padding), "channels last": turned}


def _depthwise(x: Array, w: Array) -> Array:
    rows, cols = x.shape[2] - 2, x.shape[3] - 2
    return sum(x[:, :, r : r + rows, s : s + cols] * w[:, r, s, None, None] for r in range(3) for s in range(3))


def _recurrence(gate: Array, x: Array) -> Array:
    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        state = inputs[0] * state + inputs[1]
        return state, state

    return lax.scan(step, jnp.zeros_like(x[:, 0]), (gate.swapaxes(0, 1), x.swapaxes(0, 1)))[1].swapaxes(0, 1)


def _n_body(position: Array, mass: Array) -> Array:
    apart = [axis - axis[:, None] for axis in position.T]
    weight = mass * lax.rsqrt(sum(each * each for each in apart) + 0.01) ** 3
    return jnp.stack([(weight * each).sum(1) for each in apart], 1)


def _sparse_product(starts: Array, columns: Array, values: Array, dense: Array) -> Array:
    count = len(starts) - 1
    rows = jnp.repeat(jnp.arange(count), jnp.diff(starts), total_repeat_length=len(values))
    return jax.ops.segment_sum(values[:, None] * dense[columns], rows, count, indices_are_sorted=True)


def _heat(x: Array) -> Array:
    def step(_: Array, now: Array) -> Array:
        return now.at[1:-1, 1:-1].set(0.25 * (now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:]))

    return lax.fori_loop(0, STEPS, step, x)


FURTHER: dict[str, Formulations] = {
    "triangular_solve": {"solve": lambda lower, b: jax.scipy.linalg.solve_triangular(lower, b, lower=True)},
    "cholesky": {"cholesky": lambda a: lax.linalg.cholesky(a, symmetrize_input=False)},
    "syrk": {"tril": lambda a: jnp.tril(a @ a.T)},
    "matvec": {"matmul": jnp.matmul},
    "conv_padded": _convolutions(1, "SAME"),
    "conv_strided": _convolutions(2, "VALID"),
    "conv_depthwise": {"shifts": _depthwise},
    "conv_channels_last": {"conv": _channels_last},
    "max_pool": {"window": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "VALID")},
    "batch_norm": {"standardize": lambda x: jax.nn.standardize(x, (0, 2, 3))},
    "column_softmax": {"softmax": lambda x: jax.nn.softmax(x, 0)},
    "gated_recurrence": {"scan": _recurrence},
    "running_sum": {"cumsum": lambda x: x.cumsum(1)},
    "nearest_centre": {"matmul": lambda p, c: ((c * c).sum(1) - 2 * p @ c.T).argmin(1)},
    "n_body": {"broadcast": _n_body},
    "histogram": {"bincount": lambda bins: jnp.bincount(bins, length=BINS)},
    "sparse_product": {"segment_sum": _sparse_product},
    "heat": {"fori_loop": _heat},
    "int8_product": {
        "dot": lambda a, b: lax.dot(a, b, preferred_element_type=jnp.int32),
        "in float32": lambda a, b: (a.astype("float32") @ b.astype("float32")).astype("int32"),
    },
}
