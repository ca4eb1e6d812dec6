"""A loop that runs in lanes and on threads forwards does so backwards, although its iterations then share sums."""

from dataclasses import replace
from inspect import getsource

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hybrid import exp, output_tensor, tanh
from hybrid.driver.pipeline import prepared
from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, find, loops_in, touched
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.autodiff.backward import backward
from hybrid.transforms.rewrites import SetKind
from tests.support import scheduling
from tests.support.differences import Call, check_gradients
from tests.support.stages import TINY, canonical, run_scheduled, translated

MACHINE = replace(TINY, vector_bytes=64, l1_bytes=32 << 10, l2_bytes=256 << 10, threads=2)
RANDOM = np.random.default_rng(0)


def splat(centre, colour, pixels):
    image = output_tensor((len(pixels), 2), colour.dtype)
    for x in range(len(pixels)):
        clear = colour[0, 0] * 0 + 1
        for g in range(len(centre)):
            power = (centre[g] - pixels[x]) ** 2
            alpha = 0.9 * exp(-40 * power)
            if alpha < 0.1:
                continue
            if clear < 0.2:
                break
            for c in range(2):
                image[x, c] += colour[g, c] * alpha * clear
            clear *= 1 - alpha
    return image


def march(density, path):
    seen = output_tensor((len(path),), density.dtype)
    for ray in range(len(path)):
        for step in range(path.shape[1]):
            seen[ray] = tanh(seen[ray] + exp(-density[path[ray, step]]))
            if seen[ray] > 0.9:
                break
    return seen


def forces(place):
    force = output_tensor(place.shape, place.dtype)
    for i in range(len(place)):
        for j in range(len(place)):
            force[i] += tanh(place[j] - place[i])
    return force


CASES = {
    splat: (RANDOM.random(9), RANDOM.random((9, 2)), RANDOM.random(37)),
    march: (RANDOM.random(5), RANDOM.integers(5, size=(37, 6))),
    forces: (RANDOM.random(19),),
}


def kinds_around_atomics(program):
    return {loop.kind for loop in loops_in(program.body) if any(update.atomic for update in find(loop, ir.Update))}


@pytest.mark.parametrize("function", CASES)
def test_rows_that_share_a_gradient_keep_their_lanes_and_threads(function):
    reverse = check_gradients(Call(translated(function, *CASES[function]), CASES[function]))
    planned = plan(prepared(reverse.program), MACHINE).program
    assert {LoopKind.VECTOR, LoopKind.PARALLEL} <= kinds_around_atomics(planned)
    for found, expected in zip(run_scheduled(planned, *reverse.arrays), reverse.outputs(), strict=False):
        assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


def bag(table, ids, weight):
    y = output_tensor((len(ids), table.shape[1]), table.dtype)
    for n in range(len(ids)):
        for k in range(ids.shape[1]):
            y[n] += weight[n, k] * table[ids[n, k]]
    return y


@pytest.mark.parametrize("symbolic", [False, True])
def test_threads_each_fill_and_add_to_their_own_rows_of_a_table(symbolic):
    table, ids, weight = RANDOM.random((23, 16)), RANDOM.integers(-23, 23, size=(7, 3)), RANDOM.random((7, 3))
    forward, seed = scheduling.prepared(getsource(bag), [table, ids, weight], False, symbolic), RANDOM.random((7, 16))
    reverse = backward(forward, forward.inputs[::2], forward.outputs).program
    planned = plan(prepared(reverse), TINY).program
    (blocks,) = (stmt for stmt in planned.body if reverse.outputs[0] in touched(stmt))
    assert blocks.kind is LoopKind.PARALLEL
    assert all(buffer.dtype.is_integer for buffer in allocated(planned.body) if buffer.shape)
    expected = np.zeros_like(table)
    np.add.at(expected, ids, weight[..., None] * seed[:, None])
    found = scheduling.outcome(scheduling.by_compiler, planned, [table, ids, weight, seed])
    assert_allclose(found[0], expected)
    assert_allclose(found[1], (table[ids] * seed[:, None]).sum(-1))


def tally(x, where):
    y = output_tensor((3,), x.dtype)
    for i in range(len(x)):
        if where[i] < 3:
            y[where[i]] += x[i]
        for k in range(2):
            y[k] += x[i]
    return y


def test_long_sums_that_lanes_share_stay_accurate():
    x, where = np.full(300_001, 0.1, "float32"), np.arange(300_001) % 4
    program = SetKind("i", LoopKind.VECTOR, 8, atomic=True).apply(canonical(tally, x, where))
    counts = np.bincount(where)[:3] + len(x) * np.array([1, 1, 0])
    assert_array_equal(run_scheduled(program, x, where)[0], (counts * float(x[0])).astype("float32"))


def test_lanes_share_no_sum_whose_order_is_strict():
    program = canonical(tally, np.ones(9), np.arange(9), strict=True)
    with pytest.raises(ScheduleError, match="element of y"):
        SetKind("i", LoopKind.VECTOR, 8, atomic=True).apply(program)
