"""The emulator's half in Python: which GPU it poses as, and the kernels that it loads."""

import ctypes
import json
import os
import struct
import sys
import traceback
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache

from tests.support.emulator import compiler, syntax, translation

_POSE_SETTING = "HYBRID_EMULATOR_POSE"
_NO_BINARY_FOR_GPU, _INVALID_IMAGE, _INVALID_PTX, _UNSUPPORTED_PTX_VERSION = 209, 200, 218, 222
_CARDS = {  # multiprocessors, the threads of each, and the most kilobytes of shared memory for a block
    (7, 5): (40, 1024, 64),  # T4
    (8, 0): (108, 2048, 163),  # A100
    (8, 6): (84, 1536, 99),  # A40
    (9, 0): (132, 2048, 227),  # H100
}
_TRANSLATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int))
_ON_CALL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
_PTX_OF = {}  # by cubin


class EmulatorError(Exception):
    """A kernel did something that has no meaning on a GPU."""


class _Settings(ctypes.Structure):
    """The `Settings` of driver.h."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("is_present", "major", "minor", "version", "multiprocessors", "threads")),
        *((name, ctypes.c_int) for name in ("shared_bytes", "has_pools", "is_idle")),
        ("memory_bytes", ctypes.c_uint64),
        ("translate", _TRANSLATE),
        ("on_call", _ON_CALL),
    )


@dataclass(frozen=True)
class Pose:
    capability: tuple[int, int] = (9, 0)
    version: int = 13000  # of CUDA, as the driver gives it
    has_pools: bool = True
    memory_bytes: int = 16 << 30
    is_idle: bool = False  # if so, launches do nothing

    def environment(self):
        """Under these settings, a new process finds the emulator where the driver would be."""

        def led_by(folder, name):
            return {name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))}

        paths = led_by(compiler.library().parent, "LD_LIBRARY_PATH") | led_by(compiler.ROOT, "PYTHONPATH")
        return paths | {_POSE_SETTING: json.dumps(asdict(self)), "NUMBA_ENABLE_CUDASIM": "0"}

    def _adopt(self, settings):
        settings.major, settings.minor = self.capability
        settings.multiprocessors, settings.threads, kilobytes = _CARDS.get(tuple(self.capability), _CARDS[7, 5])
        settings.shared_bytes = 1024 * kilobytes
        for name in ("version", "has_pools", "memory_bytes", "is_idle"):
            setattr(settings, name, getattr(self, name))


@cache
def start():
    """Loads the library. It has no device outside `posing`, unless the process was started on it."""
    from hybrid.runtime.cuda.toolchain import Binary

    library = ctypes.CDLL(compiler.library())
    library.emulator_finish.restype = ctypes.c_char_p
    library.settings = _Settings.in_dll(library, "emulator_settings")
    Pose(**json.loads(os.environ.get(_POSE_SETTING, "{}")))._adopt(library.settings)
    library.settings.is_present = _POSE_SETTING in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    library.settings.translate = _TRANSLATE(_load)
    Binary.cubin = property(_noted_cubin, lambda binary, cubin: vars(binary).update(cubin=cubin))
    return library


@contextmanager
def posing(pose=Pose()):
    """At the end it runs what is pending, and raises EmulatorError for a kernel's fault."""
    settings = start().settings
    before = bytes(settings)
    call_without_context("cuDriverGetVersion")  # the bindings look functions up once: let that be in the usual pose
    pose._adopt(settings)
    settings.is_present = True
    try:
        yield
    finally:
        try:
            finish()
        finally:
            ctypes.memmove(ctypes.addressof(settings), before, len(before))


def finish():
    """Runs what is pending, and raises the fault if there has been one. Unlike a GPU, the device then works again."""
    if message := start().emulator_finish():
        raise EmulatorError(message.decode())


@contextmanager
def recorded():
    """Gives a list that gets the name and the stream of each call of the driver."""
    calls, settings = [], start().settings
    outer = _ON_CALL.from_buffer_copy(settings.on_call)
    settings.on_call = hook = _ON_CALL(lambda name, stream: calls.append((name.decode().split("_v")[0], stream)))
    try:
        yield calls
    finally:
        settings.on_call = outer


def call_without_context(name, *args):
    from cuda.bindings import driver

    status, *values = getattr(driver, name)(*args)
    if status:
        raise EmulatorError(f"{status.name} from {name}")
    return values[0] if values else None


def call(name, *args):
    """Calls the driver in the device's context, as another library would, and gives the value."""
    call_without_context("cuInit", 0)
    call_without_context("cuCtxPushCurrent", call_without_context("cuDevicePrimaryCtxRetain", 0))
    try:
        return call_without_context(name, *args)
    finally:
        call_without_context("cuCtxPopCurrent")


def _noted_cubin(binary):
    """A cubin does not hold its PTX, so that is noted whenever a cubin is taken out to be loaded."""
    cubin = vars(binary)["cubin"]
    _PTX_OF[cubin[: _elf_size(cubin)]] = binary.ptx
    return cubin


def _elf_size(header):
    segments_at, sections_at, _, _, segment, segments, section, sections = struct.unpack_from("<QQIHHHHH", header, 32)
    return max(segments_at + segment * segments, sections_at + section * sections)


def _load(image, error):
    try:
        cubin = None
        if ctypes.string_at(image, 4) == b"\x7fELF":
            cubin = ctypes.string_at(image, _elf_size(ctypes.string_at(image, 64)))
        header, kernel = _translated(_PTX_OF[cubin] if cubin else ctypes.string_at(image).decode())
        error[0] = _refusal(header, cubin)
        return None if error[0] else kernel
    except Exception as problem:
        lines = [f"{problem}\n"] if isinstance(problem, syntax.Unsupported) else traceback.format_exception(problem)
        sys.stderr.write(f"GPU emulator: {''.join(lines)}")
        error[0] = _INVALID_PTX
        return None


@cache
def _translated(text):
    module = syntax.parse(text)
    return module.header, compiler.compile_kernel(translation.translate(module, text))


def _refusal(header, cubin):
    """PTX runs on any later GPU, and a cubin within its major version. CUDA 13 writes PTX 9, and CUDA 12 PTX 8."""
    settings = start().settings
    capability = settings.major, settings.minor
    if int(header["version"].partition(".")[0]) > settings.version // 1000 - 4:
        return _INVALID_IMAGE if cubin else _UNSUPPORTED_PTX_VERSION
    if not cubin:
        return _INVALID_PTX if divmod(int(header["target"].strip("sm_af")), 10) > capability else 0
    major, minor = divmod(cubin[49 if cubin[8] >= 8 else 48], 10)  # in the ELF flags, at a place that the ABI decides
    return 0 if major == settings.major and minor <= settings.minor else _NO_BINARY_FOR_GPU
