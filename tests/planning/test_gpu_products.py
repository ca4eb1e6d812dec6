"""The GPU's contractions: their plans at full size, and their answers on the simulator and as real PTX."""

import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.tables import core, planning
from benchmarks.tables import further_kernels as further
from hybrid import output_tensor
from hybrid.errors import InternalError
from hybrid.ir.dtypes import DType
from hybrid.ir.generations import GENERATIONS
from hybrid.ir.interpreter import interpret
from hybrid.planning.gpu.planner import plan
from hybrid.planning.targets import NAMED_GPUS, Gpu
from hybrid.runtime.cuda import toolchain
from tests.support.gpu_planning import for_shapes, launches
from tests.support.simulating import aligned, module_of, simulate
from tests.support.stages import TINY_GPU

N, TURING, HOPPER = 4096, (7, 5), (9, 0)


def of(dtype):
    return lambda *shape: (dtype, shape)


single, half, brain, byte, unsigned = map(of, ("float32", "float16", "bfloat16", "int8", "uint8"))


def wrapping_product(a, b):
    return a @ b


def python_sums(a, b):
    c = output_tensor((len(a), len(b)), "int64")
    for i in range(len(a)):
        for j in range(len(b)):
            for k in range(a.shape[1]):
                c[i, j] -= int(a[i, k]) * int(b[j, k])
    return c


def lower_product(a, b):
    c = output_tensor((len(a), b.shape[1]), a.dtype)
    for i in range(len(a)):
        for j in range(b.shape[1]):
            for k in range(i + 1):
                c[i, j] += a[i, k] * b[k, j]
    return c


def transposed_convolution(x, w):
    y = output_tensor((w.shape[1], 2 * x.shape[1]), x.dtype)
    for c in range(len(x)):
        for i in range(x.shape[1]):
            for f in range(w.shape[1]):
                for r in range(4):
                    if 0 <= 2 * i + r - 1 < y.shape[1]:
                        y[f, 2 * i + r - 1] += x[c, i] * w[c, f, r]
    return y


def sampled_product(x, w):
    y = output_tensor((len(w), x.shape[1]), x.dtype)
    for i in range(x.shape[1]):
        for c in range(len(x)):
            value = x[c, i]
            for step in range(2):
                if value < step:
                    value = value * 2 + 1
            for f in range(len(w)):
                y[f, i] += w[f, c] * value
    return y


