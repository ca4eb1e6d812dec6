"""A kernel's call in the one form that frameworks can transform: a list of arrays in, and a list of new arrays out.

Batching such a call, or differentiating it in either direction, gives another. So transformations nest freely.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import Call
from hybrid.dispatch.operation import Operation
from hybrid.frontends.signature import ConstantArgument, Translation
from hybrid.tracing.derivations import Backward, Batched

ARRAY, NUMBER = "array", "number"  # the leaves that come with each call
Pattern = tuple[str | ConstantArgument, ...]


@dataclass(frozen=True)
class PureCall:
    """Everything but the arrays. Those are the function's, in order, and then the derivations' own."""

    operation: Operation
    pattern: Pattern
    numbers: tuple[Any, ...] = field(compare=False)
    results: tuple[ArrayType, ...]
    is_current: Callable[[], bool]  # whether what the kernel captured is as it was when the first call was made
    spelling: str = ""  # of the numbers, where calls are compared: it tells 1 from 1.0, and 0.0 from -0.0

    def __repr__(self) -> str:
        return repr(self.operation)

    def on(self, arrays: Sequence[Any], numbers: Sequence[Any] | None = None) -> Call:
        if self.pattern.count(ARRAY) == len(self.pattern):
            return Call(self.operation, arrays)
        given = {ARRAY: iter(arrays), NUMBER: iter(self.numbers if numbers is None else numbers)}
        leaves = [next(given[leaf]) if isinstance(leaf, str) else leaf.value for leaf in self.pattern]
        return Call(self.operation, [*leaves, *given[ARRAY]])

    def translate(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> tuple[Translation, list[int]]:
        """For dense arrays. With it comes which array each of the program's inputs is."""
        leaves = self.on(types, numbers).leaves
        translation = self.operation.translate(leaves)
        positions = [at for at, leaf in enumerate(leaves) if isinstance(leaf, ArrayType)]
        return translation, list(map(positions.index, translation.input_positions))

    @property
    def float_results(self) -> tuple[int, ...]:
        return tuple(index for index, result in enumerate(self.results) if result.is_float)

    def batched(self, size: int, mapped: Sequence[bool]) -> PureCall:
        results = tuple(ArrayType((size, *each.shape), each.dtype) for each in self.results)
        return replace(self, operation=self.operation.then(Batched, size, tuple(mapped)), results=results)

    def backward(
        self, types: Sequence[ArrayType], wanted: Sequence[int], seeded: Sequence[int], reuse: bool
    ) -> PureCall:
        """Takes this call's arrays, its results if `reuse`, and a cotangent for each seeded one. Gives gradients."""
        operation = self.operation.then(Backward, tuple(wanted), tuple(seeded), reuse)
        return replace(self, operation=operation, results=tuple(types[index] for index in wanted))

    def tangent(self, types: Sequence[ArrayType], varying: Sequence[int], reuse: bool) -> PureCall:
        """Forward mode. A backward pass is linear in its cotangents, so its own backward pass is the transpose of it.

        Takes this call's arrays, its results if `reuse`, zeros like each float result, and a tangent for each varying
        array. Gives a tangent for each float result.
        """
        given = [*types, *(self.results if reuse else ())]
        cotangents = [self.results[index] for index in self.float_results]
        pullback = self.backward(types, varying, self.float_results, reuse)
        wanted = range(len(given), len(given) + len(cotangents))
        return pullback.backward([*given, *cotangents], wanted, range(len(varying)), reuse=False)

    def require_current(self, remedy: str) -> None:
        if not self.is_current():
            source = self.operation.settings.source
            problem = f"a value that {self.operation.name} captures has changed since it was called"
            raise source.error(source.tree, problem, remedy)
