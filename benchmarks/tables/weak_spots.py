"""Kinds of loop on which a planner can fall far behind, each as a user would write it."""

import binascii
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.libraries import scipy, torch
from benchmarks.rows import (
    Array,
    Function,
    Loops,
    Row,
    everywhere,
    normal,
    whole,
)
from benchmarks.tables.further import well_conditioned
from benchmarks.tables.planning import PLANNING
from hybrid import output_tensor

WINDOW = 15


def quadratic_form(x, a):
    y = output_tensor((len(x),), x.dtype)
    for n in range(len(x)):
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                y[n] += x[n, i] * a[i, j] * x[n, j]
    return y


def maximum_filter(x):
    y = output_tensor((x.shape[0] - WINDOW + 1, x.shape[1] - WINDOW + 1), x.dtype)
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            peak = x[i, j]
            for r in range(WINDOW):
                for s in range(WINDOW):
                    peak = max(peak, x[i + r, j + s])
            y[i, j] = peak
    return y


def _separable_maximum(x):
    y = output_tensor((x.shape[0] - WINDOW + 1, x.shape[1] - WINDOW + 1), x.dtype)
    for i in range(y.shape[0]):
        down = x[i].copy()
        for r in range(1, WINDOW):
            for j in range(x.shape[1]):
                down[j] = max(down[j], x[i + r, j])
        for j in range(y.shape[1]):
            peak = down[j]
            for s in range(1, WINDOW):
                peak = max(peak, down[j + s])
            y[i, j] = peak
    return y


def _doubled_maximum(xp: ModuleType, x: Array) -> Array:
    for step in (1, 2, 4, 7):
        x = xp.maximum(x[:-step], x[step:])
        x = xp.maximum(x[:, :-step], x[:, step:])
    return x


def reassigned_bound(a):
    """Gaussian elimination, as far as the pivots are positive, and how far that is."""
    u, n = a.copy(), len(a)
    for k in range(n):
        s = u[k, k]
        if s <= 0:
            n = k + 1
            break
        for i in range(k + 1, n):
            u[i, k] /= s
            for j in range(k + 1, n):
                u[i, j] -= u[i, k] * u[k, j]
    return u, np.full(1, n, a.dtype)


def fixed_bound(a):
    u, n = a.copy(), len(a)
    for k in range(n):
        s = u[k, k]
        if s <= 0:
            break
        for i in range(k + 1, n):
            u[i, k] /= s
            for j in range(k + 1, n):
                u[i, j] -= u[i, k] * u[k, j]
    return u, np.full(1, n, a.dtype)


def _eliminated(a: Array) -> tuple[Array, Array]:
    """From the Cholesky factor, since the matrix is symmetric."""
    lower = np.linalg.cholesky(a)
    return np.tril(lower / lower.diagonal(), -1) + (lower * lower.diagonal()).T, np.full(1, len(a))


def crc16(data, polynomial=0x8408):
    c = 0xFFFF
    for v in data:
        for _ in range(8):
            if (c & 1) ^ (v & 1):
                c = (c >> 1) ^ polynomial
            else:
                c >>= 1
            v >>= 1
    return np.full(1, c)


def _crc16_by_binascii(data: Array) -> Array:
    """It takes the highest bit first."""
    mirrored = np.packbits(np.unpackbits(data), bitorder="little")
    return np.array([int(f"{binascii.crc_hqx(mirrored, 0xFFFF):016b}"[::-1], 2)])


def masked_warping(x, y, ok):
    """Dynamic time warping through the cells that a mask allows."""
    table = np.full((len(x) + 1, len(y) + 1), np.float32(1e4))
    table[0, 0] = 0
    for i in range(len(x)):
        for j in range(len(y)):
            if ok[i, j]:
                table[i + 1, j + 1] = abs(x[i] - y[j]) + min(table[i, j], table[i, j + 1], table[i + 1, j])
    return table


def _warping_by_diagonals(x: Array, y: Array, ok: Array) -> Array:
    table = np.full((len(x) + 1, len(y) + 1), 1e4)
    table[0, 0] = 0
    for d in range(len(x) + len(y) - 1):
        i = np.arange(max(0, d - len(y) + 1), min(len(x), d + 1))
        i, j = i[ok[i, d - i]], d - i[ok[i, d - i]]
        table[i + 1, j + 1] = abs(x[i] - y[j]) + np.min([table[i, j], table[i, j + 1], table[i + 1, j]], 0)
    return table


def _warping_inputs(rng: Generator, n: int, m: int) -> list[Array]:
    return [*normal(rng, (n,), (m,)), abs(np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, m)) < 0.4]


def growing_index(rows, columns, values, x):
    """The product of a vector with a matrix whose coordinates are sorted by row."""
    y = output_tensor(x.shape, x.dtype)
    i = 0
    while i < len(rows):
        row, total = rows[i], np.float32(0)
        while i < len(rows) and rows[i] == row:
            total += values[i] * x[columns[i]]
            i += 1
        y[row] = total
    return y


def _coordinates(rng: Generator, side: int, entries: int) -> list[Array]:
    rows, columns = rng.integers(0, side, (2, entries), "int32")
    return [np.sort(rows), columns, *normal(rng, (entries,), (side,))]


