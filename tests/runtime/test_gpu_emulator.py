"""The emulator objects to real kernels once their PTX is damaged, and follows NVIDIA's manuals on hand-written PTX."""

import re
from functools import cache, partial

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.tables.core import CORE
from hybrid.planning.gpu.planner import plan
from hybrid.planning.targets import Gpu
from hybrid.runtime.cuda import toolchain
from tests.support.block_forms import built, floats
from tests.support.simulating import aligned, module_of, simulate
from tests.support.stages import canonical

cu = pytest.importorskip("cuda.bindings.driver")

from tests.support.emulator.device import EmulatorError, Pose, call, finish  # noqa: E402
from tests.support.emulator.kernels import Emulated, launch  # noqa: E402
from tests.support.emulator.libraries import cells_at, side_stream  # noqa: E402

pytestmark = pytest.mark.usefixtures("emulator")
BARRIER = r"\b(bar|barrier)\.(warp\.)?sync\b[^;]*;"
PLANNED = {
    "softmax": [floats(3, 4096)],
    "matmul_f16": [floats(128, 256, dtype="float16"), floats(256, 128, dtype="float16")],
}


@cache
def real(name):
    """A function that runs a one-kernel program with its PTX edited, and that PTX."""
    if name in PLANNED:
        program, inputs = (
            plan(canonical(CORE[name].kernel, *PLANNED[name]), Gpu(multiprocessors=1)).program,
            PLANNED[name],
        )
    else:
        program, inputs = built(name)
    module = module_of(program)
    text = toolchain.ptx(*module.kernels, (9, 0))

    def run(edited):
        return simulate(program, module, [*map(aligned, inputs)], machine=partial(Emulated, ptx=edited))

    run(text)
    return run, text


def mutants(name, pattern, replacement):
    """For each place that matches, a function that runs the kernel with that one place changed."""
    run, text = real(name)
    places = list(re.finditer(pattern, text))
    assert places
    return [partial(run, text[: at.start()] + at.expand(replacement) + text[at.end() :]) for at in places]


@pytest.mark.parametrize("name", ["transpose_in_tiles", "mma_transposed", "softmax", "matmul_f16"])
def test_deleting_any_barrier_is_noticed(name):
    for mutant in mutants(name, BARRIER, ""):
        with pytest.raises(EmulatorError, match=r"a race|uninitialised"):
            mutant()


def test_deleting_a_pipelines_wait_or_leaving_one_more_group_pending_is_noticed():
    run, text = real("matmul_f16")
    wait = re.search(r"cp\.async\.wait_group (\d+);", text)
    for weakened in ("", f"cp.async.wait_group {int(wait[1]) + 1};"):
        with pytest.raises(EmulatorError, match="a missing wait"):
            run(text.replace(wait[0], weakened, 1))


def test_deleting_a_barrier_of_part_of_a_warp_is_noticed():
    before_any_access, *others = mutants("reversed_rows", BARRIER, "")[:3]
    before_any_access()
    for mutant, message in zip(others, ["uninitialised", "a race"], strict=True):
        with pytest.raises(EmulatorError, match=message):
            mutant()


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "message"),
    [
        ("softmax", r"(ld\.global\S+v4.*)\];", r"\1+4];", "misaligned access of 16 bytes"),
        (
            "softmax",
            r"(st\.global\S+v4.*)\],",
            r"\1+49152],",
            r"stray access of 16 bytes, at byte \d+ of a buffer of 49152|in no live",
        ),
        ("softmax", r"(ld\.global\S+v4.*)\];", r"\1+-49152];", "stray access"),
        ("softmax", r"(st\.shared.*)\],", r"\1+4096],", "stray access at byte .* of shared memory"),
        ("softmax", r"st\.shared.*;", "", "shared memory is uninitialised"),
        (
            "softmax",
            r"(?s)(.*)%ctaid\.x",
            r"\g<1>0",
            "a race: it writes .* global buffer, which thread .* of another block",
        ),
        ("softmax", r"(shfl.*), \S+;", r"\1, 0xFFFF;", "a bad mask: 0xffff lacks"),
        ("short_rows", r"(shfl\S+ \S+ \S+) \S+,", r"\1 16,", "a bad mask: it reads lane"),
        ("softmax", r"shfl.*;", r"{ .reg .pred p; setp.ne.u32 p, %laneid, 0; @p \g<0> }", "deadlock"),
        (
            "transpose_in_tiles",
            BARRIER,
            "{ .reg .pred p; setp.eq.u32 p, %tid.x, 0;\n@p bar.sync 0;\n@!p bar.sync 0; }",
            "divergent",
        ),
        ("mma_transposed", r"(ldmatrix.*)\];", r"\1+8];", "misaligned access of 16 bytes"),
        ("mma_transposed", r"mma\.sync", r"{ .reg .pred p; setp.eq.u32 p, %laneid, 5; @p exit; } \g<0>", "whole warp"),
        ("transpose_in_tiles", r"st\.global(\S+)\s+(\S+), (\S+);", r"\g<0> ld.global.nc\1 \3, \2;", "a stale read"),
        ("transpose_in_tiles", r"ret;", "trap;", "a trap"),
    ],
)
def test_what_else_is_noticed(name, pattern, replacement, message):
    with pytest.raises(EmulatorError, match=message):
        mutants(name, pattern, replacement)[0]()


