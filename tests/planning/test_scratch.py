"""A plan's temporaries take a few times what the function needs as loops, or a fixed sum for each thread."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.tables.weak_spots import scratch_row
from hybrid.analysis.places import statement_paths
from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in
from hybrid.planning import scratch
from hybrid.planning.costs import Costs
from hybrid.planning.cpu.planner import plan
from hybrid.planning.schedule import Schedule
from hybrid.planning.scratch import Budget
from hybrid.transforms.rewrites import Expand
from tests.planning.test_planner import AVX512, blank
from tests.support.scheduling import prepared
from tests.support.stages import TINY, canonical, interpreted

MACHINE = replace(AVX512, threads=16)
SCRATCH_ROW = """def f(x):
    y = np.zeros(len(x), x.dtype)
    for i in range(len(x)):
        t = np.zeros({length}, x.dtype)
        s = x[i, 0]
        for k in range(len(t)):
            s = s * 0.5 + x[i, 1]
            t[k] = s
        for k in range(len(t)):
            s = s * 0.25 + t[len(t) - 1 - k]
        y[i] = s
    return y
"""
BROADCASTS = {
    "nearest": "((a[:, None] - b[None]) ** 2).sum(2).min(1)",
    "by columns": "((a[:, None] - b[None]) ** 2).sum(2).min(0)",
    "total": "np.abs(a[:, None] - b[None]).max(2).sum()",
    "attention": "np.abs(a @ b.T) @ b",
    "centred": "(a @ b.T - (a @ b.T).max(1)[:, None]).sum(1)",
}


def broadcast(name):
    return f"def f(a, b):\n    return {BROADCASTS[name]}\n"


def megabytes(schedule):
    """For all of the threads."""
    size, total = Costs(schedule, MACHINE).bytes, 0
    for stmt, path in statement_paths(schedule.program.body):
        is_private = any(isinstance(frame, ir.For) and frame.kind is ir.LoopKind.PARALLEL for frame in path)
        total += size(stmt.buffer) * (MACHINE.threads if is_private else 1) if isinstance(stmt, ir.Allocate) else 0
    return total / 2**20


def test_a_long_scratch_row_is_not_copied_for_each_lane():
    def planned(length):
        return plan(canonical(SCRATCH_ROW.format(length=length), blank(4096, 2)), MACHINE)

    assert any(isinstance(step, Expand) for step in planned(500).steps)
    assert megabytes(planned(2_000_000)) < 5 * 8 * MACHINE.threads


def test_a_long_scratch_row_is_not_copied_for_each_row_of_a_tile(monkeypatch):
    program = canonical(scratch_row, blank(256, 8), blank(2_000_000, 8))
    assert megabytes(plan(program, MACHINE)) < 5 * 8 * MACHINE.threads
    monkeypatch.setattr(Budget, "allows", lambda self, program: True)
    assert megabytes(plan(program, MACHINE)) > 20 * 8 * MACHINE.threads


@pytest.mark.parametrize("name", BROADCASTS)
def test_a_broadcast_that_is_reduced_is_never_whole(name):
    schedule = plan(canonical(broadcast(name), blank(20_000, 32), blank(30_000, 32)), MACHINE)
    assert megabytes(schedule) < 17 * MACHINE.threads  # the whole of it is 2,300


def test_a_broadcast_in_blocks_keeps_its_register_tile():
    program = plan(canonical(broadcast("nearest"), blank(20_000, 32), blank(30_000, 32)), MACHINE).program
    assert any(loop.kind is ir.LoopKind.JAM and find(loop, ir.Update) for loop in loops_in(program.body))


@pytest.mark.parametrize("name", BROADCASTS)
def test_a_broadcast_in_blocks_keeps_its_answer(name, monkeypatch):
    monkeypatch.setattr(scratch, "_FOR_EACH_THREAD", 0)
    a, b = (np.random.default_rng(0).integers(-3, 4, (n, 2)).astype("float32") for n in (26, 21))
    program = canonical(broadcast(name), a, b)
    assert_array_equal(interpreted(plan(program, TINY).program, a, b)[0], interpreted(program, a, b)[0])


def test_run_time_sizes_must_have_room_to_grow():
    source = SCRATCH_ROW.format(length="len(x)")
    for symbolic in (False, True):
        program = prepared(source, [blank(1024, 2)], strict=False, symbolic=symbolic)
        schedule = Schedule(program, budget=Budget(program, threads=2))
        assert schedule.tries(Expand("i", "t")) != symbolic
    with pytest.raises(ScheduleError, match="too much memory"):
        schedule.apply(Expand("i", "t"))
