"""Thread bindings and barriers mean on the CPU what they mean on a GPU. A warning fails a test."""

import os
import random
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import te, tir
from hybrid.errors import CompileError
from hybrid.frontends.tir.translate import translate
from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import interpret
from hybrid.ir.traversal import allocated, find
from hybrid.runtime.executable import FUNCTIONS
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.pipeline import run_passes

CASES, SEED = int(os.environ.get("HYBRID_FUZZ_CASES", 40)), int(os.environ.get("HYBRID_FUZZ_SEED", 0))
X = np.random.default_rng(0).integers(1, 50, 32).astype("int32")


class Kernel:
    """A function of two int32 vectors, `x` and `out`, under construction."""

    def __init__(self, size=32):
        self.ib = hybrid.ir_builder.create()
        self.buffers = [tir.decl_buffer((size,), "int32", name) for name in ("x", "out")]
        self.x, self.out = map(self.ib.buffer_ptr, self.buffers)

    def bind(self, tag, extent):
        axis = te.thread_axis(tag)
        self.ib.scope_attr(axis, "thread_extent", extent)
        return axis.var

    def allocate(self, scope, size=1):
        return self.ib.allocate("int32", (size,), name=scope.partition(".")[0], scope=scope)

    def barrier(self):
        self.ib.emit(tir.Call(None, "tir.tvm_storage_sync", ["shared"]))

    def program(self):
        return translate("kernel", self.buffers, self.ib.get()).program

    def build(self, *scalars):
        return hybrid.build(tir.PrimFunc([*self.buffers, *scalars], self.ib.get()))

    def run(self):
        out = np.zeros_like(X)
        self.build()(X, out)
        return out


@pytest.mark.parametrize("order", ["BTsl", "TBsl", "slBT", "lTsB", "BslT"])
@pytest.mark.parametrize("scope", ["shared", "shared.dyn"])
def test_the_order_of_declarations_does_not_matter(order, scope):
    k = Kernel()
    steps = {
        "B": lambda: k.bind("blockIdx.x", 4),
        "T": lambda: k.bind("threadIdx.x", 8),
        "s": lambda: k.allocate(scope, 8),
        "l": lambda: k.allocate("local"),
    }
    made = {letter: steps[letter]() for letter in order}
    block, thread, shared, local = (made[letter] for letter in "BTsl")
    at = k.ib.let("at", block * 8 + thread)
    local[0] += k.x[at]
    shared[thread] += local[0]
    k.barrier()
    k.out[at] = shared[7 - thread] * 100 + local[0]
    assert_array_equal(k.run(), X.reshape(4, 8)[:, ::-1].ravel() * 100 + X)


@contextmanager
def halving_for(k):
    with k.ib.for_range(0, 3) as level:
        yield 4 >> level


@contextmanager
def halving_while(k):
    stride = k.allocate("local")
    stride[0] = 4
    with k.ib.while_loop(stride[0] > 0):
        yield stride[0]
        stride[0] = stride[0] // 2


@contextmanager
def halving_until_break(k):
    stride = k.allocate("shared")
    with k.ib.for_range(0, 100) as level:
        stride[0] = 4 >> level
        k.barrier()
        with k.ib.if_scope(stride[0] == 0):
            k.ib.emit(tir.Break())
        yield stride[0]


@pytest.mark.parametrize("halving", [halving_for, halving_while, halving_until_break])
def test_tree_reduction(halving):
    k = Kernel()
    block, thread, shared = k.bind("blockIdx.x", 4), k.bind("threadIdx.x", 8), k.allocate("shared", 8)
    shared[thread] = k.x[block * 8 + thread]
    k.barrier()
    with halving(k) as stride:
        with k.ib.if_scope(thread < stride):
            shared[thread] += shared[thread + stride]
        k.barrier()
    k.out[block] = shared[0]
    assert_array_equal(k.run()[:4], X.reshape(4, 8).sum(1))


