"""Calling a kernel: layouts, written arguments, `out=`, scalar arguments, changing shapes, methods and pickles."""

import gc
import math
import pickle
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from benchmarks.tables.core import CORE, matmul
from hybrid import exp
from hybrid.dispatch import shapes
from hybrid.runtime import buffers

f32 = np.float32


def numbers(*shape):
    return (np.arange(math.prod(shape), dtype=f32) % 7 - 3).reshape(shape)


def scale(x, factor=2.0):
    y = output_tensor(x.shape, x.dtype)
    for at in grid(x.shape):
        y[at] = factor * x[at]
    return y


def accumulate(total, x):
    for at in grid(x.shape):
        total[at] += x[at]
    return total


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "every third": lambda x: np.repeat(x, 3, 1)[:, ::3],
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(bytearray(b"." + x.tobytes()), f32, offset=1).reshape(x.shape),
    "field": lambda x: np.rec.fromarrays([x.astype("int8"), x], names="a,b")["b"].view(np.ndarray),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_read_and_written(layout):
    x = numbers(19, 37)
    total = layout(x.copy())
    assert hybrid.kernel(accumulate)(total, layout(x)) is total
    assert_array_equal(total, 2 * x)
    out = layout(np.ones_like(x))
    assert hybrid.kernel(scale)(x, out=out) is out
    assert_array_equal(out, 2 * x)


def test_broadcast_rank_zero_and_empty():
    kernel = hybrid.kernel(scale)
    assert_array_equal(kernel(np.broadcast_to(numbers(37), (3, 37))), np.tile(2 * numbers(37), (3, 1)))
    assert kernel(np.array(f32(4))) == 8
    assert kernel(numbers(0, 5)).shape == (0, 5)


def test_offsets_past_two_to_the_31():
    @hybrid.kernel
    def corners(x, rows):
        y = output_tensor(rows.shape, x.dtype)
        for i in range(rows.shape[0]):
            y[i] = x[rows[i], x.shape[1] - 1]
        return y

    x = np.zeros((2**16, 2**16), "int8")  # its pages are never touched
    x[-1, -1] = 7
    assert_array_equal(corners(x, np.int32([0, 2**16 - 1] * 20)), [0, 7] * 20)


def test_written_arguments_must_be_writable_and_alone():
    kernel, x = hybrid.kernel(accumulate), numbers(10)
    with pytest.raises(hybrid.CompileError, match="`total`, which shares memory with `x`"):
        kernel(x[1:], x[:-1])
    with pytest.raises(hybrid.CompileError, match="read-only"):
        kernel(np.broadcast_to(x, (10,)), numbers(10))
    with pytest.raises(hybrid.CompileError, match="overlap one another"):
        kernel(np.lib.stride_tricks.as_strided(x, (3, 3), (4, 4)), numbers(3, 3))
    assert_array_equal(x, numbers(10))
    assert_array_equal(kernel(x[::2], x[1::2]), numbers(10)[::2] + numbers(10)[1::2])


def test_out_is_checked_zeroed_and_may_be_an_input():
    @hybrid.kernel
    def shifted(x):
        y = output_tensor(x.shape, x.dtype)
        for i in range(1, x.shape[0]):
            y[i] = x[i - 1]
        return y

    x = f32([1, 2, 3])
    assert_array_equal(shifted(x, out=np.full(3, 9, f32)), [0, 1, 2])
    assert_array_equal(shifted(x, out=x), [0, 1, 2])
    for wrong in (np.zeros(4, f32), np.zeros(3), (x, x), "x"):
        with pytest.raises(hybrid.ShapeError, match=r"makes float32 \(3,\)"):
            shifted(x, out=wrong)


def test_a_changing_scalar_never_recompiles():
    kernel, x = hybrid.kernel(scale), numbers(5)
    kernel(x, 0.5), kernel(x, 3)
    with hybrid.profile() as seen:
        for factor in (0.1, -7.0, math.inf, 11, -2):
            assert_array_equal(kernel(x + 10, factor=factor), factor * (x + 10))
    assert (seen.compiles, len(seen.launches)) == (0, 5)
    assert (seen.launches[0].name, seen.launches[0].device) == ("scale", "cpu")


@pytest.mark.parametrize("value", [np.float16(0.1), np.float64(0.1), np.uint64(2**63 + 5), np.int8(-3), 2**40, True])
def test_scalar_arguments_keep_their_value_and_type(value):
    @hybrid.kernel(strict=True)
    def twice(v):
        return v + v

    assert twice(value) == twice.interpret(value)


