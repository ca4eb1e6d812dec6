"""Passes that users write, and the contexts that add them to `lower` and `build`. TVM's own options are ignored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Self

from hybrid import te, tir
from hybrid.compat.analysis import simplified
from hybrid.compat.modules import building
from hybrid.compat.modules.building import IRModule
from hybrid.compat.modules.module import Module
from hybrid.compat.runtime import Target

Pass = Callable[[IRModule], IRModule]

_ENTERED: ContextVar[tuple[PassContext, ...]] = ContextVar("pass contexts", default=())


_AKG_OPTIONS = ("attrs", "polyhedral", "shape_params", "tuning")


class PassContext:
    def __init__(
        self, opt_level: int = 2, *ignored: object, config: Mapping[str, Any] | None = None, **_: object
    ) -> None:
        self.opt_level, self.config = opt_level, dict(config or {})

    @staticmethod
    def current() -> PassContext:
        return _ENTERED.get()[-1] if _ENTERED.get() else PassContext()

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])


def build_config(add_lower_pass: Iterable[tuple[int, Callable[[tir.Stmt], tir.Stmt]]] = (), **_: object) -> PassContext:
    """TVM 0.6's context, whose passes take and give statements."""
    return PassContext(config={"tir.add_lower_pass": [(phase, _on_bodies(each)) for phase, each in add_lower_pass]})


def prim_func_pass(pass_func: Callable[..., tir.PrimFunc] | None = None, *ignored: object, **_: object) -> Any:
    """A pass that calls `pass_func(function, module, context)` for each function of a module. Also a decorator."""
    if pass_func is None:
        return prim_func_pass
    return partial(_each_function, pass_func)


def _each_function(change: Callable[..., tir.PrimFunc], module: IRModule) -> IRModule:
    return IRModule({name: change(each, module, PassContext.current()) for name, each in module.functions.items()})


def _on_bodies(change: Callable[[tir.Stmt], tir.Stmt]) -> Pass:
    return partial(_each_function, lambda function, *_: function.with_body(change(function.body)))


def Simplify() -> Pass:
    return _on_bodies(simplified)


def Sequential(passes: Sequence[Pass] = (), *ignored: object, **_: object) -> Pass:
    def run(module: IRModule) -> IRModule:
        for each in passes:
            module = each(module)
        return module

    return run


def lower(inp: Any, args: Any = None, name: str = "main", binds: Any = None, simple_mode: bool = False) -> IRModule:
    """`hybrid.lower`, and then the context's passes, in the order of their phases."""
    added = sorted(PassContext.current().config.get("tir.add_lower_pass", ()), key=lambda entry: entry[0])
    return Sequential([each for _, each in added])(building.lower(inp, args, name, binds, simple_mode))


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str = "default_function",
    binds: Any = None,
) -> Module:
    """`hybrid.build`, for the current target if none is given, and with the context's passes."""
    lowered = lower(inputs, args, name, binds) if isinstance(inputs, te.Schedule | tir.PrimFunc) else inputs
    return building.build(lowered, args, target or Target.current(), target_host, name, binds)


def _without_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """AKG's own options steer its scheduler, and are ignored."""

    @wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        return function(*args, **{name: value for name, value in named.items() if name not in _AKG_OPTIONS})

    return call


akg_build, akg_lower = _without_options(build), _without_options(lower)
