"""ir_builder and tvm_compute functions as kernels and primitives."""

import builtins
import ctypes
import inspect
import pickle
import traceback
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import Tensor, UserDefined, te
from hybrid.model.primitive import PrimitiveWithInfer, prim_attr_register
from hybrid.te import compute, reduce_axis

X = np.arange(12, dtype="float32").reshape(3, 4)
Y = X[::-1] ** 2


def row_total(x):
    k = reduce_axis((0, x.shape[1]))
    return compute((x.shape[0],), lambda i: te.sum(x[i, k], axis=k))


def blend_body(ins, outs, weight):
    ib = tvm.ir_builder.create()
    with ib.for_range_n(ins[0].shape, "i") as at:
        ib.store(outs[0], at, ib.load(ins[0], at) + weight * ib.load(ins[1], at))
    return ib.get()


def blend(inputs, attrs):
    weight = attrs["weight"].value if "weight" in attrs else 1
    return tvm.extern(inputs[0].shape, inputs, lambda ins, outs: blend_body(ins, outs, weight))


def blend_each(a, b, weight=1):
    return tvm.te.extern(a.shape, [a, b], lambda ins, outs: blend_body(ins, outs, weight))


def blend_compute(a, b, weight):
    return tvm.compute(a.shape, lambda *at: a[at] + weight * b[at])


def blend_packed(inputs, attrs):
    a, b = inputs
    return akg.tvm.compute(a.shape, lambda *at: a[at] + attrs.get("weight") * b[at])


def blend_keywords(a, b, **attrs):
    return tvm.compute(a.shape, lambda *at: a[at] + attrs["weight"].astype(a.dtype) * b[at])


def blend_list(tensors, weight):
    return tvm.compute(tensors[0].shape, lambda *at: tensors[0][at] + weight.value * tensors[1][at])


def blend_script(a, b, weight):
    c = output_tensor(a.shape, a.dtype)
    for at in grid(a.shape):
        c[at] = a[at] + weight * b[at]
    return c


BLENDS = [blend, blend_each, blend_compute, blend_packed, blend_keywords, blend_list]


@pytest.mark.parametrize("function", BLENDS)
def test_conventions(function):
    kernel = hybrid.kernel(function)
    assert_array_equal(kernel(X, Y, weight=3), X + 3 * Y)
    assert_array_equal(kernel.interpret([X, Y], weight=0.5), X + Y / 2)
    assert "tvm" not in globals() and not hasattr(builtins, "tvm")


@pytest.mark.parametrize("function", [*BLENDS, blend_script])
def test_a_primitives_attributes_reach_every_kind(function):
    primitive = UserDefined(function).add_prim_attr("weight", 3).add_prim_attr("tile_format", "x")
    assert_array_equal(primitive(Tensor(X), Tensor(Y)).asnumpy(), X + 3 * Y)
    assert primitive.infer_shape((5, 2), (5, 2)) == (5, 2)
    assert primitive.infer_dtype("float16", "float16") == "float16"


def test_attributes_by_position_and_as_a_dict():
    assert_array_equal(hybrid.kernel(blend_compute)(X, Y, 3), X + 3 * Y)
    assert_array_equal(UserDefined(blend_compute).add_prim_attr("other_name", 3)(X, Y), X + 3 * Y)
    assert_array_equal(UserDefined(blend).add_prim_attr("weight", 2)(X, Y, weight=3), X + 3 * Y)
    kernel = hybrid.kernel(blend)
    for result in (kernel([X, Y], {"weight": 3}), kernel(X, Y, attrs={"weight": 3}), kernel(X, 3 * Y)):
        assert_array_equal(result, X + 3 * Y)
    with pytest.raises(hybrid.CompileError, match="wrong arguments"):
        hybrid.kernel(blend_compute)(X, Y, wieght=3)


def test_a_name_alone_does_not_make_a_list_nor_a_missing_attribute_spread_one():
    def doubled(inputs):
        return compute((4,), lambda i: inputs[i] * 2)

    def picked(parts, which):
        return compute((4,), lambda i: parts[which][i])

    assert_array_equal(hybrid.kernel(doubled).interpret(X[1]), 2 * X[1])
    assert_array_equal(UserDefined(picked).add_prim_attr("which", 1)([X[0], X[1]]), X[1])


def test_a_helper_is_followed_through_a_librarys_wrapper():
    limit = 5
    capped = te.comm_reducer(lambda a, b: te.min(a + b, limit), lambda dtype: te.const(0, dtype))

    @te.tag_scope("capped")
    def helper(x):
        k = reduce_axis((0, 4))
        return compute((1,), lambda _: capped(x[k], axis=k))

    kernel = hybrid.kernel(lambda x: helper(x))
    assert kernel.interpret(X[1]) == 5
    limit = 9
    assert kernel.interpret(X[1]) == 9


