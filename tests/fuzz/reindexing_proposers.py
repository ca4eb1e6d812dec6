"""Scatters of windows, and gathers under tests of remainders."""

import numpy as np

from hybrid.analysis.places import band
from hybrid.analysis.scatters import as_congruence
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find
from hybrid.transforms.rewrites.reindexing import Gather, Stride
from tests.fuzz.schedule_proposers import Proposer
from tests.support import schedule_programs as programs
from tests.support.schedule_programs import Sample

HEAD = "def fuzzed(x, w):\n    y = np.full((2, {length}), -0.0 if x[0, 0] else 3, x.dtype)\n"
UPDATES = (
    *["y[c, {p}] += x[c, {i}] * w[a]"] * 4,
    "y[0, {p}] += x[c, {i}] * w[a]",
    "y[c, {p}] = max(y[c, {p}], x[c, {i}] + w[a])",
    "y[c, {p}] = y[c, {p}] * 2 % 7 + x[c, {i}]",
    "y[c, {p}] += y[c, 0] % 3 + w[a]",
    "v = x[c, {i}] - a; y[c, {p}] += v; y[c, max({p} - 1, 0)] -= v * w[a]",
    "v = x[c, {i}] - a; y[c, {p}] += v; y[1 - c, {p}] -= v",
    "y[c, {p}] += x[c, {i}]; w[a] += 1",
    "y[(c + a) % 2, {p}] += x[c, {i}]",
)


def _sample(draw, length, loops, lines):
    generator = np.random.default_rng(draw.randrange(2**32))
    x, w = (
        generator.integers(-3, 4, shape).astype("float32") for shape in ((2, draw.randint(2, 5)), draw.randint(2, 5))
    )
    loops = [*loops, "for c in range(2):", f"for a in range({draw.choice(['', '', '1, '])}len(w)):"]
    if draw.random() < 0.15:
        loops[-1] = "for a in range(min(c + 2, len(w))):"
    elif draw.random() < 0.5:
        draw.shuffle(loops)
    body = [f"{'    ' * depth}{line}" for depth, line in enumerate([*loops, *lines], 1)]
    return Sample(HEAD.format(length=length) + "\n".join([*body, "    return y\n"]), [x, w], draw.random() < 0.1)


def scatters(draw):
    length, (step, dilation) = draw.randint(3, 14), (draw.choice([1, 1, 2, 2, 3, -1]) for _ in range(2))
    index = f"({step} * i + {dilation} * a + {draw.randint(-2, 3)})"
    lines = [f"if 0 <= {index} < {length}:", draw.choice(UPDATES).format(p=index, i="i")]
    return _sample(draw, length, ["for i in range(x.shape[1]):"], lines)


def gathers(draw):
    length, step = draw.randint(3, 14), draw.choice([2, 2, 3, 4])
    value = f"(p + {draw.choice([-1, -1, -1, 1, -2, -3])} * a + {draw.randint(-1, 2)})"
    test = draw.choice([f"{value} % {step} == 0"] * 3 + [f"{value} % {step} == 1", f"{value} & 1 == 0", "True"])
    source = f"({value} // {step})"
    element = draw.choice(["p", "p", f"min({source}, {length - 1})"])
    lines = [f"if {test} and 0 <= {source} < x.shape[1]:", draw.choice(UPDATES).format(p=element, i=source)]
    return _sample(draw, length, [f"for p in range({length}):"], lines)


def gather(site):
    return Gather(
        site.name, site.pick([len(band(site.loop))] * 3 + [1, 2]), site.pick([(1,)] * 4 + [(0,), (0, 1), (2,)])
    )


def stride(site):
    tests = [test for test in map(as_congruence, find(site.loop, ir.Op)) if test]
    solutions = [solution for test in tests if (solution := test.solved(site.loop.var))]
    step, offset = site.pick(solutions * 3 + [(1, site.index()), (site.factor(), site.index())])
    offset = site.pick([offset, offset, build.op("mod", offset, ir.Const(max(step, 1))), linear.add(offset, 1)])
    return Stride(site.name, step, offset)


PROPOSERS = {
    Gather: Proposer(gather, (scatters,)),
    Stride: Proposer(stride, (gathers, gathers, programs.ragged)),
}
