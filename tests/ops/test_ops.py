"""The stock operators against NumPy."""

import math
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import ShapeError, Tensor, ops
from hybrid.ops.formulas import BY_CLASS
from tests.conftest import ROOT
from tests.support.interpreting import interpreted

rng = np.random.default_rng(0)
erf = np.vectorize(math.erf)


def sample(*shape, dtype="float32"):
    return np.asarray(rng.standard_normal(shape) * 3).astype(dtype)


def launched(operator, *args, **kwargs):
    """The result, once it is known to have come from one launch."""
    with hybrid.profile() as seen:
        result = operator(*args, **kwargs)
    assert len(seen.launches) == 1
    return result


def assert_same(result, expected, tolerance=1e-5):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert_allclose(np.float64(result), np.float64(expected), rtol=tolerance, atol=tolerance)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def slope(function, x):
    return (function(np.float64(x) + 1e-6) - function(np.float64(x) - 1e-6)) / 2e-6


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


# Where NumPy has no function of the same name.
FORMULAS = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "div_no_nan": lambda x, y: np.where(y == 0, 0, x / y),
    "floor_div": np.floor_divide,
    "floor_mod": np.mod,
    "squared_difference": lambda x, y: (x - y) ** 2,
    "neg": np.negative,
    "identity": np.copy,
    "rsqrt": lambda x: x**-0.5,
    "erf": erf,
    "erfc": np.vectorize(math.erfc),
    "sigmoid": sigmoid,
    "select": np.where,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": lambda x: x * sigmoid(x),
    "fast_gelu": lambda x: x * sigmoid(1.702 * x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "selu": lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(x)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "sqrt_grad": lambda y, dy: dy / (2 * y),
    "rsqrt_grad": lambda y, dy: -dy * y**3 / 2,
    "reciprocal_grad": lambda y, dy: -dy * y**2,
    "tanh_grad": lambda y, dy: dy - dy * y**2,
    "sigmoid_grad": lambda y, dy: dy * (y - y**2),
    "relu_grad": lambda dy, y: dy * (y > 0),
    "abs_grad": lambda x, dy: dy * slope(np.abs, x),
    "gelu_grad": lambda dy, x, y: dy * slope(lambda x: x * sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)), x),
    "fast_gelu_grad": lambda dy, x: dy * slope(FORMULAS["fast_gelu"], x),
}


@pytest.mark.parametrize("spelling", BY_CLASS)
def test_every_formula(spelling):
    row = BY_CLASS[spelling]
    assert type(getattr(ops, spelling)()).function is getattr(ops, row.name) is row
    operands = [sample(12) for _ in range(row.arity)]
    operands[-1][:2] = 0, operands[0][1]
    if row.name == "select":
        operands[0] = operands[0] > 0
    if row.name.startswith(("bitwise", "invert")):
        operands = [operand.astype("int16") for operand in operands]
    with np.errstate(all="ignore"):
        expected = (FORMULAS.get(row.name) or getattr(np, row.name))(*operands)
    assert_same(interpreted(row, *operands), expected.astype("float32") if expected.dtype == float else expected)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.pow(x, 2), lambda x: x * x),
        (lambda x: ops.Pow()(2.0, x), lambda x: 2**x),
        (lambda x: ops.clip(x, -1, 0.5), lambda x: np.clip(x, -1, 0.5)),
        (lambda x: ops.clip(x, max=0.5), lambda x: np.minimum(x, 0.5)),
        (lambda x: ops.AddN()([x, x[0], x]), lambda x: 2 * x + x[0]),
        (lambda x: ops.elu(x, 0.5), lambda x: np.where(x > 0, x, 0.5 * np.expm1(x))),
        (ops.leaky_relu, lambda x: np.where(x > 0, x, 0.2 * x)),
        (ops.gelu, lambda x: np.float32(x * (1 + erf(x / 2**0.5)) / 2)),
        (ops.GeLU(), lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
        (lambda x: ops.Cast()(x, hybrid.int8), lambda x: x.astype("int8")),
        (lambda x: ops.cast(x, bool), lambda x: x != 0),
    ],
)
def test_formulas_with_settings(function, expected):
    x = sample(3, 5)
    assert_same(interpreted(function, x), expected(x))


def test_erfc_keeps_its_tail():
    x = np.array([-9.0, 0.5, 6.0, 25.0])
    np.testing.assert_allclose(ops.erfc(x), FORMULAS["erfc"](x), rtol=1e-14)