def test_primitives_of_every_kind_join_a_graph():
    first, second = UserDefined(blend, shape=lambda a, b: a), UserDefined(row_total, dtype=lambda x: x)
    assert_array_equal(hybrid.jit(lambda a, b: second(first(a, b, weight=2)))(X, Y), (X + 2 * Y).sum(1))


def test_an_input_whose_address_is_taken_is_copied_if_it_is_strided():
    @hybrid.register_func("test_kinds.first_two", override=True)
    def first_two(source, target):
        ctypes.memmove(target, source, 8)

    def copied(x):
        return te.extern(
            (2,), [x], lambda ins, outs: tvm.call_packed("test_kinds.first_two", ins[0].data, outs[0].data)
        )

    assert_array_equal(hybrid.kernel(copied)(X[:, 1]), X[:2, 1])


def test_attributes_of_other_types():
    def padded(x, widths, mode, double=False):
        assert isinstance(widths, list) and mode == "zeros"
        before, after = widths
        inside = lambda i: te.all(i >= before, i < x.shape[0] + before)  # noqa: E731
        scale = 2 if double is True else 1
        return compute((x.shape[0] + before + after,), lambda i: te.if_then_else(inside(i), x[i - before] * scale, 0))

    assert_array_equal(hybrid.kernel(padded).interpret(X[1], [1, 2], "zeros", double=True), np.pad(2 * X[1], (1, 2)))


def test_what_may_be_returned():
    def scheduled(x):
        y = row_total(x)
        s = te.create_schedule(y.op)
        s[y].split(y.op.axis[0], factor=2)
        return s, [x, y]

    def run(function):
        return hybrid.kernel(function, func_type="tvm_compute")

    total, same, again = run(lambda x: [y := row_total(x), x, y])(X)
    assert same is X and again is total
    assert run(lambda x: x)(X) is X
    for function in (lambda x: (row_total(x), {"tile": 2}), scheduled):
        assert_array_equal(run(function)(X), X.sum(1))
    assert "outer" in run(scheduled).compile(X).ir
    with pytest.raises(hybrid.CompileError, match="returns nothing"):
        run(lambda x: None)(X)
    with pytest.raises(hybrid.CompileError, match="`n` a value"):
        run(lambda x: compute((2,), lambda i: x[0, i] * te.var("n")))(X)


def test_calls_work_as_they_do_for_hybrid_functions():
    kernel, out = hybrid.kernel(row_total), np.empty(3, "float32")
    with hybrid.profile() as seen:
        assert kernel(X, out=out) is out
    assert [launch.name for launch in seen.launches] == ["row_total"]
    assert_array_equal(out, X.sum(1))
    assert_array_equal(kernel(X.T[::-1]), X.sum(0)[::-1])
    assert_array_equal(kernel(X.astype(">f4")), X.sum(1))
    assert "  # " in kernel.explain(X) and "for " in kernel.compile(X).ir
    assert isinstance(kernel.interpret(Tensor(X)), Tensor)


def test_strict_sums_in_order():
    x = np.random.default_rng(0).standard_normal((1, 300)).astype("float32")
    assert hybrid.kernel(row_total, strict=True)(x)[0] == x[0].cumsum()[-1]


def test_operands_do_not_recompile():
    def mix(x, rate, shift):
        return compute(x.shape, lambda i, j: x[i, j] * (1 - rate) + shift if rate < 1 else x[i, j] - shift)

    kernel = hybrid.kernel(mix)
    kernel(X, 0.5, 7)
    with hybrid.profile() as seen:
        for rate, shift in ((0.25, 2), (-3.0, -9)):
            assert_array_equal(kernel(X, rate, shift), X * (1 - rate) + shift)
    assert seen.compiles == 0
    assert_array_equal(kernel(X, 2.0, 5), X - 5)


def test_new_shapes_share_a_build():
    def row_mean(x):
        total = row_total(x)
        return compute(total.shape, lambda i: total[i] / x.shape[1])

    kernel = hybrid.kernel(row_mean)
    with hybrid.profile() as seen:
        for n in range(2, 9):
            x = np.arange(n * (n + 3), dtype="float32").reshape(n, -1)
            assert_allclose(kernel(x), x.mean(1), rtol=1e-6)
    assert seen.compiles == 3


@pytest.mark.parametrize(
    "is_special",
    [lambda n: bool(n == 5), lambda n: int(n) == 5, lambda n: getattr(n, "value", 0) == 5, lambda n: str(n) == "5"],
)
def test_a_branch_on_a_size_is_never_baked_in(is_special):
    kernel = hybrid.kernel(lambda x: compute(x.shape, lambda i: x[i] + (100 if is_special(x.shape[0]) else 1)))
    assert [kernel(np.zeros(n, "int32"))[0] for n in (2, 3, 4, 5, 6)] == [1, 1, 1, 100, 1]


