"""How to propose the rewrites that bring products to light, and programs whose rows look their operands up."""

import numpy as np

from hybrid.analysis.places import band
from hybrid.ir import linear
from hybrid.ir.dtypes import DType
from hybrid.ir.traversal import accesses, touched
from hybrid.transforms.rewrites import Shift
from hybrid.transforms.rewrites.dot_products import PairTerms
from hybrid.transforms.rewrites.sorting import Sort
from tests.fuzz.schedule_proposers import Proposer
from tests.fuzz.test_contraction_fuzz import indented
from tests.support.schedule_programs import Sample

# Bodies for a loop over n and s. Some are one change away from keeping their order.
BODIES = (
    "y[n] += x[n] @ w[e[n, s]]",
    "y[n] += x[n, s] * (w[e[n, s]] @ x[n]) - w[e[n, s], s]",
    "y[n] = x[n] @ w[e[n, s]]",
    "y[n] += y[n - 1] @ w[e[n, s]] % 3",
    "y[p[n]] += x[p[n - s]] @ w[e[n, s]]",
    "y[n] += x[n] @ w[e[n, s]] + x[n] @ w[e[n, 0]] + e[n, s]",
    "g = e[n, s]\ny[n] += x[n] @ w[g] + g\nd[g] += np.outer(x[n], x[n])",
    "if e[n, s] >= 0:\n    y[n] += x[n] @ w[e[n, s]]",
    "if y[n, 0] < 3:\n    y[n] += x[n] @ w[e[n, s]]",
    "if n > 1:\n    y[n - 2] += x[n] @ w[e[n - 2, s]]",
    "for k in range(p[n] % 3):\n    y[n, k] += w[e[n, s], k, k]",
    "y[n] += x[n] @ w[e[n, s]]\nif x[n, 0] > 0:\n    y[n, 0] += x[p[n] + 1, 0]",
    "y[n] += x[n] @ w[e[n, s]]\ne[n - 1, s] = 0",
    "for j in range(3):\n    for k in range(3):\n        d[e[n, s], k, j] += x[n, k] * x[p[n], j]",
)


def lookups(draw):
    rows = draw.choice(["len(x)", "len(x)", "1, len(x)", "len(x) - 5"])
    lines = [
        "y, d = np.zeros(x.shape, x.dtype), np.zeros(w.shape, x.dtype)",
        f"for n in range({rows}):",
        *indented(
            [f"for s in range({draw.choice([1, 2, 2, 'n % 2 + 1'])}):", *indented(draw.choice(BODIES).split("\n"))]
        ),
        "return y, d",
    ]
    generator, count, groups = np.random.default_rng(draw.randrange(2**32)), draw.choice([4, 7]), draw.choice([1, 2, 5])
    x, w = (generator.integers(-3, 4, shape).astype("float32") for shape in [(count, 3), (groups, 3, 3)])
    w.flat[0] = draw.choice([0, 0, np.inf, np.nan])
    e = generator.integers(-groups, groups + (draw.random() < 0.1), (count, 2), draw.choice(["int32", "int64"]))
    source = "\n".join(["def fuzzed(x, w, e, p):", *indented(lines)])
    return Sample(source, [x, w, e, generator.integers(-count, count, count)], strict=draw.random() < 0.1)


def sort(site):
    axes = [(use.buffer.name, at) for use in accesses(site.loop) for at, i in enumerate(use.indices) if touched(i)]
    depth = site.draw.randint(1, min(3, len(band(site.loop))))
    return Sort(site.name, depth, *site.pick(axes, ("", 0)), site.factor(), site.fresh("sorted"))


def skew(site):
    return Shift(site.name, linear.mul(site.index(), site.pick([1, 1, -1, 2, 2**62])))


def bfloat_products(draw):
    """A row may be so small that its products are subnormal, or be subnormal itself. All sums are exact."""
    terms, factor = (
        draw.choice(["d", "d", "1, d", "min(i, d)"]),
        draw.choice(["b[j, k]", "b[j, k]", "a[j % 2, k]", "k"]),
    )
    lines = [
        "d, c = a.shape[1], np.zeros((len(a), len(b)), np.float32)",
        "for i in range(len(a)):",
        "    for j in range(len(b)):",
        f"        for k in range({terms}):",
        f"            c[i, j] += np.float32(a[i, k]) * np.float32({factor})",
        *draw.choice([[], [], ["    b[0, 0] = a[i, 0] * 0"]]),
        "return c",
    ]
    generator, d = np.random.default_rng(draw.randrange(2**32)), draw.choice([4, 5])
    a, b = (generator.integers(-3, 4, (rows, d)).astype("float32") for rows in (3, 4))
    a[2] *= 2.0 ** draw.choice([0, -56, -64, -130])
    b *= 2.0 ** draw.choice([0, 0, -10, -56, -64])
    b[1, 1] = draw.choice([0, 0, np.inf, np.nan])
    source = "\n".join(["def fuzzed(a, b):", *indented(lines)])
    return Sample(source, [each.astype(DType.BFLOAT16.numpy) for each in (a, b)], strict=draw.random() < 0.1)


def pair_terms(site):
    return PairTerms(site.name, site.fresh("careful"), site.pick(site.inside(), site.name))


PROPOSERS = {
    Sort: Proposer(sort, (lookups,)),
    PairTerms: Proposer(pair_terms, (bfloat_products,)),
    "Shift by an outer loop": Proposer(skew),
}