def test_a_scalar_that_sets_a_shape_is_compiled_in():
    @hybrid.kernel
    def head(x, count):
        y = output_tensor((count,), x.dtype)
        for i in range(count):
            y[i] = x[i]
        return y

    assert [head(numbers(9), count).shape for count in (3, 5, 3)] == [(3,), (5,), (3,)]
    with pytest.raises(IndexError, match="index 9 is out of range for axis 0 of `x`, of length 9"):
        head(numbers(9), 10)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "missing a required argument"),
        ((numbers(2), 1, 2), "too many"),
        ((np.zeros(2, "U1"),), "`x` has dtype <U1"),
        ((numbers(2).view(np.matrix),), r"`x` is a numpy\.matrix"),
        ((np.ma.masked_array(numbers(2)),), r"`x` is a numpy\.ma.*MaskedArray"),
        (({1},), "`x` is a set"),
    ],
)
def test_bad_arguments_point_at_the_function(args, message):
    with pytest.raises(hybrid.CompileError, match=message) as caught:
        hybrid.kernel(scale)(*args)
    assert "test_calls.py" in str(caught.value) and "def scale" in str(caught.value) and "^" in str(caught.value)


def test_unknown_target():
    with pytest.raises(hybrid.DeviceError, match="cpu"):
        hybrid.kernel(scale).compile(numbers(2), target="tpu")


def test_many_batch_sizes_need_few_compiles():
    kernel, b = hybrid.kernel(matmul), numbers(24, 40)
    with hybrid.profile() as seen:
        for rows in [*range(1, 60), *range(60, 2000, 47)]:
            assert_array_equal(kernel(numbers(rows, 24), b), numbers(rows, 24) @ b)
    assert seen.compiles <= 5
    with pytest.raises(IndexError):
        kernel(numbers(7, 25), b)


@pytest.mark.parametrize("name", CORE)
def test_workloads_with_run_time_sizes(name, monkeypatch):
    monkeypatch.setattr(shapes, "EXACT_VARIANTS", 1)
    work = CORE[name]
    kernel = hybrid.kernel(work.kernel)
    for growth in (1, 2, 5):
        # Every extent grows, and extents that were equal stay so.
        inputs = [np.pad(x, [(0, growth)] * x.ndim, mode="wrap") for x in work.inputs(small=True)]
        assert work.error(kernel(*inputs), inputs) < 1
    assert "size0" in kernel.compile(*inputs).ir


def test_related_sizes_keep_their_proofs():
    @hybrid.kernel
    def lengths(starts, weights):
        y = output_tensor(weights.shape, "float32")
        for i in range(weights.shape[0]):
            y[i] = weights[i] * (starts[i + 1] - starts[i])
        return y

    for n in (40, 50, 60, 70):
        args = np.arange(n + 1, dtype=f32) * 2, numbers(n)
        assert_array_equal(lengths(*args), 2 * numbers(n))
    assert "size0" in lengths.compile(*args).ir and "check" not in lengths.compile(*args).ir
    with pytest.raises(IndexError, match="starts"):
        lengths(numbers(80), numbers(80))


def test_run_time_size_that_makes_a_shape_negative():
    kernel = hybrid.kernel("def f(x):\n  return output_tensor((x.shape[0] - 5,), x.dtype)")
    assert [len(kernel(numbers(n))) for n in (9, 8, 7, 5)] == [4, 3, 2, 0]
    with pytest.raises(hybrid.ShapeError, match=r"\(-2,\) has a negative extent"):
        kernel(numbers(3))


def test_large_outputs_are_reused_only_once_released():
    kernel, x = hybrid.kernel(scale), numbers(100_000)
    first = kernel(x)
    address, view = first.ctypes.data, first[5:]
    del first
    assert kernel(x, 3.0).ctypes.data != address
    assert_array_equal(view, 2 * x[5:])
    del view
    assert kernel(x).ctypes.data == address and address % 64 == 0


