"""Views of a Tensor and writes to them, against the same calls on NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import CompileError, Tensor, nn

X = np.arange(9, dtype="float32").reshape(3, 3)


@hybrid.kernel
def bump(y, x):
    y[0] += x[1]


@hybrid.kernel
def bump_both(a, b):
    a[0] += 1
    b[1] += 2


@hybrid.kernel
def doubled(x):
    return x * 2


@hybrid.kernel
def two_ways(x):
    return x * 2, x * 3


def edit(x):
    x = x * 1
    row, column = x[0], x.T[2]
    tail = row[1:]
    x[0, 2] = x[2, 2] * 5
    bump(row, x[1])
    bump(column[:], x[:, 0])
    bump(tail, x[2])
    x[0, 1] = x[1, 1]
    doubled(row, out=row)
    doubled(x[0], out=x[1])
    doubled(x[2, :2], out=x[2, 1:])
    bump_both(x[:, 0], x[:, 1])
    return x


MODES = {
    "eager": lambda f, x: f(Tensor(x)),
    "jit": lambda f, x: hybrid.jit(f)(Tensor(x)),
    "cell": lambda f, x: nn.SequentialCell(f)(Tensor(x)),
    "vjp": lambda f, x: hybrid.vjp(f, x)[0],
}
every_mode = pytest.mark.parametrize("run", MODES.values(), ids=MODES)


@every_mode
def test_a_view_sees_every_write(run):
    assert_array_equal(run(edit, X), edit(X))


def test_the_gradient_follows_the_newest_values():
    def through_a_tensor_of_its_own(x):
        z = Tensor(np.zeros((3, 3), "float32"))
        row = z[0]
        bump(z[0], x[1])
        bump(row, np.ones(3, "float32"))
        return z

    def stale(x):
        row = x[0]
        x[0, 2] = x[2, 2] * 5
        bump(row, x[1])
        return x

    assert hybrid.vjp(stale, X)[1](np.ones_like(X))[0].tolist() == [[1, 1, 0], [1, 2, 1], [1, 1, 6]]
    z, pullback = hybrid.vjp(through_a_tensor_of_its_own, X)
    assert z[0].tolist() == [5, 0, 0]
    assert pullback(np.ones_like(X))[0].tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]


@every_mode
@pytest.mark.parametrize(
    "call",
    [
        lambda x: bump_both(x[0], x[:, 0]),
        lambda x: bump(x[0], x[0][::-1]),
        lambda x: bump(x.reshape(-1)[2:5], x[1]),
        lambda x: bump_both(x, x[1]),
        lambda x: two_ways(x[2], out=(x[0], x.T[0])),
    ],
)
def test_overlap_is_refused_as_it_is_for_arrays(call, run):
    with pytest.raises(CompileError, match="shares memory"):
        call(X.copy())
    with pytest.raises(CompileError, match="shares memory"):
        run(call, X.copy())


def test_a_graph_that_is_given_a_view_or_captures_one():
    def program(x, wrap):
        row, other = x[0], x[1]
        given, captured = wrap(lambda a, b: bump(a, b)), wrap(lambda b: bump(row, b))
        for value in (5, 6):
            x[0, 2] = value
            given(row, other)
            x[0, 1] = value
            captured(other)
        return x

    assert_array_equal(program(Tensor(X.copy()), hybrid.jit), program(X.copy(), lambda f: f))
    x = Tensor(X.copy())
    for call in (lambda a, b: bump_both(a, b), lambda a, _: bump(a, x[:, 1])):
        with pytest.raises(CompileError, match="shares memory"):
            hybrid.jit(call)(x[0], x[:, 0])


def test_an_index_that_is_a_tensor():
    def rows(x, i):
        bump_both(x[i], x[1])

    def halves(x, i):
        row = x[i]
        bump_both(row[:1], row[1:])

    x, expected = Tensor(X.copy()), X.copy()
    rows(x, Tensor(2)), hybrid.jit(halves)(x, Tensor(1))
    rows(expected, 2), halves(expected, 1)
    assert_array_equal(x, expected)
    for call in (rows, hybrid.jit(rows)):
        with pytest.raises(CompileError, match="shares memory"):
            call(x, Tensor(1))


def test_a_framework_sees_the_same():
    torch = pytest.importorskip("torch")

    def stale(x):
        x = x * 1
        row = x[0]
        x[0, 2] = x[2, 2]
        bump(row, x[1])
        return x

    assert_array_equal(hybrid.jit(stale)(torch.tensor(X, requires_grad=True)).detach(), stale(X))


def by_accumulator(start):
    def total_of_squares(x):
        total = start(np.ones(3, "float32"))
        for row in x:
            total += row * row
        return total.sum()

    return total_of_squares


@pytest.mark.parametrize("start", [np.array, lambda ones: Tensor(ones.copy())], ids=["array", "tensor"])
def test_a_local_accumulator_is_differentiated_and_fused(start):
    function = by_accumulator(start)
    assert_array_equal(hybrid.grad(function)(X), 2 * X)
    graph = hybrid.jit(function)
    assert [graph(X), graph(X)] == [3 + (X * X).sum()] * 2
    assert not any(words in graph.explain(X) for words in ("eagerly", "traced again", "in place"))


@pytest.mark.parametrize("start", [np.array, lambda ones: Tensor(ones.copy())], ids=["array", "tensor"])
@pytest.mark.parametrize("second_name", [lambda total: total, lambda total: total[:]], ids=["itself", "view"])
def test_an_accumulator_with_a_second_name_is_changed_in_place(start, second_name):
    def function(x):
        total = start(np.ones(3, "float32"))
        other = second_name(total)
        total += x[1]
        return other * x[2]

    graph = hybrid.jit(function)
    assert_array_equal([graph(X), graph(X)], [(1 + X[1]) * X[2]] * 2)
