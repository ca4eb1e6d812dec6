"""Translates assignments: to names, to parts of tensors, and to the items of lists."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from hybrid.frontends.arrays.lists import LIST_METHODS
from hybrid.frontends.arrays.primitives import require_same_kind
from hybrid.frontends.script import lists, selection, tensors, unboxing, views
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.expressions import Call, Expressions
from hybrid.frontends.script.integers import keeps_low_bits, unchecked
from hybrid.frontends.script.masking import may_be_mask, only_calls_ufuncs, without_mask
from hybrid.frontends.script.operations import operate, select, unpack
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.selection import Masked, Place, is_mask
from hybrid.frontends.script.trees import operator_name
from hybrid.frontends.script.values import (
    Elementwise,
    Growing,
    Items,
    Refusal,
    Static,
    Value,
    View,
    describe,
    is_list,
)
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.traversal import written


@dataclass(frozen=True)
class _Item:
    """Of a list, as a target."""

    items: Value
    key: Value | slice


class Assignments:
    def __init__(self, context: Context, expressions: Expressions, call: Call) -> None:
        self._context, self._writer, self._expressions, self._call = context, context.writer, expressions, call

    def assign(self, targets: Sequence[ast.expr], node: ast.expr, following: ast.stmt | None) -> None:
        self._context.name_tensors(targets[0], node)
        if len(targets) == 1 and self._store_where(targets[0], node):
            return
        is_masked = self._is_masked_next(targets, following)
        if len(targets) == 1 and not is_masked:
            self._expressions.expect_sums(targets[0], node)
        value = self._expressions.value(node, is_assigned=True)
        if isinstance(value, Scalar) and is_masked:
            value = unchecked(value)
        if len(targets) > 1:
            value = lists.named(self._context, targets[0], self._writer.freeze(value))
        for target in targets:
            self.bind(target, value)

    def _is_masked_next(self, targets: Sequence[ast.expr], following: ast.stmt | None) -> bool:
        """For `h = h * k + c` before `h &= MASK`, which is as free to wrap as if they were one statement."""
        match targets, following:
            case [ast.Name(name)], ast.Assign([ast.Name(again)], ast.BinOp(ast.Name(left), op, mask)):
                is_plain = all(
                    getattr(node, "id", None) != name and not isinstance(node, ast.Call) for node in ast.walk(mask)
                )
                if name == again == left and isinstance(op, ast.BitAnd | ast.Mod) and is_plain:
                    with self._writer.nested():
                        operand = self._expressions.value(mask)
                    return isinstance(operand, Scalar) and keeps_low_bits(operator_name(op), operand.type)
        return False

    def extend(self, target: ast.Name, node: ast.BinOp) -> None:
        """`+=` and `*=` change a list in place."""
        context, (items, operand) = self._context, self._expressions.in_order([node.left, node.right])
        if isinstance(node.op, ast.Add):
            self._call(node, Static(LIST_METHODS["extend"]), [items, operand], {})
        elif not lists.changed_now(
            context, items, list.__setitem__, slice(None), operate(context, operator_name(node.op), [items, operand])
        ):
            raise Refusal(f"the list `{target.id}` cannot be repeated in place here", "Use `extend` in a loop.")

    def _store_where(self, target: ast.expr, node: ast.expr, op: ast.operator | None = None) -> bool:
        """Translates `y[mask] = ...` or `y[mask] += ...` in one pass if it can, and otherwise emits nothing."""
        context = self._context
        if not (isinstance(target, ast.Subscript) and may_be_mask(context, target.slice)):
            return False
        if not only_calls_ufuncs(context, self._expressions.value, [target, node]):
            return False  # a trial may not change anything
        with self._writer.nested() as statements:
            owner, keys = self._expressions.subscript(target)
            if not (isinstance(owner, View) and is_mask(context, keys[0]) and len(keys) == 1):
                return False
            place = selection.place_of(context, owner, keys)
            assert isinstance(place, Masked)
            value = without_mask(context, self._expressions.value, self._call, place, target.slice, node)
            if value is None or not (op or tensors.is_array(value)):
                return False
            if op:
                value = operate(context, operator_name(op), [place.view, value])
                require_same_kind(tensors.dtype_of(context, value), place.view.dtype)
            if not selection.store_where(context, place, value):
                return False
        self._writer.emit(*statements)
        return True

    def bind(self, target: ast.expr, value: Value) -> None:
        with self._context.at(target):
            match target:
                case ast.Name():
                    for array in value.copy_of if isinstance(value, Scalar) else ():
                        self._context.sharing.copied_for_good(array)
                    self._context.frame.assign(target, lists.named(self._context, target, value))
                case ast.Tuple(items) | ast.List(items):
                    self._bind_each(items, [self._writer.freeze(part) for part in unpack(self._context, value)])
                case ast.Attribute(ast.Name() as name, "shape"):
                    self._reshape(name, value)
                case _:
                    with self._writer.nested() as statements:
                        place = self._target(target)
                    if statements:
                        value = self._writer.freeze(value, before=statements)
                        self._writer.emit(*statements)
                    self._store(place, value)

    def _reshape(self, name: ast.Name, shape: Value) -> None:
        """`x.shape = ...` changes the array object, which is the same as rebinding its only name."""
        context, array = self._context, self._expressions.value(name)
        is_own = isinstance(array, View) and array.buffer in context.writer.tensors
        if not is_own or array in context.other_values(name.id):
            raise Refusal("the shape can be assigned only of a new tensor with one name", "Use `x = x.reshape(...)`.")
        context.frame.assign(name, views.reshaped(context, array, context.shape(shape), is_view=True))

    def _bind_each(self, targets: Sequence[ast.expr], parts: list[Value]) -> None:
        spare = len(parts) - len(targets) + 1
        for position, target in enumerate(targets):
            if isinstance(target, ast.Starred) and spare >= 0:
                parts[position : position + spare] = [Items.of(list, parts[position : position + spare])]
        if len(parts) != len(targets):
            remedy = "Match their number, or pass an argument of the rank that the kernel expects."
            raise Refusal(f"cannot unpack {len(parts)} values into {len(targets)} names", remedy)
        for target, part in zip(targets, parts, strict=True):
            self.bind(target.value if isinstance(target, ast.Starred) else target, part)

    def _target(self, node: ast.expr, is_early: bool = False) -> Place | _Item:
        """One that `is_early` is evaluated before the value, which may change what its mask was worked out from."""
        is_part = isinstance(node, ast.Attribute) and node.attr in ("real", "imag", "flat")
        if is_part and isinstance(view := self._expressions.value(node), View):
            return view
        if not isinstance(node, ast.Subscript):
            raise Refusal("only a name or a tensor's element can be assigned", "Use a local variable.")
        owner, keys = self._expressions.subscript(node)
        if is_list(owner) and len(keys) == 1:
            return _Item(owner, keys[0] if isinstance(keys[0], slice) else self._writer.freeze(keys[0]))
        if not isinstance(owner, View):
            raise Refusal(f"cannot store into {describe(owner)}", "Make a tensor with `allocate`, and store into that.")
        keys = [self._writer.freeze(key) if is_early and isinstance(key, Elementwise) else key for key in keys]
        return selection.place_of(self._context, owner, keys, is_written=True)

    def _store(self, place: Place | _Item, value: Value) -> None:
        context = self._context
        if not isinstance(place, _Item):
            selection.store(context, place, lists.as_array(context, value) if isinstance(value, Growing) else value)
            return
        position, value = getattr(place.key, "constant", None), self._writer.freeze(value)
        if position is None or not lists.changed_now(context, place.items, list.__setitem__, position, value):
            lists.assign(context, lists.require_growing(context, place.items), place.key, value)

    def augment(self, target: ast.expr, op: ast.operator, node: ast.expr) -> None:
        context = self._context
        if self._store_where(target, node, op):
            return
        with context.at(target):
            place = self._target(target, is_early=True)
        if isinstance(place, View):
            self.update(place, op, node)
            return
        found = (
            select(context, place.items, [place.key]) if isinstance(place, _Item) else selection.read(context, place)
        )
        if isinstance(place, _Item) and getattr(place.key, "constant", None) is not None:
            unboxing.box(context.storage, unboxing.calls_behind(found))
        if isinstance(place, _Item) and isinstance(found, View):
            self.update(found, op, node, in_place=True)
            return
        if is_list(found) and isinstance(op, ast.Add):
            self._call(node, Static(LIST_METHODS["extend"]), [found, self._expressions.value(node)], {})
            return
        old = self._writer.freeze(found)
        new = operate(context, operator_name(op), [old, self._expressions.value(node)])
        if not isinstance(place, _Item):
            require_same_kind(tensors.dtype_of(context, new), place.view.dtype)
        self._store(place, new)

    def update(self, view: View, op: ast.operator, node: ast.expr, in_place: bool = False) -> None:
        """An element that is indexed is read and stored as a number. A tensor that has a name is changed `in_place`."""
        context, writer = self._context, self._writer
        view = writer.freeze_view(view) if view.shape else view
        with writer.nested() as statements:
            term = self._expressions.value(node)
        old: Value = view
        if statements:
            old = view = writer.freeze_view(view)
            if not view.shape and view.buffer in written(statements):
                old = context.kept_number(view)
            writer.emit(*statements)
        is_sum = isinstance(op, ast.Add | ast.Sub) and view.dtype is FLOAT32
        if is_sum and isinstance(term, Scalar) and all(each.dtype.is_float and not each.weak for each in term.types):
            term = Scalar(term.expr)  # float32 terms give the same in float64, and one dtype keeps it a reduction
        new = operate(context, operator_name(op), [old, term])
        if view.shape or in_place:
            require_same_kind(tensors.dtype_of(context, new), view.dtype)
        tensors.store(context, view, new, is_array=in_place)
