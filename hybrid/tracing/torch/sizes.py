"""The shapes of a call's results when torch traces it with symbolic sizes.

The kernel is translated with a run-time size for each symbol. One that it needs as a constant is turned into an int,
which makes torch guard on it and trace again for another value.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from hybrid.dispatch.arguments import ArrayType
from hybrid.frontends.signature import Size
from hybrid.ir import nodes as ir
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import walk
from hybrid.runtime.bands import typical_size
from hybrid.tracing.pure_calls import PureCall

Shape = tuple[Any, ...]

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    "square": lambda size: size * size,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_UNKNOWN_SIZE = 64  # stands for one that depends on data


def example(number: Any) -> Any:
    if isinstance(number, torch.SymInt):
        from torch.fx.experimental.symbolic_shapes import optimization_hint  # slow to import, but by now it has been

        return optimization_hint(number, fallback=_UNKNOWN_SIZE)
    return float(number) if isinstance(number, torch.SymFloat) else number


def with_symbols(call: PureCall, types: Sequence[ArrayType], compiled_in: Sequence[Any]) -> PureCall:
    for number in compiled_in:
        if isinstance(number, torch.SymInt):
            int(number)
    symbols = {str(n): n for kind in types for n in kind.shape if isinstance(n, torch.SymInt)}
    if not symbols:
        return call
    shapes = _shapes_with(symbols, call, types)
    free: dict[str, Any] = {}
    for name, symbol in symbols.items() if shapes is None else ():
        if (general := _shapes_with(free | {name: symbol}, call, types)) is None:
            int(symbol)
        else:
            free[name], shapes = symbol, general
    dtypes = (result.dtype for result in call.results)
    return call if shapes is None else replace(call, results=tuple(map(ArrayType, shapes, dtypes)))


def _shapes_with(symbols: Mapping[str, Any], call: PureCall, types: Sequence[ArrayType]) -> list[Shape] | None:
    """None if the kernel cannot leave them all to run time."""
    examples = list(map(example, symbols.values()))
    if min(examples) < ir.SMALLEST_SIZE:
        return None
    sizes = {name: Size(number, typical_size(examples[number])) for number, name in enumerate(symbols)}
    general = [ArrayType(tuple(sizes.get(str(n)) or example(n) for n in t.shape), t.dtype) for t in types]
    try:
        program = call.translate(general, list(map(example, call.numbers)))[0].program
    except Exception:  # a traced function may raise anything when it is given a symbol
        return None
    known = {var: symbol for (var, _), symbol in zip(program.sizes, symbols.values(), strict=True)}
    values = {var.name: value for var, value in zip(known, examples, strict=True)}
    if not all(_is_arithmetic(node) for output in program.outputs for node in walk(output.shape)):
        return None
    exact = [
        ArrayType(tuple(evaluate(n, values) for n in output.shape), output.dtype.numpy) for output in program.outputs
    ]
    if tuple(exact) != call.results:
        return None
    return [tuple(_value(extent, known) for extent in output.shape) for output in program.outputs]


def _is_arithmetic(node: ir.Expr | ir.Stmt) -> bool:
    return isinstance(node, ir.Const | ir.Var) or (isinstance(node, ir.Op) and node.name in _OPERATORS)


def _value(expr: ir.Expr, known: Mapping[ir.Var, Any]) -> Any:
    if isinstance(expr, ir.Op):
        return _OPERATORS[expr.name](*(_value(arg, known) for arg in expr.args))
    return known[expr] if isinstance(expr, ir.Var) else evaluate(expr, {})
