"""A generated kernel becomes PTX and a cubin. This needs the `cuda` extra, but no driver and no GPU."""

import os
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from hybrid.codegen.cuda.abi import Kernel
from hybrid.errors import DeviceError
from hybrid.runtime import native, store
from hybrid.runtime.cuda.interface import INSTALL, SIMULATOR_SETTING, is_simulated

OLDEST = (8, 0)  # the first with bfloat16, and with `mma` on 16x8x16 tiles
_REGISTERS = 65536  # of a multiprocessor
_PACKAGES = ("numba-cuda", "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink")


@dataclass(frozen=True)
class Binary:
    entry: str
    ptx: str
    cubin: bytes
    registers: int  # for each thread
    spill_bytes: int
    stack_bytes: int  # spills, and arrays that did not fit in registers


@cache
def version() -> str:
    """Of everything outside hybrid that decides what `assemble` gives."""
    try:
        return " ".join(f"{name}=={metadata.version(name)}" for name in _PACKAGES)
    except metadata.PackageNotFoundError as error:
        raise DeviceError(f"compiling for a GPU needs {error.name}, which is not installed", None, INSTALL) from None


def binary(kernel: Kernel, capability: tuple[int, int]) -> Binary:
    """From the disk cache, or assembled."""
    with native.compiling():
        key = store.key_of(repr((kernel, capability, version())))
        return store.remembered(key, lambda: assemble(kernel, capability))


def ptx(kernel: Kernel, capability: tuple[int, int] = (9, 0)) -> str:
    version()
    if capability < OLDEST:
        problem = "this GPU has compute capability {}.{}, and hybrid needs {}.{}".format(*capability, *OLDEST)
        raise DeviceError(problem, remedy="Use an A100, an RTX 30 or a later card, or run on the CPU.")
    if is_simulated():
        return _from_another_process(kernel, capability)
    from hybrid.runtime.cuda import numba_bridge  # slow to import, and not needed for code that is already compiled

    if not numba_bridge.CAN_COMPILE:
        return _from_another_process(kernel, capability)
    with native.blamed_on(kernel.function):
        return numba_bridge.ptx(kernel, capability)


def assemble(kernel: Kernel, capability: tuple[int, int] = (9, 0)) -> Binary:
    text = ptx(kernel, capability)
    usual = _assembled(kernel, text, capability)
    # With only one block on a multiprocessor, nothing runs while it waits at a barrier.
    if _REGISTERS < 2 * kernel.threads * usual.registers <= _REGISTERS * 3 // 2:
        leaner = _assembled(kernel, text, capability, "-Xptxas=-minnctapersm=2")
        return usual if leaner.spill_bytes else leaner
    return usual


def _assembled(kernel: Kernel, text: str, capability: tuple[int, int], *more: str) -> Binary:
    from cuda.bindings import nvjitlink

    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-no-cache", *more]  # a cached result has no log
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        problem = "CUDA's assembler does not know compute capability {}.{}: {}".format(*capability, error)
        raise DeviceError(problem, remedy="Upgrade hybrid and nvidia-nvjitlink, or run on the CPU.") from None
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source := text.encode(), len(source), kernel.function.name)
        nvjitlink.complete(linker)
        nvjitlink.get_linked_cubin(linker, cubin := bytearray(nvjitlink.get_linked_cubin_size(linker)))
        nvjitlink.get_info_log(linker, log := bytearray(nvjitlink.get_info_log_size(linker)))
    except nvjitlink.nvJitLinkError as error:
        nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
        raise native.miscompiled(kernel.function, f"{error} {log.decode()}") from None
    finally:
        nvjitlink.destroy(linker)

    def figure(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log.decode())))

    (entry,) = re.findall(r"\.entry (\S+)\(", text)
    usage = figure(r"Used (\d+) registers"), figure(r"(\d+) bytes spill"), figure(r"(\d+) bytes stack frame")
    return Binary(entry, text, bytes(cubin), *usage)


def _from_another_process(kernel: Kernel, capability: tuple[int, int]) -> str:
    """Under the simulator's setting, numba.cuda is a stand-in that cannot compile."""
    command, environment = [sys.executable, "-m", __name__], os.environ | {SIMULATOR_SETTING: "0"}
    done = subprocess.run(command, input=pickle.dumps((kernel, capability)), env=environment, capture_output=True)
    if done.returncode:
        raise native.miscompiled(kernel.function, done.stderr.decode(errors="replace")[-500:])
    return done.stdout.decode()


if __name__ == "__main__":
    sys.stdout.write(ptx(*pickle.load(sys.stdin.buffer)))
