"""Random numbers in kernels: their distributions, their independence, and that every way of running gives the same."""

import math
import random

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hybrid
from hybrid import CompileError, Tensor
from tests.support.agreement import agreed, function_text
from tests.support.interpreting import interpreting

X = np.array([1.0, 2.0, 3.0])
COUNT = 100_000
UNLIKELY = 1e-4  # every seed here is fixed


def generator(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize(
    "calls",
    [
        "g.random(), g.random(dtype='float32'), g.random((2, 1), np.float32), g.uniform([0, 1], 2), g.exponential(x)",
        "g.standard_normal(2, np.float32), g.normal(x, x[:, None]), g.normal(size=()), g.lognormal(0, x, (2, 3))",
        "g.integers(9), g.integers(-3, 3, 4, np.int8, True), g.integers(2, dtype=bool), g.integers(x.astype(int))",
        "g.permutation(4), g.permutation(np.outer(x, x), 1), g.choice(5), g.choice(x), g.choice(x, (2, 1), False)",
        "g.choice(3, p=[0.5, 0, 0.5]), g.choice(x, 4, p=x / 6), g.choice(x, 2, False, x / 6)",
        "g.gamma(x / 2), g.poisson(x**4), g.binomial(90, x / 3.1), g.standard_exponential(out=x)",
    ],
)
def test_types_and_shapes_are_numpys(calls):
    found = agreed(function_text(f"return {calls}", "x, g"), X, generator(), rtol=1e-6)
    wanted = eval(calls, {"np": np, "x": X.copy(), "g": generator()})
    assert [(type(each), np.shape(each), np.asarray(each).dtype) for each in found] == [
        (type(each), np.shape(each), np.asarray(each).dtype) for each in wanted
    ]


def helper(rng):
    return rng.random()


def everywhere(x, rng):
    def inner():
        return helper(rng)

    found = [helper(rng), helper(rng), inner(), inner(), (lambda: rng.random())()]
    old, new = x.copy(), x.copy()
    for _ in range(3):
        new[0] = rng.random()
        old, new = new, old
        found.append(old[0].item())
    for _ in (1, 2):
        for _ in np.ndindex(2, 2):
            found.append(inner())
    for _ in reversed(range(1, 6, 3)):
        count = 0
        while count < 2 + (rng.random() > 2):
            count += 1
            if count > 1:
                continue
            found.append(rng.random())
        else:
            found.append(rng.random())
    found.append(sum(rng.random() for _ in range(2) for _ in x if rng.random() < 0.9))
    for each in [rng.random() for _ in range(2)]:
        found.append(each)
    return np.array(found)


def test_every_place_and_iteration_has_its_own_draw_and_interpret_sees_it():
    found = agreed(everywhere, X, generator(), compiled=True)
    assert len(set(found)) == len(found) == 23


def test_reformatting_a_function_changes_no_draw():
    texts = "def f(g):\n  return g.random() - g.normal()", "\n\ndef h(g):\n    return (g.random(\n)  -g.normal())  # :"
    assert len({hybrid.kernel(text).interpret(generator()) for text in texts}) == 1


def test_distributions():
    cases = {
        "random(n)": stats.uniform(),
        "random(n, np.float32)": stats.uniform(),
        "normal(1, 2, n)": stats.norm(1, 2),
        "standard_normal(n, np.float32)": stats.norm(),
        "standard_exponential(n, np.float32)": stats.expon(),
        "gamma(0.4, 2, n)": stats.gamma(0.4, scale=2),
        "integers(0, 3 * 2**62, n, np.uint64)": stats.uniform(0, 3 * 2.0**62),
        "integers(-3, 4, n)": stats.randint(-3, 4),
        "integers(3 * 2**61, size=n) % 3": stats.randint(0, 3),
        "poisson(4, n)": stats.poisson(4),
        "poisson(25, n)": stats.poisson(25),
        "binomial(12, 0.7, n)": stats.binom(12, 0.7),
        "binomial(90, 0.2, n)": stats.binom(90, 0.2),
        "choice(3, n, p=[0.25, 0.5, 0.25])": stats.binom(2, 0.5),
    }
    kernel = hybrid.kernel(function_text("return " + ", ".join(f"g.{call}" for call in cases), "n, g"))
    for sample, (call, law) in zip(kernel(COUNT, generator()), cases.items(), strict=True):
        if hasattr(law, "pmf"):  # spreading each step makes the distribution function uniform
            levels = law.cdf(sample) - law.pmf(sample) * generator().random(COUNT)
        else:
            levels = law.cdf(sample.astype(float))
        assert stats.kstest(levels, "uniform").pvalue > UNLIKELY, call


def test_shuffles_and_weighted_picks_are_fair():
    @hybrid.kernel
    def counts(rng):
        orders, pairs = np.zeros((3, 3), np.int64), np.zeros((3, 3), np.int64)
        for _ in range(COUNT):
            order, pair = rng.permutation(3), rng.choice(3, 2, False, X / 6)
            orders[order[0], order[1]] += 1
            pairs[pair[0], pair[1]] += 1
        return orders, pairs

    p, distinct = X / 6, ~np.eye(3, dtype=bool)
    for found, chances in zip(counts(generator()), (np.full((3, 3), 1 / 6), np.outer(p / (1 - p), p)), strict=True):
        assert stats.chisquare(found[distinct], chances[distinct] * COUNT).pvalue > UNLIKELY


@pytest.mark.parametrize("owner", ["g", "np.random"])
def test_a_list_is_shuffled_in_place(owner):
    body = f"items = [k for k in range(20)] ;; {owner}.shuffle(items) ;; return np.array(items), g.choice(items)"
    with interpreting():
        found = hybrid.kernel(function_text(body, "g"))(generator())[0].tolist()
    assert found != sorted(found) == [*range(20)]


def test_neighbouring_keys_places_and_iterations_are_independent():
    @hybrid.kernel
    def words(key):
        y = np.empty((2, 400, 400), np.uint64)
        for i in range(400):
            for j in range(400):
                y[0, i, j] = key.integers(2**64, dtype=np.uint64)
                y[1, i, j] = key.integers(2**64, dtype=np.uint64)
        return y

    (a, b), (low, _), (high, _) = (words(np.uint32(key)) for key in ([0, 0], [1, 0], [0, 1]))
    assert len(np.unique([a, b, low, high])) == 4 * a.size
    for differences in (
        a ^ b,
        a ^ low,
        a ^ high,
        a[1:] ^ a[:-1],
        a[:, 1:] ^ a[:, :-1],
        (a ^ a.T)[np.triu_indices(400, 1)],
    ):
        flipped = np.unpackbits(differences.reshape(-1, 1).view(np.uint8), axis=1).mean(0)
        assert abs(flipped - 0.5).max() * 2 * math.sqrt(differences.size) < 5
    assert "parallel" in (loops := words.compile(np.uint32([0, 0])).ir) and "vector" in loops


CAPTURED, LEGACY, PYTHONS = generator(), np.random.RandomState(), random.Random()


def implicit():
    numpys = np.random.rand(), np.random.ranf(), np.random.randn(2)[1], CAPTURED.random(), LEGACY.uniform()
    return *numpys, random.random(), random.gauss(0, 1), random.expovariate(2), PYTHONS.uniform(1, 2)


def test_each_generator_gives_one_key_to_a_call():
    def seeded(run):
        CAPTURED.bit_generator.state = generator().bit_generator.state
        for each in (np.random, random, LEGACY, PYTHONS):
            each.seed(5)
        return run(), run()

    kernel = hybrid.kernel(implicit)
    once, again = seeded(kernel)
    assert len({*once, *again}) == 18
    assert_allclose(seeded(kernel.interpret), (once, again), rtol=1e-14)


def test_which_ends_each_spelling_includes():
    def ends(pythons, legacy):
        y = np.zeros((20, 5), np.int64)
        for row in y:
            row[:3] = pythons.randint(1, 2), pythons.randrange(5, 0, -4), pythons.choice((7, 8))
            row[3:] = legacy.randint(1, 3), legacy.choice(2)
        return y

    found = agreed(ends, random.Random(0), np.random.RandomState(0))
    assert [set(column) for column in found.T] == [{1, 2}, {1, 5}, {7, 8}, {1, 2}, {0, 1}]


def test_a_gradient_goes_through_the_parameters_of_a_draw():
    @hybrid.kernel
    def walk(drift, spread, rng):
        total = np.zeros(len(drift))
        for _ in range(3):
            total += rng.normal(drift, spread)
        return total

    with interpreting():
        y, pullback = hybrid.vjp(walk, X, 2 * X, generator())
        assert_allclose(pullback(np.ones(3))[:2], [[3, 3, 3], (y - 3 * X) / (2 * X)])


def test_a_gpu_draws_the_same_numbers(gpu):
    body = "return x + g.random(x.shape), g.integers(2**40, size=x.shape), x.view(np.int32)"
    kernel = hybrid.kernel(function_text(body, "x, g"))
    for found, wanted in zip(kernel(Tensor(X).to("cuda"), generator()), kernel.interpret(X, generator()), strict=True):
        assert_allclose(found.asnumpy(), wanted, rtol=1e-14)


def test_a_rejection_loop_leaves_the_loop_around_it_parallel():
    @hybrid.kernel
    def in_disc(rng):
        y = np.empty(COUNT)
        for i in range(COUNT):
            while True:
                a, b = rng.random(), rng.random()
                if a * a + b * b < 1:
                    break
            y[i] = a * a + b * b
        return y

    assert "parallel" in in_disc.compile(generator()).ir
    assert stats.kstest(in_disc(generator()), "uniform").pvalue > UNLIKELY


@pytest.mark.parametrize(
    "call",
    ["normal(0, -x)", "integers(3, 3)", "integers(300, dtype=np.uint8)", "choice(x, 4, False)", "choice(3, p=x)"],
)
def test_bad_parameters_raise_as_in_numpy(call):
    assert agreed(function_text(f"return g.{call}", "x, g"), X, generator()) is ValueError


@numba.vectorize
def jittered(x):
    return x + np.random.random()


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: np.random.seed(0), "Seed the generator before"),
        (lambda x: np.random.default_rng(0).random(), "`default_rng` cannot be called"),
        (lambda x: np.random.zipf(a=2), "cannot draw with `zipf`"),
        (lambda x: random.SystemRandom().random(), "cannot be called"),
        (lambda x: jittered(x), "applied to each element"),
    ],
)
def test_refusals(function, problem):
    with pytest.raises(CompileError, match=problem):
        hybrid.kernel(function)(X)


def test_a_gamma_draw_has_a_gradient_by_its_scale_alone():
    def total(shape, scale):
        return draw(shape, scale, np.random.default_rng(0))

    draw, shape, scale = hybrid.kernel(lambda k, s, g: g.gamma(k, s).sum()), np.full(1, 2.0), np.full(1, 3.0)
    assert np.allclose(hybrid.grad(lambda s: total(shape, s))(scale), total(shape, scale) / 3)
    with pytest.raises(hybrid.CompileError, match="no gradient by the shape"):
        hybrid.grad(total)(shape, scale)
