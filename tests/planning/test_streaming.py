"""Nests that are neither contractions nor recurrences get vectors with even steps, and keep their answers."""

from dataclasses import replace
from textwrap import dedent, indent

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables.core import blur, column_sum, gather, layernorm, stencil
from benchmarks.tables.further_kernels import conv_depthwise, matvec, max_pool, sparse_product
from hybrid.codegen.cpu.generate import generate
from hybrid.driver import pipeline
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, find, loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.runtime.executable import Executable
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.rewrites import NonTemporal, Prefetch
from tests.codegen.test_vector_code import check, ramp
from tests.planning.test_planner import AVX512, blank, whole_numbers
from tests.support.agreement import function_text
from tests.support.scheduling import prepared
from tests.support.stages import TINY, canonical, run_planned, run_scheduled, translated


def over_cells(body):
    head = "def f(x):\n    h, w = x.shape\n    y = output_tensor(x.shape, x.dtype)\n"
    return f"{head}    for i in range(h):\n        for j in range(w):\n{indent(dedent(body), ' ' * 12)}\n    return y"


def planned(function, *arrays):
    return plan(canonical(function, *arrays), AVX512).program


def of_kind(program, kind):
    return [loop for loop in loops_in(program.body) if loop.kind is kind]


def source_of(program):
    return generate(run_passes(program, AFTER_SCHEDULING)).source


UNEVEN = {
    "clamped": "for s in range(5): y[i, j] += x[i, min(max(j + s - 2, 0), w - 1)]",
    "periodic": "y[i, j] = x[i, j - 1] + x[i, (j + 1) % w] + x[i, (j - 2 + w) % w]",
    "mirrored": "y[i, j] = x[i, abs(j - 2)] + x[i, w - 1 - abs(w - 3 - j)]",
    "corrected": "for s in range(3):\n k = j + s - 1\n if k < 0: k = -k\n elif k >= w: k = w - 1\n y[i, j] += x[i, k]",
    "guarded": "for s in range(-1, 2):\n if 0 <= j + s < w: y[i, j] += x[i, j + s]",
    "bordered": "y[i, j] = x[i, j] if j == 0 or j == w - 1 else x[i, j - 1] - x[i, j + 1]",
    "doubled": "y[i, j] = x[i // 2, j // 2]",
    "shuffled": "y[i, j] = x[(i + j % 3) % h, j // 3]",
    "sorted": """
        v = allocate((3,), x.dtype)
        for r in range(3): v[r] = x[(i + r) % h, j]
        for a in range(2):
            for b in range(a + 1, 3):
                if v[b] < v[a]: v[a], v[b] = v[b], v[a]
        y[i, j] = v[1]""",
    "escaping": "v = x[i, j]\nwhile abs(v) < 40 and y[i, j] < 9:\n v = v * v - 2\n y[i, j] += 1",
}


@pytest.mark.parametrize("name", UNEVEN)
def test_rows_get_long_vectors_without_gathers(name):
    program = planned(over_cells(UNEVEN[name]), blank(300, 701))
    long = [loop for loop in of_kind(program, LoopKind.VECTOR) if loop.width >= 16 and find(loop, ir.Load)]
    assert long
    assert not any(word in source_of(program) for word in ("strided", "scatter", "gather"))


@pytest.mark.parametrize("name", UNEVEN)
def test_smoothed_rows_keep_their_answers_at_any_size(name):
    source = over_cells(UNEVEN[name])
    program = plan(prepared(source, [blank(4, 43)], strict=False, symbolic=True), TINY).program
    executable = Executable(pipeline.build_scheduled(program, (), program))
    for width in (3, 4, 5, 22, 43):
        x, y = whole_numbers(4, width), np.full((4, width), 77, "float32")
        executable.run([x, y], (), executable.extents([{4: 4, 43: width}[typical] for _, typical in program.sizes]))
        assert_array_equal(y, hybrid.kernel(source).interpret(x))


def test_a_float_divisor_does_not_split_a_row():
    source, x = over_cells("y[i, j] = x[i, int(j % inf('float64'))]"), whole_numbers(4, 43)
    assert_array_equal(run_planned(translated(source, x), TINY, x)[0], x)


