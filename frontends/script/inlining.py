"""Translates a call: an intrinsic becomes what it stands for, and a Python function is inlined."""

import ast
import inspect
from collections.abc import Callable
from functools import partial
from itertools import count
from types import FunctionType

import numpy as np

from hybrid.errors import CompileError, Span
from hybrid.frontends.arrays import primitives, ufuncs
from hybrid.frontends.limits import DEEPEST_CALL
from hybrid.frontends.script import tensors
from hybrid.frontends.script.callees import Callee, callee_of
from hybrid.frontends.script.calls import Intrinsics, bind_arguments
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.frame import Function
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Refusal, Static, Value, describe

Run = Callable[[Function, dict[str, Value], int, Span | None], Value]
_NONE, _UPDATE = Static(None), callee_of(ufuncs.update)


class Inliner:
    def __init__(self, context: Context, run: Run) -> None:
        self._context, self._run, self._intrinsics = context, run, Intrinsics(context)

    def call(self, node: ast.expr, called: Value, args: list[Value], named: dict[str, Value]) -> Value:
        context = self._context
        target = called.value if isinstance(called, Static) else None
        if not callable(target):
            raise Refusal(f"{describe(called)} cannot be called", "Call an intrinsic or a Python function.")
        if isinstance(target, np.ufunc) and (out := named.pop("out", _NONE)) != _NONE:
            result = self.call(node, called, args, named)
            return self._inline(context.storage.number((context.frame.number(node), "out")), _UPDATE, [out, result], {})
        callee = callee_of(target)
        if isinstance(target, partial):
            context.captures.watch((target, "bound"), lambda: (target.args, tuple(target.keywords.items())))
        args = [*map(context.from_python, callee.args), *args]
        named = {name: context.from_python(value) for name, value in callee.keywords.items()} | named
        if callee.function is primitives.elementwise and not named:
            return self._elementwise(context.frame.number(node), args[0], args[1:])
        if (value := self._intrinsics.call(callee.function, args, named)) is not None:
            return value
        if not (callee.is_in_the_language or (callee.is_ours and context.frame.function.is_ours)):
            name = getattr(target, "__name__", type(target).__name__)
            debugging = name in ("print", "breakpoint", "set_trace")
            remedy = "Run the kernel with `.interpret(...)` to use it." if debugging else "Write it as a loop."
            raise Refusal(f"`{name}` cannot be called in a compiled kernel", remedy)
        return self._inline(context.frame.number(node), callee, args, named)

    def _elementwise(self, call: int, formula: Value, operands: list[Value]) -> Value:
        """The formula is inlined wherever an element is asked for, which may be after its caller has returned."""
        assert isinstance(formula, Static)
        context, callee, span, uses = self._context, callee_of(formula.value), self._context.span, count()

        def apply(*numbers: Scalar) -> Scalar:
            outer, context.span = context.span, span
            value = self._inline(context.storage.number((call, next(uses))), callee, [*numbers], {})
            context.span = outer
            return Scalar(context.scalar(value).expr)

        return tensors.apply(context, apply, operands)

    def _inline(self, call: int, callee: Callee, args: list[Value], named: dict[str, Value]) -> Value:
        context = self._context
        if callee.strict and not context.arithmetic.strict:
            raise Refusal("a strict kernel would lose its strictness here", "Make the caller `strict=True` too.")
        try:
            function = context.function(callee.function)
        except CompileError as error:
            raise Refusal(error.problem, error.remedy) from None
        if any(frame.function is function for frame in context.frames):
            raise Refusal("calls are inlined, so they cannot recurse", "Use a loop.")
        if not callee.is_ours and len(context.frames) > DEEPEST_CALL:
            raise Refusal(f"calls nest over {DEEPEST_CALL} deep", "Merge some of the functions.")
        context.count_statement()
        arguments = self._arguments(function.source.function, args, named)
        value = self._run(function, arguments, call, context.span if callee.is_ours else None)
        return context.writer.freeze(value, () if callee.is_ours else None)

    def _arguments(self, function: FunctionType, args: list[Value], named: dict[str, Value]) -> dict[str, Value]:
        context = self._context
        context.captures.attribute(function, "__code__")  # reloading in a notebook replaces it
        signature = inspect.signature(function, follow_wrapped=False)
        given = bind_arguments(function.__name__.lstrip("_"), signature, args, named).arguments
        arguments: dict[str, Value] = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                if given.get(name):
                    raise Refusal("a `**` parameter cannot take values in a kernel", "Name each parameter.")
                arguments[name] = Static({})
            elif name in given or parameter.kind is parameter.VAR_POSITIONAL:
                arguments[name] = given.get(name, ())
            else:
                context.captures.watch((function, "defaults", None), lambda: _defaults(function))
                arguments[name] = context.from_python(parameter.default)
        return arguments


def _defaults(function: FunctionType) -> object:
    return function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
