"""The gradients of products inside loops, as in attention: their values, their nests and their scratch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hybrid.analysis.places import statement_paths
from hybrid.driver.pipeline import prepared
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, find, loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.autodiff import distribution
from hybrid.transforms.autodiff.backward import backward
from tests.support.differences import Call, check_gradients
from tests.support.stages import HOST, TINY, canonical, interpreted, run_planned, translated

ROWS = """
import numpy as np
def f(q, k, v):
    o = output_tensor(q.shape, q.dtype)
    for h in range(q.shape[0]):
        for i in range(q.shape[1]):
            s = np.zeros(q.shape[1], q.dtype)
            m = -np.inf
            for j in range(i + 1):
                for d in range(q.shape[2]):
                    s[j] += q[h, i, d] * k[h, j, d]
                m = max(m, s[j])
            l = 0.0
            for j in range(i + 1):
                s[j] = exp(s[j] - m)
                l += s[j]
            for d in range(q.shape[2]):
                total = 0.0
                for j in range(i + 1):
                    total += s[j] * v[h, j, d]
                o[h, i, d] = total / l
    return o
"""


def blocks(side):
    return f"""
import numpy as np
def f(q, k, v):
    o = output_tensor(q.shape, q.dtype)
    for h in range(q.shape[0]):
        for i0 in range(0, q.shape[1], {side}):
            acc = np.zeros(({side}, q.shape[2]), q.dtype)
            for j0 in range(max(0, i0 - {side}), i0 + {side}, {side}):
                s = q[h, i0:i0 + {side}] @ k[h, j0:j0 + {side}].T
                gap = (i0 + np.arange({side}))[:, None] - (j0 + np.arange({side}))
                acc = acc / 2 + np.where(gap >= 0, s, 0) @ v[h, j0:j0 + {side}]
            o[h, i0:i0 + {side}] = acc
    return o
"""


def normal(*shape, count=3):
    return list(np.random.default_rng(shape).normal(size=(count, *shape)))


def reverse_of(source, *arrays):
    program = translated(source, *arrays)
    return backward(program, program.inputs, program.outputs).program


def largest_tensor(program):
    return max(np.prod([extent.value for extent in buffer.shape]) for buffer in allocated(program.body))


def is_tested(stmt):
    return any(op.name == "isfinite" for op in find(stmt, ir.Op))


@pytest.fixture
def small_scale(monkeypatch):
    for name, value in {"STRIP_BYTES": 1, "SHORTEST_STRIP": 2, "FEWEST_TERMS": 1, "_REUSE": 1, "_LONG_SUM": 2}.items():
        monkeypatch.setattr(distribution, name, value)


@pytest.mark.parametrize("rows", [4, 5])
def test_rows_in_strips_have_the_right_gradients(rows, small_scale):
    arrays = normal(4, rows, 2)
    reverse = check_gradients(Call(translated(ROWS, *arrays), arrays))
    assert any(loop.name.endswith("_strip") for loop in loops_in(reverse.program.body))


def test_rows_hand_over_a_strip_at_a_time_to_plain_products():
    program = reverse_of(ROWS, *np.zeros((3, 4, 1024, 64), "float32"))
    assert largest_tensor(program) == 64 * 1024
    cold = {loop.name for b in find(program.body, ir.If) if b.is_likely for loop in loops_in(b.otherwise)}
    sums = [(s, path) for s, path in statement_paths(program.body) if isinstance(s, ir.Update)]
    assert all(path[-1].name in cold for s, path in sums if s.buffer in program.outputs and is_tested(s))


def test_a_small_matrix_in_a_long_recurrence_hands_nothing_over():
    source = """
import numpy as np
def f(x, w):
    y = output_tensor((len(x), 4), x.dtype)
    for b in range(len(x)):
        state = np.zeros(4, x.dtype)
        for t in range(x.shape[1]):
            state = np.tanh(w @ state + x[b, t])
        y[b] = state
    return y
