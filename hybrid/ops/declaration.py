"""Holds a call of a `Custom` operator to what was registered for it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.errors import CompileError, ShapeError

_PYTHON_TYPES: dict[str, Any] = {"int": int | np.integer, "float": int | float | np.number, "bool": bool, "str": str}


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