@pytest.mark.parametrize(
    "instruction", ["brkpt;", "add.sat.s32 %r1, %r1, %r1;", "bar.sync 1;", "ld.acquire.gpu.u32 %r1, [%rd1];"]
)
def test_an_unknown_instruction_is_refused(instruction, capsys):
    with pytest.raises(EmulatorError, match="INVALID_PTX"):
        mutants("transpose_in_tiles", "ret;", instruction)[0]()
    assert "unknown instruction at line" in capsys.readouterr().err


def by_hand(body, target=80):
    """`%own` points to the thread's row of x, of 16 words, and `%cell` to its 16 bytes of shared memory."""
    return f"""
        .version 8.0
        .target sm_{target}
        .address_size 64
        .extern .shared .align 16 .b8 tile[];
        .visible .entry by_hand(.param .u64 x) {{
            .reg .b32 %r<16>, %cell; .reg .b64 %x, %own; .reg .pred %p;
            ld.param.u64 %x, [x]; mad.wide.u32 %own, %tid.x, 64, %x;
            mov.u32 %cell, tile; mad.lo.u32 %cell, %tid.x, 16, %cell;
            {" ".join(f"ld.global.b32 %r{n}, [%own+{4 * n}];" for n in range(12))}
            {body}
            {" ".join(f"st.global.b32 [%own+{4 * n}], %r{n};" for n in range(12))}
        }}"""


def registers_after(body, registers=None):
    x = aligned(np.arange(512, dtype="uint32").reshape(32, 16) if registers is None else registers)
    launch(by_hand(body), 1, 32, x, dynamic_bytes=1024)
    return x


def test_only_the_part_of_a_vector_that_is_used_must_be_initialised():
    load = "st.shared.b32 [%cell], 7; ld.shared.v2.b32 {%r0, %r15}, [%cell];"
    assert_array_equal(registers_after(load)[:, 0], 7)
    with pytest.raises(EmulatorError, match="uninitialised"):
        registers_after(f"{load} mov.b32 %r1, %r15;")


COPY, READ = "cp.async.cg.shared.global [%cell], [%own+48], 16", "ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [%cell];"
COMMIT, NEIGHBOURS = "cp.async.commit_group;", "xor.b32 %cell, %cell, 16;"


