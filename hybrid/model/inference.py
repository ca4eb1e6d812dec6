"""The shapes and dtypes of a kernel's results, from its text alone: nothing is compiled or run."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hybrid.errors import CompileError, HybridError, ShapeError
from hybrid.ir.dtypes import DType
from hybrid.kernels.kernel import Kernel, ResultType, result_types

_ANY_EXTENT = 8
_MOST_RANK = 6


def _stand_in(shape: Any, dtype: Any) -> Any:
    """An array that takes no memory. A nested entry stands for a tuple of inputs."""
    if any(isinstance(item, tuple | list) for item in shape):
        dtypes = dtype if isinstance(dtype, tuple | list) else [dtype] * len(shape)
        return tuple(map(_stand_in, shape, dtypes))
    return np.broadcast_to(np.zeros((), DType.of(dtype).numpy), tuple(shape))


def _first_that_fits(kernel: Kernel, candidates: Iterator[Sequence[Any]]) -> ResultType | tuple[ResultType, ...]:
    errors: list[HybridError] = []
    for arrays in candidates:
        try:
            return result_types(kernel, arrays)
        except (CompileError, ShapeError) as error:
            errors.append(error)
    raise errors[0]


def given_shapes(kernel: Kernel, shapes: Sequence[Any]) -> ResultType | tuple[ResultType, ...]:
    """An integer dtype is accepted nearly everywhere, as data and as indices."""
    return _first_that_fits(kernel, ([_stand_in(shape, dtype) for shape in shapes] for dtype in ("float32", "int32")))


def given_dtypes(kernel: Kernel, dtypes: Sequence[Any]) -> ResultType | tuple[ResultType, ...]:
    """Each input gets the rank that the kernel indexes it with, and the others the least rank that works."""
    tree = kernel.hybrid_source.tree
    indexed = {
        node.value.id: len(node.slice.elts)
        for node in ast.walk(tree)
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name) and isinstance(node.slice, ast.Tuple)
    }
    singly = {n.value.id for n in ast.walk(tree) if isinstance(n, ast.Subscript) and isinstance(n.value, ast.Name)}
    names = [parameter.arg for parameter in (*tree.args.posonlyargs, *tree.args.args)] + [""] * len(dtypes)

    def candidates() -> Iterator[Sequence[Any]]:
        for ranks in (dict.fromkeys(singly, 1) | indexed, indexed):
            for default in (*range(1, _MOST_RANK + 1), 0):
                shapes = [(_ANY_EXTENT,) * ranks.get(name, default) for name in names]
                yield [_stand_in(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=False)]

    return _first_that_fits(kernel, candidates())
