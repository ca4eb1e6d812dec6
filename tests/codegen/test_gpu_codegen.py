"""Programs in block form become kernels that give the IR interpreter's answers on the simulator."""

import mmap
import pickle
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from hybrid.codegen.cuda import abi, barriers
from hybrid.errors import CompileError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.interpreter import evaluate, interpret
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import redirect
from tests.ir.test_operators import COMPUTED, check_casts, check_operators
from tests.support.block_forms import CASES, FAULTING, block_form, built, floats, reductions, with_a_stray_index
from tests.support.simulating import agrees, aligned, module_of, run_simulated, simulate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, as it makes the expected values

B, T, V, N, M = map(ir.Var, "btvnm")


def families(module):
    return {intrinsic.family for kernel in module.kernels for intrinsic in kernel.function.intrinsics.values()}


@pytest.mark.parametrize("name", CASES)
def test_right_answers_with_only_the_barriers_needed(name):
    module, wanted = agrees(*built(name)), CASES[name][2]
    assert wanted is None or len(re.findall(r"sync_|if any_in_", module.source)) == wanted
    assert pickle.loads(pickle.dumps(module)) == module


@pytest.mark.parametrize("name", ["tiled_product", "guarded_vectors", "vectors_of_each_size"])
def test_only_the_usual_variant_needs_aligned_arguments(name):
    assert module_of(built(name)[0]).aligned
    assert not agrees(*built(name), general=True).aligned


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("short_rows", {"shuffle"}, {"shared"}),
        ("guarded_vectors", {"load_wide", "store_wide"}, {"report"}),
        ("vectors_of_each_size", {"load_packed", "store_packed"}, {"local"}),
        ("padded_rows", {"load_packed"}, set()),
        ("gathered_rows", {"load_packed", "report"}, set()),
        ("mma_transposed", {"mma", "load_squares"}, {"local"}),
        ("mma_unaligned", {"mma"}, {"load_squares"}),
        ("histogram", {"atomic"}, set()),
    ],
)
def test_what_is_used(name, wanted, unwanted):
    used = families(module_of(built(name)[0]))
    assert wanted <= used and not unwanted & used


def test_placing_barriers_in_a_deep_nest_takes_few_passes():
    def reversals(x):
        for b in range(1):
            row = allocate((8,), x.dtype)
            for i, j, k, l, m in grid((2, 2, 2, 2, 2)):
                for t8a in range(8):
                    row[t8a] = x[t8a] + (i + j + k + l + m)
                for t8b in range(8):
                    x[t8b] = row[7 - t8b]
        return x

    with mock.patch.object(barriers._Barriers, "block", autospec=True, side_effect=barriers._Barriers.block) as block:
        agrees(block_form(reversals, floats(8)), [floats(8)])
    assert block.call_count < 500


def test_accumulators_are_in_registers():
    assert module_of(built("tiled_product")[0]).kernels[0].shared_bytes == 2 * 32 * 4


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_operators(dtype):
    check_operators(dtype, 1, run_simulated)


@pytest.mark.parametrize("source", DType, ids=str)
def test_casts(source):
    check_casts(source, list(DType), 1, run_simulated, every=128 if source.is_half else 1)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_every_reducer_across_threads(dtype, atomic):
    assert ("atomic" if atomic else "shuffle") in families(agrees(*reductions(dtype, atomic)))


def test_nan_in_reductions():
    program, (x, y) = reductions(FLOAT32, atomic=False)
    x[37] = np.nan
    agrees(program, (x, y))


@pytest.mark.parametrize("cell", [(0, 0), (4, 33), (5, 39)])
@pytest.mark.parametrize("name", FAULTING)
def test_a_fault_stops_everything_and_says_what_the_cpu_would(name, cell):
    program, inputs = with_a_stray_index(name, cell)
    with pytest.raises(IndexError) as expected:
        interpret(program, inputs)
    with pytest.raises(IndexError) as got:
        run_simulated(program, *inputs)
    assert str(got.value) == str(expected.value)


def test_a_fault_stops_the_loops_that_it_guards():
    def count_down(steps):
        y = output_tensor(steps.shape, steps.dtype)
        for b in range(1):
            for t32a in range(8):
                assert steps[t32a] > 0
            for t32b in range(8):
                left = 9
                while left > 0:
                    left -= steps[7 - t32b]
                y[t32b] = left
        return y

    with pytest.raises(AssertionError, match="assert steps"):
        run_simulated(block_form(count_down, np.arange(8)), np.arange(8))


def test_only_programs_that_may_fault_say_so():
    safe, unsafe = (module_of(built(name)[0]) for name in ("normalise_rows", "lookups_in_teams"))
    assert not safe.may_fault and abi.STATUS not in safe.kernels[0].parameters
    assert unsafe.may_fault and abi.STATUS in unsafe.kernels[0].parameters


def test_shared_memory_is_reused_when_there_is_much_of_it():
    def twice_reversed(x):
        for b in range(1):
            first = allocate((2000,), x.dtype)
            for t64a in range(2000):
                first[t64a] = x[t64a]
            for t64b in range(2000):
                x[t64b] = first[1999 - t64b] + 1
            second = allocate((2000,), x.dtype)
            for t64c in range(2000):
                second[t64c] = x[t64c]
            for t64d in range(2000):
                x[t64d] = second[1999 - t64d] * t64d
        return x

    x = floats(2000)
    assert agrees(block_form(twice_reversed, x), [x]).kernels[0].shared_bytes == x.nbytes


