"""A function with one nesting of its arguments: what a flat call runs. It keeps the function's specialisations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from hybrid.dispatch import keys, trees
from hybrid.dispatch.arguments import ArrayType, describe, leaf_key
from hybrid.dispatch.capacities import Capacities, GrowingLauncher, Typical, fixed_capacities, planned_for
from hybrid.dispatch.launcher import Launcher, unreadable_inputs
from hybrid.dispatch.results import unknown_length
from hybrid.dispatch.shapes import Described, ShapeHistory, SizeClasses
from hybrid.dispatch.shortcuts import Shortcuts
from hybrid.driver import cache
from hybrid.driver.cache import Runnable, load, warn_about
from hybrid.errors import CompileError, HybridError, ShapeError
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import (
    Argument,
    ComplexArray,
    NeedsImplicit,
    NeedsValue,
    RandomKey,
    Result,
    Returns,
    Translation,
    results_in,
)
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import touched, variables
from hybrid.runtime import native
from hybrid.runtime.arrays import real_view
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.cuda.array import first_device
from hybrid.runtime.cuda.device import Device

MOST_SPECIALISATIONS = 256
_MOST_LAUNCHERS = 4096
_MOST_IMPLICIT = 128
T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """What all the operations of one kernel have alike."""

    source: Source
    parameters: tuple[str, ...]
    strict: bool
    copies_overlaps: bool  # an operand that overlaps a written one is copied first, as by NumPy's ufuncs
    shares_history: bool  # with other copies of the function, which changes only what is compiled
    implicit: tuple[Hashable, ...] = ()  # the frontend's key for each argument that follows those of the parameters


@dataclass(frozen=True)
class Implicit:
    """The arrays and generators that a function reaches by itself, by the frontend's key for each."""

    values: dict[Hashable, Any]
    is_current: Callable[[], bool]


class Incomplete(HybridError):
    """A call lacks implicit arguments. A user sees this only where the call was recorded, and cannot be made anew."""

    def __init__(self, operation: Operation, implicit: Implicit) -> None:
        problem = f"a kernel captures other arrays or generators than when {operation.name} was traced"
        super().__init__(problem, remedy="Trace it again, as after `torch.compiler.reset()` or `jax.clear_caches()`.")
        self.operation, self.implicit = operation, implicit


@dataclass(frozen=True)
class Derived(Translation):
    """Its program writes no input, and it returns every output as an array."""

    leaf_count: int = 0
    updated: tuple[int, ...] = ()  # the positions of the arguments that the function writes, whose new values come last
    function_returns: Returns = None
    residuals: int = 0  # its last outputs, which are for its backward pass
    whole: Derived | None = field(default=None, compare=False, repr=False)  # with the inputs that it does not read

    @property
    def function_results(self) -> tuple[Result, ...]:
        return tuple(results_in(self.function_returns))

    @cached_property
    def keeping(self) -> dict[tuple[int, ...], Operation | None]:
        """For each set of wanted gradients, the operation that also gives residuals, if any are worth it."""
        return {}


class Derivation:
    """One step from a program to another, such as its backward pass. It is plain data, which can be hashed.

    Any arrays that it adds follow the call's other leaves, and are dense. They are never described: their shapes
    follow from the others, and are checked.
    """

    def translated(self, translate: Callable[[Described], Translation], described: Described) -> Translation:
        """Has the steps before this one translate the arguments, as they should see them."""
        return translate(described)

    def derive(self, derived: Derived) -> Derived:
        """Its program has an input for every array of the call, in order."""
        raise NotImplementedError


class Specialisation:
    """The program for one description of the arguments, and its code on each device."""

    def __init__(self, whole: Translation) -> None:
        self.whole = whole
        self.capacities: Capacities = {}  # those that last sufficed
        self._executables: dict[tuple[Device | None, Typical], Runnable] = {}

    @cached_property
    def translation(self) -> Translation:
        """A derived program takes only the arrays that it reads, so that no others need be kept for it."""
        whole = self.whole
        if not isinstance(whole, Derived):
            return whole
        used = touched(whole.program.body)
        inputs = {b: at for b, at in zip(whole.program.inputs, whole.input_positions, strict=True) if b in used}
        program = replace(whole.program, inputs=(*inputs,))
        return replace(whole, program=program, input_positions=(*inputs.values(),), whole=whole)

    @cached_property
    def size_classes(self) -> SizeClasses:
        return SizeClasses(self.whole)

    def executable(self, device: Device | None, typical: Typical = ()) -> Runnable:
        if (key := (device, typical)) not in self._executables:
            with native.COMPILER_LOCK:
                executable = load(planned_for(self.translation.program, typical), device)
            warn_about(executable.build)
            self._executables[key] = executable
        return self._executables[key]


