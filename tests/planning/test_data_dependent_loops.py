"""Tables, runs that data places, and branches on data get their plans, and keep their answers.

HYBRID_FUZZ_CASES sets the number of random tables, and HYBRID_FUZZ_SEED draws different ones.
"""

import os
import random

import numpy as np
import pytest

from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.printer import show
from hybrid.ir.traversal import allocated, find, loops_in, variables
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.rewrites.bounds_versioning import VersionOnBounds
from hybrid.transforms.rewrites.early_exit import ExitEarly
from hybrid.transforms.rewrites.if_conversion import ConvertIfs
from tests.fuzz.recurrence_generator import arguments, source
from tests.planning.test_planner import AVX512
from tests.planning.test_recurrences import NARROW
from tests.support.agreement import agreed
from tests.support.scheduling import by_compiler, by_interpreter, outcome, prepared, with_threads_backwards

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "2"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
# `{p|q|r}` is usually p.
TABLES = {
    "guarded": """
for i in range({1, n|2, n - 1}):
    for j in range(1, m - 1):
        if {b[i, j] > -5|x[i - 1, j + 1] % 2|i + j > 9|x[i, j - 1] < 7}:
            x[i, j] = b[i, j] + min(x[i - 1, {j|j + 1|m - j}], x[i, j - 1] {// 3|+ 1}, x[i - 1, j - 1])""",
    "banded": """
for i in range(1, n):
    for j in range({max(1, i - 30)|i|max(1, 9 - i)}, {min(m, i + 30)|m|min(m, 3 * i)}):
        x[i, j] = b[i, j] + max(x[i - 1, j], x[i, j - 1] {// 3|- 2}, x[i - 1, j - 1])""",
    "around a sum": """
for i in range(1, n):
    for j in range(1, m):
        s = b[i, j]
        for k in range({3|j % 3|min(i, j)}):
            s += a[i, k] * {b[k, j]|x[k, j]|x[i, k]}
        x[i, j] = s + min(x[i - 1, j], x[i, j - 1] // 3)""",
    "with a best score": """
best = b[0, 0]
for i in range(1, n):
    for j in range(1, m):
        if a[i, 0] == b[0, j]:
            x[i, j] = x[i - 1, j - 1] + 2
        else:
            x[i, j] = max(x[i - 1, j], x[i, j - 1]) {- 1|// 2} + b[i, j]
        best = {max(best, x[i, j])|best + x[i, j]|best * 3 + x[i, j]|x[i, j]}
d[0] = best""",
    "in slices": """
for i in range(1, n - 1):
    b[i, 1:-1] += b[i - 1, {2:|:-2}] + b[{i|i + 1}, 2:]
    {pass|b[i, 0] = b[i, 5]|b[i, 0] += b[i - 1, 0]}
    for j in range({1, m - 1|1, m|2, m - 3|m - 2, 0, -1}):
        b[i, j] = (b[i, j] + b[i, {j - 1|j // 2}]) // 3
    {pass|d[i] = b[i, m - 2]|b[i, m - 1] = b[i, m - 2]}""",
    "in one row": """
for i in range(n):
    corner = x[0, 0]
    x[0, 0] = i
    for j in range(1, m):
        above = x[0, j]
        x[0, j] = min(above + 1, x[0, j - 1] {// 2|+ 1}, corner + b[i, j])
        corner = {above|x[0, j]|corner + 1}""",
}
LARGE = np.empty((4000, 4000), np.int32)
SOLVES = {
    "by rows": """
for i in range({n|n - 1, -1, -1}):
    d[i] = (b[i, 0] - {a[i, :i] @ d[:i]|a[i, i + 1:] @ d[i + 1:]|a[:i, i] @ d[:i]}) ^ a[i, i]""",
    "by columns": """
d[:] = b[:, 0]
for j in range(n):
    d[j] ^= {a[j, j]|d[0]|d[n - 1]}
    {d[j + 1:] -= a[j + 1:, j] * d[j]|d[j + 1:] -= a[j, j + 1:] * d[j]|d[j:] -= a[j, j:] * d[j]}""",
    "transposed, from the end": """
d[:] = b[:, 0]
for j in range(n - 1, -1, -1):
    d[j] ^= a[j, j]
    for i in range({j|j + 1|j - 1}):
        d[i] -= {a[j, i]|a[i, j]} * {d[j]|d[i + 1]}""",
}


