"""The memory that the textbook product needs beyond its inputs and output. Needs a fresh process."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress
from pathlib import Path

import hybrid
from benchmarks.workloads import WORKLOADS

MIB = 2**20


def reset_peak() -> bool:
    """Lower the peak resident size to the present one, if the system allows it."""
    gc.collect()
    # Memory that the compiler freed is still resident, and the kernel could reuse it unseen.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_bytes() -> int:
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    workload = WORKLOADS["matmul"]
    a, b = workload.inputs()
    kernel = hybrid.kernel(workload.kernel)
    kernel.compile(a, b)
    exact = reset_peak()
    before = peak_bytes()
    c = kernel(a, b)
    extra = max(0, peak_bytes() - before - c.nbytes)
    if workload.error(c, [a, b]) > 1:
        sys.exit("The product whose memory was measured is wrong.")
    amount = f"{extra / MIB:.1f} MiB" if exact else f"at least {extra / MIB:.1f} MiB (the peak could not be reset)"
    inputs = (a.nbytes + b.nbytes) / MIB
    print(f"Peak memory of the textbook product beyond its output and its {inputs:.0f} MiB of inputs: {amount}.")


if __name__ == "__main__":
    main()
