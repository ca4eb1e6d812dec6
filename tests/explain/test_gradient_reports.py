"""`explain` on a gradient shows forward, recomputed and adjoint loops apart, each beside the user's lines."""

import re

import numpy as np
import pytest

import hybrid
from hybrid import ops
from hybrid.errors import CompileError, DeviceError
from tests.explain.test_explain import assert_only_text, notes

X, RATE = np.ones((64, 32), "float32"), np.ones(32, "float32")


@hybrid.kernel
def decay(x, target):
    y = output_tensor(x.shape, x.dtype)
    for b in range(x.shape[0]):
        state = 0.0
        for t in range(x.shape[1]):
            state = tanh(target[t] * state + x[b, t])
            y[b, t] = state * state
    return y


def loss(x, target):
    return decay(x, target).sum()


def listing(report, subject):
    return report.partition(f".py: {subject}\n")[2]


def assert_loops_are_apart(report):
    assert notes(listing(report, "recomputed forward loops"), "for t").endswith("write and use state")
    assert notes(listing(report, "adjoint loops"), "for t").endswith("write and use the gradient of state")
    assert_only_text(report, "recomputed forward loops", "adjoint loops")


@pytest.mark.parametrize(("target", "way"), [("cpu", "vectors of"), ("cuda", "threads a block")])
def test_one_kernels_backward_pass(target, way):
    report = hybrid.grad(decay).explain(X, RATE, target=target)
    assert_loops_are_apart(report)
    forward, backward = report.split("\nBackward: decay_backward(")
    assert way in notes(forward, "for b") and way in notes(listing(backward, "adjoint loops"), "for b")
    assert "adjoint loop" in notes(listing(backward, "recomputed forward loops"), "for b")
    assert "def decay_backward" in report.ir and "target_gradient" not in report


def test_a_pullback_explains_the_code_that_it_runs():
    _, pullback = hybrid.vjp(lambda x: decay(decay(x, RATE), RATE), X)
    with hybrid.profile() as explaining:
        report = pullback.explain()
    with hybrid.profile() as running:
        pullback(X)
    assert not explaining.launches and not running.compiles
    assert [each.name for each in running.launches] == ["decay_backward"] * 2
    assert "backward: decay_backward (2 calls)" in report and len(re.findall("^Backward", report, re.M)) == 1


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_graph_with_both_passes(target):
    report = hybrid.jit(ops.value_and_grad(lambda x: loss(x, RATE))).explain(X, target=target)
    assert_loops_are_apart(report)
    assert ("threads a block" in report) == (target == "cuda")


def test_both_passes_in_one_group():
    @hybrid.kernel
    def cubes(x):
        y = output_tensor(x.shape[:1], x.dtype)
        for i in range(len(x)):
            for j in range(x.shape[1]):
                y[i] += x[i, j] ** 3
        return y

    def both(x):
        y, pullback = hybrid.vjp(cubes, x)
        return pullback(y)

    report = hybrid.jit(both).explain(X)
    assert "in 1 group" in report and listing(report, "forward loops") and listing(report, "adjoint loops")


def test_a_result_that_is_no_float_has_no_cotangent():
    peak = hybrid.kernel("def peak(x):\n    return x.max(1), x.argmax(1)")
    assert "Backward: peak_backward(" in hybrid.grad(peak).explain(X)


def test_what_is_not_shown():
    sine = ops.Custom(np.sin, lambda shape: shape, lambda dtype: dtype, "pyfunc", lambda x, out, dout: (dout,))
    assert "has a `bprop`, which is not shown" in hybrid.grad(sine).explain(RATE)
    assert "backward: no kernel" in hybrid.grad(lambda x, target: x).explain(RATE, target=RATE)
    with pytest.raises(DeviceError, match="no target 'gpu'"):
        hybrid.grad(loss).explain(X, RATE, target="gpu")
    with pytest.raises(CompileError, match="while a function is being traced"):
        hybrid.jit(lambda x: hybrid.grad(abs).explain(x))(RATE)