@pytest.mark.parametrize(("size", "kept"), [("", 4), (", 12", 3), (", 0", 0)])
def test_an_asynchronous_copy_fills_up_with_zeros(size, kept):
    x = registers_after(f"{COPY}{size}; {COMMIT} {COMMIT} cp.async.wait_group 1; bar.sync 0; {NEIGHBOURS} {READ}")
    assert_array_equal(x[:, :4], x[np.arange(32) ^ 1, 12:] * (np.arange(4) < kept))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{COMMIT} bar.sync 0; {READ}", "a missing wait"),
        (f"cp.async.wait_group 0; {READ}", "a missing wait"),
        (f"{COMMIT} cp.async.wait_group 1; {READ}", "a missing wait"),
        (f"{COMMIT} st.shared.b32 [%cell], 0;", "a missing wait"),
        (
            f"bar.sync 0; cp.async.wait_all; {NEIGHBOURS} bar.sync 0; {READ} {NEIGHBOURS} {COPY};",
            "a race|a missing wait",
        ),
        (f"bar.sync 0; cp.async.wait_all; shfl.sync.idx.b32 %r0, %r0, 0, 31, -1; {NEIGHBOURS} {READ}", "a race"),
    ],
)
def test_an_asynchronous_copy_needs_its_wait_and_then_a_barrier(body, message):
    with pytest.raises(EmulatorError, match=message):
        registers_after(f"{COPY}; {body}")


