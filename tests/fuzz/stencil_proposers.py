"""Stencils that step through time, and proposals for tiling them."""

from dataclasses import replace

import numpy as np

from hybrid.analysis.stencils import Skew, skew_of, sweeps_of
from hybrid.ir import linear
from hybrid.transforms.rewrites.time_tiling import TileInTime
from tests.fuzz.schedule_proposers import Proposer
from tests.support.schedule_programs import Sample

# Statements of one time step. Some reach further than a neighbour, or make a scalar depend on the grid.
SWEEPS = (
    "v[1:-1] = u[:-2] + u[2:] - w[1:-1]",
    "u[1:-1] = v[:-2] - v[2:] + v[1:-1]",
    "u[1:-1] += u[:-2] - 2 * u[2:]",
    "u[2:] -= v[:-2] * c",
    "v[:-1, 1:] += u[1:, :-1] + t",
    "u[:] = v",
    "u, v = v, u",
    "old = u.copy(); u[1:-1] = old[:-2] + old[2:]",
    "u[0] = u[1]; u[-1] = v[-2]",
    "u[:, 0] = v[:, -1]",
    "v[3, 1] += c",
    "v[t] = u[t + 1]",
    "c = c * 3 + 1",
    "if t % 2: v[1:] += u[:-1]",
    "if c % 4 == 1: u[:-2] += v[2:]",
    "for i in range(n): v[i] = u[max(i - 1, 0)] + u[min(i + 2, n - 1)]",
    "for i in range(1, n - 1):\n            for k in range(3): v[i, 0] += u[i + k - 1, 1]",
    "for i in range(t, n - 1): u[i, 0] = v[i + 1, 1]",
)
OBSTACLES = (
    "for i in range(1, n): u[i] += u[i - 1]",
    "for i in range(n - 1): u[i] += u[i + 1]",
    "u[0] = u[-1]",
    "c += u[2, 0]",
    "v[:] = u[::-1]",
    "if u[1, 1] % 2: v[1:] += u[:-1]",
    "for i in range(n):\n            if u[i, 0] % 5 == 0: break\n            v[i, 0] += 1",
)


def time_steps(draw, rows=9, steps=3):
    lines = draw.sample(SWEEPS, draw.randint(1, 4)) + draw.sample(OBSTACLES, draw.choice([0, 0, 0, 1]))
    draw.shuffle(lines)
    head = (
        f"def fuzzed(u, v, w):\n    n = len(u)\n    c = w[0, 0]\n    for t in range({draw.randint(0, 1)}, {steps}):\n"
    )
    generator = np.random.default_rng(draw.randrange(2**32))
    arrays = [generator.integers(-9, 9, (rows, 2), "int32") for _ in range(3)]
    return Sample(head + "".join(f"        {line}\n" for line in lines) + "    return c, u[2, 1]", arrays)


def tile_in_time(site):
    """The skew that the analysis finds, often a little too small. Where it finds none, each sweep's own counter."""
    sweeps = sweeps_of(site.loop) or []
    skew = skew_of(site.schedule.find(site.name)[1], site.loop, sweeps) if sweeps else None
    rows = tuple(getattr(stmt, "var", linear.add(0)) for stmt, _ in sweeps)
    skew = skew or Skew(rows, tuple(range(len(rows))), len(rows))
    if site.chance(0.3):
        skew = replace(skew, period=skew.period - 1)
    if site.chance(0.3):
        skew = replace(skew, lags=tuple(max(0, lag - site.chance()) for lag in skew.lags))
    if site.chance(0.2):
        skew = replace(skew, rows=tuple(linear.add(row, site.draw.randint(-1, 1)) for row in skew.rows))
    return TileInTime(site.name, skew, site.factor(), site.pick([1, 2, 3]), *map(site.fresh, ("phase", "tile", "wave")))


PROPOSERS = {TileInTime: Proposer(tile_in_time, (time_steps,))}
