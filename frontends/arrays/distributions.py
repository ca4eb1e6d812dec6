"""One random number of each distribution, from uniform words. Those without a loop run in SIMD lanes."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays.bits import bit_cast, not_differentiable
from hybrid.frontends.arrays.primitives import compile_time, primitive
from hybrid.frontends.arrays.ufuncs import cast
from hybrid.ir.dtypes import DType

_LOW_HALF = 2**32 - 1
_BITS_OF_ONE = 0x3FF << 52
_FEW = 10  # the least mean for which Hörmann's constants hold
_MOST_COUNTED = 2**40  # beyond it, the differences of log-factorials have too few digits


@primitive
def draw(rng: Any) -> Any:
    """A uniform uint64. It follows from the call's key, this place, and the iterations of the loops around it."""
    raise NotImplementedError("only the translator and `interpret` know the place")


def unit(rng: Any) -> Any:
    """In [0, 1). The word becomes the fraction of a float from 1 to 2, since AVX2 converts no 64-bit integers."""
    return float(bit_cast(draw(rng) >> 12 | _BITS_OF_ONE, np.float64)) - 1.0


def unit32(rng: Any) -> Any:
    return np.float32(np.int32(draw(rng) >> 40)) * 2.0**-24


def uniform(rng: Any, low: Any, high: Any) -> Any:
    return float(low) + (float(high) - float(low)) * unit(rng)


def standard_exponential(rng: Any) -> Any:
    return abs(math.log(1.0 - unit(rng)))


def standard_exponential32(rng: Any) -> Any:
    return _exponential_from(draw(rng))


def _exponential_from(word: Any) -> Any:
    """A float32, from the upper half."""
    return abs(np.log((np.float32(np.int32(word >> 33)) + 0.5) * 2.0**-31))


def standard_normal(rng: Any) -> Any:
    """Box and Muller's transform."""
    return math.sqrt(2.0 * standard_exponential(rng)) * math.cos(math.tau * unit(rng))


def standard_normal32(rng: Any) -> Any:
    word = draw(rng)
    return np.sqrt(2 * _exponential_from(word)) * np.cos(np.float32(np.int32(word)) * (math.tau / 2**32))


def _scale(value: Any) -> Any:
    if value < 0:
        raise ValueError("a distribution's scale or shape is negative")
    return float(value)


def exponential(rng: Any, scale: Any) -> Any:
    return _scale(scale) * standard_exponential(rng)


def normal(rng: Any, loc: Any, scale: Any) -> Any:
    return float(loc) + _scale(scale) * standard_normal(rng)


def lognormal(rng: Any, mean: Any, sigma: Any) -> Any:
    return math.exp(normal(rng, mean, sigma))


def gamma(rng: Any, shape: Any, scale: Any) -> Any:
    """Marsaglia and Tsang's rejection. It needs a shape of at least 1, so a smaller one is raised and scaled back."""
    order = not_differentiable(_scale(shape))  # the chance of a rejection depends on it too
    middle, cube = (order if order >= 1 else order + 1) - 1 / 3, 0.0
    while True:
        x, u = standard_normal(rng), unit(rng)
        cube = (1 + x / math.sqrt(9 * middle)) ** 3
        if u < 1 - 0.0331 * x**4:
            break
        if not (cube <= 0 or math.log(u) > x * x / 2 + middle * (1 - cube + math.log(cube))):  # NaN leaves too
            break
    if order < 1:
        cube *= math.exp(-standard_exponential(rng) / order)
    return _scale(scale) * middle * cube


# A small count is found by walking up the distribution, and a large one by Hörmann's transformed rejection.
def poisson(rng: Any, lam: Any) -> Any:
    mean, count = float(lam), 0.0
    if not 0 <= mean <= _MOST_COUNTED:
        raise ValueError("the mean of a Poisson distribution is negative or too large")
    if mean < _FEW:
        u, term = unit(rng), math.exp(-mean)
        while u >= term > 0:
            count += 1
            u, term = u - term, term * (mean / count)
        return int(count)
    b = 0.931 + 2.53 * math.sqrt(mean)
    while True:
        count, height, is_inside = _proposal(rng, 0.02483 * b - 0.059, b, mean + 0.43, 0.9277 - 3.6224 / (b - 2))
        height *= 1.1239 + 1.1328 / (b - 3.4)
        if is_inside or (count >= 0 and math.log(height) <= count * math.log(mean) - mean - math.lgamma(count + 1)):
            return int(count)


