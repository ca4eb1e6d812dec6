"""Generated kernels compile and assemble with no GPU, use the hardware well, and give right answers as PTX."""

import importlib
import re
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import hybrid
from benchmarks.tables.core import CORE
from hybrid.driver import cache
from hybrid.errors import DeviceError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from hybrid.ir.interpreter import interpret
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import touched
from hybrid.planning.gpu.planner import plan
from hybrid.planning.targets import Gpu
from hybrid.runtime.cuda import toolchain
from tests.ir.test_operators import (
    CANCELLING,
    COMPUTED,
    EXACT,
    WITHIN_4_ULP,
    assert_agrees,
    awkward,
    check_casts,
    check_operators,
    elementwise,
)
from tests.planning.test_fusion import FUSED
from tests.support.block_forms import CASES, FAULTING, built, reductions, with_a_stray_index
from tests.support.devices import on_gpu
from tests.support.emulator.kernels import Emulated
from tests.support.simulating import agrees, module_of, run_simulated
from tests.support.stages import canonical

pytest.importorskip("numba_cuda")
# Now, before any test has set NUMBA_ENABLE_CUDASIM, which would make each compile need a process of its own.
importlib.import_module("hybrid.runtime.cuda.numba_bridge")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, as it makes the expected values

run_as_ptx = partial(run_simulated, machine=Emulated)
WIDE_LOAD, SHUFFLE, SHARED_LOAD = r"ld\.global\.nc\.v4", r"shfl\.sync", r"ld\.shared"
ASYNC_COPY = r"cp\.async\.c[ag]"
EXPECTED = {
    **{name: [ASYNC_COPY, SHARED_LOAD] for name in ("matmul", "batched_matmul", "min_plus", "pairwise_l1", "conv2d")},
    **{name: [WIDE_LOAD, SHUFFLE] for name in ("softmax", "layernorm")},
    "attention": [ASYNC_COPY, SHUFFLE],
    **{name: [WIDE_LOAD] for name in ("bias_gelu", "column_sum", "gather")},
    "transpose": [WIDE_LOAD, SHARED_LOAD],
    "matmul_f16": [ASYNC_COPY, "ldmatrix", r"mma\.sync"],
}


def assembled_well(module, expected=(), float64=False):
    binaries = []
    for kernel in module.kernels:
        # Compiling takes far longer than assembling, and PTX for sm_80 is also PTX for sm_90.
        with mock.patch.object(toolchain, "ptx", return_value=toolchain.ptx(kernel, (8, 0))):
            binaries += [toolchain.assemble(kernel, (major, 0)) for major in (8, 9)]
    for binary in binaries:
        assert binary.cubin.startswith(b"\x7fELF") and binary.entry.encode() in binary.cubin
        assert binary.registers and not binary.spill_bytes and not binary.stack_bytes
        assert float64 or ".f64" not in binary.ptx
    for instruction in expected:
        assert any(re.search(instruction, binary.ptx) for binary in binaries), instruction


def ptx_of(program):
    return toolchain.ptx(module_of(program).kernels[0])


@pytest.mark.parametrize("name", CORE)
def test_workloads(name):
    work = CORE[name]
    assembled_well(module_of(plan(canonical(work.kernel, *work.inputs()), Gpu()).program), EXPECTED.get(name, ()))


def test_later_gpus():
    """From compute capability 10 on, NVVM is another release of LLVM."""
    work = CORE["softmax"]
    (kernel,) = module_of(plan(canonical(work.kernel, *work.inputs()), Gpu()).program).kernels
    assert ".target sm_120" in toolchain.assemble(kernel, (12, 0)).ptx
    with pytest.raises(DeviceError, match=r"does not know compute capability 99\.0"):
        toolchain.assemble(kernel, (99, 0))


@pytest.mark.parametrize("name", FUSED)
def test_fusion_patterns(name, gpu, monkeypatch):
    function, _, *shapes = FUSED[name]
    builds, find_or_build = [], cache.find_or_build_for_device
    monkeypatch.setattr(
        cache, "find_or_build_for_device", lambda *args: builds.append(find_or_build(*args)) or builds[-1]
    )
    hybrid.jit(function).explain(*(on_gpu(np.empty(shape, "float32")) for shape in shapes))
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM")
    (fused,) = builds
    # `sum` asks for a float64 total where there are very many terms.
    assembled_well(fused.module, float64=any(buffer.dtype is FLOAT64 for buffer in touched(fused.unscheduled.body)))


@pytest.mark.parametrize("name", CASES)
def test_block_forms(name):
    agrees(*built(name), machine=Emulated)


@pytest.mark.parametrize("name", FAULTING)
def test_faults(name):
    program, inputs = with_a_stray_index(name, (4, 33))
    with pytest.raises(IndexError) as expected:
        interpret(program, inputs)
    with pytest.raises(IndexError, match=re.escape(str(expected.value))):
        run_as_ptx(program, *inputs)


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_exact_operators(dtype):
    check_operators(dtype, 1, run_as_ptx, [*EXACT, *(["pow"] if dtype.is_integer else [])])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_math(dtype):
    # Whether libdevice's hypot of the largest float64 overflows turns on the last bits of an approximate instruction.
    names = [name for name in WITHIN_4_ULP | CANCELLING if (name, dtype) != ("hypot", FLOAT64)]
    check_operators(dtype, 1, run_as_ptx, names)


