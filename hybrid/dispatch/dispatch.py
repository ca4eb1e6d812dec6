"""From a call's arguments to the program for them, for a hybrid function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch import arguments
from hybrid.dispatch.call import BoundCall
from hybrid.dispatch.conventions import Convention
from hybrid.dispatch.placement import PLAIN, HostCopies, Wrap, place, storage_of
from hybrid.dispatch.shortcuts import Shortcuts
from hybrid.dispatch.variants import Variants
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.classify import Kind
from hybrid.frontends.script.emulate import as_plain_python
from hybrid.frontends.script.source import Source
from hybrid.frontends.signature import Translation

Found = tuple[BoundCall, Sequence[Any], Wrap | None]  # with the arguments' leaves, and what wraps the results


class Dispatcher:
    """Each method takes the object that the kernel is bound to, or None, and then the call's arguments."""

    variants_type = Variants

    def __init__(self, source: Source, kind: Kind, strict: bool, has_owner: bool) -> None:
        self.source, self.kind, self.strict, self._has_owner = source, kind, strict, has_owner
        self._signature = inspect.signature(source.function, follow_wrapped=False)
        parameters = self._signature.parameters
        plain = not has_owner and all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._positional_count = len(parameters) if plain else -1
        self._variants = self.variants_type(source, list(parameters), strict)
        self.shortcuts = Shortcuts(parameters)

    @cached_property
    def convention(self) -> Convention:
        return Convention(self.source, self._signature, self.kind, self._has_owner)

    def share_history(self) -> None:
        self._variants.share_history()

    def find(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found:
        try:
            is_plain = len(args) == self._positional_count and not kwargs
            return self._find(args if is_plain else self.values(owner, args, kwargs))
        except (CompileError, ShapeError) as error:
            raise error.with_traceback(None) from None  # the message has the user's line; our frames would bury it

    def translate(
        self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any], by_value: Callable[[Any], bool]
    ) -> tuple[Translation, list[Any]]:
        values = self.values(owner, args, kwargs)
        leaves = arguments.leaves_of(values)
        fixed = frozenset(position for position, leaf in enumerate(leaves) if by_value(leaf))
        return self._variants.translate_exactly(values, fixed), leaves

    def translate_in_place(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Translation:
        """For the arrays' own strides too, on whatever device they are."""
        values = self.values(owner, args, kwargs)
        return self._variants.translate_exactly(values, frozenset(), [*map(storage_of, arguments.leaves_of(values))])

    def interpret(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound = self.bind(owner, args, kwargs)
        has_tensors = arguments.holds_tensor(list(bound.arguments.values()))
        with HostCopies() as copies, np.errstate(all="ignore"):
            bound.arguments = {name: _map_leaves(copies, value) for name, value in bound.arguments.items()}
            result = as_plain_python(self.source)(*bound.args, **bound.kwargs)
        if has_tensors:
            return _map_leaves(lambda leaf: leaf if leaf is None else Tensor(copies.result(np.asarray(leaf))), result)
        return result

    def declare(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The te tensors that a call on te tensors stands for."""
        from hybrid.frontends.te.hybrid_op import declare  # a program that has no use for te never loads it

        return declare(self.source, self.bind(owner, args, kwargs).arguments, self.strict)

    def _find(self, values: Sequence[Any]) -> Found:
        for value in values:
            if type(value) not in PLAIN:
                leaves, nesting = arguments.taken_apart(values)
                leaves, wrap = place(leaves)
                return self._variants.find(values, leaves, nesting), leaves, wrap
        return self._variants.find(values, values, None), values, None

    def values(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """One for each parameter."""
        return [*self.bind(owner, args, kwargs).arguments.values()]

    def bind(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        source, parameters = self.source, self._signature.parameters
        if self.kind == "hybrid" and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            raise source.error(source.tree, "`**` parameters are not supported in a kernel", "Name each parameter.")
        try:
            bound = self._signature.bind(*[owner][: self._has_owner], *args, **kwargs)
        except TypeError as error:
            remedy = f"Call it as {source.tree.name}({', '.join(list(parameters)[self._has_owner :])})."
            raise source.error(source.tree, f"wrong arguments for {source.tree.name}: {error}", remedy) from None
        bound.apply_defaults()
        return bound


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return change(value)
    return getattr(value, "_make", tuple)(_map_leaves(change, item) for item in value)
