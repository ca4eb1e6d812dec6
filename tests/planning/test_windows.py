"""Overlapping windows share their partial results, however their edges are written, and keep their answers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.analysis.places import loops_on, statement_paths
from hybrid.errors import ScheduleError
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.planning.costs import Costs
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.rewrites.windows import ShareWindows
from tests.planning.test_planner import AVX512
from tests.support.scheduling import by_interpreter, prepared
from tests.support.stages import TINY, canonical, interpreted, run_planned, translated
from tests.transforms.test_rewrites import SURROUNDINGS, assert_same, loop, nest, program_of, rewritten

HEAD = "def f(x):\n h, w = x.shape\n y = np.zeros((h, w), x.dtype)\n"
EACH = " for i, j in grid((h, w)):\n"
TAPS = "  for a in range(-{r}, {r} + 1):\n   for b in range(-{r}, {r} + 1):\n"
FILTERS = {
    "guarded": EACH + TAPS + "    if 0 <= i + a < h and 0 <= j + b < w: y[i, j] = max(y[i, j], x[i + a, j + b])",
    "clamped": EACH + TAPS + "    y[i, j] += x[min(max(i + a, 0), h - 1), min(max(j + b, 0), w - 1)]",
    "sliced": EACH + "  y[i, j] = x[max(i - {r}, 0) : i + {r} + 1, max(j - {r}, 0) : j + {r} + 1].min()",
    "shifted": " for a, b in grid((2 * {r}, 2 * {r})):\n"
    "  y[: h - 2 * {r}, : w - 2 * {r}] += x[a : a + h - 2 * {r}, b : b + w - 2 * {r}]",
    "along rows": EACH + "  for b in range({r} * {r} * 4 + 1):\n   if j + b < w: y[i, j] += x[i, j + b]",
}


def source(name, radius):
    return HEAD + FILTERS[name].format(r=radius) + "\n return y\n"


def image(*shape):
    """A sum that slid by subtracting would never get over the infinity."""
    x = np.random.default_rng(0).integers(-9, 10, shape).astype("float32")
    x[0, 1], x[-1, -1] = np.inf, np.nan
    return x


def terms(schedule):
    trips = Costs(schedule, AVX512).trips
    paths = statement_paths(schedule.program.body)
    return sum(trips(*loops_on(path)) for stmt, path in paths if isinstance(stmt, ir.Update))


@pytest.mark.parametrize("name", FILTERS)
def test_a_window_of_two_hundred_takes_a_few_dozen_terms(name):
    x = image(1024, 2048)
    assert terms(plan(canonical(source(name, 7), x), AVX512)) < 40 * x.size


@pytest.mark.parametrize("name", FILTERS)
def test_shared_windows_keep_the_answer(name):
    x = image(2, 150) if name == "along rows" else image(12, 13)
    program = prepared(source(name, 3 if name in ("shifted", "along rows") else 2), [x], False, name == "clamped")
    planned = plan(program, TINY)
    assert any(isinstance(step, ShareWindows) for step in planned.steps)
    assert_array_equal(by_interpreter(planned.program, [x]), by_interpreter(program, [x]))


def test_compiled_windows_keep_the_answer():
    x = image(11, 21)
    program = translated(source("guarded", 2), x)
    assert_array_equal(run_planned(program, TINY, x)[0], interpreted(program, x)[0])


SHARE = ShareWindows("i", "k", linear.add(ir.Var("i"), ir.Var("k")), "rows")


def window(term):
    return nest(loop("k", "3", term), i="4", j="6")


def test_a_legal_window_keeps_the_answer():
    program = program_of(window("c[i, j] += a[i + k, j] * d[j]"))
    assert_same(program, rewritten(program, SHARE))
    with pytest.raises(ScheduleError, match="strict"):
        SHARE.apply(program_of(window("c[i, j] = max(c[i, j], a[i + k, j])"), strict=True))


@pytest.mark.parametrize("surrounding", SURROUNDINGS)
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (window("c[i, j] += a[i + k, j] * d[k]"), "that index alone"),
        (window("c[i, j] = c[i, j] * 2 + a[i + k, j]"), "more than accumulate"),
        (nest("s = d[i]", loop("k", "3", "s += a[i + k, j]"), "a[i + 1, j] = s", i="4", j="6"), "terms change"),
    ],
    ids=["weights", "ordered", "in place"],
)
def test_illegal_windows_are_refused(body, reason, surrounding):
    with pytest.raises(ScheduleError, match=reason):
        SHARE.apply(program_of(body, surrounding))