@pytest.mark.parametrize(
    "shapes", [((3, 1, 5), (4, 1)), ((), (2, 3)), ((), ()), ((0, 3), (1, 3)), ((1,), (1, 1)), ((2,) * 7, (2, 1))]
)
def test_broadcasting(shapes):
    x, y = (sample(*shape) for shape in shapes)
    assert_same(launched(ops.Sub(), Tensor(x), y), np.asarray(x - y))


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("add", "float16", 0.1),
        ("add", "int8", "uint8"),
        ("add", "int32", 0.5),
        ("add", "bool", "bool"),
        ("add", "float32", np.float64(2)),
        ("multiply", "bfloat16", "bfloat16"),
        ("multiply", "uint8", True),
        ("divide", "int8", 3),
        ("pow", "int32", 2),
        ("pow", "int16", 2.0),
        ("fmod", "int8", -3),
        ("fmod", "uint8", 3),
        ("maximum", "int64", "float16"),
        ("less", "uint8", -1),
    ],
)
def test_dtypes_follow_numpy(name, first, second):
    x = np.arange(-4, 5).astype(first)
    y = x[::-1].astype(second) if isinstance(second, str) else second
    assert_same(interpreted(getattr(ops, name), x, y), getattr(np, name)(x, y), 1e-3)


def test_fmod_of_the_lowest_integer():
    x, y = np.int8([-128, 5, -128]), np.int8([3, -128, -128])
    assert_array_equal(ops.fmod(x, y), np.fmod(x, y))


def test_a_python_float_meets_float16_as_float16():
    assert_array_equal(ops.equal(np.float16([0.1, 0.2]), 0.1), [True, False])


def test_results_are_tensors_unless_every_array_is_numpy():
    x = sample(4)
    assert type(ops.add(x, x)) is np.ndarray
    assert type(ops.add(x, Tensor(x))) is type(ops.add(x, [1.0, 2, 3, 4])) is Tensor
    assert repr(ops.add(1.5, 2.0)) == "Tensor(3.5, dtype=float32)"


@pytest.mark.parametrize(
    ("name", "axis", "keep_dims", "dtype"),
    [
        ("Sum", (), False, "float32"),
        ("Sum", (2, 0), True, "float16"),
        ("Sum", 1, False, "bool"),
        ("Mean", -1, True, "float32"),
        ("Mean", [0, 1], False, "int32"),
        ("Prod", 0, False, "float64"),
        ("Max", 1, True, "bfloat16"),
        ("Max", 1, False, "bool"),
        ("Min", (), True, "int8"),
        ("All", 2, False, "int8"),
        ("Any", 0, False, "bool"),
    ],
)
def test_reductions(name, axis, keep_dims, dtype):
    x = sample(3, 4, 5, dtype=dtype) if dtype != "bool" else sample(3, 4, 5) > 2
    expected = getattr(np, name.lower())(x, tuple(np.atleast_1d(axis)) or None, keepdims=keep_dims)
    result = launched(getattr(ops, f"Reduce{name}")(keep_dims), Tensor(x), axis)
    assert_same(result, np.asarray(expected), 1e-2 if dtype == "float16" else 1e-5)


def test_reductions_of_nothing_and_of_one_cell():
    assert_same(interpreted(ops.sum, sample(0, 3), dim=0), np.zeros(3, "float32"))
    assert_same(interpreted(ops.amax, sample(0, 3), 1), np.zeros(0, "float32"))
    assert_same(interpreted(ops.mean, np.array(2.5)), np.array(2.5))
    assert_same(interpreted(ops.softmax, np.array(2.5)), np.array(1.0))
    assert_same(interpreted(ops.softmax, sample(3, 0)), sample(3, 0))


def test_a_long_sum_is_accurate():
    x = np.full((10**6, 2), 0.1, "float32")
    assert_allclose(ops.sum(x, 0), [1e5, 1e5], rtol=1e-6)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_argmax_takes_the_first_and_prefers_nan(axis):
    x = sample(20, 40).round()
    x[3, 7] = x[3, 9] = x[5, 7] = np.nan
    assert_same(launched(ops.argmax, x, axis), np.asarray(x.argmax(axis)))
    assert_same(interpreted(ops.Argmin(axis), x[6:10]), np.asarray(x[6:10].argmin(axis), "int32"))


@pytest.mark.parametrize(("axis", "dtype"), [(-1, "float32"), (1, "float16"), ((0, 2), "float64")])
def test_softmax(axis, dtype):
    x, tolerance = sample(3, 4, 5, dtype=dtype) + 100, 1e-3 if dtype == "float16" else 1e-5
    expected = softmax(np.float64(x), axis)
    assert_same(launched(ops.Softmax(axis), x), expected.astype(dtype), tolerance)
    assert_same(interpreted(ops.LogSoftmax(axis), x), np.log(expected).astype(dtype), tolerance)


