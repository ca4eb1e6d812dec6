"""The analyses, against running every iteration. They must be sound always, and exact where everything is affine."""

import random
from dataclasses import replace
from itertools import product

import pytest

from hybrid.analysis import solver
from hybrid.analysis.bounds import proves
from hybrid.analysis.dependence import backward, carried, reversed_by
from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import Guard, Place
from hybrid.analysis.ranges import Ranges, remainders
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.build import ONE, ZERO, op
from hybrid.ir.dtypes import INT64
from hybrid.ir.interpreter import evaluate
from hybrid.ir.nodes import Const
from hybrid.ir.rebuilding import substitute, transform

ROW, COLUMN, SIZE = ir.Var("i"), ir.Var("j"), ir.Var("n")
CELLS = 4
T, DATA = ir.Buffer("t", INT64, (Const(CELLS),)), ir.Buffer("data", INT64, (Const(1),))
SINK, UNKNOWN = ir.Buffer("sink", INT64), ir.Load(DATA, (ZERO,))
TOP = Place(ir.Program("kernel", (DATA, T), (), ()))
SEEDS = range(150)


def affine(draw, counters, depth=2):
    if not depth or draw.random() < 0.3:
        return draw.choice([*counters, *counters, Const(draw.randint(-2, 4))])
    name = draw.choice(["add", "add", "sub", "mul", "floordiv", "mod", "min", "max", "neg", "abs", "wrap"])
    first = affine(draw, counters, depth - 1)
    if name in ("neg", "abs"):
        return op(name, first)
    if name in ("mul", "floordiv", "mod", "wrap"):
        return op(name, first, Const(draw.choice([2, 3] if name == "wrap" else [2, 3, -2])))
    return op(name, first, affine(draw, counters, depth - 1))


