"""What the rows cannot check of sorts, searches, folds and linear systems: long inputs, bounds on work, and errors."""

import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid.analysis.contractions import tiled_reductions
from hybrid.frontends.arrays import quicksort
from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import interpret
from hybrid.ir.traversal import allocated, loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.passes.aggregates import split_aggregates
from tests.support.interpreting import interpreting
from tests.support.stages import HOST, canonical, translated

RANDOM = np.random.default_rng(0)
UFUNCS = sorted({each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc) and each.nin == 2})
UFUNCS = [name for name in UFUNCS if getattr(np, name).nout == 1 and not getattr(np, name).signature]
UFUNCS.remove("ldexp")  # its operands differ in kind, so it folds nothing


def patterns(length):
    ramp, noise = np.arange(float(length)), RANDOM.random(length)
    specials = RANDOM.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], length)
    yield from (noise, np.round(noise * 2), ramp, ramp[::-1].copy(), ramp[::-1] // 2, np.minimum(ramp, length - ramp))
    yield from (np.where(noise < 0.5, specials, noise), np.append(ramp[:0:-1], np.nan), ramp * np.nan)


def interpreted(expression, **arrays):
    with interpreting():
        return hybrid.kernel(f"def f({', '.join(arrays)}):\n    return {expression}")(*arrays.values())


def test_a_sort_is_stable_and_a_selection_partitions_at_any_depth():
    @hybrid.kernel
    def ordered(x, ranks, settings):
        length, count, deepest = settings
        numbers = quicksort.count_numbers(x[:length])
        return quicksort.order_of(x[:length], numbers, ranks[:count], deepest).astype("int64")

    for x in patterns(700):
        for length, deepest in ((700, 64), (700, 2), (33, 64), (90, 0), (5, 64), (0, 64)):  # few levels reach heapsort
            wanted, ranks = np.argsort(x[:length], kind="stable"), np.full(40, rank := length // 3)
            # So many ranks ask for a whole sort.
            assert_array_equal(ordered(x, ranks, np.array([length, len(ranks), deepest])), wanted)
            if length:
                found = ordered(x, ranks, np.array([length, 1, deepest]))
                assert found[rank] == wanted[rank] and set(found[:rank]) == set(wanted[:rank])


def test_searches_in_blocks():
    def placed(ordered, values):
        return np.searchsorted(ordered, values), np.searchsorted(ordered, values, "right")

    kernel = hybrid.kernel(placed)
    for ordered in map(np.sort, patterns(77)):
        for values in patterns(1100):
            assert_array_equal(kernel(ordered, values), placed(ordered, values))


@pytest.mark.parametrize("scale", [1, 2**56])
def test_membership_by_a_table_and_by_a_search(scale):
    x, y = RANDOM.integers(-99, 99, 12) * scale, RANDOM.integers(-40, 40, 40) * scale
    assert_array_equal(interpreted("np.isin(x, y)", x=x, y=y), np.isin(x, y))


def test_a_count_outgrows_its_narrow_runs():
    assert hybrid.kernel("def f(x):\n    return np.count_nonzero(x)")(np.ones(70_000, bool)) == 70_000


def test_a_histogram_has_numpys_bins_at_their_edges():
    x = np.nextafter(np.linspace(0, 0.7, 8), [[-1], [1]]).ravel().tolist() + np.linspace(0, 0.7, 8).tolist()
    assert_array_equal(interpreted("np.histogram(x, 7, (0, 0.7))[0]", x=np.array(x)), np.histogram(x, 7, (0, 0.7))[0])
    tiny = RANDOM.standard_normal(30) * 1e-310
    assert_array_equal(interpreted("np.histogram(x)[0]", x=tiny), np.histogram(tiny)[0])


@pytest.mark.parametrize("name", UFUNCS if "HYBRID_FUZZ_CASES" in os.environ else ["divide", "less"])
def test_the_methods_of_a_ufunc(name):
    calls = "reduce(x)", "reduce(x, 1, initial=2)", "reduce(x, None)", "accumulate(x, 1)", "outer(x[0], x)"
    for x in (np.int8([[3, 1, 2], [4, 2, 1]]), np.float32([[1.5, -2, 3], [2, 1, np.nan]]), np.eye(2, 3, dtype=bool)):
        for call in (f"np.{name}.{each}" for each in calls):
            try:
                with warnings.catch_warnings(action="ignore"):
                    wanted = eval(call, {"np": np, "x": x})
            except (TypeError, ValueError):
                with pytest.raises((TypeError, ValueError, hybrid.CompileError)):
                    interpreted(call, x=x)
                continue
            try:
                found = interpreted(call, x=x)
            except ZeroDivisionError:  # where NumPy only warns
                assert name in ("floor_divide", "remainder", "fmod")
                continue
            if wanted.dtype != "float16":  # which a kernel computes in float32
                assert found.dtype == wanted.dtype, call
                assert_allclose(found, wanted, 1e-5, err_msg=call)


def test_at_reads_its_operands_before_it_writes():
    def updated(x, table, i):
        np.add.at(x, i, x * 2)
        np.multiply.at(table, (i, 1), 2)
        np.subtract.at(table, [0, 0], table[0])
        return x, table

    args = np.arange(1.0, 4), np.arange(6.0).reshape(3, 2), np.array([1, -1, 1])
    with interpreting():
        found = hybrid.kernel(updated)(*map(np.copy, args))
    for pair in zip(found, updated(*args), strict=True):
        assert_array_equal(*pair)


def test_a_system_of_several_panels():
    a, b = RANDOM.standard_normal((2, 34, 34))
    assert_allclose(interpreted("np.linalg.solve(a, b)", a=a, b=b[0]), np.linalg.solve(a, b[0]), 1e-8)


def test_a_singular_determinant_has_its_cofactors_as_its_gradient():
    gradient = hybrid.grad(hybrid.kernel("def f(a):\n    return np.linalg.det(a)"))
    for a in ([[0, 1, 2], [0, 3, 1], [0, 5, 4]], [[1, 2, 3], [2, 4, 1], [4, 8, 2]], np.ones((3, 3))):
        with interpreting():
            found = gradient(rows := np.array(a, float))
        assert_allclose(found, np.cross(rows[[1, 2, 0]], rows[[2, 0, 1]]), atol=1e-12)


@pytest.mark.parametrize("made, ranks", [("x * (1 + 2j)", [1, 1]), ("x[:, None] + x[:2]", [2])])
def test_a_temporary_of_pairs_is_split_if_each_access_names_its_part(made, ranks):
    x = RANDOM.random(4)
    program = translated(f"def f(x):\n    t = {made}\n    return t * t[::-1]", x)
    split = split_aggregates(program)
    assert [len(each.shape) for each in allocated(split.body) if each.shape] == ranks
    assert_array_equal(interpret(split, [x]), interpret(program, [x]))


@pytest.mark.parametrize(
    "expression, error",
    [
        ("np.linalg.cholesky(x - 3)", np.linalg.LinAlgError),
        ("np.linalg.inv(x * 0)", np.linalg.LinAlgError),
        ("np.average(x[0], weights=x[0] - x[1])", ZeroDivisionError),
        ("np.bincount(np.int64(x[0] - 2))", ValueError),
        ("np.digitize(x, x.ravel())", ValueError),
        ("np.histogram(x, x[0])", ValueError),
        ("np.partition(x, 2)", ValueError),
        ("np.quantile(x, x[0])", ValueError),
        ("np.einsum('ij,j->k', x, x[0])", hybrid.ShapeError),
        ("np.einsum('ii', x[:1])", hybrid.ShapeError),
    ],
)
def test_numpys_errors(expression, error):
    with pytest.raises(error):
        interpreted(expression, x=np.array([[2.0, 1], [1, 2]]))


def test_einsum_multiplies_in_the_cheapest_order_and_in_register_tiles():
    a, v = np.ones((64, 64)), np.ones(64)
    chained = canonical("def f(a, v):\n    return np.einsum('ij,jk,k', a, a, v)", a, v)
    assert not any(map(tiled_reductions, chained.body))
    paired = plan(canonical("def f(a):\n    return np.einsum('ji,jk,lk', a, a, a)", a), HOST).program
    assert sum(loop.kind is ir.LoopKind.JAM for loop in loops_in(paired.body)) >= 2


def test_the_gradient_of_distinct_values_goes_to_their_first_places():
    with interpreting():
        gradient = hybrid.grad(hybrid.kernel("def f(x):\n    return (np.unique(x) ** 2).sum()"))(np.array([3.0, 1, 3]))
    assert gradient.tolist() == [6, 2, 0]


def test_a_long_sort_is_stable_whatever_its_buckets_leave():
    kernel, length = hybrid.kernel("def f(x):\n    return np.argsort(x)"), 40_000
    noise = RANDOM.random(length)
    for x in (
        *patterns(length),
        np.exp(99 * noise),
        RANDOM.integers(0, 99, length) + 1e-9 * noise,
        1.0 * (noise < 0.9),
    ):
        assert_array_equal(kernel(x), np.argsort(x, kind="stable"))


def test_positions_in_several_blocks():
    kernel = hybrid.kernel("def f(mask, n):\n    return np.flatnonzero(mask[: n[0]])")
    for share in (0, 0.002, 0.5, 1):
        mask = RANDOM.random(5000) < share
        for length in (0, 63, 1024, 2049, 5000):
            assert_array_equal(kernel(mask, np.array([length])), np.flatnonzero(mask[:length]))


def test_a_scatter_into_a_large_table_is_accurate_where_its_terms_meet():
    def scattered(table, indices, terms):
        np.add.at(table, indices, terms)

    table, indices, terms = np.zeros(2**19, "float32"), np.arange(2**19) % 2, np.full(2**19, 0.1, "float32")
    hybrid.kernel(scattered)(table, indices, terms)
    assert_allclose(table[:2], 2**18 * float(terms[0]), rtol=2e-6)
