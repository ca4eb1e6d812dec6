"""Work that goes over the same memory again is brought together: time steps, and nests that read one large tensor."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.analysis.stencils import Skew
from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, loops_in, touched
from hybrid.planning.cpu.planner import plan
from hybrid.planning.schedule import outermost_loops
from hybrid.transforms.rewrites.time_tiling import TileInTime
from tests.fuzz.stencil_proposers import time_steps
from tests.planning.test_planner import AVX512, blank
from tests.support.scheduling import by_compiler, by_interpreter, outcome, prepared, with_threads_backwards
from tests.support.stages import TINY, canonical, run_planned

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "5"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SMALL_CACHES = replace(TINY, l1_bytes=256, l2_bytes=1024, l3_bytes=4096, threads=2)


def tilings(schedule):
    return [step for step in schedule.steps if isinstance(step, TileInTime)]


def swapped(x):
    a, b = x.copy(), x.copy()
    for _ in range(11):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                b[i, j] = a[i - 1, j] + a[i + 1, j] - a[i, j - 1] - a[i, j + 1]
        a, b = b, a
    return a


def with_walls(x):
    p, time = x.copy(), x[0, 0]
    for _ in range(11):
        old = p.copy()
        p[1:-1, 1:-1] = old[2:, 1:-1] + old[:-2, 1:-1] - old[1:-1, 2:]
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = time
        time += 3
    return p + time


def along_a_line(x):
    u = x.ravel().copy()
    for _ in range(11):
        u[2:-2] += u[:-4] - u[3:-1]
    return u


@pytest.mark.parametrize("function", [swapped, with_walls, along_a_line])
def test_time_steps_are_tiled_on_threads_and_keep_their_answer(function):
    schedule = plan(canonical(function, blank(2000, 900, dtype="int32")), AVX512)
    [step] = tilings(schedule)
    assert schedule.loop(step.tile).kind is LoopKind.PARALLEL
    x = np.random.default_rng(0).integers(-99, 99, (83, 6), "int32")
    small = plan(canonical(function, x), SMALL_CACHES)
    assert tilings(small)
    assert_array_equal(by_compiler(small.program, [x])[0], function(x))


def test_random_stencils_keep_their_answers_when_planned():
    tiled = 0
    for number in range(20 * CASES):
        draw = random.Random(f"{SEED} {number}")
        sample = time_steps(draw, rows=draw.randint(50, 70), steps=draw.randint(6, 9))
        program = prepared(sample.source, sample.arrays, strict=False, symbolic=draw.random() < 0.3)
        schedule = plan(program, SMALL_CACHES)
        if not tilings(schedule):
            continue
        wanted = outcome(by_interpreter, program, sample.arrays)
        found = outcome(by_interpreter, with_threads_backwards(schedule.program), sample.arrays)
        for got, expected in zip(found, wanted, strict=True):
            assert_array_equal(got, expected, sample.source)
        if (tiled := tiled + 1) == CASES:
            break
    assert tiled == CASES


@pytest.mark.parametrize("around", ["if True:", "for _ in range(2):", "if u[0] > 0:"])
@pytest.mark.parametrize("reach", [1, 2])
def test_a_skew_must_keep_up_with_the_furthest_neighbour(around, reach):
    sweeps = f"for i in range(2, 18): v[i] = u[i - {reach}]\n            for k in range(2, 18): u[k] = v[k + 1]"
    source = f"def f(u, v):\n    {around}\n        for t in range(4):\n            {sweeps}"
    program = prepared(source, [np.zeros(20)] * 2, strict=False, symbolic=False)
    step = TileInTime("t", Skew((ir.Var("i"), ir.Var("k")), (0, 1), 2), 4, 2, "phase", "tile", "wave")
    if reach == 1:
        assert "tile" in {loop.name for loop in loops_in(step.apply(program).body)}
    else:
        with pytest.raises(ScheduleError, match="order in which an element of u"):
            step.apply(program)


def both_ways(a, x, y):
    return y @ a, a @ x


def there_and_back(a, x, y):
    return ((a @ x + y) @ a,)


def both_totals(a, x, y):
    return a.max(axis=1) + y, a.sum(axis=0) + x


@pytest.mark.parametrize("function", [both_ways, there_and_back, both_totals])
def test_rows_and_columns_of_a_large_tensor_are_reduced_in_one_pass(function):
    program = plan(canonical(function, blank(5000, 5500), blank(5500), blank(5000)), AVX512).program
    [nest] = [nest for nest in outermost_loops(program.body) if program.inputs[0] in touched(nest)]
    assert nest.kind is LoopKind.PARALLEL
    arrays = [np.random.default_rng(1).integers(-3, 4, shape).astype("float32") for shape in ((67, 45), 45, 67)]
    for found, wanted in zip(
        run_planned(canonical(function, *arrays), TINY, *arrays), (*function(*arrays), *arrays), strict=True
    ):
        assert_array_equal(found, wanted)


def test_steps_that_sweep_a_small_corner_are_not_tiled():
    source = (
        "def f(a):\n    for k in range(15):\n        for i in range(k + 1, 16): a[i, :32] -= a[i, 40 + k] * a[k, :32]"
    )
    assert not tilings(plan(canonical(source, blank(2000, 2000)), AVX512))


@pytest.mark.parametrize(("heavy", "kind"), [("np.exp(old) / (1 + old)", LoopKind.PARALLEL), ("old", LoopKind.SERIAL)])
def test_a_light_copy_goes_to_the_threads_that_use_its_data(heavy, kind):
    source = f"def f(p):\n    while p[0, 0] < 9:\n        old = p + 1\n        p[::-1] = {heavy} + old[::-1]"
    [loop] = find(plan(canonical(source, blank(150, 200)), AVX512).program.body, ir.While)
    assert outermost_loops(loop.body)[0].kind is kind
