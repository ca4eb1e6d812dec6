"""Kernels as operators of a model: `UserDefined`, and the base class of primitives that describe themselves."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hybrid.dispatch.kernel import Kernel, with_attributes
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.classify import checked_kind
from hybrid.frontends.element_types import element_type
from hybrid.model.operator import Operator, Types, dtypes_of, given_dtypes, given_shapes, shapes_of

_BOOKKEEPING = ("akg", "op_imply_path", "input_names", "output_names", "primitive_target")


class PrimitiveWithInfer(Operator):
    """MindSpore's base class. A subclass gives its function as the attributes `func_source_str` and `func_name`.

    If it defines `infer_shape` or `infer_dtype`, they are checked against what the function makes.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or type(self).__name__
        self.attrs: dict[str, Any] = {}

    def add_prim_attr(self, name: str, value: Any) -> Self:
        self.attrs[name] = value
        return self

    def init_prim_io_names(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.attrs |= {"input_names": inputs, "output_names": outputs}

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("attrs", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.attrs[name]

    def infer_shape(self, *shapes: Any) -> Any:
        return _field(given_shapes(self._function(), shapes, self._attributes()), "shape")

    def infer_dtype(self, *dtypes: Any) -> Any:
        return _field(given_dtypes(self._function(), dtypes, self._attributes()), "dtype")

    def _title(self) -> str:
        return self.attrs.get("func_name", self.name)  # type: ignore[no-any-return]

    def _run(self, /, *inputs: Any, **attrs: Any) -> Any:
        kernel, out = self._function(), {"out": attrs.pop("out")} if "out" in attrs else {}
        args, kwargs = with_attributes(kernel, inputs, attrs, self._attributes())

        def check(made: Types) -> None:
            if self._declares("shape"):
                _compare(kernel, "shape", self.infer_shape(*shapes_of(inputs)), made, _as_shapes)
            if self._declares("dtype"):
                _compare(kernel, "dtype", self.infer_dtype(*dtypes_of(inputs)), made, _as_dtypes)

        if self._declares("shape") or self._declares("dtype"):
            self._require_declared(kernel, args, kwargs, check)
        return kernel(*args, **kwargs, **out)

    def _function(self) -> Kernel:
        if not isinstance(text := self.attrs.get("func_source_str"), str):
            remedy = "Call add_prim_attr('func_source_str', inspect.getsource(function)), or use UserDefined."
            raise CompileError(f"the primitive {self.name} has no function to run", remedy=remedy)
        if (func_type := self.attrs.get("func_type")) not in (None, "akg"):
            checked_kind(func_type)
        return _kernel_from(text, self.attrs.get("func_name"))

    def _attributes(self) -> Mapping[str, Any]:
        """Those that the function is given."""
        names = _given_names(*self.attrs)
        return {name: self.attrs[name] for name in names} if names else {}

    def _declares(self, what: str) -> bool:
        """Whether the user has said something about the results' "shape" or "dtype"."""
        return getattr(type(self), f"infer_{what}") is not getattr(PrimitiveWithInfer, f"infer_{what}")


class UserDefined(PrimitiveWithInfer):
    """`shape` and `dtype` are values, or callbacks with one argument for each input. Left out, they are the kernel's.

    For several outputs each is a tuple, with one item for each output.
    """

    def __init__(
        self,
        func: Callable[..., Any] | str,
        shape: Any = None,
        dtype: Any = None,
        func_type: str | None = None,
        bprop: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__("UserDefined")
        self.bprop = bprop
        if isinstance(func, Kernel) and func_type in (None, func.func_type):
            self._kernel = func
        else:
            self._kernel = Kernel(func, strict=getattr(func, "hybrid_strict", False), func_type=func_type)
        self._shape, self._dtype = shape, dtype
        self.attrs |= {"func_name": self._kernel.hybrid_source.tree.name, "func_type": self._kernel.func_type}

    def infer_shape(self, *shapes: Any) -> Any:
        if self._shape is None:
            return super().infer_shape(*shapes)
        return self._shape(*shapes) if callable(self._shape) else self._shape

    def infer_dtype(self, *dtypes: Any) -> Any:
        if self._dtype is None:
            return super().infer_dtype(*dtypes)
        return self._dtype(*dtypes) if callable(self._dtype) and not isinstance(self._dtype, type) else self._dtype

    def _function(self) -> Kernel:
        return self._kernel

    def _declares(self, what: str) -> bool:
        return (self._shape if what == "shape" else self._dtype) is not None


def prim_attr_register(init: Callable[..., None]) -> Callable[..., None]:
    """MindSpore's decorator for a primitive's `__init__`: it starts the base class, with each argument an attribute."""

    @functools.wraps(init)
    def registering(self: PrimitiveWithInfer, *args: Any, **kwargs: Any) -> None:
        PrimitiveWithInfer.__init__(self)
        bound = inspect.signature(init).bind(self, *args, **kwargs)
        bound.apply_defaults()
        self.attrs |= [*bound.arguments.items()][1:]
        init(self, *args, **kwargs)

    return registering


@functools.lru_cache(maxsize=256)
def _given_names(*names: str) -> list[str]:
    return [name for name in names if not (name.startswith("func_") or "_format" in name or name in _BOOKKEEPING)]


@functools.lru_cache(maxsize=256)
def _kernel_from(text: str, name: str | None) -> Kernel:
    """The `func_type` attribute is usually guessed from substrings, so the source alone decides the kind."""
    kernel = Kernel(text)
    named = kernel.hybrid_source.function.__globals__.get(name or "")
    return Kernel(named) if callable(named) and named is not kernel.hybrid_source.function else kernel


def _compare(kernel: Kernel, what: str, declared: Any, made: Types, read: Callable[[Any], list[Any]]) -> None:
    actual = _field(made, what)
    try:
        agrees = read(declared) == (list(actual) if isinstance(made, tuple) else [actual])
    except (TypeError, ValueError):
        agrees = False
    if not agrees:
        source = kernel.hybrid_source
        given = f"the {what} given for {source.tree.name} is {_spelled(declared)}"
        remedy = f"Correct `{what}=`, or leave it out to use the kernel's."
        raise ShapeError(f"{given}, but the kernel makes {_spelled(actual)}", source.span(source.tree), remedy)


def _field(types: Types, name: str) -> Any:
    return tuple(getattr(each, name) for each in types) if isinstance(types, tuple) else getattr(types, name)


def _as_shapes(declared: Sequence[Any]) -> list[tuple[int, ...]]:
    several = any(isinstance(item, tuple | list) for item in declared)
    return [tuple(shape) for shape in (declared if several else [declared])]


def _as_dtypes(declared: Any) -> list[np.dtype[Any]]:
    return [element_type(each).numpy for each in (declared if isinstance(declared, tuple | list) else [declared])]


def _spelled(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spelled, value))}{',' * (len(value) == 1)})"
    return getattr(value, "__name__", None) or str(value)
