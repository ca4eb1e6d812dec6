"""What `build` gives: compiled functions by name, the first of which is the entry."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import pickle
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hybrid.compat.modules.function import Function, Signature
from hybrid.compat.modules.ndarray import opened
from hybrid.errors import HybridError
from hybrid.ir import nodes
from hybrid.ir.printer import show
from hybrid.planning.targets import Machine
from hybrid.runtime import native
from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device
from hybrid.runtime.profiling import wall_seconds

_Forms = dict[str, Callable[[Any], str]]  # how a build gives each form of source
_ANY_SOURCES: _Forms = {"py": lambda build: build.module.source, "ir": lambda build: show(build.scheduled)}
_GPU_SOURCES: _Forms = _ANY_SOURCES | {"ptx": lambda build: build.ptx}
_CPU_SOURCES: _Forms = _ANY_SOURCES | {
    "ll": lambda build: native.llvm_ir(build.module.functions),
    "asm": lambda build: native.assembly(build.module.functions),
    "s": lambda build: native.assembly(build.module.functions),
}

_MAGIC = b"hybrid module "
_FORMAT = 1
_DIGEST_BYTES = 32


class MissingFunctionError(HybridError, AttributeError, KeyError):
    """A module has no function of that name. TVM raises an AttributeError."""


class BenchmarkResult:
    """Seconds for one call. Each of `results` is the mean of one repeat."""

    def __init__(self, results: Sequence[float]) -> None:
        self.results = tuple(results)
        self.mean, self.median = statistics.fmean(results), statistics.median(results)
        self.min, self.max, self.std = min(results), max(results), statistics.pstdev(results)

    def __repr__(self) -> str:
        return f"BenchmarkResult({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


def measure(
    call: Callable[[], object], number: int, repeat: int, least_seconds: float, gpu: Device | None = None
) -> BenchmarkResult:
    """After one call that is not timed. `number` grows until a repeat takes `least_seconds`."""

    def calls() -> None:
        for _ in range(number):
            call()

    call()
    results: list[float] = []
    while len(results) < repeat:
        seconds = gpu.seconds(calls, DEFAULT_STREAM) if gpu else wall_seconds(calls)
        if seconds >= least_seconds:
            results.append(seconds / number)
        else:
            number = math.ceil(number * min(100, 1.2 * least_seconds / max(seconds, 1e-9)))
    return BenchmarkResult(results)


class _Code:
    _functions: dict[str, Function]

    def get_source(self, fmt: str = "") -> str:
        """The generated source, or with "ir" the scheduled program. The CPU has "ll" and "asm" too, and a GPU "ptx"."""
        texts = []
        for function in self._functions.values():
            forms = _GPU_SOURCES if function.signature.on_gpu else _CPU_SOURCES
            if (fmt or "py") not in forms:
                raise HybridError(f"{fmt!r} is not a form of source", remedy=f"Use one of {', '.join(forms)}.")
            texts.append(forms[fmt or "py"](function.build))
        return "\n\n".join(texts)

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """Writes the source that `fmt` or the name's suffix asks for."""
        path, forms = Path(file_name), _CPU_SOURCES | _GPU_SOURCES
        form = fmt or path.suffix.removeprefix(".")
        if form not in forms:
            remedy = f"Save one of {', '.join(forms)}, or use export_library for a file that load_module reads."
            raise HybridError(f"saving a module as {form!r} is unsupported", remedy=remedy)
        path.write_text(self.get_source(form))


class DeviceModule(_Code):
    """The part of a module that runs on a GPU, to look at."""

    type_key = "cuda"

    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = {function.signature.name: function for function in functions}


class Module(_Code):
    type_key = "llvm"

    def __init__(self, signatures: Sequence[Signature], machine: Machine | None = None) -> None:
        self._functions = {signature.name: Function(signature, machine) for signature in signatures}
        self.entry_name = signatures[0].name
        self.entry_func = self._functions[self.entry_name]
        on_gpu = [function for function in self._functions.values() if function.signature.on_gpu]
        self.imported_modules = [DeviceModule(on_gpu)] if on_gpu else []

    def __call__(self, *args: Any) -> None:
        self.entry_func(*args)

    def get_function(self, name: str, query_imports: bool = False) -> Function:
        if name not in self._functions:
            remedy = f"It has {', '.join(self._functions)}."
            raise MissingFunctionError(f"the module has no function `{name}`", remedy=remedy)
        return self._functions[name]

    __getitem__ = get_function

    def time_evaluator(
        self,
        func_name: str,
        dev: Any = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        f_preproc: str = "",
        *,
        ctx: Any = None,
    ) -> Callable[..., BenchmarkResult]:
        """Gives a function that times `repeat` rounds of `number` calls with its arguments."""
        gpu = opened(dev or ctx)
        if min(number, repeat) < 1:
            raise HybridError(f"cannot time {repeat} rounds of {number} calls", remedy="Give at least 1 of each.")
        if f_preproc:
            raise HybridError("time_evaluator does not support `f_preproc`", remedy="Leave it out.")
        function = self[func_name]
        return lambda *args: measure(partial(function, *args), number, repeat, min_repeat_ms / 1000, gpu)

    def export_library(self, file_name: str | os.PathLike[str], fcompile: Any = None, **options: Any) -> None:
        """Writes a file for `load_module`. Whatever its suffix, it is not a library that other programs can link."""
        if fcompile or options:
            raise HybridError("export_library does not support compilers or their options", remedy="Give only a name.")
        _write(Path(file_name), [function.signature for function in self._functions.values()])

    def __repr__(self) -> str:
        return f"Module({', '.join(self._functions)})"


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Module:
    """Compiles what `export_library` wrote, for this machine. Like any library, the file must be one that you trust."""
    return Module(_read(Path(path)))


def _header() -> bytes:
    """A pickle means the same only to nodes with the same fields, so those are part of the version."""
    classes = [each for _, each in sorted(vars(nodes).items()) if dataclasses.is_dataclass(each)]
    fields = [[field.name for field in dataclasses.fields(each)] for each in classes]
    return _MAGIC + f"{_FORMAT}.{hashlib.sha256(repr(fields).encode()).hexdigest()[:8]}".encode()


def _write(path: Path, signatures: Sequence[Signature]) -> None:
    """A line that names the format, a digest, and the pickled programs. With no machine code, it loads anywhere."""
    payload = pickle.dumps([(each.name, each.program, each.parameters, each.on_gpu) for each in signatures])
    path.write_bytes(_header() + b"\n" + hashlib.sha256(payload).digest() + payload)


def _read(path: Path) -> list[Signature]:
    header, _, rest = path.read_bytes().partition(b"\n")
    digest, payload = rest[:_DIGEST_BYTES], rest[_DIGEST_BYTES:]
    remedy = "Build the module again, and write it with export_library."
    if not header.startswith(_MAGIC):
        raise HybridError(f"{path} was not written by hybrid's export_library", remedy=remedy)
    if header != _header():
        raise HybridError(f"{path} was written by a version of hybrid with another format", remedy=remedy)
    if digest != hashlib.sha256(payload).digest():
        raise HybridError(f"{path} is damaged", remedy=remedy)
    return [Signature(*parts) for parts in pickle.loads(payload)]
