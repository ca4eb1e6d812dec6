"""Contractions that are no plain rectangle of floats still get a register tile, and give the plain-Python answer."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables.core import min_plus
from benchmarks.tables.further_kernels import conv_padded, int8_product, nearest_centre, syrk
from hybrid import allocate, output_tensor
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.rewrites import GroupTerms, Pack, Stage
from tests.planning.test_planner import AVX512, blank, register_tiles, steps, whole_numbers
from tests.support.stages import TINY, canonical, run_planned, translated


def causal(q, k, v):
    y = output_tensor(q.shape, q.dtype)
    for i in range(q.shape[0]):
        score = allocate((k.shape[0],), q.dtype)
        for j in range(i + 1):
            for d in range(q.shape[1]):
                score[j] += q[i, d] * k[j, d]
        for j in range(i + 1):
            for d in range(q.shape[1]):
                y[i, d] += abs(score[j]) * v[j, d]
    return y


def two_sums(x, h, w, u):
    y = output_tensor((x.shape[0], w.shape[1]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(w.shape[1]):
            total = 0.0
            for k in range(x.shape[1]):
                total += x[i, k] * w[k, j]
            for k in range(h.shape[1]):
                total += h[i, k] * u[k, j]
            y[i, j] = max(total, 0)
    return y


def over_time(start, w):
    h = output_tensor((3, *start.shape), start.dtype)
    for t in range(2):
        for i in range(start.shape[0]):
            for j in range(w.shape[1]):
                for k in range(w.shape[0]):
                    h[t + 1, i, j] += (h[t, i, k] + start[i, k]) * w[k, j]
    return h


def grouped(x, w):
    y = output_tensor((w.shape[0], x.shape[2]), x.dtype)
    for f in range(w.shape[0]):
        for t in range(x.shape[2]):
            for c in range(w.shape[1]):
                y[f, t] += x[f // (w.shape[0] // x.shape[0]), c, t] * w[f, c]
    return y


def by_length(x, w, lengths):
    y = output_tensor((x.shape[0], x.shape[1], w.shape[2]), x.dtype)
    for n in range(x.shape[0]):
        for t in range(lengths[n, 0]):
            for j in range(w.shape[2]):
                for k in range(x.shape[2]):
                    y[n, t, j] += x[n, t, k] * w[lengths[n, 1], k, j]
    return y


def linear(x, w):
    y = output_tensor((x.shape[0], w.shape[0]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(w.shape[0]):
            for k in range(x.shape[1]):
                y[i, j] += x[i, k] * w[j, k]
    return y


def rescaled(q, k, v):
    y = output_tensor(q.shape, q.dtype)
    for i in range(q.shape[0]):
        last, steps = 0.0, 0
        for j in range(k.shape[0]):
            score = 0.0
            for d in range(q.shape[1]):
                score += q[i, d] * k[j, d]
            sign = -1 if score > last else 1
            last = score
            for d in range(q.shape[1]):
                y[i, d] = y[i, d] * np.float32(sign) + score * v[j, d]
            steps += sign
        y[i, 0] += steps
    return y


def against_lengths(a, b):
    y = output_tensor((a.shape[0], b.shape[0]), a.dtype)
    for i in range(a.shape[0]):
        for j in range(b.shape[0]):
            ab, aa, bb, total = 0.0, 0.0, 0.0, 0.0
            for k in range(a.shape[1]):
                total += a[i, k]
            centre = total / 4
            for k in range(a.shape[1]):
                ab += (a[i, k] - centre) * b[j, k]
                aa += (a[i, k] - centre) ** 2
                bb += b[j, k] * b[j, k]
            y[i, j] = aa - 2 * ab + bb
    return y


def by_formula(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            for k in range(x.shape[1]):
                y[i, j] += x[i, k] * np.float32(np.round(3 * math.cos(j * k)))
    return y


# Each kernel's large shapes, how many of its nests get tiles there, and its small shapes.
KINDS = {
    syrk: ([(900, 700)], 1, [(21, 9)]),
    conv_padded: ([(2, 48, 50, 50), (56, 48, 3, 3)], 1, [(1, 3, 3, 9), (9, 3, 3, 3)]),
    causal: ([(500, 64)] * 3, 2, [(26, 9)] * 3),
    two_sums: ([(90, 200), (90, 300), (200, 400), (300, 400)], 2, [(7, 16), (7, 17), (16, 9), (17, 9)]),
    over_time: ([(90, 200), (200, 200)], 1, [(7, 9), (9, 9)]),
    grouped: ([(4, 90, 500), (128, 90)], 1, [(2, 9, 11), (12, 9)]),
    rescaled: ([(500, 64)] * 3, 2, [(26, 9)] * 3),
    against_lengths: ([(300, 200), (400, 200)], 1, [(9, 7), (11, 7)]),
    by_formula: ([(500, 300)], 1, [(9, 11)]),
    nearest_centre: ([(5000, 24), (60, 24)], 1, [(37, 7), (9, 7)]),
}


@pytest.mark.parametrize("function", KINDS, ids=lambda function: function.__name__)
def test_each_kind_gets_its_tiles_and_keeps_its_answer(function):
    large, count, small = KINDS[function]
    tiles = register_tiles(function, *(blank(*shape) for shape in large))
    assert len([rows for rows, lanes in tiles if rows * lanes >= 256]) == count
    arrays = [whole_numbers(*shape) for shape in small]
    expected = hybrid.kernel(function).interpret(*arrays)
    assert_array_equal(run_planned(translated(function, *arrays), TINY, *arrays)[0], expected)


def test_an_infinite_weight_does_not_meet_the_padding():
    x, w = abs(whole_numbers(1, 8, 12, 14)) + 1, whole_numbers(32, 8, 3, 3)
    w[:, 0, 0, 0] = math.inf
    assert register_tiles(conv_padded, x, w)
    y = hybrid.kernel(conv_padded)(x, w)
    assert np.isfinite(y[:, :, 0]).all() and np.isfinite(y[..., 0]).all() and np.isposinf(y[:, :, 1:, 1:]).all()


def test_a_window_may_be_as_wide_as_any_integer():
    def windowed(x, w, behind, ahead):
        y = output_tensor((x.shape[0], w.shape[1]), x.dtype)
        for i in range(x.shape[0]):
            for j in range(w.shape[1]):
                for k in range(x.shape[1]):
                    if behind < k - i <= ahead:
                        y[i, j] += x[i, k] * w[k, j]
        return y

    x, w, kernel = whole_numbers(36, 32), whole_numbers(32, 48), hybrid.kernel(windowed)
    distance = np.arange(32) - np.arange(36)[:, None]
    for dtype in (np.int32, np.int64):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        for behind, ahead in itertools.product([least, -36, -35, -4, most], [least, 3, 30, 31, most]):
            expected = (x * ((behind < distance) & (distance <= ahead))) @ w
            assert_array_equal(kernel(x, w, dtype(behind), dtype(ahead)), expected)


def test_a_length_from_data_is_checked_once_and_still_faults():
    x, w, kernel = whole_numbers(2, 40, 30), whole_numbers(3, 30, 70), hybrid.kernel(by_length)
    lengths = np.array([[40, -1], [7, 0]])
    assert register_tiles(by_length, x, w, lengths)
    assert_array_equal(kernel(x, w, lengths), (x @ w[lengths[:, 1]]) * (np.arange(40) < lengths[:, :1])[..., None])
    assert not kernel(x, w, np.array([[0, 3], [-5, 3]])).any()
    for wrong, message in (([41, 0], "40"), ([1, 3], "3")):
        with pytest.raises(IndexError, match=message):
            kernel(x, w, np.array([[5, 0], wrong]))


@pytest.mark.parametrize(
    ("dtypes", "terms"), [(("int8", "int8"), 64), (("uint8", "uint8"), 67), (("int16", "int8"), 64)]
)
def test_small_integers_are_exact_at_their_limits(dtypes, terms):
    generator, shapes = np.random.default_rng(0), [(30, terms), (terms, 40)]
    a, b = (
        generator.choice([np.iinfo(d).min, np.iinfo(d).max, 3], s).astype(d)
        for d, s in zip(dtypes, shapes, strict=True)
    )
    machine = replace(AVX512, dot_products=("dot_bytes", "dot_halves"))
    sizes = [step.size for step in steps(int8_product, a, b, machine=machine) if isinstance(step, GroupTerms)]
    assert sizes == [4 // a.itemsize]
    assert_array_equal(run_planned(translated(int8_product, a, b), machine, a, b)[0], a.astype("int32") @ b)


def test_a_screened_minimum_still_keeps_nan():
    a, b, kernel = whole_numbers(200, 150), whole_numbers(150, 190), hybrid.kernel(min_plus)
    assert "lesser" in {update.op for update in find(plan(canonical(min_plus, a, b), AVX512).program.body, ir.Update)}
    for first, second in [(0, 0), (math.inf, math.inf), (math.nan, 0), (0, math.nan), (math.inf, -math.inf)]:
        a[199, 7], b[7, 189] = first, second
        with np.errstate(invalid="ignore"):
            assert_array_equal(kernel(a, b), (a[:, :, None] + b).min(1))


def test_few_rows_put_the_terms_in_the_lanes():
    assert not any(isinstance(step, Pack) for step in steps(linear, blank(5, 2000), blank(900, 2000)))
    x, w = whole_numbers(5, 211), whole_numbers(37, 211)
    assert_array_equal(hybrid.kernel(linear)(x, w), x @ w.T)


def test_few_results_share_out_their_terms():
    x, w = whole_numbers(40, 9000), whole_numbers(9000, 48)
    assert any(
        isinstance(step, Stage) and step.partial
        for step in steps(int8_product, *(each.astype("int32") for each in (x, w)))
    )
    assert_array_equal(hybrid.kernel(int8_product)(x.astype("int32"), w.astype("int32")), x @ w)


def test_a_tile_has_tails_of_any_length_at_run_time():
    kernel, w = hybrid.kernel(int8_product), whole_numbers(70, 200, dtype="int32")
    for columns in (130, 131, 128, 129, 160, 161, 191):
        x, part = whole_numbers(50, 70, dtype="int32"), w[:, :columns].copy()
        assert_array_equal(kernel(x, part), x @ part)
