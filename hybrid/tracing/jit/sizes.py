"""Lets a group that keeps meeting new shapes share one compile among them, as a kernel does.

A group's program is always made for exact shapes. Its constants that have changed from trace to trace then become
arguments. The general program runs only with values that make it the exact one again, so it needs no proofs of its own.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from hybrid.dispatch.shapes import EXACT_VARIANTS, ShapeHistory
from hybrid.frontends.signature import Size, TensorArgument
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64, Number
from hybrid.ir.traversal import Access, Names, map_operands, statements, transform
from hybrid.runtime.bounded import BoundedCache

_MOST_FAMILIES = 2048
_SCALING = ("mul", "floordiv", "mod")  # an index is affine only while their constants are known


@dataclass
class _Family:
    """Programs that differ only in their constants."""

    exact_floats: list[list[ir.Const]]  # the first sets of them
    shapes: ShapeHistory = field(default_factory=ShapeHistory)
    changed_floats: set[int] = field(default_factory=set)


class SizeHistory:
    """What the traces of one function have compiled."""

    def __init__(self) -> None:
        self._families = BoundedCache[Hashable, _Family](_MOST_FAMILIES)

    def generalise(self, group: Hashable, program: ir.Program) -> tuple[ir.Program, tuple[int, ...], list[Number]]:
        """The program to compile, the values of its sizes, and those of the scalars that it has gained."""
        constants: list[ir.Const] = []

        def note(constant: ir.Const) -> ir.Expr:
            constants.append(constant)
            return ir.Const(0, constant.dtype)

        outline = _map_constants(program, note)
        floats = [constant for constant in constants if constant.dtype is not INT64]
        if (family := self._families.get((group, outline))) is None:
            family = self._families[group, outline] = _Family([floats])
        family.changed_floats |= {at for at, constant in enumerate(floats) if constant != family.exact_floats[0][at]}
        if floats not in family.exact_floats and len(family.exact_floats) < EXACT_VARIANTS:
            family.exact_floats.append(floats)
        integers = tuple(int(constant.value) for constant in constants if constant.dtype is INT64)
        (general,), values = family.shapes.generalise((TensorArgument(0, INT64, integers),))
        if not values and floats in family.exact_floats:
            return program, (), []
        assert isinstance(general, TensorArgument)

        names = Names(program)
        typical = {each.number: each.typical for each in general.shape if isinstance(each, Size)}
        sizes = [ir.Var(names.fresh("size")) for _ in values]
        scalars = {at: ir.Var(names.fresh("number"), floats[at].dtype) for at in sorted(family.changed_floats)}
        next_integer = (_extent(each, sizes) for each in general.shape)
        next_float = (scalars.get(at, constant) for at, constant in enumerate(floats))
        program = _map_constants(
            program, lambda constant: next(next_integer if constant.dtype is INT64 else next_float)
        )
        planned_for = tuple((size, typical[number]) for number, size in enumerate(sizes))
        program = replace(program, scalars=(*program.scalars, *scalars.values()), sizes=planned_for)
        return program, values, [floats[at].value for at in scalars]


def _extent(number: int | Size, sizes: list[ir.Var]) -> ir.Expr:
    if isinstance(number, int):
        return ir.Const(number)
    return linear.mul(linear.add(sizes[number.number], number.offset), -1 if number.negated else 1)


def _map_constants(program: ir.Program, change: Callable[[ir.Const], ir.Expr]) -> ir.Program:
    """Changes each constant that could as well be an argument, in a fixed order."""

    def operand(expr: ir.Expr) -> ir.Expr:
        return change(expr) if isinstance(expr, ir.Const) and expr.dtype in (INT64, FLOAT32, FLOAT64) else expr

    temporaries = (stmt.buffer for stmt in statements(program.body) if isinstance(stmt, ir.Allocate))
    buffers = {
        old: replace(
            old, shape=tuple(map(operand, old.shape)), strides=old.strides and tuple(map(operand, old.strides))
        )
        for old in (*program.inputs, *program.outputs, *temporaries)
    }

    def visit(node: Any) -> Any:
        if isinstance(node, Access | ir.Allocate):
            node = replace(node, buffer=buffers[node.buffer])
        scales = isinstance(node, ir.Op) and node.dtype is INT64 and node.name in _SCALING
        return node if scales else map_operands(node, operand)

    inputs, outputs = (tuple(buffers[old] for old in each) for each in (program.inputs, program.outputs))
    return replace(program, inputs=inputs, outputs=outputs, body=transform(program.body, visit))
