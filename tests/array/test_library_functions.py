"""How Tensors reach the array library, and NumPy for what it lacks. test_library_rows.py checks each function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import Tensor, ops
from tests.support.interpreting import interpreting

X = np.random.default_rng(0).uniform(1, 4, (2, 3, 3))


def test_only_ops_has_mindspores_dtypes():
    x = Tensor(np.full(4, 2**30, "int32"))
    with interpreting():
        assert x.sum().item() == np.sum(x).item() == 2**32 and ops.sum(x).dtype == "int32"
        assert (Tensor([1.0]) * [0.1]).dtype == "float64" and ops.mul(Tensor([1.0]), [0.1]).dtype == "float32"
        assert x.sum(0, True).shape == x.max(dim=0, keep_dims=True).shape == (1,)
        assert x.argmax(output_type="int32").dtype == "int32" and x[None].matmul(x[None], True).shape == (4, 4)


def test_out_is_written_and_returned():
    values, array = np.float32([1, 2]), np.zeros((2, 2))
    x = Tensor(values)
    assert np.multiply(x, 3, out=x) is x and np.subtract(np.full(2, 10, ">f4"), x, out=array) is array
    with pytest.raises(TypeError, match="cannot be put in place"):
        np.sqrt(x, out=np.zeros(2, int))
    assert values.tolist() == [3, 6] and array.tolist() == [[7, 4]] * 2


def test_what_the_library_lacks_is_left_to_numpy():
    x, out = Tensor(X[0]), Tensor(np.zeros(3))
    with hybrid.profile() as seen:
        assert_array_equal(np.fft.fft(x), np.fft.fft(X[0]))
        assert_array_equal(np.pad(x, 1, "mean"), np.pad(X[0], 1, "mean"))
        assert_array_equal(np.delete(x, slice(1)), X[0].ravel()[1:])
        assert_array_equal(np.reshape(x.T, -1, order="A"), X[0].ravel())
        assert np.sum(x, where=X[0] > 2) == X[0].sum(where=X[0] > 2)
        assert np.linalg.norm(x, 2) == np.linalg.norm(X[0], 2)
        assert np.sum(x, 0, out=out) is out and out.tolist() == X[0].sum(0).tolist()
    assert not seen.launches


@pytest.mark.parametrize("wrap", [lambda f: f, hybrid.jit])
def test_a_broadcast_is_a_view_that_cannot_be_written(wrap):
    def later(x):
        rows = np.broadcast_to(y := x * 1, (2, 3))
        y += x
        return rows.sum(0)

    x = X[0, 0]
    assert_allclose(wrap(later)(Tensor(x)), 4 * x)
    assert hybrid.grad(lambda x: later(x).sum())(x).tolist() == [4] * 3
    with pytest.raises(ValueError, match="read-only"):
        wrap(lambda x: np.broadcast_to(x, (2, 3)).fill(0))(Tensor(x.copy()))


def test_many_tensors_are_joined_by_few_kernels():
    rows = np.arange(140.0).reshape(70, 2)
    with interpreting() as calls:
        assert_array_equal(np.stack([Tensor(row) for row in rows], -1), rows.T)
    assert len(calls) == 4


def test_a_local_array_accumulates_under_a_trace():
    def twice(x):
        total = np.zeros(2)
        for _ in range(2):
            total += x
        return total.sum()

    traced = hybrid.jit(twice)
    assert [traced(np.full(2, n)) for n in (1.0, 2.0, 3.0)] == [4, 8, 12]
    assert hybrid.grad(twice)(np.ones(2)).tolist() == [2, 2]
    with pytest.raises(hybrid.CompileError, match="is written to an array"):
        hybrid.grad(lambda x: np.add(x, 1, out=np.zeros(2)).sum())(np.ones(2))


def test_shapes_that_are_left_to_run_time_are_still_checked():
    with pytest.raises(hybrid.ShapeError, match="broadcast"):
        for first, second in ((20, 20), (30, 1), (40, 40), (41, 42)):
            ops.logical_xor(np.zeros(first, "uint16"), np.zeros(second, "uint16"))
    assert second == 42


@pytest.mark.usefixtures("gpu")
def test_on_a_gpu():
    x = Tensor(X[0]).to("cuda")
    rows = np.broadcast_to(x[0], (2, 3))
    x += [1, 2, 3]
    found = np.take(rows, [2, 0], 1)
    assert found.device == "cuda:0" and found.tolist() == [[X[0, 0, 2] + 3, X[0, 0, 0] + 1]] * 2
    for write in (lambda: rows.fill(0), lambda: np.fill_diagonal(x, 0, wrap=True)):
        with pytest.raises(ValueError, match="read-only"):
            write()


def test_any_definition_takes_numpys_arguments():
    x = Tensor(X[0])
    with interpreting() as calls:
        assert_array_equal(
            np.pad(x, [(1, 0)], constant_values=x[0, 0]), np.pad(X[0], (1, 0), constant_values=X[0, 0, 0])
        )
        assert_array_equal(np.roll(a=x, axis=Tensor(1), shift=[1]), np.roll(X[0], 1, 1))
        assert_array_equal(np.take(x, range(-9, 9)), np.take(X[0], range(-9, 9)))
        assert_array_equal(np.delete(x, [True, False, True], 0), X[0, 1:2])
    assert [call.operation.name for call in calls if call.operation.name != "getitem"] == [
        "pad",
        "roll",
        "take",
        "delete",
    ]


def test_only_the_operands_that_are_terms_decide_whether_a_result_has_16_bits():
    half, single = Tensor(X[0].astype("float16")), Tensor(X[0].astype("float32"))
    with interpreting():
        assert np.where(single, half, half).dtype == np.take(half, np.int16(1)).dtype == "float16"
        assert np.trace(half, np.int64(1)).dtype == np.sum(half, (0, 1)).dtype == "float16"
        assert np.clip(half, max=single).dtype == np.trace(half, dtype="float32").dtype == "float32"
