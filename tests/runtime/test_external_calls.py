"""Calls of Python functions from kernels, in the interpreter and in compiled code. Programs are written as IR."""

import ctypes
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.driver import pipeline
from hybrid.errors import HybridError, Span
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, INT64, DType
from hybrid.ir.interpreter import interpret
from hybrid.ir.rebuilding import Names
from hybrid.ir.traversal import calls_out, loops_in
from hybrid.runtime.executable import FUNCTIONS, Executable
from tests.support.stages import TINY, run_build

I, J, K = map(ir.Var, "ijk")


def constants(*items):
    return tuple(ir.Const(item) if isinstance(item, int) else item for item in items)


def tensor(name, *shape, dtype=FLOAT32):
    return ir.Buffer(name, dtype, constants(*shape))


def window(buffer, at, shape, *how):
    return ir.Window(buffer, constants(*at), constants(*shape), *how)


def call(function, *args):
    return ir.Call(function, args, span=Span("user.py", 7, 0, 4, "call"))


def loop(counter, extent, *body, **fields):
    return ir.For(counter, build.ZERO, ir.Const(extent), body, **fields)


def store(buffer, at, value):
    return ir.Store(buffer, constants(*at), value)


def load(buffer, *at):
    return ir.Load(buffer, constants(*at))


def program(inputs, *body):
    return ir.Program("kernel", tuple(inputs), (), body)


@pytest.fixture
def register(monkeypatch):
    return lambda **functions: [monkeypatch.setitem(FUNCTIONS, *item) for item in functions.items()]


def interpreted(kernel, *arrays):
    inputs = [array.copy() for array in arrays]
    interpret(kernel, inputs, functions=FUNCTIONS)
    return inputs


def compiled(kernel, *arrays):
    return run_build(pickle.loads(pickle.dumps(pipeline.build(kernel, TINY))), *arrays)


both_ways = pytest.mark.parametrize("run", [interpreted, compiled])


@both_ways
def test_scalars_and_texts_arrive_as_python_values(run, register):
    values = [np.array(dtype.limits, dtype.numpy) for dtype in DType]
    buffers = [tensor(f"of_{dtype}", 2, dtype=dtype) for dtype in DType]
    seen = []
    register(note=lambda *args: seen.append(args))
    run(program(buffers, loop(I, 2, call("note", ir.Text("at"), I, *(load(b, I) for b in buffers)))), *values)
    assert repr(seen) == repr([("at", i, *(array[i].item() for array in values)) for i in range(2)])


@both_ways
@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.BOOL, INT64])
def test_windows_are_views(run, register, dtype):
    x, y = tensor("x", 3, 4, 5, dtype=dtype), tensor("y", 3, 4, 5, dtype=dtype)

    def flip(source, target):
        assert (source.flags.writeable, target.flags.writeable, source.dtype) == (False, True, dtype.numpy)
        target[...] = source[::-1]

    register(flip=flip)
    arguments = window(x, (I, 1, 2), (2, 3), "array", False), window(y, (I, 2, 0), (2, 3))
    data = (np.arange(60).reshape(3, 4, 5) % 7).astype(dtype.numpy)
    expected = np.zeros_like(data)
    expected[:, 2:, :3] = data[:, 2:0:-1, 2:]
    assert_array_equal(
        run(program([x, y], loop(I, 3, call("flip", *arguments))), data, np.zeros_like(data))[1], expected
    )


@both_ways
def test_addresses_and_results(run, register):
    x, out = tensor("x", 6), tensor("out", 3, dtype=DType.INT8)

    def swap(pointer):
        cells = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float))
        cells[0], cells[1] = cells[1], cells[0]
        return np.float32(cells[0] * 20.5)

    register(swap=swap)
    arguments = window(x, (linear.mul(I, 2),), (), "address"), window(out, (I,), (), "result")
    after = run(program([x, out], loop(I, 3, call("swap", *arguments))), np.arange(6, dtype="f4"), np.zeros(3, "i1"))
    assert [array.tolist() for array in after] == [[1, 0, 3, 2, 5, 4], [20, 61, 102]]
    with pytest.raises(OverflowError, match="does not fit in int8"):
        run(program([x, out], loop(I, 3, call("swap", *arguments))), np.full(6, 7, "f4"), np.zeros(3, "i1"))


