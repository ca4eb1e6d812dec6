"""`hybrid.kernel`, and the object that it makes."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from hybrid.dispatch import arguments, frameworks, pickling
from hybrid.dispatch.dispatch import Dispatcher, Found
from hybrid.dispatch.parts import pass_on_writes, prepare_writes, sources_of
from hybrid.dispatch.placement import storage_of
from hybrid.dispatch.shortcuts import MISSED
from hybrid.driver import cache
from hybrid.driver.loading import AnyBuild, build_for_gpu
from hybrid.errors import CompileError, DeviceError
from hybrid.frontends.classify import Kind, checked_kind, kind_of
from hybrid.frontends.script.source import Source, read_source, source_from_text
from hybrid.frontends.signature import Result, Translation
from hybrid.ir.interpreter import evaluate
from hybrid.ir.printer import show
from hybrid.runtime import host, native
from hybrid.runtime.builds import Build
from hybrid.runtime.cuda.array import first_device
from hybrid.runtime.foreign import Library, Watched

if TYPE_CHECKING:
    from hybrid.explain.report import Report

# While a graph is being traced, this is given each call of a kernel, as (kernel, args, kwargs, out), to record.
RECORDER: ContextVar[Callable[..., Any] | None] = ContextVar("recorder", default=None)


@dataclass(frozen=True)
class Compiled:
    """A kernel compiled for some arguments, as text. The text is for reading, and its form may change."""

    ir: str  # the scheduled loops
    source: str  # what numba was given
    _build: AnyBuild = field(repr=False, compare=False)

    @property
    def ptx(self) -> str:
        """It needs the cuda extra, but no GPU."""
        if isinstance(self._build, Build):
            raise DeviceError("code for the CPU has no PTX", remedy='Compile with target="cuda".')
        return self._build.ptx


class Kernel:
    """A function that is compiled for the shapes and dtypes that it is called with.

    The attributes that start with `hybrid_` are how a frontend inlines a call of it. They are not public.
    """

    __module__ = "hybrid"  # the name that pickles store, which must not move
    _is_unpickled = False

    def __init__(
        self, fn_or_source: Callable[..., Any] | str, *, strict: bool = False, func_type: str | None = None
    ) -> None:
        self.hybrid_owner: object = None
        if isinstance(fn_or_source, Kernel):
            self.hybrid_owner, source = fn_or_source.hybrid_owner, fn_or_source.hybrid_source
            func_type = func_type or fn_or_source._declared_kind
        elif inspect.ismethod(fn_or_source):
            self.hybrid_owner, source = fn_or_source.__self__, read_source(fn_or_source.__func__)
        else:
            source = source_from_text(fn_or_source) if isinstance(fn_or_source, str) else read_source(fn_or_source)
        self._start(source, strict, func_type)

    def _start(self, source: Source, strict: bool, func_type: str | None = None) -> None:
        self.hybrid_source, self.hybrid_strict = source, strict
        functools.update_wrapper(self, source.function, updated=())
        self._signature = inspect.signature(source.function, follow_wrapped=False)
        self._declared_kind: Kind | None = None if func_type is None else checked_kind(func_type)
        self._dispatchers: dict[type, Dispatcher] = {}  # by the owner's class, whose methods may decide the kind
        self._derived_dispatchers: dict[Hashable, dict[type, Dispatcher]] = {}  # those of the kernels made from it
        self._derived_translations: dict[Hashable, Translation] = {}  # what the frontend has given any of those

    @property
    def func_type(self) -> Kind:
        """Which of the three kinds of function it is."""
        owner = () if self.hybrid_owner is None else (self.hybrid_owner,)
        return self._declared_kind or kind_of(self.hybrid_source, owner)

    @property
    def __globals__(self) -> dict[str, Any]:
        """TVM's decorator gives a function, and programs look at this."""
        return self.hybrid_source.function.__globals__

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is not None and "out" in self._signature.parameters:
            kwargs["out"], out = out, None
        if handler := frameworks.compiling_handler():
            return handler(self, args, kwargs if out is None else kwargs | {"out": out})
        dispatcher = self._dispatchers.get(type(self.hybrid_owner))
        if dispatcher and RECORDER.get() is None:
            returned = dispatcher.shortcuts.run(args, kwargs, out)
            if returned is not MISSED:
                return returned
        return self._call_the_long_way(args, kwargs, out)

    def _call_the_long_way(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        if arguments.are_symbolic(args, kwargs, self.hybrid_source):
            if out is not None:
                raise CompileError("`out=` cannot be used with te tensors", remedy="Use the tensor that is returned.")
            return self._dispatcher().declare(self.hybrid_owner, args, kwargs)
        if (record := RECORDER.get()) is not None:
            return record(self, args, kwargs, out)
        try:
            call, leaves, wrap = self._find(args, kwargs)
            outs = [] if out is None else arguments.leaves_of([out])
            given = leaves_for(self, args, kwargs) if wrap and (call.written_positions or call.returns_argument) else ()
            written = [given[at] for at in call.written_positions] if given else []
            targets = written + outs
            if targets and isinstance(wrap, Library):
                wrap.note_writes(targets)
        except Watched as watched:
            handler = frameworks.handler_of(watched.framework)
        else:
            if has_parts := targets and any(map(sources_of, targets)):
                prepare_writes(call.translation.program.name, given or leaves_for(self, args, kwargs), written, outs)
            returned = call.run(leaves, out, wrap, given)
            if has_parts:
                pass_on_writes(targets)
            if wrap is None and self.hybrid_owner is None:
                self._dispatcher().shortcuts.learn(call, leaves, args, kwargs, out)
            return returned
        return handler(self, args, kwargs if out is None else kwargs | {"out": out})

    def interpret(self, *args: Any, **kwargs: Any) -> Any:
        """Runs a hybrid function itself as plain Python, so that `print` and `pdb` work. Other kinds run as IR."""
        return self._dispatcher().interpret(self.hybrid_owner, args, kwargs)

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> Compiled:
        """Compiles for these arguments, without running: for "cpu", for "cuda", or for where a call would run."""
        build = self._build(args, kwargs, target)[0]
        return Compiled(show(build.scheduled), build.module.source, build)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """Says what was done to each loop for these arguments, and why any stayed serial.

        It takes `target` as `compile` does, unless the function has a parameter of that name.
        """
        from hybrid.dispatch.explain import explain  # it loads the analyses, which a warm start does without

        target = None if "target" in self._signature.parameters else kwargs.pop("target", None)
        with native.COMPILER_LOCK:
            return explain(self.hybrid_source, *self._build(args, kwargs, target), leaves_for(self, args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Kernel:
        """In a class, a kernel whose first parameter is `self` is a method. Any other stays a plain function."""
        if instance is None or self.hybrid_owner is not None or next(iter(self._signature.parameters), "") != "self":
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), hybrid_owner=instance, hybrid_unbound=self)
        return bound

    def __getstate__(self) -> dict[str, Any]:
        settings = {"strict": self.hybrid_strict, "owner": self.hybrid_owner, "func_type": self._declared_kind}
        return pickling.to_data(self.hybrid_source) | settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(pickling.from_data(state), state["strict"], state.get("func_type"))
        self.hybrid_owner, self._is_unpickled = state["owner"], True

    def __repr__(self) -> str:
        return f"<hybrid kernel {self.hybrid_source.tree.name}{self._signature}>"

    def _dispatcher(self) -> Dispatcher:
        """The kind is settled on first use, when the helpers below the function have been defined."""
        dispatcher = self._dispatchers.get(type(self.hybrid_owner))
        if dispatcher is None:
            dispatcher = self._dispatchers[type(self.hybrid_owner)] = self._new_dispatcher()
        return dispatcher

    def _new_dispatcher(self) -> Dispatcher:
        kind, make = self.func_type, Dispatcher
        if kind != "hybrid":
            from hybrid.dispatch.tracing import TracingDispatcher  # a hybrid function never loads te

            make = TracingDispatcher
        dispatcher = make(self.hybrid_source, kind, self.hybrid_strict, self.hybrid_owner is not None)
        if self._is_unpickled:  # it may serve one task, and so never meet a second shape itself
            dispatcher.share_history()
        return dispatcher

    def _find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Found:
        dispatcher = self._dispatcher()
        try:
            return dispatcher.find(self.hybrid_owner, args, kwargs)
        except Exception:
            if self.func_type == dispatcher.kind:
                raise
        self._dispatchers.pop(type(self.hybrid_owner), None)  # a helper has been rewritten in another kind
        return self._dispatcher().find(self.hybrid_owner, args, kwargs)

    def _build(
        self, args: Sequence[Any], kwargs: dict[str, Any], target: str | None
    ) -> tuple[AnyBuild, Translation, Sequence[int]]:
        """With the values of the sizes that it leaves to run time."""
        if target not in (None, "cpu", "cuda"):
            raise DeviceError(f"there is no target {target!r}", remedy='Use target="cpu" or target="cuda".')
        if target == "cuda" and not first_device(map(storage_of, arguments.leaves_of([*args, *kwargs.values()]))):
            translation = self._dispatcher().translate_in_place(self.hybrid_owner, args, kwargs)
            return build_for_gpu(translation.program), translation, ()
        call = self._find(args, kwargs)[0]
        if target == "cpu" and call.device:
            return cache.find_or_build(call.translation.program, host.machine()), call.translation, call.extents.sizes
        return call.executable.build, call.translation, call.extents.sizes


@overload
def kernel(fn_or_source: Callable[..., Any] | str, *, strict: bool = False, func_type: str | None = None) -> Kernel: ...
@overload
def kernel(*, strict: bool = False, func_type: str | None = None) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    fn_or_source: Callable[..., Any] | str | None = None, *, strict: bool = False, func_type: str | None = None
) -> Any:
    """Makes a Kernel from a function of any kind, or its source. With `strict=True` it rounds as plain Python does."""
    make = functools.partial(Kernel, strict=strict, func_type=func_type)
    return make if fn_or_source is None else make(fn_or_source)


