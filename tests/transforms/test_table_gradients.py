"""The backward passes of dynamic programmes, and of loops whose lengths are data."""

import numpy as np
import pytest
import torch

import hybrid
from hybrid.analysis.contractions import costly_parts
from hybrid.driver.pipeline import prepared
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.planning.targets import Machine
from hybrid.transforms.autodiff.backward import backward
from tests.support.differences import Call, applied, check_gradients
from tests.support.stages import run_planned, translated

AVX2 = Machine(vector_bytes=32, vector_registers=16, l1_bytes=32 << 10, l2_bytes=256 << 10, threads=2)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def call_of(function, *args):
    return Call(translated(function, *args), args)


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [("i", "i + 4", False), ("7 - i", "3 - i", False), ("2 * i", "2 * i + 1", False), ("i", "i + 3", True)],
)
def test_only_slices_that_overlap_become_a_gather(first, second, overlap):
    source = f"""
def f(x):
    y = output_tensor((4,), x.dtype)
    for i in range(4):
        y[i] = sin(x[{first}] * x[{second}])
    return y
"""
    program = check_gradients(call_of(source, normal(8))).program
    assert any(loop.name.startswith("element") for loop in loops_in(program.body)) == overlap


def test_logaddexp_at_infinities():
    a, b = [-np.inf, np.inf, -np.inf, np.inf, 1e300, np.nan, np.nan], [-np.inf, np.inf, 0, 0, 1e300, 0, 0]
    gradients = applied("logaddexp", a, b).gradients([1, 1, 1, 1, 1, 1, 0])
    np.testing.assert_array_equal(gradients, [[0.5, 0.5, 0, 1, 0.5, np.nan, 0], [0.5, 0.5, 1, 0, 0.5, np.nan, 0]])


def ctc(logp, targets, frames, letters):
    loss = hybrid.output_tensor((logp.shape[1],), logp.dtype)
    for b in range(logp.shape[1]):
        alpha = np.full((logp.shape[0], 2 * targets.shape[1] + 1), -np.inf, logp.dtype)
        alpha[0, 0], alpha[0, 1] = logp[0, b, 0], logp[0, b, targets[b, 0]]
        for t in range(1, frames[b]):
            for s in range(2 * letters[b] + 1):
                label = targets[b, s // 2] if s % 2 == 1 else 0
                a = alpha[t - 1, s]
                if s > 0:
                    a = np.logaddexp(a, alpha[t - 1, s - 1])
                if s > 2 and s % 2 == 1 and label != targets[b, s // 2 - 1]:
                    a = np.logaddexp(a, alpha[t - 1, s - 2])
                alpha[t, s] = a + logp[t, b, label]
        loss[b] = -np.logaddexp(alpha[frames[b] - 1, 2 * letters[b]], alpha[frames[b] - 1, 2 * letters[b] - 1])
    return loss


def test_ctc_agrees_with_pytorch_and_has_vectors_in_both_passes():
    scores = torch.tensor(normal(40, 3, 4), requires_grad=True)
    rest = np.random.default_rng(0).integers(1, 4, (3, 12)), np.array([40, 31, 2]), np.array([12, 7, 1])
    logp = scores.log_softmax(-1)
    loss = torch.nn.functional.ctc_loss(logp, *map(torch.tensor, rest), reduction="sum")
    call = call_of(ctc, logp.detach().numpy(), *rest)
    program = backward(call.program, call.sources, call.results).program
    found = torch.tensor(run_planned(program, AVX2, *call.arrays, np.ones(3))[0])
    expected = torch.autograd.grad(loss, scores, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(logp, scores, found), expected)
    innermost = [loop for loop in loops_in(plan(prepared(program), AVX2).program.body) if not loops_in(loop.body)]
    assert {loop.kind for loop in innermost if costly_parts(loop)} == {ir.LoopKind.VECTOR}


ROWS = """
def f(x, at, n):
    y = output_tensor(x.shape, x.dtype)
    y[0] = x[0]
    for t in range(1, n[0]):
        for s in range(1, n[1]):
            {}
    return y
"""


@pytest.mark.parametrize("lengths", [(4, 14), (3, 9), (0, 99), (99, -1)])
@pytest.mark.parametrize(
    "line",
    [
        "y[t, s] = sin(y[t - 1, s] * y[t - 1, s - 1]) + x[t, s]",
        "y[t, s] = sin(y[t - 1, s] * (y[t - 1, s - 1] if x[t, s] > 0 else x[t, at[s]]))",
        "y[t, s] = sin(y[t, s - 1] * y[t - 1, s]) + x[t, at[s]]",
    ],
)
def test_a_table_whose_sides_are_data(line, lengths):
    check_gradients(call_of(ROWS.format(line), normal(4, 14), np.arange(14) % 5 - 2, np.array(lengths)))


def test_a_term_is_not_added_after_its_element_is_read():
    source = """
def f(x):
    y = output_tensor((16,), x.dtype)
    for s in range(1, 16):
        x[0, s] = sin(x[1, s] * x[1, s - 1])
        y[s] = x[0, s] * x[1, s]
    return y
"""
    check_gradients(call_of(source, normal(2, 16)))


def recurrence(x, n):
    state = 0.0
    for t in range(n[0]):
        state = np.sin(state * x[t] + 1)
    return state


def test_a_length_that_is_data_sizes_its_tape_and_leaves_no_checks():
    program = check_gradients(call_of(recurrence, normal(9), np.array([7]))).program
    assert len(loops_in(program.body)) == 3  # a fill, and the recurrence each way
    assert not find(program.body, ir.Check)


def test_a_length_past_the_end_faults_though_only_the_gradient_is_wanted():
    with pytest.raises(IndexError, match="index 9"):
        hybrid.jit(hybrid.grad(hybrid.kernel(recurrence)))(normal(9), np.array([10]))


def returns(reward, n):
    total = hybrid.output_tensor(reward.shape, reward.dtype)
    for t in range(n[0] - 2, -1, -1):
        for s in reversed(range(n[1])):
            total[t, s] = np.sin(reward[t, s] * (1 + total[t + 1, s]))
    return total


def test_loops_that_count_down_from_data_lose_their_checks():
    call = call_of(returns, normal(5, 20), np.array([4, 17]))
    assert not find(check_gradients(call).program.body, ir.Check)
    with pytest.raises(IndexError, match="index 22"):
        hybrid.kernel(returns)(normal(5, 20), np.array([4, 23]))


ELIMINATION = """
def f(a):
    a = a.copy()
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            a[i, k] /= a[k, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= a[i, k] * a[k, j]
    return a
"""


def test_a_sum_into_one_element_of_a_table_takes_a_scalar_and_no_row():
    program = check_gradients(call_of(ELIMINATION, normal(14, 14) + 9 * np.eye(14))).program
    names = [stmt.buffer.name for stmt in find(program.body, ir.Allocate)]
    assert any(name.endswith("_sum") for name in names) and not any("_terms" in name for name in names)
