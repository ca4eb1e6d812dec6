"""The compiled variants of one function, and finding or making the one that a call needs."""

import ast
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from hybrid.dispatch import arguments
from hybrid.dispatch.call import BoundCall
from hybrid.dispatch.shapes import Arguments, ShapeHistory
from hybrid.dispatch.size_classes import SizeClasses
from hybrid.driver import tuned
from hybrid.driver.loading import Runnable, load, warn_about
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import NeedsValue, Translation
from hybrid.runtime import native
from hybrid.runtime.cuda.array import first_device
from hybrid.runtime.cuda.device import Device

T = TypeVar("T")

_MOST_CALLS = 4096  # sets of shapes remembered
MOST_VARIANTS = 256


class Variants:
    def __init__(self, source: Source, parameters: Sequence[str], strict: bool) -> None:
        self._source, self._parameters, self._strict = source, parameters, strict
        # For each way of nesting the arguments, the scalars among them that have decided a shape.
        self._by_value: dict[Hashable, frozenset[int]] = {}
        self._calls: dict[Hashable, BoundCall] = {}
        self._compiled: dict[Hashable, tuple[Translation, Runnable]] = {}
        self._exact: dict[Hashable, Translation] = {}
        self._classes: dict[Hashable, SizeClasses] = {}
        self._history = ShapeHistory()

    def share_history(self) -> None:
        """Counts the shapes that other copies of the function have met. That changes only what is compiled."""
        self._history = _shared_history(ast.dump(self._source.tree))

    def find(self, values: Sequence[Any], leaves: Sequence[Any], nesting: Hashable) -> BoundCall:
        """`values` has one item for each parameter."""
        call = self._calls.get(self._key(leaves, nesting))
        if call is None or not call.is_current():
            with native.COMPILER_LOCK:
                call = self._bind(values, leaves, nesting)
                remember(self._calls, self._key(leaves, nesting), call, _MOST_CALLS)
        return call

    def translate_exactly(
        self, values: Sequence[Any], by_value: frozenset[int], leaves: Sequence[Any] | None = None
    ) -> Translation:
        """For these very shapes, and for dense arrays unless `leaves` gives their memory. Nothing is compiled."""
        fixed = by_value | {*self._fixed(*arguments.taken_apart(values))}
        while True:
            key = by_value, tuple(self._describe(values, fixed, leaves).items())
            known = self._exact.get(key)
            if known and known.is_current():
                return known
            try:
                translation = self._as_if_new(self._translate, values, leaves, fixed, by_value)
            except NeedsValue as need:
                fixed |= need.positions
            else:
                with native.COMPILER_LOCK:
                    remember(self._exact, key, translation, MOST_VARIANTS)
                return translation

    def _as_if_new(
        self,
        use: Callable[[Arguments], T],
        values: Sequence[Any],
        leaves: Sequence[Any] | None,
        fixed: frozenset[int],
        by_value: frozenset[int] = frozenset(),
    ) -> T:
        """Of the `fixed` numbers, which some call has needed, only those that this call needs become constants."""
        while True:
            try:
                return use(self._describe(values, by_value, leaves))
            except NeedsValue as need:
                if not need.positions <= fixed:
                    raise
                by_value |= need.positions

    def _fixed(self, leaves: Sequence[Any], nesting: Hashable) -> Collection[int]:
        """The positions of the numbers that are compiled in."""
        return self._by_value.get(nesting, ())

    def _translate(self, described: Arguments) -> Translation:
        return translate(self._source, described, self._strict)

    def _run_frontend(self, described: Arguments) -> Translation:
        """The function's own program, even where another is derived from it."""
        return self._translate(described)

    def _key(self, leaves: Sequence[Any], nesting: Hashable) -> Hashable:
        by_value = self._fixed(leaves, nesting)
        return nesting, *[arguments.leaf_key(leaf, position in by_value) for position, leaf in enumerate(leaves)]

    def _describe(self, values: Sequence[Any], by_value: Collection[int], leaves: Sequence[Any] | None) -> Arguments:
        named = dict(zip(self._parameters, values, strict=True))
        return arguments.describe(named, by_value, self._source.span(self._source.tree), leaves)

    def _bind(self, values: Sequence[Any], leaves: Sequence[Any], nesting: Hashable) -> BoundCall:
        device = first_device(leaves)
        while True:
            by_value = self._by_value.get(nesting, frozenset())
            general, sizes = self._history.generalise(self._describe(values, by_value, leaves))
            exactly = partial(self._as_if_new, values=values, leaves=leaves, fixed=by_value)
            try:
                classes = self._size_classes(general) if sizes and not self._is_tuned(leaves) else None
                if classes and classes.serves(sizes, partial(exactly, self._run_frontend)):
                    with suppress(CompileError, ShapeError):  # exact shapes may compile, or will say what is wrong
                        translation, executable = self._compile(general, device)
                        return BoundCall(translation, executable, executable.extents(sizes), leaves)
                translation, executable = exactly(partial(self._compile, device=device))
                return BoundCall(translation, executable, executable.extents(), leaves)
            except NeedsValue as need:
                self._by_value[nesting] = by_value | need.positions

    def _is_tuned(self, leaves: Sequence[Any]) -> bool:
        return tuned.has_shapes(self._source.tree, leaves)

    def _size_classes(self, general: Arguments) -> SizeClasses | None:
        """None where the kernel needs exact shapes, to compile or to say what is wrong with them."""
        classes = self._classes.get(key := tuple(general.items()))
        if classes is None or not classes.general.is_current():
            try:
                classes = SizeClasses(self._run_frontend(general))
            except (CompileError, ShapeError):
                return None
            remember(self._classes, key, classes, MOST_VARIANTS)
        return classes

    def _compile(self, described: Arguments, device: Device | None) -> tuple[Translation, Runnable]:
        key = device, *described.items()
        if key not in self._compiled or not self._compiled[key][0].is_current():
            translation = self._translate(described)
            remember(self._compiled, key, (translation, self._build(translation, device)), MOST_VARIANTS)
        return self._compiled[key]

    def _build(self, translation: Translation, device: Device | None) -> Runnable:
        executable = load(translation.program, device)
        warn_about(executable.build)
        return executable


@lru_cache(maxsize=MOST_VARIANTS)
def _shared_history(_: str) -> ShapeHistory:
    return ShapeHistory()


def remember(entries: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    if len(entries) >= most:
        del entries[next(iter(entries))]
    entries[key] = value
