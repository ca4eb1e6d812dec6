"""The rewrites that only the GPU planner uses, each with cases that it allows and cases that it refuses."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest

from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find
from hybrid.ir.verifier import verify
from hybrid.transforms.rewrites import (
    By,
    Collapse,
    Enclose,
    Expand,
    Move,
    Pad,
    Pipeline,
    PlainSum,
    PredicateLoads,
    Relayout,
    SetKind,
    Sink,
    Split,
    Stage,
    StoreNarrow,
    Tail,
    ZeroPad,
)
from tests.support.stages import canonical, interpreted

ARGUMENTS = {
    "a": np.arange(36, dtype=np.float32).reshape(6, 6) % 7 - 3,
    "c": np.arange(36, dtype=np.float32).reshape(6, 6) % 5,
    "d": np.arange(6, dtype=np.float32),
    "h": np.arange(6, dtype=np.float16),
    "p": np.array([3, 0, 5, 3, -1, 2], np.int32),
    "q": np.array([127, -128, 5, 100, -1, 2], np.int8),
    "far": np.array([1, 2, 3, 4, np.inf, np.nan], np.float32),
}
BLOCKS, THREADS = SetKind("i", LoopKind.BLOCK), SetKind("j", LoopKind.THREAD, 4)
CYCLIC = Split("i", 2, "thread", "turn", By.CYCLE)
CLAMP, FETCH = Split("i", 4, "tile", "row", tail=Tail.CLAMP, granule=2), Pipeline("i", ("j",), ("next",))
MASK, RING, PLAIN = replace(CLAMP, tail=Tail.MASK), Pipeline("i", ("j",), ("",), 4), PlainSum("j", "part")


def loop(name, bounds, *body):
    return f"for {name} in range({bounds}):\n" + textwrap.indent("\n".join(body), "    ")


def rows(*body):
    return loop("i", 6, *body)


def elements(*body):
    return rows(loop("j", 6, *body))


def staged(source, use):
    return rows("t = allocate((6,), 'float32')", loop("j", 6, f"t[j] = {source}"), loop("k", 6, use))


def summed(term, start="np.float32(0)"):
    return rows(f"s = {start}", loop("j", 6, term), "c[i, 0] = s")


def widened(between):
    filling = loop("j", 6, "t[j] = h[p[j]] if j > 1 else 0")
    return "\n".join(["t = allocate((6,), 'float32')", filling, between, rows("c[i, 0] = t[i] * t[5 - i]")])


def rewritten(body, steps, strict=False):
    source = f"def kernel({', '.join(ARGUMENTS)}):\n{textwrap.indent(body, '    ')}\n    return c\n"
    before = after = canonical(source, *ARGUMENTS.values(), strict=strict)
    for step in steps:
        after = step.apply(after)
        verify(after)
    return before, after


ALLOWED = [
    (elements("c[i, j] += a[j, i]"), [BLOCKS, THREADS]),
    (rows("s = 0.0", loop("j", 6, "s += a[i, j]"), "d[i] = s"), [BLOCKS, THREADS]),
    (loop("i", "1, 6", "d[0] += a[i, 0]"), [replace(CYCLIC, tail=Tail.GUARD)]),
    (loop("i", "p[0]", "d[i] += 1"), [CYCLIC]),
    (rows("d[i] += d[0]"), [Split("i", ir.Const(4), "wave", "row")]),
    (rows(loop("j", "1, i", "c[i, j] += c[i, j - 1]")), [Pad("j")]),
    (rows("s = d[i]", loop("j", 6, "s += a[i, j]"), "d[i] = s", "c[0, 0] += s"), [CLAMP]),
    (rows("d[i] = a[p[i], 0]"), [CLAMP]),
    ("s = 0.0\n" + rows("s += float32(h[i]) * float32(h[5 - i])") + "\nd[0] = s", [ZeroPad("i", 4)]),
    (rows("if i > 0:\n    d[i] += a[i - 1, i]"), [PredicateLoads("i")]),
    (
        rows(loop("j", 3, "c[i, j] += 1"), loop("k", 6, "d[i] += c[i, k]")),
        [Stage("i", "c", "row", (1,), each_iteration=True)],
    ),
    (elements("s = d[j]", "d[j] = i", "c[i, j] = s"), [Expand("i", "s")]),
    (rows("d[2] += a[i, 0]"), [Stage("i", "d", "part", partial=True)]),
    (rows("d[p[i]] += a[i, 0]"), [Stage("i", "d", "part", (0,), partial=True)]),
    (staged("a[i, j]", "c[i, k] = t[5 - k] + t[k]"), [Relayout("i", "t", (2, 4), (1, 0), 1)]),
    (staged("exp(a[i, j])", "c[i, k] = t[5 - k] + t[k] + t[0]"), [FETCH]),
    (staged("a[i, j]", "c[i, k] = t[5 - k] + t[k] + i"), [RING]),
    (summed("if j <= i:\n    s -= a[i, j] * far[j]"), [PLAIN]),
    (summed("s += h[j] * q[j]"), [replace(PLAIN, for_tensor_cores=True)]),
    (summed("s += q[i] * q[j]", "np.int8(0)"), [replace(PLAIN, for_tensor_cores=True)]),
    (summed("s += a[i, j] * d[j]"), [MASK]),
    (elements("if i > 0:\n    d[i - 1] += a[i, j] * a[j, i]"), [PLAIN]),
    (widened("pass"), [StoreNarrow("i", "t")]),
    ("c[0, 0] = 9\nd[1] = 7\nc[1, 1] = 8\n" + rows("d[i] += 1"), [Move("i", (0, 1, 3, 2)), Enclose("once", 0, 3)]),
    ("if p[0] > 0:\n    " + rows("    d[i] += 1") + "\nelse:\n    d[0] = 9", [Sink("i")]),
    (loop("i", 2, loop("j", "min(4, 6 - 4 * i)", "d[4 * i + j] += d[0] + i")), [Collapse("i", "joined")]),
]

REFUSED = [
    (loop("i", "1, 6", "d[i] = d[i - 1]"), [BLOCKS], "write and use"),
    (loop("i", "p[0]", "d[i] = 1"), [BLOCKS], "the host would have to read"),
    ("if p[0] > 0:\n    " + rows("    d[i] = 1"), [BLOCKS], "the host would have to read"),
    (rows(loop("j", "i", "c[i, j] = 1")), [BLOCKS, SetKind("j", LoopKind.BLOCK)], "bounds depend"),
    (rows("d[i] = 0", loop("j", 6, "c[i, j] = 1")), [BLOCKS, SetKind("j", LoopKind.BLOCK)], "inside another launch"),
    (elements("c[i, j] = 1"), [THREADS], "not inside a launch"),
    (elements("c[i, j] = 1"), [BLOCKS, SetKind("j", LoopKind.THREAD, 2048)], "at most 1024"),
    (elements("c[i, j] = c[i, 5 - j]"), [BLOCKS, THREADS], "write and use"),
    (rows("s = 0.0", loop("j", 6, "if j == 2:\n    s = a[i, j]"), "d[i] = s"), [BLOCKS, THREADS], "assigns s"),
    (elements("c[i, j] = 1"), [BLOCKS, SetKind("j", LoopKind.MATRIX)], "16 by 8"),
    (loop("i", "1, 6", "d[i] = d[i - 1]"), [CYCLIC], "write and use"),
    (rows("d[i] = 1"), [Split("i", ir.Const(0), "wave", "row")], "must be positive"),
    (loop("i", "p[0]", "d[i] = 1"), [Pad("i")], "no constant limit"),
    (rows("s = a[6 // p[i], 0]", "p[i] = 1", "d[i] = s"), [CLAMP], "could go another way"),
    (loop("i", 5, "d[i] = 1"), [CLAMP], "whole number of granules"),
    (rows("d[0] += a[i, 0] - a[0, i]"), [ZeroPad("i", 4)], "not a sum of products"),
    (rows("d[i] += a[i, 0] * a[0, i]"), [PlainSum("i", "part")], "not a sum of products"),
    (elements("if j < i:\n    d[i - 1] += a[i, j] * a[j, i]"), [PLAIN], "only safe under its tests"),
    (summed("s += a[p[j], j] * a[j, i]"), [PLAIN], "it can fault"),
    (summed("if i + j < 6:\n    s += a[0, i + j] * a[i + j, 0]"), [PLAIN], "only safe under its tests"),
    (
        rows(
            "s = 0.0",
            "if d[i] > 1:\n" + textwrap.indent(loop("j", 6, "if i > 0:\n    s += a[i - 1, j] * d[j]"), "    "),
            "c[i, 0] = s",
        ),
        [PLAIN],
        "only safe under its tests",
    ),
    (summed("s += a[i, j] * h[j]"), [replace(PLAIN, for_tensor_cores=True)], "would not give the same sum"),
    (summed("s += q[i] * q[j]", "np.int32(0)"), [replace(PLAIN, for_tensor_cores=True)], "would not give the same sum"),
    (loop("i", 6, "d[i] = a[p[i], 0]"), [MASK], "could fault"),
    (widened("t[1] += 0.1"), [StoreNarrow("i", "t")], "only 16-bit floats"),
    (widened(loop("k", 6, "if d[k] > 2:\n    t[k] = a[0, k]")), [StoreNarrow("i", "t")], "only 16-bit floats"),
    (rows("s = 0.0", loop("j", "i + 1", "s += d[j]"), "c[i, 0] = s"), [MASK], "only safe in the real iterations"),
    (staged("a[i, j]", "t[k] += t[5 - k]; c[i, k] = t[0]"), [RING], "that only j fills"),
    (
        rows("t = allocate((3,), 'float32')", loop("j", 6, "t[j // 2] = a[i, j] + j"), "d[i] = t[p[i]] + t[0]"),
        [RING],
        "an element twice",
    ),
    (elements("c[i, j] += c[0, j]"), [Stage("i", "c", "row", (1,), each_iteration=True)], "another index"),
    (
        elements("if i > 0:\n    c[i, j] = a[i - 1, j]"),
        [Stage("i", "a", "row", (1,), each_iteration=True)],
        "only safe",
    ),
    (rows("d[p[i]] += 1"), [Stage("i", "d", "part", partial=True)], "the region moves"),
    (rows("d[0] += 1", "c[i, 0] = d[0]"), [Stage("i", "d", "part", partial=True)], "something other"),
    (staged("a[i, j]", "c[i, k] = t[5 - k] + t[k]"), [Relayout("i", "t", (2, 2), (1, 0))], "would fit"),
    (staged("d[j] + i", "d[k] = t[5 - k] + t[k]"), [FETCH], "the loop changes"),
    ("if d[1] > 0:\n    " + rows("    d[i] -= 1"), [Sink("i")], "its arms change it"),
    (rows(loop("j", "min(4, i)", "c[i, j] = 1")), [Collapse("i", "joined")], "fixed number"),
]


@pytest.mark.parametrize(("body", "steps"), ALLOWED, ids=[steps[-1].describe() for _, steps in ALLOWED])
def test_allowed(body, steps):
    before, after = rewritten(body, steps)
    assert after != before
    for got, wanted in zip(*(interpreted(each, *ARGUMENTS.values()) for each in (after, before)), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("body", "steps", "reason"), REFUSED, ids=[reason for *_, reason in REFUSED])
def test_refused(body, steps, reason):
    with pytest.raises(ScheduleError, match=reason):
        rewritten(body, steps)


def test_only_updates_of_shared_cells_become_atomic():
    body = rows("s = 0.0", loop("j", 6, "s += a[i, j]", "d[j] += 1", "c[i, j] *= 2"), "c[i, 0] = s")
    _, after = rewritten(body, [BLOCKS, THREADS])
    assert {update.buffer.name: update.atomic for update in find(after.body, ir.Update)} == {
        "s": False,
        "d": True,
        "c": False,
    }
    with pytest.raises(ScheduleError, match="write and use"):
        rewritten(body, [BLOCKS], strict=True)
