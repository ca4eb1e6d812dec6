"""`hybrid.vjp` and `hybrid.grad`, and the run of a function on a tape that lies behind them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from hybrid.array import views
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer
from hybrid.dispatch import trees
from hybrid.dispatch.call import INTERCEPTOR, eagerly
from hybrid.dispatch.complex_numbers import (
    IN_PAIRS,
    Splitter,
    giving_pairs,
    is_complex,
    is_complex_array,
    on_pairs,
    to_pairs,
)
from hybrid.dispatch.kernel import Kernel, checked_target, taken_target
from hybrid.dispatch.placement import foreign_library, storage_of
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.tracing.grad import steps
from hybrid.tracing.grad.aliases import Aliases
from hybrid.tracing.grad.steps import Version, accumulate, converted, copied, filled, is_array, is_float, native
from hybrid.tracing.grad.tape import Number, Tape

if TYPE_CHECKING:
    from hybrid.explain.report import Report
    from hybrid.tracing.jit.jit import Jit

_Source = tuple[Any, list[Version], list[views.Step]]  # a leaf, whose gradient is this view of the versions' sum
_NATIVE, _NUMBERS = (np.ndarray, Tensor), (float, Number)
_CONSTANTS = (int, float, str, bytes, np.generic, np.dtype, type(None))


def vjp(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Gives `f(*args, **kwargs)` and its pullback, which may be called any number of times.

    `pullback(dout)` gives one gradient for each positional argument, nested as it is, with None for what is no float.
    """
    recording = Recording(f, args, kwargs, range(len(args)))
    out = recording.results()
    recording.protect()
    return out, Pullback(recording)


class Pullback:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __call__(self, dout: Any) -> tuple[Any, ...]:
        return self._recording.gradients(self._recording.cotangents(dout))

    def explain(self, *, target: str | None = None) -> Report:
        """Says what was done to the loops of each kernel's two passes, if every result has a cotangent."""
        return self._recording.explain(checked_target(target))


@overload
def grad(f: Jit, argnums: int | Sequence[int] = 0) -> Jit: ...  # type: ignore[overload-overlap]
@overload
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Gradient: ...
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The gradient of a function that gives one float: for one argument, or as a tuple for several."""
    if not callable(f):
        raise CompileError(f"grad needs a function, not a {type(f).__name__}", user_span(), "Pass one.")
    gradient = Gradient(f, checked_positions(argnums))
    jit = sys.modules.get("hybrid.tracing.jit.jit")  # it loads the planners, which a warm start does without
    return jit.Jit(gradient) if jit and isinstance(f, jit.Jit) else gradient


@dataclass(frozen=True, eq=False)
class Gradient:
    function: Callable[..., Any]
    argnums: int | tuple[int, ...]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording = Recording(self.function, args, kwargs, positions_among(self.argnums, args))
        recording.require_a_source()
        recording.require_one_number()
        return picked(recording.gradients(recording.ones(), is_last=True), self.argnums)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Runs the function forward, and says what was done to the loops of each kernel's two passes.

        The function may give any arrays, so this also shows one kernel's backward pass. `target` is as for a kernel.
        """
        target = taken_target(kwargs)
        recording = Recording(self.function, args, kwargs, positions_among(self.argnums, args))
        recording.require_a_source()
        return recording.explain(target)


def checked_positions(argnums: Any) -> int | tuple[int, ...]:
    is_several = isinstance(argnums, tuple | list | range)
    if not all(isinstance(each, int | np.integer) for each in (argnums if is_several else [argnums])):
        raise CompileError(f"{argnums!r} is not an argument's position", user_span(), "Give integers.")
    return tuple(map(int, argnums)) if is_several else int(argnums)


def positions_among(argnums: int | tuple[int, ...], args: Sequence[Any]) -> set[int]:
    positions = argnums if isinstance(argnums, tuple) else (argnums,)
    for position in positions:
        if not -len(args) <= position < len(args):
            problem = f"the gradient of argument {position} is wanted, but {len(args)} are given by position"
            raise CompileError(problem, user_span(), "Pass it by position. The first is 0.")
    return {position % len(args) for position in positions}


