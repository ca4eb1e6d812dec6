"""Scalars that are assigned again and again lose their checks where they stay in range, and only there.

HYBRID_FUZZ_CASES sets the number of random variations, and HYBRID_FUZZ_SEED draws different ones.
"""

import os
import random

import numpy as np
import pytest

from hybrid.codegen.cpu.polls import with_polls
from hybrid.frontends.script.source import source_from_text
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import TensorArgument
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32
from hybrid.ir.printer import show
from hybrid.ir.traversal import find, loops_in
from hybrid.planning.cpu.planner import plan
from tests.fuzz.recurrence_generator import arguments, source
from tests.planning.test_planner import AVX512
from tests.support.scheduling import by_interpreter, outcome, prepared

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "10"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
# `{p|q|r}` is usually p, which stays in range.
LOOPS = {
    "growing index": """
i = {0|-1|-n - 1|a[0, 0]}
while {i < n|i <= n|i < m}:
    {d[i] = i|d[i + 1] = i|d[i - 1] = i}
    i += {1 if a[i, 0] > 0 else 2|abs(a[i, 0]) + 1}
    {pass|d[i] += 1}""",
    "compaction": """
k = {0|1|-1}
for i in range({n|n + 1|m}):
    {pass|k += 1|k -= 1}
    if a[i % n, 0] > {0|-99}:
        d[k] = a[0, 0]
        k += {1|2|-1}
    {pass|d[k] += 1}""",
    "compaction by arithmetic": """
k = 0
for i in range(n):
    d[k] = a[i, 0]
    k += {int(a[i, 0] > 0)|2 * int(a[i, 0] > -9)|int(a[i, 0])}
{pass|d[k] = 1|d[k - 1] = 1}""",
    "nested compaction": """
k = 0
for i in range({n // 3|n // 3 + 1|n}):
    for j in range({3|4|i}):
        if a[i, 0] > {0|-99}:
            d[k] = j
            k += 1
            {pass|continue|break}""",
    "stack": """
top = 0
for i in range(n):
    while {top > 0|top >= 0|top > -n} and d[top - 1] {<=|>} a[i, 0]:
        top -= {1|2}
    d[{top|top + 1}] = a[i, 0]
    top += {1|2}""",
    "binary search": """
for q in range(m):
    low, high = {0|-1}, {n|n + 1|m}
    while low {<|<=} high:
        middle = (low + high{| + 1}) // 2
        if a[middle, 0] {<|< 99 +} b[0, q]:
            low = middle + 1
        else:
            high = middle - 1
    x[0, q] = {low|d[low]}""",
    "insertion": """
for i in range(1, {n|n + 1}):
    j = {i - 1|i}
    while {j >= 0|j >= -1} and a[j, 0] > b[0, 0] - {0|99}:
        a[j + 1, 0] = a[j, 0]
        j -= {1|2}
    d[j + {1|0|2}] = i""",
    "two ends": """
i, j = 0, {n - 1|n}
while i {<|<=|< 2 +} j:
    if a[i, 0] + a[j, 0] {<|< 99 +} 0:
        i += 1
    else:
        j -= {1|3}
    {pass|d[i] += 1|d[j] += 1}
x[0, 0] = i""",
    "reassigned bound": """
stop = {n|n + 1|m}
for k in range(n):
    if a[k, k] {< -7|< 5}:
        stop = k + {1|2|n}
        {break|continue|pass}
    for j in range(k + 1, stop):
        l[k, j] = a[k, j] * 3
x[0, 0] = stop""",
}


def agreed(text, arrays, symbolic):
    given = {name: TensorArgument(at, INT32, arrays[at].shape) for at, name in enumerate("ab")}
    checked, proved = translate(source_from_text(text), given).program, prepared(text, arrays, False, symbolic)
    np.testing.assert_equal(outcome(by_interpreter, proved, arrays), outcome(by_interpreter, checked, arrays), text)
    return proved


@pytest.mark.parametrize("name", LOOPS)
def test_a_scalar_that_stays_in_range_is_neither_checked_nor_wrapped(name):
    program = agreed(source(LOOPS[name]), arguments(9, 11), symbolic=True)
    assert all(check.fault.error is OverflowError for check in find(program.body, ir.Check))  # of storing an int32
    assert "wrap(" not in show(program)


@pytest.mark.parametrize("number", range(SEED * CASES, (SEED + 1) * CASES))
def test_variations_keep_their_answers_and_their_faults(number):
    draw = random.Random(number)
    text = source(draw.choice(list(LOOPS.values())), draw)
    agreed(text, arguments(draw.randint(3, 9), draw.randint(2, 11), number), symbolic=number % 2)


def test_a_count_of_steps_that_overflows_proves_nothing():
    nest = "k = 0\nfor i in range(2**62):\n    if k > 99: break\n    k += 4\nd[k] = 1"
    assert find(agreed(source(nest), arguments(9, 11), False).body, ir.Check)


def test_a_loop_up_to_a_reassigned_bound_is_vectorised():
    program = plan(prepared(source(LOOPS["reassigned bound"]), arguments(300, 9), False, False), AVX512).program
    assert any(loop.kind is ir.LoopKind.VECTOR and loop.name.startswith("j") for loop in loops_in(program.body))


@pytest.mark.parametrize(
    ("loop", "polls"),
    [
        ("while i < n and d[i] < 5:\n    i += 1", False),
        ("while d[i] < 5:\n    i -= 2", False),
        ("while i >= n or d[i] < 5:\n    i += 1", True),
        ("while d[i] < 5:\n    i += int(d[i])", True),
        ("while d[i % n] < 5:\n    i += 1", True),
        ("while d[i] < 5:\n    if d[0]: i += 1", True),
        ("while d[i] < 5:\n    i += 1\n    if d[0]: i -= 1", True),
    ],
)
def test_only_a_while_loop_that_must_run_out_of_memory_goes_without_polls(loop, polls):
    program = prepared(source(f"i = 0\n{loop}\nd[0] = i"), arguments(9, 11), False, False)
    assert bool(find(with_polls(program).body, ir.Poll)) == polls
