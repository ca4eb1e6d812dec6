"""The methods of NumPy's and Python's generators. Each has their signature, with the generator first."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.frontends.arrays import distributions as one
from hybrid.frontends.arrays.primitives import F, elementwise, is_array, require, unsupported
from hybrid.frontends.arrays.ufuncs import require_integers

# By name. Where `Generator` and `RandomState` both have one, it means the same.
NUMPY: dict[str, Callable[..., Any]] = {}
PYTHON: dict[str, Callable[..., Any]] = {}


def _method(table: dict[str, Callable[..., Any]], *names: str) -> Callable[[F], F]:
    def register(definition: F) -> F:
        table.update(dict.fromkeys(names, definition))
        return definition

    return register


def _zero(*numbers: Any) -> Any:
    return 0


def _sampled(sample: Any, rng: Any, size: Any, dtype: Any, parameters: Any = (), settings: Any = ()) -> Any:
    """One number, or an array with one for each element of `size` or of the parameters, which broadcast."""
    is_single = size is None
    for each in parameters:
        is_single = is_single and not is_array(each)
    if is_single:
        value = sample(rng, *parameters, *settings)
        return float(value) if np.dtype(dtype).kind == "f" else value
    result = np.zeros(elementwise(_zero, *parameters).shape if size is None else size, dtype)
    spread = tuple(np.broadcast_to(each, result.shape) if is_array(each) else each for each in parameters)
    for at in np.ndindex(result.shape):
        result[at] = sample(rng, *[each[at] if is_array(each) else each for each in spread], *settings)
    return result


def _standard(single: Any, double: Any, rng: Any, size: Any, dtype: Any, out: Any) -> Any:
    if np.dtype(dtype) != np.float32 and np.dtype(dtype) != np.float64:
        unsupported("random floats are float32 or float64", "Convert them with `astype`.")
    sample = single if np.dtype(dtype) == np.float32 else double
    if out is None:
        return _sampled(sample, rng, size, dtype)
    require(out.dtype == np.dtype(dtype), "`out` has another dtype", "Give its dtype as `dtype`.")
    out[...] = _sampled(sample, rng, out.shape if size is None else size, dtype)
    return out


@_method(NUMPY, "random", "random_sample", "ranf", "sample")
@_method(PYTHON, "random")
def _random(rng: Any, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
    return _standard(one.unit32, one.unit, rng, size, dtype, out)


@_method(NUMPY, "standard_normal")
def _standard_normal(rng: Any, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
    return _standard(one.standard_normal32, one.standard_normal, rng, size, dtype, out)


@_method(NUMPY, "standard_exponential")
def _standard_exponential(
    rng: Any, size: Any = None, dtype: Any = np.float64, method: Any = "zig", out: Any = None
) -> Any:
    return _standard(one.standard_exponential32, one.standard_exponential, rng, size, dtype, out)


@_method(NUMPY, "rand")
def _rand(rng: Any, *shape: Any) -> Any:
    return _random(rng, shape if shape else None)


@_method(NUMPY, "randn")
def _randn(rng: Any, *shape: Any) -> Any:
    return _standard_normal(rng, shape if shape else None)


@_method(NUMPY, "uniform")
def _uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _sampled(one.uniform, rng, size, np.float64, (low, high))


@_method(NUMPY, "normal")
def _normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _sampled(one.normal, rng, size, np.float64, (loc, scale))


@_method(NUMPY, "lognormal")
def _lognormal(rng: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _sampled(one.lognormal, rng, size, np.float64, (mean, sigma))


@_method(NUMPY, "exponential")
def _exponential(rng: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _sampled(one.exponential, rng, size, np.float64, (scale,))


@_method(NUMPY, "gamma")
def _gamma(rng: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _sampled(one.gamma, rng, size, np.float64, (shape, scale))


@_method(NUMPY, "poisson")
def _poisson(rng: Any, lam: Any = 1.0, size: Any = None) -> Any:
    return _sampled(one.poisson, rng, size, np.int64, (lam,))


@_method(NUMPY, "binomial")
def _binomial(rng: Any, n: Any, p: Any, size: Any = None) -> Any:
    return _sampled(one.binomial, rng, size, np.int64, (n, p))


@_method(NUMPY, "integers")
def _integers(
    rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: Any = False
) -> Any:
    require_integers("integers", np.result_type(dtype, np.uint8))
    bounds = (0, low) if high is None else (low, high)
    value = _sampled(one.integer, rng, size, dtype, bounds, (dtype, endpoint))
    return dtype(value) if (dtype is int or dtype is bool) and value.ndim == 0 and size is None else value


@_method(NUMPY, "randint")
def _randint(rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return _integers(rng, low, high, size, dtype)


@_method(NUMPY, "shuffle")
@_method(PYTHON, "shuffle")
def _shuffle(rng: Any, x: Any, axis: Any = 0) -> None:
    """Fisher and Yates's."""
    if not isinstance(x, (list, np.ndarray)):
        unsupported("only an array, or a list that the kernel makes, can be shuffled", "Use `permutation`.")
    for last in range(1, len(x) if isinstance(x, list) else x.shape[axis]):
        other = np.int64(one.up_to(rng, np.uint64(last)))
        if isinstance(x, list):
            x[last], x[other] = x[other], x[last]
        else:
            rows = np.swapaxes(x, 0, axis)
            for at in np.ndindex(rows.shape[1:]):
                rows[(last, *at)], rows[(other, *at)] = rows[(other, *at)], rows[(last, *at)]