def canonical(template, n, m, draw=None, symbolic=False):
    return prepared(source(template, draw), arguments(n, m), strict=False, symbolic=symbolic)


@pytest.mark.parametrize("name", ["guarded", "banded", "around a sum", "with a best score"])
def test_a_table_runs_on_threads_by_diagonals(name):
    loops = loops_in(plan(canonical(TABLES[name], 2000, 2000), AVX512).program.body)
    (diagonals,) = [loop for loop in loops if "diagonal" in loop.name]
    assert any(loop.kind is LoopKind.PARALLEL for loop in loops_in(diagonals.body))
    assert any("wave" in loop.name for loop in loops)


@pytest.mark.parametrize("name", ["in slices", "in one row"])
def test_the_steady_wavefronts_of_a_strip_have_no_tests(name):
    loops = loops_in(plan(canonical(TABLES[name], 30, 90), AVX512).program.body)
    (rows,) = [loop for loop in loops if loop.kind is LoopKind.UNROLL]
    assert (rows.start, rows.stop) == (ir.Const(0), ir.Const(8)) and not (loops_in(rows.body) or find(rows, ir.If))


@pytest.mark.parametrize("name", SOLVES)
def test_a_solve_with_one_right_hand_side_reads_whole_rows_on_threads(name):
    program = plan(prepared(source(SOLVES[name]), [LARGE, LARGE[:, :2]], False, False), AVX512).program
    (blocks,) = [loop for loop in loops_in(program.body) if loop.name in ("i_block", "j_block")]
    (shared,) = [loop for loop in loops_in(blocks.body) if loop.kind is LoopKind.PARALLEL]
    (lanes,) = [loop for loop in loops_in(shared.body) if loop.kind is LoopKind.VECTOR and "a[" in show(loop)]
    assert all(lanes.var in variables(load.indices[1]) for load in find(lanes, ir.Load) if load.buffer.name == "a")


@pytest.mark.parametrize("number", range(SEED * CASES, (SEED + 1) * CASES))
def test_fuzzed_tables_and_solves_keep_their_answers(number):
    draw = random.Random(number)
    templates, shape = (TABLES, (draw.randint(16, 27), draw.randint(35, 48))) if number % 2 else (SOLVES, (70, 2))
    program = canonical(draw.choice(list(templates.values())), *shape, draw, symbolic=number % 3 == 2)
    arrays, planned = arguments(*shape, number), plan(program, NARROW).program
    expected = outcome(by_interpreter, program, arrays)
    backwards = run_passes(with_threads_backwards(planned), AFTER_SCHEDULING)
    for run, changed in ((by_interpreter, backwards), (by_compiler, planned)):
        np.testing.assert_equal(outcome(run, changed, arrays), expected, show(planned))


def applied(step, body, is_nested):
    """The step is for the loop `j`, which may stand in another loop and a branch."""
    head = ["for i in range(1, n):", "    if a[i, i] > -5:"] if is_nested else ["i = 1"]
    program = canonical("\n".join([*head, *(" " * 8 * is_nested + line for line in body)]), 6, 7)
    changed, arrays = step.apply(program), arguments(6, 7)
    np.testing.assert_equal(outcome(by_interpreter, changed, arrays), outcome(by_interpreter, program, arrays))
    return next(loop for loop in loops_in(changed.body) if loop.name == "j")


def branch(then, otherwise, test="b[i, j] > 0"):
    return ["for j in range(m):", f"    if {test}: {then}", f"    else: {otherwise}"]


