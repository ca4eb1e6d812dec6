"""Generated functions become object code, and object code becomes addresses. Loading needs no numba."""

import gc
import mmap
import os
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding

from hybrid.codegen.function import Function
from hybrid.errors import InternalError
from hybrid.runtime import interrupts
from hybrid.runtime.host import target

_ROOM_TO_COMPILE, _ROOM_TO_LOAD = 128 << 20, 4 << 20

# Held for the whole of a compilation: neither isl nor LLVM's context may be used from two threads at once.
COMPILER_LOCK = threading.RLock()
os.register_at_fork(
    before=COMPILER_LOCK.acquire, after_in_parent=COMPILER_LOCK.release, after_in_child=COMPILER_LOCK.release
)


@contextmanager
def compiling() -> Iterator[None]:
    with collector_paused():
        _require_room(_ROOM_TO_COMPILE)
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """Holds the lock, and rests the garbage collector, which would search the compiler's objects again and again."""
    with COMPILER_LOCK:
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_collecting:
                gc.enable()


def _require_room(size: int) -> None:
    """LLVM and isl abort the process when memory runs out, so a cap that is nearly reached must be found first."""
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
    except OSError:
        raise MemoryError(f"compiling or loading a kernel needs {size >> 20} MiB of free memory") from None


def _new_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    host = target()
    relocation = "static" if host.triple.startswith("x86") else "default"
    return binding.Target.from_triple(host.triple).create_target_machine(
        host.cpu, host.feature_flags, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


_target_machine = cache(_new_target_machine)


def _symbol(number: int) -> str:
    return f"hybrid_{number}"


def _lowered(function: Function, number: int) -> str:
    with interrupts.deferred():  # numba makes LLVM objects of its own as it lowers
        from hybrid.runtime import numba_bridge  # slow to import, and not needed for code that is already compiled

        with blamed_on(function):
            return numba_bridge.lower(function, _symbol(number))


@contextmanager
def blamed_on(function: Function) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise miscompiled(function, str(error)) from None


def miscompiled(function: Function, details: str) -> InternalError:
    problem = f"the code generated for {function.name} did not compile: {textwrap.shorten(details, 600)}"
    return InternalError(problem, remedy="This is a bug in hybrid. Please report it with the kernel.")


@contextmanager
def _linked(functions: Sequence[Function]) -> Iterator[Any]:
    """A context of its own takes LLVM's types and constants away with it. The module must be closed first."""
    texts = [_lowered(function, number) for number, function in enumerate(functions)]
    with interrupts.deferred(), binding.create_context() as context, binding.parse_assembly("", context) as module:
        module.triple = target().triple
        for function, text in zip(functions, texts, strict=True):
            with blamed_on(function):
                module.link_in(binding.parse_assembly(text, context))
        yield module


def _few_passes() -> Any:
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_sccp_pass()
    return passes


@contextmanager
def _optimised(functions: Sequence[Function], lightly: bool = False) -> Iterator[Any]:
    with compiling(), _linked(functions) as module:
        module.verify()
        module.data_layout = str(_target_machine().target_data)
        # The planner has already chosen the vector axes.
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
        with binding.create_pass_builder(_target_machine(), tuning) as builder:
            passes = _few_passes() if lightly else builder.getModulePassManager()
            passes.run(module, builder)
            # llvmlite's `close` finds an empty `_dispose` first, and so leaks 60 KB each time.
            binding.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
        yield module


@contextmanager
def _selects_kept() -> Iterator[None]:
    """x86's back end turns a select that a loop waits for into a branch, which data makes unpredictable.

    The option is the whole process's, so it is put back for LLVM's other users.
    """
    if not target().triple.startswith("x86"):
        yield
        return
    try:
        binding.set_option("hybrid", "-x86-cmov-converter=false")
        yield
    finally:
        binding.set_option("hybrid", "-x86-cmov-converter=true")


def object_code(functions: Sequence[Function], lightly: bool = False) -> bytes:
    """`lightly` suits the runtime's own functions, which are atomic accesses and calls that no pass can improve."""
    with _optimised(functions, lightly) as module, _selects_kept():
        return bytes(_target_machine().emit_object(module))


def llvm_ir(functions: Sequence[Function]) -> str:
    with _optimised(functions) as module:
        return str(module)


def assembly(functions: Sequence[Function]) -> str:
    with _optimised(functions) as module, _selects_kept():
        return str(_target_machine().emit_assembly(module))


class Library:
    """Loaded object code. Its addresses are good for as long as it lives."""

    def __init__(self, code: bytes, count: int) -> None:
        with COMPILER_LOCK, interrupts.deferred():
            _require_room(_ROOM_TO_LOAD)
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_target_machine())
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.addresses: list[int] = [self._engine.get_function_address(_symbol(number)) for number in range(count)]