def scaling(rows, columns, dtype=FLOAT32, sizes=()):
    """Doubles a matrix in place: a block for each stretch of 128 cells in a row."""
    x, stretch = ir.Buffer("x", dtype, (rows, columns)), ir.Var("stretch")
    column = linear.add(linear.mul(stretch, 128), linear.mul(T, 4), V)
    cell = ir.Load(x, (B, column))
    body = (ir.If(build.op("lt", column, columns), (ir.Store(x, cell.indices, build.op("add", cell, cell)),)),)
    body = (ir.For(V, build.ZERO, ir.Const(4), body, LoopKind.VECTOR, 4),)
    body = (ir.For(T, build.ZERO, ir.Const(32), body, LoopKind.THREAD, 32),)
    body = (ir.For(stretch, build.ZERO, linear.ceil_div(columns, 128), body, LoopKind.BLOCK),)
    body = (ir.For(B, build.ZERO, rows, body, LoopKind.BLOCK),)
    return ir.Program("scaling", (x,), (), body, sizes=sizes, smallest_size=0)


@pytest.mark.parametrize(("n", "m", "usual"), [(3, 132, True), (0, 8, True), (2, 0, True), (3, 131, False)])
def test_sizes_known_only_at_run_time(n, m, usual):
    program, values = scaling(N, M, sizes=((N, 64), (M, 64))), {"n": n, "m": m}
    module = module_of(program)
    assert "load_wide" in families(module) and evaluate(module.requires, values) == usual
    assert bool(list(module.launches(values))) == bool(n * m)
    for general in {not usual, True}:
        agrees(program, [floats(n, m)], values, general)


def test_large_sizes_need_the_general_variant():
    requires = module_of(scaling(N, M, sizes=((N, 64), (M, 64)))).requires
    assert evaluate(requires, {"n": 2**15, "m": 2**15})
    assert not any(evaluate(requires, {"n": n, "m": m}) for n, m in ((2**16, 2**15), (1, 2**31), (2**31, 4)))


@pytest.mark.parametrize("symbolic", [False, True])
def test_offsets_past_32_bits(symbolic):
    rows, columns = 2**17 + 1, 2**15
    x = np.frombuffer(mmap.mmap(-1, rows * columns), np.int8).reshape(rows, columns)  # untouched pages cost nothing
    x[-1, -130:] = 3
    extents, sizes = ((N, M), ((N, 64), (M, 64))) if symbolic else ((ir.Const(rows), ir.Const(columns)), ())
    program = scaling(*extents, DType.INT8, sizes)
    simulate(program, module_of(program, symbolic), [x], {"n": rows, "m": columns}, only=[rows * columns // 128 - 1])
    assert x[-1, -130:].tolist() == [3, 3] + [6] * 128


@pytest.mark.parametrize("name", ["transpose_in_tiles", "histogram"])
def test_more_blocks_than_a_grid_can_have(name, monkeypatch):
    monkeypatch.setattr(abi, "MOST_BLOCKS", 2)
    assert agrees(*built(name)).kernels[0].blocks == ir.Const(2)


def test_the_host_does_the_float64_arithmetic_on_scalars():
    x, scale = ir.Buffer("x", FLOAT32, (ir.Const(5),)), ir.Var("scale", FLOAT64)
    factor = build.cast(build.op("sqrt", scale), FLOAT32)
    body = build.nest([T], x.shape, [ir.Store(x, (T,), build.op("mul", ir.Load(x, (T,)), factor))])
    module = agrees(ir.Program("scaled", (x,), (), body, (scale,)), [floats(5)], {"scale": 2.0})
    assert [parameter.dtype for parameter in module.kernels[0].parameters] == [FLOAT32, FLOAT32]


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_scalars_of_every_dtype(dtype):
    y, scalar = ir.Buffer("y", dtype), ir.Var("scalar", dtype)
    program = ir.Program("copy", (), (y,), (ir.Store(y, (), scalar),), (scalar,))
    assert {parameter.dtype for parameter in module_of(program).kernels[0].parameters[1:]} <= {INT64, FLOAT32, FLOAT64}
    for value in dtype.limits:
        agrees(program, [], {"scalar": value})


def test_reversed_strides():
    program, (x,) = built("strided_phase")
    backwards = replace(program.inputs[0], strides=(ir.Const(-50), ir.Const(-1)))
    program = replace(program, inputs=(backwards,), body=redirect(program.body, program.inputs[0], backwards, tuple))
    (got,), (expected,) = (
        simulate(program, module_of(program), [aligned(x)[::-1, ::-1]]),
        interpret(program, [x[::-1, ::-1]]),
    )
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_the_host_raises_what_it_can_see():
    check = ir.Assert(build.op("lt", N, ir.Const(3)), ir.Fault(ValueError, "too many"))
    program = scaling(N, ir.Const(4), sizes=((N, 2),))
    module = module_of(replace(program, body=(check, *program.body)))
    assert not module.may_fault and list(module.launches({"n": 2}))
    with pytest.raises(ValueError, match="too many"):
        list(module.launches({"n": 3}))


@pytest.mark.parametrize(
    ("cells", "threads", "message"), [(60000, 64, "240000 bytes of shared memory"), (64, 2048, "2048 threads")]
)
def test_what_a_block_cannot_hold_is_refused(cells, threads, message):
    source = f"""
def reverse(x):
    for b in range(1):
        copy = allocate(({cells},), x.dtype)
        for t{threads}a in range({cells}):
            copy[t{threads}a] = x[t{threads}a]
        for t{threads}b in range({cells}):
            x[t{threads}b] = copy[{cells - 1} - t{threads}b]
    return x
"""
    with pytest.raises(CompileError, match=message):
        module_of(block_form(source, floats(cells)))


def test_calls_of_python_are_refused():
    with pytest.raises(CompileError, match="`log_it`, which a GPU cannot do"):
        module_of(ir.Program("calling", (), (), (ir.Call("log_it", ()),)))
