"""A kernel's call in the one form that frameworks can transform: a list of arrays in, and a list of new arrays out.

Batching such a call, or differentiating it in either direction, gives another. So transformations nest freely.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.derived import Derivation, DerivedKernel
from hybrid.dispatch.kernel import Kernel, translation_for
from hybrid.errors import CompileError, user_span
from hybrid.frontends.signature import ConstantArgument, Translation
from hybrid.ir.dtypes import DType
from hybrid.tracing.frameworks.derivations import Batched
from hybrid.tracing.grad.kernels import Backward
from hybrid.tracing.jit import trees

Shape = tuple[Any, ...]  # an extent may be one of the framework's symbols


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType


class StandIn(Tensor):
    """A Tensor that has a type, but no data."""

    def __init__(self, kind: ArrayType) -> None:
        self.kind = kind

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.kind.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.kind.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

    @property
    def device(self) -> str:
        return "cpu"

    def storage(self) -> NoReturn:
        remedy = "Only kernels and `ops` become the framework's operators. Compute this with them, or outside."
        raise CompileError("Python asks for the contents of a tensor that a framework holds", user_span(), remedy)

    def __repr__(self) -> str:
        return f"Tensor(<no data>, shape={self.kind.shape}, dtype={self.dtype})"


@dataclass(frozen=True)
class Slot:
    """A leaf of the arguments that comes with each call: one of its arrays, or one of its numbers."""

    is_array: bool
    index: int


@dataclass(frozen=True)
class Operation:
    """What is run, whatever the values and sizes. Its arrays are the function's, in order, and then the steps' own."""

    kernel: Kernel = field(compare=False)
    identity: Hashable  # of the kernel, which is a new object each time that it is read as a method
    outline: trees.Outline  # of (args, kwargs)
    leaves: tuple[Slot | ConstantArgument, ...]
    steps: tuple[Derivation, ...] = ()

    @property
    def name(self) -> str:
        return self.kernel.hybrid_source.tree.name

    def then(self, step: Derivation) -> Operation:
        return replace(self, steps=(*self.steps, step))

    def applied(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> tuple[Kernel, Sequence[Any], dict[str, Any]]:
        """A kernel, and the arguments to call it with."""
        values = (
            (arrays if leaf.is_array else numbers)[leaf.index] if isinstance(leaf, Slot) else leaf.value
            for leaf in self.leaves
        )
        args, kwargs = trees.rebuild(self.outline, values)
        if extras := sum(step.extra_parameters for step in self.steps):
            own = sum(isinstance(leaf, Slot) and leaf.is_array for leaf in self.leaves)
            args = (*args, *[()] * (extras - 1), tuple(arrays[own:]))  # only their order counts
        return reduce(DerivedKernel.of, self.steps, self.kernel), args, kwargs

    def translate(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> tuple[Translation, list[Any], list[int]]:
        """For dense arrays. With it come the call's leaves, and which array each of the program's inputs is."""
        stand_ins = list(map(StandIn, types))
        translation, leaves = translation_for(*self.applied(stand_ins, numbers))
        places = {id(stand_in): index for index, stand_in in enumerate(stand_ins)}
        return translation, leaves, [places[id(leaves[position])] for position in translation.input_positions]


@dataclass(frozen=True)
class Call:
    """Everything but the arrays."""

    operation: Operation
    numbers: tuple[Any, ...] = field(compare=False)
    results: tuple[ArrayType, ...]
    is_current: Callable[[], bool]  # whether what the kernel captured is as it was when the first call was made
    spelling: str = ""  # of the numbers, where calls are compared: it tells 1 from 1.0, and 0.0 from -0.0

    def __repr__(self) -> str:
        return " of ".join([*(type(step).__name__ for step in self.operation.steps[:0:-1]), self.operation.name])

    @property
    def float_results(self) -> tuple[int, ...]:
        return tuple(index for index, result in enumerate(self.results) if result.dtype.is_float)

    def batched(self, size: int, mapped: Sequence[bool]) -> Call:
        results = tuple(ArrayType((size, *shape), dtype) for shape, dtype in self.results)
        return replace(self, operation=self.operation.then(Batched(size, tuple(mapped))), results=results)

    def backward(self, types: Sequence[ArrayType], wanted: Sequence[int], seeded: Sequence[int], reuse: bool) -> Call:
        """Takes this call's arrays, its results if `reuse`, and a cotangent for each seeded one. Gives gradients."""
        operation = self.operation.then(Backward(tuple(wanted), tuple(seeded), reuse))
        return replace(self, operation=operation, results=tuple(types[index] for index in wanted))

    def tangent(self, types: Sequence[ArrayType], varying: Sequence[int], reuse: bool) -> Call:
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
            source = self.operation.kernel.hybrid_source
            problem = f"a value that {self.operation.name} captures has changed since it was called"
            raise source.error(source.tree, problem, remedy)