def test_tiled_product_of_any_size():
    n = te.size_var("n")
    k = Kernel(n * 4)
    block, row, column = k.bind("blockIdx.x", 2), k.bind("threadIdx.y", 2), k.bind("threadIdx.x", 4)
    tile, total = k.allocate("shared", 8), k.allocate("local")
    with k.ib.for_range(0, (n + 1) // 2) as step:
        tile[row * 4 + column] = tir.if_then_else(step * 2 + row < n, k.x[(step * 2 + row) * 4 + column], 0)
        k.barrier()
        with k.ib.for_range(0, 2) as r:
            total[0] += tile[r * 4 + block * 2 + row] * tile[r * 4 + column]
        k.barrier()
    k.out[(block * 2 + row) * 4 + column] = total[0]
    module = k.build()
    for rows in (4, 7):
        matrix, out = X[: rows * 4].reshape(rows, 4), np.zeros(rows * 4, "int32")
        module(matrix.ravel(), out)
        assert_array_equal(out[:16], (matrix.T @ matrix).ravel())


@pytest.mark.parametrize("is_size", [True, False])
def test_a_number_of_threads_that_is_known_only_at_run_time(is_size):
    n = te.var("n")
    k = Kernel(n if is_size else 32)
    thread = k.bind("threadIdx.x", n)
    mine = k.ib.let("mine", k.x[thread])
    k.barrier()
    k.x[n - 1 - thread] = mine
    module = k.build(n)
    for count in (0, 1, 32):
        x = X[: count if is_size else 32].copy()
        module(x, x.copy(), count)
        assert_array_equal(x[:count], X[:count][::-1])
    if not is_size:
        with pytest.raises(ValueError, match="more than 1024 threads"):
            module(x, x.copy(), 1025)


def test_thread_nests_are_separate_launches():
    k = Kernel()
    count = k.allocate("local")
    count[0] = 5
    with k.ib.for_range(0, 2) as turn:
        with k.ib.new_scope():
            thread, block = k.bind("threadIdx.x", 8), k.bind("blockIdx.x", 2)
            count[0] += turn
            k.out[block * 8 + thread] += k.x[block * 8 + thread] * count[0]
        with k.ib.new_scope():
            thread = k.bind("threadIdx.x", 16)
            count[0] += 1
            k.out[16 + thread] += k.out[15 - thread] + count[0]
    assert_array_equal(k.run(), [*X[:16] * 11, *X[15::-1] * 16 + 12])


def test_thread_loops_of_one_block_share_their_threads():
    k = Kernel()
    block, mine = k.bind("blockIdx.x", 2), k.allocate("local")
    k.out[16 + block] += 1
    with k.ib.new_scope():
        thread = k.bind("threadIdx.x", 4)
        mine[0] = k.x[block * 8 + thread]
    k.barrier()
    with k.ib.new_scope():
        thread = k.bind("threadIdx.x", 8)
        k.out[block * 8 + thread] = mine[0] + 1
    assert_array_equal(k.run()[:18], [*X[:4] + 1, 1, 1, 1, 1, *X[8:12] + 1, 1, 1, 1, 1, 1, 1])


def test_guards_that_hold_no_thread_back():
    k = Kernel()
    block, thread = k.bind("blockIdx.x", 4), k.bind("threadIdx.x", 8)
    with k.ib.if_scope(block * 8 + thread < 32), k.ib.if_scope(k.x[block] % 2 == 0):
        shared = k.allocate("shared", 8)
        shared[thread] = thread
        k.barrier()
        k.out[block * 8 + thread] = shared[7 - thread]
    assert_array_equal(k.run(), np.outer(X[:4] % 2 == 0, range(7, -1, -1)).ravel())


def test_shared_memory_under_a_branch_is_filled_once():
    k = Kernel()
    thread = k.bind("threadIdx.x", 8)
    with k.ib.if_scope(thread < 5):
        shared = k.allocate("shared")
        shared[0] += 1
        k.out[thread] = shared[0]
    with pytest.warns(RuntimeWarning, match="race"):
        assert_array_equal(k.run()[:6], [1, 2, 3, 4, 5, 0])


def test_each_thread_makes_its_own_call(monkeypatch):
    tickets = iter(range(8))
    monkeypatch.setitem(FUNCTIONS, "ticket", lambda: next(tickets))
    k = Kernel()
    thread = k.bind("threadIdx.x", 8)
    ticket = k.ib.let("ticket", tir.call_extern("int32", "ticket"))
    k.barrier()
    k.out[thread] = ticket
    assert_array_equal(k.run()[:8], range(8))


@contextmanager
def under_a_flag_that_one_thread_sets(k, thread):
    flag = k.allocate("local")
    with k.ib.if_scope(thread == 0):
        flag[0] = 1
    with k.ib.if_scope(flag[0] > 0):
        yield


@contextmanager
def after_a_break(k, thread):
    with k.ib.for_range(0, 4) as turn:
        yield
        with k.ib.if_scope(turn == thread):
            k.ib.emit(tir.Break())


@pytest.mark.parametrize(
    "divergence",
    [
        lambda k, thread: k.ib.if_scope(thread < 4),
        lambda k, thread: k.ib.for_range(0, thread),
        lambda k, thread: k.ib.while_loop(k.x[thread] < 0),
        under_a_flag_that_one_thread_sets,
        after_a_break,
    ],
)
def test_a_barrier_that_some_threads_miss_is_refused(divergence):
    k = Kernel()
    thread = k.bind("threadIdx.x", 8)
    with k.ib.for_range(0, 2), divergence(k, thread):
        k.barrier()
    with pytest.raises(CompileError, match=r"(?s)not every thread.*threadIdx\.x.*tvm_storage_sync"):
        k.build()


def test_what_no_gpu_could_launch_is_refused():
    k = Kernel()
    k.out[k.bind("threadIdx.x", k.bind("blockIdx.x", 4))] = 1
    with pytest.raises(CompileError, match=r"the extent of threadIdx\.x depends"):
        k.build()
    k = Kernel()
    shared = k.allocate("shared", 8)
    with k.ib.new_scope():
        shared[k.bind("threadIdx.x", 8)] = 1
    k.out[0] = shared[0]
    with pytest.raises(CompileError, match="ends with that launch"):
        k.build()


def test_a_missing_barrier_is_reported():
    k = Kernel()
    thread, shared = k.bind("threadIdx.x", 32), k.allocate("shared", 32)
    shared[thread] = k.x[thread]
    k.out[thread] = shared[31 - thread]
    with pytest.warns(RuntimeWarning, match="race.*shared"):
        k.build()


def test_a_scatter_is_not_taken_for_a_race():
    k = Kernel()
    thread = k.bind("threadIdx.x", 8)
    k.out[k.x[thread] % 2 + thread * 2] = 7
    expected = np.zeros(32, "int32")
    expected[X[:8] % 2 + np.arange(8) * 2] = 7
    assert_array_equal(k.run(), expected)


def test_only_what_differs_and_crosses_a_barrier_is_stored_for_each_thread():
    k = Kernel()
    row, column = k.bind("threadIdx.y", 4), k.bind("threadIdx.x", 8)
    of_row, of_both, brief = (k.ib.allocate("int32", (3,), name=name, scope="local") for name in "abc")
    of_row[0] = k.x[row]
    brief[0] = k.x[column] * row
    of_both[0] = brief[0]
    k.barrier()
    k.out[row * 8 + column] = of_row[0] + of_both[0]
    split = split_at_barriers(k.program())
    assert {b.name: [n.value for n in b.shape] for b in allocated(split.body)}.items() >= {
        "a": [4, 3],
        "b": [4, 8, 3],
    }.items()
    assert not find(split.body, ir.Barrier)


class RandomBlock:
    """A race-free program for 2 x 3 threads. It is written through the builder, and run on all of them by NumPy."""

    def __init__(self, seed):
        self.random, self.k = random.Random(seed), Kernel()
        self.ids = self.k.bind("threadIdx.y", 2), self.k.bind("threadIdx.x", 3)
        self.shared = self.k.allocate("shared", 6)
        self.uniform, self.varying = ([self.k.allocate("local") for _ in range(2)] for _ in range(2))
        self.steps = self.block(depth=2)
        for number, local in enumerate(self.uniform + self.varying):
            self.k.out[number * 6 + self.ids[0] * 3 + self.ids[1]] = local[0]

    def value(self, uniform):
        """An expression, and a function that gives its value in each thread."""
        (y, x), at, kind = self.ids, self.random.randrange(2), self.random.randrange(3 if uniform else 7)
        threads = np.arange(6)
        return [
            (tir.const(at + 1), lambda state: at + 1),
            (self.uniform[at][0], lambda state: state[at]),
            (self.shared[at * 4], lambda state: state[4][at * 4]),
            (self.varying[at][0], lambda state: state[2 + at]),
            (self.shared[5 - y * 3 - x], lambda state: state[4][::-1]),
            (y, lambda state: threads // 3),
            (self.k.x[x], lambda state: X[threads % 3]),
        ][kind]

    def block(self, depth, uniform=True):
        kinds = [self.assign, self.assign, *[self.publish] * uniform, *[self.branch, self.repeat] * bool(depth)]
        steps = [self.random.choice(kinds)(depth, uniform) for _ in range(self.random.randint(2, 4))]
        return lambda state, active: [step(state, active) for step in steps]

    def assign(self, depth, uniform):
        number = self.random.randrange(0 if uniform else 2, 4)
        local, (expr, value) = (self.uniform + self.varying)[number], self.value(number < 2)
        local[0] = (local[0] * 3 + expr) % 101
        return lambda state, active: np.copyto(state[number], (state[number] * 3 + value(state)) % 101, where=active)

    def publish(self, depth, uniform):
        expr, value = self.value(uniform=False)
        held = self.k.ib.let("held", expr)
        self.k.barrier()
        self.shared[self.ids[0] * 3 + self.ids[1]] = held
        self.k.barrier()
        return lambda state, active: np.copyto(state[4], np.copy(value(state)), where=active)

    def branch(self, depth, uniform):
        uniform &= self.random.random() < 0.6
        expr, value = self.value(uniform)
        with self.k.ib.if_scope(expr % 3 != 1):
            body = self.block(depth - 1, uniform)
        return lambda state, active: body(state, active & (value(state) % 3 != 1))

    def repeat(self, depth, uniform):
        uniform &= self.random.random() < 0.6
        expr, value = self.value(uniform)
        with self.k.ib.for_range(0, self.k.ib.let("trips", expr % 2 + 1)):
            body = self.block(depth - 1, uniform)

        def run(state, active):
            twice = value(state) % 2 == 1
            body(state, active)
            body(state, active & twice)

        return run


@pytest.mark.parametrize("seed", range(SEED, SEED + CASES))
def test_fuzz_against_threads_in_lock_step(seed):
    block, state, out = RandomBlock(seed), np.zeros((5, 6), int), np.zeros_like(X)
    block.steps(state, np.ones(6, bool))
    if seed % 8:
        interpret(run_passes(block.k.program(), [split_at_barriers] * (1 + seed % 2)), [X, out])
    else:
        out = block.k.run()
    assert_array_equal(out[:24], state[:4].ravel())