@both_ways
def test_what_goes_wrong_reaches_the_caller(run, register):
    out, error = tensor("out", 4), KeyboardInterrupt("stop")
    kernel = program([out], loop(I, 4, call("step", I, window(out, (I,), (), "result"))))
    with pytest.raises(HybridError, match=r"(?s)`step`, which is not registered.*line 7.*register_func"):
        run(kernel, np.zeros(4, "f4"))
    register(step=lambda i: None)
    with pytest.raises(HybridError, match="`step` returned None"):
        run(kernel, np.zeros(4, "f4"))
    seen = []

    def step(i):
        seen.append(i)
        if i == 1:
            raise error
        return i

    register(step=step)
    with pytest.raises(KeyboardInterrupt) as caught:
        run(kernel, np.zeros(4, "f4"))
    assert caught.value is error and seen == [0, 1]


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_view_that_is_kept_stays_valid(register, size):
    x, temporary, kept = tensor("x", 1), tensor("temporary", size), []
    register(keep=lambda *views: kept.extend(views))
    body = ir.Allocate(temporary), *build.fill(temporary, load(x, 0), Names())
    kernel = pipeline.build(
        program([x], *body, call("keep", window(temporary, [0], [size]), window(x, [0], [1]))), TINY
    )
    for value in range(3):
        run_build(kernel, np.full(1, value, "f4"))
    gc.collect()
    assert [set(view.tolist()) for view in kept] == [{0}, {0}, {1}, {1}, {2}, {2}]


def test_threads_and_kernels_within_calls(register):
    x = tensor("x", 64, dtype=INT64)
    add_one = loop(I, 64, store(x, [I], linear.add(load(x, I), 1)))
    executable = Executable(pipeline.build(program([x], add_one, call("again", window(x, [0], [64]))), TINY))

    def run(array):
        executable.run([array], (), executable.extents())

    def again(array):
        if array[0] < 0:
            run(array)
        elif array[1] % 2:
            raise ValueError(int(array[1]))

    def work(depth):
        array = np.array([-depth, *[0] * 63])
        try:
            run(array)
        except ValueError as error:
            return -error.args[0]
        return array[63]

    register(again=again)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, list(range(1, 21)) * 10)) == [n * (-1) ** n for n in range(1, 21)] * 10


def around_calls():
    """Programs in which a pass or the planner would gain by moving something past a call."""
    x, y, t, s = tensor("x", 8, 8), tensor("y", 8, 8), tensor("t", 8), tensor("s")
    zero, whole = build.const(0, FLOAT32), window(x, (0, 0), (8, 8))
    cell, bump = load(x, 0, 0), call("bump", whole)
    plus = lambda a, b: build.op("add", a, b)  # noqa: E731
    term = build.op("mul", load(x, I, K), load(x, K, J))
    bodies = {
        "named value": (ir.Allocate(s), store(s, (), cell), bump, store(y, (0, 0), load(s))),
        "held cell": (loop(I, 8, store(x, (0, 0), plus(cell, load(y, I, 0))), bump),),
        "column order": (loop(I, 8, loop(J, 8, store(y, (J, I), load(x, J, I)), call("note", I, J))),),
        "two nests": (loop(I, 8, call("note", I)), loop(J, 8, call("note", ir.Text("second"), J))),
        "two calls": (loop(I, 8, call("note", I), loop(J, 8, store(y, (J, I), zero), call("note", I, J))),),
        "same in every iteration": (loop(I, 8, store(y, (0, I), cell), bump),),
        "filled temporary": (
            ir.Allocate(t),
            loop(I, 8, store(t, [I], zero)),
            loop(J, 8, call("bump", window(t, [0], [8])), store(y, (0, J), load(t, J))),
        ),
        "product": (
            loop(I, 8, loop(J, 8, loop(K, 8, store(y, (I, J), plus(load(y, I, J), term))), call("note", I, J))),
        ),
        "reduction outside": (
            loop(K, 8, loop(I, 8, loop(J, 8, store(y, (I, J), plus(load(y, I, J), term)), call("note", I, J, K)))),
        ),
        "seen between stores": (
            loop(I, 8, store(x, (I, 0), zero)),
            call("note", window(x, (0, 0), (8, 8), "array", False)),
            loop(J, 8, store(x, (J, 0), load(y, J, 0))),
        ),
        "hinted": (loop(I, 8, loop(J, 8, call("note", I, J), hint="vectorize"), hint="parallel"),),
    }
    return [pytest.param(program([x, y], *body), id=name) for name, body in bodies.items()]


@pytest.mark.parametrize("kernel", around_calls())
def test_nothing_moves_past_a_call(kernel, register):
    seen = []
    register(bump=lambda view: np.add(view, 1, out=view), note=lambda *args: seen.append(repr(args)))
    data = np.arange(128, dtype="f4").reshape(2, 8, 8) % 9
    expected, calls = interpreted(kernel, *data), seen.copy()
    seen.clear()
    built = pipeline.build(kernel, TINY)
    assert_array_equal(run_build(built, *data), expected)
    assert seen == calls
    assert {each.kind for each in loops_in(built.scheduled.body) if calls_out(each.body)} <= {ir.LoopKind.SERIAL}