def arbitrary(draw, counters, depth=3):
    """Neither affine, nor safe from overflow."""
    if not depth:
        return draw.choice([*counters, *counters, Const(draw.choice([-1, 0, 3, 2**62, 2**63 - 1, -(2**63)]))])
    name = draw.choice(["add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "xor"])
    return op(name, *(arbitrary(draw, counters, draw.randrange(depth)) for _ in range(2)))


def comparison(draw, counters, make=affine):
    return op(draw.choice(["lt", "le", "gt", "ge", "eq", "ne"]), make(draw, counters), make(draw, counters))


def two_loops(draw, body=()):
    """Perhaps triangular, empty or of negative length."""
    inner = ir.For(COLUMN, affine(draw, [ROW], 0), op("add", affine(draw, [ROW], 1), Const(2)), body)
    return ir.For(ROW, Const(draw.randint(-1, 1)), Const(draw.randint(0, 5)), (inner,)), inner


def points(outer, inner):
    for i in range(outer.start.value, outer.stop.value):
        for j in range(evaluate(inner.start, {"i": i}), evaluate(inner.stop, {"i": i})):
            yield {"i": i, "j": j}


def statement(draw, counters, opaque, depth=1):
    """Touches `t`. An opaque one may depend on data, and jump."""
    condition = comparison(draw, counters)
    if opaque and draw.random() < 0.5:
        condition = op("lt", affine(draw, counters, 1), UNKNOWN)
        if counters and draw.random() < 0.4:
            return ir.If(condition, (draw.choice([ir.Break(), ir.Continue()]),))
    if depth and draw.random() < 0.3:
        arms = [tuple(statement(draw, counters, opaque, 0) for _ in range(n)) for n in (1, draw.randint(0, 1))]
        return ir.If(condition, *arms)
    index = UNKNOWN if opaque and draw.random() < 0.1 else affine(draw, counters, 1)
    element = (op("mod", index, Const(CELLS)),)
    read, store = ir.Store(SINK, (), ir.Load(T, element)), ir.Store(T, element, ONE)
    return draw.choice([read, store, store, ir.Update(T, element, ONE, "add")])


def trace(block, values, data):
    """Yields (role, element, counters) for each access of `t`, and gives the jump that left the block."""

    def value(expr):
        return evaluate(transform(expr, lambda node: Const(data) if node == UNKNOWN else node), values)

    for stmt in block:
        match stmt:
            case ir.For(var, start, stop, body):
                for counter in range(value(start), value(stop)):
                    if isinstance((yield from trace(body, values | {var.name: counter}, data)), ir.Break):
                        break
            case ir.If(condition, then, otherwise):
                if jump := (yield from trace(then if value(condition) else otherwise, values, data)):
                    return jump
            case ir.Break() | ir.Continue():
                return stmt
            case ir.Store(_, _, ir.Load(_, (index,))):
                yield "read", value(index), values
            case ir.Store(_, (index,)) | ir.Update(_, (index,)):
                yield "add" if isinstance(stmt, ir.Update) else "store", value(index), values
    return None


def worst_conflict(first, second, matters):
    """2 if some pair must keep its order, 1 if only sums conflict, and otherwise 0."""
    worst = 0
    for (role, element, at), (other_role, other_element, other_at) in product(first, second):
        if element == other_element and {role, other_role} != {"read"} and matters(at, other_at):
            worst = max(worst, 1 if role == other_role == "add" else 2)
    return worst


def verdict(dependences):
    return max((1 if each.reducer else 2 for each in dependences if each.buffer == T), default=0)


def dependence_questions(seed, opaque):
    """Pairs of a question for the analysis, and the true answer."""
    draw = random.Random(seed)
    head, tail = (statement(draw, [ROW, COLUMN], opaque) for _ in range(2))
    outer, inner = two_loops(draw, (head, tail))
    first, second = (replace(inner, body=(stmt,)) for stmt in (head, tail))
    second = substitute(replace(second, var=ir.Var("k")), {COLUMN: ir.Var("k")})
    data = draw.randint(0, 3)
    both, early, late = (list(trace((replace(outer, body=(part,)),), {}, data)) for part in (inner, first, second))

    def swapped(a, b):
        return a["i"] < b["i"] and a["j"] > b["j"]

    return [
        (lambda: carried(TOP, outer), worst_conflict(both, both, lambda a, b: a["i"] != b["i"])),
        (lambda: reversed_by(TOP, [outer, inner], [1, 0]), worst_conflict(both, both, swapped)),
        (lambda: backward(TOP, outer, [first], [second]), worst_conflict(early, late, lambda a, b: a["i"] > b["i"])),
    ]


@pytest.mark.parametrize("make", [affine, arbitrary])
def test_intervals_and_ceilings_hold_every_value(make):
    for draw in map(random.Random, range(600)):
        loops, expr = two_loops(draw), make(draw, [ROW, COLUMN])
        ranges = TOP.within(*loops).ranges
        (low, high), ceiling, left_over = ranges.interval(expr), ranges.ceiling(expr), remainders(expr, 4)
        for value in (evaluate(expr, point) for point in points(*loops)):
            assert low <= value <= high
            assert ceiling is None or value <= evaluate(ceiling, {})
            assert left_over is None or value % 4 in left_over


@pytest.mark.parametrize("make", [affine, arbitrary])
def test_proofs(make):
    for draw in map(random.Random, range(400)):
        loops, guard, claim = two_loops(draw), *(comparison(draw, [ROW, COLUMN], make) for _ in range(2))
        true = all(evaluate(claim, point) for point in points(*loops) if evaluate(guard, point))
        proved = proves(TOP.within(*loops, Guard(guard)), claim)
        assert proved == true if make is affine else proved <= true


def test_negating_the_least_integer_by_division_is_not_proved_positive():
    k = ir.Var("k")
    place = Place(ir.Program("kernel", (), (), (), scalars=(k,)), (Guard(op("lt", k, ZERO)),))
    assert not proves(place, op("gt", op("floordiv", k, Const(-1)), ZERO))


def test_a_proof_holds_for_every_size_and_not_just_the_typical_one():
    place = Place(ir.Program("kernel", (), (), (), sizes=((SIZE, 8),)), (ir.For(ROW, ZERO, SIZE, ()),))
    assert proves(place, op("ge", linear.sub(linear.sub(SIZE, 1), ROW), ZERO))
    assert not proves(place, op("lt", ROW, Const(8)))
    assert not proves(place, op("gt", SIZE, Const(2)))
    assert Ranges.typical(place.program).interval(SIZE) == (8, 8)


def test_a_guard_on_a_load_says_nothing_about_a_later_load():
    assert not proves(TOP.within(Guard(op("lt", UNKNOWN, ONE))), op("lt", UNKNOWN, ONE))


def test_affine_dependences_are_exact():
    for seed in SEEDS:
        for ask, true in dependence_questions(seed, opaque=False):
            assert verdict(ask()) == true, seed


def test_dependences_on_data_are_never_missed():
    for seed in SEEDS:
        for ask, true in dependence_questions(seed, opaque=True):
            assert verdict(ask()) >= true, seed


@pytest.mark.parametrize("opaque", [False, True])
def test_liveness(opaque):
    for seed in range(300):
        draw = random.Random(seed)
        outer, inner = two_loops(draw, tuple(statement(draw, [ROW, COLUMN], opaque) for _ in range(2)))
        block = (replace(outer, body=(statement(draw, [ROW], opaque), inner)), statement(draw, [], opaque))
        exposed, complete = False, True
        for data in range(4) if opaque else [0]:
            stored = set()
            for role, element, _ in trace(block, {}, data):
                exposed |= role != "store" and element not in stored
                stored |= {element} if role == "store" else set()
            complete &= len(stored) == CELLS
        reads, fills = reads_old_contents(TOP, block, T), overwrites(TOP, block, T)
        assert (reads >= exposed and fills <= complete) if opaque else (reads, fills) == (exposed, complete), seed


def test_a_store_in_both_arms_is_a_store():
    test, store, read = op("lt", UNKNOWN, ONE), ir.Store(T, (ZERO,), ONE), ir.Store(SINK, (), ir.Load(T, (ZERO,)))
    assert not reads_old_contents(TOP, [ir.If(test, (store,), (store,)), read], T)
    assert reads_old_contents(TOP, [ir.If(test, (store,)), read], T)
    assert reads_old_contents(TOP, [ir.While(test, (store,)), read], T)


def test_a_gather_from_a_full_buffer_reads_nothing_old():
    fill = build.nest([ROW], T.shape, [ir.Store(T, (ROW,), ONE)])
    assert not reads_old_contents(TOP, [*fill, ir.Store(SINK, (), ir.Load(T, (UNKNOWN,)))], T)


@pytest.mark.parametrize("limit", [1, 30, 100, 300])
def test_running_out_of_work_at_any_point_never_hides_a_dependence(limit, monkeypatch):
    monkeypatch.setattr(solver, "WORK_LIMIT", limit)
    answers = [(verdict(ask()), true) for seed in range(30) for ask, true in dependence_questions(seed, opaque=False)]
    assert all(answer >= true for answer, true in answers)
    assert any(answer > true for answer, true in answers), "the limit was never reached"


def test_running_out_of_work_means_no_and_is_soon_forgotten(monkeypatch):
    fill = ir.For(ROW, ZERO, Const(CELLS), (ir.Store(T, (ROW,), ONE),))
    block = [fill, ir.Store(SINK, (), ir.Load(T, (ONE,)))]

    def proved():
        in_range = proves(TOP.within(fill), op("lt", ROW, Const(CELLS)))
        return [in_range, overwrites(TOP, block, T), not reads_old_contents(TOP, block, T)]

    with monkeypatch.context() as patch:
        patch.setattr(solver, "WORK_LIMIT", 5)
        assert not any(proved())
    assert all(proved())


def test_a_scalar_varies_through_data_and_through_control():
    copied, guarded, same = (ir.Buffer(name, INT64) for name in ("copied", "guarded", "same"))
    body = (
        *map(ir.Allocate, (copied, guarded, same)),
        ir.Store(same, (), UNKNOWN),
        ir.Store(copied, (), ROW),
        ir.If(op("lt", ir.Load(copied), ONE), (ir.Store(guarded, (), ONE),)),
    )
    assert varying_in(ir.For(ROW, ZERO, Const(8), body)).scalars == {copied, guarded}


def test_a_load_has_one_value_in_a_loop_that_never_writes_it():
    side, pair = op("mod", UNKNOWN, Const(2)), ir.Buffer("pair", INT64, (Const(2),))
    first = ir.If(op("eq", ROW, ZERO), (ir.Store(pair, (op("sub", ONE, side),), ONE),))
    read = ir.Store(T, (ROW,), ir.Load(pair, (side,)))

    def tied(*body):
        return {dependence.buffer for dependence in carried(TOP, ir.For(ROW, ZERO, Const(CELLS), body))}

    assert tied(first, read) == set()
    assert pair in tied(first, read, ir.Store(DATA, (ZERO,), ROW))
