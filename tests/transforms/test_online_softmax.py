"""An online softmax is recognised by what it computes, and keeps the NaNs and infinities of its loop."""

import itertools
import math
import os
import random
from dataclasses import replace

import numpy as np
import pytest

from hybrid.errors import ScheduleError
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, loops_in
from hybrid.ir.verifier import verify
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.autodiff import forward
from hybrid.transforms.autodiff.backward import backward, keeping
from hybrid.transforms.rewrites import softmax as rewrite
from hybrid.transforms.rewrites.softmax import RescaleOnce, rescaling_once
from tests.fuzz.scan_generator import NOT_RESCALINGS, RESCALINGS, softmax
from tests.support.differences import Call, check_gradients
from tests.support.scheduling import by_interpreter, outcome, prepared
from tests.support.stages import HOST, canonical, interpreted, translated
from tests.support.undecorated import undecorated

CASES = max(2, int(os.environ.get("HYBRID_FUZZ_CASES", "0")) // len(RESCALINGS))


def attention(q, k, v):
    out = np.zeros(q.shape, q.dtype)
    for i in range(len(q)):
        m, total, acc = -np.inf, 0.0, np.zeros(v.shape[1], v.dtype)
        for j in range(i + 1):
            s = np.dot(q[i], k[j]) / 3
            top = max(m, s)
            total = total * np.exp(m - top) + np.exp(s - top)
            acc = acc * np.exp(m - top) + np.exp(s - top) * v[j]
            m = top
        out[i] = acc / total + m
    return out


def rewritten(program):
    steps = rescaling_once(program, repairs=True)
    for step in steps:
        program = step.apply(program)
    verify(program)
    assert steps
    return program


@pytest.mark.parametrize("rescaling", RESCALINGS)
def test_each_spelling_gives_what_the_function_gives(rescaling):
    for number in range(CASES):
        sample = softmax(random.Random(f"{rescaling} {number}"), rescaling)
        program = rewritten(prepared(sample.source, sample.arrays, strict=False, symbolic=number % 2))
        found = outcome(by_interpreter, program, sample.arrays)[:2]
        np.testing.assert_equal(found, list(undecorated(sample.source)(*sample.arrays)), sample.source)


@pytest.mark.parametrize("reason", NOT_RESCALINGS)
def test_a_loop_that_only_looks_like_one_is_refused(reason):
    sample = softmax(random.Random(0), NOT_RESCALINGS[reason])
    with pytest.raises(ScheduleError, match="no running maximum"):
        RescaleOnce("j").apply(prepared(sample.source, sample.arrays, strict=False, symbolic=False))


def test_strict_keeps_the_order():
    with pytest.raises(ScheduleError, match="strict"):
        RescaleOnce("j").apply(canonical(attention, *np.ones((3, 4, 2), "float32"), strict=True))


@pytest.mark.parametrize("keys", [(-np.inf, 0, 1), (0, -np.inf, 1), (0, 200, 400), (0, 400, 0), (0, np.inf, 0)])
def test_an_infinity_stays_and_a_nan_is_neither_made_nor_lost(keys):
    q, k, v = np.ones((3, 1), "float32"), np.float32(keys)[:, None], np.float32([[np.inf], [1], [2]])
    with np.errstate(all="ignore"):
        wanted = attention(q, k, v)
    np.testing.assert_equal(interpreted(rewritten(canonical(attention, q, k, v)), q, k, v)[0], wanted)


def test_a_long_one_goes_in_blocks(monkeypatch):
    monkeypatch.setattr(rewrite, "_MOST_KEPT", 4)
    monkeypatch.setattr(rewrite, "_BLOCK", 3)
    arrays = np.random.default_rng(0).normal(size=(3, 8, 2))
    program = rewritten(canonical(attention, *arrays))
    assert max(extent.value for buffer in allocated(program.body) for extent in buffer.shape) == 3
    np.testing.assert_allclose(interpreted(program, *arrays)[0], attention(*arrays))


def test_both_products_have_register_tiles():
    machine = replace(HOST, vector_bytes=32, vector_registers=16)
    program = plan(canonical(attention, *np.ones((3, 256, 64), "float32")), machine).program
    rows = [loop for loop in loops_in(program.body) if loop.kind is LoopKind.JAM]
    assert (
        sum(any(each.kind is LoopKind.VECTOR and loops_in(each.body) for each in loops_in(r.body)) for r in rows) == 2
    )


def test_its_gradient_is_right():
    arrays = list(np.random.default_rng(0).normal(size=(3, 4, 2)))
    check_gradients(Call(translated(attention, *arrays), arrays))


def weighted_sum(q, k, v):
    m, acc = -np.inf, np.zeros(v.shape[1], v.dtype)
    for j in range(len(k)):
        s = np.dot(q[0], k[j]) / 3
        top = max(m, s)
        acc = acc * np.exp(m - top) + np.exp(s - top) * v[j]
        m = top
    return acc[None] + np.zeros_like(q)


@pytest.mark.parametrize("function", [attention, weighted_sum])
def test_its_gradient_is_the_loops_wherever_that_is_finite(function, monkeypatch):
    ones = np.ones((3, 1), "float32")
    program = translated(function, ones, ones, ones)
    ours = backward(program, program.inputs, program.outputs, reuse=False).program
    monkeypatch.setattr(forward, "rescaling_once", lambda program, repairs: [])
    in_order = backward(program, program.inputs, program.outputs, reuse=False).program
    assert ours != in_order
    keys = [(-np.inf, 0, 1), (0, -np.inf, 1), (0, 200, 400), (0, 400, 0), (400, 200, 0), (0, np.inf, 0), (0, 1, 2)]
    for k, v in itertools.product(keys, [(1, 2, 3), (np.inf, 1, 2), (1, np.inf, 2), (1, 2, -np.inf)]):
        arrays = ones, np.float32(k)[:, None], np.float32(v)[:, None], ones
        found, wanted = (np.array(interpreted(each, *arrays)) for each in (ours, in_order))
        finite = np.isfinite(wanted)
        np.testing.assert_allclose(found[finite], wanted[finite], 1e-3, 1e-3, err_msg=f"{k} {v}")
        assert not np.isfinite(found[np.isinf(wanted)]).any()


def test_its_gradient_keeps_no_copy_of_the_sums_for_each_term():
    program = translated(attention, *np.ones((3, 128, 64), "float32"))
    kept = keeping(program, program.inputs)
    reverse = backward(kept, kept.inputs, kept.outputs[:1], residuals=len(kept.outputs) - 1).program
    tensors = [[extent.value for extent in buffer.shape] for buffer in allocated(reverse.body)]
    assert max(map(math.prod, tensors)) <= 128 * 128
    assert not any("_tape" in buffer.name and buffer.name.startswith("acc") for buffer in allocated(reverse.body))
