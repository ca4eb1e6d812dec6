"""Reductions over sliding windows, with every way to treat the edges."""

import numpy as np

from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in
from hybrid.transforms import rewrites as r
from hybrid.transforms.rewrites.windows import ShareWindows
from tests.fuzz.schedule_proposers import Proposer
from tests.support.schedule_programs import Sample

HEAD = """def fuzzed(x, w):
    n, m = x.shape
    y = output_tensor((n, m), x.dtype)
    for i in range({rows}):
        for j in range(m - 1):
            s = x[0, j]
"""
WINDOWS = (  # the taps, a test, and the row
    ("range(3)", "i + a < n", "i + a"),
    ("range(-1, 2)", "0 <= i + a < n", "i + a"),
    ("range(-2, 1)", "True", "min(max(i + a, 0), n - 1)"),
    ("range(3)", "True", "(i + 2 * a) % n"),
    ("range(3)", "2 * i + a < n", "2 * i + a"),
    ("range(3)", "0 <= i - a", "i - a"),
    ("range(max(i - 1, 0), min(i + 2, n))", "True", "a"),
    ("range(min(3, n - i))", "True", "i + a"),
    ("range(3)", "i + a < n and a != 1", "i + a"),
)
TERMS = (
    *("s += {x}", "s = max(s, {x})", "y[i, j] += {x}", "if {x} < s: s = {x}", "v = {x}; s += v; y[i, j] -= v * v"),
    *("s += {x} * w[b]", "s += {x} * w[a % 3]", "s += {x} + i", "s = s * 2 % 5 + {x}", "y[i, j + b] += {x}"),
    *("s += {x} + y[0, j] % 3", "s += {x}; x[0, 0] = 1"),
)


def windows(draw):
    generator = np.random.default_rng(draw.randrange(2**32))
    x, w = (
        generator.integers(-3, 4, shape).astype("float32") for shape in ((draw.randint(2, 6), draw.randint(2, 4)), 3)
    )
    x[draw.randrange(len(x)), -1] = draw.choice([1, 1, np.nan, np.inf])
    taps, test, row = draw.choice(WINDOWS)
    term = draw.choice(TERMS).format(x=f"x[{row}, j + b]")
    lines = (f"for a in {taps}:", "for b in range(2):", f"if {test}:", term)
    body = "".join(f"{'    ' * depth}{line}\n" for depth, line in enumerate(lines, 3))
    tail = f"            {draw.choice(['y[i, j] += s', 'y[i, j] += s', 'if s > 2: break'])}\n    return y\n"
    return Sample(HEAD.format(rows=draw.choice(["n", "n", "1, n - 1"])) + body + tail, [x, w], draw.random() < 0.1)


def share(site):
    taps = site.pick(loops_in(site.loop.body), site.loop)
    indices = [index for load in find(taps, ir.Load) for index in load.indices]
    sums = [linear.add(site.loop.var, linear.mul(taps.var, step)) for step in (1, 1, 2, -1)]
    return ShareWindows(site.name, taps.name, site.pick([*indices, *sums]), site.fresh("rows"))


PROPOSERS = {ShareWindows: Proposer(share, (windows,)), "Shared runs": Proposer(share, (windows,), after=(r.Split,))}
