"""The peak memory of this process. A measurement needs a fresh one."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress
from pathlib import Path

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