def test_layer_norm():
    x, gamma, beta = sample(2, 3, 20) + 50, sample(20), sample(20)
    mean, variance = x.mean((1, 2), keepdims=True), x.var((1, 2), keepdims=True)
    expected = (x - mean) / np.sqrt(variance + 0.1) * gamma + beta, mean, variance
    for pair in zip(launched(ops.LayerNorm(1, -1, 0.1), x, gamma, beta), expected, strict=True):
        assert_same(*pair, 1e-4)


@pytest.mark.parametrize(
    ("left", "right", "flags"),
    [
        ((3, 4), (4, 5), (False, False)),
        ((4, 3), (5, 4), (True, True)),
        ((2, 1, 3, 4), (3, 5, 4), (False, True)),
        ((4,), (2, 4, 5), (False, False)),
        ((3, 4), (4,), (False, False)),
        ((4,), (4,), (False, False)),
        ((3, 0), (0, 2), (False, False)),
    ],
)
def test_products(left, right, flags):
    a, b = sample(*left), sample(*right)
    expected = np.matmul(*(x.mT if flag else x for x, flag in zip((a, b), flags, strict=True)))
    assert_same(interpreted(ops.BatchMatMul(*flags), a, b), np.asarray(expected), 1e-4)


def test_a_half_product_accumulates_in_float32():
    a = np.ones((2, 4096), "float16")
    assert_same(launched(ops.MatMul(transpose_b=True), a, a), np.full((2, 2), 4096, "float16"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        *(
            (lambda x, shape=shape: ops.Reshape()(x, shape), lambda x, shape=shape: x.reshape(shape))
            for shape in [(-1,), (2, 12), (3, 2, 2, 2), (1, 6, 1, 4, 1), (4, -1), (2, 3, 2, 2)]
        ),
        (lambda x: ops.reshape(x[:0], (3, 0)), lambda x: x[:0].reshape(3, 0)),
        (lambda x: ops.reshape(x[:1, :, :1, :1], ()), lambda x: x[0, 0, 0, 0, ...]),
        (ops.Flatten(), lambda x: x.reshape(2, 12)),
        (ops.Squeeze(), np.squeeze),
        (lambda x: ops.ExpandDims()(x, -1), lambda x: x[..., None]),
        (lambda x: ops.Transpose()(x, (2, 0, -1, 1)), lambda x: x.transpose(2, 0, 3, 1)),
        (lambda x: ops.swapaxes(x, 0, -1), lambda x: x.swapaxes(0, -1)),
        (ops.BroadcastTo((2, -1, 5, 3, -1)), lambda x: np.broadcast_to(x, (2, 2, 5, 3, 4))),
        (lambda x: ops.Tile()(x, (2, 1, 2, 1, 3)), lambda x: np.tile(x, (2, 1, 2, 1, 3))),
        (lambda x: ops.Concat(-2)((x, x[:, :, :0], -x[:, :, 1:])), lambda x: np.concatenate([x, -x[:, :, 1:]], 2)),
        (lambda x: ops.Stack(-1)([x, np.float64(-x)]), lambda x: np.stack([x, np.float64(-x)], -1)),
        (lambda x: ops.Slice()(x, (1, 0, 1, 1), (1, 1, -1, 2)), lambda x: x[1:, :, 1:, 1:3]),
        (lambda x: ops.StridedSlice()(x, (1, 0), (-3, 1), (-1, 1)), lambda x: x[::-1]),
        (lambda x: ops.Fill()(hybrid.int8, (2, 3), 7), lambda x: np.full((2, 3), 7, "int8")),
        (lambda x: ops.zeros(3), lambda x: np.zeros(3, "float32")),
        (lambda x: ops.BiasAdd()(x[:, 0], x[0, 0, :, 0]), lambda x: x[:, 0] + x[0, 0, :, :1]),
        (lambda x: ops.BiasAdd("NHWC")(x, x[0, 0, 0]), lambda x: x + x[0, 0, 0]),
    ],
)
def test_layouts(function, expected):
    x = sample(2, 1, 3, 4)
    assert_same(interpreted(function, x), expected(x))


@pytest.mark.parametrize(("ours", "theirs", "axis"), [(ops.stack, np.stack, -1), (ops.concat, np.concatenate, 1)])
def test_many_arrays_are_joined_by_a_few_kernels(ours, theirs, axis):
    parts = list(sample(98, 2, 3))
    with hybrid.profile() as profile:
        joined = ours([Tensor(part) for part in parts], axis)
    assert_array_equal(joined, theirs(parts, axis))
    assert profile.compiles <= 3


