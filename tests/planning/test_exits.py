"""Array code that iterates under a mask runs in vector lanes, each of which leaves in its own time."""

import numpy as np
import pytest

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, written
from hybrid.planning.cpu.planner import plan
from tests.planning.test_planner import AVX512
from tests.support.agreement import agreed
from tests.support.stages import canonical


def square_roots(a):
    x, steps = np.ones_like(a), np.zeros(len(a), np.int64)
    for _ in range(40):
        active = np.abs(x * x - a) > 1e-9
        x = np.where(active, 0.5 * (x + a / x), x)
        steps += active
    return x, steps


def halvings(a):
    steps = np.zeros(len(a), np.int64)
    for i in range(len(a)):
        rest = a[i]
        while 1 < rest < np.inf:
            rest /= 2
            steps[i] += 1
    return steps


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", [square_roots, halvings])
def test_each_lane_keeps_its_state_in_registers_until_it_leaves(function):
    program = plan(canonical(function, np.empty(5000)), AVX512).program
    (lanes,) = [loop for loop in loops_in(program.body) if loop.kind is ir.LoopKind.VECTOR and find(loop, ir.Break)]
    repeated = [stmt for stmt in lanes.body if isinstance(stmt, ir.For | ir.While)]
    assert not any(buffer.shape for buffer in written(repeated))
    agreed(function, np.array([np.nan, np.inf, -2, 0, *np.geomspace(0.1, 1e9, 33)]), compiled=True)