def grouped_product(x, w):
    y = output_tensor((len(w), x.shape[1]), x.dtype)
    for f in range(len(w)):
        for i in range(x.shape[1]):
            for c in range(w.shape[1]):
                y[f, i] += x[f // 8 * w.shape[1] + c, i] * w[f, c]
    return y


def gathered_product(x, rows, w):
    return x[rows % len(x)] @ w


def arrays_for(arguments, **sizes):
    """Whole numbers, whose sums are exact. The last float array has an infinity, which a padded zero must not meet."""
    draw, arrays = np.random.default_rng(0), []
    for dtype, shape in arguments:
        limits = (np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if "int" in dtype else (-2, 3)
        arrays.append(draw.integers(*limits, [sizes.get(n, n) for n in shape]).astype(DType(dtype).numpy))
    if "float" in arguments[-1][0]:
        arrays[-1].flat[0] = arrays[-1].flat[-1] = np.inf
    return arrays


def tiles_of(launch):
    return [shape for name, shape in launch.tensors.items() if re.search(r"_tile(_\d+)?$", name)]


SMALL = {
    "few stages": (core.matmul, single(9, 40), single(40, 12)),
    "bands of blocks": (core.matmul, single(40, 8), single(8, 130)),
    "bytes": (further.int8_product, byte(9, 70), byte(70, 16)),
    "bytes that wrap": (wrapping_product, unsigned(8, 40), unsigned(40, 9)),
    "bytes in a wide sum": (python_sums, unsigned(8, 64), byte(9, 64)),
    "bytes as halves": (planning.linear, half(8, 48), byte(16, 48)),
    "a triangle of results": (further.syrk, single(40, 8)),
    "a triangle of terms": (lower_product, half(24, 24), half(24, 8)),
    "phases": (transposed_convolution, half(16, 8), half(16, 8, 4)),
    "groups": (grouped_product, single(16, 8), single(16, 8)),
    "gathered rows": (gathered_product, half(5, 16), byte(8), half(16, 8)),
    "a computed operand": (sampled_product, single(8, 8), single(8, 8)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "capability"),
    [*((name, HOPPER) for name in SMALL), ("few stages", TURING), ("a triangle of terms", TURING)],
)
def test_small_products_keep_their_answers(name, capability):
    kernel, *arguments = SMALL[name]
    program, arrays = for_shapes(kernel, *arguments), arrays_for(arguments)
    gpu = replace(TINY_GPU, capability=capability, multiprocessors=2)
    planned, last = plan(program, gpu).program, launches(program, gpu)[-1]
    assert len(tiles_of(last)) == 2 and last.on_tensor_cores == (arguments[0][0] != "float32")
    actual = simulate(planned, module_of(planned, capability=capability), list(map(aligned, arrays)))
    np.testing.assert_array_equal(actual[0], interpret(program, arrays)[0])


def padded_reference(x, w):
    y, (height, width) = np.zeros((len(x), len(w), *x.shape[2:])), x.shape[2:]
    for r, s in np.ndindex(3, 3):
        inside = x[..., max(0, r - 1) : height + r - 1, max(0, s - 1) : width + s - 1]
        y[..., max(0, 1 - r) : height + 1 - r, max(0, 1 - s) : width + 1 - s] += np.einsum(
            "ncij,fc->nfij", inside, w[..., r, s]
        )
    return y


product_reference = partial(np.einsum, "ik,kj->ij")
AS_PTX = {
    "cp.async": (HOPPER, further.conv_padded, padded_reference, half(8, 32, 8, 8), half(64, 32, 3, 3)),
    "m16n8k32": (HOPPER, further.int8_product, product_reference, byte(16, "n"), byte("n", "n")),
    "m8n8k16": (TURING, further.int8_product, product_reference, byte(33, 130), byte(130, 30)),
    "m16n8k8": (TURING, core.matmul, product_reference, half(32, 72), half(72, 32)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("instruction", AS_PTX)
def test_products_as_ptx(instruction):
    pytest.importorskip("numba_cuda")
    from tests.support.emulator.kernels import Emulated

    capability, kernel, reference, *arguments = AS_PTX[instruction]
    program = plan(for_shapes(kernel, *arguments, n=64), Gpu.of(capability, multiprocessors=1)).program
    arrays, texts = list(map(aligned, arrays_for(arguments, n=144))), []

    def machine(kernel):
        texts.append(toolchain.ptx(kernel, capability))
        return Emulated(kernel, capability, texts[-1])

    sizes = {size.name: 144 for size, _ in program.sizes}
    (actual,) = simulate(program, module_of(program, capability=capability), arrays, sizes, machine=machine)
    np.testing.assert_array_equal(actual, reference(*(array.astype(float) for array in arrays)).astype(actual.dtype))
    assert instruction in texts[-1]


@pytest.mark.parametrize("needed", ["wait_for_copies", "sync_block"])
def test_a_stage_needs_its_one_wait_and_its_one_barrier(needed):
    arguments = single(8, 96), single(96, 8)
    program = plan(for_shapes(core.matmul, *arguments), TINY_GPU).program
    module = module_of(program)
    (kernel,) = module.kernels
    in_loop = re.compile(rf"^ {{8,}}{needed}\w*\(\)\n", re.MULTILINE)
    source, count = in_loop.subn("", kernel.function.source)
    broken = replace(module, kernels=(replace(kernel, function=replace(kernel.function, source=source)),))
    assert count == 1
    with pytest.raises(InternalError, match=r"a race|uninitialised"):
        simulate(program, broken, list(map(aligned, arrays_for(arguments))))


@pytest.mark.parametrize("capability", GENERATIONS)
def test_each_generation_gets_a_pipeline_that_fits(capability):
    gpu = Gpu.of(capability)
    (launch,) = launches(for_shapes(core.matmul, half(N, N), half(N, N)), gpu)
    rings, is_async = tiles_of(launch), capability > TURING
    assert launch.on_tensor_cores and 2 * sum(map(math.prod, rings)) <= gpu.shared_bytes
    assert all(len(ring) == 3 and ring[-1] * 2 // 16 % 2 for ring in rings)  # rows of an odd number of vectors
    assert any(name.endswith("_next") for name in launch.tensors) != is_async
    assert math.prod(launch.tensors["c_wide"][2:]) == (64 * 64 if is_async else 64 * 32)
    assert NAMED_GPUS["sm_{}{}".format(*capability)] == gpu


def test_bfloat16_has_no_tensor_cores_on_turing():
    program = for_shapes(core.matmul, brain(N, N), brain(N, N))
    assert [launches(program, Gpu.of(each))[0].on_tensor_cores for each in (TURING, HOPPER)] == [False, True]


def test_a_sum_that_could_leave_int32_stays_off_the_tensor_cores():
    found = [launches(for_shapes(python_sums, unsigned(N, terms), unsigned(N, terms)))[-1] for terms in (32768, 33280)]
    assert [launch.on_tensor_cores for launch in found] == [True, False]


@pytest.mark.parametrize(
    ("copies", "kernel", "arguments"),
    [
        (0, further.conv_channels_last, (half(32, 58, 58, 128), half(3, 3, 128, 128))),
        (2, further.conv_padded, (half(32, 128, 56, 56), half(128, 128, 3, 3))),
        (2, core.matmul, (half(3001, 2999), half(2999, 3003))),
        (1, further.int8_product, (byte(N, N), byte(N, N))),
    ],
)
def test_factors_that_lie_badly_are_copied_ahead(copies, kernel, arguments):
    *ahead, launch = launches(for_shapes(kernel, *arguments))
    assert len(ahead) == copies and all(each.blocks > 128 for each in ahead)
    assert launch.on_tensor_cores and not any(name.endswith("_next") for name in launch.tensors)


@pytest.mark.parametrize("dtype", [single, half])
def test_tiles_outside_a_triangle_are_skipped(dtype):
    steps = plan(for_shapes(further.syrk, dtype(N + 8, N)), Gpu()).steps
    assert {"Skip", "Pipeline"} <= {type(step).__name__ for step in steps}


def test_few_rows_share_each_weight():
    launch = launches(for_shapes(planning.linear, half(3, N), half(N, N)))[0]
    assert launch.on_tensor_cores and launch.blocks >= 128 and min(ring[1] for ring in tiles_of(launch)) == 16


def test_packed_weights_are_loaded_as_words():
    arguments = brain(1, 512), unsigned(9, 256), brain(9, 4), brain(9, 4)
    program, arrays = for_shapes(planning.int4_matmul, *arguments), arrays_for(arguments)
    arrays[-1][...] = 1
    planned = plan(program, TINY_GPU).program
    module = module_of(planned)
    assert re.search(r"load4\(packed\b", module.source)
    np.testing.assert_array_equal(
        simulate(planned, module, list(map(aligned, arrays)))[0], interpret(program, arrays)[0]
    )
