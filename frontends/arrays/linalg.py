"""Linear systems, determinants and factorisations, of a matrix or a stack of them.

As in NumPy, all of them compute in double precision, and round the result to a narrower operand's dtype.
"""

from typing import Any, NamedTuple

import numpy as np

from hybrid.frontends.arrays.axes import broadcast_index, broadcast_shape
from hybrid.frontends.arrays.bits import without_gradient
from hybrid.frontends.arrays.complex_numbers import conjugated, is_complex
from hybrid.frontends.arrays.primitives import (
    CastingError,
    compile_time,
    implements,
    require,
    room,
    zeros_within,
)
from hybrid.frontends.arrays.products import add_products
from hybrid.frontends.arrays.settings import known

_PANEL = 32  # columns that are eliminated together


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@compile_time
def _result_type(*dtypes: Any) -> Any:
    if any(dtype.kind not in "biu" and dtype.itemsize < 4 for dtype in dtypes):
        raise CastingError("`np.linalg` does not take 16-bit floats", remedy="Cast them to float32.")
    return np.result_type(*("float64" if dtype.kind in "biu" else dtype for dtype in dtypes))


def _square(a: Any) -> Any:
    a = np.asarray(a)
    fits = a.ndim > 1 and a.shape[-2] == a.shape[-1]
    require(fits, "the shape {} is not square", "Give a square matrix, or a stack of them.", a.shape)
    return a


def _less_products(start: Any, left: Any, right: Any, first: Any, stop: Any) -> Any:
    return add_products(start, left, right, first, stop, negated=True)


