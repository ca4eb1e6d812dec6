"""A kernel's call, bound and flattened once, and the interceptors that may take it in place of its compiled code."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybrid.dispatch import keys, trees
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.capacities import interpreted
from hybrid.dispatch.complex_numbers import Splitter
from hybrid.dispatch.launcher import Launcher, listing, require_fit
from hybrid.dispatch.operation import Operation
from hybrid.dispatch.placement import PLAIN, HostCopies, Visitor, Wrap, destination, foreign_library, place, storage_of
from hybrid.dispatch.results import returned
from hybrid.dispatch.shortcuts import MISSED
from hybrid.dispatch.trees import CONTAINERS
from hybrid.errors import ShapeError
from hybrid.frontends.signature import Translation
from hybrid.runtime import LOADERS
from hybrid.runtime.arrays import Operand, overlap, plain_copy
from hybrid.runtime.cuda.array import DeviceArray, Storage
from hybrid.runtime.foreign import Library

_STORAGES = (np.ndarray, DeviceArray)
Learn = Callable[[Launcher, Sequence[Any], Sequence[Any]], None]


@dataclass(slots=True)
class Call:
    """Its translation says which leaves are read and written, and what is returned."""

    operation: Operation
    leaves: Sequence[Any]
    out: Sequence[Any] | None = None  # an array for each of the program's outputs
    complex_out: tuple[int, ...] = ()  # the numbers of those that the caller gave as complex arrays

    @property
    def given(self) -> tuple[Any, ...]:
        return (*self.leaves, *self.out) if self.out else tuple(self.leaves)

    def on(self, given: Sequence[Any]) -> Call:
        """The same call, with other values in place of those of `given`."""
        count = len(self.leaves)
        return Call(self.operation, given[:count], None if self.out is None else given[count:], self.complex_out)

    def dispatch(self) -> Any:
        """What the kernel returns."""
        interceptor = INTERCEPTOR.get()
        return self.run() if interceptor is None else interceptor.call(self)

    def repeat(self) -> Any:
        """What it returns, if a call like it has left a shortcut. Otherwise MISSED, and nothing has run."""
        shortcuts, given = self.operation.shortcuts, self.given
        shortcut = shortcuts.get(shortcuts.fingerprint(given))
        return MISSED if shortcut is None or not (self.out is None or self.out) else shortcut.run(given)

    def run(self) -> Any:
        if (result := self.repeat()) is not MISSED:
            return result
        for library in map(foreign_library, self.given):
            if library and library.framework:
                return LOADERS[library.framework]().run(self)
        return self.launch()

    def placed(self) -> list[Any]:
        """The leaves with each array as its memory, on the device where the call runs."""
        return place(self.leaves, self.operation.roaming)[0]

    def launch(self, learn: Learn | None = None) -> Any:
        """Runs the compiled code on the leaves' memory. `learn` is told of all, if a shortcut could come of it."""
        translation, outputs, wrap = self.outputs(learn)
        return returned(translation.returns, self.leaves, outputs, self.out, wrap)

    def outputs(self, learn: Learn | None = None) -> tuple[Translation, Sequence[Storage], Wrap | None]:
        """The same, but it gives the program's outputs as they are, and what would wrap them."""
        operation = self.operation
        arrays, wrap = place(self.leaves, operation.roaming)
        launcher = operation.launcher(arrays)
        written, copies_overlaps = launcher.translation.written, operation.settings.copies_overlaps
        is_repeatable = not (written and copies_overlaps and _copy_overlaps(arrays, written))
        if not is_repeatable:
            launcher = operation.launcher(arrays)
        out = None
        if self.out is not None:
            require_fit(launcher.translation.program, launcher.translation.returns, self.complex_out)
            out = [destination(leaf, launcher.device) for leaf in self.out]
        if written or out:
            for target in (*(self.leaves[at] for at in written), *(self.out or ())):
                if library := foreign_library(target):
                    library.note_write(target)
        # One of our own updates may write a number that lives on the host, such as a running total.
        visitors = [
            at for at in written if type(arrays[at]) is Visitor and (copies_overlaps or at in operation.roaming)
        ]
        for at in visitors:
            arrays[at] = arrays[at].copy()
        outputs = launcher.run(arrays, out)
        for at in visitors:
            storage_of(self.leaves[at])[...] = arrays[at].to_host()
        if is_repeatable:
            if learn:
                learn(launcher, arrays, out or ())
            else:
                operation.shortcuts.learn(launcher, arrays, out or (), self.given)
        return launcher.translation, outputs, wrap

    def interpret(self, translation: Translation | None = None) -> Any:
        """Runs the program as the frontend made it, in the IR's interpreter. By default every number is a constant."""
        from hybrid.transforms.passes.barriers.split import split_at_barriers  # a warm start loads no pass

        translation = translation or self.operation.translate(self.leaves, range(len(self.leaves)))
        with HostCopies() as copies:
            taken = (*translation.input_positions, *translation.scalar_positions)
            leaves = {position: copies(self.leaves[position]) for position in taken}
            outputs = interpreted(translation, split_at_barriers(translation.program), leaves)
        wrap = next((leaf.wrap for leaf in self.leaves if isinstance(leaf, Operand)), None)
        return returned(translation.returns, self.leaves, [*map(copies.result, outputs)], self.out, wrap)


