"""Tensor: exchange with other libraries, Python's operators, and indexing."""

import copy
import operator
import pickle

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import ShapeError, Tensor
from tests.support.interpreting import interpreted

rng = np.random.default_rng(0)
X = rng.standard_normal((3, 4, 5)).astype("float32")
ROWS, COLUMNS = np.int32([[2], [-3]]), np.uint8([1, 3, 1])


class Foreign:
    """Another library's array, of which only DLPack is known."""

    def __init__(self, inner, device=1):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, lambda: (device, 0)


def assert_same(result, expected):
    assert isinstance(result, Tensor) and (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int64"])
def test_dlpack_shares_memory_both_ways(dtype):
    array = X.astype(dtype)[1:, ::2].T
    for tensor in (Tensor(Foreign(Tensor(array))), Tensor.from_dlpack(Tensor(array))):
        assert (tensor.dtype, tensor.asnumpy().strides) == (array.dtype, array.strides)
        assert np.shares_memory(tensor, array) and tensor.tolist() == array.tolist()


def test_a_foreign_array_is_an_operand():
    assert_same(interpreted(operator.sub, Foreign(X[0]), Tensor(X)), X[0] - X)


def test_numpy_sees_an_array():
    tensor = Tensor(X)
    assert np.shares_memory(np.from_dlpack(tensor), X) and not np.shares_memory(np.array(tensor), X)
    assert np.median(tensor) == np.median(X) and np.shape(tensor) == X.shape


@pytest.mark.parametrize("data", [None, "12", [[1], [2, 3]], np.clongdouble(1j), np.ma.array([1.0]), 2**70])
def test_bad_data(data):
    with pytest.raises(ShapeError, match="cannot make a Tensor"):
        Tensor(data)


def test_an_array_on_another_device_is_refused():
    with pytest.raises(hybrid.DeviceError, match="neither the CPU nor"):
        Tensor(Foreign(X, device=10))


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow and_ or_ xor lt le gt ge eq ne".split())
def test_operators_work_from_both_sides(name):
    apply, x, row = getattr(operator, name), rng.integers(1, 5, (2, 3), "int32"), np.int32([1, 2, 3])
    assert_same(interpreted(apply, Tensor(x), Tensor(row)), apply(x, row))
    assert_same(interpreted(apply, row, Tensor(x)), apply(row, x))
    assert_same(interpreted(apply, 3, Tensor(x)), apply(3, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x,
        lambda x: abs(x),
        lambda x: np.float32(2) * x,
        lambda x: x @ X[0].T,
        lambda x: X[0].T @ x,
        lambda x: x.astype("int8"),
        lambda x: x.reshape(6, -1),
        lambda x: x.reshape((60,)),
        lambda x: x.transpose(1, 0, 2),
        lambda x: x.T,
        lambda x: x.flatten(),
        lambda x: x.sum(),
        lambda x: x.mean(axis=(0, 1), keepdims=True),
        lambda x: x.max(-1),
        lambda x: x.argmin(0),
        lambda x: x.clip(0, 1),
    ],
)
def test_methods_match_numpy(function):
    assert_same(interpreted(function, Tensor(X)), np.asarray(function(X)))


KEYS = [
    1,
    (-1, 2, np.int8(3)),
    (),
    np.s_[..., None, 0],
    np.s_[1:, ::-2, -100:3],
    np.s_[None, 2:1],
    [2, 0],
    [],
    np.s_[:, ROWS, COLUMNS],
    np.s_[ROWS, :, COLUMNS],
    np.s_[1, ::2, COLUMNS],
    np.s_[:, 1, COLUMNS],
    np.s_[:, ROWS, ..., COLUMNS],
    np.s_[None, ROWS, None, COLUMNS],
    np.s_[:, np.array(2)],
    X > 0,
    X[:, :, 0] > 0,
    np.s_[1:, X[0] > 0],
]


def as_tensors(key):
    return tuple(map(as_tensors, key)) if isinstance(key, tuple) else Tensor(key) if type(key) is np.ndarray else key


@pytest.mark.parametrize("key", KEYS)
def test_indexing(key):
    assert_same(interpreted(operator.getitem, Tensor(X), as_tensors(key)), np.asarray(X[key]))
    for value in (0.1, rng.standard_normal(X[key].shape[-1:])):
        tensor, expected = Tensor(X.copy()), X.copy()
        interpreted(operator.setitem, tensor, as_tensors(key), value)
        expected[key] = value
        assert_same(tensor, expected)


def test_compiled_indexing_reads_before_it_writes():
    array = np.arange(6)
    tensor = Tensor(array)
    tensor[1:] += tensor[:-1]
    tensor[::-1] = tensor
    assert array.tolist() == [9, 7, 5, 3, 1, 0] == [int(item) for item in tensor]


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (3, IndexError, "index 3 is out of range for axis 0"),
        (np.s_[:, [1, -5]], IndexError, "index -5 is out of range for axis 1"),
        ((0, 0, 0, 0), ShapeError, "4 indices"),
        (0.5, ShapeError, "0.5 cannot be an index"),
        (True, ShapeError, "True cannot be an index"),
        (X, ShapeError, "a float32 tensor cannot be an index"),
        (np.s_[::0], ShapeError, "step cannot be zero"),
        (X[0] > 0, ShapeError, r"a mask of shape \(4, 5\)"),
        (([0, 1], [0, 1, 2]), ShapeError, "cannot broadcast"),
    ],
)
def test_bad_indices(key, error, message):
    with pytest.raises(error, match=message):
        Tensor(X)[key]


