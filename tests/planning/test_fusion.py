"""Each kind of fusion removes its tensor, keeps the answer, and is skipped where it would not pay. Nothing is timed."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from benchmarks.tables.core import blur
from benchmarks.tables.graphs import GRAPHS
from hybrid import ir_builder, ops, te
from hybrid.errors import ScheduleError
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.interpreter import evaluate
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.planning.targets import Machine
from hybrid.runtime import host
from hybrid.tracing.jit import plan as launching
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.rewrites import Shift, Shrink, Widen
from tests.support import graph_kernels as k
from tests.support.agreement import function_text
from tests.support.graph_kernels import launches, sample, unfused
from tests.support.stages import TINY, canonical, interpreted, run_planned, translated

AVX512 = Machine(64, 32, 48 << 10, 1 << 20, threads=2)
BATCH, SQUARE, ROW = (4096, 1024), (1024, 1024), (1024,)


@pytest.fixture
def planned(monkeypatch):
    """Gives the scheduled program of each of a function's groups, for these shapes. No code is generated."""

    def programs(function, *shapes):
        found = []

        def note(unit, device, history):
            if unit.program:
                found.append(plan(run_passes(unit.program, BEFORE_SCHEDULING), AVX512).program)
            return launching.Launch(**vars(unit), run=None)

        monkeypatch.setattr(host, "machine", lambda: AVX512)
        monkeypatch.setattr(launching, "_launch", note)
        report = hybrid.jit(function).explain(*(np.empty(shape, "float32") for shape in shapes))
        return found, report

    return programs


def largest_temporary(program):
    temporaries = [buffer for buffer in allocated(program.body) if "packed" not in buffer.name]
    return max((math.prod(evaluate(n, {}) for n in buffer.shape) for buffer in temporaries), default=0)


def register_tiles(program):
    jammed = [loop for loop in loops_in(program.body) if loop.kind is LoopKind.JAM]
    return [
        (a.width, b.width) for a in jammed for b in loops_in(a.body) if b.kind is LoopKind.VECTOR and loops_in(b.body)
    ]


def softmax_by_ops(x):
    e = ops.exp(x - x.max(-1, keep_dims=True))
    return e / e.sum(-1, keep_dims=True)


SCALAR, ONE_ROW, ROWS_IN_LANES, TILE = 1, 1024, 32 * 1024, 40 * 1024
FUSED = {
    "chain": (GRAPHS["chain_of_8"].kernel, SCALAR, BATCH, BATCH),
    "diamond with two results": (lambda x: ((t := k.smooth(x)) * t + ops.tanh(t), t), SCALAR, BATCH),
    "cheap broadcast": (lambda x, b: x * (b + 1.0), SCALAR, BATCH, ROW),
    "costly broadcast": (lambda x, b: k.softmax(x * k.smooth(b)), ONE_ROW, BATCH, ROW),
    "into a row sum": (lambda x: k.smooth(x).sum(1), SCALAR, BATCH),
    "into a column sum": (lambda x: k.column_sum(k.smooth(x)) * 0.5, 16 * ONE_ROW, BATCH),
    "through a whole sum": (lambda x: x / ops.sqrt((x * x).sum()), 16, BATCH),
    "after row reductions": (softmax_by_ops, ONE_ROW, BATCH),
    "layernorm": (GRAPHS["residual_layernorm"].kernel, ONE_ROW, (8, 512, 1024), (8, 512, 1024), ROW, ROW),
    "around a scan": (lambda x: k.smooth(k.running_sum(k.smooth(x))), ROWS_IN_LANES, BATCH),
    "siblings": (lambda x: (x.sum(1), x.max(1), k.bump(x)), SCALAR, BATCH),
    "stencils": (lambda x: k.stencil(k.stencil(k.stencil(x))), TILE, BATCH),
    "stencils with borders": (lambda x: k.jacobi(k.jacobi(x)) * 2.0, TILE, BATCH),
    "clamped stencils": (lambda x: k.clamped(k.clamped(k.smooth(x))), TILE, BATCH),
    "reshapes": (lambda x: ops.relu(k.bump(x).reshape(1024, 4096)).reshape(-1), SCALAR, BATCH),
    "transposes": (lambda x: k.transpose(x * 2.0) + 1.0, SCALAR, BATCH),
    "gather": (lambda x, r: k.smooth(k.gather(x * 2.0, r.astype("int32"))), SCALAR, BATCH, ROW),
}


@pytest.mark.parametrize("name", FUSED)
def test_the_tensor_is_gone_and_the_threads_stay(name, planned):
    function, most_cells, *shapes = FUSED[name]
    (program,), _ = planned(function, *shapes)
    assert largest_temporary(program) <= most_cells
    assert {LoopKind.PARALLEL, LoopKind.VECTOR} <= {loop.kind for loop in loops_in(program.body)}


@pytest.mark.parametrize("name", ["chain", "layernorm", "siblings", "stencils with borders"])
def test_one_launch_gives_the_eager_answer(name):
    function, _, *shapes = FUSED[name]
    arrays = [hybrid.Tensor(sample(*(3, 21, 37)[-len(shape) :])) for shape in shapes]
    found, count = launches(hybrid.jit(function), *arrays)
    assert count == 1
    for pair in zip(found, launches(function, *arrays)[0], strict=True):
        assert_allclose(*pair, rtol=1e-5, atol=1e-6)


