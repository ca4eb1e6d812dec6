"""NumPy, with BLAS wherever it applies and in-place updates to spare temporaries."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.peers import Adapter, Formulations
from benchmarks.peers.numpy_further import FURTHER
from benchmarks.tables.core import Workload


def _conv2d(x: ndarray, w: ndarray) -> ndarray:
    windows = sliding_window_view(x, w.shape[2:], axis=(2, 3))
    batch, _, rows, cols = windows.shape[:4]
    y = np.empty((batch, len(w), rows * cols), x.dtype)
    for image, out in zip(windows, y, strict=True):
        np.matmul(w.reshape(len(w), -1), image.transpose(0, 3, 4, 1, 2).reshape(-1, rows * cols), out=out)
    return y.reshape(batch, len(w), rows, cols)


def _softmax(x: ndarray) -> ndarray:
    y = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(-1, keepdims=True)
    return y


def _layernorm(x: ndarray, gain: ndarray, bias: ndarray) -> ndarray:
    y = x - x.mean(-1, keepdims=True)
    y *= 1 / np.sqrt(np.vecdot(y, y) / x.shape[1] + 1e-5)[:, None]
    y *= gain
    y += bias
    return y


def _pairwise_l1(a: ndarray, b: ndarray) -> ndarray:
    columns = np.ascontiguousarray(b.T)
    difference = np.empty_like(columns)
    d = np.empty((len(a), len(b)), a.dtype)
    for row, out in zip(a, d, strict=True):
        np.subtract(row[:, None], columns, out=difference)
        np.abs(difference, out=difference).sum(0, out=out)
    return d


def _attention(q: ndarray, k: ndarray, v: ndarray) -> ndarray:
    return np.stack([_softmax(q[h] * 0.125 @ k[h].T) @ v[h] for h in range(len(q))])


FORMULATIONS: dict[str, Formulations] = FURTHER | {
    # BLAS has no float16 product, and NumPy's own loop is hundreds of times slower.
    "matmul_f16": {"in float32": lambda a, b: (a.astype("float32") @ b.astype("float32")).astype("float16")},
    "conv2d": {"im2col": _conv2d},
    "softmax": {"in place": _softmax},
    "layernorm": {"in place": _layernorm},
    "column_sum": {"sum": lambda x: x.sum(0), "ones @ x": lambda x: np.ones(len(x), x.dtype) @ x},
    "gather": {"take": lambda table, rows: table.take(rows, axis=0)},
    "pairwise_l1": {"by rows": _pairwise_l1},
    "min_plus": {"by rows": lambda a, b: np.stack([(row[:, None] + b).min(0) for row in a])},
    "attention": {"by heads": _attention, "batched": lambda q, k, v: _softmax(q * 0.125 @ k.mT) @ v},
}


def _contiguous(function: Callable[..., ndarray]) -> Callable[..., ndarray]:
    return lambda *arguments: np.ascontiguousarray(function(*arguments))


def _formulations(row: str, workload: Workload) -> Formulations:
    return FORMULATIONS.get(row, {"reference": _contiguous(partial(workload.reference, np))})


ADAPTER = Adapter(_formulations)