@pytest.mark.parametrize(("axis", "shape"), [(0, (5,)), (1, (2, 3)), (-1, ())])
def test_gather(axis, shape):
    x, indices = sample(3, 4, 5), rng.integers(-3, 3, shape, "int32")
    assert_same(launched(ops.Gather(), x, indices, axis), np.take(x, indices, axis))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        ops.gather(x, np.full(shape, 5, "int32"), axis)


def test_assignments_write_in_place():
    x = Tensor(np.zeros((2, 3), "float32"))
    ops.Assign()(x, [1, 2, 3])
    ops.AssignAdd()(x, x)
    assert launched(ops.AssignSub(), x, 0.5).tolist() == x.tolist() == [[1.5, 3.5, 5.5]] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.Mul()(x, float(len(x))),
        lambda x: ops.Reshape()(x, (3, len(x), 2)),
        lambda x: ops.BroadcastTo(x.shape)(x[0]),
        lambda x: ops.getitem(x, slice(len(x) // 2, None)),
    ],
)
def test_new_operators_and_batch_sizes_reuse_their_code(function):
    with hybrid.profile() as seen:
        for batch in range(101, 701, 6):
            function(np.ones((batch, 6), "float32"))
    assert len(seen.launches) == 100 and seen.compiles <= 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.add(x, x.T), r"add: the shape \(3, 2\) does not broadcast to \(2, 3\)"),
        (lambda x: ops.Add()(x), "takes 2 inputs, not 1"),
        (lambda x: ops.add(x, "one"), "cannot make a Tensor"),
        (lambda x: ops.cast(x, "U1"), "does not support the dtype U1"),
        (lambda x: ops.neg(x > 0), "neg: NumPy does not define `-` on bools"),
        (lambda x: ops.bitwise_and(x, 1), "needs integers, not float32"),
        (lambda x: ops.cast(x, "text"), "does not support the dtype text"),
        (lambda x: ops.addn(x), "tuple or list"),
        (lambda x: ops.sum(x, 2), "reduce_sum: the axis 2 is out of range for rank 2"),
        (lambda x: ops.sum(x, (0, -2)), "twice"),
        (lambda x: ops.sum(x, 0.5), "is 0.5"),
        (lambda x: ops.amax(x[:0], 0), "no least or greatest"),
        (lambda x: ops.argmax(np.zeros(200), output_type="int8"), "int8 cannot hold"),
        (lambda x: ops.MatMul(transpose_a=True)(x, x.T), r"the shapes \(3, 2\) and \(3, 2\)"),
        (lambda x: ops.matmul(sample(2, 1, 1), sample(3, 1, 1)), "cannot broadcast"),
        (lambda x: ops.bias_add(x, x[:, 0]), "cannot add the shape"),
        (lambda x: ops.LayerNorm()(x, x[:, 0], x[0]), r"the shape \(2,\) does not broadcast"),
        (lambda x: ops.reshape(x, (4, -1)), "cannot turn the shape"),
        (lambda x: ops.reshape(x, (-2, -3)), "cannot turn the shape"),
        (lambda x: ops.squeeze(x, 0), "cannot drop"),
        (lambda x: ops.transpose(x, (0,)), "Name every axis"),
        (lambda x: ops.broadcast_to(x, (3,)), "does not broadcast"),
        (lambda x: ops.broadcast_to(x, (-1, 2, 3)), "no tensor can have"),
        (lambda x: ops.concat([x, x.T]), "cannot join"),
        (lambda x: ops.gather(x, x, 0), "integer indices"),
        (lambda x: ops.slice(x, (1, 0), (2, 1)), "cannot take the size"),
        (lambda x: ops.assign(x, x.T), "cannot broadcast"),
    ],
)
def test_refusals(call, message):
    with hybrid.profile() as seen, pytest.raises(ShapeError, match=message):
        call(sample(2, 3))
    assert not seen.launches


def test_operator_objects():
    operator = pickle.loads(pickle.dumps(ops.MatMul(transpose_b=True)))
    assert pickle.loads(pickle.dumps([ops.relu, ops.sum])) == [ops.relu, ops.reduce_sum]
    assert repr(operator) == "MatMul(transpose_a=False, transpose_b=True)"
    assert ops.Shape()(sample(2, 3)) == (2, 3) and "ReduceSum" in dir(ops)
    with pytest.raises(hybrid.CompileError, match=r"Make it as ReLU\(\)"):
        ops.ReLU(sample(2))
    with pytest.raises(AttributeError, match="no operator 'Conv9D'"):
        ops.Conv9D()


def test_the_manual_lists_every_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "models.md").read_text()))
    assert {*ops.__all__, *hybrid.nn.__all__, *hybrid.context.__all__} <= words
