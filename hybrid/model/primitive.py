"""`UserDefined`: a kernel as an operator of a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid.errors import CompileError, ShapeError
from hybrid.ir.dtypes import DType
from hybrid.kernels.kernel import Kernel, ResultType, result_types
from hybrid.model import inference


class UserDefined:
    """`shape` and `dtype` are values, or callbacks with one argument for each input. Left out, they are the kernel's.

    For several outputs each is a tuple, with one item for each output.
    """

    def __init__(
        self, func: Callable[..., Any], shape: Any = None, dtype: Any = None, func_type: str | None = None
    ) -> None:
        if func_type not in (None, "hybrid"):
            raise CompileError(f"func_type {func_type!r} is not supported", remedy='Use "hybrid", or leave it out.')
        self._kernel = func if isinstance(func, Kernel) else Kernel(func)
        self._shape, self._dtype = shape, dtype
        self.attrs: dict[str, Any] = {"func_name": self._kernel.hybrid_source.tree.name, "func_type": "hybrid"}

    def add_prim_attr(self, name: str, value: Any) -> UserDefined:
        self.attrs[name] = value
        return self

    def infer_shape(self, *shapes: Any) -> Any:
        if self._shape is None:
            return _field(inference.given_shapes(self._kernel, shapes), "shape")
        return self._shape(*shapes) if callable(self._shape) else self._shape

    def infer_dtype(self, *dtypes: Any) -> Any:
        if self._dtype is None:
            return _field(inference.given_dtypes(self._kernel, dtypes), "dtype")
        return self._dtype(*dtypes) if callable(self._dtype) and not isinstance(self._dtype, type) else self._dtype

    def __call__(self, *inputs: Any) -> Any:
        if self._shape is not None or self._dtype is not None:
            made = result_types(self._kernel, inputs, compiled=True)
            if self._shape is not None:
                self._compare(
                    "shape", self.infer_shape(*(_each(np.shape, value) for value in inputs)), made, _as_shapes
                )
            if self._dtype is not None:
                self._compare(
                    "dtype", self.infer_dtype(*(_each(_dtype_of, value) for value in inputs)), made, _as_dtypes
                )
        return self._kernel(*inputs)

    def _compare(
        self, what: str, declared: Any, made: ResultType | tuple[ResultType, ...], read: Callable[[Any], list[Any]]
    ) -> None:
        actual = _field(made, what)
        try:
            agrees = read(declared) == (list(actual) if isinstance(made, tuple) else [actual])
        except (TypeError, ValueError):
            agrees = False
        if not agrees:
            source = self._kernel.hybrid_source
            given = f"the {what} given for {source.tree.name} is {_spelled(declared)}"
            remedy = f"Correct `{what}=`, or leave it out to use the kernel's."
            raise ShapeError(f"{given}, but the kernel makes {_spelled(actual)}", source.span(source.tree), remedy)


def _field(types: ResultType | tuple[ResultType, ...], name: str) -> Any:
    return tuple(getattr(each, name) for each in types) if isinstance(types, tuple) else getattr(types, name)


def _each(read: Callable[[Any], Any], value: Any) -> Any:
    return tuple(_each(read, item) for item in value) if isinstance(value, tuple | list) else read(value)


def _dtype_of(value: Any) -> np.dtype[Any]:
    return np.asarray(value).dtype


def _as_shapes(declared: Sequence[Any]) -> list[tuple[int, ...]]:
    several = any(isinstance(item, tuple | list) for item in declared)
    return [tuple(shape) for shape in (declared if several else [declared])]


def _as_dtypes(declared: Any) -> list[np.dtype[Any]]:
    return [DType.of(each).numpy for each in (declared if isinstance(declared, tuple | list) else [declared])]


def _spelled(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spelled, value))}{',' * (len(value) == 1)})"
    return getattr(value, "__name__", None) or str(value)
