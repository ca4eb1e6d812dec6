"""What this machine can do at best, on all its cores: its arithmetic rates, and its bandwidth by footprint.

The loops are LLVM IR, written by hand and run on Python threads, so that nothing of hybrid's has a say in its limits.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from time import perf_counter

import numpy as np
from llvmlite import binding

from benchmarks import report

MIB = 2**20
FOOTPRINTS = (1, 4, 8, 16, 24, 32, 48, 64, 128, 256)  # MiB
ROUNDS = 4
CHAINS = 12  # independent accumulators: more than any processor's latency times its pipes, and fewer than its registers
STEPS = 2_000_000
BYTES_A_ROUND = 384 * MIB
LINE = 64
STREAMS = (1, 2, 4)  # how many places each thread works in at once; which is best depends on the prefetchers
STORES = ("", ", !nontemporal !0")  # through the caches, and past them

# For each feature, widest first: the bytes of a vector, and the instruction that adds four byte products to each lane.
DOT_PRODUCTS = {
    "avx512vnni": (64, "llvm.x86.avx512.vpdpbusd.512"),
    "avxvnni": (32, "llvm.x86.avx512.vpdpbusd.256"),
    "dotprod": (16, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
}

Loop = Callable[[int, int, int, int], None]  # source, destination, steps, repeats


def _loop(body: Sequence[str], chains: int = 0, kind: str = "", declarations: str = "") -> str:
    """Runs `body` for each `%i` below the steps. It turns each of the chains' `%sum<n>` into `%next<n>`."""
    each = range(chains)
    lines = [
        declarations,
        "define void @loop(ptr %from, ptr %to, i64 %steps, i64 %repeats) {",
        "entry: br label %repeat",
        "repeat: %done = phi i64 [0, %entry], [%done.next, %finish]",
        *(f"%first{n} = load volatile {kind}, ptr %from" for n in each),
        "br label %step",
        "step: %i = phi i64 [0, %repeat], [%i.next, %step]",
        *(f"%sum{n} = phi {kind} [%first{n}, %repeat], [%next{n}, %step]" for n in each),
        *body,
        "%i.next = add i64 %i, 1",
        "%more = icmp ult i64 %i.next, %steps",
        "br i1 %more, label %step, label %finish",
        "finish:",
        *(f"store volatile {kind} %next{n}, ptr %to" for n in each),
        "%done.next = add i64 %done, 1",
        "%again = icmp ult i64 %done.next, %repeats",
        "br i1 %again, label %repeat, label %exit",
        "exit: ret void }",
        "!0 = !{i32 1}",
    ]
    return "\n".join(lines)


def _line_at(name: str, base: str, stream: int) -> list[str]:
    return [
        f"%{name}.start = mul i64 %steps, {stream}",
        f"%{name}.line = add i64 %{name}.start, %i",
        f"%{name} = getelementptr <8 x i64>, ptr {base}, i64 %{name}.line",
    ]


def stream(streams: int, store: str | None) -> Loop:
    """Reads each line, and with a `store`, which is that instruction's metadata, copies it."""
    body = []
    for n in range(streams):
        body += [*_line_at(f"p{n}", "%from", n), f"%v{n} = load volatile <8 x i64>, ptr %p{n}"]
        if store is not None:
            body += [*_line_at(f"q{n}", "%to", n), f"store <8 x i64> %v{n}, ptr %q{n}{store}"]
    return _compiled(_loop(body))


_ENGINES = []  # own the code


@cache
def _compiled(source: str) -> Loop:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=3
    )
    _ENGINES.append(engine := binding.create_mcjit_compiler(binding.parse_assembly(source), machine))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(engine.get_function_address("loop"))