@_method(NUMPY, "permutation")
def _permutation(rng: Any, x: Any, axis: Any = 0) -> Any:
    result = np.array(x) if is_array(x) else np.arange(x)
    _shuffle(rng, result, axis)
    return result


@_method(NUMPY, "choice")
def _choice(
    rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None, axis: Any = 0, shuffle: Any = True
) -> Any:
    count = np.shape(a)[axis] if is_array(a) else a
    if p is not None:
        p = _checked_chances(np.asarray(p), count)
    if size is not None and not replace:
        picks = _without_replacement(rng, count, size, p)
    elif p is None:
        picks = _randint(rng, count, None, size)
    else:
        picks = _sampled(_weighted, rng, size, np.int64, (), (np.cumsum(p, dtype=np.float64),))
    return np.take(a, picks, axis) if is_array(a) else picks


def _checked_chances(p: Any, count: Any) -> Any:
    require(p.ndim == 1 and len(p) == count, "`p` must have one chance for each item", "Make their lengths agree.")
    slack = np.sqrt(np.finfo(np.result_type(p, 1.0)).eps)
    if not (np.all(p >= 0) and abs(np.sum(p, dtype=np.float64) - 1) <= slack):
        raise ValueError("the chances must be positive or zero, and add up to 1")
    return p


def _weighted(rng: Any, totals: Any) -> Any:
    return int(np.searchsorted(totals, one.unit(rng) * totals[-1], side="right"))


def _without_replacement(rng: Any, count: Any, size: Any, p: Any) -> Any:
    """With chances, each item waits for an exponential time at its own rate, and the first to come are taken."""
    picks = np.zeros(size, np.int64)
    if picks.size > (count if p is None else np.sum(p > 0)):
        raise ValueError("there are too few items to take this many without replacement")
    order = _permutation(rng, count) if p is None else np.argsort(_standard_exponential(rng, p.shape) / p)
    for k in range(picks.size):
        np.ravel(picks)[k] = order[k]
    return picks


@_method(PYTHON, "uniform")
def _python_uniform(rng: Any, a: Any, b: Any) -> Any:
    return a + (b - a) * one.unit(rng)


@_method(PYTHON, "gauss", "normalvariate")
def _gauss(rng: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return mu + sigma * one.standard_normal(rng)


@_method(PYTHON, "expovariate")
def _expovariate(rng: Any, lambd: Any = 1.0) -> Any:
    return one.standard_exponential(rng) / lambd


@_method(PYTHON, "randrange")
def _randrange(rng: Any, start: Any, stop: Any = None, step: Any = 1) -> Any:
    first, end = (0, start) if stop is None else (start, stop)
    return int(first) + int(step) * _randint(rng, len(range(first, end, step)))


@_method(PYTHON, "randint")
def _python_randint(rng: Any, a: Any, b: Any) -> Any:
    return _integers(rng, a, b, None, int, True)


@_method(PYTHON, "choice")
def _python_choice(rng: Any, seq: Any) -> Any:
    if len(seq) == 0:
        raise IndexError("there is nothing to choose from")
    return seq[_randint(rng, len(seq))]
