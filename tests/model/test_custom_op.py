"""CustomOp: its declarations, inference, validation and registry, eagerly and in graphs."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, CustomOp, DeviceError, HybridError, ShapeError, Tensor, context, ops, te

X = np.float32([[1, -2, 3], [-4, 5, 6]])
COUNTS = np.arange(4, dtype="int32").reshape(4, 1)


@pytest.fixture(autouse=True)
def default_context():
    yield
    context.reset_context()


def swap_in_python(inputs, params, outputs):
    outputs[0][...] = inputs[1] * params["scale"]
    outputs[1][...] = inputs[0] + params["offset"]


@hybrid.kernel
def swap_in_loops(lhs, rhs, offset, scale):
    first, second = output_tensor(rhs.shape, rhs.dtype), output_tensor(lhs.shape, lhs.dtype)
    for at in grid(rhs.shape):
        first[at] = rhs[at] * scale
    for at in grid(lhs.shape):
        second[at] = lhs[at] + offset
    return first, second


@hybrid.kernel
def scaled(x, scale):
    y = output_tensor(x.shape, x.dtype)
    for at in grid(x.shape):
        y[at] = x[at] * scale
    return y


def backwards(inputs, params):
    return inputs[::-1]


def swap(compute=swap_in_python):
    kinds = ["float32", "int32"]
    op = CustomOp("Swap").add_input("lhs", "shifted", kinds, 2).add_input("rhs", kinds, 2)
    op.add_output("first", legal_dtypes=kinds, dims=2).add_output("second", "from lhs", kinds)
    op.add_param("scale", 1.0).add_param("offset", "added to lhs", 0).add_param("label", "none")
    return op.set_shape_infer(backwards).set_dtype_infer(backwards).set_compute("cpu", compute)


def unary(compute):
    return CustomOp("Scale").add_input("x").add_output("y").add_param("scale", 2.0).set_compute(compute)


class Around(hybrid.Cell):
    def __init__(self, op):
        self.op = op

    def construct(self, x):
        return ops.relu(self.op(x + 1, scale=3)) - 1


def test_a_declaration_can_be_read_back():
    op = swap().set_description("Swaps").add_inputs(1).add_outputs(2)
    assert (op.op_type, op.op_desc, op.input_num, op.output_num) == ("Swap", "Swaps", 3, 4)
    assert [each.name for each in op.outputs_info] == ["first", "second", "Swap_Output_2", "Swap_Output_3"]
    assert str(op).splitlines()[1:4] == [
        "  input lhs: float32 or int32, rank 2  # shifted",
        "  input rhs: float32 or int32, rank 2",
        "  input Swap_Input_2: float32, any rank",
    ]
    assert str(op.param_info["offset"]) == "offset: int = 0  # added to lhs"
    with pytest.warns(UserWarning, match="version 99"):
        CustomOp("Old", 99)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda op: op.add_input("lhs"), "input `lhs` twice"),
        (lambda op: op.add_output("first"), "output `first` twice"),
        (lambda op: op.add_param("scale", 2.0), "parameter `scale` twice"),
        (lambda op: op.add_input("z", "z", ["qint8"]), "`z` of Swap cannot have the dtype qint8"),
        (lambda op: op.add_input("z", "z", []), "`z` of Swap allows no dtype"),
        (lambda op: op.add_input("z", dims=-2), "`z` of Swap cannot have the rank -2"),
        (lambda op: op.add_output("z", mem_stgy="pinned"), "memory strategy 'pinned'"),
        (lambda op: op.add_input(3), "needs a name"),
        (lambda op: op.add_inputs(-1), "cannot add -1"),
        (lambda op: op.add_param("p"), "`p` of Swap has no default"),
        (lambda op: op.add_param("p", None), "`p` of Swap cannot hold None"),
        (lambda op: op.add_param("p", [1, "a"]), "`p` of Swap cannot hold 1, 'a'"),
        (lambda op: op.set_compute("tpu", print), "device 'tpu'"),
        (lambda op: op.set_compute("cpu"), "compute function of Swap is None"),
        (lambda op: op.set_compute(lambda x: x), r"a function of \(inputs, params, outputs\)"),
        (lambda op: op.set_shape_infer((2, 3)), "shape inference function"),
    ],
)
def test_bad_declarations_are_refused(declare, message):
    with pytest.raises(HybridError, match=message):
        declare(swap())


def test_outputs_copy_the_first_input_by_default():
    op = CustomOp("Op").add_input("a", "a", ["int32"]).add_inputs(1).add_output("b", "b", "int32")
    assert op.infer_output_shape([(2, 3), (4,)]) == [(2, 3)]
    assert op.infer_output_dtype(["int32", np.float32]) == ["int32"]
    assert op.infer_output_device(["x86", "cuda"]) == ["cpu"]
    assert op.infer_output_format(["default"] * 2) == ["default"]
    assert op.set_device_infer(lambda devices, _: devices[1:]).infer_output_device(["cpu", "cuda"]) == ["cuda"]
    source = CustomOp("Source").add_outputs(1).set_compute(lambda inputs, params, outputs: outputs[0].fill(4))
    assert_array_equal(source(), np.float32([4]), strict=True)
    assert CustomOp("Sink").add_inputs(1)(X) == ()


def test_inference_sees_the_parameters():
    op = unary(print).add_param("shape", [1]).set_shape_infer(lambda shapes, params: [params["shape"]])
    assert op.infer_output_shape([(2,)], {"shape": (3, 4)}) == [(3, 4)]


@pytest.mark.parametrize("compute", [swap_in_python, swap_in_loops])
@pytest.mark.parametrize("wrap", [np.asarray, Tensor])
def test_a_call_gives_the_kind_of_array_that_it_took(compute, wrap):
    first, second = swap(compute)(wrap(COUNTS), wrap(X), scale=2.5, offset=6)
    assert type(first) is type(second) is type(wrap(X))
    assert_array_equal(np.asarray(first), X * 2.5, strict=True)
    assert_array_equal(np.asarray(second), COUNTS + 6, strict=True)


def test_traced_kinds_of_kernel_take_the_parameters():
    def expression(x, scale):
        return te.compute(x.shape, lambda *at: x(*at) * scale)

    assert_array_equal(unary(hybrid.kernel(expression))(X, scale=4), X * 4)


@pytest.mark.parametrize(
    ("default", "given", "seen"),
    [
        (1.0, 2, 2.0),
        (0, np.int8(3), 3),
        (False, np.True_, True),
        (np.float32(1), 2.12, np.float32(2.12)),
        ([1, 2.5], (3,), (3.0,)),
        ([0], np.arange(2), [0, 1]),
        ([], ["a"], ["a"]),
    ],
)
def test_a_parameter_takes_the_type_of_its_default(default, given, seen):
    found = []
    unary(lambda inputs, params, outputs: found.append(params["p"])).add_param("p", default)(X, p=given)
    assert repr(found) == repr([seen])


@pytest.mark.parametrize(
    ("default", "given"),
    [(0, 2.5), (0, True), (False, 1), (1.0, "1"), ("a", 1), ([1], 1), (1, [1]), ([1], [0.5]), (np.uint32(1), -1)],
)
def test_a_parameter_of_another_type_is_refused(default, given):
    with pytest.raises(TypeError, match="parameter `p` of Scale must be of type"):
        unary(scaled).add_param("p", default)(X, p=given)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op: op(X), ShapeError, r"1 inputs, but 2 are declared \(lhs, rhs\)"),
        (lambda op: op(X[0], X), ShapeError, r"input `lhs` of Swap must have rank 2, but has the shape \(3,\)"),
        (lambda op: op(X, X.astype("int8")), ShapeError, "input `rhs` of Swap must be float32 or int32, but is int8"),
        (lambda op: op(X, [[1.0]]), ShapeError, "input `rhs` of Swap is a list"),
        (lambda op: op(X, X, scael=2), ValueError, "no parameter `scael`(.|\n)*scale, offset, label"),
        (lambda op: op.set_shape_infer(lambda i, p: [(2,)] * 2)(X, X), ShapeError, "output `first` .* rank 2"),
        (lambda op: op.set_shape_infer(lambda i, p: [(2, -1)] * 2)(X, X), ShapeError, "`first` .* cannot have"),
        (lambda op: op.set_shape_infer(lambda i, p: None)(X, X), ShapeError, "shape inference of Swap gives None"),
        (lambda op: op.set_dtype_infer(lambda i, p: ["int32", "bool"])(X, X), ShapeError, "output `second`"),
        (lambda op: op.set_format_infer(lambda i, p: ["NHWC"] * 2)(X, X), ShapeError, "`first` .* format 'NHWC'"),
        (lambda op: op.set_device_infer(lambda i, p: ["cpu", "cuda"])(X, X), DeviceError, "`second` on cuda"),
        (lambda op: op.set_device_infer(lambda i, p: ["cuda"] * 2)(X, X), DeviceError, "no compute function for cuda"),
        (lambda op: op.set_compute(lambda i, p, o: i[0])(X, X), ShapeError, "gives 1 outputs, but 2"),
        (lambda op: op.set_compute(lambda i, p, o: (X, X.T))(X, X), ShapeError, r"float32 \(3, 2\) for `second`"),
        (lambda op: op.set_compute(lambda i, p, o: o.reverse())(COUNTS, X), ShapeError, "int32 .* for `first`"),
        (lambda op: op.set_preprocess(lambda i, p, o: i)(X, X), CompileError, "preprocess .* returns a value"),
    ],
)
def test_a_bad_call_is_refused_at_the_users_line(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(swap())
    assert caught.value.span.file == __file__


def test_a_kernel_that_contradicts_the_inference_is_refused():
    op = unary(scaled).set_shape_infer(lambda shapes, params: [shapes[0][::-1]])
    for call in (op, hybrid.jit(op)):
        with pytest.raises(ShapeError, match=r"\(2, 3\) for `y`, but float32 \(3, 2\) was inferred"):
            call(X)


def test_an_output_never_shares_memory_with_what_python_returned():
    result = unary(lambda inputs, params, outputs: inputs[0])(X)
    assert_array_equal(result, X)
    assert not np.shares_memory(result, X)


def test_processing_surrounds_the_computation():
    def shift(inputs, params, outputs):
        inputs[0] = inputs[0] + 1

    def negate(inputs, params, outputs):
        outputs[0][...] = -inputs[0]

    assert_array_equal(unary(scaled).set_preprocess(shift).set_postprocess("x86", negate)(X), -2 * (X + 1))
    with hybrid.profile() as seen:
        result = hybrid.jit(unary(scaled).set_preprocess(scaled).set_postprocess(scaled))(X)
    assert_array_equal(result, 8 * X)
    assert len(seen.launches) == 1


@pytest.mark.parametrize(("mode", "launches"), [(context.PYNATIVE_MODE, 4), (context.GRAPH_MODE, 1)])
def test_a_kernel_fuses_inside_a_cell(mode, launches):
    context.set_context(mode=mode)
    with hybrid.profile() as seen:
        result = Around(unary(scaled))(Tensor(X))
    assert_allclose(result.asnumpy(), np.maximum(3 * (X + 1), 0) - 1)
    assert len(seen.launches) == launches


@pytest.mark.parametrize("mode", [context.PYNATIVE_MODE, context.GRAPH_MODE])
def test_python_runs_on_every_call_of_a_cell_and_can_be_replaced(mode):
    context.set_context(mode=mode)
    net = Around(unary(lambda inputs, params, outputs: inputs[0] * params["scale"]))
    for x in (X, -X):
        assert_allclose(net(Tensor(x)).asnumpy(), np.maximum(3 * (x + 1), 0) - 1)
    twin = copy.deepcopy(net)
    net.op.set_compute(lambda inputs, params, outputs: outputs[0].fill(5))
    assert (net(Tensor(X)).asnumpy() == 4).all()
    assert_allclose(twin(Tensor(X)).asnumpy(), np.maximum(3 * (X + 1), 0) - 1)
    with pytest.raises(ShapeError, match="input `x` of Scale must be float32"):
        net(Tensor(COUNTS))


def test_the_registry_holds_one_operator_for_each_name():
    op = swap().register()
    try:
        assert CustomOp.find("Swap") is op and "Swap" in CustomOp.registered()
        with pytest.raises(CompileError, match="already registered"):
            swap().register()
    finally:
        CustomOp.unregister("Swap")
    with pytest.raises(KeyError, match="no operator called Swap"):
        CustomOp.find("Swap")