"""
    assert largest_tensor(reverse_of(source, np.zeros((512, 100, 4)), np.zeros((4, 4)))) <= 101 * 4


def test_blocks_keep_their_products_where_they_are():
    program = reverse_of(blocks(64), *np.zeros((3, 4, 512, 64), "float32"))
    assert largest_tensor(program) == 64 * 64
    assert not any(buffer.shape and buffer.dtype.is_integer for buffer in allocated(program.body))
    assert not find(program.body, ir.Check)


def test_a_product_that_adds_to_others_leaks_no_nan(small_scale):
    q, k, v = normal(4, 4, 2)
    reverse = check_gradients(Call(translated(blocks(2), q, k, v), [q, k, v]))
    assert any(branch.is_likely for branch in find(reverse.program.body, ir.If))
    clean = reverse.outputs()[0]
    k[0, 3, 0] = np.inf  # only the last row uses it
    for found in (reverse.outputs()[0], run_planned(reverse.program, TINY, *reverse.arrays)[0]):
        assert_allclose(found[0, :3], clean[0, :3])
        assert_allclose(found[1:], clean[1:])
        assert np.isinf(found[0, 3, 0])


def test_the_version_with_tests_gets_no_register_tile():
    program = prepared(reverse_of(blocks(32), *np.zeros((3, 4, 64, 32), "float32")))
    branches = [branch for branch in find(plan(program, HOST).program.body, ir.If) if branch.is_likely]
    assert branches
    for branch in branches:
        quick, careful = ({loop.kind for loop in loops_in(arm)} for arm in (branch.then, branch.otherwise))
        assert ir.LoopKind.JAM in quick - careful


def test_a_row_that_is_handed_over_is_made_on_its_tape():
    source = """
import numpy as np
def f(x, w):
    y = output_tensor((len(x),), x.dtype)
    for n in range(len(x)):
        logits = w @ x[n]
        y[n] = np.sin(logits).sum() * logits[0]
    return y
"""
    arrays = [normal(3, 2)[0], normal(5, 2)[0]]
    program = check_gradients(Call(translated(source, *arrays), arrays)).program
    assert [len(buffer.shape) for buffer in allocated(program.body) if buffer.name.startswith("d_logits")] == [2]


SLICE = """
def f(x, w):
    y = output_tensor(w.shape, x.dtype)
    for i in range({count}):
        part = x[3 * i:3 * i + 4] * 2
        {use}
    return y
"""


@pytest.mark.parametrize("use", ["y[0] += part @ w", "y[0] += part.sum()", "y += part"])
def test_a_slice_has_room_only_for_its_length(use):
    x, w = normal(11)[0], normal(4)[0]
    source = SLICE.format(count=3, use=use)
    program = canonical(source, x, w)
    assert largest_tensor(program) == 4
    assert_allclose(interpreted(program, x, w)[0], interpreted(translated(source, x, w), x, w)[0])


def test_an_asserted_length_is_a_constant_and_still_fails_safely():
    x, w = normal(11)[0], normal(4)[0]
    program = canonical(SLICE.format(count=4, use="y[0] += part @ w"), x, w)
    assert all(isinstance(loop.stop, ir.Const) for loop in loops_in(program.body))
    with pytest.raises(ValueError, match="shape"):
        interpreted(program, x, w)


EXTREMA = {
    "elements": "y[0] = x.max()",
    "formula": "y[0] = (-x * 2).min() / -2",
    "function": "y[0] = np.log(np.exp(x).max())",
    "beside other work": """m = -np.inf
    for j in range(len(x)):
        t = x[j] * 2
        m = max(m, t)
        y[1] += t * 0
    y[0] = m / 2""",
}


@pytest.mark.parametrize("name", EXTREMA)
def test_a_long_extremum_finds_its_earliest_winner_by_reductions(name):
    source = f"import numpy as np\ndef f(x):\n    y = output_tensor((2,), x.dtype)\n    {EXTREMA[name]}\n    return y\n"
    x = np.sin(np.arange(40.0))
    x[[7, 21]] = 2
    call = Call(translated(source, x), [x])
    reverse = call.backward({call.results[0]: np.array([1.0, 0])})
    assert_allclose(reverse.outputs()[0], np.arange(40) == 7)
    positions = [update for update in find(reverse.program.body, ir.Update) if update.buffer.dtype.is_integer]
    assert [update.op for update in positions] == ["min"]


@pytest.mark.parametrize("first", [2.0, 1.5, np.nan])
def test_a_long_extremum_may_be_won_by_its_starting_value(first):
    source = "def f(x, a):\n    y = a.copy()\n    for j in range(20):\n        y[0] = max(y[0], x[j])\n    return y\n"
    x, a = np.where(np.arange(20) % 9 == 8, 2.0, 0), np.array([first])
    dx, da = Call(translated(source, x, a), [x, a]).gradients([1])
    assert (np.flatnonzero(dx).tolist(), da[0]) == (([8], 0) if first < 2 else ([], 1))
