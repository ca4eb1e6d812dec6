"""`ops.Custom` and its registrations, in both modes."""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, ShapeError, Tensor, context, nn, ops
from hybrid.ops import Custom, CustomRegOp, DataType, custom_info_register

rng = np.random.default_rng(0)
X, Y = rng.standard_normal((2, 3, 4)).astype("float32")


@pytest.fixture(params=[context.PYNATIVE_MODE, context.GRAPH_MODE], ids=["eager", "graph"])
def run(request):
    """Calls a function as the `construct` of a cell, on Tensors that have their own memory."""

    def call(function, *arrays):
        cell = nn.Cell()
        cell.construct = function
        return cell(*(Tensor(array.copy()) for array in arrays))

    context.set_context(mode=request.param)
    yield call
    context.reset_context()


def unary(target=None):
    return CustomRegOp().input(0, "x").output(0, "y").target(target)


AFFINE = (
    unary("CPU")
    .attr("scale", "required", "float")
    .attr("shift", "optional", "int", 1)
    .dtype_format(DataType.F32_Default, DataType.F32_Default)
    .dtype_format(DataType.F16_None, DataType.None_None)
    .get_op_info()
)


@ops.kernel(reg_info=AFFINE, compile_attrs={"enable_double_buffer": False})
def affine(x, factor, shift):
    y = output_tensor(x.shape, x.dtype)
    for at in grid(x.shape):
        y[at] = x[at] * factor + shift
    return y


@custom_info_register(AFFINE)
def affine_compute(x, scale, shift):
    return tvm.compute(x.shape, lambda *at: x(*at) * scale.value + shift.value)


@custom_info_register(json.dumps(AFFINE))
def affine_builder(inputs, attrs):
    def body(ins, outs):
        ib = tvm.ir_builder.create()
        with ib.for_range_n(ins[0].shape, "i") as i:
            ib.store(outs[0], i, ib.load(ins[0], i) * attrs["scale"].value + attrs["shift"].value)
        return ib.get()

    return tvm.extern(inputs[0].shape, list(inputs), body, dtype=inputs[0].dtype)


@custom_info_register(AFFINE)
def affine_python(x, factor, shift):
    return x * factor + shift


def accumulate(a, b):
    before = output_tensor(a.shape, a.dtype)
    for at in grid(a.shape):
        before[at] = b[at]
        b[at] += a[at]
    return before, b


def total(tensors):
    y = output_tensor(tensors[0].shape, tensors[0].dtype)
    for at in grid(y.shape):
        for tensor in tensors:
            y[at] += tensor[at]
    return y


@pytest.mark.parametrize(
    ("function", "func_type"),
    [
        (affine, "hybrid"),
        (affine, "pyfunc"),
        (affine_compute, "akg"),
        (affine_builder, "akg"),
        (affine_python, "pyfunc"),
    ],
)
def test_attributes_follow_the_tensors(run, function, func_type):
    op = Custom(function, lambda x, _: x, lambda x: x, func_type)
    results = run(lambda x: (op(x, 2), op(x, 0.5, 3), op(x, shift=-1, scale=2)), X)
    assert_allclose(results, [2 * X + 1, X / 2 + 3, 2 * X - 1], atol=1e-6)


def test_a_custom_operator_fuses_with_its_neighbours():
    op = Custom(affine).add_prim_attr("scale", 3.0)
    with hybrid.profile() as seen:
        assert_allclose(hybrid.jit(lambda x: ops.relu(op(-x)))(X), np.maximum(1 - 3 * X, 0), atol=1e-6)
    assert len(seen.launches) == 1


def test_in_place_and_several_outputs(run):
    op = Custom(accumulate, lambda a, b: (a, b), lambda a, b: (a, b), "akg")
    assert op.attrs["inplace_assign_output"] == ((1, 1),) and "inplace_assign_output" not in Custom(affine).attrs
    assert_allclose(run(lambda x, y: (y * 2, *op(x, y), y * 2), X, Y), [2 * Y, Y, X + Y, 2 * (X + Y)])


def test_a_list_is_one_input(run):
    info = CustomRegOp().input(0, "x", "dynamic").output(0, "y").dtype_format(*[DataType.F32_None] * 2).get_op_info()
    op = Custom(total, lambda x: (x[0],), lambda x: (x[0],), reg_info=info)
    (result,) = run(lambda x, y: op([x, y, x]), X, Y)
    assert_allclose(result, X + Y + X, rtol=1e-6)
    with pytest.raises(ShapeError, match=r"not for \(float16/float32\)"):
        run(lambda x, y: op([x, y]), X, np.float16(Y))