def _seconds(calls: Sequence[Callable[[], None]]) -> float:
    """The best round of making the calls at once, each on a core of its own."""
    barrier = threading.Barrier(len(calls))

    def rounds(core: int, call: Callable[[], None]) -> list[tuple[float, float]]:
        with suppress(AttributeError):
            os.sched_setaffinity(0, {core})
        spans = []
        for _ in range(ROUNDS):
            barrier.wait()
            start = perf_counter()
            call()
            spans.append((start, perf_counter()))
        return spans

    with ThreadPoolExecutor(len(calls)) as pool:
        spans = np.array(list(pool.map(rounds, report.cores(), calls)))
    return float((spans[..., 1].max(0) - spans[..., 0].min(0)).min())


def aligned_memory(size: int) -> np.ndarray:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    (values := np.frombuffer(block, "float32")).fill(1e-3)
    return values


def _instructions_a_second(instruction: str, kind: str, operand: str, accumulates_first: bool) -> float:
    operands = [f"{operand} %x", f"{operand} %x"]
    body = [f"%x = load volatile {operand}, ptr %from"]
    for n in range(CHAINS):
        arguments = [f"{kind} %sum{n}", *operands] if accumulates_first else [*operands, f"{kind} %sum{n}"]
        body.append(f"%next{n} = call {kind} @{instruction}({', '.join(arguments)})")
    loop = _compiled(_loop(body, CHAINS, kind, f"declare {kind} @{instruction}({kind}, {operand}, {operand})"))
    blocks = [aligned_memory(mmap.PAGESIZE) for _ in report.cores()]
    calls = [partial(loop, block.ctypes.data, block.ctypes.data + LINE, STEPS, 1) for block in blocks]
    return len(calls) * STEPS * CHAINS / _seconds(calls)


def float_rate() -> float:
    """float32 operations a second. A multiply-add counts as two."""
    features = binding.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    kind = f"<{lanes} x float>"
    return 2 * lanes * _instructions_a_second(f"llvm.fmuladd.v{lanes}f32", kind, kind, accumulates_first=False)


def int8_rate() -> float:
    """int8 operations a second. Without a dot-product instruction, products of bytes are done fastest as floats."""
    features = binding.get_host_cpu_features()
    for feature, (size, instruction) in DOT_PRODUCTS.items():
        if features.get(feature):
            return 2 * size * _instructions_a_second(instruction, f"<{size // 4} x i32>", f"<{size} x i8>", True)
    return float_rate()


def bandwidth(footprint: int, copy: bool) -> float:
    """Bytes a second, read and written together, when that many are gone through again and again."""
    threads, whole = len(report.cores()), LINE * max(STREAMS)
    lines = max(1, footprint // (threads * (1 + copy) * whole)) * whole // LINE
    moved = lines * LINE * (1 + copy)
    repeats = max(1, BYTES_A_ROUND // (threads * moved))
    blocks = [aligned_memory(moved) for _ in range(threads)]
    times = []
    for streams in STREAMS:
        for store in STORES if copy else (None,):
            loop = stream(streams, store)
            starts = [block.ctypes.data for block in blocks]
            times.append(_seconds([partial(loop, at, at + lines * LINE, lines // streams, repeats) for at in starts]))
    return threads * moved * repeats / min(times)


def least_seconds(operations: int, is_int8: bool, read: int, written: int) -> tuple[float, float]:
    """By arithmetic, and by memory: a copy of what is written and a read of the rest, at the rates for both."""
    footprint = read + written
    copied = min(footprint, 2 * written)
    parts = {True: copied, False: footprint - copied}
    memory = sum(size / bandwidth(footprint, copy) for copy, size in parts.items() if size)
    return operations / (int8_rate() if is_int8 else float_rate()), memory


def table() -> str:
    rates = [
        [name, *(f"{bandwidth(size * MIB, copy) / 1e9:.0f}" for size in FOOTPRINTS)]
        for name, copy in [("read, GB/s", False), ("copy, GB/s", True)]
    ]
    return report.paragraphs(
        f"Peak arithmetic: {float_rate() / 1e9:.0f} GFLOP/s in float32, and {int8_rate() / 1e9:.0f} GOP/s in int8.",
        "Bandwidth by the MiB that are touched. A copy counts the bytes read and the bytes written.",
        report.markdown_table(["MiB", *map(str, FOOTPRINTS)], rates),
    )
