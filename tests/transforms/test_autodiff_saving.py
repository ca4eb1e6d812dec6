"""A backward pass saves each value once, and saves an index where that spares it a tensor."""

import numpy as np

from hybrid import output_tensor, tanh
from hybrid.ir.traversal import allocated
from tests.support.differences import Call, check_gradients
from tests.support.stages import translated


def tapes_of(function, *shape):
    x = np.random.default_rng(0).normal(size=shape)
    program = check_gradients(Call(translated(function, x), [x])).program
    tapes = (buffer for buffer in allocated(program.body) if "_tape" in buffer.name)
    return sorted((tape.dtype.value, *(extent.value for extent in tape.shape)) for tape in tapes)


def test_a_state_that_is_read_often_is_saved_once():
    def f(x):
        y = output_tensor(x.shape, x.dtype)
        state = x[0]
        for t in range(x.shape[0]):
            y[t] = state * x[t]
            if x[t] > 0:
                y[t] += state * state if x[t] > 0.2 else tanh(state)
            state = tanh(state * x[t]) + 1
        return y

    assert tapes_of(f, 9) == [("float64", 9)]


def test_a_state_is_saved_again_after_it_may_have_changed():
    def f(x):
        y = output_tensor(x.shape, x.dtype)
        state = x[0, 0]
        for t in range(x.shape[0]):
            y[t, 0] = state * state
            if x[t, 0] > 0:
                state = x[t, 1]
            y[t, 1] = state * state
            for j in range(x.shape[1]):
                state = tanh(state * x[t, j]) + 1
        return y

    assert tapes_of(f, 6, 3) == [("float64", 6), ("float64", 6), ("float64", 6, 3)]


def test_an_argmax_is_saved_in_place_of_the_row_that_it_searches():
    def f(x):
        y = output_tensor((x.shape[0], 3), x.dtype)
        for n in range(x.shape[0]):
            row = x[n].copy()
            for s in range(3):
                e = row.argmax()
                y[n, s] = row[e]
                row[e] = -100
        return y

    assert tapes_of(f, 2, 7) == [("int64", 3)]
