"""Splits a sum over packed or quantised weights at their words and groups, so that every index takes even steps.

    for k in range(4096):                           for g in range(32):
        q = w[n, k // 2] >> 4 * (k % 2) & 15            for p in range(2):
        y += x[k] * (q * scale[n, k // 128])                for b in range(64):
                                                                q = w[n, 64 * g + b] >> 4 * p & 15
                                                                y += x[128 * g + 2 * b + p] * (q * scale[n, g])

The loop along the weights goes innermost, where whole vectors of them are decoded at once.
"""

import math

from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, variables
from hybrid.planning.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Simplify


def split_packed_terms(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    for stmt, path in statement_paths((schedule.loop(name),)):
        if isinstance(stmt, ir.Update) and len(loops := loops_on(path)) > 1:
            free = [at for at, loop in enumerate(loops) if at == 0 or _is_free(loop, stmt)]
            terms = loops[free[-1] + 1 :]
            if terms and band(terms[0])[-1].body == (stmt,) and any(_divisors(costs, loop) for loop in terms):
                with schedule.attempt():
                    _split(schedule, costs, terms[0].name)


def _is_free(loop: ir.For, update: ir.Update) -> bool:
    return loop.var in variables(update.indices) or ir.Allocate(update.buffer) in loop.body


def _divisors(costs: CpuCosts, loop: ir.For) -> list[int]:
    """The constants that its variable is divided by, along the rows of a tensor."""
    columns = [load.indices[-1] for load in find(loop, ir.Load) if load.indices]
    quotients = (op.args for op in find(columns, ir.Op) if op.name == "floordiv")
    found = (int(by.value) for value, by in quotients if value == loop.var and isinstance(by, ir.Const))
    return [divisor for divisor in found if 1 < divisor < costs.trips(loop) and loop.start == build.ZERO]


def _split(schedule: Schedule, costs: CpuCosts, first: str) -> None:
    while loop := next((each for each in schedule.band(first) if _divisors(costs, each)), None):
        whole = math.lcm(*_divisors(costs, loop))
        if schedule.find(loop.name)[1].ranges.tails(loop, whole) != set():
            if loop.name != first or whole > costs.trips(loop):
                give_up("its terms make no whole groups")
            schedule.cut(first, linear.mul(build.op("floordiv", loop.stop, ir.Const(whole)), whole))
        groups, _ = schedule.split(loop.name, min(_divisors(costs, loop)), "group")
        schedule.apply(Simplify(groups))
        first = groups if loop.name == first else first
    loops = loops_in((schedule.loop(first),))
    weights = weights_of(costs, loops[-1].body)
    along = [loop.name for loop in loops if costs.stride(weights, loop.var) == 1]
    if not along:
        give_up("no loop goes along the weights")
    schedule.reorder([*(loop.name for loop in loops if loop.name != along[-1]), along[-1]])


def weights_of(costs: CpuCosts, body: ir.Block) -> ir.Load:
    """The load of the largest tensor."""
    return max(find(body, ir.Load), key=lambda load: costs.bytes(load.buffer))
