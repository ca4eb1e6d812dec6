"""A transposed convolution is planned as an ordinary one, however it is written, and keeps its answer."""

from textwrap import dedent, indent

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.analysis.scatters import as_congruence
from hybrid.errors import ScheduleError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, variables
from hybrid.planning.cpu import planner as cpu
from hybrid.planning.gpu import planner as gpu
from hybrid.transforms.rewrites import Stage
from hybrid.transforms.rewrites.reindexing import Gather, Stride
from tests.planning.test_planner import AVX512
from tests.support.scheduling import by_interpreter, prepared
from tests.support.stages import TINY, TINY_GPU, canonical, interpreted, run_planned, translated
from tests.transforms.test_rewrites import SURROUNDINGS, assert_same, nest, program_of, rewritten

HEAD = """def f(x, w):
    (C, L), (_, O, K) = x.shape, w.shape
    y = output_tensor((O, {length}), x.dtype)
"""
SPELLINGS = {  # each with the length of its result
    "scatter": (
        "2 * L",
        """
        for o, c, i, a in grid((O, C, L, K)):
            if 0 <= 2 * i + a - 1 < 2 * L:
                y[o, 2 * i + a - 1] += x[c, i] * w[c, o, a]""",
    ),
    "gather": (
        "2 * L + 1",
        """
        for o, p, c, a in grid((*y.shape, C, K)):
            if (p + 1 - a) % 2 == 0 and 0 <= (p + 1 - a) // 2 < L:
                y[o, p] += x[c, (p + 1 - a) // 2] * w[c, o, a]""",
    ),
    "taps outside": (
        "3 * L",
        """
        for a, c, o, p in grid((K, C, *y.shape)):
            if (p - a) % 3 == 0 and 0 <= (p - a) // 3 < L:
                y[o, p] += x[c, (p - a) // 3] * w[c, o, a]""",
    ),
    "slices": (
        "3 * L + K",
        """
        for o in range(O):
            y[o] = o
            for c, i in grid((C, L)):
                y[o, 3 * i : 3 * i + K] += x[c, i] * w[c, o]""",
    ),
    "dilated": (
        "4 * L + 6 * K",
        """
        for o, c, i, a in grid((O, C, L, K)):
            y[o, 4 * i + 6 * a] += x[c, i] * w[c, o, a]""",
    ),
    "summed first": (
        "2 * L + K",
        """
        for o, i, a in grid((O, L, K)):
            total = x[0, 0] * 0
            for c in range(C):
                total += x[c, i] * w[c, o, a]
            y[o, 2 * i + a] += total""",
    ),
    "side by side": (
        "2 * L",
        """
        for c, o, i, a in grid((C, O, L, 2)):
            y[o, 2 * i + a] += x[c, i] * w[c, o, a]""",
    ),
}


def source(name):
    length, body = SPELLINGS[name]
    return HEAD.format(length=length) + indent(dedent(body), "    ") + "\n    return y\n"


def operands(channels, length, outputs, taps):
    """An infinite weight would show a term that was padded with zero."""
    generator = np.random.default_rng(0)
    x, w = (
        generator.integers(1, 5, shape).astype("float32") for shape in ((channels, length), (channels, outputs, taps))
    )
    w[0, 0, -1] = np.inf
    return x, w


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gets_a_register_tile_whose_terms_test_no_remainder(name):
    program = cpu.plan(canonical(source(name), *operands(64, 96, 64, 5)), AVX512).program
    tiles = [loop for loop in find(program.body, ir.For) if loop.kind is ir.LoopKind.JAM and find(loop, ir.Update)]
    products = [update for update in find(tiles, ir.Update) if isinstance(update.value, ir.Op)]
    assert products and not any(update.indices for update in products)
    terms = {
        loop.var for lanes in find(tiles, ir.For) if lanes.kind is ir.LoopKind.VECTOR for loop in loops_in(lanes.body)
    }
    assert terms and not terms & variables([test for test in find(tiles, ir.Op) if as_congruence(test)])


@pytest.mark.parametrize("symbolic", [False, True], ids=["constant", "run-time sizes"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_both_planners_keep_the_answer(name, symbolic):
    arrays = operands(2, 7, 3, 5)
    program = prepared(source(name), arrays, strict=False, symbolic=symbolic)
    for planned in (cpu.plan(program, TINY), gpu.plan(program, TINY_GPU)):
        assert_array_equal(by_interpreter(planned.program, list(arrays)), by_interpreter(program, list(arrays)))


def test_crowded_planes_and_results_with_phases_are_turned():
    def turned(length):
        steps = cpu.plan(canonical(source("scatter"), *operands(64, length, 64, 4)), AVX512).steps
        return {step.buffer for step in steps if isinstance(step, Stage) and step.axes == (1, 0)}

    assert turned(1024) == {"x", "y"} and turned(1001) == {"y"}


def test_compiled_phases_keep_the_answer():
    arrays = operands(5, 16, 9, 4)
    program = translated(source("scatter"), *arrays)
    assert_array_equal(run_planned(program, TINY, *arrays)[0], interpreted(program, *arrays)[0])


GATHER, ODD = Gather("i", 2, (0,)), Stride("i", 2, build.ONE)
SKEWED = Stride("i", 2, linear.add(ir.Var("j")))
LEGAL = [
    (nest("d[i + j] += a[i, j]", i="4", j="3"), GATHER),
    (nest("d[2 * i + j] = max(d[2 * i + j], a[i, j])", i="2", j="4"), GATHER),
    (nest("if i % 2 == 1: d[i] = d[i - 1] * 2 + d[i // 2]"), ODD),
    (nest("if (i - j) % 2 == 0: d[j] += a[i, j]", j="6"), SKEWED),
]
ILLEGAL = [
    (nest("d[i + j] = a[i, j]", i="4", j="3"), GATHER, "more than accumulate"),
    (nest("d[i + j] += d[i]", i="4", j="3"), GATHER, "more than accumulate"),
    (nest("d[i + j] += a[p[i], j]", i="4", j="3"), GATHER, "can fault"),
    (nest("c[i + j, i // 2] += a[i, j]", i="4", j="3"), GATHER, "does not tell"),
    (nest("if i % 2 == 1: d[i] = 1", "c[i, 0] = 2"), ODD, "have work too"),
    (nest("if (i - j) % 2 == 0: z[()] = z[()] * 2 + a[i, j]", j="6"), SKEWED, "write and use|share"),
]


@pytest.mark.parametrize(("body", "step"), LEGAL, ids=range(len(LEGAL)))
def test_legal_steps_keep_the_answer(body, step):
    program = program_of(body)
    assert_same(program, rewritten(program, step))


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
@pytest.mark.parametrize(("body", "step", "reason"), ILLEGAL, ids=range(len(ILLEGAL)))
def test_illegal_steps_are_refused(body, step, reason, surrounding):
    with pytest.raises(ScheduleError, match=reason):
        step.apply(program_of(body, surrounding))


def test_strict_keeps_a_scatter():
    with pytest.raises(ScheduleError, match="strict"):
        GATHER.apply(program_of(LEGAL[0][0], strict=True))