def picked(gradients: Sequence[Any], argnums: int | tuple[int, ...]) -> Any:
    return tuple(gradients[position] for position in argnums) if isinstance(argnums, tuple) else gradients[argnums]


class Recording:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        wanted: Collection[int],
        weights: Sequence[Tensor] = (),
    ) -> None:
        """Gradients are wanted for the arguments at some positions, and for Tensors that the function reaches."""
        if not callable(function):
            problem = f"a {type(function).__name__} is not a function, so it has no gradient"
            raise CompileError(problem, user_span(), "Pass the function first, and then its arguments.")
        if weights and any(weight.pairs is not None for weight in weights):
            raise CompileError("a weight is complex", user_span(), "Pass it as an argument, or use two real weights.")
        leaves, self._treedef = trees.flatten((*args, *weights))
        self._is_complex = any(map(is_complex, [*leaves, *trees.leaves_of(kwargs)] if kwargs else leaves))
        if self._is_complex:
            args = [_in_pairs(arg, n in wanted, isinstance(function, Kernel)) for n, arg in enumerate(args)]
            kwargs, (leaves, self._treedef) = Splitter().split(kwargs), trees.flatten((*args, *weights))
        tape = Tape(aliases := Aliases(function, [*leaves, *trees.leaves_of(kwargs)] if kwargs else leaves))
        at_risk = aliases.at_risk()
        self._sources: list[_Source] = []  # for each leaf of the arguments, and then for each weight
        self._first: Any = None  # the first array that is not NumPy's. The results are of its kind
        # A weight's gradient is the sum over its names: itself, and each argument that it is passed as.
        self._names = {id(weight.root): [tape.watch(weight.root, True)] for weight in weights if is_float(weight)}
        given = [trees.map_leaves(partial(self._stand_in, tape, n in wanted), arg) for n, arg in enumerate(args)]
        if kwargs:
            count, kwargs = len(self._sources), trees.map_leaves(partial(self._stand_in, tape, False), kwargs)
            del self._sources[count:]
        for weight in weights:
            self._sources.append((weight, self._names.get(id(weight.root), []), weight.steps()))
            self._first = weight if self._first is None else self._first
        tape.library = None if self._first is None else foreign_library(self._first)
        returned = _run_watching(
            tape, at_risk, partial(on_pairs if self._is_complex else giving_pairs, function), given, kwargs
        )
        if tape.is_read_elsewhere and aliases.reach.unguardable:
            problem = "another thread uses a weight, perhaps for the function that is being differentiated"
            raise CompileError(problem, user_span(), "Gradients follow one thread. Use the weight on this one.")
        self._returned, (self._leaves, self._nesting) = returned, trees.flatten(returned)
        self._results, self.steps = [_ending(tape, leaf) for leaf in self._leaves], tape.finish()

    def _stand_in(self, tape: Tape, is_wanted: bool, leaf: Any) -> Any:
        array, path = leaf, []
        if type(leaf) is not np.ndarray:
            if is_array(leaf):
                array, self._first = native(leaf), leaf if self._first is None else self._first
            elif is_wanted and isinstance(leaf, float | np.generic) and is_float(np.asarray(leaf)):
                array = np.asarray(leaf)
            if isinstance(leaf, Tensor) and id(leaf.root) in self._names:
                array, path = leaf.root, leaf.steps()
        if not isinstance(array, _NATIVE) or array.dtype.kind not in "biufV":
            self._sources.append((leaf, [], []))
            return leaf
        is_wanted, names = is_wanted and is_float(array), self._names.get(id(array))
        kind = Number if type(leaf) is not np.float64 and isinstance(leaf, _NUMBERS) else Tracer
        tracer: Any = tape.track(array, is_wanted or names is not None, kind)
        if leaf is not array and isinstance(leaf, np.generic):
            tracer.is_scalar = True
        self._sources.append((leaf, [tracer.value] if is_wanted else [], path))
        if names is not None:
            names.append(tracer.value)
        return reduce(tape.view, path, tracer) if path else tracer

    def results(self) -> Any:
        """What the function returned, as the kind of array that it was first given. The caller may change these."""
        leaves = list(self._leaves)
        for position, version in enumerate(self._results):
            leaf = leaves[position]
            if version and (version.is_active or isinstance(leaf, Tracer)):
                version.stored.is_exposed = True
                like = 0.0 if leaf.is_weak else np.float64() if leaf.is_scalar and self._first is None else self._first
                leaves[position] = _as_kind_of(like, version.stored.value)
                if isinstance(leaves[position], Tensor):
                    leaves[position].is_scalar |= leaf.is_scalar
        return leaves[0] if self._nesting is None else Splitter().joined(trees.unflatten(self._nesting, leaves))

    def protect(self) -> None:
        """Copies whatever the backward pass reads and the caller could change."""
        self.steps = steps.protect(self.steps, filter(None, self._results))

    def explain(self, target: str | None) -> Report:
        from hybrid.tracing.grad.explain import explain  # it loads the analyses, which a warm start does without

        return explain(self.steps, [end for end in self._results if end and end.is_active], target)

    def require_a_source(self) -> None:
        if not any(versions for _, versions, _ in self._sources):
            remedy = "Pass floats or float arrays, alone or in tuples, lists and dicts. For Parameters, use `ops.grad`."
            raise ShapeError("no argument whose gradient is wanted holds a float", user_span(), remedy)

    def require_one_number(self) -> None:
        (first, *others) = self._results or [None]
        value = first.stored.value if first else np.asarray(self._returned if not others else None)
        if others or value.size != 1 or not is_float(value):
            returned = Splitter().joined(self._returned)
            found = trees.map_leaves(lambda x: f"{x.dtype} {x.shape}" if is_array(x) else repr(x), returned)
            remedy = "Reduce it to one, as with `.sum()`, and `abs` or `.real` if it is complex. Or use `vjp`."
            raise ShapeError(f"`grad` needs a function that gives one float, not {found}", user_span(), remedy)

    def ones(self) -> list[Any]:
        values = (version.stored.value if version and version.is_active else None for version in self._results)
        return [None if v is None else filled(v, 1) if v.shape else np.ones((), v.dtype.name) for v in values]

    def cotangents(self, given: Any) -> list[Any]:
        """From one that is nested like the results, to one for each of their leaves. None stands for zeros."""
        return list(map(_fitted, _matched(given, self._returned), self._results))

    def gradients(self, cotangents: Sequence[Any], is_last: bool = False) -> tuple[Any, ...]:
        """For each argument, nested as it is, and then for each weight."""
        totals = steps.pull_back(self.steps if is_last else list(self.steps), self._results, cotangents)
        taken, gradients = set(map(id, cotangents)), []  # each gradient is an array of its own
        for leaf, versions, path in self._sources:
            total = None
            for version in versions:
                if (term := totals.get(version)) is not None:
                    total = term if total is None else accumulate(total, term)
            if versions:
                total = filled(versions[0].stored.value, 0) if total is None else total
                for step in path:
                    total = step.read(total)
                total = _as_kind_of(leaf, copied(total) if id(total) in taken else total)
                taken.update(map(id, map(totals.get, versions)))
            gradients.append(total)
        nested: tuple[Any, ...] = trees.unflatten(self._treedef, gradients)
        return Splitter().joined(nested) if self._is_complex else nested


