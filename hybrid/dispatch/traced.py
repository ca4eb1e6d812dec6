"""The operations of an ir_builder or tvm_compute function.

Python may look at any size or number while it is traced. So each new set of them is traced, and only builds are shared.

To share them, each number that a program only computes with becomes a run-time scalar. That is passed the constant's
own value, so the answer cannot change, whichever constants are chosen.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hybrid.dispatch.arguments import as_number, leaf_key
from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.operation import Operation, Specialisation
from hybrid.dispatch.shapes import Described
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.signature import Translation, agrees
from hybrid.frontends.traced.translate import translate
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, Number
from hybrid.ir.rebuilding import Names, map_operands, transform
from hybrid.ir.traversal import touched

# The others are much cheaper with a constant, or are followed by the analysis.
_OPERATORS = frozenset({"add", "sub", "mul", "div", "min", "max", "lt", "le", "gt", "ge", "eq", "ne"})
_MOST_SCALARS = 32


class TracedOperation(Operation):
    is_traced = True

    def translate(self, leaves: Sequence[Any], by_value: Collection[int] = (), in_place: bool = False) -> Translation:
        return super().translate(leaves, range(len(leaves)), in_place)

    def _run_frontend(self, described: Described) -> Translation:
        return translate(self.settings.source, self._arguments(described)[0], self.settings.strict)

    def _key(self, leaves: Sequence[Any]) -> Hashable:
        return tuple([leaf_key(leaf, True) for leaf in leaves])

    def _new_launcher(self, leaves: Sequence[Any]) -> Launcher:
        described = self._describe(leaves, range(len(leaves)))
        exact = self._specialise(described)
        general, sizes = self._history.generalise(described, among=self._describe(leaves, ()))
        if sizes and not self._is_tuned(leaves) and (symbolic := self._symbolic(general, sizes, exact.translation)):
            with suppress(CompileError, ShapeError):  # a back end may need an extent as a constant
                return self._launcher_of(symbolic, sizes, leaves)
        return self._launcher_of(exact, (), leaves)

    def _launcher_of(self, specialisation: Specialisation, sizes: Sequence[int], leaves: Sequence[Any]) -> Launcher:
        numbers = [number for number in map(as_number, leaves) if type(number) in (int, float)]
        translation = with_run_time_operands(specialisation.translation, numbers)
        if not isinstance(shared := self._specialisations.get(translation.program), Specialisation):
            shared = self._specialisations[translation.program] = Specialisation(translation)
        return self._bound(translation, shared, sizes, leaves)

    def _symbolic(self, general: Described, sizes: Sequence[int], exact: Translation) -> Specialisation | None:
        try:
            symbolic = self._specialise(general)
        except Exception:  # the function needs its sizes as Python numbers
            return None
        return symbolic if agrees(symbolic.translation, sizes, exact) else None


def with_run_time_operands(translation: Translation, numbers: Collection[Number]) -> Translation:
    """`numbers` are the call's. Python may have computed any float from a float, as in `1 - rate`."""
    program, has_floats = translation.program, any(isinstance(number, float) for number in numbers)
    names = Names(program)
    values: dict[ir.Var, Number] = {}

    def may_vary(constant: ir.Const) -> bool:
        is_given = constant.value in numbers or (has_floats and constant.dtype.is_float)
        return is_given and constant.dtype is not BOOL and 0 < abs(constant.value) < math.inf  # not an identity

    def lifted(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Const(value, dtype) if may_vary(expr) and len(values) < _MOST_SCALARS:
                values[var := ir.Var(names.fresh("operand"), dtype)] = value
                return var
            case ir.Op(name, args) if name in _OPERATORS and (args[0].dtype is not INT64 or touched(expr)):
                return map_operands(expr, lifted)
            case ir.Op(_, (first, *others)) if not isinstance(first, ir.Const) and touched(first):
                return replace(expr, args=(lifted(first), *others))
            case ir.Cast() | ir.Select():
                return map_operands(expr, lifted)
        return expr

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        if isinstance(node, ir.Store) and (node.buffer.shape or node.buffer.dtype.is_float):  # not a counter
            return replace(node, value=lifted(node.value))
        return replace(node, condition=lifted(node.condition)) if isinstance(node, ir.If) else node

    body = transform(program.body, change)
    program = replace(program, body=body, scalars=(*program.scalars, *values))
    return replace(translation, program=program, constants=tuple(values.values()))
