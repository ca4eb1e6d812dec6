"""Results that are nested, or whose lengths depend on data, and the room that such lengths are given."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, ShapeError, Tensor
from hybrid.runtime import host
from tests.support.agreement import agreed
from tests.support.dynamic_kernels import (
    POSITIVE,
    REPEATED,
    TEMPORARY,
    positive,
    repeated,
    through_a_temporary,
    values,
)
from tests.support.interpreting import interpreting


def test_a_trimmed_result_in_a_nested_tuple():
    for x in (values(9), -np.abs(values(9)), np.ones(9), values(9)):
        (found, rest), wanted = POSITIVE(x), positive(x)
        assert_array_equal(found, wanted[0], strict=True)
        assert rest == wanted[1] and found.base is None
    assert_array_equal(POSITIVE(Tensor(x))[0].asnumpy(), wanted[0])
    agreed(POSITIVE, x)
    with pytest.raises(ShapeError, match="`out` cannot hold it"):
        POSITIVE(x, out=np.zeros(9))


def test_room_grows_and_a_short_result_does_not_keep_it():
    x = values(5)
    for count in (3, 0, 17, 5000, 4, 5001):
        found = REPEATED(x, np.array([count]))
        assert_array_equal(found, repeated(x, [count]), strict=True)
        assert found.flags.c_contiguous and (count > 100 or found.base is None)
    agreed(REPEATED, x, np.array([40]))
    assert "repeated" in str(REPEATED.explain(x, np.array([3])))


@pytest.mark.parametrize("count", [2**39, 2**62])
def test_a_hopeless_length(count):
    with pytest.raises(MemoryError, match="repeated has no memory"):
        REPEATED(values(5), np.array([count]))
    assert REPEATED(values(5), np.array([3])).shape == (3, 2)


def test_a_run_that_is_repeated_writes_its_arguments_once():
    def counting(calls, counts):
        calls[0] += 1
        return np.ones(counts[0]).sum()

    kernel, calls = hybrid.kernel(counting), np.zeros(1)
    assert [kernel(calls, np.array([count])) for count in (100, 2, 10_000)] == [100, 2, 10_000] and calls == 3
    agreed(kernel, calls, np.array([40]))


def _gradient_of_repeated(x, count):
    return 2 * x * np.bincount(np.arange(count) % len(x), minlength=len(x))


def test_gradients_of_results_that_are_trimmed():
    x = values(5)
    pullbacks = {count: hybrid.vjp(REPEATED, x, np.array([count]))[1] for count in (3, 700)}
    for count, pullback in pullbacks.items():
        assert_allclose(pullback(np.ones((count, 2)))[0], _gradient_of_repeated(x, count))


def test_a_trimmed_result_and_its_gradient_can_be_interpreted():
    with interpreting():
        pullback = hybrid.vjp(REPEATED, x := values(5), np.array([20]))[1]
        assert_allclose(pullback(np.ones((20, 2)))[0], _gradient_of_repeated(x, 20))


def test_a_backward_pass_finds_room_for_its_own_temporaries():
    x, count = values(5), 3000
    places = np.arange(count) % 5
    wanted = np.bincount(places, 2 * np.cos(x[places]) * np.sin(x[places[::-1]]))
    assert_allclose(hybrid.grad(TEMPORARY)(x, np.array([count])), wanted)


def test_jit_takes_temporaries_but_not_results_whose_lengths_depend_on_data():
    x, graph = values(5), hybrid.jit(lambda *args: TEMPORARY(*args))
    for count in (3, 4000):
        assert_allclose(graph(x, np.array([count])), through_a_temporary(x, [count]))
    for kernel, args in ((POSITIVE, (x,)), (REPEATED, (x, np.array([3])))):
        with pytest.raises(CompileError, match=r"(?s)`jit` must know shapes ahead.*return y, count"):
            hybrid.jit(kernel)(*args)


def test_on_a_gpu(gpu):
    x = values(5)
    there = Tensor(x).to("cuda")
    assert_array_equal(POSITIVE(there)[0].asnumpy(), positive(x)[0])
    for count in (3, 40):
        counts = Tensor(np.array([count])).to("cuda")
        found, pullback = hybrid.vjp(REPEATED, there, counts)
        assert found.device == there.device
        assert_allclose(REPEATED(there, counts).asnumpy(), repeated(x, [count]))
        assert_allclose(pullback(np.ones_like(found))[0].asnumpy(), _gradient_of_repeated(x, count))
        assert_allclose(TEMPORARY(there, counts).item(), through_a_temporary(x, [count]))


def test_a_tensor_whose_lengths_never_meet_needs_room_for_its_elements_only():
    @hybrid.kernel
    def corners(shapes):
        total = 0.0
        for rows, columns in shapes:
            table = np.ones((rows, columns))
            table[-1, -1] = 5
            total += table.sum()
        return total

    assert corners(np.array([[2**20, 1], [1, 2**20], [3, 5]])) == 2**21 + 15 + 12
    with pytest.raises(MemoryError):
        corners(np.array([[2**32, 2**32]]))


def test_a_large_capacity_gets_threads(monkeypatch):
    monkeypatch.setattr(host, "machine", partial(replace, host.machine(), threads=4))
    kernel = hybrid.kernel("def f(n):\n    return np.ones(n[0])")
    for length, has_threads in ((50, False), (2**20, True)):
        assert np.array_equal(kernel(np.array([length])), np.ones(length))
        assert ("parallel" in kernel.compile(np.array([length])).ir) == has_threads
