"""The library's views share memory as NumPy's do, or a write that could tell is refused."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import hybrid
from hybrid import Tensor
from tests.support.agreement import function_text
from tests.support.interpreting import interpreting

X = np.arange(12.0).reshape(3, 4)


def write_through_views(x):
    np.flip(x)[0, 1] = -1
    np.rot90(x)[0] *= 2
    np.hsplit(x, 2)[1][1] += 100
    np.atleast_3d(x)[2, 0, 0] = -3
    np.broadcast_arrays(x, x[0])[0][0, 0] = -4
    x.astype(x.dtype, copy=False)[1, 1] = -5
    x.astype("float32", copy=False)[1, 0] = -6
    np.meshgrid(x[0], x[1])[0][0, 0] = -7
    np.diag(x[0])[1, 1] = -8


def read_after_a_write(x):
    y = x * 1
    views = np.diagonal(y, 1), np.diag(y), sliding_window_view(y, 2, 1), np.meshgrid(y[0], y[1], copy=False)[1]
    y += x
    return views[0].sum() + 10 * views[1].sum() + 100 * views[2][1].sum() + 1000 * views[3].sum()


@pytest.mark.parametrize("in_kernel", [True, False])
def test_a_write_reaches_the_source_where_it_does_in_numpy(in_kernel):
    wanted, found = X.copy(), X.copy()
    write_through_views(wanted)
    with interpreting():
        hybrid.kernel(write_through_views)(found) if in_kernel else write_through_views(Tensor(found))
    assert_array_equal(found, wanted)


def test_a_read_only_view_sees_later_writes():
    slopes = [read_after_a_write(step) for step in np.eye(X.size).reshape(-1, *X.shape)]  # it is linear
    with interpreting():
        assert hybrid.kernel(read_after_a_write)(X) == read_after_a_write(Tensor(X)) == read_after_a_write(X)
        assert hybrid.grad(read_after_a_write)(X).ravel().tolist() == slopes
    assert hybrid.jit(read_after_a_write)(X) == read_after_a_write(X)


@pytest.mark.parametrize(
    "body",
    [
        "np.diagonal(x)[0] = 1",
        "np.lib.stride_tricks.sliding_window_view(x, 2, 0)[0] = 1",
        "np.broadcast_arrays(x, x[0])[1][0] = 1",
        "np.ascontiguousarray(x)[0] = 1",
        "y = np.ascontiguousarray(x) ;; x[0] = 1 ;; return y.sum()",
        "y = np.asarray(x, order='F') ;; x[0] = 1 ;; return y.sum()",
    ],
)
def test_a_write_is_refused_where_numpy_refuses_it_or_may_have_copied(body):
    with pytest.raises(hybrid.CompileError, match=r"\.copy\(\)"):
        hybrid.kernel(function_text(body))(X.copy())


@pytest.mark.parametrize("wrap", [lambda f: f, hybrid.jit])
def test_a_tensors_diagonal_cannot_be_written(wrap):
    with pytest.raises(ValueError, match="read-only"):
        wrap(lambda x: x.diagonal().fill(0))(Tensor(X.copy()))


@pytest.mark.usefixtures("gpu")
def test_on_a_gpu():
    x = Tensor(X).to("cuda")
    diagonal, windows = np.diagonal(np.flipud(x)), sliding_window_view(x[0], 3)
    x += 1
    assert diagonal.device == "cuda:0" and diagonal.tolist() == [9, 6, 3] and windows.tolist() == [[1, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize(("shape", "widths"), [((9, 12), ((1, 0), (0, 2))), ((2, 8, 8), ((0, 1), (3, 2), (4, 1)))])
def test_a_masked_load_of_which_a_whole_register_is_off(shape, widths):
    a = np.random.default_rng(0).random(shape)
    assert (hybrid.kernel(lambda a: np.pad(a, widths))(a) == np.pad(a, widths)).all()
