"""One random number of each distribution, from uniform words. Those without a loop run in SIMD lanes."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays.bits import bit_cast
from hybrid.frontends.arrays.primitives import compile_time, primitive
from hybrid.frontends.arrays.ufuncs import cast
from hybrid.ir.dtypes import DType

_LOW_HALF = 2**32 - 1
_BITS_OF_ONE = 0x3FF << 52
_FEW = 30  # an expected count that is quicker to reach one step at a time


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
    order = _scale(shape)
    middle = (order if order >= 1 else order + 1) - 1 / 3
    cube = 0.0
    while True:
        x = standard_normal(rng)
        cube = (1 + x / math.sqrt(9 * middle)) ** 3
        if not (cube <= 0 or x * x / 2 + middle * (1 - cube + math.log(cube)) < -standard_exponential(rng)):
            break
    return _scale(scale) * middle * cube * (1.0 if order >= 1 else math.exp(-standard_exponential(rng) / order))


def poisson(rng: Any, mean: Any) -> Any:
    """Counts the arrivals in a time. While many are due, one gamma variate gives when some 7/8 of them have come."""
    if not 0 <= mean < 2**62:
        raise ValueError("the mean of a Poisson distribution is negative or too large")
    left, count = float(mean), 0
    while left > _FEW:
        batch = int(left * 7 / 8)
        elapsed = gamma(rng, batch, 1.0)
        if elapsed > left:
            return count + binomial(rng, batch - 1, left / elapsed)
        left, count = left - elapsed, count + batch
    u, term, arrivals = unit(rng), math.exp(-left), 0
    while u >= term > 0:
        arrivals += 1
        u, term = u - term, term * left / arrivals
    return count + arrivals


def binomial(rng: Any, n: Any, p: Any) -> Any:
    """Counts the uniform variates below `p`. While there are many, their median settles half of them at once."""
    if not (n >= 0 and 0 <= p <= 1):
        raise ValueError("a binomial distribution needs n >= 0 and p from 0 to 1")
    trials, chance, count = int(n), float(p), 0
    while trials * min(chance, 1 - chance) > _FEW:
        rank = trials // 2 + 1
        below = gamma(rng, rank, 1.0)
        median = below / (below + gamma(rng, trials + 1 - rank, 1.0))
        if median < chance:
            count, trials, chance = count + rank, trials - rank, (chance - median) / (1 - median)
        else:
            trials, chance = rank - 1, chance / median
    rare = min(chance, 1 - chance)
    u, term, hits = unit(rng), math.exp(trials * math.log1p(-rare)), 0
    while u >= term and hits < trials and term > 0:
        u, term = u - term, term * (trials - hits) / (hits + 1) * rare / (1 - rare)
        hits += 1
    return count + (hits if chance <= 0.5 else trials - hits)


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
