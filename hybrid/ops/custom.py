"""`Custom`, MindSpore's later form of a user-defined primitive."""

import ast
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid.array.functions import dtype_of, integers
from hybrid.array.tensor import Tensor
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import call_python
from hybrid.dispatch.kernel import Kernel
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.classify import KINDS
from hybrid.frontends.script.trees import own_nodes
from hybrid.model.operator import dtypes_of, shapes_of
from hybrid.model.primitive import PrimitiveWithInfer, UserDefined
from hybrid.ops.registration import Declaration

_ELSEWHERE = ("aot", "tbe", "aicpu", "julia")
_IN_PLACE = "inplace_assign_output"


class Custom(UserDefined):
    """A `UserDefined` that can have a registration, or whose function can be any Python ("pyfunc")."""

    def __init__(
        self,
        func: Any,
        out_shape: Any = None,
        out_dtype: Any = None,
        func_type: str = "hybrid",
        bprop: Callable[..., Any] | None = None,
        reg_info: Any = None,
    ) -> None:
        if func_type not in ("akg", "pyfunc", *KINDS):
            why = "needs MindSpore's own toolchain" if func_type in _ELSEWHERE else "is unknown"
            raise CompileError(f"func_type {func_type!r} {why}", remedy='Use "hybrid", "akg" or "pyfunc".')
        is_declared = out_shape is not None and out_dtype is not None
        self._is_python = func_type == "pyfunc" and (is_declared or not isinstance(func, Kernel))
        if not self._is_python:
            # "hybrid" is only the default, so it leaves the kind to the source, as "akg" does.
            super().__init__(func, out_shape, out_dtype, None if func_type in ("hybrid", "akg") else func_type)
            if pairs := _returned_inputs(self._kernel):
                self.attrs[_IN_PLACE] = pairs
        elif callable(func) and is_declared:
            PrimitiveWithInfer.__init__(self)
            self._python, self._shape, self._dtype = func, out_shape, out_dtype
            self.attrs |= {"func_name": getattr(func, "__name__", type(func).__name__), "func_type": "pyfunc"}
        else:
            remedy = "Give a callable, out_shape and out_dtype. For no output, both are ()."
            raise CompileError("a pyfunc needs a function, and its results' shapes and dtypes", remedy=remedy)
        self.name, self.bprop = "Custom", bprop
        registered = inspect.unwrap(func, stop=lambda inner: hasattr(inner, "reg_info"))
        self._declaration = Declaration(self.attrs["func_name"], reg_info or getattr(registered, "reg_info", None))
        self.attrs |= self._declaration.defaults()

    def infer_shape(self, *shapes: Any) -> Any:
        return super().infer_shape(*shapes, *[()] * self._wants_more(self._shape, shapes))

    def infer_dtype(self, *dtypes: Any) -> Any:
        return super().infer_dtype(*dtypes, *[None] * self._wants_more(self._dtype, dtypes))

    def _wants_more(self, callback: Any, given: Sequence[Any]) -> int:
        """MindSpore's callbacks have a parameter for each attribute too."""
        if not (self._declaration.attributes and callable(callback)) or isinstance(callback, type):
            return 0
        parameters = inspect.signature(callback).parameters.values()
        required = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        return required - len(given)

    def _run(self, /, *args: Any, **named: Any) -> Any:
        declaration, bound = self._declaration, self
        inputs, values = declaration.split(args, named)
        if values:
            bound = copy.copy(self)
            bound.attrs = self.attrs | values
        declaration.require_attributes(bound.attrs)
        declaration.require_dtypes(inputs)
        others = {name: value for name, value in named.items() if name not in values}
        result = bound._call_python(inputs, others) if self._is_python else bound._call_kernel(inputs, others)
        declaration.require_dtypes(inputs, result if isinstance(result, tuple) else (result,))
        return result

    def _attributes(self) -> Mapping[str, Any]:
        others = {name: value for name, value in super()._attributes().items() if name != _IN_PLACE}
        return self._registered_values() | others

    def _registered_values(self) -> dict[str, Any]:
        return {name: self.attrs[name] for name in self._declaration.attributes if name in self.attrs}

    def _call_kernel(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
        result = super()._run(*inputs, **named)
        if isinstance(result, tuple) or self._shape is None:
            return result
        return (result,) if _is_several(self.infer_shape(*shapes_of(inputs))) else result

    def _call_python(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
        name, shapes = self.attrs["func_name"], self.infer_shape(*shapes_of(inputs))
        types = _result_types(name, shapes, self.infer_dtype(*dtypes_of(inputs)))
        function = self._python.interpret if isinstance(self._python, Kernel) else self._python

        def run(args: Sequence[Any], keywords: Sequence[Any]) -> list[Any]:
            returned = function(*args, **dict(zip(named, keywords, strict=True)))
            results = list(returned) if isinstance(returned, tuple | list) else [returned]
            for place, (result, type_) in enumerate(zip(results, types, strict=False)):
                if isinstance(result, int | float | np.generic):
                    results[place] = Tensor(result, type_.dtype).asnumpy()
            return results if types else []

        given = (*inputs, *self._registered_values().values()), (*named.values(),)
        results = call_python(run, given, types, name)
        return tuple(results) if _is_several(shapes) else results[0] if results else None


def _is_several(shapes: Any) -> bool:
    return isinstance(shapes, tuple | list) and any(isinstance(item, tuple | list) for item in shapes)


def _result_types(name: str, shapes: Any, dtypes: Any) -> list[ArrayType]:
    each_dtype = list(dtypes) if isinstance(dtypes, tuple | list) else [dtypes]
    each_shape = shapes if _is_several(shapes) else [shapes] if each_dtype or shapes else []
    if len(each_shape) != len(each_dtype):
        problem = f"{name} declares {len(each_shape)} shapes, but {len(each_dtype)} dtypes"
        raise ShapeError(problem, remedy="Give one of each for each output.")
    pairs = zip(each_shape, each_dtype, strict=True)
    return [ArrayType(integers(name, "out_shape", shape), dtype_of(name, dtype).numpy) for shape, dtype in pairs]


def _returned_inputs(kernel: Kernel) -> tuple[tuple[int, int], ...]:
    """Each result that is an input, with the positions of both."""
    tree = kernel.hybrid_source.tree
    nodes = list(own_nodes(tree))
    rebound = {t.id for node in nodes if isinstance(node, ast.Assign) for t in node.targets if isinstance(t, ast.Name)}
    names = [parameter.arg for parameter in (*tree.args.posonlyargs, *tree.args.args)]
    returned = [node.value for node in nodes if isinstance(node, ast.Return)]
    pairs = {
        (place, names.index(item.id))
        for value in returned
        for place, item in enumerate(value.elts if isinstance(value, ast.Tuple | ast.List) else [value])
        if isinstance(item, ast.Name) and item.id in names and item.id not in rebound
    }
    return tuple(sorted(pairs))
