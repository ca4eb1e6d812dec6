"""From a call as the user made it to one of real arrays and plain numbers, which is all that the rest know of.

A complex value becomes its parts, a generator a key, and one of Numba's lists a tuple. The arrays and generators that
the function reaches by itself are its *implicit arguments*, and follow the others.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from hybrid.dispatch import keys, trees
from hybrid.dispatch.arguments import leaf_key
from hybrid.dispatch.call import INTERCEPTOR, Call, draw_key
from hybrid.dispatch.complex_numbers import COMPLEX_NUMBERS, Splitter, is_complex
from hybrid.dispatch.operation import Incomplete, Operation
from hybrid.dispatch.placement import PLAIN, Wrap, foreign_library
from hybrid.dispatch.shortcuts import MISSED, Direct, Shortcut, Values, constants_among, is_direct
from hybrid.runtime.arrays import Operand, real_view

T = TypeVar("T")
KeyOf = Callable[[Any], Any]


def is_ready(leaf: Any) -> bool:
    """Whether a program can take it as it is."""
    if type(leaf) is np.ndarray:
        return bool(leaf.dtype.kind != "c")
    if isinstance(leaf, Operand):
        return leaf.pairs is None
    return type(leaf) in PLAIN or not (is_complex(leaf) or keys.is_generator(leaf) or _is_typed_list(leaf))


def _is_typed_list(leaf: Any) -> bool:
    return type(leaf).__module__ == "numba.typed.typedlist"


def made(call: Call) -> Any:
    """What the kernel returns. Each generator that it uses gives one key."""
    lack = None
    if call.out is None and all(map(is_ready, call.leaves)):
        try:
            return call.dispatch()
        except Incomplete as error:
            lack = error.with_traceback(None)
    splitter, key_of = Splitter(), partial(draw_key, leaves=call.leaves)
    implicit: list[Any] = []
    whole = call if lack else lowered(call, key_of, splitter)
    while True:
        if lack:
            whole = _extended(whole, lack, key_of, splitter)
            implicit += lack.implicit.values.values()
        try:
            result = whole.dispatch()
            break
        except Incomplete as error:
            lack = error.with_traceback(None)
    if INTERCEPTOR.get() is None and call.out is None and whole is not call:
        _learn(call, implicit, whole)
    return splitter.returned(result)


def _learn(call: Call, implicit: Sequence[Any], whole: Call) -> None:
    """Leaves a shortcut for a call on NumPy's arrays, which has been made as `whole`."""
    if any(isinstance(leaf, Operand) or foreign_library(leaf) or _is_typed_list(leaf) for leaf in call.leaves):
        return
    translation = (launcher := whole.operation.launcher(whole.leaves)).translation
    if any(result.is_complex and result.kind == "argument" for result in translation.results):
        return
    sources = [at for at, leaf in enumerate(call.leaves) for _ in range(2 if isinstance(leaf, COMPLEX_NUMBERS) else 1)]
    compiled_in = sorted({sources[at] for at in constants_among(translation, whole.leaves)})
    make: Callable[[], Shortcut] = partial(_Completing, call, implicit, whole.operation, translation.is_current)
    are_arrays = not implicit and all(is_ready(leaf) or type(leaf) is np.ndarray for leaf in call.leaves)
    if are_arrays and is_direct(launcher, whole.leaves, ()):
        make = partial(Direct, launcher, whole.leaves, ())  # it takes only addresses, and the pairs have the same
    call.operation.shortcuts.add(tuple(call.leaves), make, compiled_in)


class _Completing:
    """The shortcut from a call to the complete one, which has a shortcut of its own."""

    def __init__(
        self, call: Call, implicit: Sequence[Any], operation: Operation, is_current: Callable[[], bool]
    ) -> None:
        self._owner, self._operation, self._is_current = call.operation.shortcuts, operation, is_current
        self._implicit, self._dtypes = tuple(implicit), [(x, x.dtype) for x in implicit if isinstance(x, np.ndarray)]
        converters = enumerate(map(_converter, (*call.leaves, *implicit)))
        self._converters = [(at, convert) for at, convert in converters if convert][::-1]

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        if wrap:
            return MISSED
        is_current = self._is_current()
        for array, dtype in self._dtypes:
            is_current &= array.dtype is dtype
        if not is_current:
            self._owner.clear()  # which lets go of the arrays that are no longer captured
            return MISSED
        leaves = [*values, *self._implicit]
        for at, convert in self._converters:
            leaves[at : at + 1] = convert(leaves[at])
        call = Call(self._operation, leaves)
        # The keys have been drawn, so from here there is no way back.
        return result if (result := call.repeat()) is not MISSED else made(call)


def _converter(leaf: Any) -> Callable[[Any], Sequence[Any]] | None:
    """What gives the leaves that stand for one like this."""
    if is_ready(leaf):
        return None
    if isinstance(leaf, COMPLEX_NUMBERS):
        return attrgetter("real", "imag")
    return lambda each: [real_view(each) if isinstance(each, np.ndarray) else keys.drawn(each)]


def completing(call: Call, use: Callable[[Call], T]) -> T:
    """`use(call)`, with whatever implicit arguments that turns out to need. Their keys are blank."""
    while True:
        try:
            return use(call)
        except Incomplete as lack:
            call = _extended(call, lack, keys.blank, Splitter())


def lowered(call: Call, key_of: KeyOf = keys.blank, splitter: Splitter | None = None) -> Call:
    """With its complex values in parts, and keys for its generators."""
    if call.operation.is_traced or all(map(is_ready, call.given)):
        return call
    splitter = splitter or Splitter()
    call = _nested(call, _parts(call.leaves, key_of, splitter), (), ())
    if call.out is not None:
        call.complex_out = tuple(number for number, each in enumerate(call.out) if is_complex(each))
        call.out = trees.leaves_of(splitter.split(call.out))
    return call


def _extended(call: Call, lack: Incomplete, key_of: KeyOf, splitter: Splitter) -> Call:
    if lack.operation is not call.operation:
        raise lack
    implicit = lack.implicit.values
    if interceptor := INTERCEPTOR.get():
        for array in filter(is_complex, implicit.values()):  # its pairs are a view, which would not show a new shape
            interceptor.depend_on(partial(_has_layout, array, leaf_key(array, False)))
    return _nested(call, call.leaves, tuple(implicit), _parts(implicit.values(), key_of, splitter))


def _has_layout(array: Any, layout: Any) -> bool:
    return bool(leaf_key(array, False) == layout)


def _parts(leaves: Iterable[Any], key_of: KeyOf, splitter: Splitter) -> list[Any]:
    def parts(leaf: Any) -> Any:
        if is_ready(leaf):
            return leaf
        if _is_typed_list(leaf):
            return tuple(trees.map_leaves(parts, item) for item in leaf)
        return splitter.operand(leaf) if is_complex(leaf) else keys.key_for(leaf, key_of(leaf))

    return list(map(parts, leaves))


def _nested(call: Call, items: Sequence[Any], implicit: tuple[Hashable, ...], more: Sequence[Any]) -> Call:
    """The call with an item in place of each leaf, and more arguments after its own."""
    leaves, treedef = trees.flatten((*trees.unflatten(call.operation.treedef, items, plain=True), *more))
    return Call(call.operation.with_arguments(treedef, implicit), leaves, call.out, call.complex_out)
