"""Bound inference, counter decoding and the simplification of `//` and `%`, each against enumeration."""

import itertools
import random

import pytest

from hybrid.analysis.bounds import is_in_range
from hybrid.analysis.delinearisation import delinearised_vars
from hybrid.analysis.places import Place
from hybrid.analysis.regions import capped, hull, stretch_of
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.interpreter import evaluate
from hybrid.ir.printer import show
from hybrid.transforms.passes.simplify import simplify_expr

N, M = ir.Var("n"), ir.Var("m")
PLACE = Place(ir.Program("p", (), (), (), sizes=((N, 4), (M, 4)), smallest_size=0))
COUNTERS = [ir.Var(name) for name in "ijk"]


def op(name, *args):
    return ir.Op(name, tuple(ir.Const(arg) if isinstance(arg, int) else arg for arg in args), INT64)


def index(rng, depth=3):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(COUNTERS)
    inner, amount = index(rng, depth - 1), rng.choice((1, 2, 3, 4, 6, 8, N, M))
    return rng.choice(
        [
            op("add", op("mul", inner, amount), index(rng, depth - 1)),
            op("add", op("mul", inner, amount), rng.choice(COUNTERS)),
            op(rng.choice(("floordiv", "mod")), inner, amount),
            op(rng.choice(("add", "sub", "min", "max")), inner, rng.randint(-2, 5)),
            op("sub", amount, inner),
        ]
    )


def nest(rng):
    stops = [rng.choice((ir.Const(2), ir.Const(3), ir.Const(4), N, M)) for _ in COUNTERS]
    return [
        ir.For(var, ir.Const(rng.choice((0, 0, 0, 1))), stop, ()) for var, stop in zip(COUNTERS, stops, strict=True)
    ]


def points(loops, sizes):
    ranges = (range(loop.start.value, evaluate(loop.stop, sizes)) for loop in loops)
    return [sizes | dict(zip("ijk", values, strict=False)) for values in itertools.product(*ranges)]


SIZES = [{"n": 1, "m": 3}, {"n": 3, "m": 2}]


@pytest.mark.parametrize("seed", range(4))
def test_simplified_indices_keep_their_values(seed):
    rng, changed = random.Random(seed), 0
    for _ in range(40):
        loops, value = nest(rng), op(rng.choice(("floordiv", "mod")), index(rng, 2), rng.choice((2, 4, 6, 8)))
        simpler = simplify_expr(value, PLACE.within(*loops).ranges)
        changed += not (isinstance(simpler, ir.Op) and simpler.args[1:] == value.args[1:])
        for point in points(loops, SIZES[1]):
            assert evaluate(simpler, point) == evaluate(value, point), show(value)
    assert changed >= 5


@pytest.mark.parametrize("seed", range(4))
def test_a_stretch_holds_every_index(seed):
    rng, found = random.Random(seed), 0
    for _ in range(30):
        loops, first = nest(rng), index(rng)
        values, place = (
            [first, op("max", op("add", first, rng.randint(-2, 2)), 0)][: rng.randint(1, 2)],
            PLACE.within(loops[0]),
        )
        if stretch := hull(place, [stretch_of(place, value, loops[1:]) for value in values]):
            found, short = found + 1, capped(stretch, N, place)
            for point in (point for sizes in SIZES for point in points(loops, sizes)):
                low, high, length, least = (evaluate(e, point) for e in (*vars(stretch).values(), short.length))
                for at in (evaluate(value, point) for value in values):
                    assert low <= at <= high and at < low + length, show(first)
                    assert at >= point["n"] or at < low + least, show(first)
    assert found >= 15


@pytest.mark.parametrize("seed", range(4))
def test_a_decoded_counter_follows_from_the_cell(seed):
    rng, found = random.Random(seed), 0
    for _ in range(60):
        loops, whole, by = nest(rng), index(rng, 2), rng.choice((3, N))
        element = rng.choice([(whole,), (whole, index(rng, 1)), (op("floordiv", whole, by), op("mod", whole, by))])
        load = ir.Load(ir.Buffer("x", INT64, (N,) * len(element)), element)
        for counter in delinearised_vars(PLACE, loops, [(load, ())]):
            found += 1
            for sizes in SIZES:
                seen = {}
                for point in points(loops, sizes):
                    at = tuple(evaluate(each, point) for each in element)
                    assert seen.setdefault(at, point[counter.name]) == point[counter.name], show(load)
    assert found >= 15


def test_counts_of_cells_are_trusted_not_to_overflow_and_hashes_are_not():
    i = COUNTERS[0]
    ranges = PLACE.within(ir.For(i, ir.Const(0), op("mul", N, M), ())).ranges
    assert not ranges.overflows(op("add", op("mul", i, 256), op("mul", N, M)))
    assert ranges.overflows(op("mul", i, 2654435761)) and ranges.overflows(op("mul", i, ir.Var("scalar")))


def test_a_flat_index_is_decoded_only_if_its_rows_do_not_overlap():
    i, j, _ = COUNTERS
    load = ir.Load(ir.Buffer("x", INT64, (N,)), (op("add", op("mul", i, N), j),))
    for stop, decoded in ((N, {i, j}), (M, set()), (op("add", N, 1), set())):
        loops = [ir.For(i, ir.Const(0), M, ()), ir.For(j, ir.Const(0), stop, ())]
        assert delinearised_vars(PLACE, loops, [(load, ())]) == decoded


def test_an_offset_joins_only_the_digits_of_one_index():
    rng, flat = random.Random(0), ir.Var("f")
    buffer = ir.Buffer("a", INT64, (N, M, ir.Const(3)))
    divisors = [1, 3, N, M, op("mul", M, 3), op("mul", 3, N)]
    digits = [op("floordiv", flat, each) for each in divisors[1:]] + [flat]
    digits += [op("mod", digit, each) for digit in digits for each in divisors[1:4]]
    unravelled = op("floordiv", flat, divisors[4]), op("mod", op("floordiv", flat, 3), M), op("mod", flat, 3)
    assert linear.offset(buffer, unravelled) == flat
    for _ in range(300):
        indices = tuple(rng.choice([own, rng.choice(digits)]) for own in unravelled)
        values = {"n": 4, "m": 5, "f": rng.randrange(200)}
        i, j, k = (evaluate(each, values) for each in indices)
        assert evaluate(linear.offset(buffer, indices), values) == 15 * i + 3 * j + k


@pytest.mark.parametrize(("excess", "is_input", "proved"), [(0, True, True), (1, True, False), (0, False, False)])
def test_a_flat_index_is_proved_in_range_for_any_sizes(excess, is_input, proved):
    """Only a real tensor shows that the product of its extents cannot overflow."""
    flat, buffer = ir.Var("f"), ir.Buffer("a", INT64, (N, M))
    program = ir.Program("p", (buffer,) * is_input, (), (), sizes=((N, 4), (M, 4)))
    place = Place(program).within(ir.For(flat, ir.Const(0), op("add", op("mul", M, N), excess), ()))
    assert is_in_range(place, ir.Load(buffer, (op("floordiv", flat, M), op("mod", flat, M)))) == proved
    assert not is_in_range(place, ir.Load(buffer, (op("floordiv", flat, N), op("mod", flat, N))))
