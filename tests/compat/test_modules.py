"""`lower`, `build`, the modules that they give, nd arrays and the registry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import nd, te, tir
from hybrid.compat.modules import IRModule, load_module
from hybrid.compat.ndarray import get_global_func
from hybrid.errors import CompileError, DeviceError, HybridError, ShapeError
from hybrid.runtime import executable


def reversal(n=None):
    n = te.var("n") if n is None else n
    x = te.placeholder((n,), name="x")
    y = te.compute((n,), lambda i: x[n - 1 - i] + 1, name="y")
    return te.create_schedule(y.op), [x, y]


def floats(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype="float32").reshape(shape)


def check(reverse, size=5):
    out = np.zeros(size, "float32")
    reverse(floats(size), out)
    assert_array_equal(out, floats(size)[::-1] + 1)


def hand_made(*scalars, strides=None, step=1):
    """Adds `step` and the cells of `x` to those of `y`."""
    x, y = (tir.decl_buffer((2, 3), name=name, strides=strides) for name in "xy")
    ib = hybrid.ir_builder.create()
    with ib.for_range_n(x.shape) as at:
        ib.store(y, at, ib.load(y, at) + ib.load(x, at) + step)
    return tir.PrimFunc([x, y, *scalars], ib.get())


@pytest.fixture(scope="module")
def reverse():
    return hybrid.build(*reversal(), name="reverse")


class Exporter:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def unaligned(array):
    result = np.empty(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


@pytest.mark.parametrize(
    "dress",
    [nd.array, hybrid.Tensor, Exporter, unaligned, lambda a: a.astype(">f4"), lambda a: np.repeat(a[::-1], 2)[::-2]],
)
def test_every_kind_of_array_is_written_in_place(reverse, dress):
    out = dress(np.zeros(6, "float32"))
    reverse(dress(floats(6)), out)
    assert_array_equal(np.from_dlpack(out) if dress is Exporter else np.asarray(out), [6, 5, 4, 3, 2, 1])


def test_an_output_may_overlap_an_input(reverse):
    data = floats(40)
    reverse(data, data)
    assert_array_equal(data, range(40, 0, -1))
    reverse(data[:30], data[10:])
    assert_array_equal(data[10:], range(12, 42))


def test_writes_that_have_no_plain_meaning_are_refused(reverse):
    with pytest.raises(CompileError, match="`y`, which is read-only"):
        reverse(floats(3), np.broadcast_to(floats(3), (3,)))
    data = floats(2, 3)
    with pytest.raises(CompileError, match="`y`, which shares memory with `x`"):
        hybrid.build(hand_made())(data, data)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([floats(3)], r"reverse takes 2 arguments \(x, y\), but was given 1"),
        ([floats(3), floats(4)], r"(?s)argument 2 of reverse, `y`, has the shape \(4,\), not \(3,\).*n is 3, from `x`"),
        ([floats(3, 1), floats(3)], "`x`, has the shape .* its rank must be 1"),
        ([floats(3), np.zeros(3)], "`y`, has dtype float64, not float32"),
        ([[1.0, 2.0], floats(2)], "`x`, is a list, not an array"),
        ([np.ma.array(floats(2)), floats(2)], "`x`, is a MaskedArray"),
    ],
)
def test_wrong_arguments_are_named(reverse, args, message):
    check(reverse, 3)
    with pytest.raises(ShapeError, match=message):
        reverse(*args)


def test_sizes_are_solved_for():
    n, m = te.var("n"), te.var("m")
    x, w = te.placeholder((2 * n + 1,), name="x"), te.placeholder((n * m,), name="w")
    y = te.compute((n * m,), lambda i: w[i] + x[2 * n] * m, name="y")
    module, out = hybrid.build(y, [w, x, y]), np.zeros(6, "float32")
    module(floats(6), floats(5), out)
    assert_array_equal(out, floats(6) + 12)
    module(floats(0), floats(1), floats(0))
    for size in (0, 4):
        with pytest.raises(ShapeError, match=rf"`x`, has the shape \({size},\), which is .* for no `n`"):
            module(floats(6), floats(size), out)
    with pytest.raises(CompileError, match=r"the value of `.` does not follow"):
        hybrid.build(te.create_schedule((z := te.compute((n * m,), lambda i: w[i])).op), [w, z])


def test_scalars_and_sizes_as_arguments():
    n, scale = te.var("n"), te.var("scale", "float32")
    y = te.compute((n // 2,), lambda i: scale * (i + n), name="y")
    module, out = hybrid.build(te.create_schedule(y.op), [n, scale, y, te.var("unused")]), np.zeros(2, "float32")
    for size, factor in [(4, 0.5), (np.int64(5), 2), (tir.const(5), np.float32(-1))]:
        module(size, factor, out, 0)
        assert_array_equal(out, factor * (floats(2) + int(size)))
    for size, message in [(6, r"not \(3,\)"), (-1, "cannot be -1"), (4.0, "must be an integer")]:
        with pytest.raises(ShapeError, match=message):
            module(size, 1.0, out, 0)
    with pytest.raises(ShapeError, match="`unused`, must be an integer of int32"):
        module(4, 1.0, out, 2**31)


def test_declared_strides():
    stride = te.var("stride")
    module, x, y = hybrid.build(hand_made(stride, strides=[stride, 1])), floats(2, 5), floats(2, 5)
    module(x[:, 1:4], y[:, :3], 5)
    assert_array_equal(y, floats(2, 5) + np.pad(x[:, 1:4] + 1, [(0, 0), (0, 2)]))
    with pytest.raises(ShapeError, match=r"`x`, does not have the strides \(7, 1\)"):
        module(x[:, 1:4], y[:, :3], 7)


def test_stride_variables_offsets_and_broadcasting():
    shapes = [(te.var("rows"), te.var("columns")) for _ in range(3)]
    x, w = te.placeholder(shapes[0]), te.placeholder(shapes[1])
    y = te.compute(shapes[2], lambda i, j: x[i, j] + w[i, j])
    binds = {
        x: tir.decl_buffer(x.shape, strides=[te.var("a"), te.var("b")], offset_factor=1),
        w: tir.decl_buffer(w.shape, buffer_type="auto_broadcast"),
    }
    module = hybrid.build(te.create_schedule(y.op), [x, w, y], binds=binds)
    data, out = floats(5, 8).T[1::2, 2:], np.zeros((4, 3), "float32")
    for other in (floats(1, 3), floats(4, 1), floats(4, 3)):
        module(data, other, out)
        assert_array_equal(out, data + other)
    for layout in (data[::-1], unaligned(data), data[:1], out):
        expected, rows = layout + 1, len(layout)
        module(layout, np.ones((1, 1), "float32"), out[:rows])
        assert_array_equal(out[:rows], expected)


def test_only_the_planner_compiles_again_for_large_sizes(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    schedule, (x, y) = reversal()
    for expected in ([1, 1, 1, 2, 2], [1] * 5):
        with hybrid.profile() as seen:
            module, counts = hybrid.build(schedule, [x, y]), []
            for size in (0, 1, 2047, 2048, 9999):
                check(module, size)
                counts.append(seen.compiles)
        assert counts == expected
        schedule[y].vectorize(schedule[y].split(schedule[y].leaf_iter_vars[-1], 8)[1])


def test_what_lower_gives_can_be_read_and_built():
    lowered = hybrid.lower(*reversal(5), simple_mode=True)
    assert isinstance(lowered["main"].body, tir.For) and lowered.body is lowered["main"].body
    assert list(lowered.functions) == ["main"] and "for" in str(lowered)
    for source in (lowered, [lowered], {"llvm": lowered}, lowered["main"], IRModule.from_expr(lowered["main"])):
        check(hybrid.build(source))
    module = hybrid.build([hybrid.lower(*reversal(5), name="first"), hybrid.lower(hand_made(), name="second")])
    out = floats(2, 3)
    module.get_function("second")(floats(2, 3), out)
    assert_array_equal(out, 2 * floats(2, 3) + 1)
    check(module[module.entry_name])
    with pytest.raises(HybridError, match="no function `third`"):
        module["third"]
    with pytest.raises(CompileError, match="two functions are called `main`"):
        hybrid.build([lowered, lowered])
    with pytest.raises(CompileError, match="needs the arguments"):
        hybrid.build(reversal()[0])
    with pytest.raises(CompileError, match="cannot lower a str"):
        hybrid.build("x + 1")


def test_targets_and_devices():
    for target in ("llvm -mcpu=skylake-avx512", "c", {"kind": "llvm"}):
        check(hybrid.build(*reversal(5), target, "stackvm"))
        assert nd.device(target) == nd.cpu(0) and nd.device(target).exist
    assert not nd.gpu(99).exist and str(nd.device("nvptx", 1)) == "cuda(1)"
    for attempt in (
        lambda: hybrid.build(*reversal(5), "cuda -arch=sm_80")(np.ones(5, "f"), np.ones(5, "f")),
        lambda: hybrid.build({"opencl": hybrid.lower(*reversal(5))}),
        lambda: hybrid.build(*reversal(5), target="lvm"),
        lambda: nd.array([1], ctx=nd.cuda(99)),
        nd.cuda(99).sync,
    ):
        with pytest.raises(DeviceError):
            attempt()


def test_sources(reverse, tmp_path):
    marks = {"": "def reverse(frame", "ir": "x: float32[n]", "ll": "define ", "asm": "hybrid_0:"}
    assert [form for form, mark in marks.items() if mark not in reverse.get_source(form)] == []
    reverse.save(tmp_path / "code.ll")
    assert marks["ll"] in (tmp_path / "code.ll").read_text() and reverse.imported_modules == []
    with pytest.raises(HybridError, match="unsupported"):
        reverse.save(tmp_path / "code.o")


def test_export_and_load(reverse, tmp_path, monkeypatch):
    path = tmp_path / "reverse.so"
    reverse.export_library(path)
    check(load_module(path)["reverse"], 7)
    for content, message in [(path.read_bytes()[:-1], "damaged"), (b"\x7fELF", "not written by hybrid")]:
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(HybridError, match=message):
            load_module(tmp_path / "other")
    monkeypatch.setattr("hybrid.compat.modules._FORMAT", 0)
    with pytest.raises(HybridError, match="another format"):
        load_module(path)


def test_time_evaluator(reverse):
    with hybrid.profile() as seen:
        result = reverse.time_evaluator(reverse.entry_name, nd.cpu(), number=4, repeat=3)(floats(3), floats(3))
    assert len(seen.launches) == 1 + 4 * 3
    assert_allclose([result.mean, result.median], [np.mean(result.results), np.median(result.results)])


def test_nd_arrays():
    source = floats(2, 3)
    array = nd.array(source, nd.cpu())
    source[0, 0] = array.numpy()[0, 1] = 9
    assert (array.shape, array.dtype, array.device, array.ctx) == ((2, 3), "float32", nd.cpu(), nd.cpu())
    assert_array_equal(array.copyto(nd.cpu()).asnumpy(), floats(2, 3))
    assert_array_equal(array.copyto(nd.empty((2, 3), "int8")).numpy(), floats(2, 3))
    for shared in (np.asarray(array), np.from_dlpack(array), nd.from_dlpack(array), nd.from_dlpack(array.to_dlpack())):
        assert np.shares_memory(shared, array) and np.asarray(shared).flags.writeable
    vectors = nd.empty((tir.const(2),), "float32x3").copyfrom(source)
    assert (vectors.shape, vectors.dtype, vectors.numpy().shape) == ((2,), "float32x3", (2, 3))
    for attempt in (
        lambda: array.copyfrom(floats(3)),
        lambda: nd.empty((te.var("n"),)),
        lambda: nd.empty(-1),
        lambda: nd.array(["text"]),
        lambda: nd.from_dlpack(3),
    ):
        with pytest.raises(ShapeError):
            attempt()


def test_registered_functions_get_nd_arrays():
    x = te.placeholder((4,))
    y = te.extern((4,), [x], lambda ins, outs: tir.call_packed("scaled_copy", ins[0], outs[0], 3))
    module, out = hybrid.build(y, [x, y]), nd.empty((4,))

    @hybrid.register_func
    def scaled_copy(source, target, scale):
        target.copyfrom(source.numpy() * scale)

    module(floats(4), out)
    assert_array_equal(out.numpy(), floats(4) * 3)
    with pytest.raises(HybridError, match="already registered"):
        hybrid.register_func("scaled_copy", scaled_copy)
    hybrid.register_func("scaled_copy", override=True)(lambda source, target, _: source.copyto(target))
    module(floats(4), out)
    assert_array_equal(out.numpy(), floats(4))
    get_global_func("scaled_copy")(np.ones(4), out, 0)
    assert_array_equal(out.numpy(), np.ones(4))
    del executable.FUNCTIONS["scaled_copy"]
    assert get_global_func("scaled_copy", allow_missing=True) is None
    with pytest.raises(ValueError, match="no function is registered"):
        get_global_func("scaled_copy")
