"""A repeated call takes a shortcut, which must notice everything that the first call would have."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import CompileError, ShapeError
from hybrid.dispatch.launcher import Launcher


@hybrid.kernel
def scaled(x, y, scale=2, *, shift=0.5):
    z = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        z[i] = x[i] * scale + y[len(y) - 1 - i] + shift
    return z


@hybrid.kernel
def accumulate(total, x):
    for i in range(x.shape[0]):
        total[i] += x[i]
    return total[0], total


@pytest.fixture
def long_ways(monkeypatch):
    """Has an item for each call that took no shortcut."""
    taken, run = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *args: taken.append(None) or run(*args))
    return taken


def test_every_spelling_is_learnt_and_none_is_taken_for_another(long_ways):
    x, y, out = np.arange(6.0), np.arange(6.0) ** 2, np.zeros(6)
    spellings = [
        ((x, y), {}),
        ((x, y, 3), {}),
        ((x, y, -(2**40)), {}),
        ((x, y), {"shift": 3.0}),
        ((x, y), {"scale": 3.0}),
        ((), {"y": x, "x": y}),
        ((), {"x": x, "y": y}),
        ((x[::-1], y), {}),
        ((x, y, np.float16(1.5)), {}),
        ((x, y, np.uint64(2**63 + 2**11)), {}),
        ((x, y, True), {}),
        ((x, y, False), {}),
    ]
    for _ in range(2):
        long_ways.clear()
        for args, kwargs in spellings:
            expected = scaled.interpret(*args, **kwargs)
            assert_array_equal(scaled(*args, **kwargs), expected, strict=True)
            assert scaled(*args, **kwargs, out=out) is out
            assert_array_equal(out, expected)
    assert not long_ways


def test_arrays_that_differ_only_in_dtype_order_alignment_or_class():
    x = np.arange(6.0)
    unaligned = np.zeros(49, "uint8")[1:].view("float64")
    unaligned[:] = x
    for other in (x, x.astype("int64"), x.astype(">f8"), unaligned, x) * 2:
        assert_array_equal(scaled(other, x), scaled.interpret(other, x))
    with pytest.raises(CompileError, match="MaskedArray"):
        scaled(np.ma.masked_array(x), x)


def test_overlap_and_writability_are_checked_on_every_call(long_ways):
    memory = np.arange(12.0)
    for _ in range(2):
        long_ways.clear()
        first, total = accumulate(memory[:6], memory[6:])
    assert (type(first), first, total.base is memory, long_ways) == (np.float64, 12.0, True, [])
    with pytest.raises(CompileError, match="shares memory"):
        accumulate(memory[:6], memory[5:11])
    accumulate(memory[:6], memory[:5:-1])
    with pytest.raises(CompileError, match="shares memory"):
        accumulate(memory[:6], memory[10:4:-1])
    frozen = np.zeros(6)
    frozen.flags.writeable = False
    with pytest.raises(CompileError, match="read-only"):
        accumulate(frozen, memory[6:])


def test_out_is_checked_on_every_call():
    x, y = np.arange(6.0), np.arange(6.0) ** 2
    expected = scaled(x, y, out=np.zeros(6))
    for _ in range(2):
        assert_array_equal(scaled(x, copy := y.copy(), out=copy), expected)
        assert_array_equal(scaled(x, y, out=np.zeros(12)[::2]), expected)
        with pytest.raises(ShapeError, match="`out` is"):
            scaled(x, y, out=np.zeros(6, "int64"))


def test_values_that_are_compiled_in_and_faults(long_ways):
    offset = 1

    @hybrid.kernel
    def head(x, count, at):
        y = output_tensor((count,), x.dtype)
        for i in range(count):
            y[i] = x[at + i] + offset
        return y

    x = np.arange(5)
    for count, at in [(2, 0), (3, 0), (2, 1), (3, 2)]:
        assert_array_equal(head(x, count, at), x[at : at + count] + 1)
    assert len(long_ways) == 2
    with pytest.raises(IndexError, match="index 5 is out of range"):
        head(x, 3, 3)
    offset = 7
    assert_array_equal(head(x, 2, 0), [7, 8])


def test_more_arguments_than_a_fingerprint_holds():
    names = [f"x{n}" for n in range(60)]
    kernel = hybrid.kernel(f"def f({', '.join(names)}):\n  return x59[0, 0, 0, 0]")
    for dtype in ("int64", "int64", "float64"):
        assert kernel(*[np.full((1, 1, 1, 1), 3, dtype)] * 60) == 3


def test_too_many_arguments_are_not_taken_for_none():
    kernel = hybrid.kernel("def f(a=1):\n  return a + 1")
    assert kernel() == kernel() == 2
    with pytest.raises(hybrid.CompileError, match="too many"):
        kernel(*[5] * 200)


def test_numbers_that_print_alike_are_told_apart():
    kernel = hybrid.kernel(lambda x, a: hybrid.te.compute(x.shape, lambda i: x[i] * a), func_type="tvm_compute")
    numbers = np.float32([1000.00006, 1000.0001])
    with np.printoptions(legacy="1.13"):
        assert repr(numbers[0]) == repr(numbers[1]) and numbers[0] != numbers[1]
        assert_array_equal([kernel(np.ones(2, "float32"), number)[0] for number in numbers], numbers)


def test_on_a_gpu_a_shortcut_tells_layouts_devices_and_overlap_apart(gpu, long_ways):
    values = np.arange(12.0)
    there = hybrid.Tensor(values).to("cuda")
    for scale in (0.5, 3.0):
        long_ways.clear()
        for part in (slice(4), slice(1, 5), slice(0, 8, 2), slice(5)):
            expected, out = scaled.interpret(values[part], values, scale), there[part] * 0
            assert_array_equal(scaled(there[part], there, scale), expected)
            assert scaled(there[part], there, scale, out=out) is out
            assert_array_equal(out, expected)
    assert not long_ways
    assert_array_equal(scaled(there[:4], there, 3.0, out=there[8:]), scaled.interpret(values[:4], values, 3.0))
    if hybrid.nd.cuda(1).exist:
        assert scaled(there[:4].to("cuda:1"), there.to("cuda:1"), 3.0).device == "cuda:1"