def one_right_side(lower, b):
    x = output_tensor(b.shape, b.dtype)
    for i in range(len(b)):
        rest = b[i]
        for k in range(i):
            rest -= lower[i, k] * x[k]
        x[i] = rest / lower[i, i]
    return x


def two_products(a, x, y):
    return a @ x, a.T @ y


def _two_products_at_once(a, x, y):
    left, parts = np.zeros(len(a), a.dtype), np.zeros((16, len(x)), a.dtype)
    for p in range(16):
        for i in range(p * len(a) // 16, (p + 1) * len(a) // 16):
            total = np.float32(0)
            for j in range(len(x)):
                total += a[i, j] * x[j]
                parts[p, j] += a[i, j] * y[i]
            left[i] = total
    return left, parts.sum(0)


def _elimination(kernel: Function, **more: Any) -> Row:
    inputs = [well_conditioned(500, False)], [well_conditioned(9, False)]
    return Row(kernel, *inputs, reference=_eliminated, numba=[Loops("")], gpu=[well_conditioned(4096, False)], **more)


_ROWS = {
    **{name: row for name, row in PLANNING.items() if not row.backward and name != "conv3d"},
    "quadratic_form": Row(
        quadratic_form, [(4096, 256), (256, 256)], [(5, 7), (7, 7)],
        **everywhere(lambda xp, x, a: (x @ a * x).sum(1), numpy=[lambda x, a: np.vecdot(x @ a, x)]), target=0.7,
        gpu=[(65536, 1024), (1024, 1024)],
    ),
    "maximum_filter": Row(
        maximum_filter, [(1000, 1200)], [(17, 19)], **everywhere(_doubled_maximum, compiled=[]),
        numba=[Loops(function=_separable_maximum, zeros=False)], gpu=[(7000, 9000)],
    ),
    "fixed_bound": _elimination(fixed_bound),
    "reassigned_bound": _elimination(reassigned_bound, baseline="fixed_bound"),
    "crc16": Row(
        crc16, [whole("uint8", 0, 256, 200_000)], [whole("uint8", 0, 256, 9)], dtype="int64",
        reference=_crc16_by_binascii, numba=[Loops("")], gpu=[whole("uint8", 0, 256, 200_000)],
    ),
    "masked_warping": Row(
        masked_warping, (1500, 1400), (9, 7), make=_warping_inputs, reference=_warping_by_diagonals, tolerance=1e-5,
        numba=[Loops("")], gpu=(4096, 4096),
    ),
    "growing_index": Row(
        growing_index, (20_000, 2_000_000), (7, 30), make=_coordinates,
        reference=lambda rows, columns, values, x: np.bincount(rows, values * x[columns], len(x)),
        numpy=[lambda rows, columns, values, x: scipy.sparse.coo_array((values, (rows, columns)), x.shape * 2) @ x],
        numba=[Loops("")], gpu=(200_000, 20_000_000),
    ),
    "one_right_side": Row(
        one_right_side, [well_conditioned(5000, True), (5000,)], [well_conditioned(9, True), (9,)],
        reference=np.linalg.solve, numpy=[lambda lower, b: scipy.linalg.blas.strsv(lower.T, b, trans=1)],
        torch=[lambda lower, b: torch.linalg.solve_triangular(lower, b[:, None], upper=False)[:, 0]], compiled=[],
        numba=[Loops("")], gpu=[well_conditioned(5000, True), (5000,)],
    ),
    "two_products": Row(
        two_products, [(4500, 5500), (5500,), (4500,)], [(7, 9), (9,), (7,)], numpy=[two_products],
        torch=[two_products], compiled=[], numba=[Loops("p", _two_products_at_once)],
        gpu=[(7500, 9000), (9000,), (7500,)],
    ),
}  # fmt: skip
WEAK_SPOTS = {name: replace(row, target=row.target or 0.9) for name, row in _ROWS.items()}


def scratch_row(x, w):
    """A softmax's normaliser over very many classes. Its product would gain by holding the logits of many rows."""
    y = output_tensor((len(x),), x.dtype)
    for i in range(len(x)):
        logits = np.zeros(len(w), x.dtype)
        for c in range(len(w)):
            for d in range(x.shape[1]):
                logits[c] += x[i, d] * w[c, d]
        largest = logits.max()
        total = 0.0
        for c in range(len(w)):
            total += np.exp(logits[c] - largest)
        y[i] = largest + np.log(total)
    return y


def reduced_broadcast(a, b):
    return ((a[:, None] - b[None]) ** 2).sum(2).min(1)


def _nearest_as_loops(a, b):
    y = np.full(len(a), 3e38, a.dtype)
    for i in range(len(a)):
        for j in range(len(b)):
            distance = np.float32(0)
            for k in range(a.shape[1]):
                distance += (a[i, k] - b[j, k]) ** 2
            y[i] = min(y[i], distance)
    return y


SCRATCH = {
    "scratch_row": Row(
        scratch_row, [(256, 8), (2_000_000, 8)], [(3, 4), (19, 4)], numba=[Loops()],
        reference=lambda x, w: np.log([np.exp(w @ row).sum() for row in x]),
    ),
    "reduced_broadcast": Row(
        reduced_broadcast, [(8000, 16), (6000, 16)], [(7, 3), (9, 3)],
        reference=lambda a, b: np.concatenate([reduced_broadcast(row[None], b) for row in a]),
        numba=[Loops(function=_nearest_as_loops)],
    ),
}  # fmt: skip
