"""A program that is shown as TVM's trees, and translated back, does what it did."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.tables.core import CORE
from hybrid import ir_builder, tir
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.translate import translate
from hybrid.frontends.tir.view import view
from hybrid.ir.interpreter import interpret
from hybrid.ir.traversal import loops_in
from hybrid.ir.verifier import verify
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from tests.fuzz.test_kernel_fuzz import SEEDS, case_of, outcome
from tests.support.stages import canonical, interpreted, translated


def viewed(program):
    made = program.inputs + program.outputs
    buffers = {tir.decl_buffer([n.value for n in each.shape], each.dtype, each.name): each for each in made}
    return view(Lowered(program, tuple(buffers), buffers, {}, {}))


def round_trip(program):
    function = viewed(program)
    outputs = function.arguments[len(program.inputs) :]
    again = translate(program.name, function.arguments, function.body, outputs=outputs, strict=program.strict).program
    verify(again)
    return again


def assert_same_outcome(program, *arrays):
    expected, actual = (outcome(interpreted, each, *arrays) for each in (program, round_trip(program)))
    if isinstance(expected, Exception):
        assert repr(actual) == repr(expected)
        return
    for got, wanted in zip(actual, expected, strict=True):
        assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_kernels(seed):
    case = case_of(seed)
    program = translated(case.source, *case.arrays(), strict=case.strict)
    assert_same_outcome(run_passes(program, BEFORE_SCHEDULING) if seed % 2 else program, *case.arrays())


@pytest.mark.parametrize("name", ["softmax", "gather", "matmul_f16", "min_plus"])
def test_workloads(name):
    inputs = CORE[name].inputs(small=True)
    assert_same_outcome(translated(CORE[name].kernel, *inputs), *inputs)


def widths(x, h):
    y = output_tensor((8,), "int64")
    z = output_tensor((2,), "float32")
    for i in range(1, 3):
        y[0] += int32(i * 2**30) * int32(4)
        y[1] += (i << 40) // 3
        y[2] += (int32(65536) if x[i] > 0 else int32(3)) * int32(65536)
        y[3] += popcount(-i) + popcount(x[i] - 9)
        y[4] += x[(x[i] * 2**30) // 2**30]
        y[5] += x[i] ** i + x[-i] % -3
        z[0] += float16(h[i] * 0.1) + h[i] ** 0.5
        z[1] += round(h[i] + 0.5)
    return y, z


@pytest.mark.parametrize("strict", [False, True])
def test_widths_survive(strict):
    arrays = np.array([1, 5, 4], "int32"), np.array([1, 2, 3.3], "float16")
    assert_same_outcome(translated(widths, *arrays, strict=strict), *arrays)


def hinted(x):
    y = output_tensor(x.shape, x.dtype)
    for i in parallel(x.shape[0]):
        for j in serial(x.shape[1]):
            if j > 0:
                y[i, j] = x[i, j - 1] * 2
    return y


def test_it_reads_as_tvm_prints():
    program = canonical(hinted, np.ones((3, 4), "float32"))
    assert str(viewed(program).body[-1]) == "\n".join(
        [
            'for (i: int32, 0, 3) "parallel" {',
            "  for (j: int32, 0, 4) {",
            "    if (j > 0) {",
            "      y[i, j] = (x[i, (j - 1)]*2f32)",
            "    }",
            "  }",
            "}",
        ]
    )
    assert [loop.hint for loop in loops_in(round_trip(program).body)][-2:] == ["parallel", "serial"]


def test_sizes_scalars_threads_and_calls_survive():
    n, scale = tir.SizeVar("n"), tir.Var("scale")
    x, y = (tir.decl_buffer((n, 2), "int32", name) for name in "xy")
    ib, tx = ir_builder.create(), tir.IterVar(None, "tx", tir.IterVar.ThreadIndex, "threadIdx.x")
    with ib.for_range(0, n) as row:
        ib.scope_attr(tx, "thread_extent", 2)
        part = ib.allocate("int32", 2, scope="shared")
        part[tx] = ib.buffer_ptr(x)[row * 2 + tx] * scale
        ib.emit(tir.Call(None, "tvm_storage_sync", ["shared"]))
        ib.store(y, [row, tx], part[1 - tx] + tir.call_packed("at", x, row, "text"))
    lowered = translate("f", [x, y, scale], ib.get(), outputs=[y])
    function = view(lowered)
    again = translate("f", function.arguments, function.body, outputs=[y])
    data, functions = np.arange(6, dtype="int32").reshape(3, 2), {"at": lambda x, row, text: x[row, 0] + len(text)}
    for each in (lowered, again):
        (result,) = interpret(split_at_barriers(each.program), [data], {"n": 3, "scale": 10}, functions)
        assert_array_equal(result, data[:, ::-1] * 10 + data[:, :1] + 4)
