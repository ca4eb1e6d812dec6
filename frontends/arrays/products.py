"""Products of tensors. Each is written as a plain contraction nest, which the planners tile."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives, subscripts
from hybrid.frontends.arrays.axes import broadcast_index, is_surely, picked
from hybrid.frontends.arrays.complex_numbers import conjugated, is_complex
from hybrid.frontends.arrays.primitives import element, from_parts, implements, require, room, zeros_within
from hybrid.frontends.arrays.reductions import number_for_sums
from hybrid.frontends.arrays.searching import each_element
from hybrid.frontends.arrays.settings import require_one_of
from hybrid.frontends.arrays.subscripts import extents, own_index, summed
from hybrid.frontends.arrays.ufuncs import cast


def _product_terms(a: Any, b: Any) -> Any:
    """Terms that add up to `a * b`. Each part of each is one multiply, which a sum can fuse with its addition."""
    if is_complex(a) and is_complex(b):
        return from_parts(a.real * b.real, a.real * b.imag), from_parts(-(a.imag * b.imag), a.imag * b.real)
    return (a * b,)


def add_products(start: Any, left: Any, right: Any, first: Any, stop: Any, shift: Any = 0, negated: Any = False) -> Any:
    """`start`, plus or minus `left[k + shift] * right[k]` for each `k` from `first` to `stop`."""
    total = start
    for k in range(first, stop):
        for term in _product_terms(element(left, (k + shift,)), element(right, (k,))):
            total += -term if negated else term
    return total


def _contract(operands: Any, inputs: Any, output: Any, dtype: Any) -> Any:
    """The sum of the operands' products, over the labels that the output lacks."""
    shapes, terms = tuple(each.shape for each in operands), summed(inputs, output)
    most = extents(output, inputs, tuple(room(each) for each in operands))
    result = zeros_within(extents(output, inputs, shapes), most, dtype)
    for i in np.ndindex(result.shape):
        total = number_for_sums(0, dtype)
        for k in np.ndindex(extents(terms, inputs, shapes)):
            places = tuple(own_index(i + k, output + terms, *pair) for pair in zip(inputs, shapes, strict=True))
            factors = tuple(cast(element(*pair), dtype) for pair in zip(operands, places, strict=True))
            for term in _product_terms(*factors) if len(factors) > 1 else factors:
                total += term
        result[i] = total
    return result if output else result[()]


