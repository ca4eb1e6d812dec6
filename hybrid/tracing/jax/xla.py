"""A compiled program as a custom call of XLA's: the handler's Python half, and the plans that it follows."""

import ctypes
import inspect
import re
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hybrid.codegen.cpu.abi import WORD, Header
from hybrid.driver import cache as builds
from hybrid.driver.cache import warn_about
from hybrid.errors import CompileError, HybridError, Span, describe
from hybrid.ir.dtypes import Number
from hybrid.ir.nodes import Call, Fault, Program
from hybrid.ir.traversal import find
from hybrid.runtime import host, native, threads
from hybrid.runtime.executable import Executable, as_word
from hybrid.tracing.jax import xla_program as layout

MAJOR_VERSION = 0  # XLA raises it when a struct changes in any way but growing

_PREFIX = "XLA_FFI_"
_NUMBERS = {"size_t": ctypes.c_size_t, "int": ctypes.c_int, "int64_t": ctypes.c_int64, "uint32_t": ctypes.c_uint32}
# A plan holds addresses. Code that XLA saved in another process names another target, and so fails cleanly.
_TARGET = f"hybrid_{uuid.uuid4().hex}"
_SYSTEM_FUNCTIONS = {
    layout.MALLOC: "malloc",
    layout.FREE: "free",
    layout.MEMCPY: "memcpy",
    layout.GET_ENVIRONMENT: "fegetenv",
    layout.SET_ENVIRONMENT: "fesetenv",
}
_MOST_NUMBERS, _NUMBER_BYTES = 8, 20  # in one message

# XLA does not say when it is done with a plan, so what one points to is never freed.
_kept: list[object] = []
_loaded: dict[str, tuple[Executable, int]] = {}


