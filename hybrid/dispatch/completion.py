"""From a call as the user made it to one of real arrays and plain numbers, which is all that the rest know of.

A complex value becomes its parts, and a generator a key. The arrays and generators that the function reaches by itself
are its *implicit arguments*, and follow the others.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hybrid.dispatch import keys, trees
from hybrid.dispatch.call import Call, draw_key
from hybrid.dispatch.complex_numbers import Splitter, is_complex
from hybrid.dispatch.operation import Incomplete
from hybrid.dispatch.placement import PLAIN
from hybrid.runtime.arrays import Operand

T = TypeVar("T")
KeyOf = Callable[[Any], Any]


def is_ready(leaf: Any) -> bool:
    """Whether a program can take it as it is."""
    if type(leaf) is np.ndarray:
        return leaf.dtype.kind != "c"
    if isinstance(leaf, Operand):
        return leaf.pairs is None
    return type(leaf) in PLAIN or not (is_complex(leaf) or keys.is_generator(leaf))


def made(call: Call) -> Any:
    """What the kernel returns. Each generator that it uses gives one key."""
    lack = None
    if call.out is None and all(map(is_ready, call.leaves)):
        try:
            return call.dispatch()
        except Incomplete as error:
            lack = error.with_traceback(None)
    splitter, key_of = Splitter(), partial(draw_key, leaves=call.leaves)
    call = _extended(call, lack, key_of, splitter) if lack else lowered(call, key_of, splitter)
    return splitter.returned(completing(call, Call.dispatch, key_of, splitter))


def completing(call: Call, use: Callable[[Call], T], key_of: KeyOf = keys.blank, splitter: Splitter | None = None) -> T:
    """`use(call)`, with whatever implicit arguments that turns out to need. It does nothing before it has them all."""
    while True:
        try:
            return use(call)
        except Incomplete as lack:
            call = _extended(call, lack, key_of, splitter or Splitter())


def completed(call: Call, key_of: KeyOf = keys.blank) -> Call:
    """With its implicit arguments. Nothing is compiled."""

    def translated(call: Call) -> Call:
        call.operation.translate(call.leaves)
        return call

    return completing(call, translated, key_of)


def lowered(call: Call, key_of: KeyOf = keys.blank, splitter: Splitter | None = None) -> Call:
    """With its complex values in parts, and keys for its generators."""
    if call.operation.is_traced or all(map(is_ready, call.given)):
        return call
    splitter = splitter or Splitter()
    call = _nested(call, _parts(call.leaves, key_of, splitter), (), ())
    if call.out is not None:
        call.out = trees.leaves_of(splitter.split(call.out))
    return call


def _extended(call: Call, lack: Incomplete, key_of: KeyOf, splitter: Splitter) -> Call:
    if lack.operation is not call.operation:
        raise lack
    implicit = lack.implicit.values
    return _nested(call, call.leaves, tuple(implicit), _parts([*implicit.values()], key_of, splitter))


def _parts(leaves: Sequence[Any], key_of: KeyOf, splitter: Splitter) -> list[Any]:
    return [
        leaf if is_ready(leaf) else splitter.operand(leaf) if is_complex(leaf) else keys.key_for(leaf, key_of(leaf))
        for leaf in leaves
    ]


def _nested(call: Call, items: Sequence[Any], implicit: tuple[Hashable, ...], more: Sequence[Any]) -> Call:
    """The call with an item in place of each leaf, and more arguments after its own."""
    leaves, treedef = trees.flatten((*trees.unflatten(call.operation.treedef, items, plain=True), *more))
    return Call(call.operation.with_arguments(treedef, implicit), leaves, call.out)
