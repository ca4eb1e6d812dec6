"""A tensor intrinsic is checked against the loops that it replaces, and then runs in their place."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import te, tir
from tests.support.expressions import assert_close, product, run, sample


def vector_add(length, code, **options):
    x, y = te.placeholder((length,), name="x"), te.placeholder((length,), name="y")
    return te.decl_tensor_intrin(te.compute((length,), lambda i: x[i] + y[i]).op, code, **options)


def added(intrin, shape=(3, 40), formula=lambda a, b, i, j: a[i, j] + b[i, j], factor=16):
    a, b = te.placeholder(shape, name="a"), te.placeholder(shape, name="b")
    c = te.compute(shape, lambda i, j: formula(a, b, i, j), "c")
    s = te.create_schedule(c.op)
    s[c].tensorize(s[c].split(c.op.axis[1], factor)[1], intrin)
    return s, [a, b, c]


@pytest.mark.parametrize("length", [16, te.size_var("n")], ids=["fixed", "symbolic"])
def test_a_python_function_runs_the_whole_tiles_and_the_loop_runs_the_tail(length):
    calls = []

    @hybrid.register_func("tests.add", override=True)
    def add(x, y, z):
        calls.append(x.shape)
        z.copyfrom(x.numpy() + y.numpy())

    s, tensors = added(vector_add(length, lambda ins, outs: tir.call_packed("tests.add", *ins, *outs)))
    left, right = sample(3, 40), sample(3, 40)
    assert_array_equal(run(tensors, left, right, schedule=s), left + right)
    assert calls == [(16,)] * 6


def test_pointers_and_scalar_parameters():
    @hybrid.register_func("tests.scale", override=True)
    def scale(source, target, count, factor):
        x, y = (
            np.ctypeslib.as_array(ctypes.cast(p, ctypes.POINTER(ctypes.c_float)), (count,)) for p in (source, target)
        )
        y[:] = x * factor + 1000  # shows that this is what ran

    x, v = te.placeholder((8,)), te.var("v")
    intrin = te.decl_tensor_intrin(
        te.compute((8,), lambda i: x[i] * v).op,
        lambda ins, outs, scalars: tir.call_packed("tests.scale", ins[0].access_ptr("r"), outs[0].data, 8, *scalars),
        scalar_params=[v],
        default_buffer_params={"offset_factor": 1},
    )
    a, data = te.placeholder((3, 16)), sample(3, 16)
    scheduled = te.compute((3, 16), lambda i, j: a[i, j] * (i + 2))
    s = te.create_schedule(scheduled.op)
    s[scheduled].tensorize(s[scheduled].split(scheduled.op.axis[1], 8)[1], intrin)
    assert_close(run([a, scheduled], data, schedule=s), data * [[2], [3], [4]] + 1000)
    called = te.compute((3, 8), lambda i: intrin(i * i, a[i, 4:12]))
    assert_close(run([a, called], data), data[:, 4:12] * [[0], [1], [4]] + 1000)


def test_a_tensor_of_index_arithmetic_is_made_for_the_function_that_takes_it():
    hybrid.register_func("tests.copy", lambda source, target: target.copyfrom(source), override=True)
    ramp = te.compute((8,), lambda i: 3 * i + 1)
    copied = te.extern((8,), [ramp], lambda ins, outs: tir.call_packed("tests.copy", *ins, *outs), dtype="int32")
    assert_array_equal(run([copied]), 3 * np.arange(8) + 1)


def tile_product(size, parts=3):
    """Its reset stores 100, which shows where it ran."""
    a, b, c = product(size, size, size)
    binds = {t: tir.decl_buffer(t.shape, name=t.name, strides=[te.var("s"), 1], offset_factor=1) for t in (a, b, c)}

    def code(ins, outs):
        def make(resets, adds):
            ib = hybrid.ir_builder.create()
            with ib.for_range_n([size, size]) as (i, j):
                if resets:
                    ib.emit(outs[0].vstore([i, j], 100.0))
                with ib.for_range(0, size * adds) as k:
                    term = ins[0].vload([i, k]) * ins[1].vload([k, j]) if adds else 0.0
                    ib.emit(outs[0].vstore([i, j], outs[0].vload([i, j]) + term))
            return ib.get()

        return (make(True, True), make(True, False), make(False, True))[:parts]

    return te.decl_tensor_intrin(c.op, code, binds=binds)


@pytest.mark.parametrize(("terms", "parts", "extra"), [(4, 1, 100), (14, 3, 100)])
def test_a_reduction_whole_or_in_parts(terms, parts, extra):
    a, b, c = product(8, terms, 10)
    s = te.create_schedule(c.op)
    down, across, row, column = s[c].tile(*c.op.axis, 4, 4)
    if terms > 4:
        block, term = s[c].split(*c.op.reduce_axis, 4)
        s[c].reorder(down, across, block, row, column, term)
    s[s.cache_read(b, "local", [c])].compute_at(s[c], across)
    s[c].parallel(down)
    s[c].tensorize(row, tile_product(4, parts))
    left, right = sample(8, terms), sample(terms, 10)
    wanted = left @ right + np.where(np.arange(10) < 8, extra, 0)
    assert_close(run([a, b, c], left, right, schedule=s), wanted, atol=1e-4)


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_intrinsic_as_the_body_of_a_reduction(scheduled):
    a, b, k = te.placeholder((2, 3, 4, 4)), te.placeholder((3, 5, 4, 4)), te.reduce_axis((0, 3))
    intrin = tile_product(4)
    c = te.compute((2, 5, 4, 4), lambda i, j: intrin(a[i, k, 0:4, 0:4], b[k, j, 0:4, 0:4], reduce_axis=k))
    s = te.create_schedule(c.op)
    if scheduled:
        outer, inner = s[c].split(s[c].fuse(*c.op.axis[:2]), 3)
        s[c].reorder(k, inner)
        s[c].parallel(outer)
    left, right = sample(2, 3, 4, 4), sample(3, 5, 4, 4)
    assert_close(run([a, b, c], left, right, schedule=s), np.einsum("ikrt,kjtc->ijrc", left, right) + 100, atol=1e-4)


def test_a_compute_that_calls_python_can_be_scheduled():
    calls = []

    @hybrid.register_func("tests.add", override=True)
    def add(x, y, z):
        calls.append(z.shape)
        z.copyfrom(x.numpy() + y.numpy())

    intrin = vector_add(4, lambda ins, outs: tir.call_packed("tests.add", *ins, *outs))
    a, data = te.placeholder((5, 3, 4)), sample(5, 3, 4)
    b = a * 2
    c = te.compute(a.shape, lambda i, j: intrin(a[i, j, 0:4], b[i, j, 0:4]))
    s = te.create_schedule(c.op)
    cache = s.cache_write(c, "local")
    s[cache].compute_at(s[c], s[c].split(s[c].op.axis[0], 2)[0])
    s[cache].reorder(*cache.op.axis[1::-1])
    s[b].compute_at(s[cache], cache.op.axis[1])
    assert_close(run([a, c], data, schedule=s), 3 * data)
    assert calls == [(4,)] * 15


def never_runs(ins, outs):
    return tir.call_packed("tests.missing", *ins, *outs)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"factor": 8}, "j.inner has 8 iterations, and the intrinsic's 16"),
        ({"formula": lambda a, b, i, j: a[i, j] * b[i, j]}, r"the nest has `a\[.*\*.* where the intrinsic has"),
        ({"formula": lambda a, b, i, j: a[i, j] + b[i, 39 - j]}, "does not step through a box"),
        ({"formula": lambda a, b, i, j: a[i, j] + b[i, 0]}, "does not step through a box"),
        ({"formula": lambda a, b, i, j: a[i, j] + 1}, "where the intrinsic has"),
        ({"formula": lambda a, b, i, j: (a[i, j] + b[i, j]).astype("float64")}, "j.inner"),
    ],
)
def test_a_loop_that_differs_is_refused(options, words):
    s, tensors = added(vector_add(16, never_runs), **options)
    with pytest.raises(hybrid.ScheduleError, match=r"tensorize `j\.inner` of `c`") as caught:
        hybrid.lower(s, tensors)
    caught.match(words)


def test_a_split_reduction_needs_an_update():
    a, b, c = product(4, 8, 4)
    s = te.create_schedule(c.op)
    block, term = s[c].split(*c.op.reduce_axis, 4)
    s[c].reorder(block, *c.op.axis, term)
    s[c].tensorize(c.op.axis[0], tile_product(4, parts=1))
    with pytest.raises(hybrid.ScheduleError, match="no code to continue a reduction"):
        hybrid.lower(s, [a, b, c])


def test_an_address_needs_the_declared_strides():
    x = te.placeholder((2, 2))
    intrin = te.decl_tensor_intrin(
        te.compute((2, 2), lambda i, j: -x[i, j]).op, lambda ins, outs: tir.call_packed("f", ins[0].data, outs[0].data)
    )
    a = te.placeholder((4, 4), name="a")
    c = te.compute((4, 4), lambda i, j: -a[i, j])
    s = te.create_schedule(c.op)
    s[c].tensorize(s[c].tile(*c.op.axis, 2, 2)[2], intrin)
    with pytest.raises(hybrid.ScheduleError, match="a has the stride 4, and the intrinsic 2"):
        hybrid.lower(s, [a, c])