class Abi:
    """Names are given without XLA's prefix."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*", "", text).replace(_PREFIX, "")
        self._text = re.sub(r"_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)
        self.version = self.constant("API_MAJOR"), self.constant("API_MINOR")
        if self.version[0] != MAJOR_VERSION:
            raise _unsupported(f"it has version {self.version[0]}, and hybrid knows {MAJOR_VERSION}")

    def constant(self, name: str) -> int:
        return int(self._find(rf"\b{name}\s*=?\s*(\d+)", name))

    def size(self, struct: str) -> int:
        return ctypes.sizeof(self._type(struct))

    def offset(self, struct: str, *path: str) -> int:
        """Of a field, or of a field of that, in bytes."""
        kind, offset = self._type(struct), 0
        for name in path:
            if name not in (fields := dict(kind._fields_)):
                raise _unsupported(f"{kind.__name__} has no field {name}")
            kind, offset = fields[name], offset + getattr(kind, name).offset
        return offset

    def _type(self, name: str) -> Any:
        if name.endswith("*"):
            return ctypes.c_void_p
        if name in _NUMBERS:
            return _NUMBERS[name]
        if re.search(rf"typedef enum \{{[^}}]*\}} {name};", self._text):
            return ctypes.c_int
        if alias := re.search(rf"typedef (\w+) {name};", self._text):
            return self._type(alias[1])
        body = self._find(rf"struct {name} \{{([^}}]*)\}}", name)
        fields = [(field, self._type(kind)) for kind, field in re.findall(r"(\w+\**)\s+(\w+);", body)]
        if len(fields) != body.count(";"):
            raise _unsupported(f"{name} has a field of an unknown form")
        return type(name, (ctypes.Structure,), {"_fields_": fields})

    def _find(self, pattern: str, name: str) -> str:
        if (found := re.search(pattern, self._text)) is None:
            raise _unsupported(f"it does not define {name}")
        return found[1]


@cache
def header() -> Abi:
    try:
        return Abi(Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text())
    except OSError as error:
        raise _unsupported(f"its header cannot be read ({error})") from None


def _unsupported(reason: str) -> HybridError:
    problem = f"the foreign function interface of JAX {jax.__version__} is not supported: {reason}"
    return HybridError(problem, remedy="Upgrade hybrid, or install a release of jax and jaxlib from 0.10 to 0.12.")


class Plan(NamedTuple):
    """The words that `xla_program` names, but for those that every plan has alike."""

    main: int
    messages: int
    frame: Sequence[int]
    first_buffer: int
    shared_bytes: int = 0
    scratch_bytes: int = 0


class Handler(NamedTuple):
    address: int
    on_gpu: int
    common_words: dict[int, int]


def called(platform: str, plan: Plan, inputs: Sequence[Any], types: Sequence[Any]) -> Sequence[Any]:
    """The results of a custom call that follows the plan."""
    with native.COMPILER_LOCK:
        _register(platform)
    words = handler().common_words | {
        layout.MAIN: plan.main,
        layout.MESSAGES: plan.messages,
        layout.SHARED_BYTES: plan.shared_bytes,
        layout.SCRATCH_BYTES: plan.scratch_bytes,
        layout.FRAME_BYTES: WORD * len(plan.frame),
        layout.FIRST_BUFFER: plan.first_buffer,
    }
    attribute = np.array([*(words[offset] for offset in range(0, layout.FRAME, WORD)), *plan.frame], np.int64)
    return jax.ffi.ffi_call(_TARGET, types)(*inputs, plan=attribute)


def custom_call(program: Program, scalars: Sequence[Number], inputs: Sequence[Any]) -> Sequence[Any]:
    """On the CPU. The program has exact shapes and dense inputs, and writes none of them."""
    for call in find(program.body, Call):
        problem = f"{program.name} calls the Python function `{call.function}`, which XLA cannot do"
        raise CompileError(problem, call.span or program.span, "Compute that in the kernel, or outside it.")
    with native.COMPILER_LOCK:
        executable, messages = _load(program)
    extents, (main, *tasks) = executable.extents(), executable.addresses
    frame = [0] * len(Header)
    frame[Header.SCRATCH_STEP] = extents.scratch_bytes
    if tasks:
        frame[Header.LAUNCH], frame[Header.POOL] = threads.pool().launch, threads.pool().address
    frame += [*tasks, *[0] * (len(inputs) + len(program.outputs)), *map(as_word, scalars)]
    frame += [0] * executable.build.module.capture_words
    plan = Plan(main, messages, frame, WORD * (len(Header) + len(tasks)), extents.shared_bytes, extents.scratch_bytes)
    types = map(jax.ShapeDtypeStruct, extents.output_shapes, (output.dtype.numpy for output in program.outputs))
    return called("cpu", plan, inputs, list(types))


def _load(program: Program) -> tuple[Executable, int]:
    """With the address of its faults' messages."""
    if (key := builds.spelled(program)) not in _loaded:
        build = builds.find_or_build(program, host.machine())
        warn_about(build)
        _loaded[key] = Executable(build), keep_words(fault_messages(build.module.faults))
    return _loaded[key]


def fault_messages(faults: Sequence[tuple[Fault, Span | None]]) -> list[int]:
    return [
        message(f"{fault.error.__name__}: {fault.message}", describe(" ", span, fault.remedy)[1:])
        for fault, span in faults
    ]


def message(template: str, rest: str = "") -> int:
    """The template has `{0}` and `{1}` for a fault's numbers. What is too long for the handler is cut off."""
    *parts, last = re.split(r"(?<!\{)\{([01])\}", template, maxsplit=_MOST_NUMBERS)
    texts = [part.replace("{{", "{").replace("}}", "}") for part in (*parts[::2], last)]
    texts[-1] += rest
    numbers = [(layout.VALUE, layout.BOUND)[int(which)] for which in parts[1::2]]
    room, words = layout.LONGEST_MESSAGE - _MOST_NUMBERS * _NUMBER_BYTES - 1, []
    for text, after in zip(texts, (*numbers, layout.END), strict=True):
        data = text.encode(errors="replace")[:room].decode(errors="ignore").encode()
        room -= len(data)
        words += [_keep_bytes(data), len(data) + (after == layout.END), after]  # the last with its zero byte
    return keep_words(words)


