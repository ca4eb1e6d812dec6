"""Hybrid functions among te tensors, and schedules printed back as hybrid functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import te, tir
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.interpreter import interpret

rng = np.random.default_rng(0)


def sample(*shape):
    return rng.standard_normal(shape).astype("float32")


def evaluate(outputs, inputs, *arrays, schedule=None, **values):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    schedule = schedule or te.create_schedule([output.op for output in outputs])
    results = interpret(lower_schedule(schedule, [*inputs, *outputs]).program, arrays, values)
    return results[0] if len(results) == 1 else results


@hybrid.script
def outer(rows, columns, a, b):
    c = output_tensor((rows, columns), a.dtype)
    for i in range(rows):
        for j in range(columns):
            c[i, j] = a[i] * b[j]
    return c


@hybrid.script
def window_sums(x, scale):
    y = output_tensor((max(x.shape[0] - 2, 0),), x.dtype)
    for i in parallel(x.shape[0] - 2):
        total = 0.0
        for j in range(3):
            total += x[i + j]
        y[i] = total * scale + x[-1]
    return y


def test_the_body_is_the_users_loops():
    n, m = te.size_var("n"), te.var("m")
    a, b = te.placeholder((n,), name="a"), te.placeholder((m,), name="b")
    c = outer(n, m, a, b)
    assert [*c.op.input_tensors] == [a, b] and c.shape[0] is n and c.shape[1] is m
    rows, store = c.op.body, c.op.body.body.body
    assert isinstance(rows, tir.For) and rows.extent is n and rows.min.value == 0
    assert [axis.var.name for axis in c.op.axis] == ["i", "j"]
    assert isinstance(store.value, tir.Mul) and [index.name for index in store.indices] == ["i", "j"]


def test_sizes_may_be_zero_or_one_and_scalars_are_left_to_run_time():
    n, scale = te.size_var("n"), te.var("scale", "float32")
    x = te.placeholder((n,))
    y = window_sums(x, scale)
    module = hybrid.build(te.create_schedule(y.op), [x, scale, y])
    for size in (0, 1, 3, 40):
        data, out = sample(size), np.full(max(size - 2, 0), np.nan, "float32")
        module(data, 0.5, out)
        assert_allclose(out, window_sums.interpret(data, 0.5), atol=1e-6)


def test_variables_and_expressions_as_sizes():
    n, k = te.size_var("n"), te.var("k")
    x = te.placeholder((n,))
    doubled = te.compute((2 * n,), lambda i: x[i // 2])
    y = outer(k - 1, n, doubled, x)
    data = sample(3)
    assert_array_equal(evaluate(y, [x, k], data, n=3, k=6), np.outer(data.repeat(2)[:5], data))
    with pytest.raises(IndexError, match="`a`"):
        evaluate(y, [x, k], data, n=3, k=8)


def test_constants_lists_and_several_outputs():
    @hybrid.script
    def weighted(parts, weights, offset):
        total, signs = output_tensor((4,)), output_tensor((4,), "int32")
        for i in range(3):
            for j in const_range(len(parts)):
                total[i] += parts[j][i] * weights[j, 1] + offset
            signs[i] = 1 if total[i] > 0 else -1
        return total, signs

    parts, data = [te.placeholder((4,), name=name) for name in "ab"], [sample(4), sample(4)]
    outputs = weighted(tir.convert(parts), tir.convert([[0, 2], [0, 3]]), tir.const(1, "int32"))
    expected = (2 * data[0] + 3 * data[1] + 2) * [1, 1, 1, 0]
    assert_allclose(evaluate(outputs, parts, *data), [expected, np.sign(expected)], atol=1e-6)


def test_an_input_that_is_written_and_returned():
    @hybrid.script
    def running(x, step):
        for i in range(1, x.shape[0]):
            x[i] += x[i - 1] * step[0]
        return x

    x, step = te.placeholder((5,), "int32"), te.placeholder((1,), "int32")
    summed = running(te.compute((5,), lambda i: x[i] + 1), step)
    y = te.compute((5,), lambda i: -summed[i])
    assert_array_equal(evaluate(y, [x, step], np.zeros(5, "int32"), np.ones(1, "int32")), [-1, -2, -3, -4, -5])
    with pytest.raises(hybrid.CompileError, match="twice"):
        running(x, x)


@pytest.mark.parametrize("rows", [1, 7])
def test_its_axes_can_be_scheduled(rows):
    a, b = te.placeholder((rows,)), te.placeholder((10,))
    c = outer(rows, 10, a, b)
    s = te.create_schedule(c.op)
    i, j = c.op.axis
    j_outer, j_inner = s[c].split(j, 4)
    s[c].reorder(j_outer, i, j_inner)
    s[c].vectorize(j_inner)
    first, second, out = sample(rows), sample(10), np.empty((rows, 10), "float32")
    hybrid.build(s, [a, b, c])(first, second, out)
    assert_array_equal(out, np.outer(first, second))


def test_kernels_compose_inside_a_traced_function():
    @hybrid.kernel
    def negated(x):
        return te.compute(x.shape, lambda i: -x[i])

    @hybrid.kernel
    def pipeline(x):
        return negated(window_sums(negated(x), 2))

    x = sample(9)
    assert_allclose(pipeline(x), window_sums.interpret(x, 2), atol=1e-6)
    assert_allclose(hybrid.jit(pipeline)(x), pipeline(x), atol=1e-6)


def test_refusals():
    x = te.placeholder((4,))
    with pytest.raises(ValueError, match="mix te values with arrays"):
        outer(4, 4, x, sample(4))
    with pytest.raises(hybrid.CompileError, match="known while compiling"):
        hybrid.script("def f(x, n):\n  for i in const_range(n):\n    x[i] = 0\n  return x")(x, te.var("n"))
    with pytest.raises(hybrid.CompileError, match="returns no tensor"):
        hybrid.script("def f(x):\n  x[0] = 1")(x)


def test_a_schedule_prints_as_a_function(tmp_path):
    n = te.size_var("n")
    a, k = te.placeholder((n + 1, 5), name="in"), te.reduce_axis((0, 5), "k")
    peak = te.compute((n + 1,), lambda i: te.max(te.exp(a[i, k]), axis=k), name="max")
    y = te.compute((n,), lambda i: te.if_then_else(i % 2 == 0, peak[i + 1] / 3, i.astype("float32")), name="y")
    s = te.create_schedule(y.op)
    s[y].parallel(s[y].split(y.op.axis[0], factor=4)[0])
    module = te.hybrid.build(s, [a], [y], name="peaks")
    assert module.get_source().startswith("def peaks(") and "for i_outer in parallel(" in module.get_source()
    module.save(tmp_path / "peaks")
    loaded = te.hybrid.HybridModule()
    loaded.load(tmp_path / "peaks.py")
    data = sample(7, 5)
    expected = np.where(np.arange(6) % 2, np.arange(6), np.exp(data).max(1)[1:] / 3)
    assert loaded.name == "peaks"
    assert_allclose(loaded(data), expected, rtol=1e-6)
    assert_allclose(evaluate(loaded(a), [a], data, n=6), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "uint32"])
def test_printing_keeps_the_meaning(dtype):
    @hybrid.script
    def assorted(x):
        y = output_tensor(x.shape, x.dtype)
        count = 0
        for i in range(x.shape[0]):
            held = allocate((2,), x.dtype)
            held[i % 2] = x[i] ** 2 - (-3) * int8(x[i - 1])
            while count < i and not x[i] > 9:
                count += 2
                if count % 3 == 0:
                    break
            y[i] = (held[0] if i else 7) // 2 + min(count, x[i]) - abs(held[1])
        return y

    x = te.placeholder((8,), dtype)
    y = assorted(x)
    data = rng.integers(0, 12, 8).astype(dtype)
    printed = hybrid.kernel(te.hybrid.build(te.create_schedule(y.op), [x], [y]).get_source())
    assert_array_equal(printed(data), evaluate(y, [x], data))


def test_a_negative_index_stays_out_of_range_when_printed():
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: x[i - 1])
    with pytest.raises(IndexError):
        te.hybrid.build(te.create_schedule(y.op), [x], [y])(sample(4))
