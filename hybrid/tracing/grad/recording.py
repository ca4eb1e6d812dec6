"""One run of a function on a tape: its arguments and results as the user nests them, in the user's kinds of array."""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np

from hybrid.array import views
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer
from hybrid.dispatch import trees
from hybrid.dispatch.call import INTERCEPTOR, eagerly
from hybrid.dispatch.placement import foreign_library, storage_of
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.tracing.grad import steps
from hybrid.tracing.grad.aliases import Aliases
from hybrid.tracing.grad.arithmetic import accumulate, converted, filled, is_array, is_float, native
from hybrid.tracing.grad.steps import Version
from hybrid.tracing.grad.tape import Number, Tape

_CONSTANTS = (int, float, str, bytes, np.generic, np.dtype, type(None))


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
        leaves, self._treedef = trees.flatten([*args, *weights, kwargs])
        counts = list(map(trees.leaf_count, self._treedef[2]))  # type: ignore[index]
        is_wanted = [n in wanted for n, count in enumerate(counts) for _ in range(count)]
        weighted = range(first := sum(counts[: len(args)]), first + len(weights))
        arrays = {at: native(leaf) for at, leaf in enumerate(leaves) if is_array(leaf)}
        tape = Tape(aliases := Aliases(function, [leaf for at, leaf in enumerate(leaves) if at not in arrays]))
        at_risk = aliases.at_risk(arrays.values())
        # A weight's gradient is the sum over its names: itself, and each argument that it is passed as.
        names = {id(weight.root): [tape.watch(weight.root, True)] for weight in weights if is_float(weight)}
        given, self._leaves = list(leaves), leaves
        self._sources: list[list[Version]] = []  # for each leaf, the versions that its gradient is summed from
        self._views: dict[int, list[views.Step]] = {}  # where those are of its base, the steps from that
        for at, leaf in enumerate(leaves):
            sources: list[Version] = []
            if isinstance(leaf, Tensor) and id(leaf.root) in names:
                self._views[at], sources = leaf.steps(), names[id(leaf.root)]
                if at not in weighted:
                    sources.append((whole := tape.track(leaf.root, True)).value)
                    given[at], sources = reduce(tape.view, self._views[at], whole), sources[-1:]
            elif at not in weighted:
                given[at] = _tracked(tape, arrays.get(at, leaf), is_wanted[at])
                sources = [given[at].value] if tape.is_active(given[at]) else []
            self._sources.append(sources if is_wanted[at] or at in weighted else [])
        before = [(array, _contents(array)) for array in at_risk if array.device == "cpu"]
        for array in at_risk if INTERCEPTOR.get() is None else ():
            tape.protect(array)
        *given, keywords = trees.unflatten(self._treedef, given)
        self._returned = tape.run(function, given[: len(args)], keywords)
        if any(
            id(getattr(each, "root", each)) not in tape.changed and _contents(each) != held for each, held in before
        ):
            problem = "the function changes an argument or a weight through another name for its memory"
            raise CompileError(problem, user_span(), "Pass a copy of it, or change it after the function has returned.")
        if tape.is_read_elsewhere and aliases.reach.unguardable:
            problem = "another thread uses a weight, perhaps for the function that is being differentiated"
            raise CompileError(problem, user_span(), "Gradients follow one thread. Use the weight on this one.")
        self.steps, tape.steps = tape.steps, []
        self._results = [_ending(tape, leaf) for leaf in trees.leaves_of(self._returned)]
        self._first = next((leaves[at] for at in arrays if not isinstance(leaves[at], np.ndarray)), None)

    def results(self) -> Any:
        """What the function returned, as the kind of array that it was first given. The caller may change these."""
        leaves, treedef = trees.flatten(self._returned)
        for position, (leaf, version) in enumerate(zip(leaves, self._results, strict=True)):
            if version and (version.is_active or isinstance(leaf, Tracer)):
                version.stored.is_exposed = True
                like = 0.0 if leaf.is_weak else np.float64() if leaf.is_scalar and self._first is None else self._first
                leaves[position] = _as_kind_of(like, version.stored.value)
                if isinstance(leaves[position], Tensor):
                    leaves[position].is_scalar |= leaf.is_scalar
        return trees.unflatten(treedef, leaves)

    def protect(self) -> None:
        """Copies whatever the backward pass reads and the caller could change."""
        self.steps = steps.protect(self.steps, filter(None, self._results))

    def require_a_source(self) -> None:
        if not any(self._sources):
            remedy = "Pass floats or float arrays, alone or in tuples, lists and dicts. For Parameters, use `ops.grad`."
            raise ShapeError("no argument whose gradient is wanted holds a float", user_span(), remedy)

    def require_one_number(self) -> None:
        (first, *others) = self._results or [None]
        value = first.stored.value if first else np.asarray(self._returned if not others else None)
        if others or value.size != 1 or not is_float(value):
            found = trees.map_leaves(lambda x: f"{x.dtype} {x.shape}" if is_array(x) else repr(x), self._returned)
            remedy = "Reduce it to one, as with `.sum()`, or use `vjp`."
            raise ShapeError(f"`grad` needs a function that gives one float, not {found}", user_span(), remedy)

    def ones(self) -> list[Any]:
        values = (version.stored.value if version and version.is_active else None for version in self._results)
        return [None if v is None else filled(v, 1) if v.shape else np.ones((), v.dtype.name) for v in values]

    def cotangents(self, given: Any) -> list[Any]:
        """From one that is nested like the results, to one for each of their leaves. None stands for zeros."""
        pairs = zip(_matched(given, self._returned), self._results, strict=True)
        return [_fitted(cotangent, version) if version else None for cotangent, version in pairs]

    def gradients(self, cotangents: Sequence[Any], is_last: bool = False) -> list[Any]:
        """For each argument, nested as it is, and then for each weight."""
        seeds = [
            (version, each)
            for version, each in zip(self._results, cotangents, strict=True)
            if version and each is not None
        ]
        sources = [version for versions in self._sources for version in versions]
        terms = iter(steps.pull_back(self.steps if is_last else list(self.steps), seeds, sources))
        gradients: list[Any] = [None] * len(self._leaves)
        for at, versions in enumerate(self._sources):
            if versions:
                total = reduce(accumulate, islice(terms, len(versions)))
                for step in self._views.get(at, ()):
                    total = step.read(total)
                gradients[at] = _as_kind_of(self._leaves[at], total)
        return list(trees.unflatten(self._treedef, gradients)[:-1])