script = kernel  # TVM's name


def with_attributes(
    kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any], attributes: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A call's arguments, with a primitive's attributes among them as the function's kind expects."""
    return kernel._dispatcher().convention.with_attributes(args, kwargs, attributes) if attributes else (args, kwargs)


def translation_for(
    kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any], by_value: Callable[[Any], bool] = lambda _: False
) -> tuple[Translation, list[Any]]:
    """The program for a call's exact shapes, and the arguments' leaves, which its positions count. Nothing is compiled.

    Arrays and Tensors are taken to be dense, and need no data. A number is left to run time unless `by_value` holds
    for it, the program's structure depends on it, or the function is traced.
    """
    return kernel._dispatcher().translate(kernel.hybrid_owner, args, kwargs, by_value)


def find_call(kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found:
    """The compiled code for a call, ready to run on the arguments' own memory."""
    return kernel._find(args, dict(kwargs))


def forget_code(kernel: Kernel) -> None:
    """Makes the next calls look in the cache again."""
    kernel._dispatchers.clear()


def compiled_translation(kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Translation:
    """That of the code which the call would run. It serves many shapes, so it is seldom made anew."""
    return kernel._find(args, dict(kwargs))[0].translation


def is_traced(kernel: Kernel) -> bool:
    """Whether its function is run on placeholders. Unlike `func_type`, this classifies it only once."""
    return kernel._dispatcher().kind != "hybrid"


def leaves_for(kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What a translation's positions count."""
    return arguments.leaves_of(kernel._dispatcher().values(kernel.hybrid_owner, args, kwargs))


@dataclass(frozen=True)
class ResultType:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def result_types(
    kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, *, compiled: bool = False
) -> ResultType | tuple[ResultType, ...]:
    """What a call would return. For a call that is about to be made, asking the `compiled` code is quicker."""
    leaves: Sequence[Any]
    if compiled:
        call, leaves, _ = kernel._find(args, dict(kwargs or {}))
        translation, shapes = call.translation, call.extents.output_shapes
    else:
        translation, leaves = translation_for(kernel, args, kwargs or {})
        shapes = tuple(tuple(evaluate(n, {}) for n in output.shape) for output in translation.program.outputs)

    def type_of(result: Result) -> ResultType:
        if result.kind == "argument":
            return ResultType(leaves[result.index].shape, leaves[result.index].dtype.newbyteorder("="))
        return ResultType(shapes[result.index], translation.program.outputs[result.index].dtype.numpy)

    returns = translation.returns
    return type_of(returns) if isinstance(returns, Result) else tuple(map(type_of, returns or ()))


class LibraryKernel(Kernel):
    """One function serves many operators, and profiles and reports should say which of them ran."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(function)
        tree = copy.copy(self.hybrid_source.tree)
        tree.name = name
        self._start(replace(self.hybrid_source, tree=tree), strict=False, func_type="hybrid")
