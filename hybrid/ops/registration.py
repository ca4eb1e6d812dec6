"""MindSpore's way to declare a custom operator's inputs, attributes and dtypes. What it makes is plain data."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

from hybrid.dispatch.kernel import Kernel
from hybrid.errors import CompileError

_DTYPES = {"None": "", "BOOL": "bool", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_DTYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_FORMATS = {"None": "", "Default": "DefaultFormat", "5HD": "NC1HWC0", "FracZ": "FRACTAL_Z", "FracNZ": "FRACTAL_NZ"}
_FORMATS |= {name: name for name in ("ND", "NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC")}
_SCALAR_TYPES = ("int", "str", "bool", "float")
_VALUE_TYPES = (*_SCALAR_TYPES, *(f"list{name.title()}" for name in _SCALAR_TYPES))

DataType: Any = type(
    "DataType",
    (),
    {"__doc__": "Pairs of a dtype and a format, such as `F32_Default`. `None` in a name allows any."}
    | {f"{a}_{b}": (dtype, layout) for a, dtype in _DTYPES.items() for b, layout in _FORMATS.items()},
)


def _one_of(role: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise CompileError(f"{role} cannot be {value!r}", remedy=f"Use one of {', '.join(filter(None, choices))}.")
    return value


class CustomRegOp:
    """Each method but the last gives the object back, so that calls chain."""

    def __init__(self, op_name: str = "Custom") -> None:
        self._info: dict[str, Any] = {"op_name": op_name, "inputs": [], "outputs": [], "attr": [], "dtype_format": []}

    def input(self, index: int | None = None, name: str | None = None, param_type: str = "required") -> Self:
        """A "dynamic" input is a list of tensors."""
        return self._add("inputs", index, name, param_type)

    def output(self, index: int | None = None, name: str | None = None, param_type: str = "required") -> Self:
        return self._add("outputs", index, name, param_type)

    def _add(self, side: str, index: int | None, name: str | None, param_type: str) -> Self:
        place = len(self._info[side]) if index is None else index
        if any(entry["index"] == place for entry in self._info[side]):
            raise CompileError(f"two {side} have the index {place}", remedy="Number them from 0.")
        kind = _one_of("param_type", param_type, ("required", "dynamic", "optional"))
        self._info[side].append({"index": place, "name": name or f"{side}[{place}]", "paramType": kind})
        return self

    def attr(
        self,
        name: str,
        param_type: str | None = None,
        value_type: str | None = None,
        default_value: Any = None,
        *,
        value: Any = None,
    ) -> Self:
        """`value` is a later spelling of `default_value`."""
        entry = {
            "name": name,
            "paramType": _one_of("param_type", param_type, (None, "required", "optional")),
            "type": _one_of("value_type", value_type, (None, *_VALUE_TYPES)),
            "defaultValue": value if default_value is None else default_value,
        }
        self._info["attr"].append(entry)
        return self

    def dtype_format(self, *pairs: tuple[str, str]) -> Self:
        """One allowed combination: a `DataType` for each input, and then for each output."""
        wanted = len(self._info["inputs"]) + len(self._info["outputs"])
        if len(pairs) != wanted or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            remedy = f"Declare the inputs and outputs first, and give a DataType for each: {wanted} so far."
            raise CompileError(f"dtype_format is given {pairs}", remedy=remedy)
        for dtype, _ in pairs:
            _one_of("a registered dtype", dtype, (*_DTYPES.values(), "float"))
        self._info["dtype_format"].append(pairs)
        return self

    def target(self, target: str | None = None) -> Self:
        self._info["target"] = _one_of("target", target, (None, "CPU", "GPU", "Ascend"))
        return self

    def fusion_type(self, fusion_type: str) -> Self:
        """Recorded, and nothing more: the loops decide what can be fused."""
        self._info["fusion_type"] = fusion_type
        return self

    def get_op_info(self) -> dict[str, Any]:
        return copy.deepcopy(self._info)


def custom_info_register(*reg_info: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that gives a function the attribute `reg_info`, for `Custom` to find."""

    def register(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        registered: Any = Kernel(function, strict=function.hybrid_strict) if isinstance(function, Kernel) else wrapper
        registered.reg_info = reg_info
        return registered

    return register


def kernel(fn: Callable[..., Any] | None = None, reg_info: Any = None, compile_attrs: Any = None) -> Any:
    """`hybrid.kernel` with MindSpore's arguments. `compile_attrs` steer another compiler, so they are only kept."""
    if not isinstance(compile_attrs, dict | None):
        raise CompileError(f"compile_attrs is a {type(compile_attrs).__name__}", remedy="Give a dict.")
    if fn is None:
        return functools.partial(kernel, reg_info=reg_info, compile_attrs=compile_attrs)
    made: Any = Kernel(fn, strict=getattr(fn, "hybrid_strict", False))
    made.reg_info, made.compile_attrs = reg_info or getattr(fn, "reg_info", None), compile_attrs or {}
    return made