def _copy_overlaps(arrays: list[Any], written: Sequence[int]) -> bool:
    """Replaces each array that overlaps a written one by a copy, and says whether there was any."""
    others = (at for at, array in enumerate(arrays) if isinstance(array, _STORAGES) and at not in written)
    overlapping = [at for at in others if any(overlap(arrays[at], arrays[target]) for target in written)]
    for at in overlapping:
        arrays[at] = plain_copy(arrays[at])
    return bool(overlapping)


@dataclass(frozen=True)
class PythonCall:
    """A call of plain Python, which gives one array of each type. No transformation can see into it."""

    name: str
    function: Callable[..., Sequence[Any] | None]
    treedef: trees.TreeDef
    leaves: Sequence[Any]
    types: Sequence[ArrayType]
    on_host: bool  # it takes and gives NumPy arrays, which are copied from any GPU and back

    def dispatch(self) -> list[Any]:
        if (interceptor := INTERCEPTOR.get()) is not None:
            return interceptor.call_python(self)
        arrays = self.run([leaf.storage() if isinstance(leaf, Operand) else leaf for leaf in self.leaves])
        wrap = next((leaf.wrap for leaf in self.leaves if isinstance(leaf, Operand)), None)
        return list(map(wrap, arrays)) if wrap else arrays

    def run(self, leaves: Sequence[Any]) -> list[Storage]:
        with HostCopies() as copies:
            results = self.function(*trees.unflatten(self.treedef, map(copies, leaves) if self.on_host else leaves))
        arrays = [
            each if isinstance(each, DeviceArray) else np.asarray(each) for each in map(storage_of, results or ())
        ]
        if (found := [ArrayType(array.shape, array.dtype) for array in arrays]) != list(self.types):
            problem = f"{self.name} gave {listing(found)}, but declares {listing(self.types)}"
            raise ShapeError(problem, remedy="Make the two agree.")
        given = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]  # a result is new in every mode
        arrays = [a.copy() if isinstance(a, np.ndarray) and any(overlap(a, b) for b in given) else a for a in arrays]
        return list(map(copies.result, arrays)) if self.on_host else arrays


def call_python(
    function: Callable[..., Any], inputs: Sequence[Any], types: Sequence[ArrayType], name: str, on_host: bool = True
) -> list[Any]:
    """`function(*inputs)`, with arrays in place of Tensors. In a graph it is never dropped, merged or reordered."""
    if (parts := Splitter().split(inputs)) is not inputs:
        function, inputs = partial(_on_joined, function), parts
    leaves, treedef = trees.flatten(tuple(inputs))
    return PythonCall(name, function, treedef, leaves, types, on_host).dispatch()


def _on_joined(function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*Splitter().joined(inputs))