def test_captured_values_and_helpers_are_checked():
    table, settings, weights, traces = {"a": [1]}, types.SimpleNamespace(b=10), np.zeros(1), []

    def helper(value):
        return value

    def read(options):
        return options.b

    @hybrid.kernel
    def shifted(x):
        traces.append(1)
        return compute(x.shape, lambda i: helper(x[i]) + (table.get("a")[0] + read(settings) + int(weights[0])))

    x = np.ones(1, "int32")
    assert [shifted(x)[0], shifted(x)[0], len(traces)] == [12, 12, 1]
    table["a"][0] = 2
    assert shifted(x) == 13
    settings.b = 20
    assert shifted(x) == 23
    weights[0] = 100
    assert shifted(x) == 123

    def helper(value):  # noqa: F811
        return -value

    assert shifted(x) == 121


def test_a_method_reads_its_object():
    class Scale:
        factor = 2

        @hybrid.kernel
        def apply(self, x):
            return compute(x.shape, lambda *at: x[at] * self.factor)

    scale = Scale()
    assert_array_equal(scale.apply(X), 2 * X)
    scale.factor = 3
    assert_array_equal(scale.apply.interpret(X), 3 * X)


def test_an_exception_keeps_its_traceback():
    def wrong(x):
        return compute(x.shape, lambda i, j: x[i, j, 0] * 2)

    with pytest.raises(hybrid.CompileError, match="rank 2") as caught:
        hybrid.kernel(wrong)(X)
    assert "wrong" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    with pytest.raises(IndexError, match="out of range"):
        hybrid.kernel(lambda x: compute(x.shape, lambda i: x[i - 1]))(X[0])


@pytest.mark.parametrize("function", [blend, blend_packed])
def test_pickling(function):
    copy = pickle.loads(pickle.dumps(UserDefined(function).add_prim_attr("weight", 3)))
    assert_array_equal(copy(X, Y), X + 3 * Y)


def test_pickling_keeps_imported_names_and_the_kind():
    assert_array_equal(pickle.loads(pickle.dumps(hybrid.kernel(row_total))).interpret(X), X.sum(1))
    assert pickle.loads(pickle.dumps(hybrid.kernel(lambda x: x, func_type="ir_builder"))).func_type == "ir_builder"


class FromSource(PrimitiveWithInfer):
    @prim_attr_register
    def __init__(self, func_source_str, func_type, weight=3):
        self.add_prim_attr("akg", True)

    def infer_shape(self, first, second):
        return first if self.weight == 3 else (1,)


@pytest.mark.parametrize("function", [blend_packed, blend_script])
def test_a_primitive_compiles_from_its_attributes_whatever_kind_they_claim(function):
    text = inspect.getsource(function)
    assert_array_equal(FromSource(text, "ir_builder")(Tensor(X), Tensor(Y)).asnumpy(), X + 3 * Y)
    with pytest.raises(hybrid.ShapeError, match=r"is \(1,\), but"):
        FromSource(text, "hybrid", weight=1)(X, Y)


def test_a_primitive_needs_a_function_that_we_can_run():
    with pytest.raises(hybrid.CompileError, match="no function to run"):
        PrimitiveWithInfer("Empty")(X)
    with pytest.raises(hybrid.CompileError, match="tbe"):
        FromSource("def f(x): return x", "tbe")(X)


def test_a_hybrid_function_may_use_tvms_scalar_functions():
    def f(x):
        from math import tau

        y = output_tensor(x.shape, x.dtype)
        for i in range(x.shape[0]):
            y[i] = tvm.if_then_else(te.all(i > 0, i < 3), te.max(tvm.exp(x[i]), 4), tvm.const(tau, "float32"))
        return y

    kernel = hybrid.kernel(f)
    for result in (kernel(X[0]), kernel.interpret(X[0])):
        assert_allclose(result, [2 * np.pi, 4, np.exp(2), 2 * np.pi], rtol=1e-6)


class Steps:
    def double(self, a):
        return tvm.compute(a.shape, lambda *at: 2 * a[at])

    @staticmethod
    def shift(a):
        return tvm.compute(a.shape, lambda *at: a[at] + 1)


def test_tvm_is_supplied_to_methods():
    def stepped(a):
        return Steps.shift(Steps().double(a))

    assert_array_equal(hybrid.kernel(stepped)(X), 2 * X + 1)
    assert "tvm" not in globals()


def test_the_supplied_tvm_has_the_submodules_of_both_versions():
    def reversed_through_shared(a):
        def body(ins, outs):
            ib, thread = tvm.ir_builder.create(), tvm.thread_axis("threadIdx.x")
            ib.scope_attr(thread, "thread_extent", 4)
            shared = ib.allocate("float32", 4, scope="shared")
            shared[thread] = ib.load(ins[0], thread) + tvm.tir.generic.cast(thread, "float32")
            ib.emit(tvm.make.Call(None, "tvm_storage_sync", ["shared"], tvm.expr.Call.Intrinsic, None, 0))
            ib.store(outs[0], thread, tvm.tir.expr.Select(thread > 0, shared[3 - thread], 0.0))
            return ib.get()

        return tvm.extern(a.shape, [a], body)

    assert hybrid.kernel(reversed_through_shared)(X[0]).tolist() == [0, 4, 2, 0]
