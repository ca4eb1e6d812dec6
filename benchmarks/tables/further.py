"""More dense kernels, from other fields, at sizes that are not powers of two."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from benchmarks.libraries import functional, jax, jnp, lax, scipy, torch
from benchmarks.rows import (
    Array,
    Indices,
    Loops,
    Row,
    everywhere,
    uniform,
    whole,
    with_halide,
)
from benchmarks.tables import further_kernels as kernels
from benchmarks.tables.core import (
    ADDS,
    ASSIGNS,
    channels_last,
    each_cell,
    jax_convolutions,
    of_a_convolution,
    of_a_product,
)
from benchmarks.tables.further_kernels import BINS, STEPS


def well_conditioned(n: int, triangular: bool) -> Callable[[Generator], Array]:
    def make(rng: Generator) -> Array:
        root = rng.standard_normal((n, n)) / np.sqrt(n)
        return (np.tril(root) + 4 * np.eye(n) if triangular else (root + root.T) / 2 + 3 * np.eye(n)).astype("float32")

    return make


def _sparse(rows: int, entries: int, width: int) -> list[Any]:
    def starts(rng: Generator) -> Array:
        return np.sort([0, *rng.integers(0, entries, rows - 1), entries]).astype("int32")

    return [starts, Indices(entries, rows), (entries,), (rows, width)]


def _windows(x: Array, step: int = 1, axes: tuple[int, int] = (2, 3)) -> Array:
    return sliding_window_view(x, (3, 3), axes)[:, :, ::step, ::step]


def _einsum(subscripts: str, x: Array, w: Array, optimize: bool = True) -> Array:
    return np.ascontiguousarray(np.einsum(subscripts, x, w, optimize=optimize))


def _numpy_batch_norm(x: Array) -> Array:
    centred = x - x.mean((0, 2, 3), keepdims=True)
    centred /= np.sqrt(np.einsum("ncij,ncij->c", centred, centred)[:, None, None] / (x.size // x.shape[1]) + 1e-5)
    return centred


def _numpy_column_softmax(x: Array) -> Array:
    y = x - x.max(0)
    np.exp(y, out=y)
    y /= y.sum(0)
    return y


def _numpy_max_pool(x: Array) -> Array:
    rows = np.maximum(np.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])
    return np.maximum(np.maximum(rows[..., :-2:2], rows[..., 1:-1:2]), rows[..., 2::2])


def _numpy_gated_recurrence(gate: Array, x: Array) -> Array:
    h = x.copy()
    for t in range(1, x.shape[1]):
        h[:, t] += gate[:, t] * h[:, t - 1]
    return h


def _numpy_n_body(position: Array, mass: Array) -> Array:
    pull = np.empty_like(position)
    for start in range(0, len(position), 32):
        apart = position.T[:, None] - position.T[:, start : start + 32, None]
        squared = np.einsum("dij,dij->ij", apart, apart) + 0.01
        pull[start : start + 32] = np.einsum("dij,ij->id", apart, mass / (squared * np.sqrt(squared)))
    return pull


def _numpy_sparse_product(starts: Array, columns: Array, values: Array, dense: Array) -> Array:
    return np.stack([values[a:b] @ dense[columns[a:b]] for a, b in zip(starts, starts[1:], strict=False)])  # noqa: RUF007


def _sliced_heat(now: Array) -> Array:
    for _ in range(STEPS):
        now[1:-1, 1:-1] = 0.25 * (now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:])
    return now


def _scipy_sparse_product(starts: Array, columns: Array, values: Array, dense: Array) -> Array:
    return scipy.sparse.csr_array((values, columns, starts), shape=(len(starts) - 1, len(dense))) @ dense


def _in_float32(a: Array, b: Array) -> Array:
    """These sums stay below 2**24, so float32 holds them exactly."""
    return (a.astype("float32") @ b.astype("float32")).astype("int32")


def _torch_doubling_scan(gate: Array, x: Array) -> Array:
    for power in range((x.shape[1] - 1).bit_length()):
        step = 2**power
        x = torch.cat([x[:, :step], x[:, step:] + gate[:, step:] * x[:, :-step]], 1)
        gate = torch.cat([gate[:, :step], gate[:, step:] * gate[:, :-step]], 1)
    return x


def _torch_stepping_scan(gate: Array, x: Array) -> Array:
    h = x.clone()
    rows = h.unbind(1)
    for before, row, factor in zip(rows, rows[1:], gate.unbind(1)[1:], strict=False):
        row.addcmul_(factor, before)
    return h


def _torch_n_body(position: Array, mass: Array) -> Array:
    apart = [axis - axis[:, None] for axis in position.T.contiguous()]
    weight = mass * torch.rsqrt(sum(each * each for each in apart) + 0.01) ** 3
    return torch.stack([(weight * each).sum(1) for each in apart], 1)


def _torch_channels_last(x: Array, w: Array) -> Array:
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)).permute(0, 2, 3, 1).contiguous()


def _torch_bags(starts: Array, columns: Array, values: Array, dense: Array) -> Array:
    return functional.embedding_bag(columns, dense, starts[:-1], mode="sum", per_sample_weights=values)


def _jax_depthwise(x: Array, w: Array) -> Array:
    rows, cols = x.shape[2] - 2, x.shape[3] - 2
    return sum(x[:, :, r : r + rows, s : s + cols] * w[:, r, s, None, None] for r in range(3) for s in range(3))


def _jax_recurrence(gate: Array, x: Array) -> Array:
    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        state = inputs[0] * state + inputs[1]
        return state, state

    return lax.scan(step, jnp.zeros_like(x[:, 0]), (gate.swapaxes(0, 1), x.swapaxes(0, 1)))[1].swapaxes(0, 1)


def _jax_n_body(position: Array, mass: Array) -> Array:
    apart = [axis - axis[:, None] for axis in position.T]
    weight = mass * lax.rsqrt(sum(each * each for each in apart) + 0.01) ** 3
    return jnp.stack([(weight * each).sum(1) for each in apart], 1)


def _jax_sparse_product(starts: Array, columns: Array, values: Array, dense: Array) -> Array:
    count = len(starts) - 1
    rows = jnp.repeat(jnp.arange(count), jnp.diff(starts), total_repeat_length=len(values))
    return jax.ops.segment_sum(values[:, None] * dense[columns], rows, count, indices_are_sorted=True)


def _jax_heat(x: Array) -> Array:
    def step(_: Array, now: Array) -> Array:
        return now.at[1:-1, 1:-1].set(0.25 * (now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:]))

    return lax.fori_loop(0, STEPS, step, x)


_SERIAL = [Loops("")]  # the outermost iterations share elements, so `prange` would race
_ROWS = [
    Row(
        kernels.triangular_solve, [well_conditioned(700, True), (700, 300)], [well_conditioned(9, True), (9, 21)],
        reference=np.linalg.solve,
        # BLAS takes columns, so it is given the transposed problem.
        numpy=[lambda lower, b: scipy.linalg.blas.strsm(1.0, lower.T, b.T, side=1).T],
        torch=[lambda lower, b: torch.linalg.solve_triangular(lower, b, upper=False).contiguous()],
        jax=[lambda lower, b: jax.scipy.linalg.solve_triangular(lower, b, lower=True)], numba=ASSIGNS,
        operations=lambda cells, lower, b: cells * len(lower), bytes_read=lambda lower, b: lower.nbytes // 2 + b.nbytes,
        gpu=[well_conditioned(4096, True), (4096, 4096)],
    ),
    Row(
        kernels.cholesky, [well_conditioned(600, False)], [well_conditioned(19, False)],
        numpy=[np.linalg.cholesky, lambda a: scipy.linalg.lapack.spotrf(a.T)[0].T],
        torch=[lambda a: torch.linalg.cholesky(a, upper=True).T.contiguous()],
        jax=[lambda a: lax.linalg.cholesky(a, symmetrize_input=False)], numba=_SERIAL,
        operations=lambda cells, a: len(a) ** 3 // 3, bytes_read=lambda a: a.nbytes // 2,
        gpu=[well_conditioned(4096, False)],
    ),
    Row(
        kernels.syrk, [(900, 700)], [(21, 9)],
        numpy=[lambda a: np.tril(a @ a.T), lambda a: scipy.linalg.blas.ssyrk(1.0, a.T, trans=1).T],
        torch=[lambda a: (a @ a.T).tril_()], jax=[lambda a: jnp.tril(a @ a.T)], numba=ADDS,
        operations=lambda cells, a: (len(a) + 1) * a.size, gpu=[(8192, 4096)],
    ),
    Row(
        kernels.matvec, [(3000, 2500), (2500,)], [(9, 37), (37,)], numpy=[np.matmul],
        torch=[lambda a, x: a.mv(x), lambda a, x: (a * x).sum(1)], jax=[lambda a, x: a @ x], numba=ADDS,
        operations=of_a_product, gpu=[(9000, 7500), (7500,)],
    ),
    Row(
        kernels.conv_padded, [(6, 48, 50, 50), (56, 48, 3, 3)], [(2, 2, 4, 19), (3, 2, 3, 3)],
        numpy=[lambda x, w: _einsum("ncijrs,fcrs->nfij", _windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])), w)],
        torch=[lambda x, w: functional.conv2d(x, w, padding=1).contiguous()], jax=jax_convolutions(1, "SAME"),
        numba=ADDS, operations=of_a_convolution, gpu=[(128, 96, 50, 50), (112, 96, 3, 3)],
    ),
    Row(
        kernels.conv_strided, [(6, 24, 99, 99), (48, 24, 3, 3)], [(2, 2, 7, 39), (3, 2, 3, 3)],
        numpy=[lambda x, w: _einsum("ncijrs,fcrs->nfij", _windows(x, 2), w)],
        torch=[lambda x, w: functional.conv2d(x, w, stride=2).contiguous()], jax=jax_convolutions(2), numba=ADDS,
        operations=of_a_convolution, gpu=[(128, 48, 99, 99), (96, 48, 3, 3)],
    ),
    Row(
        kernels.conv_depthwise, [(6, 96, 58, 58), (96, 3, 3)], [(2, 3, 5, 21), (3, 3, 3)],
        numpy=[lambda x, w: _einsum("ncijrs,crs->ncij", _windows(x), w, optimize=False)],
        torch=[lambda x, w: functional.conv2d(x, w[:, None], groups=len(w)).contiguous()], jax=[_jax_depthwise],
        numba=ADDS, operations=of_a_convolution, gpu=[(128, 192, 58, 58), (192, 3, 3)],
    ),
    Row(
        kernels.conv_channels_last, [(6, 50, 50, 48), (3, 3, 48, 56)], [(2, 4, 5, 3), (3, 3, 3, 19)],
        numpy=[lambda x, w: _einsum("nijcrs,rscf->nijf", _windows(x, axes=(1, 2)), w)], torch=[_torch_channels_last],
        jax=[channels_last], numba=ADDS, operations=lambda cells, x, w: 2 * cells * w[..., 0].size,
        gpu=[(128, 50, 50, 96), (3, 3, 96, 112)],
    ),
    Row(
        kernels.max_pool, [(6, 48, 111, 111)], [(2, 2, 7, 39)], numpy=[_numpy_max_pool],
        torch=[lambda x: functional.max_pool2d(x, 3, 2)],
        jax=[lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "VALID")], numba=ASSIGNS,
        operations=each_cell(8), gpu=[(128, 48, 111, 111)],
    ),
    Row(
        kernels.batch_norm, [(48, 60, 30, 30)], [(3, 4, 3, 19)], numpy=[_numpy_batch_norm],
        torch=[lambda x: functional.batch_norm(x, None, None, training=True)],
        jax=[lambda x: jax.nn.standardize(x, (0, 2, 3))], numba=ASSIGNS, operations=each_cell(6),
        gpu=[(256, 240, 30, 30)],
    ),
    Row(
        kernels.column_softmax, [(1500, 2100)], [(9, 37)],
        numpy=[_numpy_column_softmax], torch=[lambda x: x.softmax(0)],
        jax=[lambda x: jax.nn.softmax(x, 0)], numba=ASSIGNS, operations=each_cell(5), gpu=[(6000, 10_500)],
    ),
    Row(
        kernels.gated_recurrence, [uniform(12, 1000, 300), (12, 1000, 300)], [uniform(2, 7, 19), (2, 7, 19)],
        numpy=[_numpy_gated_recurrence], torch=[_torch_stepping_scan],
        compiled=[_torch_doubling_scan],  # the compiler would unroll the steps
        jax=[_jax_recurrence], numba=ASSIGNS, operations=each_cell(2), gpu=[uniform(32, 1000, 1500), (32, 1000, 1500)],
    ),
    Row(
        kernels.running_sum, [(3000, 1100)], [(19, 21)], **everywhere(lambda xp, x: x.cumsum(1)), numba=ASSIGNS,
        operations=each_cell(1), gpu=[(4096, 16384)],
    ),
    Row(
        kernels.nearest_centre,
        # Small whole numbers keep distances exact, so that every peer breaks ties alike.
        [whole("float32", -20, 20, 50_000, 24), whole("float32", -20, 20, 60, 24)],
        [whole("float32", -3, 3, 37, 3), whole("float32", -3, 3, 7, 3)], dtype="int32",
        numpy=[lambda p, c: (p @ (-2 * c.T) + (c * c).sum(1)).argmin(1).astype("int32")],
        torch=[lambda p, c: torch.addmm((c * c).sum(1), p, c.T, alpha=-2).argmin(1).int()],
        jax=[lambda p, c: ((c * c).sum(1) - 2 * p @ c.T).argmin(1)], numba=ASSIGNS,
        operations=lambda cells, points, centres: cells * (3 * centres.size + len(centres)),
        gpu=[whole("float32", -20, 20, 500_000, 24), whole("float32", -20, 20, 600, 24)],
    ),
    Row(
        kernels.n_body, [(3000, 3), uniform(3000)], [(21, 3), uniform(21)],
        numpy=[_numpy_n_body], torch=[_torch_n_body],
        jax=[_jax_n_body], numba=ADDS, operations=lambda cells, position, mass: 19 * len(mass) ** 2,
        gpu=[(30_000, 3), uniform(30_000)],
    ),
    Row(
        kernels.histogram, [Indices(5_000_000, BINS)], [Indices(300, 20)], dtype="int32",
        numpy=[lambda bins: np.bincount(bins, minlength=BINS).astype("int32")],
        torch=[lambda bins: torch.bincount(bins, minlength=BINS).int()],
        # The compiler cannot know the length of a bincount.
        compiled=[lambda bins: bins.new_zeros(BINS).index_add_(0, bins, torch.ones_like(bins))],
        jax=[lambda bins: jnp.bincount(bins, length=BINS)], numba=_SERIAL, operations=lambda cells, bins: bins.size,
        gpu=[Indices(50_000_000, BINS)],
    ),
    Row(
        kernels.sparse_product, _sparse(6000, 180_000, 72), _sparse(9, 30, 21), reference=_numpy_sparse_product,
        numpy=[_scipy_sparse_product], torch=[_torch_bags], jax=[_jax_sparse_product], numba=ADDS,
        operations=lambda cells, starts, columns, values, dense: 2 * values.size * dense.shape[1],
        gpu=_sparse(300_000, 9_000_000, 72),
    ),
    Row(
        kernels.heat, [(500, 700)], [(5, 19)], numpy=[lambda x: _sliced_heat(x.copy())],
        torch=[lambda x: _sliced_heat(x.clone())], jax=[_jax_heat], numba=[Loops("", zeros=False)],
        operations=each_cell(4 * STEPS), gpu=[(5000, 7000)],
    ),
    Row(
        kernels.int8_product, [whole("int8", -128, 128, 700, 900), whole("int8", -128, 128, 900, 600)],
        [whole("int8", -128, 128, 7, 19), whole("int8", -128, 128, 19, 37)], dtype="int32",
        reference=lambda a, b: a.astype("float64") @ b.astype("float64"), numpy=[_in_float32],
        torch=[lambda a, b: torch._int_mm(a, b), lambda a, b: (a.float() @ b.float()).int()],
        jax=[lambda a, b: lax.dot(a, b, preferred_element_type=jnp.int32), _in_float32], numba=ADDS,
        operations=of_a_product, gpu=[whole("int8", -128, 128, 4096, 4096)] * 2,
    ),
]  # fmt: skip
FURTHER = with_halide({row.kernel.__name__: row for row in _ROWS})