def _contents(array: Any) -> bytes:
    with eagerly():
        return storage_of(array).tobytes()  # type: ignore[no-any-return]


def _tracked(tape: Tape, leaf: Any, is_wanted: bool) -> Any:
    if is_wanted and isinstance(leaf, float | np.generic) and is_float(array := np.asarray(leaf)):
        tracer = tape.track(array, True, Tracer if isinstance(leaf, np.generic) else Number)
        tracer.is_scalar = True
        return tracer
    if not isinstance(leaf, np.ndarray | Tensor) or leaf.dtype.kind not in "biufV":
        return leaf
    return tape.track(leaf, is_wanted and is_float(leaf), Number if isinstance(leaf, Number) else Tracer)


def _ending(tape: Tape, result: Any) -> Version | None:
    if is_array(result):
        return tape.version(result)
    if not isinstance(result, _CONSTANTS):  # it might hold a tensor, whose gradient would be lost
        remedy = "Return tensors and numbers, in tuples, lists and dicts."
        raise CompileError(f"a differentiated function returns a {type(result).__name__}", user_span(), remedy)
    return None


def _as_kind_of(like: Any, value: Any) -> Any:
    """Inside a graph or another tape, every array is a Tensor."""
    if INTERCEPTOR.get() is not None or isinstance(like, Tensor):
        return value if isinstance(value, Tensor) else Tensor(value)
    if library := foreign_library(like):
        return library(value.storage() if isinstance(value, Tensor) else value)
    array = np.asarray(value)
    return array[()] if isinstance(like, np.generic) else float(array) if isinstance(like, float) else array


def _matched(given: Any, results: Any) -> list[Any]:
    if given is None:
        return [None] * len(trees.leaves_of(results))
    if isinstance(results, dict) and isinstance(given, dict) and given.keys() == results.keys():
        return [leaf for key in results for leaf in _matched(given[key], results[key])]
    if not isinstance(results, tuple | list | dict):
        return [given]
    if not isinstance(results, dict) and isinstance(given, tuple | list) and len(given) == len(results):
        return [leaf for pair in zip(given, results, strict=True) for leaf in _matched(*pair)]
    problem = f"the function gives {_nesting(results)}, but its cotangent is {_nesting(given)}"
    raise ShapeError(problem, user_span(), "Nest the cotangents as the results are nested. None stands for zeros.")


def _nesting(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict of {', '.join(map(repr, tree))}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else "one value"


def _fitted(cotangent: Any, version: Version) -> Any:
    like = version.stored.value
    if cotangent is None or not is_float(like):  # an array of zeros would make NaN of an infinite factor
        return None
    if isinstance(cotangent, tuple | list) and len(cotangent) == 1 and is_array(cotangent[0]):
        cotangent = cotangent[0]
    if isinstance(cotangent, Number):
        cotangent = Tracer(cotangent.trace, cotangent.value, cotangent)
    array = native(cotangent) if is_array(cotangent) else np.asarray(cotangent)
    if array.shape != like.shape or array.dtype.kind not in "biufV":
        problem = f"a result has the shape {like.shape}, but its cotangent is {array.dtype} {array.shape}"
        raise ShapeError(problem, user_span(), "Give each result a cotangent of its own shape.")
    return converted(array, np.dtype(like.dtype.name)) if version.is_active else None
