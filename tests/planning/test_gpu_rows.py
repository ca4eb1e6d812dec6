"""Backward passes, attention and long rows: the plans that they get for an H100, and their answers."""

from dataclasses import replace

import numpy as np
import pytest

import hybrid
from benchmarks.tables import core, planning
from hybrid.planning.gpu.planner import plan
from tests.support.emulator.kernels import Emulated
from tests.support.gpu_planning import H100, for_shapes, launches
from tests.support.simulating import aligned, module_of, simulate
from tests.support.stages import TINY_GPU


def in_arrays(q, k, v):
    scores = q @ k.transpose(0, 2, 1) / 8
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


def masked(q, k, v):
    y = np.empty_like(q)
    for h in range(len(q)):
        for i in range(q.shape[1]):
            scores = np.empty(k.shape[1], q.dtype)
            for j in range(len(scores)):
                scores[j] = np.dot(q[h, i], k[h, j]) if j <= i else -np.inf
            weights = np.exp(scores - scores.max())
            y[h, i] = weights @ v[h] / weights.sum()
    return y


def windowed(q, k, v):
    y = np.empty_like(q)
    for h in range(len(q)):
        for i in range(q.shape[1]):
            first = max(0, i - 150)
            scores = k[h, first : i + 1] @ q[h, i]
            weights = np.exp(scores - scores.max())
            y[h, i] = weights @ v[h, first : i + 1] / weights.sum()
    return y


def gain_gradient(x, seed):
    gradient = np.zeros(x.shape[1], x.dtype)
    for i in range(len(x)):
        scale = x[i].max()
        for j in range(x.shape[1]):
            gradient[j] += seed[i, j] * x[i, j] * scale
    return gradient


def payoffs(steps, strikes):
    total = np.zeros_like(strikes)
    for path in range(len(steps)):
        price = 0.0
        for t in range(steps.shape[1]):
            price = abs(price) - steps[path, t]
        for k in range(len(strikes)):
            total[k] += max(price - strikes[k], 0)
    return total


def decay_gradient(x, rate):
    gradient = np.zeros_like(rate)
    for b in range(len(x)):
        for d in range(x.shape[2]):
            tape, state = np.empty(x.shape[1], x.dtype), 0.0
            for t in range(x.shape[1]):
                tape[t] = state = abs(state - rate[d]) - x[b, t, d]
            for t in range(x.shape[1]):
                gradient[d] += tape[-1 - t] * t
    return gradient


def head_gradient(x):
    gradient = np.zeros(x.shape[1:3], x.dtype)
    for t in range(len(x)):
        for h in range(x.shape[1]):
            scale, total = x[t, h].max(), 0.0
            for c in range(x.shape[2]):
                for p in range(x.shape[3]):
                    gradient[h, c] += x[t, h, c, p] * scale
                    total += x[t, h, c, p]
            gradient[h, 0] += total
    return gradient


def nearest(depth, pixel):
    best, owner = np.full(9, 2, depth.dtype), np.full(9, -1)
    for point in range(len(depth)):
        if depth[point] < best[pixel[point]]:
            best[pixel[point]], owner[pixel[point]] = depth[point], point
    return best, owner


def on_emulator(function, *arrays, gpu=TINY_GPU):
    """The results of the plan's real PTX, and the kinds of step that it took."""
    schedule = plan(for_shapes(function, *((each.dtype.name, each.shape) for each in arrays)), gpu)
    module = module_of(schedule.program)
    results = simulate(schedule.program, module, list(map(aligned, arrays)), machine=Emulated)
    return results, {type(step).__name__ for step in schedule.steps}


@pytest.mark.parametrize(("function", "dtype"), [(in_arrays, "float16"), (masked, "float32"), (windowed, "float16")])
def test_attention_is_one_launch_however_it_is_written(function, dtype):
    (launch,) = launches(for_shapes(function, *[(dtype, (64, 2048, 64))] * 3))
    assert launch.blocks >= 1024 and not launch.host_loops and launch.on_tensor_cores == (dtype == "float16")


def test_attention_on_the_chip_keeps_its_infinities_and_nans():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 35, 8), "float32")
    v[..., 30, 1], k[..., 33, 2], q[..., 4, 3] = np.inf, np.nan, np.inf
    (y,), steps = on_emulator(planning.causal_online, q, k, v)
    assert {"RescaleOnce", "Rematerialise", "Unguard"} <= steps
    np.testing.assert_allclose(y, hybrid.kernel(planning.causal_online).interpret(q, k, v), atol=1e-5)


def test_both_products_of_attention_run_on_the_tensor_cores():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 192, 32)).astype("float16")
    (y,), steps = on_emulator(core.attention, q, k, v, gpu=replace(H100, multiprocessors=2))
    assert "Rematerialise" in steps
    np.testing.assert_allclose(y, in_arrays(*(each.astype(float) for each in (q, k, v))), atol=2e-3)


def test_a_long_softmax_takes_two_passes_wherever_its_rows_start():
    x = 9 * np.random.default_rng(0).standard_normal((6, 2101), "float32")
    x[1, :700], x[2], x[3, 300], x[4, 2100] = -np.inf, -np.inf, np.inf, np.nan
    (y,), steps = on_emulator(core.softmax, x)
    assert {"Rematerialise", "NormaliseInBlocks", "Cut"} <= steps
    with np.errstate(all="ignore"):
        weights = np.exp(x - x.max(1, keepdims=True))
        np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "large", "small"),
    [
        (gain_gradient, [(16384, 4096)] * 2, [(21, 40)] * 2),
        (payoffs, [(1 << 20, 3), (9,)], [(150, 3), (5,)]),
        (decay_gradient, [(64, 1024, 2048), (2048,)], [(5, 20, 6), (6,)]),
        (head_gradient, [(256, 32, 8, 1024)], [(7, 2, 3, 20)]),
    ],
)
def test_sums_that_every_iteration_adds_to_are_taken_in_parts(function, large, small):
    found = launches(for_shapes(function, *large))
    assert not any(each.atomic for each in found) and max(each.blocks * each.threads for each in found) >= 100_000
    arrays = [np.random.default_rng(0).integers(-3, 4, shape).astype("float32") for shape in small]
    np.testing.assert_equal(on_emulator(function, *arrays)[0][0], function(*arrays))


def test_a_depth_buffer_is_filled_by_many_threads():
    rng = np.random.default_rng(0)
    depth, pixel = rng.integers(0, 40, 300).astype("float32"), rng.integers(0, 8, 300)
    results, steps = on_emulator(nearest, depth, pixel)
    assert "LocateEach" in steps
    np.testing.assert_equal(results, list(nearest(depth, pixel)))
