"""The second set of rows: their inputs, at sizes that are not powers of two, and their references in NumPy."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.tables import further as kernels
from benchmarks.tables.core import Argument, Indices, Made, Workload


def _well_conditioned(n: int, triangular: bool) -> Made:
    def make(rng: np.random.Generator) -> ndarray:
        root = rng.standard_normal((n, n)) / np.sqrt(n)
        return (np.tril(root) + 4 * np.eye(n) if triangular else root @ root.T + np.eye(n)).astype("float32")

    return Made(make)


def _uniform(*shape: int) -> Made:
    return Made(lambda rng: rng.random(shape, "float32"))


def _whole(dtype: str, bound: int, *shape: int) -> Made:
    """Small whole numbers keep distances exact, so that every peer breaks ties alike."""
    return Made(lambda rng: rng.integers(-bound, bound, shape).astype(dtype))


def _sparse(rows: int, entries: int, width: int) -> list[Argument]:
    starts = Made(lambda rng: np.sort([0, *rng.integers(0, entries, rows - 1), entries]).astype("int32"))
    return [starts, Indices(entries, rows), (entries,), (rows, width)]


def windows(x: ndarray, step: int = 1, axes: tuple[int, int] = (2, 3)) -> ndarray:
    return sliding_window_view(x, (3, 3), axes)[:, :, ::step, ::step]


def _convolved(x: ndarray, w: ndarray, step: int = 1) -> ndarray:
    return np.einsum("ncijrs,fcrs->nfij", windows(x, step), w, optimize=True)


def _batch_norm(x: ndarray) -> ndarray:
    centred = x - x.mean((0, 2, 3), keepdims=True)
    centred /= np.sqrt(np.einsum("ncij,ncij->c", centred, centred)[:, None, None] / (x.size // x.shape[1]) + 1e-5)
    return centred


def _column_softmax(x: ndarray) -> ndarray:
    y = x - x.max(0)
    np.exp(y, out=y)
    y /= y.sum(0)
    return y


def _max_pool(x: ndarray) -> ndarray:
    rows = np.maximum(np.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])
    return np.maximum(np.maximum(rows[..., :-2:2], rows[..., 1:-1:2]), rows[..., 2::2])


def _gated_recurrence(gate: ndarray, x: ndarray) -> ndarray:
    h = x.copy()
    for t in range(1, x.shape[1]):
        h[:, t] += gate[:, t] * h[:, t - 1]
    return h


def _n_body(position: ndarray, mass: ndarray) -> ndarray:
    pull = np.empty_like(position)
    for start in range(0, len(position), 32):
        apart = position.T[:, None] - position.T[:, start : start + 32, None]
        squared = np.einsum("dij,dij->ij", apart, apart) + 0.01
        pull[start : start + 32] = np.einsum("dij,ij->id", apart, mass / (squared * np.sqrt(squared)))
    return pull


def _sparse_product(starts: ndarray, columns: ndarray, values: ndarray, dense: ndarray) -> ndarray:
    return np.stack([values[a:b] @ dense[columns[a:b]] for a, b in zip(starts, starts[1:], strict=False)])  # noqa: RUF007


def _heat(x: ndarray) -> ndarray:
    now = x.copy()
    for _ in range(kernels.STEPS):
        now[1:-1, 1:-1] = 0.25 * (now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:])
    return now


def _row(name: str, reference: Callable[..., ndarray], *sizes: list[Argument], dtype: str = "float32") -> Workload:
    """Peers other than NumPy spell these rows in their own way, so the reference ignores its array namespace."""
    return Workload(getattr(kernels, name), lambda _, *inputs: reference(*inputs), *sizes, dtype)


_ROWS = [
    _row(
        "triangular_solve",
        np.linalg.solve,
        [_well_conditioned(700, True), (700, 300)],
        [_well_conditioned(9, True), (9, 21)],
    ),
    _row("cholesky", np.linalg.cholesky, [_well_conditioned(600, False)], [_well_conditioned(19, False)]),
    _row("syrk", lambda a: np.tril(a @ a.T), [(900, 700)], [(21, 9)]),
    _row("matvec", np.matmul, [(3000, 2500), (2500,)], [(9, 37), (37,)]),
    _row(
        "conv_padded",
        lambda x, w: _convolved(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), w),
        [(6, 48, 50, 50), (56, 48, 3, 3)],
        [(2, 2, 4, 19), (3, 2, 3, 3)],
    ),
    _row(
        "conv_strided",
        lambda x, w: _convolved(x, w, 2),
        [(6, 24, 99, 99), (48, 24, 3, 3)],
        [(2, 2, 7, 39), (3, 2, 3, 3)],
    ),
    _row(
        "conv_depthwise",
        lambda x, w: np.einsum("ncijrs,crs->ncij", windows(x), w),
        [(6, 96, 58, 58), (96, 3, 3)],
        [(2, 3, 5, 21), (3, 3, 3)],
    ),
    _row(
        "conv_channels_last",
        lambda x, w: np.einsum("nijcrs,rscf->nijf", windows(x, axes=(1, 2)), w, optimize=True),
        [(6, 50, 50, 48), (3, 3, 48, 56)],
        [(2, 4, 5, 3), (3, 3, 3, 19)],
    ),
    _row("max_pool", _max_pool, [(6, 48, 111, 111)], [(2, 2, 7, 39)]),
    _row("batch_norm", _batch_norm, [(48, 60, 30, 30)], [(3, 4, 3, 19)]),
    _row("column_softmax", _column_softmax, [(1500, 2100)], [(9, 37)]),
    _row(
        "gated_recurrence",
        _gated_recurrence,
        [_uniform(12, 1000, 300), (12, 1000, 300)],
        [_uniform(2, 7, 19), (2, 7, 19)],
    ),
    _row("running_sum", lambda x: x.cumsum(1), [(3000, 1100)], [(19, 21)]),
    _row(
        "nearest_centre",
        lambda points, centres: (points @ (-2 * centres.T) + (centres * centres).sum(1)).argmin(1).astype("int32"),
        [_whole("float32", 20, 50_000, 24), _whole("float32", 20, 60, 24)],
        [_whole("float32", 3, 37, 3), _whole("float32", 3, 7, 3)],
        dtype="int32",
    ),
    _row("n_body", _n_body, [(3000, 3), _uniform(3000)], [(21, 3), _uniform(21)]),
    _row(
        "histogram",
        lambda bins: np.bincount(bins, minlength=kernels.BINS).astype("int32"),
        [Indices(5_000_000, kernels.BINS)],
        [Indices(300, 20)],
        dtype="int32",
    ),
    _row("sparse_product", _sparse_product, _sparse(6000, 180_000, 72), _sparse(9, 30, 21)),
    _row("heat", _heat, [(500, 700)], [(5, 19)]),
    _row(
        "int8_product",
        lambda a, b: (a.astype("float64") @ b.astype("float64")).astype("int32"),
        [_whole("int8", 128, 700, 900), _whole("int8", 128, 900, 600)],
        [_whole("int8", 128, 7, 19), _whole("int8", 128, 19, 37)],
        dtype="int32",
    ),
]
FURTHER = {row.kernel.__name__: row for row in _ROWS}