def test_lgamma_keeps_its_digits_near_a_negative_zero():
    x = np.linspace(-2.4571, -2.4569, 32, dtype="float32")
    (got,) = run_as_ptx(elementwise([x], lambda x: [build.op("lgamma", x)], 1), x)
    assert_agrees(got, CANCELLING["lgamma"](x), "lgamma", ulps=4)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_large_angles(name):
    hardest = [
        16367173 * 2.0**72,
        10741887 * 2.0**11,
        2.0**20 + 0.125,
    ]  # the first lies nearest to a multiple of pi / 2
    x = np.array([*hardest, *(np.random.default_rng(0).uniform(-2, 2, 109) * 2.0 ** np.arange(19, 128))], np.float32)
    (got,) = run_as_ptx(elementwise([x], lambda x: [build.op(name, x)], 1), x)
    assert_agrees(got, WITHIN_4_ULP[name](x), name, ulps=4)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_every_operator_on_floats_assembles(dtype):
    # lgamma needs float64 for its digits. `test_math` runs it.
    rows = [row for row in OPERATORS.values() if row.takes(dtype) and row.name != "lgamma"]
    program = elementwise([awkward(dtype)] * 2, lambda *args: [build.op(r.name, *args[: r.arity]) for r in rows], 1)
    assert (".f64" in toolchain.assemble(module_of(program).kernels[0]).ptx) == (dtype is FLOAT64)


@pytest.mark.parametrize("source", DType, ids=str)
def test_casts(source):
    check_casts(source, list(DType), 1, run_as_ptx)


@pytest.mark.parametrize(
    "dtype", [BOOL, DType.INT8, DType.UINT16, DType.INT32, DType.UINT64, FLOAT32, FLOAT64], ids=str
)
@pytest.mark.parametrize("atomic", [False, True])
def test_reducers_across_threads(dtype, atomic):
    program, inputs = reductions(dtype, atomic)
    assert toolchain.assemble(agrees(program, inputs, machine=Emulated).kernels[0], (8, 0)).cubin


@pytest.mark.emulated
def test_atomic_sums_keep_subnormal_numbers_and_the_signs_of_zeros(gpu):
    def scatter(y, places, terms):
        for i in range(len(terms)):
            y[places[i]] += terms[i]

    sizes = [0, 2.0**-149, 2.0**-127, 1.5 * 2.0**-126, 2.0**-126, 2.0**-101, 2.0**-100, 1, np.inf, np.nan]
    values = np.float32([*sizes, *np.negative(sizes)])
    starts, terms = (np.tile(each.ravel(), 20) for each in np.meshgrid(values, values))
    places = np.arange(len(terms))
    places[-400:], terms[-400:], starts[-1] = places[-1], 2.0**-149, 0  # and many threads meet at one element
    y, kernel = on_gpu(starts), hybrid.kernel(scatter)
    arguments = y, on_gpu(places), on_gpu(terms)
    assert "red.global.add.f32" in kernel.compile(*arguments).ptx
    kernel(*arguments)
    scatter(starts, places, terms)
    assert_agrees(y.asnumpy(), starts, "atomic sums")


def test_constants_keep_their_bits():
    values = [dtype.convert(value) for dtype in DType for value in (*dtype.limits, -0.0, 0.1, np.inf, np.nan)]
    index = np.zeros(1, np.int64)
    program = elementwise([index], lambda _: [build.const(x.item(), DType.of(x.dtype)) for x in values], 1)
    for run in (run_as_ptx, run_simulated):
        for got, value in zip(run(program, index), values, strict=True):
            assert_agrees(got, np.array([value]), "constants")


@pytest.mark.parametrize("strict", [False, True])
def test_only_a_free_programs_accumulation_is_fused(strict):
    program = elementwise([awkward(FLOAT32)] * 3, lambda a, b, c: [build.op("add", build.op("mul", a, b), c)], 1)

    def accumulating(node):
        if isinstance(node, ir.Store):
            return ir.Update(node.buffer, node.indices, node.value.args[0], "add")
        return node

    summing = replace(program, body=transform(program.body, accumulating))
    found = [re.findall(r"(?:fma|mul)\S*f32", ptx_of(replace(each, strict=strict)))[0] for each in (program, summing)]
    # ptxas may fuse a `mul` that does not spell out its rounding.
    assert found == ["mul.rn.f32", "mul.rn.f32" if strict else "fma.rn.f32"]


def test_small_indices_are_divided_in_32_bits():
    text = ptx_of(built("transpose_in_tiles")[0])
    assert not re.search(r"(div|rem|mul\.(hi|lo))\.[su]64", text)


def test_with_the_simulator_setting(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    assert re.search(SHUFFLE, ptx_of(built("short_rows")[0]))


def test_without_the_function_that_numpy_removed(run_python):
    program = """
        import numpy
        vars(numpy).pop("row_stack", None)
        from hybrid.runtime.cuda import toolchain
        from tests.support.block_forms import built
        from tests.support.simulating import module_of
        print("%tid.x" in toolchain.ptx(module_of(built("strided_phase")[0]).kernels[0]))
    """
    assert run_python(program) == "True"
