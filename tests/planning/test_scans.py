"""Scans run in lanes and in blocks, and keep their loop's accuracy, its NaNs and infinities, and its faults."""

import random
from dataclasses import replace

import numpy as np
import pytest

import hybrid
from hybrid.driver import pipeline
from hybrid.errors import ScheduleError
from hybrid.ir.nodes import Const, LoopKind
from hybrid.ir.traversal import allocated, loops_in
from hybrid.planning.costs import Costs
from hybrid.planning.cpu.planner import plan
from hybrid.planning.cpu.sweeps import join_sweeps
from hybrid.planning.fusion.driver import fuse
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Machine
from hybrid.runtime.executable import Executable
from hybrid.transforms.autodiff.backward import backward
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.rewrites import SetKind
from hybrid.transforms.rewrites.scan_blocks import SplitScan
from hybrid.transforms.rewrites.scans import Carry, Isolate
from tests.fuzz.scan_generator import LINKS, NOT_LINKS, scan
from tests.support.agreement import function_text
from tests.support.scheduling import by_compiler, by_interpreter, outcome, prepared
from tests.support.stages import TINY, canonical, interpreted, translated
from tests.support.undecorated import undecorated

AVX2 = Machine(vector_bytes=32, vector_registers=16, l1_bytes=32 << 10, l2_bytes=512 << 10, threads=1)
LANES, BLOCKS = SetKind("i", LoopKind.VECTOR, 4, scans=True), SplitScan("i", 3, "summaries", "carries", "blocks")


def isolated(program):
    for name in "xy":
        try:
            program = Carry("i", name, f"{name}_last").apply(program)
        except ScheduleError:
            continue
    try:
        return Isolate("i").apply(program)
    except ScheduleError:
        return program


def is_in_lanes(schedule):
    return any(isinstance(step, SetKind) and step.scans for step in schedule.steps)


@pytest.mark.parametrize("link", LINKS[:-1])
def test_each_link_can_run_in_lanes(link):
    sample = scan(random.Random(link), link.replace("y[0]", "total"), "float32", 13, "range(n - 3, 1, -1)")
    original = prepared(sample.source, sample.arrays, strict=False, symbolic=False)
    program = LANES.apply(isolated(original))
    np.testing.assert_equal(*(outcome(by_interpreter, each, sample.arrays) for each in (program, original)))


@pytest.mark.parametrize("around", ["if True:", "for r in range(2):", "if at[0] > 0:"])
@pytest.mark.parametrize("link", NOT_LINKS[::2])
def test_other_recurrences_are_refused(link, around):
    sample = scan(random.Random(0), link, "float32", 13, "range(2, n - 2)")
    head, loop = sample.source.split("    for i ")
    *lines, last = f"    for i {loop}".splitlines()
    source = "\n".join([f"{head}    {around}", *(f"    {line}" for line in lines), last])
    program = isolated(prepared(source, sample.arrays, strict=False, symbolic=False))
    for step in (LANES, BLOCKS):
        with pytest.raises(ScheduleError):
            step.apply(program)


def runner(link, length, in_blocks, strict=False):
    """Gives a function of `x` and `a` that gives the compiled results, and the undecorated function's."""
    source = function_text(f"y = np.ones_like(x); h = x[0] ;; for i in range(len(x)): {link} ;; return y", "x, a")
    program = Isolate("i").apply(prepared(source, [np.ones(length, "float32")] * 2, strict, symbolic=False))
    program = replace(LANES, width=8).apply(replace(BLOCKS, length=64).apply(program) if in_blocks else program)
    executable = Executable(pipeline.build_scheduled(program, (), program))

    def run(x, a):
        arrays = [np.full(length, each, "float32") for each in (x, a)]
        executable.run([*arrays, found := np.empty(length, "float32")], (), executable.extents())
        return found, undecorated(source)(*arrays)

    return run


def with_values(usual, at, *values):
    array = np.full(203, usual, "float32")
    array[at : at + len(values)] = values
    return array


@pytest.mark.parametrize("in_blocks", [False, True], ids=["lanes", "blocks"])
class TestSpecialValues:
    def test_a_sum(self, in_blocks):
        run = runner("h += x[i]; y[i] = h", 203, in_blocks)
        big = 2.0**127
        for values in [(-big, big, big, -big), (big, big, -big, -big), (np.inf, 1), (np.inf, -np.inf), (np.nan,)]:
            for at in (7, 13, 15, 63, 199):
                np.testing.assert_equal(*run(with_values(0, at, *values), 0))

    def test_a_linear_recurrence(self, in_blocks):
        run = runner("h = a[i] * h + x[i]; y[i] = h", 203, in_blocks)
        np.testing.assert_equal(*run(with_values(-9, 0, 1), with_values(10, 0, 0)))  # it rests at an unstable point
        np.testing.assert_equal(*run(0, 1e30))
        for at in (8, 14, 62):
            np.testing.assert_equal(*run(with_values(0, 0, 2.0**120), with_values(1, at, *[2.0**-60] * 4)))
            np.testing.assert_equal(*run(with_values(0, at, np.inf), with_values(0.5, at + 3, 0)))
            np.testing.assert_equal(*run(with_values(0, at, np.inf), 2.0**-15))

    def test_a_product(self, in_blocks):
        run = runner("h *= a[i]; y[i] = h", 203, in_blocks)
        for first, factor in [(2.0**-140, 2.0**-12), (2.0**120, 2.0**12), (1, 2.0**100), (1, 0)]:
            np.testing.assert_equal(
                *run(first, with_values(1, 9, factor, factor, 1 / (factor or 1), 1 / (factor or 1)))
            )


