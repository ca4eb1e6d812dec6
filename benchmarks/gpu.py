"""Time the workloads on a GPU, beside torch eager, torch.compile and a copy in the device's memory."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import hybrid
from benchmarks import report
from benchmarks.adapters import ADAPTERS
from benchmarks.rows import Indices, Row
from benchmarks.tables.core import CORE
from hybrid.runtime.cuda import device as devices
from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device

EAGER, COMPILED, COPY = "torch", "torch.compile", "copy"
LAUNCH_TARGET = 15e-6
COPY_BYTES = 1 << 30
_ROUND_SECONDS = 0.02

# Far larger than an H100's 50 MB of L2, and enough tiles for its 132 multiprocessors.
BATCH, ROW, SQUARE = (32768, 4096), (4096,), (16384, 16384)


@dataclass(frozen=True)
class Sized:
    shapes: Sequence
    rival: str = ""  # the target is `share` of its speed, or for COPY of its bandwidth
    share: float = 0.0


ROWS = {
    "matmul": Sized([(8192, 8192)] * 2, EAGER, 0.7),
    "batched_matmul": Sized([(256, 512, 512)] * 2),
    "matmul_f16": Sized([(8192, 8192)] * 2, EAGER, 0.5),
    "conv2d": Sized([(128, 128, 58, 58), (128, 128, 3, 3)]),
    "softmax": Sized([BATCH], COPY, 0.8),
    "layernorm": Sized([BATCH, ROW, ROW], COPY, 0.8),
    "bias_gelu": Sized([BATCH, ROW, BATCH], COPY, 0.8),
    "column_sum": Sized([SQUARE], COPY, 0.8),
    "transpose": Sized([SQUARE], COPY, 0.8),
    "stencil": Sized([SQUARE], COPY, 0.8),
    "blur": Sized([SQUARE], COPY, 0.8),
    "gather": Sized([(1 << 20, 128), Indices(1 << 20, 1 << 20)], COPY, 0.8),
    "pairwise_l1": Sized([(4096, 256)] * 2, COMPILED, 1.0),
    "min_plus": Sized([(2048, 2048)] * 2, COMPILED, 1.0),
    "attention": Sized([(64, 2048, 64)] * 3),
}


def device_seconds(device: Device, call: Callable[[], object], rounds: int) -> float:
    """The median, between events around many calls. torch's default stream is ours too."""
    call()
    once = device.seconds(call, DEFAULT_STREAM)
    count = max(1, min(100, int(_ROUND_SECONDS / once)))

    def calls() -> None:
        for _ in range(count):
            call()

    return statistics.median(device.seconds(calls, DEFAULT_STREAM) / count for _ in range(rounds))


def host_seconds(device: Device, call: Callable[[], object], count: int, rounds: int) -> float:
    """What a call costs its caller. The queue is emptied between rounds, so that it never fills."""
    call()
    times = []
    for _ in range(rounds):
        device.synchronize(DEFAULT_STREAM)
        began = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - began) / count)
    return statistics.median(times)


def gpu_torch():
    """torch with tf32 off, or None if there is none that can use the GPU."""
    try:
        torch = import_module("torch")
    except ImportError:
        return None
    if devices.is_simulated() or not torch.cuda.is_available():
        return None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return torch


def measure(device: Device, name: str, work: Row, small: bool, rounds: int) -> tuple[dict[str, float], int, bool]:
    """The seconds of each contestant, the bytes that the kernel must move, and whether its answer is right."""
    arrays, kernel = work.inputs(small), hybrid.kernel(work.kernel)
    inputs = [hybrid.Tensor(array).to(device) for array in arrays]
    result = kernel(*inputs).asnumpy()
    times, expected = {"hybrid": device_seconds(device, partial(kernel, *inputs), rounds)}, None
    if torch := gpu_torch():
        shared = list(map(torch.from_dlpack, inputs))
        for rival in (EAGER, COMPILED):
            for formulation in work.columns[rival][1]:
                call = partial(ADAPTERS[rival].prepare(formulation, work), *shared)
                try:
                    times[rival] = min(times.get(rival, float("inf")), device_seconds(device, call, rounds))
                    expected = call().double().cpu().numpy() if expected is None else expected
                except torch.OutOfMemoryError:
                    print(f"{rival} runs out of memory on one formulation of {name}", file=sys.stderr)
        torch.cuda.empty_cache()
    is_right = work.deviation(result, work.expected(arrays) if expected is None else expected) < 1
    return times, result.nbytes + sum(array.nbytes for array in arrays), is_right


def cells_of(name: str, times: dict[str, float], size: int, bandwidth: float, is_right: bool) -> list[str]:
    row, ours = ROWS[name], times["hybrid"]
    rival = size / bandwidth if row.rival == COPY else times.get(row.rival)
    verdict = "" if rival is None else f"{rival / ours:.2f}x, {'met' if rival / ours >= row.share else 'missed'}"
    timings = [f"{times[each] * 1e3:.3f}" if each in times else "n/a" for each in ("hybrid", EAGER, COMPILED)]
    target = f"{row.share}x {row.rival}" if row.rival else ""
    return [name, *timings, f"{size / ours / 1e9:.0f}", target, verdict if is_right else "WRONG ANSWER"]


def latency_table(device: Device, count: int, rounds: int) -> str:
    work = CORE["bias_gelu"]
    kernel, inputs = hybrid.kernel(work.kernel), [hybrid.Tensor(x).to(device) for x in work.inputs(small=True)]
    calls = {"a kernel on three Tensors": partial(kernel, *inputs)}
    if torch := gpu_torch():
        shared = [torch.from_dlpack(x) for x in inputs]
        calls |= {"on three torch tensors": partial(kernel, *shared), "torch.add": partial(torch.add, *shared[:2])}
    times = {title: host_seconds(device, call, count, rounds) for title, call in calls.items()}
    body = [[title, f"{each * 1e6:.1f}", "yes" if each < LAUNCH_TARGET else "no"] for title, each in times.items()]
    return report.markdown_table(["launch", "µs", f"under {LAUNCH_TARGET * 1e6:.0f}"], body)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not set(options.rows) <= set(ROWS):
        parser.error(f"--rounds must be at least 1, and the rows are {', '.join(ROWS)}")
    if reason := devices.absence():
        print(f"Nothing was measured: {reason}.")
        return 0

    device, small, body = devices.find(), devices.is_simulated(), []
    source, target = (hybrid.nd.empty(1024 if small else COPY_BYTES, "uint8", hybrid.nd.cuda()).storage() for _ in "st")
    bandwidth = 2 * source.size / device_seconds(device, partial(target.__setitem__, ..., source), options.rounds)
    for name in options.rows or ROWS:
        work = replace(CORE[name], shapes=ROWS[name].shapes)
        times, size, is_right = measure(device, name, work, small, options.rounds)
        body.append(cells_of(name, times, size, bandwidth, is_right))
    print(
        report.paragraphs(
            report.markdown_table(["ms", "hybrid", EAGER, COMPILED, "GB/s", "target", "result"], body),
            latency_table(device, 1 if small else 200, options.rounds),
            f"On {device.name}, where a copy moves {bandwidth / 1e9:.0f} GB/s, counting reads and writes."
            + " The sizes are tiny, and the times say nothing about a GPU." * small,
        )
    )
    return int(any(cells[-1] == "WRONG ANSWER" for cells in body))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