def test_python_functions(run):
    seen = []
    note = Custom(lambda x: seen.append(x.copy()), (), (), "pyfunc")
    count = Custom(lambda x: (x > 0).sum(), (), hybrid.int32, "pyfunc")
    both = Custom(lambda x, y: (x + y, x.T), lambda x, y: (x, x[::-1]), [hybrid.float32] * 2, "pyfunc")
    nothing, counted, (added, turned) = run(lambda x, y: (note(-x), count(x), both(x, y)), X, Y)
    assert nothing is None and (counted.dtype, counted.item()) == ("int32", (X > 0).sum())
    assert_array_equal([seen[0], added, turned.T], [-X, X + Y, X])
    with pytest.raises(ShapeError, match=r"gave float32 \(3, 4\), but declares float32 \(4,\)"):
        run(Custom(np.exp, (4,), hybrid.float32, "pyfunc"), X)


def test_registered_dtypes_are_enforced(run):
    with pytest.raises(
        ShapeError, match=r"for \(float32\) -> \(float32\) or \(float16\) -> \(any\), but not for \(int"
    ):
        run(lambda x: Custom(affine)(x, 2.0), np.int32(X))
    widening = unary().dtype_format(DataType.F32_Default, DataType.F64_Default).get_op_info()
    with pytest.raises(ShapeError, match=r"not for \(float32\) -> \(float32\)"):
        run(lambda x: Custom(affine, reg_info=widening)(x, 2.0, 1), X)


def test_other_targets_apply_only_where_the_cpu_has_no_registration():
    cpu, gpu, ascend = (
        unary(target).dtype_format(pair, pair).get_op_info()
        for target, pair in (("CPU", DataType.I8_None), ("GPU", DataType.F16_None), ("Ascend", DataType.F32_5HD))
    )
    assert_array_equal(Custom(np.abs, X.shape, X.dtype, "pyfunc", reg_info=(gpu, ascend))(X), abs(X))
    with pytest.raises(ShapeError, match="int8"):
        Custom(np.abs, X.shape, X.dtype, "pyfunc", reg_info=(cpu, ascend))(X)


def test_defaults_given_as_text():
    info = unary().attr("axes", "optional", "listInt", "1,2").attr("exact", "optional", "bool", "False").get_op_info()
    op = Custom(print, (), (), "pyfunc", reg_info=info)
    assert (op.attrs["axes"], op.attrs["exact"]) == ([1, 2], False)


def test_a_custom_operator_pickles_and_keeps_its_bprop():
    op = pickle.loads(pickle.dumps(Custom(affine, bprop=affine_python)))
    assert op.bprop is affine_python and ops.ms_kernel is ops.ms_hybrid is ops.kernel
    assert_allclose(op(X, 2.0), affine(X, 2.0, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Custom("add.so:Add", (1,), "float32", "aot"), "needs MindSpore's own toolchain"),
        (lambda: Custom(affine, func_type="python"), "is unknown"),
        (lambda: Custom(np.exp, func_type="pyfunc"), "out_shape and out_dtype"),
        (lambda: Custom(np.exp, ((1,), (1,)), "float32", "pyfunc")(X), "2 shapes, but 1 dtypes"),
        (lambda: Custom(affine)(X), "needs the attribute `scale`"),
        (lambda: Custom(affine)(X, "two"), "type float"),
        (lambda: Custom(affine)(X, 1.0, 0.5), "type int"),
        (lambda: Custom(affine)(X, 1.0, 2, 3), r"Call it with \(x, scale, shift\)"),
        (lambda: Custom(affine, (3,))(X, 1.0), r"is \(3,\), but the kernel makes \(3, 4\)"),
        (lambda: Custom(affine, reg_info=(AFFINE, unary("GPU").get_op_info())), "differ in their attributes"),
        (lambda: Custom(affine, reg_info=unary()), "get_op_info"),
        (lambda: Custom(affine, reg_info="{"), "not JSON"),
        (lambda: unary().dtype_format(DataType.F32_Default), "2 so far"),
        (lambda: unary().input(0, "again"), "two inputs have the index 0"),
        (lambda: unary().attr("a", "required", "double"), "value_type cannot be 'double'"),
        (lambda: ops.kernel(compile_attrs=3), "Give a dict"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((CompileError, ShapeError), match=message):
        call()