def binomial(rng: Any, n: Any, p: Any) -> Any:
    if not (0 <= n <= _MOST_COUNTED and 0 <= p <= 1):
        raise ValueError("a binomial distribution needs p from 0 to 1, and an n that is not negative or too large")
    trials, rare = float(int(n)), min(float(p), 1 - float(p))
    hits = int(_few_hits(rng, trials, rare) if trials * rare < _FEW else _many_hits(rng, trials, rare))
    return hits if p <= 0.5 else int(n) - hits


def _few_hits(rng: Any, n: Any, p: Any) -> Any:
    u, term, hits = unit(rng), math.exp(n * math.log1p(-p)), 0.0
    while u >= term > 0 and hits < n:
        u, term = u - term, term * ((n - hits) * p / ((hits + 1) * (1 - p)))
        hits += 1
    return hits


def _many_hits(rng: Any, n: Any, p: Any) -> Any:
    deviation, mode = math.sqrt(n * p * (1 - p)), float(np.floor((n + 1) * p))
    b = 1.15 + 2.53 * deviation
    while True:
        hits, height, is_inside = _proposal(rng, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, 0.92 - 4.2 / b)
        if not 0 <= hits <= n:
            continue
        if is_inside:
            return hits
        ways = math.lgamma(mode + 1) + math.lgamma(n - mode + 1) - math.lgamma(hits + 1) - math.lgamma(n - hits + 1)
        if math.log(height * (2.83 + 5.1 / b) * deviation) <= ways + (hits - mode) * math.log(p / (1 - p)):
            return hits


def _proposal(rng: Any, a: Any, b: Any, centre: Any, squeeze: Any) -> Any:
    """A count, a height under the hat there, and whether the point is in the rectangle that is always accepted."""
    u, v = unit(rng) - 0.5, unit(rng)
    margin = 0.5 - abs(u)
    count = float(np.floor((2 * a / margin + b) * u + centre))
    return count, v / (a / (margin * margin) + b), margin >= 0.07 and v <= squeeze


def integer(rng: Any, low: Any, high: Any, dtype: Any, endpoint: Any) -> Any:
    if low > high or (low == high and not endpoint):
        raise ValueError("there is no integer between these bounds")
    last = high if endpoint else high - 1
    if low < _lowest(dtype) or last > _highest(dtype):
        raise ValueError("the bounds of a random integer do not fit its dtype")
    first = np.uint64(cast(low, dtype))
    return cast(first + up_to(rng, np.uint64(cast(last, dtype)) - first), dtype)


def up_to(rng: Any, last: Any) -> Any:
    """A uint64 from 0 to `last`: the whole part of their count times a random fraction.

    The fraction has at least 32 bits more than the count, so no chance is off by more than one part in 2**32.
    """
    word, count = draw(rng), last + 1
    if last <= _LOW_HALF:
        return ((word >> 32) * count + ((word & _LOW_HALF) * count >> 32)) >> 32
    carry = word * count > ~_upper_product(draw(rng), count)
    return word if count == 0 else _upper_product(word, count) + carry


def _upper_product(a: Any, b: Any) -> Any:
    inner = (a >> 32) * (b & _LOW_HALF) + ((a & _LOW_HALF) * (b & _LOW_HALF) >> 32)
    outer = (a & _LOW_HALF) * (b >> 32) + (inner & _LOW_HALF)
    return (a >> 32) * (b >> 32) + (inner >> 32) + (outer >> 32)


@compile_time
def _lowest(dtype: Any) -> int:
    return int(DType.of(dtype).limits[0])


@compile_time
def _highest(dtype: Any) -> int:
    return int(DType.of(dtype).limits[1])
