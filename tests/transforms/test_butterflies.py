"""Butterfly networks get constant strides, and keep their order, their answers and their faults."""

import itertools

import numpy as np
import pytest

import hybrid
from hybrid.dispatch.capacities import interpreted
from hybrid.driver.pipeline import prepared
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find
from hybrid.transforms.passes import butterflies
from tests.support.agreement import assert_same, function_text, translation_of

STAGES = {
    "counted": "for q in range(4): ;; > h = 1 << q",
    "falling": "for q in range(3, -1, -1): ;; > h = 2 ** q",
    "an argument": "for q in range(n): ;; > h = 1 << q",
    "doubled": "h = 1 ;; while h < 9: ;; > STAGE ;; > h *= 2",
    "halved": "h = 8 ;; for q in range(4): ;; > STAGE ;; > h >>= 1",
    "left early": "h = 1 ;; while h < 9: ;; > STAGE ;; > h *= 2 ;; > if y[0] > 40: break",
}
MIX = "a, b = y[i], y[j] ;; >>> y[i], y[j] = 3 * a + b, a - b + i"
PAIRS = {
    "or": f"for i in range(len(y)): ;; >> if i & h == 0: ;; >>> j = i | h ;; >>> {MIX}",
    "xor": f"for i in range(len(y)): ;; >> j = i ^ h ;; >> if j > i: ;; >>> {MIX}",
    "set": f"for i in range(len(y)): ;; >> if h & i: ;; >>> j = i - h ;; >>> {MIX}",
    "controlled": f"for i in range(len(y)): ;; >> if i & 2 and not i & h: ;; >>> j = i ^ h ;; >>> {MIX}",
    "both halves": "for i in range(len(y)): ;; >> y[i] = 2 * y[i ^ h] + (y[i | 4] if i >> 1 & 1 else i)",
    "twiddled": "for s in range(0, len(y), 2 * h): ;; >> for k in range(h): ;; "
    f">>> i, j = s + k, s + k + h ;; >>> y[j] *= x[k * (len(y) // h)] ;; >>> {MIX}",
    "blocks": f"for s in range(0, len(y), 2 * h): ;; >> for i in range(s, s + h): ;; >>> j = i + h ;; >>> {MIX}",
}


def network(stages, pairs):
    loop = STAGES[stages] if "STAGE" in STAGES[stages] else f"{STAGES[stages]} ;; > STAGE"
    return hybrid.kernel(function_text(f"y = x.copy() ;; {loop.replace('STAGE', PAIRS[pairs])} ;; return y", "x, n"))


def outcome(run, *args):
    try:
        return run(*args)
    except IndexError as fault:
        return type(fault)


@pytest.mark.parametrize(("stages", "pairs"), list(itertools.product(STAGES, PAIRS))[::2])
def test_each_spelling_keeps_its_answer(stages, pairs, monkeypatch):
    def unfolded(x, n):
        translation = translation_of(kernel, x, n)
        return interpreted(translation, prepared(translation.program), dict(enumerate([x, n])))[0]

    monkeypatch.setattr(butterflies, "_LEAST_WORK", 0)
    kernel = network(stages, pairs)
    for length, count in [(16, 4), (12, 2), *([(16, 0), (16, 5)] if stages == "an argument" else [])]:
        args = np.arange(length), count
        assert_same(outcome(unfolded, *args), outcome(kernel.interpret, *args))


@pytest.mark.parametrize(("stages", "pairs"), [("counted", "or"), ("doubled", "twiddled"), ("halved", "controlled")])
def test_the_indices_become_affine(stages, pairs):
    def left(length):
        body = prepared(translation_of(network(stages, pairs), np.arange(length), 4).program).body
        return [*find(body, ir.Check), *(op for op in find(body, ir.Op) if op.name in ("or", "xor"))]

    assert left(16) and not left(2**16)


def test_compiled_with_its_gradient():
    def hadamard(x):
        y = x.copy()
        for q in range(13):
            for i in range(len(y)):
                if not i >> q & 1:
                    y[i], y[i + (1 << q)] = y[i] + y[i + (1 << q)], y[i] - y[i + (1 << q)]
        return y

    kernel, (x, seed) = hybrid.kernel(hadamard), np.random.default_rng(0).integers(-9, 9, (2, 2**13)).astype(float)
    found, pullback = hybrid.vjp(kernel, x)
    np.testing.assert_array_equal(found, hadamard(x))
    np.testing.assert_array_equal(pullback(seed)[0], hadamard(seed))  # its matrix is symmetric