def test_a_branch_whose_arms_store_the_same_elements_becomes_selects():
    body = branch("x[i, j] = x[i - 1, j] + 1; d[i] = x[i, j]", "d[i] = 3; x[i, j] = b[0, j]")
    assert not find(applied(ConvertIfs("j"), body, is_nested=True), ir.If)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        branch("x[i, j] = 1", "d[i] = 2"),
        branch("x[i, j] = b[i, j + 1]", "x[i, j] = 0", test="j < m - 1 and b[i, j] > 0"),
        branch("x[i, j] = 7 // b[i, j]; d[i] = a[i, b[i, j] // 2]", "x[i, j] = 0; d[i] = 0"),
        branch("x[i, j] = 1; d[i] = x[i, 2]", "x[i, j] = 0; d[i] = 0"),
    ],
)
def test_a_branch_stays_if_it_guards_a_store_a_load_or_a_check(body, is_nested):
    with pytest.raises(ScheduleError, match="no branch"):
        applied(ConvertIfs("j"), body, is_nested)


@pytest.mark.parametrize("bounds", ["abs(a[i, 0]) % 3, m - 1", "-2, a[i, 1] % m", "a[i, 0], 3 * m"])
def test_a_run_that_data_places_is_checked_at_its_ends(bounds):
    body = [f"for j in range({bounds}):", "    d[i] += b[i, j + a[i, 2] % 2]"]
    assert not find(applied(VersionOnBounds("j"), body, is_nested=True), ir.Check)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("line", ["d[i] += b[i, j * j]", "a[i, 1] = b[i, j + a[i, 1]]", "if d[i]: d[i] = b[i, j]"])
def test_an_index_with_uneven_steps_or_under_a_test_keeps_its_check(line, is_nested):
    with pytest.raises(ScheduleError, match="even steps"):
        applied(VersionOnBounds("j"), ["for j in range(a[i, 0]):", f"    {line}"], is_nested)


def masked(test="a[i, 0] < 20", last="pass"):
    return ["for j in range(9):", f"    if {test}: d[i] = j; a[i, 0] = a[i, 0] ** 2 + 1", f"    {last}"]


def test_an_iteration_under_a_mask_ends_when_the_mask_is_false():
    assert find(applied(ExitEarly("j"), masked(), is_nested=True), ir.Break)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "body", [masked(test="a[i, 0] < 5 * j"), masked(last="a[i, 0] -= 9"), masked(last="x[i, 0] = j")]
)
def test_an_iteration_goes_on_if_its_mask_may_come_back_or_it_does_more(body, is_nested):
    with pytest.raises(ScheduleError, match="no one test"):
        applied(ExitEarly("j"), body, is_nested)


@pytest.mark.parametrize("line", ["a[:] = np.minimum(a, np.add.outer(a[:, k], a[k]))", "a -= a[k]", "a[1:] *= a[k, 1]"])
def test_a_whole_table_is_updated_in_place_from_copies_of_its_broadcast_operands(line):
    text = source(f"for k in range(n):\n    {line}")
    assert all(len(buffer.shape) < 2 for buffer in allocated(prepared(text, arguments(5, 4), False, True).body))
    program, arrays = prepared(text, arguments(5, 4), False, True), arguments(5, 4)
    found = outcome(by_interpreter, program, arrays)[3]
    for k in range(5):
        exec(line, {"np": np, "a": arrays[0], "k": k})
    np.testing.assert_array_equal(found, arrays[0])


def test_a_checksum_with_a_run_time_polynomial_keeps_its_answer():
    def checksum(data, polynomial):
        register = 0xFFFF
        for byte in data:
            for _ in range(8):
                register = register >> 1 ^ polynomial if register & 1 ^ byte & 1 else register >> 1
                byte >>= 1
        return register

    agreed(checksum, np.arange(200, 220, dtype=np.uint8), 0x8408, compiled=True)