def _in_pairs(arg: Any, is_wanted: bool, is_for_kernel: bool) -> Any:
    """A complex number is a constant, unless its gradient is wanted."""
    if is_wanted and any(type(leaf) is complex for leaf in trees.leaves_of(arg)):
        if not is_for_kernel:  # which is the only function that can take its two parts for a Python number
            remedy = "Pass `np.complex128(z)`, or leave it out of the arguments, as `lambda x: f(x, 1j)` does."
            raise CompileError("the gradient of one of Python's complex numbers is wanted", user_span(), remedy)
        arg = trees.map_leaves(lambda x: Splitter().operand(x) if type(x) is complex else x, arg)
    return Splitter().split(arg, is_complex if is_wanted else is_complex_array)


def _run_watching(
    tape: Tape, at_risk: Sequence[Any], function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """The function runs on copies of the arrays that are at risk, and may not change those through another name."""
    before = []
    for array in at_risk:
        if INTERCEPTOR.get() is None:
            tape.protect(array)
        if array.device == "cpu":
            before.append((array, _contents(array)))
    returned = tape.run(function, args, kwargs)
    for array, contents in before:
        if id(getattr(array, "root", array)) not in tape.changed and _contents(array) != contents:
            problem = "the function changes an argument or a weight through another name for its memory"
            raise CompileError(problem, user_span(), "Pass a copy of it, or change it after the function has returned.")
    return returned


def _contents(array: Any) -> bytes:
    with eagerly():
        return storage_of(array).tobytes()  # type: ignore[no-any-return]


def _ending(tape: Tape, result: Any) -> Version | None:
    if isinstance(result, _NATIVE) or is_array(result):
        return tape.version(result)
    if not isinstance(result, _CONSTANTS):  # it might hold a tensor, whose gradient would be lost
        remedy = "Return tensors and numbers, in tuples, lists and dicts."
        raise CompileError(f"a differentiated function returns a {type(result).__name__}", user_span(), remedy)
    return None


def _as_kind_of(like: Any, value: Any) -> Any:
    """Inside a graph or another tape, every array is a Tensor."""
    if type(value) is np.ndarray and (like is None or type(like) is np.ndarray) and INTERCEPTOR.get() is None:
        return value
    if INTERCEPTOR.get() is not None or isinstance(like, Tensor):
        return value if isinstance(value, Tensor) else Tensor(value)
    if library := foreign_library(like):
        return library(value.storage() if isinstance(value, Tensor) else value)
    array = np.asarray(value)
    return array[()] if isinstance(like, np.generic) else float(array) if isinstance(like, float) else array


def _matched(given: Any, results: Any) -> list[Any]:
    if not isinstance(results, trees.CONTAINERS):
        return [given]
    if given is None:
        return [None] * len(trees.leaves_of(results))
    if isinstance(results, IN_PAIRS):
        dtype = np.result_type(results.pairs.dtype, np.complex64)
        return [to_pairs(given if is_complex(given) else Tensor(given, dtype))]
    if isinstance(results, dict) and isinstance(given, dict) and given.keys() == results.keys():
        return [leaf for key in results for leaf in _matched(given[key], results[key])]
    if not isinstance(results, dict) and isinstance(given, tuple | list) and len(given) == len(results):
        return [leaf for pair in zip(given, results, strict=True) for leaf in _matched(*pair)]
    problem = f"the function gives {_nesting(results)}, but its cotangent is {_nesting(given)}"
    raise ShapeError(problem, user_span(), "Nest the cotangents as the results are nested. None stands for zeros.")


def _nesting(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict of {', '.join(map(repr, tree))}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else "one value"


def _fitted(cotangent: Any, version: Version | None) -> Any:
    # An array of zeros would make NaN of an infinite factor.
    if version is None or cotangent is None or not is_float(like := version.stored.value):
        return None
    if type(cotangent) is np.ndarray and (cotangent.shape, cotangent.dtype) == (like.shape, like.dtype):
        return cotangent if version.is_active else None
    if isinstance(cotangent, tuple | list) and len(cotangent) == 1 and is_array(cotangent[0]):
        cotangent = cotangent[0]
    if isinstance(cotangent, Number):
        cotangent = Tracer(cotangent.traced_by, cotangent.value, cotangent)
    array = native(cotangent) if is_array(cotangent) else np.asarray(cotangent)
    if array.shape != like.shape or array.dtype.kind not in "biufV":
        problem = f"a result has the shape {like.shape}, but its cotangent is {array.dtype} {array.shape}"
        raise ShapeError(problem, user_span(), "Give each result a cotangent of its own shape.")
    return converted(array, np.dtype(like.dtype.name)) if version.is_active else None