def _eliminate(system: Any) -> Any:
    """Gaussian elimination with partial pivoting, in place. Gives the sign of its permutation of the rows.

    It leaves an upper triangle, and applies itself to the columns after the square. It takes a panel of columns at a
    time, so that nearly all of the work is the contraction which updates the rest.
    """
    (size, width), (most_rows, most_columns), sign = system.shape, room(system), 1
    columns = np.zeros((min(_PANEL, most_rows), most_rows), system.dtype)
    rows = np.zeros((min(_PANEL, most_rows), most_columns), system.dtype)
    for block in range((size + _PANEL - 1) // _PANEL):
        first = block * _PANEL
        height, count = size - first, min(_PANEL, size - first)
        for k in range(count):
            for i in range(height):
                columns[k, i] = system[first + i, first + k]
        sign *= _eliminate_panel(system, columns, first, count)
        for i in range(count):
            for j in range(i, count):
                system[first + i, first + j] = columns[j, i]
        for i in range(count):
            for j in range(first + count, width):
                system[first + i, j] = rows[i, j] = _less_products(
                    system[first + i, j], columns[:, i], rows[:, j], 0, i
                )
        for i in range(_PANEL, height):
            for j in range(first + _PANEL, width):
                system[first + i, j] = _less_products(system[first + i, j], columns[:, i], rows[:, j], 0, _PANEL)
    return sign


def _eliminate_panel(system: Any, columns: Any, first: Any, count: Any) -> Any:
    """Works on a copy of the panel in which each column is contiguous, and swaps the rest of the system's rows too."""
    height, sign = len(system) - first, 1
    for k in range(count):
        row = _pivot_row(columns[k], k, height)
        if row != k:
            sign = -sign
            for j in range(count):
                columns[j, k], columns[j, row] = columns[j, row], columns[j, k]
            for j in range(first + count, system.shape[1]):
                system[first + k, j], system[first + row, j] = system[first + row, j], system[first + k, j]
        pivot = columns[k, k]
        if pivot != 0:
            for i in range(k + 1, height):
                columns[k, i] /= pivot
        for j in range(k + 1, count):
            factor = columns[j, k]
            for i in range(k + 1, height):
                columns[j, i] -= columns[k, i] * factor
    return sign


def _pivot_row(column: Any, first: Any, stop: Any) -> Any:
    row, largest = first, -1.0
    for i in range(first, stop):
        size = float(abs(column[i].real) + abs(column[i].imag) if is_complex(column) else abs(column[i]))
        if size > largest:
            row, largest = i, size
    return row


def _solve_into(out: Any, a: Any, b: Any) -> None:
    size, count = out.shape
    most = room(out)[0], room(out)[0] + room(out)[1]
    system = zeros_within((size, size + count), most, np.result_type(out, "float64"))
    system[:, :size], system[:, size:] = a, b
    _eliminate(system)
    for i in range(size):
        if system[i, i] == 0:
            raise np.linalg.LinAlgError("the matrix is singular")
    x = zeros_within(out.shape, room(out), system.dtype)
    for i in range(size - 1, -1, -1):
        for j in range(count):
            x[i, j] = _less_products(system[i, size + j], system[i], x[:, j], i + 1, size) / system[i, i]
    out[...] = x


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    left, given = _square(a), np.asarray(b)
    require(given.ndim, "the right side is a number", "Give a vector or a matrix.")
    right = given[:, None] if given.ndim == 1 else given
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    fits = left.shape[-1] == right.shape[-2] and batch == broadcast_shape(right.shape[:-2], left.shape[:-2])
    remedy = "Give a right side with as many rows as the matrix, and batch axes that broadcast."
    require(fits, "cannot solve with the shapes {} and {}", remedy, left.shape, given.shape)
    most, rank = broadcast_shape(room(left)[:-2], room(right)[:-2]), min(given.ndim, 2)
    dtype = _result_type(left.dtype, given.dtype)
    result = zeros_within(batch + given.shape[-rank:], most + room(given)[-rank:], dtype)
    columns = result[..., None] if rank == 1 else result
    for at in np.ndindex(batch):
        _solve_into(
            columns[at], left[broadcast_index(left.shape[:-2], at)], right[broadcast_index(right.shape[:-2], at)]
        )
    return result


@implements(np.linalg.inv)
def _inv(a: Any) -> Any:
    a = _square(a)
    return _solve(a, _identity_like(a, _result_type(a.dtype)))


def _identity_like(a: Any, dtype: Any) -> Any:
    identity = zeros_within(a.shape[-2:], room(a)[-2:], dtype)
    for i in range(len(identity)):
        identity[i, i] = 1
    return identity


def _signed_logarithm(matrix: Any) -> Any:
    """Of the determinant, in double precision."""
    upper = matrix.astype(np.result_type(_result_type(matrix.dtype), "float64"))
    sign, logarithm = upper.dtype.type(_eliminate(upper)), np.float64(0)
    for i in range(len(upper)):
        size = abs(upper[i, i])
        sign *= (upper[i, i] / size if size else 0) if is_complex(upper) else np.sign(upper[i, i])
        logarithm += np.log(size)
    return sign, logarithm


@implements(np.linalg.det)
def _det(a: Any) -> Any:
    matrices = _square(a)
    result = zeros_within(matrices.shape[:-2], room(matrices)[:-2], _result_type(matrices.dtype))
    for at in np.ndindex(result.shape):
        sign, logarithm = _signed_logarithm(matrices[at])
        result[at] = _zero_determinant(matrices[at]) if sign == 0 else sign * np.exp(logarithm)
    return result if result.ndim else result[()]


def _zero_determinant(matrix: Any) -> Any:
    """Zero, with the gradient of a singular matrix's determinant. Complete pivoting leaves its zero pivots to last."""
    rest, size = matrix.astype(np.result_type(matrix, "float64")), len(matrix)
    product = rest.dtype.type(1)
    for k in range(size):
        row = column = k
        for i in range(k, size):
            for j in range(k, size):
                if abs(rest[i, j]) > abs(rest[row, column]):
                    row, column = i, j
        for j in range(size):
            rest[k, j], rest[row, j] = rest[row, j], rest[k, j]
        for i in range(size):
            rest[i, k], rest[i, column] = rest[i, column], rest[i, k]
        product *= rest[k, k] if (row == k) == (column == k) else -rest[k, k]
        for i in range(k + 1, size if rest[k, k] != 0 else 0):
            factor = rest[i, k] / rest[k, k]
            for j in range(k + 1, size):
                rest[i, j] -= factor * rest[k, j]
    return product - without_gradient(product) if np.isfinite(product) else rest.dtype.type(0)


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    matrices = _square(a)
    signs = zeros_within(matrices.shape[:-2], room(matrices)[:-2], _result_type(matrices.dtype))
    logarithms = np.zeros_like(signs, abs(signs.dtype.type(0)).dtype)
    for at in np.ndindex(signs.shape):
        signs[at], logarithms[at] = _signed_logarithm(matrices[at])
    return SlogdetResult(signs, logarithms) if signs.ndim else SlogdetResult(signs[()], logarithms[()])


@implements(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: Any = False) -> Any:
    matrices = _square(a)
    source, dtype = matrices.mT if known(upper) else matrices, _result_type(matrices.dtype)
    lower = zeros_within(source.shape, room(source), np.result_type(dtype, "float64"))
    for at in np.ndindex(source.shape[:-2]):
        _factorise(lower[at], source[at])
    is_singular = np.False_
    for at in np.ndindex(source.shape[:-1]):
        is_singular |= lower[(*at, at[-1])] == 0
    if is_singular:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return (lower.mT if known(upper) else lower).astype(dtype)


def _factorise(lower: Any, a: Any) -> None:
    """A failure leaves zero on the diagonal. To raise at once would keep the planner from blocking the nest."""
    for i in range(len(a)):
        for j in range(i + 1):
            rest = _less_products(lower.dtype.type(a[i, j]), lower[i], conjugated(lower[j]), 0, j)
            lower[i, j] = np.sqrt(np.maximum(rest.real, 0)) if i == j else rest / lower[j, j].real


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    """By squaring, from the exponent's highest bit down."""
    base = _inv(a) if known(n) < 0 else _square(a)
    if known(n) == 1:
        return base
    power = np.copy(base)
    if known(n) == 0:
        power[...] = _identity_like(base, base.dtype)
    for bit in range(_bit_length(n) - 2, -1, -1):
        power[...] = power @ power
        if abs(n) >> bit & 1:
            power[...] = power @ base
    return power


@compile_time
def _bit_length(n: int) -> int:
    return n.bit_length()
