"""MindSpore's way to declare a custom operator's inputs, attributes and dtypes, and holding a call to that.

A registration is plain data.
"""

import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import Kernel
from hybrid.errors import CompileError, ShapeError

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
_PYTHON_TYPES: dict[str, Any] = {"int": int | np.integer, "float": int | float | np.number, "bool": bool, "str": str}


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


@dataclass(frozen=True)
class _Attribute:
    name: str
    type: str | None
    default: Any
    is_optional: bool

    def checked(self, value: Any) -> Any:
        kind = (self.type or "").lower()
        scalar, is_list = kind.removeprefix("list"), kind.startswith("list")
        if scalar not in _PYTHON_TYPES:
            return value
        items = value if is_list and isinstance(value, tuple | list) else [value]
        if is_list != (items is value) or not all(isinstance(item, _PYTHON_TYPES[scalar]) for item in items):
            raise ShapeError(f"the attribute `{self.name}` is {value!r}", remedy=f"Give a value of type {self.type}.")
        return value if scalar != "float" else list(map(float, items)) if is_list else float(value)


def _attribute(entry: Mapping[str, Any]) -> _Attribute:
    kind, default = entry.get("type"), entry.get("defaultValue", entry.get("default_value"))
    if isinstance(default, str) and kind not in (None, "str"):  # older registrations give every default as text
        is_bare_list = kind.startswith("list") and not default.startswith("[")
        default = _from_json(f"[{default.lower()}]" if is_bare_list else default.lower())
    return _Attribute(entry["name"], kind, default, entry.get("paramType", entry.get("param_type")) == "optional")


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise CompileError(f"{text[:80]!r} in reg_info is not JSON: {error}", remedy="Use CustomRegOp.") from None


def _registrations(reg_info: Any) -> list[Mapping[str, Any]]:
    if isinstance(reg_info, tuple | list):
        return [each for item in reg_info for each in _registrations(item)]
    if isinstance(reg_info, str):
        return _registrations(_from_json(reg_info))
    if not isinstance(reg_info, Mapping | None):
        remedy = "Give what `CustomRegOp().get_op_info()` returns, or a tuple of them."
        raise CompileError(f"reg_info is a {type(reg_info).__name__}", remedy=remedy)
    return [] if reg_info is None else [reg_info]


def _is_tensors(value: Any) -> bool:
    return any(map(_is_tensors, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor | np.ndarray)


def _dtypes_in(value: Any) -> set[str]:
    if isinstance(value, tuple | list):
        return set().union(*map(_dtypes_in, value))
    return {value.dtype.name} if isinstance(value, Tensor | np.ndarray) else set()


class Declaration:
    """The registrations for the CPU. With none, those for the other targets all apply: the function runs anywhere."""

    def __init__(self, name: str, reg_info: Any) -> None:
        everywhere = _registrations(reg_info)
        if len({tuple(entry["name"] for entry in info.get("attr", ())) for info in everywhere}) > 1:
            remedy = "Register the same attributes, in the same order, for every target."
            raise CompileError(f"the registrations of {name} differ in their attributes", remedy=remedy)
        here = [info for info in everywhere if info.get("target") in (None, "CPU")] or everywhere or [{}]
        self._name = name
        self._inputs = sorted(here[0].get("inputs", ()), key=lambda entry: entry.get("index", 0))
        self.attributes = {entry["name"]: _attribute(entry) for entry in here[0].get("attr", ())}
        rows = [row for info in here for row in info.get("dtype_format") or [None]]
        # Each allowed combination of dtypes, inputs first. A registration that lists none allows them all.
        self._rows = [] if None in rows else [[{"float": "float32"}.get(d, d) for d, _ in row] for row in rows]

    def defaults(self) -> dict[str, Any]:
        return {name: each.checked(each.default) for name, each in self.attributes.items() if each.default is not None}

    def split(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """A call's inputs, and the values of the attributes that follow them or are given by name."""
        required = sum(entry.get("paramType", entry.get("param_type")) != "optional" for entry in self._inputs)
        count = len(args)
        if self.attributes:
            count = next((at for at in range(required, count) if not _is_tensors(args[at])), count)
        if len(args) - count > len(self.attributes) or len(args) < required:
            expected = ", ".join([*(str(entry.get("name")) for entry in self._inputs), *self.attributes])
            raise CompileError(f"{self._name} is given {len(args)} arguments", remedy=f"Call it with ({expected}).")
        values = dict(zip(self.attributes, args[count:], strict=False))
        values |= {name: value for name, value in named.items() if name in self.attributes}
        return args[:count], {name: self.attributes[name].checked(value) for name, value in values.items()}

    def require_attributes(self, given: Mapping[str, Any]) -> None:
        if missing := [name for name, each in self.attributes.items() if name not in given and not each.is_optional]:
            remedy = "Pass its value after the tensors, or register a default."
            raise CompileError(f"{self._name} needs the attribute `{missing[0]}`", remedy=remedy)

    def require_dtypes(self, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> None:
        if not self._rows:
            return
        count = len(self._inputs)
        # A dynamic input may also be given as separate tensors.
        given = [*inputs[: count - 1], inputs[count - 1 :]] if count else []
        found = [_dtypes_in(value) for value in (*given, *[None] * (count - len(given)), *outputs)]
        if not any(all(not d or dtypes <= {d} for d, dtypes in zip(row, found, strict=False)) for row in self._rows):
            seen = _spelled(["/".join(sorted(dtypes)) for dtypes in found], count)
            allowed = " or ".join(dict.fromkeys(_spelled(row, count) for row in self._rows))
            remedy = "Convert the inputs with `astype`, or add a `dtype_format` to the registration."
            raise ShapeError(f"{self._name} is registered for {allowed}, but not for {seen}", remedy=remedy)


def _spelled(dtypes: Sequence[str], inputs: int) -> str:
    sides = (dtypes[:inputs], dtypes[inputs:])
    return " -> ".join(f"({', '.join(dtype or 'any' for dtype in side)})" for side in sides if side)
