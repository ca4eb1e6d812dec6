"""`lower` and `build` with TVM's signatures, and the modules that they give: functions by name."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import pickle
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hybrid.compat.function import Function, Signature
from hybrid.compat.ndarray import is_gpu, opened
from hybrid.errors import CompileError, HybridError, user_span
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.frontends.te.schedule import Schedule, create_schedule
from hybrid.frontends.te.tensor import Operation, Tensor
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.node import Stmt
from hybrid.frontends.tir.stmt import PrimFunc
from hybrid.frontends.tir.translate import translate
from hybrid.frontends.tir.view import view
from hybrid.ir import nodes as ir
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import substitute
from hybrid.planning.targets import Target
from hybrid.runtime import native
from hybrid.runtime.cuda.device import DEFAULT_STREAM, Device
from hybrid.runtime.profiling import wall_seconds

T = TypeVar("T")
_Forms = dict[str, Callable[[Any], str]]  # how a build gives each form of source


class IRModule:
    """What `lower` gives: functions by name, as TVM's nodes.

    A lowered function is shown through a view, which is made when it is first asked for. Building needs none.
    """

    def __init__(self, functions: Mapping[str, PrimFunc | Lowered] | None = None) -> None:
        self._entries: dict[str, PrimFunc | Lowered] = {}
        self._views: dict[Lowered, PrimFunc] = {}
        for name, function in (functions or {}).items():
            self[name] = function

    @staticmethod
    def from_expr(expr: PrimFunc) -> IRModule:
        attrs = expr.attrs if isinstance(expr, PrimFunc) else None
        return IRModule({(attrs or {}).get("global_symbol", "main"): expr})

    @property
    def functions(self) -> dict[str, PrimFunc]:
        return {name: self[name] for name in self._entries}

    @property
    def name(self) -> str:
        """That of the first function. In TVM 0.6, `lower` gives the function itself."""
        return next(iter(self._entries))

    @property
    def body(self) -> Stmt:
        return self[self.name].body

    def __getitem__(self, name: str) -> PrimFunc:
        entry = _function_named(name, self._entries)
        if isinstance(entry, PrimFunc):
            return entry
        if entry not in self._views:
            self._views[entry] = view(entry)
        return self._views[entry]

    def __setitem__(self, name: str, function: PrimFunc | Lowered) -> None:
        if not isinstance(function, PrimFunc | Lowered):
            raise CompileError(f"a module holds PrimFuncs, and `{name}` is a {type(function).__name__}")
        self._entries[name] = function

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def update(self, other: IRModule | Mapping[str, PrimFunc]) -> None:
        for name, function in (other._entries if isinstance(other, IRModule) else other).items():
            self[name] = function

    def get_global_vars(self) -> list[str]:
        return list(self._entries)

    def lowered(self) -> dict[str, Lowered]:
        return {
            name: entry if isinstance(entry, Lowered) else translate(name, entry.arguments, entry.body)
            for name, entry in self._entries.items()
        }

    def astext(self, *_: Any, **__: Any) -> str:
        return "\n\n".join(f"@{name} = {function}" for name, function in self.functions.items())

    __repr__ = script = astext


def lower(
    inp: Any,
    args: Sequence[Any] | None = None,
    name: str = "main",
    binds: Mapping[Any, Buffer] | None = None,
    simple_mode: bool = False,
) -> IRModule:
    """The loops of a schedule, for `args`: its tensors, buffers and scalars, in the order that a call gives them.

    Tensors or operations in place of a schedule are left to the planner. Inputs that `args` leaves out come after it.
    `simple_mode` changes nothing.
    """
    if isinstance(inp, Schedule) and args is not None:
        given = {*args, *(binds or {})}
        args = [*args, *(tensor for tensor in inp.inputs() if tensor not in given)]
    return _lower(inp, args, name, binds)


def _lower(inp: Any, args: Sequence[Any] | None, name: str, binds: Mapping[Any, Buffer] | None) -> IRModule:
    if isinstance(inp, IRModule):
        return inp
    if isinstance(inp, PrimFunc):
        return IRModule({name: inp})
    if not isinstance(inp, Schedule):
        outputs = inp if isinstance(inp, list | tuple) else [inp]
        if not (outputs and all(isinstance(output, Tensor | Operation) for output in outputs)):
            remedy = "Give a schedule, a PrimFunc or an IRModule."
            raise CompileError(f"cannot lower a {type(inp).__name__}", user_span(), remedy)
        inp = create_schedule(outputs)
    if args is None:
        remedy = "List the input and output tensors, in the order that a call gives them."
        raise CompileError("a schedule needs the arguments of its function", user_span(), remedy)
    return IRModule({name: lower_schedule(inp, args, name, binds)})


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str = "default_function",
    binds: Mapping[Any, Buffer] | None = None,
) -> Module:
    """Compiles what `lower` takes or gives, a list of its modules, or a dictionary from targets to those."""
    if is_gpu(target_host):
        raise CompileError(f"{target_host} cannot be the host's target", user_span(), 'Use "llvm".')
    on_gpu = is_gpu(args if isinstance(args, str) else target)
    signatures: dict[str, Signature] = {}
    for module, is_for_gpu in _modules(inputs, args, name, binds, on_gpu):
        for function, lowered in module.lowered().items():
            if function in signatures:
                remedy = "Give each its own `name` when you lower it."
                raise CompileError(f"two functions are called `{function}`", user_span(), remedy)
            signatures[function] = _signature(function, lowered, is_for_gpu)
    if not signatures:
        raise CompileError("there is no function to build", user_span())
    return Module(list(signatures.values()))


def _modules(
    inputs: Any, args: Any, name: str, binds: Mapping[Any, Buffer] | None, on_gpu: bool
) -> Iterator[tuple[IRModule, bool]]:
    if isinstance(inputs, Mapping):
        for target, group in inputs.items():
            yield from _modules(group, args, name, binds, is_gpu(target))
    elif isinstance(inputs, list | tuple) and all(isinstance(each, IRModule | PrimFunc) for each in inputs):
        for each in inputs:
            yield from _modules(each, args, name, binds, on_gpu)
    else:
        yield _lower(inputs, args, name, binds), on_gpu


def _signature(name: str, lowered: Lowered, on_gpu: bool) -> Signature:
    parameters = [lowered.buffers[p] if isinstance(p, Buffer) else lowered.variables[p] for p in lowered.params]
    # An array is passed by the address of its first element, so an offset that is left open is 0.
    offsets = [param.elem_offset for param in lowered.params if isinstance(param, Buffer)]
    zeros = {
        scalar: ir.Const(0, scalar.dtype)
        for var, scalar in lowered.variables.items()
        if scalar in lowered.program.scalars and scalar not in parameters and any(var is each for each in offsets)
    }
    scalars = tuple(scalar for scalar in lowered.program.scalars if scalar not in zeros)
    program = replace(lowered.program, body=substitute(lowered.program.body, zeros), scalars=scalars)
    return Signature(name, program, parameters, on_gpu)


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


def _function_named(name: str, functions: Mapping[str, T]) -> T:
    if name not in functions:
        remedy = f"It has {', '.join(functions) or 'none'}."
        raise MissingFunctionError(f"the module has no function `{name}`", remedy=remedy)
    return functions[name]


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
    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = {function.signature.name: function for function in functions}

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


class Module(_Code):
    type_key = "llvm"

    def __init__(self, signatures: Sequence[Signature], machine: Target | None = None) -> None:
        super().__init__([Function(signature, machine) for signature in signatures])
        self.entry_name = signatures[0].name
        self.entry_func = self._functions[self.entry_name]
        on_gpu = [function for function in self._functions.values() if function.signature.on_gpu]
        self.imported_modules = [DeviceModule(on_gpu)] if on_gpu else []

    def __call__(self, *args: Any) -> None:
        self.entry_func(*args)

    def get_function(self, name: str, query_imports: bool = False) -> Function:
        return _function_named(name, self._functions)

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
        signatures = (function.signature for function in self._functions.values())
        payload = pickle.dumps([(each.name, each.program, each.parameters, each.on_gpu) for each in signatures])
        Path(file_name).write_bytes(_header() + b"\n" + hashlib.sha256(payload).digest() + payload)

    def __repr__(self) -> str:
        return f"Module({', '.join(self._functions)})"


def _header() -> bytes:
    """A pickle means the same only to nodes with the same fields, so those are part of the version."""
    classes = [each for _, each in sorted(vars(ir).items()) if dataclasses.is_dataclass(each)]
    fields = [[field.name for field in dataclasses.fields(each)] for each in classes]
    return _MAGIC + f"{_FORMAT}.{hashlib.sha256(repr(fields).encode()).hexdigest()[:8]}".encode()


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Module:
    """Compiles what `export_library` wrote, for this machine. Like any library, the file must be one that you trust."""
    # A line that names the format, a digest, and the pickled programs. With no machine code, it loads anywhere.
    header, _, rest = (path := Path(path)).read_bytes().partition(b"\n")
    digest, payload = rest[:_DIGEST_BYTES], rest[_DIGEST_BYTES:]
    remedy = "Build the module again, and write it with export_library."
    if not header.startswith(_MAGIC):
        raise HybridError(f"{path} was not written by hybrid's export_library", remedy=remedy)
    if header != _header():
        raise HybridError(f"{path} was written by a version of hybrid with another format", remedy=remedy)
    if digest != hashlib.sha256(payload).digest():
        raise HybridError(f"{path} is damaged", remedy=remedy)
    return Module([Signature(*parts) for parts in pickle.loads(payload)])
