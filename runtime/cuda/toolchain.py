"""A generated kernel becomes PTX and a cubin. This needs CUDA's compiler, but no driver and no GPU.

The compiler's libraries may be of CUDA 12 or 13, and from pip, from conda or from a toolkit on the system.
"""

import os
import pickle
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import cast

from hybrid.codegen.cuda.abi import Kernel
from hybrid.errors import DeviceError
from hybrid.ir.generations import GENERATIONS, H100, Capability, generation_of
from hybrid.runtime import native, store
from hybrid.runtime.cuda.interface import INSTALL, SIMULATOR_SETTING, is_simulated

OLDEST = min(GENERATIONS)
_OLDEST_DRIVER = 12  # CUDA's major version
_FIND = f"{INSTALL} To use a toolkit that you have, set CUDA_HOME to its folder."


@dataclass(frozen=True)
class Binary:
    entry: str
    ptx: str
    cubin: bytes
    registers: int  # for each thread
    spill_bytes: int
    stack_bytes: int  # spills, and arrays that did not fit in registers


@dataclass(frozen=True)
class Toolchain:
    """Everything outside hybrid that decides what `assemble` gives."""

    cuda: tuple[int, int]  # the assembler's release
    numba_cuda: str
    libraries: tuple[tuple[str, int], ...]  # paths and sizes, since NVVM gives one version for all of its releases

    def __str__(self) -> str:
        return "CUDA {}.{}, in {}".format(*self.cuda, " and ".join(path for path, _ in self.libraries))


@cache
def installed() -> Toolchain:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvjitlink

        paths = [pathfinder.load_nvidia_dynamic_lib(name).abs_path for name in ("nvvm", "nvJitLink")]
        libraries = tuple((path, os.path.getsize(path)) for path in paths)
        return Toolchain(nvjitlink.version(), metadata.version("numba-cuda"), libraries)
    except (ImportError, RuntimeError) as error:
        raise _unusable(error) from None


def _unusable(error: Exception) -> DeviceError:
    reason = str(error).strip().partition("\n")[0]
    return DeviceError(f"CUDA's compiler cannot be loaded: {textwrap.shorten(reason, 300)}", remedy=_FIND)


def require_support(name: str, capability: Capability, driver: int) -> None:
    """Refuses a GPU that could not run what is assembled here. `driver` is as 12040 for CUDA 12.4."""
    _require_capability(name, capability)
    major, supported = driver // 1000, f"NVIDIA's driver supports CUDA {driver // 1000}.{driver % 1000 // 10}"
    if major < _OLDEST_DRIVER:
        problem = f"{supported}, and hybrid needs {_OLDEST_DRIVER}.0"
        raise DeviceError(problem, remedy="Install a driver of release 525 or later, or run on the CPU.")
    # A binary loads on any driver of its own major version, or of a later one.
    if major < installed().cuda[0]:
        remedy = f"Use an environment that has `hybrid-script[cuda{major}]` and no later CUDA, or upgrade the driver."
        raise DeviceError(f"{supported}, but the compiler is that of {installed()}", remedy=remedy)


def _require_capability(name: str, capability: Capability) -> None:
    if capability < OLDEST:
        problem = "{} has compute capability {}.{}, and hybrid needs {}.{}".format(name, *capability, *OLDEST)
        raise DeviceError(problem, remedy="Use a T4, an RTX 20 or a later card, or run on the CPU.")


def binary(kernel: Kernel, capability: Capability) -> Binary:
    """From the disk cache, or assembled."""
    with native.compiling():
        key = store.key_of(repr((kernel, capability, installed())))
        return store.remembered(key, lambda: assemble(kernel, capability))


def ptx(kernel: Kernel, capability: Capability = H100, may_unroll: bool = True) -> str:
    installed()
    _require_capability("this GPU", capability)
    if is_simulated() or not _bridge().CAN_COMPILE:
        return _from_another_process(kernel, capability, may_unroll)
    with native.blamed_on(kernel.function):
        return cast(str, _bridge().ptx(kernel, capability, may_unroll))


@cache
def _bridge() -> ModuleType:
    """It is slow to import, and not needed for code that is already compiled."""
    try:
        from hybrid.runtime.cuda import numba_bridge

        numba_bridge.load_libraries()
    except (ImportError, RuntimeError) as error:
        raise _unusable(error) from None
    return numba_bridge


def assemble(kernel: Kernel, capability: Capability = H100) -> Binary:
    text = ptx(kernel, capability)
    usual, registers = _assembled(kernel, text, capability), generation_of(capability).registers
    if usual.spill_bytes:
        return _with_fewest_spills(kernel, usual, capability)
    # With only one block on a multiprocessor, nothing runs while it waits at a barrier.
    if registers < 2 * kernel.threads * usual.registers <= registers * 3 // 2:
        leaner = _assembled(kernel, text, capability, "-Xptxas=-minnctapersm=2")
        return usual if leaner.spill_bytes else leaner
    return usual


def _with_fewest_spills(kernel: Kernel, best: Binary, capability: Capability) -> Binary:
    """The assembler may have spilled to fit one more block, or the compiler may have unrolled too far."""
    for may_unroll in (True, False):
        text = best.ptx if may_unroll else ptx(kernel, capability, may_unroll)
        other = _assembled(kernel, text, capability, "-Xptxas=-minnctapersm=1")
        if (best := min(best, other, key=lambda each: each.stack_bytes)).spill_bytes == 0:
            break
    return best


def _assembled(kernel: Kernel, text: str, capability: Capability, *more: str) -> Binary:
    from cuda.bindings import nvjitlink

    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-no-cache", *more]  # a cached result has no log
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        problem = "CUDA's assembler does not know compute capability {}.{}: {}".format(*capability, error)
        raise DeviceError(problem, remedy="Upgrade hybrid and CUDA, or run on the CPU.") from None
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


def _from_another_process(kernel: Kernel, *settings: object) -> str:
    """Under the simulator's setting, numba.cuda is a stand-in that cannot compile."""
    command, environment = [sys.executable, "-m", __name__], os.environ | {SIMULATOR_SETTING: "0"}
    done = subprocess.run(command, input=pickle.dumps((kernel, *settings)), env=environment, capture_output=True)
    if done.returncode:
        raise native.miscompiled(kernel.function, done.stderr.decode(errors="replace")[-500:])
    return done.stdout.decode()


if __name__ == "__main__":
    sys.stdout.write(ptx(*pickle.load(sys.stdin.buffer)))