@pytest.mark.parametrize("in_blocks", [False, True], ids=["lanes", "blocks"])
def test_a_slow_average_is_as_accurate_as_its_loop(in_blocks):
    x, rate = np.random.default_rng(0).random(40000, "float32"), np.float32(1e-4)
    found, in_order = runner("h += a[i] * (x[i] - h); y[i] = h", len(x), in_blocks)(x, rate)
    exact = [h := float(x[0]), *(h := h + float(rate) * (each - h) for each in x.tolist())][1:]
    assert np.abs(found - exact).max() <= np.abs(in_order - exact).max()


def test_a_sum_of_weights_never_falls_and_is_level_at_a_zero():
    x = np.random.default_rng(0).random(4001, "float32") ** 8 * (np.arange(4001) % 3 > 0)
    rises = np.diff(runner("h += x[i]; y[i] = h", len(x), False)(x, 0)[0])
    assert rises.min() == 0 == rises[x[1:] == 0].max()


def test_strict_keeps_every_bit_while_the_other_work_runs_in_lanes():
    run = runner("h += x[i] / a[i] / a[i] / x[0]; y[i] = h", 203, False, strict=True)
    np.testing.assert_equal(*run(*np.random.default_rng(0).random((2, 203))))


def counted(x):
    y, total = np.zeros(len(x), np.int8), 0
    for i in range(len(x)):
        total += int(x[i])
        y[i] = total
    return y


def test_an_integer_that_overflows_on_the_way_still_raises():
    x = np.zeros(64, "int8")
    program = BLOCKS.apply(Isolate("i").apply(canonical(counted, x)))
    program = replace(LANES, width=2).apply(program)
    x[20:23] = 100, 27, -100
    np.testing.assert_equal(by_compiler(program, [x])[0], counted(x))
    x[21] = 28
    with pytest.raises(OverflowError):
        by_compiler(program, [x])


def returns(rewards, discounts):
    y = rewards.copy()
    for t in reversed(range(len(y) - 1)):
        y[t] += discounts[t] * y[t + 1]
    return y


def test_both_passes_of_a_reversed_recurrence_run_in_lanes():
    program = translated(returns, *np.ones((2, 100_000), "float32"))
    for each in (program, backward(program, program.inputs, program.outputs).program):
        schedule = plan(run_passes(each, BEFORE_SCHEDULING), AVX2)
        assert is_in_lanes(schedule)
        assert all(loop.kind is LoopKind.VECTOR for loop in loops_in(schedule.program.body))


@pytest.mark.parametrize(("shape", "in_lanes", "in_blocks"), [((2**22,), 1, 1), ((2, 2**13), 1, 0), ((512, 512), 0, 0)])
def test_the_plan_suits_the_shape(shape, in_lanes, in_blocks):
    def totals(x):
        return np.cumsum(x, axis=-1)

    schedule = plan(canonical(totals, np.ones(shape, "float32")), replace(AVX2, threads=4))
    assert is_in_lanes(schedule) == in_lanes
    assert any(isinstance(step, SplitScan) for step in schedule.steps) == in_blocks


def test_explain_says_that_a_loop_is_a_scan():
    assert ", a scan" in hybrid.kernel(returns).explain(*np.ones((2, 100_000), "float32"))


def solved(below, middle, right):
    ratio, y = np.ones_like(right), right.copy()
    for k in range(1, right.shape[1]):
        ratio[:, k] = below[:, k] / (middle[:, k] - ratio[:, k - 1])
        y[:, k] -= ratio[:, k] * y[:, k - 1]
    for k in reversed(range(right.shape[1] - 1)):
        y[:, k] -= ratio[:, k] * y[:, k + 1]
    return y


def test_sweeps_over_slices_are_joined_row_by_row():
    arrays = np.random.default_rng(0).random((3, 9, 6)) + 2
    schedule = Schedule(canonical(solved, *arrays))
    fuse(schedule, TINY)
    join_sweeps(schedule, Costs(schedule, TINY))
    assert [each.shape for each in allocated(schedule.program.body) if each.name.startswith("ratio")] == [(Const(6),)]
    np.testing.assert_equal(interpreted(schedule.program, *arrays)[0], solved(*arrays))