def test_contractions_keep_their_tiles(planned):
    first, second = planned(GRAPHS["mlp"].kernel, *GRAPHS["mlp"].shapes)[0]
    (packed,), _ = planned(lambda x, w: k.matmul(ops.relu(x), k.transpose(w)), (128, 512), (128, 512))
    (heads,), _ = planned(lambda q, v: softmax_by_ops(q @ q.swapaxes(1, 2)) @ v, (8, 256, 64), (8, 256, 64))
    assert [register_tiles(program) for program in (first, second, packed)] == [[(6, 64)]] * 3
    assert max(map(largest_temporary, (first, second, packed))) == SCALAR
    assert register_tiles(heads) == [(6, 64)] * 2 and largest_temporary(heads) == 256 * 256


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: k.softmax(x @ x), "from matmul: the matrix product would lose its register tiling and run slower"),
        (lambda x: (x @ x) * (x @ x.T), "register tiling"),
        (lambda x: ops.tanh(x) @ x, "from tanh: .*recomputing it for each use would cost more than storing it"),
        (lambda x: k.bump(k.add_into(k.bump(x), x))[0], "add_into writes in place"),
        (lambda x: hybrid.kernel(k.bump, strict=True)(x * 2.0), "bump is strict"),
    ],
)
def test_explain_says_why_a_boundary_stayed(function, reason, planned):
    programs, report = planned(function, SQUARE)
    assert len(programs) == 2
    assert re.search(rf"Boundaries\n  group 1 to 2.*, float32\[1024, 1024\] .*{reason}", report)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_each_kernel_still_rounds_its_result(dtype):
    def residue(x, y):
        return x * y - y * x + (x + 1000.0 - 1000.0)

    x, y = sample(50, dtype=dtype), sample(50, dtype=dtype)[::-1]
    assert launches(hybrid.jit(residue), x, y) == ([pytest.approx(residue(x, y), rel=0, abs=0)], 1)


def test_a_fault_in_a_cell_that_nothing_reads_is_kept():
    traced = hybrid.jit(lambda x, rows: k.gather(x, rows)[:1] + 1.0)
    assert_array_equal(traced(np.ones((3, 4), "float32"), np.int32([0, 1, 2])), [[2] * 4])
    with pytest.raises(IndexError, match="index 3"):
        traced(np.ones((3, 4), "float32"), np.int32([0, 1, 3]))


def test_empty_tensors_pass_through():
    traced = hybrid.jit(lambda x: (k.bump(k.bump(x)), k.column_sum(k.bump(x)) + 1.0))
    assert [each.tolist() for each in traced(np.ones((0, 2), "float32"))] == [[], [1, 1]]


def test_all_three_kinds_of_function_fuse():
    @hybrid.kernel
    def row_sums(x):
        j = te.reduce_axis((0, x.shape[1]), "j")
        return te.compute(x.shape[:1], lambda i: te.sum(x[i, j], axis=j))

    @hybrid.kernel
    def doubled(x):
        def body(inputs, outputs):
            ib = ir_builder.create()
            with ib.for_range_n(x.shape) as at:
                ib.store(outputs[0], at, ib.load(inputs[0], at) * 2)
            return ib.get()

        return te.extern(x.shape, [x], body, dtype=x.dtype)

    def mixed(x):
        return k.bump(row_sums(doubled(k.bump(x))))

    x = np.arange(60, dtype="float32").reshape(6, 10)[:, ::2]
    for trace, count in ((hybrid.jit, 1), (unfused, 4)):
        assert launches(trace(mixed), x) == ([pytest.approx(2 * (x + 1).sum(1) + 1)], count)


def test_the_stages_of_one_kernel_fuse():
    assert largest_temporary(plan(canonical(blur, np.empty((2048, 2048), "float32")), AVX512).program) <= TILE
    x = sample(75, 300)
    assert largest_temporary(plan(canonical(blur, x), TINY).program) < x.size // 10
    assert_allclose(run_planned(translated(blur, x), TINY, x)[0], hybrid.kernel(blur)(x), rtol=1e-6)


def test_a_pipeline_fuses_unless_the_user_has_scheduled_it():
    def stages(scheduled):
        x = te.placeholder((512, 512), name="x")
        grown = te.compute(x.shape, lambda i, j: te.exp(x[i, j]), name="grown")
        y = te.compute(x.shape, lambda i, j: grown[i, j] + 1, name="y")
        schedule = te.create_schedule(y.op)
        if scheduled:
            schedule[grown].split(grown.op.axis[0], 8)
        return plan(run_passes(lower_schedule(schedule, [x, y]).program, BEFORE_SCHEDULING), AVX512).program

    assert (largest_temporary(stages(False)), largest_temporary(stages(True))) == (0, 512 * 512)


STAGES = function_text(
    "t = allocate((8,), x.dtype) ;; y = output_tensor((8,), x.dtype) ;; z = output_tensor((8,), x.dtype) ;; "
    "for a in range(8): ;; > t[a] = x[a] * 2 ;; for b in range(1, 7): ;; > y[b] = t[b - 1] ;; "
    "for c in range(8): ;; > z[c] = t[c] + x[c] ;; for d in range(8): ;; > z[d] += y[7 - d] ;; return y, z"
)


@pytest.mark.parametrize(
    ("step", "refusal"),
    [
        (Shift("b", -1), None),
        (Shift("b", 2**63 - 2), "may not fit"),
        (Widen("b", "c"), None),
        (Widen("c", "b"), "not wider"),
        (Shrink("a", "t"), "needed outside"),
        (Shrink("d", "y"), "share elements"),
    ],
)
def test_the_steps_check_themselves(step, refusal):
    program = canonical(STAGES, x := np.arange(8))
    if refusal:
        with pytest.raises(ScheduleError, match=refusal):
            step.apply(program)
    else:
        assert step.apply(program) != program
        assert_array_equal(interpreted(step.apply(program), x), interpreted(program, x))
