"""Each legality rule, with a case that it allows and one that it refuses, wherever the loop stands."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest

from hybrid.analysis import solver
from hybrid.analysis.places import locate, node_paths
from hybrid.errors import ScheduleError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import LoopKind
from hybrid.ir.printer import show
from hybrid.ir.verifier import verify
from hybrid.transforms.rewrites import (
    By,
    Collapse,
    Cut,
    EliminateGuards,
    Expand,
    Fission,
    Fuse,
    Group,
    Limit,
    Move,
    NonTemporal,
    Pack,
    Pipeline,
    Prefetch,
    Rectify,
    Relayout,
    Reorder,
    Separate,
    SetKind,
    Skip,
    Speculate,
    Split,
    Stage,
    Substitute,
    Tail,
    Tensorize,
    Tighten,
    Unfold,
    VersionOnNan,
    ZeroPad,
)
from tests.support.stages import canonical, interpreted, run_scheduled

ARGUMENTS = {
    "a": np.arange(36, dtype=np.float32).reshape(6, 6) % 7 - 3,
    "c": np.arange(36, dtype=np.float32).reshape(6, 6) % 5,
    "d": np.arange(6, dtype=np.float32),
    "p": np.array([3, 0, 5, 3, -1, 2], np.int32),
    "big": np.array([2**63 - 2, 1]),
    "z": np.array(1, np.float32),
}
SURROUNDINGS = {"alone": "if True:", "in a loop": "for r in range(2):", "in a branch": "if p[0] > 0:"}

THREADS, LANES, JAM = (
    SetKind("i", LoopKind.PARALLEL),
    SetKind("i", LoopKind.VECTOR, 4),
    SetKind("i", LoopKind.JAM, 2),
)
SPLIT, SWAP, COLLAPSE = Split("i", 4, "outer", "inner"), Reorder("i", ("j", "i")), Collapse("i", "fused")
CUT, FUSE = Fission("i", 1, "second"), Fuse("k", "i")
SPECULATE = Speculate("k", ("i", "j"))
PRECOMPUTE = Pack("i", "s", ("i",), "table")
HOLD, PARTS = Stage("i", "d", "held"), Stage("i", "d", "parts", (0,), each_iteration=True, partial=True)
FACTOR = [PARTS, Expand("i", "parts")]

ROW, COLUMN = ir.Var("i"), ir.Var("j")
TURN = Stage("i", "c", "turned", (1, 0), tight=True)


def group(*keys, stop=6):
    return Group("i", keys, build.ZERO, ir.Const(stop), 2, "outer")


def separate(*keys):
    return Separate("i", tuple(build.op("lt", key, ir.Const(3)) for key in keys), "second")


def nest(*bodies, i="6", j=None):
    """A loop over i, and with `j` one inside it."""
    body = "\n".join(bodies)
    return loop("i", i, loop("j", j, body) if j else body)


def loop(name, bounds, body):
    return f"for {name} in range({bounds}):\n{textwrap.indent(body, '    ')}\n"


def inner_sum(*terms):
    return nest("s = a[0, 0]", loop("k", "6", "\n".join(terms)), "c[i, j] = s", j="6")


def guarded_sum(term):
    work = "s = d[i]\n" + loop("k", "6", term) + "c[i, j] = s"
    return nest(f"if j <= i:\n{textwrap.indent(work, '    ')}", j="6")


def pack(text, *axes, tested=False):
    """The step for the first expression in loop i that is spelled like this."""

    def step(program):
        nodes = [show(node) for node, _ in node_paths((locate(program, "i")[0],))]
        return Pack("i", nodes.index(text), axes, "packed", tested)

    return step


def tensorize(program):
    """With code for `o = u + v` that is right only where `o` overlaps neither."""
    bodies = "for e in range(4): o[e] = u[e] + v[e]", "o[:] = v\n for e in range(4): o[3 - e] += u[3 - e]"
    return Tensorize("j", *(canonical(f"def f(o, u, v):\n {body}", *np.zeros((3, 4), "float32")) for body in bodies))


def program_of(body, surrounding="alone", strict=False):
    inner = f"{SURROUNDINGS[surrounding]}\n{textwrap.indent(body, '    ')}"
    source = f"def kernel({', '.join(ARGUMENTS)}):\n{textwrap.indent(inner, '    ')}\n"
    return canonical(source, *ARGUMENTS.values(), strict=strict)


def rewritten(program, steps):
    for step in steps if isinstance(steps, list) else [steps]:
        program = (step(program) if callable(step) else step).apply(program)
        verify(program)
    return program


def assert_same(program, changed, run=interpreted):
    np.testing.assert_equal(run(changed, *ARGUMENTS.values()), interpreted(program, *ARGUMENTS.values()))


COPY, COPY_ALL = "d[i] = a[i, 0]", "c[i, j] = a[i, j]"
PRIVATE = nest("s = d[i]", "d[i] = 2", "c[i, 0] = s")
HALF_WRITTEN = "t = allocate((6,), 'float32')\n" + loop("k", "4", "t[k] = d[k]")  # over half, or it is trimmed
SUM = "s = z[()]\n" + nest("s += d[i]") + "z[()] = s"

LEGAL = {
    "split with a remainder": (nest("d[i] += d[i - 1]"), SPLIT),
    "split beyond the length": (nest(COPY, i="1, 3"), SPLIT),
    "split a negative length": (nest(COPY, i="p[0], p[1]"), SPLIT),
    "split bounds from data": (nest(COPY, i="p[4], p[2]"), SPLIT),
    "split a triangle": (nest(COPY_ALL, j="i - 2"), Split("j", 2, "outer", "inner")),
    "split in parts": (nest("d[i] += d[i - 1]"), replace(SPLIT, by=By.PARTS)),
    "split in parts under a guard": (nest("d[i] += d[i - 1]"), replace(SPLIT, by=By.PARTS, tail=Tail.GUARD)),
    "split any length under a guard": (nest("z[()] += 1", i="big[1]"), replace(SPLIT, tail=Tail.GUARD)),
    "stage a row beside one that it misses": (nest("c[1, i] += c[0, i]"), Stage("i", "c", "row", (1,))),
    "stage a box of one row": (nest("c[1, i] += c[1, 0]", i="2, 5"), Stage("i", "c", "row", (1,), tight=True)),
    "stage an index of the same tensor": (nest("d[i] += p[p[0]]"), Stage("i", "p", "copy", (0,))),
    "cut a triangle": (nest("s = c[j, i]", "c[i, j] += s", j="i"), Cut("j", ir.Const(2), "rest")),
    "cut outside the range": (nest("c[i, j] += 1", j="2, 4"), Cut("j", ir.Var("i"), "rest")),
    "cut bounds from data": (nest("d[j] += 1", i="p[4], p[2]", j="6"), Cut("i", ir.Const(3), "rest")),
    "reorder a rectified triangle": (nest(COPY_ALL, j="i, 6"), [Rectify("i"), SWAP, Tighten("j")]),
    "rectify bounds from data": (nest("d[j] += 1", j="max(p[i], 0), min(i, 4)"), Rectify("i")),
    "tighten a steep test": (nest("if 1 <= 3 * j - i < 8: d[j] += a[i, j]", j="6"), Tighten("i")),
    "tighten a falling test": (nest("if i - 2 * j < -2: d[j] += a[i, j]", j="6"), Tighten("i")),
    "skip rows that are outside": (nest("if j > i + 2: d[j] += 1", j="6"), Skip("j")),
    "speculate a sum": (guarded_sum("s += a[k, j]"), SPECULATE),
    "limit a length from data": (nest("c[i, j] = a[i, j + 1]", j="p[2]"), Limit("j", "length")),
    "limit a table": (nest("if i + j > 0: c[i, j] = a[j, i]", i="p[2]", j="p[0]"), Limit("i", "length")),
    "limit too many empty rows": (nest("c[i, j] = 1", i="p[2] + 9", j="p[1]"), Limit("i", "length")),
    "limit the long rows of no table": (nest("c[i, j] = 1", i="p[1]", j="p[2] + 9"), Limit("j", "length")),
    "limit a negative length": (nest("d[j] += a[i, j]", j="2, p[4]"), Limit("j", "length")),
    "pack a check that is always made": (nest("c[i, 0] = d[p[1]]"), pack("d[wrap(check(int64(p[1]), -6, 6), 6)]")),
    "precompute a row's sum": (inner_sum("s += a[i, k]"), PRECOMPUTE),
    "precompute one of two sums": (inner_sum("s += a[k, j]", "d[k] += a[i, j]"), replace(PRECOMPUTE, axes=("j",))),
    "postpone past other data": (nest(loop("j", "6", COPY_ALL), "d[i] = a[i, 0]"), Move("j", (1, 0))),
    "unfold a decay": (nest("d[j] = a[i, j] + c[i, 0] * d[j]", j="6"), Unfold("j")),
    "version a minimum": (nest("d[i] = min(d[i], a[i, j] + c[j, i])", j="6"), VersionOnNan("i", "careful")),
    "version beside a private scalar": (
        nest("v = np.exp(d[i])", loop("j", "6", "d[i] = min(d[i], a[i, j] + (v > j))")),
        VersionOnNan("i", "careful"),
    ),
    "pack with its test": (nest("if i > 0: c[i, 0] = a[i - 1, 1]"), pack("a[i - 1, 1]", "i", tested=True)),
    "group a triangle by columns": (nest("c[i, j] += c[j, j]", j="i"), group(COLUMN)),
    "group an imperfect nest": (nest("d[i] = 2", loop("j", "i", "d[i] -= d[j]")), group(ROW, ROW)),
    "separate early terms": (nest("d[i] += c[i, j]", j="i"), separate(COLUMN)),
    "separate a private scalar whole": (PRIVATE, separate(ROW, ROW, ROW)),
    "stage a box: beside other elements": (nest("c[i, j] += c[0, j]", i="2, 5", j="i"), TURN),
    "stage a box: what is only read": (nest("d[i] += c[i, j]", j="1, 4"), TURN),
    "stage a box: a recurrence": (nest("c[i, j] = c[i, j - 1] + 1", j="2, 6"), TURN),
    "reorder along a diagonal": (nest("c[i, j] = c[i - 1, j - 1] + 1", i="1, 6", j="1, 6"), SWAP),
    "reorder a reduction": (nest("z[()] += a[i, j]", j="6"), SWAP),
    "reorder a scatter": (nest("d[p[i]] += a[i, j]", j="6"), SWAP),
    "collapse in order": (nest("c[i, j] = c[i - 1, j + 1] + 1", i="1, 6", j="5"), COLLAPSE),
    "collapse a sliding window": (nest("d[j] += d[i]", i="4", j="i, i + 3"), COLLAPSE),
    "collapse a negative length": (nest(COPY_ALL, i="p[0], p[1]", j="6"), COLLAPSE),
    "fission forwards": (nest(COPY, "c[i, 0] = d[i - 1]", i="1, 6"), CUT),
    "fission a reduction": (nest("z[()] += d[i]", "z[()] += a[i, 0]"), CUT),
    "fission after expanding": (PRIVATE, [Expand("i", "s"), CUT]),
    "fuse forwards": (nest(COPY, i="1, 6") + loop("k", "1, 6", "c[k, 0] = d[k - 1]"), FUSE),
    "fuse past other data": (nest(COPY) + "z[()] = 3\n" + loop("k", "6", "c[k, 0] = d[k] + z[()]"), FUSE),
    "pack transposed": (nest(COPY_ALL, j="6"), pack("a[i, j]", "j", "i")),
    "pack a triangle": (nest(COPY_ALL, j="i, 6"), pack("a[i, j]", "i", "j")),
    "pack from under a guard": (nest("if d[i] > 2: c[i, 0] = a[i, 1]"), pack("a[i, 1]", "i")),
    "pack a written temporary": (HALF_WRITTEN + nest("c[i, 0] = t[i] + 1", i="3"), pack("t[i]", "i")),
    "substitute into a loop": (nest("s = d[i] * d[i] * 3", loop("j", "6", "c[i, j] = s")), Substitute("i", "s")),
    "transpose an axis that is read": (nest("d[i] += a[j, p[i]]", j="6"), Stage("i", "a", "turned", (1, 0))),
    "transpose an axis that is added to": (nest("c[j, p[i]] += d[i]", j="4"), Stage("i", "c", "turned", (1, 0))),
    "transpose an axis that is replaced": (nest(COPY_ALL, j="6"), Stage("i", "c", "turned", (1, 0))),
    "stage an element: beside other elements": (nest("d[0] += d[i]", i="1, 6"), HOLD),
    "stage an element: with its stores": ("d[0] = 1\n" + nest("d[0] += a[i, 0]") + "d[0] = d[0] / 2", HOLD),
    "stage an element: through no iterations": (nest("d[0] += a[0, 0]", i="p[4]"), HOLD),
    "stage an element: a rank-0 argument": (nest("z[()] += d[i]"), Stage("i", "z", "held")),
    "factor a scatter": (nest("d[p[i]] += a[i, 0]"), FACTOR),
    "factor a maximum": (nest("d[j] = max(d[j], a[i, j])", j="6"), FACTOR),
    "factor with a name like a counter's": (nest("d[j] += a[i, j]", j="6"), replace(PARTS, copy="d_0")),
    "tensorize boxes that overlap": (nest("c[i, j + 1] = c[i, j] + a[i, j]", j="4"), tensorize),
    "tensorize boxes that overlap in one row": (nest("c[i, j] = c[2, j] + a[i, j]", j="4"), tensorize),
    "threads on odd and even elements": (nest("d[2 * i] = d[2 * i + 1]", i="3"), THREADS),
    "threads with a private scalar": (PRIVATE, THREADS),
    "lanes with a while": (nest("while d[i] > 2: d[i] -= 1"), LANES),
    "lanes with a break": (nest("for j in range(6):", "    d[i] += 1", "    if a[i, j] > 1: break"), LANES),
    "lanes that fetch past the end": (nest(COPY), [LANES, Prefetch("i", "d", 2**40)]),
    "lanes that stream": (nest(COPY), [LANES, NonTemporal("i", "d")]),
    "eliminate a clamp": (nest("d[i] = a[0, min(i - 1, j)]", j="i, 6"), EliminateGuards("i")),
    "eliminate a remainder": (nest("d[i] = a[0, (j - i + 6) % 6]", j="i, 6"), EliminateGuards("i")),
    "reorder a loaded bound inward": (nest("d[j] += a[i, j]", i="min(p[0], 6)", j="6"), SWAP),
    "lanes with a reduction": (SUM, LANES),
    "lanes with one store to a rank-0 argument": (nest("if i == 5: z[()] = d[i]"), LANES),
    "lanes around a common loop": (nest("d[i] += a[j, i]", j="p[0]"), LANES),
    "jam a reduction around lanes": (nest("d[j] += a[i, j]", i="5", j="6"), [JAM, replace(LANES, loop="j")]),
}

ILLEGAL = {
    "no such loop": (nest(COPY), replace(SPLIT, loop="q"), "there is no loop q"),
    "a taken name": (nest(COPY), replace(SPLIT, inner="d"), "the name d is taken"),
    "the same name twice": (nest(COPY), replace(SPLIT, inner="outer"), "the name outer is taken"),
    "structure after kinds": (nest(COPY), [THREADS, SPLIT], "already a parallel loop"),
    "substitute past a write": (PRIVATE, Substitute("i", "s"), "operands change"),
    "substitute a fault": (nest("s = d[p[i]]", "c[i, 0] = s", "c[i, 1] = s"), Substitute("i", "s"), "can fault"),
    "substitute a carried scalar": (SUM, Substitute("i", "s"), "no such scalar"),
    "transpose an axis that is not there": (nest(COPY), Stage("i", "a", "turned", (0, 2)), "not its axes"),
    "transpose an axis of unwritten elements": (
        HALF_WRITTEN + nest("c[i, 0] = t[i] + 1", i="3"),
        Stage("i", "t", "turned", (0,)),
        "before it is written",
    ),
    "split clamped parts": (nest(COPY), replace(SPLIT, by=By.PARTS, tail=Tail.CLAMP), "granules"),
    "split data under a cyclic guard": (nest(COPY, i="p[0]"), replace(SPLIT, by=By.CYCLE, tail=Tail.GUARD), "limit"),
    "split by zero": (nest(COPY), replace(SPLIT, factor=0), "must be positive"),
    "split a break": (nest("if d[i] > 2: break", COPY), SPLIT, "a break or continue leaves i"),
    "split any length": (nest("z[()] += 1", i="big[1], big[0]"), SPLIT, "64 bits"),
    "split a bound that wraps": (nest("z[()] += 1", i="big[0], big[0] + 3"), SPLIT, "64 bits"),
    "cut at an inner loop variable": (nest(COPY_ALL, j="6"), Cut("i", ir.Var("j"), "rest"), "outer loop variables"),
    "cut a break": (nest("if d[i] > 2: break", COPY), Cut("i", ir.Const(3), "rest"), "leaves i"),
    "skip what always runs": (nest("if j > i + 2: d[j] += 1", "d[j] += 1", j="6"), Skip("j"), "always runs"),
    "speculate a guarded load": (guarded_sum("s += a[k, i - j]"), SPECULATE, "only safe under the test"),
    "speculate on a scalar that is not always set": (
        guarded_sum("s += a[k, j]").replace("j <= i", "j != i"),
        [separate(*[build.op("mod", COLUMN, ir.Const(4))] * 3), SPECULATE],
        "before it is written",
    ),
    "speculate a store": (guarded_sum("d[k] += 1"), SPECULATE, "more than compute scalars"),
    "speculate a fault": (guarded_sum("s += d[p[k]]"), SPECULATE, "more than compute scalars"),
    "speculate with no test": (nest(loop("k", "6", "d[i] += 1"), j="6"), SPECULATE, "directly under a test"),
    "limit rows that may be empty": (nest("c[i, j] = 1", i="p[2]", j="p[0] - i"), Limit("i", "length"), "no iteration"),
    "limit an index that a test keeps in range": (
        nest("if j < 4: d[j + 1] = 1", j="p[2]"),
        Limit("j", "l"),
        "no itera",
    ),
    "limit a guarded index": (nest("if d[i] > 9: d[j] = 1", j="p[2]"), Limit("j", "length"), "no iteration is sure"),
    "pack a check that may not be made": (
        nest("c[0, 0] += d[p[1]]", i="p[4]"),
        pack("d[wrap(check(int64(p[1]), -6, 6), 6)]"),
        "can fault",
    ),
    "precompute from what changes": (inner_sum("s += c[i, k]"), PRECOMPUTE, "the loop changes"),
    "precompute a running sum": (inner_sum("s += a[i, k]", "d[k] += s"), PRECOMPUTE, "before it is finished"),
    "precompute past a break": (inner_sum("if k > j: break", "s += a[i, k]"), PRECOMPUTE, "cut its work short"),
    "precompute a fault": (inner_sum("s += d[p[k]]"), PRECOMPUTE, "can fault"),
    "postpone past a reader": (nest(loop("j", "6", COPY_ALL), "d[i] = c[i, 0]"), Move("j", (1, 0)), "same data"),
    "move ahead of an allocation": (nest(HALF_WRITTEN, "c[i, 0] = t[0] + t[2]"), Move("k", (1, 0, 2)), "same data"),
    "move ahead of an assertion": (nest("assert d[i] >= 0", loop("j", "6", COPY_ALL)), Move("j", (1, 0)), "may stop"),
    "move past a break": (nest("if d[i] > 2: break", loop("j", "6", COPY_ALL)), Move("j", (1, 0)), "may stop"),
    "move a statement twice": (nest(loop("j", "6", COPY_ALL), COPY), Move("j", (1, 1)), "has 2 statements"),
    "unfold a term that reads the elements": (nest("d[j] = d[j] * 2 + d[0]", j="6"), Unfold("j"), "has none"),
    "version what the nest writes": (nest("d[i] = min(d[i], d[0] + a[i, 0])"), VersionOnNan("i", "careful"), "vouch"),
    "version a quotient": (nest("d[i] = min(d[i], a[i, j] / c[j, i])", j="6"), VersionOnNan("i", "careful"), "vouch"),
    "group against a dependence": (nest("c[i, j] = c[i - 1, j + 1]", i="1, 6", j="5"), group(COLUMN), "element of c"),
    "group too few keys": (nest(COPY_ALL, j="6"), group(COLUMN, stop=4), "outside the blocks"),
    "group by an inner loop variable": (
        nest(COPY, loop("j", "6", COPY_ALL)),
        group(COLUMN, COLUMN),
        "sizes and loop variables",
    ),
    "group bounds from data": (nest(COPY_ALL, j="p[0]"), group(ROW), "sizes and loop variables"),
    "group an inner break": (nest("if a[i, j] > 2: break", COPY_ALL, j="6"), group(COLUMN, COLUMN), "leaves j"),
    "separate terms that are not ready": (nest("d[i] += d[j]", j="6"), separate(COLUMN), "element of d"),
    "separate a private scalar": (PRIVATE, separate(ROW, ROW, build.ZERO), "several groups use s"),
    "stage a box: a gather": (nest("d[i] = c[p[i], 0]"), TURN, "depend on data"),
    "stage a box: other axes": (nest(COPY_ALL, j="6"), replace(TURN, axes=(0, 0)), "not its axes"),
    "stage a box: unwritten elements": (
        HALF_WRITTEN + nest("t[2 * i + 1] = t[0]", i="3") + "z[()] = t[5]",
        Stage("i", "t", "copy", (0,), tight=True),
        "before it is written",
    ),
    "reorder across a diagonal": (nest("c[i, j] = c[i - 1, j + 1]", i="1, 6", j="5"), SWAP, "same element of c"),
    "reorder a triangle": (nest(COPY_ALL, j="i"), SWAP, "bounds of j depend"),
    "reorder an imperfect nest": (nest(COPY, loop("j", "6", COPY_ALL)), SWAP, "perfect nest there is i"),
    "reorder a loaded bound": (nest(COPY_ALL, j="p[0]"), SWAP, "read a tensor"),
    "reorder an inner break": (nest("if a[i, j] > 2: break", COPY_ALL, j="6"), SWAP, "leaves j"),
    "reorder two reducers": (nest("d[0] += a[i, j]", "d[0] *= c[i, j]", j="6"), SWAP, "same element of d"),
    "reorder the last store": (nest("d[p[j] + p[i]] = a[i, j]", j="6"), SWAP, "share an element of d"),
    "collapse one loop": (nest(COPY), COLLAPSE, "not a single loop"),
    "collapse a triangle": (nest(COPY_ALL, j="i"), COLLAPSE, "fixed number of iterations"),
    "collapse too many": (nest("z[()] += 1", i="2**40", j="2**40"), COLLAPSE, "64 bits"),
    "collapse a bound that wraps": (nest("z[()] += 1", j="big[0], big[0] + 3"), COLLAPSE, "64 bits"),
    "fission backwards": (nest(COPY, "c[i, 0] = d[i + 1]", i="5"), CUT, "same element of d"),
    "fission a private scalar": (PRIVATE, replace(CUT, at=2), "both parts use s"),
    "fission nothing": (nest(COPY), CUT, "it has 1 statements"),
    "fuse backwards": (nest(COPY, i="5") + loop("k", "5", "c[k, 0] = d[k + 1]"), FUSE, "same element of d"),
    "fuse other bounds": (nest(COPY) + loop("k", "5", "c[k, 0] = 1"), FUSE, "bounds differ"),
    "fuse past a use": (nest(COPY) + "z[()] = d[5]\n" + loop("k", "6", "c[k, 0] = 1"), FUSE, "between them"),
    "fuse past a new bound": (
        nest(COPY, i="p[0]") + "p[0] = 5\n" + loop("k", "p[0]", "c[k, 0] = 1"),
        FUSE,
        "between them",
    ),
    "fuse a later loop": (loop("k", "6", "c[k, 0] = 1") + nest(COPY), FUSE, "not an earlier loop"),
    "expand an argument": (nest(COPY), Expand("i", "d"), "no such buffer"),
    "expand without a limit": (PRIVATE.replace("range(6)", "range(p[0])"), Expand("i", "s"), "no known limit"),
    "expand too far": (PRIVATE.replace("range(6)", "range(2**62)"), Expand("i", "s"), "too large"),
    "pack without an axis": (nest(COPY_ALL, j="6"), pack("a[i, j]", "j"), "not one of the axes"),
    "pack an axis twice": (nest(COPY), pack("a[i, 0]", "i", "i"), "packed_i is taken"),
    "pack along another loop": (nest(COPY), pack("a[i, 0]", "i", "j"), "not loops around"),
    "pack what changes": (nest("d[i] = d[i - 1] * 2", i="1, 6"), pack("d[i - 1]", "i"), "changes it"),
    "pack a guarded load": (nest("if i < 5: d[i] = a[i + 1, 0]"), pack("a[i + 1, 0]", "i"), "only safe where"),
    "pack out of a loop that may be empty": (
        nest("c[i, j] = a[i + 1, 0]", j="5 - i"),
        pack("a[i + 1, 0]", "i"),
        "only safe where",
    ),
    "pack unwritten elements": (
        HALF_WRITTEN + nest("if i < 3: c[i, 0] = t[i]"),
        pack("t[i]", "i"),
        "before it is written",
    ),
    "pack a statement": (nest(COPY), Pack("i", 99, (), "packed"), "not an expression"),
    "stage an element: a moving element": (nest("d[i // 2] += a[i, 0]"), HOLD, "the region moves"),
    "stage an element: an aliased element": (nest("d[2] *= d[i]"), HOLD, "another index"),
    "stage an element: a checked element": (nest("d[p[0]] += a[i, 0]"), HOLD, "the region moves"),
    "stage an element: what is not used": (nest("c[i, 0] = 1"), HOLD, "uses no such buffer"),
    "stage an element: an unwritten element": (
        HALF_WRITTEN + loop("q", "6", nest("if q < 3: t[q] += a[q, i]")) + "z[()] = t[0]",
        Stage("i", "t", "held"),
        "before it is written",
    ),
    "factor what is read": (nest("d[0] += a[i, 0]", "c[i, 0] = d[0]"), FACTOR, "other than accumulate"),
    "factor two reducers": (nest("d[0] += a[i, 0]", "d[0] *= c[i, 0]"), FACTOR, "other than accumulate"),
    "factor unwritten elements": (
        HALF_WRITTEN + nest("t[j] += a[i, j]", j="3") + "z[()] = t[0]",
        replace(PARTS, buffer="t"),
        "before it is written",
    ),
    "prefetch no nests": (nest(COPY), Pipeline("i", (), ()), "does not start with those nests"),
    "lay out with no axes": (nest(HALF_WRITTEN, "c[i, 0] = t[0] + t[2]"), Relayout("i", "t", (), ()), "would fit"),
    "lay out an axis that is not there": (
        nest(HALF_WRITTEN, "c[i, 0] = t[0] + t[2]"),
        Relayout("i", "t", (2, 3), (0, 2)),
        "not a layout",
    ),
    "threads on a recurrence": (nest("d[i] = d[i - 1]", i="1, 6"), THREADS, "same element of d"),
    "threads on a wrapped index": (nest("d[i - 5] = 1", i="7"), THREADS, "iterations 0 and 6"),
    "threads under a triangle": (
        nest("for k in range(j): c[j, i] += c[k, i]", j="3"),
        replace(THREADS, loop="j"),
        "iterations 1 and 2",
    ),
    "threads on a scatter": (nest("d[p[i]] += 1"), THREADS, "accumulate into"),
    "threads on a rank-0 argument": (nest("z[()] += d[i]"), THREADS, "accumulate into z"),
    "threads with a break": (nest("if d[i] > 2: break", COPY), THREADS, "break"),
    "threads with a lone store": ("s = z[()]\n" + nest("if i == 2: s = d[i]") + "z[()] = s", THREADS, "outlives"),
    "threads inside lanes": (nest(COPY_ALL, j="6"), [LANES, replace(THREADS, loop="j")], "i is a vector loop"),
    "lanes of three": (nest(COPY), replace(LANES, width=3), "power of two"),
    "lanes twice": (nest(COPY_ALL, j="6"), [replace(LANES, loop="j"), LANES], "j is a vector loop"),
    "lanes on a scatter": (nest("d[p[i]] += 1"), LANES, "accumulate into"),
    "lanes on a rank-0 argument": (nest("z[()] += d[i]"), LANES, "accumulate into z"),
    "lanes on a triangle": (nest(COPY_ALL, j="i"), LANES, "length of j differs"),
    "lanes with a shared while": (nest("while d[0] > i: d[0] -= 1"), LANES, "share an element of d"),
    "lanes with a continue": (
        nest(
            "while d[i] > 2:", "    if d[i] > 3:", "        d[i] -= 1", "        if d[i] > 3: continue", "    d[i] -= 1"
        ),
        LANES,
        "has a continue",
    ),
    "eliminate a clamp that acts": (nest("d[i] = a[0, max(i - 2, 0)]"), EliminateGuards("i"), "decides none"),
    "eliminate a remainder that turns": (nest("d[i] = a[0, (i + 1) % 6]"), EliminateGuards("i"), "decides none"),
    "eliminate a test that overflows": (
        nest("d[i] = i + 9223372036854775805 > 0"),
        EliminateGuards("i"),
        "decides none",
    ),
    "fetch ahead without lanes": (nest(COPY), Prefetch("i", "d", 8), "not a vector loop"),
    "stream an update": (nest("d[i // 2] += 1"), NonTemporal("i", "d"), "no such store"),
    "jam a recurrence": (nest("d[i] = d[i - 1]", i="1, 6"), JAM, "same element of d"),
    "jam a private tensor": (nest(HALF_WRITTEN, "c[i, 0] = t[0] + t[2]"), JAM, "its own tensor t"),
}

ROUNDING = {
    "reorder": (nest("z[()] += a[i, j]", j="6"), SWAP),
    "fission": (nest("z[()] += d[i]", "z[()] += a[i, 0]"), CUT),
    "fuse": (nest("z[()] += d[i]") + loop("k", "6", "z[()] += d[k]"), FUSE),
    "factor": (nest("d[0] += a[i, 0]"), FACTOR),
    "lanes": (SUM, LANES),
    "jam": (SUM, JAM),
}


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
@pytest.mark.parametrize("name", LEGAL)
def test_legal_steps_keep_the_answer(name, surrounding):
    body, steps = LEGAL[name]
    program = program_of(body, surrounding)
    assert_same(program, rewritten(program, steps))


@pytest.mark.parametrize("name", [name for name in LEGAL if name.startswith(("threads", "lanes", "jam"))])
def test_legal_kinds_keep_the_answer_when_compiled(name):
    body, steps = LEGAL[name]
    program = program_of(body)
    assert_same(program, rewritten(program, steps), run_scheduled)


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
@pytest.mark.parametrize("name", ILLEGAL)
def test_illegal_steps_are_refused(name, surrounding):
    body, steps, reason = ILLEGAL[name]
    program = program_of(body, surrounding)
    with pytest.raises(ScheduleError) as refusal:
        rewritten(program, steps)
    assert reason in refusal.value.problem


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
@pytest.mark.parametrize("name", ROUNDING)
def test_strict_keeps_the_order_of_a_float_sum(name, surrounding):
    body, step = ROUNDING[name]
    rewritten(program_of(body, surrounding), step)
    with pytest.raises(ScheduleError):
        rewritten(program_of(body, surrounding, strict=True), step)


def test_tightening_keeps_a_fault_in_the_test():
    program = rewritten(program_of(nest("if d[p[i] + 2] > 0 and i < 1: c[i, 0] = 1")), Tighten("i"))
    with pytest.raises(IndexError):
        interpreted(program, *ARGUMENTS.values())


def test_padding_an_empty_loop_is_refused():
    empty = ir.Program("kernel", (), (), (ir.For(ROW, build.ZERO, build.ONE, ()),))
    with pytest.raises(ScheduleError, match="not a sum"):
        ZeroPad("i", 4).apply(empty)


def test_strict_may_reorder_an_integer_sum():
    program = program_of(nest("big[1] += i * j", j="6"), strict=True)
    assert_same(program, rewritten(program, SWAP))


def test_a_step_is_refused_when_isl_runs_out_of_work(monkeypatch):
    body, step = LEGAL["threads on odd and even elements"]
    program = program_of(body)
    monkeypatch.setattr(solver, "WORK_LIMIT", 10)
    with pytest.raises(ScheduleError, match="different iterations"):
        step.apply(program)


def test_split_keeps_the_remainder_of_a_multiple_that_wraps():
    wraps_to_two = (2**64 + 2) // 3
    body = f"big[1] = {wraps_to_two}\n" + nest("z[()] += 1", i="max(min(3 * big[1], 9), 0)")
    program = program_of(body)
    assert_same(program, rewritten(program, replace(SPLIT, factor=3)))


@pytest.mark.parametrize("as_size", [True, False])
def test_a_buffer_may_be_sized_by_a_size_but_not_by_a_scalar(as_size):
    n, total = ir.Var("n"), ir.Buffer("d", INT64)
    body = (ir.For(ir.Var("i"), build.ZERO, n, (ir.Update(total, (), build.ONE, "add"),)),)
    steps = [replace(PARTS, axes=()), Expand("i", "parts")]
    if as_size:
        rewritten(ir.Program("kernel", (total,), (), body, sizes=((n, 8),)), steps)
    else:
        with pytest.raises(ScheduleError, match="no known limit"):
            rewritten(ir.Program("kernel", (total,), (), body, scalars=(n,)), steps)