class Operation:
    """It compares by identity. That of a traced function is a subclass."""

    is_traced = False

    def __init__(
        self, settings: Settings, treedef: trees.TreeDef, origin: tuple[Operation, Derivation] | None = None
    ) -> None:
        self.settings, self.treedef, self.origin = settings, treedef, origin
        self.name: str = settings.source.tree.name
        self.shortcuts = Shortcuts()
        counts = map(trees.leaf_count, treedef[2] if treedef else ())
        names = (*settings.parameters, *["captured"] * len(settings.implicit))
        self._names = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
        # The positions of the arrays that go to the call's device, since its caller does not have them.
        self.roaming = frozenset(_roaming(treedef, len(settings.parameters)))
        self._by_value = frozenset[int]()  # the positions of the numbers that some call has needed as constants
        # In place of a specialisation there may be what the frontend needs: some numbers' values, or more leaves.
        self._specialisations = BoundedCache[Hashable, Specialisation | frozenset[int] | Implicit](MOST_SPECIALISATIONS)
        self._lacking = BoundedCache[Hashable, Implicit](_MOST_LAUNCHERS)  # in place of a launcher
        self._variants = BoundedCache[Hashable, Operation](MOST_SPECIALISATIONS)
        self._launchers = BoundedCache[Hashable, Launcher](_MOST_LAUNCHERS)
        self._derived: dict[Hashable, Operation] = {}
        self.derivations: tuple[Derivation, ...] = (*origin[0].derivations, origin[1]) if origin else ()
        shared = settings.shares_history and (ast.dump(settings.source.tree), treedef, self.derivations)
        self._history = _shared_history(shared) if shared else ShapeHistory()

    def then(self, kind: Callable[..., Derivation], *settings: Hashable) -> Operation:
        """The operation that a derivation with these settings makes of this one."""
        if (derived := self._derived.get(key := (kind, settings))) is None:
            origin = self, kind(*settings)
            derived = self._derived.setdefault(key, type(self)(self.settings, self.treedef, origin))
        return derived

    def with_arguments(self, treedef: trees.TreeDef, implicit: tuple[Hashable, ...]) -> Operation:
        """The same function's operation for another nesting, which has these further implicit arguments."""
        if (variant := self._variants.get(key := (treedef, implicit))) is None:
            settings = replace(self.settings, implicit=(*self.settings.implicit, *implicit))
            variant = self._variants.setdefault(key, Operation(settings, treedef))
        return variant

    def translate(self, leaves: Sequence[Any], by_value: Collection[int] = (), in_place: bool = False) -> Translation:
        """For these very shapes, and for dense arrays unless `in_place`. Nothing is compiled, and no array needs data.

        A number is left to run time unless its position is in `by_value`, or the program's structure depends on it.
        """
        with native.COMPILER_LOCK:
            translation = self._exactly(self._specialise, leaves, frozenset(by_value), in_place).translation
        if self.origin and not translation.program.sizes:  # or else the arguments stand for many shapes
            _require_inputs(translation, (), leaves)
        return translation

    def launcher(self, leaves: Sequence[Any]) -> Launcher:
        """The compiled code for leaves that have each array as its memory, all on one device."""
        launcher = self._launchers.get(key := self._key(leaves))
        if launcher is not None and launcher.translation.is_current():
            return launcher
        if (implicit := self._lacking.get(key)) and implicit.is_current():
            raise Incomplete(self, implicit)
        with native.COMPILER_LOCK:
            try:
                launcher = self._new_launcher(leaves)
            except Incomplete as lack:
                if lack.operation is self:
                    self._lacking[self._key(leaves)] = lack.implicit
                raise
            self._launchers[self._key(leaves)] = launcher  # by now the key may have more values in it
        return launcher

    def translation_for(self, leaves: Sequence[Any]) -> Translation:
        """What `launcher` would compile."""
        with native.COMPILER_LOCK:
            return self._chosen(leaves, lambda specialisation, _: specialisation.translation)

    def _new_launcher(self, leaves: Sequence[Any]) -> Launcher:
        return self._chosen(leaves, lambda specialisation, sizes: self._launcher_of(specialisation, sizes, leaves))

    def _chosen(self, leaves: Sequence[Any], use: Callable[[Specialisation, Sequence[int]], T]) -> T:
        try:
            while True:
                general, sizes = self._history.generalise(self._describe(leaves, by_value := self._by_value))
                if sizes and not self._is_tuned(leaves) and self._serves(general, sizes, leaves):
                    with suppress(CompileError, ShapeError):  # exact shapes may compile, or will say what is wrong
                        return use(self._specialise(general), sizes)
                exact = self._exactly(self._specialise, leaves, frozenset(), in_place=True)
                if self._by_value == by_value:  # or else the history has to be told of this call again
                    return use(exact, ())
        except (CompileError, ShapeError) as error:
            raise error.with_traceback(None) from None  # the message has the user's line; our frames would bury it

    def _serves(self, general: Described, sizes: Sequence[int], leaves: Sequence[Any]) -> bool:
        """False where the kernel needs exact shapes, to compile or to say what is wrong with them."""
        by_value = self._by_value
        try:
            classes = self._of_function(general).size_classes
        except (CompileError, ShapeError, NeedsValue):
            return False
        served = classes.serves(sizes, lambda: self._exactly(self._of_function, leaves, frozenset(), True).whole)
        return served and self._by_value == by_value

    def _exactly(
        self,
        find: Callable[[Described], Specialisation],
        leaves: Sequence[Any],
        by_value: frozenset[int],
        in_place: bool,
    ) -> Specialisation:
        """As on a new kernel, only the numbers that this call needs become constants."""
        while True:
            try:
                return find(self._describe(leaves, by_value, in_place))
            except NeedsValue as need:
                by_value |= need.positions
                if in_place:
                    self._by_value |= need.positions

    def _specialise(self, described: Described) -> Specialisation:
        known = self._specialisations.get(described)
        if isinstance(known, frozenset):
            raise NeedsValue(set(known))
        if isinstance(known, Implicit):
            if known.is_current():
                raise Incomplete(self, known)
            self._forget_implicit()
        if not isinstance(known, Specialisation) or not known.whole.is_current():
            try:
                known = self._specialisations[described] = Specialisation(self._translate(described))
            except NeedsValue as need:
                self._specialisations[described] = frozenset(need.positions)
                raise
            except Incomplete as lack:
                if lack.operation is self:
                    self._specialisations[described] = lack.implicit
                raise
        return known

    def _forget_implicit(self) -> None:
        """Lets go of arrays that the function no longer reaches."""
        for key, known in [*self._specialisations.items()]:
            if isinstance(known, Implicit) and not known.is_current():
                del self._specialisations[key]
        self._lacking.clear()
        self._variants.clear()

    def _translate(self, described: Described) -> Translation:
        if self.origin is None:
            return self._run_frontend(described)
        parent, derivation = self.origin
        before = derivation.translated(lambda each: parent._specialise(each).whole, described)
        if not isinstance(before, Derived):
            parts = {each.name: getattr(before, each.name) for each in fields(Translation)}
            before = Derived(**parts, leaf_count=len(described))
        after = derivation.derive(before)
        return replace(after, returns=tuple(Result("output", number) for number in range(len(after.program.outputs))))

    def _of_function(self, described: Described) -> Specialisation:
        """The function's own, even where another program is derived from it."""
        if self.origin is None:
            return self._specialise(described)
        parent, derivation = self.origin
        found: list[Specialisation] = []

        def noted(arguments: Described) -> Translation:
            found.append(parent._of_function(arguments))
            return found[0].whole

        derivation.translated(noted, described)
        return found[0]

    def _arguments(self, described: Described) -> tuple[dict[str, Argument], dict[Hashable, Argument]]:
        """Those of the parameters, and the implicit ones."""
        nested = iter(trees.unflatten(self.treedef, described, plain=True))
        named = dict(zip(self.settings.parameters, nested, strict=False))
        return named, dict(zip(self.settings.implicit, nested, strict=True))

    def _run_frontend(self, described: Described) -> Translation:
        """If there are implicit arguments that this operation lacks, it finds them all before it says so."""
        source, (arguments, implicit) = self.settings.source, self._arguments(described)
        lacking: dict[Hashable, Any] = {}
        while True:
            try:
                translation = translate(source, arguments, self.settings.strict, implicit=implicit)
                break
            except NeedsImplicit as need:
                implicit[need.key] = self._describe_implicit(need.value, len(described) + len(lacking))
                lacking[need.key] = need.value
            if len(implicit) > _MOST_IMPLICIT:
                problem = (
                    f"the kernel captures over {_MOST_IMPLICIT} arrays, or one that is made anew whenever it is read"
                )
                raise source.error(source.tree, problem, "Pass them as arguments, or stack them in one array.")
        if lacking:
            raise Incomplete(self, Implicit(lacking, translation.is_current))
        return translation

    def _describe_implicit(self, value: Any, position: int) -> Argument:
        def described(array: Any) -> Argument:
            return describe(array, position, False, True, "captured", self._span)

        if not isinstance(value, np.ndarray):
            return keys.key_for(value, described(keys.blank()))
        return ComplexArray(described(real_view(value))) if value.dtype.kind == "c" else described(value)

    def _launcher_of(self, specialisation: Specialisation, sizes: Sequence[int], leaves: Sequence[Any]) -> Launcher:
        return self._bound(specialisation.translation, specialisation, sizes, leaves)

    def _bound(self, translation: Translation, code: Specialisation, sizes: Sequence[int], leaves: Any) -> Launcher:
        fixed = fixed_capacities(code.whole, sizes, leaves) if translation.capacities else {}
        if self.origin:
            _require_inputs(
                translation, (*sizes, *(fixed.get(var.name, 0) for var in translation.capacity_vars)), leaves
            )
        device = first_device(leaves)
        settings = sizes, device, unreadable_inputs(translation, leaves)
        if translation.capacities:
            return GrowingLauncher(translation, partial(code.executable, device), *settings, fixed, code.capacities)
        return Launcher(translation, code.executable(device), *settings)

    def _key(self, leaves: Sequence[Any]) -> Hashable:
        by_value = self._by_value
        return tuple([leaf_key(leaf, position in by_value) for position, leaf in enumerate(leaves)])

    def _describe(self, leaves: Sequence[Any], by_value: Collection[int], in_place: bool = True) -> Described:
        span = self._span
        named = enumerate(zip(leaves, self._names, strict=False))
        return tuple([describe(leaf, at, at in by_value, in_place, name, span) for at, (leaf, name) in named])

    @cached_property
    def _span(self) -> Any:
        return self.settings.source.span(self.settings.source.tree)

    def _is_tuned(self, leaves: Sequence[Any]) -> bool:
        return cache.is_tuned_for(self.settings.source.tree, leaves)

    def __repr__(self) -> str:
        return " of ".join([*(type(step).__name__ for step in self.derivations[:0:-1]), self.name])