@pytest.mark.parametrize(
    ("function", "large", "small"),
    [
        (stencil, [(900, 900)], [(53, 21)]),
        (blur, [(900, 900)], [(52, 21)]),
        (max_pool, [(4, 30, 67, 67)], [(2, 3, 19, 9)]),
        (matvec, [(900, 900), (900,)], [(49, 21), (21,)]),
        (conv_depthwise, [(4, 30, 58, 58), (30, 3, 3)], [(2, 3, 11, 9), (3, 3, 3)]),
    ],
)
def test_rows_that_share_loads_are_jammed(function, large, small):
    program = planned(function, *(blank(*shape) for shape in large))
    assert [loop.width for loop in of_kind(program, LoopKind.JAM)] == [4]
    assert not any(buffer.shape for buffer in allocated(program.body))
    arrays = [whole_numbers(*shape) for shape in small]
    result = run_planned(translated(function, *arrays), TINY, *arrays)[0]
    assert_array_equal(result, hybrid.kernel(function).interpret(*arrays))


def test_rows_that_share_little_are_not():
    assert not of_kind(planned(layernorm, blank(900, 900), blank(900), blank(900)), LoopKind.JAM)


def prefetches(function, *shapes):
    steps = plan(canonical(function, *(blank(*shape) for shape in shapes)), AVX512).steps
    return [(step.buffer, step.distance) for step in steps if isinstance(step, Prefetch)]


def test_the_later_passes_over_a_row_fetch_the_next():
    assert prefetches(layernorm, (900, 800), (800,), (800,)) == [("x", 800), ("y", 800)]
    assert prefetches(layernorm, (90000, 800), (800,), (800,)) == [("x", 800)]  # y goes past the caches


def test_packing_fetches_the_short_runs_of_later_rows():
    assert ("a", 16 * 4096) in prefetches("def f(a, b):\n    return a.T @ b", (512, 4096), (512, 256))


def test_a_sum_of_short_rows_stays_in_registers():
    axes = of_kind(planned(column_sum, blank(90000, 6)), LoopKind.VECTOR)
    assert any(loops_in(axis.body) for axis in axes)
    x = whole_numbers(301, 6)
    assert_array_equal(run_planned(translated(column_sum, x), TINY, x)[0], x.sum(0))


def test_lanes_take_the_channels_of_a_scan_with_a_few_states_each():
    def scan(x, decay):
        y = output_tensor(x.shape, x.dtype)
        for d in range(x.shape[1]):
            state = allocate((decay.shape[1],), x.dtype)
            for t in range(x.shape[0]):
                step = exp(x[t, d])
                for k in range(decay.shape[1]):
                    state[k] = decay[d, k] * state[k] + step
                    y[t, d] += state[k]
        return y

    program = planned(scan, blank(300, 200), blank(200, 6))
    assert {(6, 16)} == {tuple(n.value for n in each.shape) for each in allocated(program.body) if len(each.shape) == 2}
    x, decay = whole_numbers(9, 11), abs(whole_numbers(11, 6)) / 8
    result = run_planned(translated(scan, x, decay), TINY, x, decay)[0]
    np.testing.assert_allclose(result, hybrid.kernel(scan).interpret(x, decay), 1e-5)


@pytest.mark.parametrize("slope", [1, 3, -1, -2])
def test_a_test_of_the_counter_divides_the_lanes_at_one_point(slope):
    tests = [f"{slope} * i + r {relation} {9 * slope}" for relation in ("<", "<=", ">", ">=")]
    lines = "".join(f"\n   if r != 1 and {test}: out[r + 4, i] += {2**n}" for n, test in enumerate(tests))
    check(f"def f(out):\n for r in range(-4, 5):\n  for i in range(21):{lines}", ramp((9, 21)), uses=["first"])


def test_a_sum_of_looked_up_rows_stays_in_registers():
    program = planned(
        sparse_product, blank(901, dtype="int32"), blank(9000, dtype="int32"), blank(9000), blank(9000, 72)
    )
    assert [len(loops_in(loop.body)) for loop in of_kind(program, LoopKind.VECTOR)] == [1]
    assert "prefetch" in source_of(program)
    arrays = np.int32([0, 2, 2, 5]), np.int32([3, -1, 0, 3, 2]), whole_numbers(5), whole_numbers(4, 21)
    result = run_planned(translated(sparse_product, *arrays), TINY, *arrays)[0]
    assert_array_equal(result, hybrid.kernel(sparse_product).interpret(*arrays))


