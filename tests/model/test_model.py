"""Tensor, Cell and UserDefined."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables.core import conv2d, gather, matmul
from hybrid import Tensor, UserDefined

A, B = np.arange(6, dtype="float32").reshape(2, 3), np.arange(12, dtype="float32").reshape(3, 4)


def extremes(x):
    low, at = output_tensor((x.shape[0],), x.dtype), output_tensor((x.shape[0], 1), "int32")
    for i in range(x.shape[0]):
        low[i] = x[i, 0]
        at[i, 0] = i
    return low, at


@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"shape": (2, 4), "dtype": hybrid.float32},
        {"shape": [2, 4], "dtype": "float32", "func_type": "hybrid"},
        {"shape": lambda a, b: (a[0], b[1]), "dtype": lambda a, b: a},
    ],
)
def test_primitive_in_a_cell(declared):
    class Net(hybrid.nn.Cell):
        def __init__(self):
            super().__init__()
            self.product = hybrid.ops.UserDefined(matmul, **declared)

        def construct(self, x, y):
            return self.product(x, y)

    result = Net()(Tensor(A), Tensor(B))
    assert isinstance(result, Tensor) and (result.shape, result.dtype) == ((2, 4), hybrid.float32)
    assert_array_equal(result.asnumpy(), A @ B)
    assert tuple(Net().product.infer_shape((2, 3), (3, 4))) == (2, 4)
    assert np.dtype(Net().product.infer_dtype(hybrid.float32, hybrid.float32)) == "float32"


def test_inference_compiles_nothing():
    with hybrid.profile() as seen:
        assert UserDefined(gather).infer_shape((50, 8), (7,)) == (7, 8)
        assert UserDefined(gather).infer_dtype("float16", "int32") == "float16"
        assert UserDefined(conv2d).infer_dtype("float64", "float32") == "float64"
        assert UserDefined(extremes).infer_shape((5, 3)) == ((5,), (5, 1))
        assert UserDefined(extremes).infer_dtype("int8") == (np.dtype("int8"), np.dtype("int32"))
    assert (seen.compiles, seen.launches) == (0, [])
    with pytest.raises(hybrid.CompileError, match="rank"):
        UserDefined(matmul).infer_shape((2,), (3,))


def test_several_outputs():
    primitive = UserDefined(extremes, shape=lambda x: ((x[0],), (x[0], 1)), dtype=lambda x: (x, hybrid.int32))
    low, at = primitive(Tensor(A))
    assert_array_equal(low, [0, 3])
    assert_array_equal(at, [[0], [1]])


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"shape": lambda a, b: a}, r"is \(2, 3\), but the kernel makes \(2, 4\)"),
        ({"shape": ((2, 4), (2, 4))}, r"is \(\(2, 4\), \(2, 4\)\), but"),
        ({"shape": lambda a, b: None}, "is None, but"),
        ({"dtype": hybrid.float16}, "is float16, but the kernel makes float32"),
    ],
)
def test_a_declaration_that_disagrees_shows_both(declared, message):
    with hybrid.profile() as seen, pytest.raises(hybrid.ShapeError, match=message):
        UserDefined(matmul, **declared)(Tensor(A), Tensor(B))
    assert not seen.launches


def test_attributes_and_func_type():
    primitive = UserDefined(hybrid.kernel(matmul))
    assert primitive.add_prim_attr("tile", 4).attrs == {"func_name": "matmul", "func_type": "hybrid", "tile": 4}
    with pytest.raises(hybrid.CompileError, match="julia"):
        UserDefined(matmul, func_type="julia")


def test_a_kernel_returns_the_kind_that_it_was_given():
    kernel = hybrid.kernel(matmul)
    assert type(kernel(A, B)) is np.ndarray
    assert type(kernel(Tensor(A), B)) is type(kernel.interpret(Tensor(A), B)) is Tensor


def test_tensor():
    assert np.shares_memory(Tensor(A).asnumpy(), A) and np.shares_memory(np.asarray(Tensor(A)), A)
    assert [Tensor(data).dtype for data in ([1.5], 2, np.zeros(1), Tensor(np.zeros(1)))] == [
        "float32",
        "int64",
        "float64",
        "float64",
    ]
    assert repr(Tensor([1, 2], hybrid.float16)) == "Tensor([1., 2.], dtype=float16)"
    with pytest.raises(hybrid.ShapeError, match="cannot make a Tensor"):
        Tensor(["a"])


def test_cell_without_construct():
    with pytest.raises(NotImplementedError, match="construct"):
        hybrid.Cell()()


def test_inference_finds_ranks_that_differ_and_refuses_nonsense():
    primitive = UserDefined(
        "def f(a, b):\n  n, k = a.shape\n  y = output_tensor((n,), b.dtype)\n  y[0] = a[0][1] * b[1]\n  return y"
    )
    assert primitive.infer_dtype("int8", "float16") == "float16"
    with pytest.raises(hybrid.ShapeError, match="U1"):
        primitive.infer_dtype("U1", "float16")
    with pytest.raises(hybrid.ShapeError, match="shape 4"):
        primitive.infer_shape(4, ())