@lru_cache(maxsize=MOST_SPECIALISATIONS)
def _shared_history(_: Hashable) -> ShapeHistory:
    return ShapeHistory()


def _roaming(treedef: trees.TreeDef, parameters: int) -> Iterator[int]:
    def marks(node: trees.TreeDef, roams: bool) -> list[bool]:
        if node is None:
            return [roams]
        return [mark for child in node[2] for mark in marks(child, roams or issubclass(node[0], RandomKey))]

    each = (
        mark for number, node in enumerate(treedef[2] if treedef else ()) for mark in marks(node, number >= parameters)
    )
    return (position for position, roams in enumerate(each) if roams)


def has_known_shapes(translation: Translation) -> bool:
    """Whether its results' shapes follow from those of its arguments."""
    if any(result.is_trimmed for result in translation.function_results):
        return False
    capacities = set(translation.capacity_vars)
    return not (capacities and any(capacities & variables(output.shape) for output in translation.program.outputs))


def require_known_shapes(translation: Translation, needed_by: str) -> None:
    if not has_known_shapes(translation):
        raise unknown_length(translation.program.name, translation.program.span, needed_by)


def output_types(translation: Translation) -> tuple[ArrayType, ...]:
    """Of a translation for exact shapes. A capacity has its typical value."""
    outputs, values = translation.program.outputs, {var.name: typical for var, typical in translation.program.sizes}
    return tuple(ArrayType(tuple(evaluate(n, values) for n in output.shape), output.dtype.numpy) for output in outputs)


def _require_inputs(translation: Translation, sizes: Sequence[int], leaves: Sequence[Any]) -> None:
    program = translation.program
    values = {var.name: size for (var, _), size in zip(program.sizes, sizes, strict=True)}
    for buffer, position in zip(program.inputs, translation.input_positions, strict=True):
        wanted, leaf = ArrayType(tuple(evaluate(n, values) for n in buffer.shape), buffer.dtype.numpy), leaves[position]
        found = ArrayType.of(leaf) if hasattr(leaf, "shape") and not isinstance(leaf, np.generic) else repr(leaf)
        if found != wanted:
            problem = f"{program.name} needs an array of {wanted} for `{buffer.name}`, but is given {found}"
            raise ShapeError(problem, program.span, "Give it the shape and dtype of the result that it belongs to.")