@pytest.mark.parametrize(
    ("mode", "c", "source"),
    [
        ("up", 0, lambda lane: lane - 3 * (lane >= 3)),
        ("up", 0x1800, lambda lane: lane - 3 * (lane % 8 >= 3)),
        ("down", 0x181F, lambda lane: lane + 3 * (lane % 8 < 5)),
        ("bfly", 31, lambda lane: lane ^ 3),
        ("idx", 0x101F, lambda lane: lane // 16 * 16 + 3),
    ],
)
def test_shuffles(mode, c, source):
    assert_array_equal(registers_after(f"shfl.sync.{mode}.b32 %r0, %r0, 3, {c}, -1;")[:, 0], 16 * source(np.arange(32)))


# From the manual's figures: for each element of a fragment, its row and column, less those of the lane's first element.
HALF_A = [(0, 0), (0, 1), (8, 0), (8, 1), (0, 8), (0, 9), (8, 8), (8, 9)]
BYTE_A = [(row, column + n) for column in (0, 16) for row in (0, 8) for n in range(4)]
HALF_B, BYTE_B = [0, 1, 8, 9], [0, 1, 2, 3, 16, 17, 18, 19]


@pytest.mark.parametrize(
    ("m", "k", "kind", "dtype"),
    [
        (16, 8, "f16", np.float16),
        (16, 16, "bf16", ml_dtypes.bfloat16),
        (8, 16, "u8", np.uint8),
        (16, 32, "s8", np.int8),
    ],
)
def test_the_fragments_of_a_matrix_product(m, k, kind, dtype):
    packed, rng = 4 // np.dtype(dtype).itemsize, np.random.default_rng(0)
    total, sums = ("f32", "float32") if packed == 2 else ("s32", "int32")
    a, b, c = (
        rng.integers(-99, 99, shape).astype(to) for shape, to in [((m, k), dtype), ((k, 8), dtype), ((m, 8), sums)]
    )
    group, place = np.divmod(np.arange(32), 4)
    of_a, of_b = (HALF_A, HALF_B) if packed == 2 else (BYTE_A, BYTE_B)

    def of_c(matrix):
        return [matrix[group + row, 2 * place + column] for row, column in HALF_A[: m // 4]]

    fragments = {
        0: [a[group + row, packed * place + column] for row, column in of_a[: m * k // 32]],
        4: [b[packed * place + row, group] for row in of_b[: k // 4]],
        8: of_c(c),
    }
    x, names = np.zeros((32, 16), "uint32"), {}
    for first, elements in fragments.items():
        words = np.stack(elements, 1).view("uint32")
        x[:, first : first + words.shape[1]] = words
        names[first] = "{" + ", ".join(f"%r{first + n}" for n in range(words.shape[1])) + "}"
    opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{total}.{kind}.{kind}.{total}"
    x = registers_after(f"{opcode} {names[8]}, {names[0]}, {names[4]}, {names[8]};", x)
    assert_array_equal(x.view(sums)[:, 8 : 8 + m // 4].T, of_c(a.astype(sums) @ b.astype(sums) + c))


def load(text):
    return call("cuModuleGetFunction", call("cuModuleLoadData", text.encode()), b"by_hand")


def start(function, address, stream=0, blocks=1, threads=32, shared=0):
    word = np.array([int(address)], np.uint64)
    pointers = np.array([word.ctypes.data], np.uint64)
    call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared, stream, pointers.ctypes.data, 0)


COUNT = by_hand("add.u32 %r0, %r0, 1;", target=75)
REFUSED = partial(pytest.raises, EmulatorError)


@pytest.mark.parametrize(
    ("emulator", "most"), [(Pose((7, 5)), 64), (Pose((8, 0)), 163), (Pose(), 227)], indirect=["emulator"]
)
def test_the_limits_of_a_launch(most):
    function, x = load(COUNT), call("cuMemAlloc", 2048)
    allow = partial(
        call, "cuFuncSetAttribute", function, cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    )
    for beyond in ({"blocks": 0}, {"blocks": 2**31}, {"threads": 1025}, {"shared": 48 * 1024 + 1}):
        with REFUSED(match="INVALID_VALUE from cuLaunchKernel"):
            start(function, x, **beyond)
    with REFUSED(match="INVALID_VALUE"):
        start(load(COUNT.replace("x) {", "x) .maxntid 16, 1, 1 {")), x)
    with REFUSED(match="INVALID_VALUE"):
        allow(most * 1024 + 1)
    allow(most * 1024)
    start(function, x, shared=most * 1024)


@pytest.mark.parametrize(
    ("emulator", "message"),
    [(Pose((9, 0)), "NO_BINARY_FOR_GPU"), (Pose((8, 0), 12080), "INVALID_IMAGE")],
    indirect=["emulator"],
)
def test_a_binary_for_another_gpu_or_a_later_driver_is_refused(message):
    with REFUSED(match=message):
        call("cuModuleLoadData", toolchain.binary(*module_of(built("strided_phase")[0]).kernels, (8, 0)).cubin)


def test_memory_is_live_between_its_allocation_and_its_release_and_a_fault_sticks():
    function, side = load(COUNT), side_stream()
    start(function, x := call("cuMemAllocAsync", 2048, 0), side)
    for _ in range(2):
        with REFUSED(match="ILLEGAL_ADDRESS"):
            call("cuStreamSynchronize", side)
    with REFUSED(match="no live buffer"):
        finish()
    call("cuMemFreeAsync", x, 0)
    start(function, x)
    with REFUSED(match="no live buffer"):
        finish()


def test_a_graph_runs_what_was_captured_each_time_that_it_is_launched():
    function, side, x = load(COUNT), side_stream(), call("cuMemAlloc", 2048)
    call("cuStreamBeginCapture", side, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    call("cuMemcpyDtoDAsync", scratch := call("cuMemAllocAsync", 2048, side), x, 2048, side)
    start(function, scratch, side)
    call("cuMemcpyDtoDAsync", x, scratch, 2048, side)
    call("cuMemFreeAsync", scratch, side)
    graph = call("cuGraphInstantiate", call("cuStreamEndCapture", side), 0)
    (cells := cells_at(int(x), (32, 16), "uint32")).fill(5)
    for _ in range(3):
        call("cuGraphLaunch", graph, side)
    assert cells[0, 0] == 5
    call("cuStreamSynchronize", side)
    assert cells[0, 0] == 8


@pytest.mark.parametrize(
    ("forbidden", "error"),
    [
        (lambda side, event: call("cuStreamSynchronize", side), "UNSUPPORTED"),
        (lambda side, event: call("cuStreamSynchronize", 0), "UNSUPPORTED"),
        (lambda side, event: call("cuCtxSynchronize"), "UNSUPPORTED"),
        (lambda side, event: call("cuMemAlloc", 8), "UNSUPPORTED"),
        (lambda side, event: call("cuStreamWaitEvent", side, event, 0), "ISOLATION"),
        (lambda side, event: (call("cuEventRecord", event, side), call("cuEventSynchronize", event)), "CAPTURED_EVENT"),
    ],
)
def test_what_a_capture_forbids_spoils_it(forbidden, error):
    side, event = side_stream(), call("cuEventCreate", 0)
    call("cuEventRecord", event, 0)
    call("cuStreamBeginCapture", side, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    with REFUSED(match=error):
        forbidden(side, event)
    with REFUSED(match="INVALIDATED"):
        call("cuStreamEndCapture", side)
    call("cuEventDestroy", event)
