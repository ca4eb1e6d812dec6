"""The planner finds the structure that makes a nest fast, however the nest is written. Nothing here is timed."""

import re
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables.core import CORE, attention, column_sum, matmul, softmax, transpose
from hybrid.codegen.cpu.generate import generate
from hybrid.driver import pipeline
from hybrid.ir.interpreter import evaluate
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import loops_in
from hybrid.planning.costs import Costs
from hybrid.planning.cpu.estimates import Estimate
from hybrid.planning.cpu.planner import plan
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Machine
from hybrid.runtime import native
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.rewrites import Pack, SetKind, Split, Stage
from hybrid.transforms.rewrites.bounds_versioning import VersionOnBounds
from tests.support.stages import HOST, TINY, canonical, run_planned, translated

AVX512 = Machine(64, 32, 48 << 10, 1 << 20, threads=2)
AVX2 = Machine(32, 16, 32 << 10, 256 << 10, threads=8)
NEON = Machine(16, 32, 64 << 10, 1 << 20, threads=64)


def blank(*shape, dtype="float32"):
    return np.empty(shape, dtype)


def whole_numbers(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def steps(function, *arrays, machine=AVX512):
    return plan(canonical(function, *arrays), machine).steps


def marked(chosen, kind):
    return [step for step in chosen if isinstance(step, SetKind) and step.kind is kind]


def register_tiles(function, *arrays, machine=AVX512):
    """The (rows, lanes) of each jammed loop around a vector loop around a reduction."""
    program = plan(canonical(function, *arrays), machine).program
    return [
        (rows.width, lanes.width)
        for rows in loops_in(program.body)
        for lanes in loops_in(rows.body)
        if (rows.kind, lanes.kind) == (LoopKind.JAM, LoopKind.VECTOR) and loops_in(lanes.body)
    ]


def product(order, statement="c[i, j] += a[i, k] * b[k, j]", dtype="a.dtype"):
    extents = {"i": "a.shape[0]", "j": "b.shape[1]", "k": "a.shape[1]"}
    loops = "".join(f"{'    ' * depth}for {n} in range({extents[n]}):\n" for depth, n in enumerate(order, 1))
    header = f"def f(a, b):\n    c = output_tensor((a.shape[0], b.shape[1]), {dtype})\n"
    return f"{header}{loops}{' ' * 16}{statement}\n    return c"


@pytest.mark.parametrize("order", list(map("".join, permutations("ijk"))))
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_loop_order_gets_the_same_tile(order, dtype):
    assert register_tiles(product(order), blank(700, 500, dtype=dtype), blank(500, 900, dtype=dtype)) == [(6, 64)]
    a, b = whole_numbers(29, 43, dtype=dtype), whole_numbers(43, 37, dtype=dtype)
    assert_array_equal(run_planned(translated(product(order), a, b), TINY, a, b)[0], a @ b)


@pytest.mark.parametrize(
    "statement",
    [
        "c[i, j] = a[i, k] * b[k, j] + c[i, j]",
        "c[i, j] -= (a[i, k] - b[k, j]) ** 2",
        "c[i, j] = max(c[i, j], min(a[i, k], b[k, j]))",
        "c[i, j] += abs(a[i, k]) * (b[k, j] if b[k, j] > 0 else 0)",
        "c[i, j] += a[i, k] == b[k, j]",
        "t = a[i, k] * b[k, j]; c[i, j] = c[i, j] + t",
    ],
)
def test_any_operators_get_a_tile(statement):
    source = product("ikj", statement)
    assert len(register_tiles(source, blank(300, 300), blank(300, 300))) == 1
    a, b = whole_numbers(15, 21), whole_numbers(21, 19)
    assert_array_equal(run_planned(translated(source, a, b), TINY, a, b)[0], hybrid.kernel(source).interpret(a, b))


@pytest.mark.parametrize(("machine", "tile"), [(AVX512, (6, 64)), (AVX2, (6, 16)), (NEON, (6, 16))])
def test_tiles_follow_the_machine(machine, tile):
    a = blank(1024, 1024)
    assert register_tiles(matmul, a, a, machine=machine) == [tile]
    module = generate(run_passes(plan(canonical(matmul, a, a), machine).program, AFTER_SCHEDULING))
    each_thread = evaluate(module.scratch_bytes, {})
    assert 0 < each_thread <= machine.l2_bytes
    assert evaluate(module.shared_bytes, {}) + machine.threads * each_thread <= 2 * a.nbytes


def test_long_reductions_are_cut_into_blocks():
    def cuts_k(depth):
        return any(isinstance(s, Split) and s.loop == "k" for s in steps(matmul, blank(512, depth), blank(depth, 512)))

    assert cuts_k(20_000)
    assert not cuts_k(500)


@pytest.mark.parametrize("transposed", [(True, False), (False, True), (True, True)])
def test_transposed_views_are_packed_not_copied(transposed):
    a, b = whole_numbers(300, 520), whole_numbers(520, 333)
    views = [np.asfortranarray(x) if flip else x for x, flip in zip((a, b), transposed, strict=True)]
    assert 1 <= sum(isinstance(step, Pack) for step in steps(matmul, *views)) <= 1 + transposed[0]
    assert_array_equal(hybrid.kernel(matmul)(*views), a @ b)


@pytest.mark.skipif(HOST.vector_bytes < 32, reason="reads x86 assembly")
@pytest.mark.parametrize("flip", [False, True])
def test_the_register_tile_stays_in_registers(flip):
    a = blank(1024, 1024)
    assembly = native.assembly(pipeline.build(translated(matmul, a, a.T if flip else a), HOST).module.functions)
    loops = [body for _, body in re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", assembly, re.M)]
    inner = max(loops, key=lambda body: body.count("vfmadd"))
    assert inner.count("vfmadd") >= 12
    assert not re.search(r"mm\d.*%rsp|%rsp.*mm\d", inner)


def test_products_inside_a_row_loop_are_found():
    assert len(register_tiles(attention, *CORE["attention"].inputs())) == 2


def test_threads_only_where_they_pay():
    assert marked(steps(softmax, blank(4096, 1024)), LoopKind.PARALLEL)
    assert not marked(steps(softmax, blank(8, 64)), LoopKind.PARALLEL)
    assert not marked(steps(softmax, blank(4096, 1024), machine=replace(AVX512, threads=1)), LoopKind.PARALLEL)


def test_column_walks_become_row_walks():
    def column_peaks(x):
        y = output_tensor((x.shape[1],), x.dtype)
        for j in range(x.shape[1]):
            peak = x[0, j]
            for i in range(x.shape[0]):
                peak = max(peak, x[i, j])
            y[j] = peak
        return y

    for function in (column_sum, column_peaks):
        program = plan(canonical(function, blank(2000, 3000)), AVX512).program
        vectors = [loop for loop in loops_in(program.body) if loop.kind is LoopKind.VECTOR]
        assert all(not loop.name.startswith("i") and not loops_in(loop.body) for loop in vectors)
        assert any(loop.kind is LoopKind.PARALLEL for loop in loops_in(program.body))


def test_transposes_happen_in_registers():
    x = whole_numbers(150, 203)
    kernel = hybrid.kernel(transpose)
    assert "load_columns" in kernel.compile(x).source
    assert_array_equal(kernel(x), x.T)


def total(x):
    s = 0.0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            s += x[i, j]
    return s


def argmax(x):
    best, row, column = -np.inf, -1, -1
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if x[i, j] > best:
                best, row, column = x[i, j], i, j
    return row, column


def last_argmin(x):
    at = output_tensor((x.shape[0],), "int32")
    for i in range(x.shape[0]):
        best = x[i, 0]
        for j in range(x.shape[1]):
            score = abs(x[i, j])
            if best >= score:
                at[i] = j
                best = score
    return at


def histogram(x):
    bins = output_tensor((9,), "float32")
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            bins[int(x[i, j] + 4)] += 0.5
    return bins


@pytest.mark.parametrize("function", [total, argmax, histogram])
def test_whole_array_reductions_use_every_core(function):
    chosen = steps(function, blank(1000, 1000))
    assert any(isinstance(step, Stage) and step.partial for step in chosen)
    assert marked(chosen, LoopKind.PARALLEL)


@pytest.mark.parametrize("function", [argmax, last_argmin])
@pytest.mark.parametrize("special", [None, np.nan, np.inf, -np.inf, -0.0])
@pytest.mark.parametrize("share", [0.3, 1])
def test_searches_keep_ties_and_skip_nan(function, special, share):
    x = whole_numbers(5, 301)
    if special is not None:
        x[np.random.default_rng(0).random(x.shape) < share] = special
    kernel = hybrid.kernel(function)
    assert "two reductions" in kernel.explain(x)
    assert_array_equal(kernel(x), kernel.interpret(x))


def test_a_schedule_is_data_that_replays():
    program = canonical(attention, *CORE["attention"].inputs())
    schedule = plan(program, AVX512)
    for step in schedule.steps:
        program = step.apply(program)
    assert program == schedule.program


def test_explain_says_what_became_of_each_loop():
    @hybrid.kernel
    def running_lookup(table, keys):
        out = output_tensor(keys.shape, table.dtype)
        for row in range(keys.shape[0]):
            so_far = 0.0
            for column in range(keys.shape[1]):
                so_far += table[keys[row, column]]
                out[row, column] = so_far
        return out

    report = running_lookup.explain(blank(10), blank(3000, 3000, dtype="int32"))
    assert re.search(r"for row in .*threads", report)
    assert re.search(r"for column in .*serial: iterations \d+ and \d+ write and use so_far", report)
    assert re.search(r"`table\[keys\[row, column\]\]` is checked .* IndexError", report)
    assert "Checks left to run time\n  none" in hybrid.kernel(matmul).explain(blank(4, 5), blank(5, 6))


def leading_product(a, b, m, n, p):
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    for i in range(m):
        for j in range(n):
            for k in range(p):
                c[i, j] += a[i, k] * b[k, j]
    return c


def test_scalar_bounds_keep_the_plan_and_the_checks():
    kernel, a, b = hybrid.kernel(leading_product), whole_numbers(200, 150), whole_numbers(150, 170)
    report = kernel.explain(a, b, 1, 1, 1)
    assert re.search("for i .*register tiles", report) and "threads" in report and "b_packed" in report
    with hybrid.profile() as seen:
        for m, n, p in [(200, 170, 150), (7, 65, 3), (0, 900, 9), (5, -3, 2), (199, 1, 149)]:
            expected = np.zeros((200, 170), "float32")
            expected[:m, : max(n, 0)] = a[:m, :p] @ b[:p, : max(n, 0)]
            assert_array_equal(kernel(a, b, m, n, p), expected)
        for bounds in [(201, 1, 1), (1, 171, 1), (1, 1, 151)]:
            with pytest.raises(IndexError):
                kernel(a, b, *bounds)
    assert seen.compiles == 0


def test_scalar_offsets_are_checked_once():
    @hybrid.kernel
    def paste(y, x, low, high, offset):
        total = 0
        for i in range(low, high):
            y[i + offset] = x[i]
            total += x[i]
        return total

    assert re.search("for i .*threads, .*vectors", paste.explain(*[blank(10**6, dtype="int64")] * 2, 0, 1, 0))
    x = np.arange(100)
    for scalars in [(0, 100, 0), (3, 40, 60), (-5, 20, 0), (0, 50, -70), (-100, 100, 0), (9, 2, 500)]:
        ours, plain = np.zeros(100, "int64"), np.zeros(100, "int64")
        assert paste(ours, x, *scalars) == paste.interpret(plain, x, *scalars)
        assert_array_equal(ours, plain)
    with pytest.raises(IndexError, match=r"index 100 .* `y`"):
        paste(np.zeros(100, "int64"), x, 0, 50, 51)


@pytest.mark.parametrize("comparison", ["x[i] > x[at]", "x[at] >= x[i]", "abs(x[i]) > abs(x[at])"])
@pytest.mark.parametrize("start", ["0", "-1", "int32(5)"])
def test_a_search_that_remembers_only_the_position(comparison, start):
    kernel = hybrid.kernel(
        f"def f(x):\n  at = {start}\n  for i in range(len(x)):\n    if {comparison}:\n      at = i\n  return at"
    )
    x = whole_numbers(333)
    assert "two reductions" in kernel.explain(x)
    for nan_at in (7, 0, 5, -1):
        x[nan_at] = np.nan
        assert kernel(x) == kernel.interpret(x)
    assert kernel(x[:0]) == kernel.interpret(x[:0])


def test_threads_share_the_rows_of_a_tall_table():
    (shared,) = marked(steps(column_sum, blank(100_000, 20)), LoopKind.PARALLEL)
    assert shared.loop.startswith("i")


@pytest.mark.parametrize(
    ("costs", "answers", "kept"), [((9, 8), (), 2), ((9, 5), (), 4), ((9, 5), [("which", "2")], 2)]
)
def test_of_two_plans_the_later_is_kept_only_if_it_costs_clearly_less(costs, answers, kept):
    schedule = Schedule(canonical("def f(x):\n    for i in range(16): x[i] = 0", blank(16)), answers)
    plans = {str(factor): lambda factor=factor: schedule.split("i", factor) for factor in (2, 0, 4)}
    schedule.cheapest("which", plans, iter(costs).__next__)
    assert [step.factor for step in schedule.steps] == [kept]
    assert loops_in(schedule.program.body)[1].stop.value == kept


def test_the_estimate_of_a_plan_counts_its_lanes_and_threads():
    schedule = Schedule(
        canonical("def f(x):\n    for i in range(64):\n        for j in range(4096): x[i, j] *= 3", blank(64, 4096))
    )
    estimate = Estimate(Costs(schedule, replace(AVX512, threads=4)), "i")
    cycles = [estimate.cycles()]
    for name, kind, width in [("j", LoopKind.VECTOR, 16), ("i", LoopKind.PARALLEL, 1)]:
        assert schedule.mark(name, kind, width)
        cycles.append(estimate.cycles())
    assert 12 < cycles[0] / cycles[1] <= 16
    assert 2 < cycles[1] / cycles[2] < 4


def test_the_estimate_counts_a_statement_that_a_fallback_shares():
    def cycles(value):
        rows = "for i in range(9):\n  for k in range(p[i], p[i + 1]):\n   y[i] += v[k]"
        source = f"def f(p, v, y, c):\n {rows}\n   c[0] = {value}"
        schedule = Schedule(canonical(source, blank(10, dtype="int64"), blank(99), blank(9), blank(2)))
        estimate = Estimate(Costs(schedule, AVX512), "i")
        schedule.apply(VersionOnBounds("k"))
        return estimate.cycles()

    assert cycles("np.exp(v[0])") > cycles("v[0]")


@pytest.mark.parametrize("rows, length, by_pivots", [(48, 1024, False), (8000, 64, True)])
def test_of_two_ways_to_block_a_nest_the_cheaper_wins(rows, length, by_pivots):
    def project_and_solve(a, x):
        y = np.zeros_like(x)
        for r in range(len(x)):
            for i in range(len(a)):
                for k in range(len(a)):
                    y[r, i] += a[k, i] * x[r, k]
            for i in range(len(a)):
                for k in range(i):
                    y[r, i] -= a[i, k] * y[r, k]
        return y

    machine = replace(AVX2, l2_bytes=512 << 10, threads=2)
    schedule = plan(canonical(project_and_solve, blank(length, length), blank(rows, length)), machine)
    assert ("blocking of r", "blocks of rows" if by_pivots else "blocks of pivots") in schedule.choices.rivals([])


@pytest.mark.parametrize(
    "value, width, shared",
    [("{}", 1000, False), ("{}", 9000, True), ("np.log(np.exp(np.sin(np.tanh({}))))", 1000, True)],
)
def test_threads_walk_down_strips_only_if_those_are_wide_or_heavy(value, width, shared):
    source = "def f(y):\n for t in range(1, len(y)):\n  for j in range(y.shape[1]):\n   y[t, j] += "
    nest = loops_in(plan(canonical(source + value.format("y[t - 1, j]"), blank(900, width)), AVX2).program.body)[0]
    assert (nest.kind is LoopKind.PARALLEL) == shared