class Interceptor:
    """Takes the calls that are made inside a `with` block on it. It passes its own on to the one that it began in."""

    hides_values = False  # Python cannot look at what its calls give
    library: Library | None = None  # of the arrays that its function was given, if it has borrowed another's

    def __init__(self) -> None:
        self.outer, self.is_open = INTERCEPTOR.get(), True
        self._entries: list[tuple[Token[Interceptor | None], Interceptor | None]] = []

    def __enter__(self) -> None:
        current = INTERCEPTOR.get()
        self._entries.append((INTERCEPTOR.set(self), self.outer))
        self.outer, self.is_open = self.outer if current is self else current, True
        ACTIVE.append(self)

    def __exit__(self, *_: object) -> None:
        ACTIVE.remove(self)
        token, self.outer = self._entries.pop()
        INTERCEPTOR.reset(token)
        self.is_open = bool(self._entries)

    def outside(self) -> _Intercepting:
        """A context in which calls go where they went before this began. Once it has ended, that changes nothing."""
        return _Intercepting(self.outer if self.is_open else INTERCEPTOR.get())

    def call(self, call: Call) -> Any:
        with self.outside():
            return call.dispatch()

    def call_python(self, call: PythonCall) -> list[Any]:
        with self.outside():
            return call.dispatch()

    def draw_key(self, generator: Any) -> Any:
        """An array of two uint32, for one call."""
        with self.outside():
            return draw_key(keys.meant(generator, self.library))

    def depend_on(self, is_current: Callable[[], bool]) -> None:
        """What is being recorded may be replayed only while this holds."""
        if self.outer:
            self.outer.depend_on(is_current)

    def stop_gradient(self, leaf: Any) -> Any:
        """A copy of an array."""
        return leaf.copy()

    def custom_gradient(self, rule: Any, inputs: Sequence[Any]) -> Any:
        """What the forward function of a `GradientRule` gives."""
        return rule.forward(*inputs)

    def note_read(self, tensor: Any) -> None:
        """Python is about to be given the memory of a Tensor that is no view."""

    def note_eager_read(self, tensor: Any) -> None:
        """The same, where no call is intercepted: under one of its own calls, or on another thread."""


class _Intercepting:
    __slots__ = ("_interceptor", "_token")

    def __init__(self, interceptor: Interceptor | None) -> None:
        self._interceptor = interceptor

    def __enter__(self) -> None:
        self._token = INTERCEPTOR.set(self._interceptor)

    def __exit__(self, *_: object) -> None:
        INTERCEPTOR.reset(self._token)


INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
ACTIVE: list[Interceptor] = []  # on any thread


def eagerly() -> _Intercepting:
    """A context in which no call is intercepted."""
    return _Intercepting(None)


def draw_key(generator: Any, leaves: Sequence[Any] = ()) -> Any:
    """For a call on these leaves. If they are a framework's, that has its own rules for random numbers."""
    if (interceptor := INTERCEPTOR.get()) is not None:
        return interceptor.draw_key(generator)
    for library in map(foreign_library, leaves):
        if library and library.framework:
            return LOADERS[library.framework]().draw_key(generator, leaves)
    return keys.drawn(generator)


def note_read(tensor: Operand) -> None:
    if (interceptor := INTERCEPTOR.get()) is not None:
        interceptor.note_read(tensor)
    else:
        for each in tuple(ACTIVE):
            each.note_eager_read(tensor)


# It takes the function, and then its arguments. A framework's module has `call`, `run` for a Call, and `draw_key`.
Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def compiling_handler() -> Handler | None:
    """Not None while `torch.compile` is reading the calling code, and not running it."""
    if "torch._dynamo" not in sys.modules or not sys.modules["torch"].compiler.is_dynamo_compiling():
        return None
    handler: Handler = LOADERS["dynamo"]().call
    return handler


def handler_for(args: Sequence[Any], kwargs: dict[str, Any]) -> Handler | None:
    """For a function that is made of kernels. None if the call is ours to run."""
    if "torch._dynamo" in sys.modules and (handler := compiling_handler()):
        return handler
    framework = _watcher((*args, *kwargs.values()) if kwargs else args)
    return LOADERS[framework]().call if framework else None


def _watcher(values: Iterable[Any]) -> str:
    for value in values:
        if isinstance(value, Operand) or type(value) in PLAIN:
            continue
        if isinstance(value, CONTAINERS):
            if framework := _watcher(value.values() if isinstance(value, dict) else value):
                return framework
        elif (library := foreign_library(value)) and not library.is_plain(value):
            if library.is_key(value) and INTERCEPTOR.get():
                continue  # a bridge gives the function its keys as they are
            return library.framework
    return ""
