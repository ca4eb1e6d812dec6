"""Views of a Tensor and writes to them, against the same calls on NumPy's."""

import copy
import pickle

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


class Total(nn.Cell):
    def construct(self, x):
        return x.sum()

    def bprop(self, x, out, dout):
        return dout + 0 * x


def scalar_of_a_bprop(x):
    first = second = Total()(x)
    second += 1
    return first * second


def stopped_then_updated(x):
    y = x * 1
    constant = hybrid.ops.stop_gradient(y)
    y += 1
    return (constant * x).sum()


def views_of_a_scalar(x):
    total = x.sum()
    for derived in (total.astype("float32"), total.copy(), total.T):
        again = derived
        again += 1
    for array in (total.reshape(1), Tensor(total)):
        array += 1
    return total + derived


def by_torch(f, x):
    return hybrid.jit(f)(pytest.importorskip("torch").tensor(x, requires_grad=True)).detach()


@pytest.mark.parametrize("run", [*MODES.values(), by_torch], ids=[*MODES, "torch"])
@pytest.mark.parametrize(
    ("function", "expected"), [(scalar_of_a_bprop, 36 * 37), (stopped_then_updated, 204), (views_of_a_scalar, 72)]
)
def test_an_update_reaches_no_other_name(function, expected, run):
    assert float(run(function, X.copy())) == expected


def test_an_input_that_a_bprop_passes_through_is_not_written():
    class Reversal(nn.Cell):
        def construct(self, x):
            return x

        def bprop(self, x, out, dout):
            return -dout

    def function(x):
        y = Reversal()(h := x * 1)
        y += 1
        return (h * y).sum()

    for differentiate in (hybrid.vjp, by_torch):
        with pytest.raises(CompileError, match="returned unchanged"):
            differentiate(function, X)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cell: pickle.loads(pickle.dumps(cell))])
def test_a_copy_keeps_its_weights_tied(duplicate):
    cell = nn.Cell()
    cell.weight = hybrid.Parameter(X)
    cell.tied = cell.weight.T[1:]
    twin = duplicate(cell)
    twin.weight.set_data(-X)
    assert_array_equal([twin.tied, cell.tied], [-X.T[1:], X.T[1:]])


def test_a_gradient_refuses_a_write_that_another_argument_would_see():
    def function(a, b):
        a += 1
        return (a * b).sum()

    assert hybrid.vjp(function, X, X.copy())[0] == function(X.copy(), X)
    with pytest.raises(CompileError, match="through another argument"):
        hybrid.vjp(function, X, X[::-1])


def test_a_tensor_that_outlives_a_gradient_is_an_ordinary_one():
    kept = []
    out, pullback = hybrid.vjp(lambda x: kept.append(y := np.exp(x)) or y * 1, X)
    kept[0] *= 0
    assert not kept[0].any()
    assert_array_equal(pullback(np.ones_like(X))[0], out)


def test_a_graph_tells_torch_of_its_writes():
    torch = pytest.importorskip("torch")
    x = torch.ones(2)
    y = (x * torch.ones(2, requires_grad=True)).sum()
    hybrid.jit(lambda x: x.__iadd__(1))(x)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()


def test_updates_that_cross_devices(gpu):
    total = Tensor(memory := np.zeros((), "float32"))
    total += Tensor(X).to("cuda").sum()
    assert memory == 36
    hybrid.context.set_context(device_target="GPU")
    flat = Tensor(X.copy().T).T.reshape(-1)
    with pytest.raises(hybrid.DeviceError, match="cannot follow"):
        flat += 1
