"""TVM's scalar functions, such as `te.exp`, where a hybrid function calls them: each stands for an intrinsic."""

import builtins
from collections.abc import Callable
from functools import cache
from typing import Any

from hybrid.frontends.script import intrinsics

_RENAMED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("if_then_else", "Select"), intrinsics.if_then_else),
    **dict.fromkeys(("floordiv", "indexdiv"), intrinsics.floordiv),
    **dict.fromkeys(("floormod", "indexmod"), intrinsics.floormod),
    "all": intrinsics.all_of,
    "any": intrinsics.any_of,
    "const": intrinsics.const,
    "likely": intrinsics.likely,
    "max": builtins.max,
    "min": builtins.min,
    "nearbyint": intrinsics.MATH["round"],
    "round": intrinsics.round_half_away,
}


def intrinsic_for(function: object) -> Callable[..., Any] | None:
    from_tvm = str(getattr(function, "__module__", "")).startswith("hybrid.frontends.tir")
    return _by_identity().get(id(function)) if from_tvm else None


@cache
def _by_identity() -> dict[int, Callable[..., Any]]:
    from hybrid.frontends.tir import expr, reducers
    from hybrid.frontends.tir import intrinsics as tvm_functions  # a plain kernel never loads these

    names = vars(expr) | vars(tvm_functions) | {"max": reducers.max, "min": reducers.min}
    return {id(names[name]): ours for name, ours in (intrinsics.MATH | _RENAMED).items() if name in names}