def test_conversions_to_python():
    assert (Tensor([[2.5]]).item(), float(Tensor(2)), int(Tensor(2.7)), "abc"[Tensor(1)]) == (2.5, 2.0, 2, "b")
    assert Tensor(1) and not Tensor([0.0]) and len(Tensor(X)) == 3 and f"{Tensor(0.125):.2f}" == "0.12"
    assert operator.ne(Tensor(X), None) and len({Tensor(X), Tensor(X)}) == 2
    with pytest.raises(ShapeError, match="not a single value"):
        bool(Tensor(X))
    with pytest.raises(TypeError, match="rank 0"):
        iter(Tensor(1))
    with pytest.raises(TypeError, match="unsupported operand"):
        Tensor(X) + None


def test_copies():
    for made in (pickle.loads(pickle.dumps(Tensor(X))), copy.deepcopy(Tensor(X))):
        assert_same(made, X)
        assert not np.shares_memory(made, X)


def test_kernels_on_tensors_do_not_load_the_operators(run_python):
    program = """
        import sys, hybrid

        total = hybrid.kernel(lambda x: x[0] + x[1])(hybrid.Tensor([1, 2]))
        print(total.item(), "hybrid.ops" in sys.modules)
    """
    assert run_python(program) == "3 False"


@pytest.mark.parametrize(
    "statements",
    [
        "x.T[1] = 7",
        "x.T[...] = x.T + 1",
        "x.transpose(1, 2, 0)[:, 1][::2] = 7",
        "y = x.swapaxes(0, 1); y[2, 1] = 7",
        "y = x.reshape(6, 4); y[4][1] = 7",
        "y = x[1]; y[2][3] = 7",
        "y = x[1].ravel(); y[5] = 7",
        "y = x[:1].squeeze(0).T; y[3] = 7",
        "y = x.T.reshape(-1); y[2:][0] = 7",  # NumPy copies here, so only `y` changes
        "y = x.flatten(); y[0] = 7",
        "x = x[0, :, 1:].copy(); y = x.T; y[...] = x",
    ],
)
def test_a_write_reaches_what_it_reaches_in_numpy(statements):
    values = np.arange(24, dtype="float32").reshape(2, 3, 4)
    ours, theirs = {"x": Tensor(values.copy()), "y": 0}, {"x": values, "y": 0}
    for names in (ours, theirs):
        exec(statements, {}, names)
    assert_array_equal(ours["x"], theirs["x"])
    assert_array_equal(ours["y"], theirs["y"])


def test_a_kernel_and_a_graph_write_through_a_transpose():
    def zero_a_column(x):
        x.T[1] = 0
        return x * 2

    x = Tensor(np.ones((2, 3), "float32"))
    assert hybrid.jit(zero_a_column)(x).tolist() == [[2, 0, 2]] * 2 and x.tolist() == [[1, 0, 1]] * 2
    hybrid.ops.assign_add(x.T, Tensor([10.0, 20.0]))
    assert x.tolist() == [[11, 10, 11], [21, 20, 21]]


def test_a_graph_writes_through_a_view_that_it_is_given():
    x, bump = Tensor(np.zeros((2, 2), "float32")), hybrid.jit(lambda row: hybrid.ops.assign_add(row, 1.0))
    for row in (0, 1, 1):
        bump(x[row])
    assert x.tolist() == [[1, 1], [2, 2]]


def test_a_view_keeps_its_place_when_its_index_changes():
    x, at = Tensor(np.zeros((3, 2), "float32")), Tensor(1)
    row, rest = x[at], x[at:]
    at[...] = 0
    row[0], rest[1, 1] = 7, 8
    assert x.tolist() == [[0, 0], [7, 0], [0, 8]]