def keep_words(words: Sequence[int]) -> int:
    return _keep_bytes(np.array(words, np.int64).tobytes())


def _keep_bytes(data: bytes) -> int:
    _kept.append(block := (ctypes.c_int64 * (len(data) // WORD + 1))())
    ctypes.memmove(block, data, len(data))
    return ctypes.addressof(block)


@cache
def _register(platform: str) -> None:
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler().address), platform=platform)


@cache
def handler() -> Handler:
    numbers = _numbers_from_header()
    sources = {
        each.__name__: re.sub(r"\bxla\.(\w+)", lambda name: str(numbers[name[1]]), inspect.getsource(each))
        for each in (layout.handle, layout.refuse, layout.on_gpu)
    }
    _kept.append(library := threads.library_of(layout, sources))
    handle, refuse, on_gpu = library.addresses
    system, environment = ctypes.CDLL(None), keep_words([0] * layout.ENVIRONMENT_WORDS)
    system.fegetenv(ctypes.c_void_p(environment))
    words = {at: ctypes.cast(system[name], ctypes.c_void_p).value or 0 for at, name in _SYSTEM_FUNCTIONS.items()}
    words |= {
        layout.ENVIRONMENT: environment,
        layout.CURRENT_POOL: ctypes.addressof(threads.LATEST_POOL),
        layout.REFUSE: refuse,
        layout.DIGITS: _keep_bytes(b"0123456789-"),
        layout.OUT_OF_MEMORY: message("MemoryError: there is no room for a kernel's temporaries"),
    }
    return Handler(handle, on_gpu, words)


def _numbers_from_header() -> dict[str, int]:
    """The handler moves whole words. Each narrower field that it uses starts one, on a little-endian machine."""
    abi = header()
    return {
        "extension": abi.offset("CallFrame", "extension_start"),
        "api": abi.offset("CallFrame", "api"),
        "input_count": abi.offset("CallFrame", "args", "size"),
        "inputs": abi.offset("CallFrame", "args", "args"),
        "output_count": abi.offset("CallFrame", "rets", "size"),
        "outputs": abi.offset("CallFrame", "rets", "rets"),
        "attributes": abi.offset("CallFrame", "attrs", "attrs"),
        "buffer_data": abi.offset("Buffer", "data"),
        "array_data": abi.offset("Array", "data"),
        "extension_type": abi.offset("Metadata_Extension", "extension_base", "type"),
        "asks_for_metadata": abi.constant("Extension_Metadata"),
        "metadata": abi.offset("Metadata_Extension", "metadata"),
        "version_size": abi.offset("Metadata", "api_version", "struct_size"),
        "version_extension": abi.offset("Metadata", "api_version", "extension_start"),
        "version_numbers": abi.offset("Metadata", "api_version", "major_version"),
        "version_bytes": abi.size("Api_Version"),
        "version": abi.version[0] | abi.version[1] << 32,
        "traits": abi.offset("Metadata", "traits"),
        "context": abi.offset("CallFrame", "ctx"),
        "get_stream": abi.offset("Api", "Stream_Get"),
        "stream_size": abi.offset("Stream_Get_Args", "struct_size"),
        "stream_extension": abi.offset("Stream_Get_Args", "extension_start"),
        "stream_context": abi.offset("Stream_Get_Args", "ctx"),
        "stream": abi.offset("Stream_Get_Args", "stream"),
        "stream_bytes": abi.size("Stream_Get_Args"),
        "create_error": abi.offset("Api", "Error_Create"),
        "error_size": abi.offset("Error_Create_Args", "struct_size"),
        "error_extension": abi.offset("Error_Create_Args", "extension_start"),
        "error_message": abi.offset("Error_Create_Args", "message"),
        "error_code": abi.offset("Error_Create_Args", "errc"),
        "error_bytes": abi.size("Error_Create_Args"),
        "invalid_argument": abi.constant("Error_Code_INVALID_ARGUMENT"),
    }
