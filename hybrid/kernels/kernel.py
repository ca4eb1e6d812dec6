"""`hybrid.kernel`, and the object that it makes."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from hybrid.errors import CompileError, DeviceError, HybridError, InternalError, ShapeError
from hybrid.frontends.script.emulate import as_plain_python
from hybrid.frontends.script.source import Source, read_source, source_from_text
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import NeedsValue, Result, Translation
from hybrid.ir.interpreter import evaluate
from hybrid.ir.printer import show
from hybrid.kernels import arguments
from hybrid.kernels.call import BoundCall
from hybrid.kernels.explain import explain
from hybrid.kernels.shapes import Arguments, ShapeHistory
from hybrid.runtime import cache, host, native
from hybrid.runtime.executable import Executable
from hybrid.tensor import Tensor

_MOST_CALLS = 4096  # sets of shapes remembered
_MOST_VARIANTS = 256


@dataclass(frozen=True)
class Compiled:
    """A kernel compiled for some arguments, as text. The text is for reading, and its form may change."""

    ir: str  # the scheduled loops
    source: str  # what numba was given


@dataclass(frozen=True)
class ResultType:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Kernel:
    """A function that is compiled for the shapes and dtypes that it is called with."""

    def __init__(self, fn_or_source: Callable[..., Any] | str, *, strict: bool = False) -> None:
        self.hybrid_source: Source
        if isinstance(fn_or_source, Kernel):
            self.hybrid_source = fn_or_source.hybrid_source
        else:
            self.hybrid_source = (
                source_from_text(fn_or_source) if isinstance(fn_or_source, str) else read_source(fn_or_source)
            )
        functools.update_wrapper(self, self.hybrid_source.function, updated=())
        self._strict = strict
        self._signature = inspect.signature(self.hybrid_source.function)
        self._span = self.hybrid_source.span(self.hybrid_source.tree)
        parameters = self._signature.parameters.values()
        plain = all(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        self._positional_count = len(parameters) if plain else -1
        self._by_value: frozenset[int] = frozenset()  # the scalar arguments that have decided a shape
        self._calls: dict[Hashable, BoundCall] = {}
        self._variants: dict[Hashable, tuple[Translation, Executable]] = {}
        self._history = ShapeHistory()

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        try:
            if out is not None and "out" in self._signature.parameters:
                kwargs["out"], out = out, None
            call, leaves, wrap = self._find(args, kwargs)
            return call.run(leaves, out, wrap)
        except InternalError:
            raise
        except (HybridError, ArithmeticError, AssertionError, IndexError, UnboundLocalError) as error:
            raise error.with_traceback(None) from None  # the message has the user's line; our frames would bury it

    def interpret(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the function itself as plain Python, so that `print` and `pdb` work."""
        bound = self._bind(args, kwargs)
        has_tensors = arguments.holds_tensor(list(bound.arguments.values()))
        bound.arguments = {name: _map_leaves(_unwrapped, value) for name, value in bound.arguments.items()}
        with np.errstate(all="ignore"):
            result = as_plain_python(self.hybrid_source)(*bound.args, **bound.kwargs)
        return _map_leaves(lambda leaf: leaf if leaf is None else Tensor(leaf), result) if has_tensors else result

    def compile(self, *args: Any, target: str = "cpu", **kwargs: Any) -> Compiled:
        """Compiles for these arguments, without running."""
        if target != "cpu":
            raise DeviceError(f"there is no target {target!r}", remedy='Use target="cpu".')
        build = self._find(args, kwargs)[0].executable.build
        return Compiled(show(build.scheduled), build.module.source)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """Says what was done to each loop for these arguments, and why any stayed serial."""
        build = self._find(args, kwargs)[0].executable.build
        with native.COMPILER_LOCK:
            return explain(build)

    def result_types(self, *args: Any, compiled: bool = False) -> ResultType | tuple[ResultType, ...]:
        """What a call would return. For a call that is about to be made, asking the `compiled` code is quicker."""
        leaves = arguments.flatten(args)
        if compiled:
            call = self._find(args, {})[0]
            translation, shapes = call.translation, call.extents.output_shapes
        else:
            named = self._bind(args, {}).arguments
            described = arguments.describe(named, range(len(arguments.flatten(list(named.values())))), self._span)
            translation = translate(self.hybrid_source, described, self._strict)
            shapes = tuple(tuple(evaluate(n, {}) for n in output.shape) for output in translation.program.outputs)

        def type_of(result: Result) -> ResultType:
            if result.kind == "argument":
                return ResultType(leaves[result.index].shape, leaves[result.index].dtype)
            return ResultType(shapes[result.index], translation.program.outputs[result.index].dtype.numpy)

        returns = translation.returns
        return type_of(returns) if isinstance(returns, Result) else tuple(map(type_of, returns or ()))

    def __repr__(self) -> str:
        return f"<hybrid kernel {self.hybrid_source.tree.name}{self._signature}>"

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        name = self.hybrid_source.tree.name
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._signature.parameters.values()):
            raise CompileError("`**` parameters are not supported in a kernel", self._span, "Name each parameter.")
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            remedy = f"Call it as {name}({', '.join(self._signature.parameters)})."
            raise CompileError(f"wrong arguments for {name}: {error}", self._span, remedy) from None
        bound.apply_defaults()
        return bound

    def _find(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[BoundCall, Sequence[Any], type[Tensor] | None]:
        values = (
            args
            if len(args) == self._positional_count and not kwargs
            else [*self._bind(args, kwargs).arguments.values()]
        )
        leaves, nesting, wrap = values, None, None
        for value in values:
            if isinstance(value, _CONTAINERS):
                leaves, nesting = arguments.flatten(values), arguments.nesting(values)
                wrap = Tensor if arguments.holds_tensor(values) else None
                break
        call = self._calls.get(self._key(leaves, nesting))
        if call is None or not call.is_current():
            with native.COMPILER_LOCK:
                call = self._prepare(dict(zip(self._signature.parameters, values, strict=True)), leaves)
                _make_room(self._calls, _MOST_CALLS)
                self._calls[self._key(leaves, nesting)] = call
        return call, leaves, wrap

    def _key(self, leaves: Sequence[Any], nesting: Hashable) -> Hashable:
        by_value = self._by_value
        return nesting, *[arguments.leaf_key(leaf, position in by_value) for position, leaf in enumerate(leaves)]

    def _prepare(self, named: dict[str, Any], leaves: Sequence[Any]) -> BoundCall:
        while True:
            exact = arguments.describe(named, self._by_value, self._span)
            general, sizes = self._history.generalise(exact)
            try:
                if sizes and (call := self._general_call(general, sizes, leaves)):
                    return call
                translation, executable = self._variant(exact)
                return BoundCall(translation, executable, executable.extents(), leaves)
            except NeedsValue as need:
                self._by_value |= need.positions

    def _general_call(self, general: Arguments, sizes: Sequence[int], leaves: Sequence[Any]) -> BoundCall | None:
        """None where the kernel needs exact shapes, to compile or to say what is wrong with them."""
        try:
            translation, executable = self._variant(general)
            return BoundCall(translation, executable, executable.extents(sizes), leaves)
        except (CompileError, ShapeError):
            return None

    def _variant(self, described: Arguments) -> tuple[Translation, Executable]:
        key = tuple(described.items())
        if key not in self._variants or not self._variants[key][0].is_current():
            translation = translate(self.hybrid_source, described, self._strict)
            build = cache.find_or_build(translation.program, host.machine())
            _make_room(self._variants, _MOST_VARIANTS)
            for message, span in build.warnings:
                warnings.warn_explicit(message, RuntimeWarning, span.file, span.line)
            self._variants[key] = translation, Executable(build)
        return self._variants[key]


_CONTAINERS = (tuple, list, Tensor)


def _make_room(entries: dict[Hashable, Any], most: int) -> None:
    if len(entries) >= most:
        del entries[next(iter(entries))]


def _unwrapped(leaf: Any) -> Any:
    return leaf.asnumpy() if isinstance(leaf, Tensor) else leaf


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    return tuple(_map_leaves(change, item) for item in value) if isinstance(value, tuple | list) else change(value)


@overload
def kernel(fn_or_source: Callable[..., Any] | str, *, strict: bool = False) -> Kernel: ...
@overload
def kernel(*, strict: bool = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(fn_or_source: Callable[..., Any] | str | None = None, *, strict: bool = False) -> Any:
    """Makes a Kernel from a function or its source. With `strict=True` it rounds exactly as plain Python does."""
    return functools.partial(Kernel, strict=strict) if fn_or_source is None else Kernel(fn_or_source, strict=strict)


script = kernel  # TVM's name
