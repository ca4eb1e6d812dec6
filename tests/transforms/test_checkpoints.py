"""Long recurrences: which are checkpointed, how much they then save, and that their gradients are right."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hybrid
from hybrid.ir.traversal import allocated, loops_in
from hybrid.transforms.autodiff.backward import backward
from tests.support.checkpointing import shorten_stretches
from tests.support.differences import Call, check_gradients


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def call_of(function, *args):
    return Call.of(hybrid.kernel(function), *args)


def backward_of(function, *args):
    program = call_of(function, *args).program
    return backward(program, [each for each in program.inputs if each.dtype.is_float], program.outputs).program


def scratch(program):
    return [math.prod(n.value for n in each.shape) * each.dtype.size for each in allocated(program.body)]


def is_cut(program):
    return any("stretch" in loop.name for loop in loops_in(program.body))


def oscillator(x, first, last):
    y = np.zeros_like(x)
    angle, speed = x[0], x[1]
    for t in range(first, last):
        speed -= 0.1 * math.sin(angle) * (1 + t % 3)
        angle += 0.1 * speed
        y[1] += angle * speed
    y[0] = angle * angle
    return y


def growth(x, steps):
    y = x.copy()
    for _ in range(steps):
        y += y * y / steps
    return y


def delta_rule(q, k):
    y = np.zeros_like(q)
    memory = np.zeros((q.shape[1], q.shape[1]), q.dtype)
    for t in range(q.shape[0]):
        memory += np.outer(k[t], q[t] - k[t] @ memory)
        y[t] = q[t] @ memory
    return y


def layer(x, w):
    y = np.zeros_like(x)
    h = np.zeros(x.shape[1:], x.dtype)
    for t in range(x.shape[0]):
        h = np.tanh(h @ w + x[t])
        y[t] = h * h
    return y


@pytest.mark.parametrize("steps", [-1, 0, 1, 2, 3, 4, 5, 8, 9, 19])
def test_every_level_of_a_loop_with_no_bound(steps, monkeypatch):
    shorten_stretches(monkeypatch)
    reverse = check_gradients(call_of(oscillator, np.array([0.3, 0.8]), -2, steps - 2))
    assert is_cut(reverse.program)


def test_a_million_steps_use_both_tables():
    x = np.array([0.25, 0.5])
    _, pullback = hybrid.vjp(hybrid.kernel(growth), x, 10**6)
    assert_allclose(pullback(np.ones(2))[0], 1 / (1 - x) ** 2, rtol=1e-4)  # y' = y * y gives x / (1 - x)


def test_a_loop_with_no_bound_is_written_out_once_for_each_level():
    program = backward_of(oscillator, np.zeros(2), 0, 5)
    assert len(loops_in(program.body)) <= 10
    assert sum(scratch(program)) < 2**16


@pytest.mark.parametrize("steps", [3, 4, 7])
def test_stretches_of_a_loop_with_a_bound(steps, monkeypatch):
    shorten_stretches(monkeypatch, bounded_too=True)
    reverse = check_gradients(call_of(delta_rule, normal(steps, 2), normal(steps, 2)[::-1] / 2))
    assert is_cut(reverse.program)


def test_a_state_that_is_read_before_and_after_its_update_has_one_tape():
    reverse = check_gradients(call_of(delta_rule, normal(5, 3), normal(5, 3)[::-1] / 2))
    assert [size for size in scratch(reverse.program) if size > 5 * 3 * 8] == [6 * 9 * 8]


@pytest.mark.parametrize("steps", [512, 1001])
def test_a_large_state_with_cheap_steps_is_checkpointed(steps):
    x = np.zeros((steps, 64), "float32")
    program = backward_of(delta_rule, x, x.copy())
    assert is_cut(program) and sum(scratch(program)) < steps * 64 * 64 * 4 / 8


def test_dear_steps_are_not_run_again():
    assert not is_cut(backward_of(layer, np.zeros((512, 16, 512), "float32"), np.zeros((512, 512), "float32")))