@implements(np.einsum)
def _einsum(notation: Any, /, *operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    arrays = tuple(np.asarray(each) for each in operands)
    inputs, output = subscripts.parsed(notation, tuple(each.ndim for each in arrays))
    shapes = tuple(each.shape for each in arrays)
    for labels, shape in zip(inputs, shapes, strict=True):
        full = extents(labels, inputs, shapes)
        is_square = picked(shape, subscripts.axes_of(labels, labels)) == shape
        fits = is_square and subscripts.broadcast_extents(shape, full) == full
        require(fits, "the shapes {} do not fit the subscripts {!r}", "Give each letter one extent.", shapes, notation)
    kind = np.result_type(*arrays) if dtype is None else np.dtype(dtype)
    if len(arrays) == 1:
        is_view = output and not summed(inputs, output)
        return _relabelled(arrays[0], inputs[0], output) if is_view else _contract(arrays, inputs, output, kind)
    first, steps = subscripts.chain(inputs, output, shapes)
    product, labels = arrays[first], inputs[first]
    for place, kept in steps:
        product = _contract((product, arrays[place]), (labels, inputs[place]), kept, kind)
        product, labels = np.asarray(product), kept
    return product if output else product[()]


def _relabelled(a: Any, labels: Any, output: Any) -> Any:
    diagonals, order = subscripts.relabelling(labels, output)
    for first, second in diagonals:
        a = np.diagonal(a, 0, first, second)
    return np.transpose(a, order)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    left, right = np.asarray(a), np.asarray(b)
    in_left, in_right = subscripts.paired_axes(axes, left.ndim, right.ndim)
    fits, remedy = picked(left.shape, in_left) == picked(right.shape, in_right), "Pair axes of equal extents."
    require(fits, "cannot contract the shapes {} and {}", remedy, left.shape, right.shape)
    inputs, output = subscripts.pairing(in_left, in_right, left.ndim, right.ndim)
    return np.asarray(_contract((left, right), inputs, output, np.result_type(left, right)))


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    left, right = np.asarray(a), np.asarray(b)
    if not (left.ndim and right.ndim):
        return left * right
    product = _tensordot(left, right, (-1, -1))
    return product if product.ndim else product[()]


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    return np.matmul(conjugated(np.ravel(a)), np.ravel(b))


def _over_last_axes(notation: Any, left: Any, right: Any, right_axis: Any) -> Any:
    """As in any of NumPy's generalised ufuncs, only the batch axes broadcast."""
    fits = left.ndim and right.ndim >= -right_axis and left.shape[-1] == right.shape[right_axis]
    require(fits, "cannot multiply the shapes {} and {}", "Make the summed extents equal.", left.shape, right.shape)
    return _einsum(notation, left, right)


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    return _over_last_axes("...k,...k", conjugated(np.moveaxis(x1, axis, -1)), np.moveaxis(x2, axis, -1), -1)


@implements(np.matvec)
def _matvec(x1: Any, x2: Any, /) -> Any:
    return _over_last_axes("...ik,...k", np.asarray(x1), np.asarray(x2), -1)


@implements(np.vecmat)
def _vecmat(x1: Any, x2: Any, /) -> Any:
    return _over_last_axes("...k,...kj", conjugated(np.asarray(x1)), np.asarray(x2), -2)


@implements(np.cross)
def _cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    u, v = np.moveaxis(a, axisa if axis is None else axis, -1), np.moveaxis(b, axisb if axis is None else axis, -1)
    if is_surely(u.shape[-1], 2) or is_surely(v.shape[-1], 2):
        remedy = "Write `a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]`."
        primitives.unsupported("`cross` does not take vectors in a plane here", remedy)
    require(u.shape[-1] == v.shape[-1] == 3, "`cross` takes vectors of three elements", "Name their axis with `axis`.")
    result = np.zeros_like(u * v)
    for at in np.ndindex(result.shape[:-1]):
        p, q = u[broadcast_index(u.shape[:-1], at)], v[broadcast_index(v.shape[:-1], at)]
        for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            result[(*at, i)] = p[j] * q[k] - p[k] * q[j]
    return result if result.ndim == 1 else np.moveaxis(result, -1, axisc if axis is None else axis)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    first, second = _signal(a), _signal(v)
    return _convolution(first, conjugated(second[::-1]), mode, len(first) < len(second))


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    return _convolution(_signal(a), _signal(v), mode, False)


def _signal(a: Any) -> Any:
    a = np.asarray(a)
    require(a.ndim < 2, "a signal must be a vector", "Work on each row in a loop.")
    require(a.size, "a signal cannot be empty", "Give at least one element.", if_reached=True)
    return a if a.ndim else a[None]


def _convolution(a: Any, v: Any, mode: Any, rounds_up: Any) -> Any:
    """A stretch of the full convolution. `rounds_up` says which of two middles the mode "same" starts from."""
    require_one_of("mode", mode, "full", "same", "valid")
    overlap, longest = min(len(a), len(v)) - 1, max(len(a), len(v))
    skipped = 0 if mode == "full" else overlap if mode == "valid" else (overlap + rounds_up) // 2
    length = longest + overlap if mode == "full" else longest - overlap if mode == "valid" else longest
    is_whole = room(a) == a.shape and room(v) == v.shape
    result = zeros_within((length,), (length if is_whole else room(a)[0] + room(v)[0],), np.result_type(a, v))
    if len(a) >= len(v):
        _slide(result, a, v, skipped)
    else:
        _slide(result, v, a, skipped)
    return result


def _slide(result: Any, signal: Any, window: Any, skipped: Any) -> None:
    """Each result is a dot product with the reversed window, which overhangs the signal only at the two ends."""
    turned, zero, length = np.copy(window[::-1]), number_for_sums(0, result.dtype), len(window)
    lead = length - 1 - skipped
    for i in range(lead):
        result[i] = add_products(zero, signal, turned, lead - i, length, i - lead)
    for i in range(len(signal) - length + 1):
        result[lead + i] = add_products(zero, signal, turned, 0, length, i)
    for i in range(len(signal) - length + 1, len(result) - lead):
        result[lead + i] = add_products(zero, signal, turned, 0, len(signal) - i, i)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    coefficients, x = np.asarray(p), np.asarray(x)
    if coefficients.ndim != 1:
        primitives.unsupported("`polyval` takes a vector of coefficients here", "Write `y = y * x + c` in a loop.")
    if room(coefficients) == (0,):
        return np.zeros_like(x)
    return each_element(_horner, x, np.result_type(x, coefficients), coefficients)


def _horner(x: Any, coefficients: Any) -> Any:
    y = cast(0, np.result_type(x, coefficients))
    for coefficient in coefficients:
        y = y * x + coefficient
    return y