def test_idle_memory_is_capped(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_KEPT", 3 << 20)
    arrays = [buffers.empty((1 << 20,), np.dtype("uint8")) for _ in range(8)]
    del arrays
    gc.collect()
    assert 0 < sum(block.size for block in buffers._idle) <= 3 << 20


@dataclass
class Layer:
    gain: float

    @hybrid.kernel
    def apply(self, x):
        y = output_tensor(x.shape, x.dtype)
        for i in range(x.shape[0]):
            y[i] = self.gain * x[i]
        return y

    plain = hybrid.kernel(scale)


def test_kernels_in_classes():
    first, second, x = Layer(2.0), Layer(3.0), f32([1, 2])
    assert_array_equal([first.apply(x), second.apply(x), second.apply.interpret(x)], [[2, 4], [3, 6], [3, 6]])
    first.gain = 5.0
    assert_array_equal(first.apply(x), [5, 10])
    assert_array_equal(first.plain(x), [2, 4])
    assert_array_equal(pickle.loads(pickle.dumps(second.apply))(x), [3, 6])


def make_softplus():
    weights = [0.5, 2.0]

    def soften(v, floor=1.0):
        return math.log(floor + exp(v))

    inner, steps = hybrid.kernel(scale), (partial(soften, floor=1.0), {"last": lambda v: v + 0})

    @hybrid.kernel(strict=True)
    def softplus(x: np.ndarray, *, shift=weights[0]):
        y = inner(x, weights[1])
        for i in range(x.shape[0]):
            y[i] = steps[1]["last"](steps[0](y[i])) + shift
        return y

    return softplus


def test_pickle_carries_closures_helpers_and_defaults(run_python, tmp_path):
    (tmp_path / "kernel.pickle").write_bytes(pickle.dumps(make_softplus()))
    program = """
        import pickle, sys, numpy as np
        kernel = pickle.loads(pickle.dumps(pickle.load(open(sys.argv[1], "rb"))))
        print(*kernel(np.float32([0, 1])), kernel.hybrid_strict, "tests.dispatch.test_calls" in sys.modules)
    """
    *values, strict, imported = run_python(program, tmp_path / "kernel.pickle").split()
    assert_allclose([float(value) for value in values], np.log1p(np.exp([0, 2])) + 0.5, rtol=1e-6)
    assert (strict, imported) == ("True", "False")


def test_pickle_format_1_still_opens():
    kernel = pickle.loads((Path(__file__).parents[1] / "stored" / "kernel_format_1.pickle").read_bytes())
    assert_allclose(kernel(f32([0, 1])), np.log1p(np.exp([0, 2])) + 0.5, rtol=1e-6)


def test_pickle_from_a_later_format_is_refused():
    with pytest.raises(hybrid.HybridError, match="format 2"):
        object.__new__(hybrid.Kernel).__setstate__({**make_softplus().__getstate__(), "version": 2})


def test_arguments_that_compare_equal_are_still_told_apart():
    @dataclass(frozen=True)
    class Settings:
        gain: float
        tags: list

    kernel, x = hybrid.kernel("def f(x, settings):\n  return x[0] * settings.gain"), np.int64([2**53 + 1])
    assert [int(kernel(x, Settings(gain, []))) for gain in (1.0, 1)] == [2**53, 2**53 + 1]


def test_reversed_views_of_many_sizes_need_few_compiles():
    kernel = hybrid.kernel(scale)
    with hybrid.profile() as seen:
        for columns in range(3, 23):
            assert_array_equal(kernel(numbers(8, columns)[::-1]), 2 * numbers(8, columns)[::-1])
    assert seen.compiles <= 3


def test_a_rate_stays_a_run_time_value_when_a_shape_argument_changes_length():
    kernel = hybrid.kernel("def f(shape, rate):\n  y = output_tensor(shape)\n  y[...] = rate\n  return y")
    kernel((2, 3), 0.5), kernel((4,), 0.5)
    with hybrid.profile() as seen:
        assert [kernel((4,), rate)[0] for rate in (1.0, 2.0, 3.0)] == [1, 2, 3]
    assert seen.compiles == 0


def test_named_tuples_keep_their_fields():
    @hybrid.kernel
    def affine(x, layer):
        y = output_tensor(x.shape, x.dtype)
        for i in range(len(x)):
            y[i] = x[i] * layer.weight[i] + layer.bias
        return y

    Layer, Swapped = namedtuple("Layer", "weight bias"), namedtuple("Swapped", "bias weight")
    for size in (3, 4, 5):
        x = np.arange(float(size))
        for run in (affine, affine.interpret, hybrid.jit(lambda x, layer: affine(x, layer))):
            assert_array_equal(run(x, Layer(x, 2.0)), x * x + 2)
    assert_array_equal(hybrid.vjp(lambda w: affine(x, Layer(w, 2.0)), x + 1)[1](np.ones(5))[0], x)
    for wrong in (Swapped(x, 2.0), (x, 2.0)):
        with pytest.raises(hybrid.CompileError):
            affine(x, wrong)