def test_looking_ahead_reads_nothing_past_the_list_of_rows():
    def lookup(table, rows, out):
        for r in range(rows.shape[0]):
            for i in range(table.shape[1]):
                out[r, i] = table[rows[r], i]

    check(lookup, ramp((20000, 19)), np.array([7, -1, 19999]), ramp((3, 19)), uses=["prefetch"])


@pytest.mark.parametrize("columns", [64, 71])
def test_an_output_larger_than_the_caches_goes_past_them(columns):
    arrays = whole_numbers(9, columns), np.arange(300) % 9
    machine = replace(AVX512, l3_bytes=1024, launch_cycles=1)
    assert any(isinstance(step, NonTemporal) for step in plan(canonical(gather, *arrays), machine).steps)
    assert not any(isinstance(step, NonTemporal) for step in plan(canonical(gather, *arrays), AVX512).steps)
    assert_array_equal(run_planned(translated(gather, *arrays), machine, *arrays)[0], arrays[0][arrays[1]])


@pytest.mark.parametrize(("dtype", "fields"), [("float32", 3), ("uint8", 4), ("float64", 2), ("bool", 3)])
def test_stores_that_fill_each_others_gaps_are_interleaved(dtype, fields):
    def interleave(x, out, some):
        for i in range(x.shape[1]):
            for c in const_range(x.shape[0]):
                out[i, c] = x[c, i]
            if i % 3:
                some[i, 1] = x[0, i]
                some[i, 0] = x[1, i]

    arrays = (ramp(shape, dtype) for shape in [(fields, 19), (19, fields), (19, 2)])
    check(interleave, *arrays, uses=[f"interleaved_{fields}(", "interleaved_masked_2("])


def test_a_store_that_is_read_back_does_not_wait():
    def chained(x, out):
        for i in range(x.shape[0]):
            out[i, 0] = x[i]
            out[i, 1] = out[i, 0] + 1

    check(chained, ramp(19), ramp((19, 2)))


def test_lanes_leave_nested_loops_at_their_own_times():
    def wander(x, table, out):
        for i in range(x.shape[0]):
            steps = 0
            if x[i] % 5:
                for k in range(7):
                    steps += 1
                    at = x[i]
                    while at > k:
                        if at % 2:
                            if table[at] > 12:
                                break
                            steps += 10
                        at //= 2
                    if at == 3:
                        break
                    out[i] += k
            out[i] += 100 * steps

    check(wander, ramp(21, "int64"), ramp(21, "int64"), ramp(21, "int64"))


def pascal(x):
    for _ in range(9):
        for j in range(len(x) - 1, 0, -1):
            x[j] = x[j] + x[j - 1]


def echo(x):
    for i in range(2000, len(x)):
        x[i] += 3 * x[i - 2000]


def gated(x):
    level = x[0]
    for i in range(len(x)):
        level = max(level - 7, (x[i] * x[i] + 5) * (x[i] - 3) * (x[i] + 9) * (x[i] ^ 4) % 64) ^ 1
        x[i] = (level * level + 3) * (level - 1) * (level + 2) * (level ^ 5)


@pytest.mark.parametrize("function", [pascal, echo, gated])
def test_an_ordered_loop_gets_vectors_for_the_work_that_does_not_wait(function):
    x = np.random.default_rng(0).integers(-9, 9, 9001, "int32")
    schedule = plan(canonical(function, x), AVX512)
    assert of_kind(schedule.program, LoopKind.VECTOR)
    [found] = run_scheduled(schedule.program, x)
    function(x)
    assert_array_equal(found, x)


def test_a_table_of_sines_may_be_larger_than_the_second_cache():
    source = function_text("for n, t, k in grid(x.shape): x[n, t, k] *= math.sin(t * k)")
    program = plan(canonical(source, blank(16, 4096, 64)), AVX512).program
    assert [buffer.shape for buffer in allocated(program.body) if buffer.shape] == [(ir.Const(4096), ir.Const(64))]
