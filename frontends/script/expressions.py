"""Translates expressions. Most give a value and no statements; an inlined call is what can give both."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hybrid.frontends.arrays.catalogue import METHODS
from hybrid.frontends.arrays.lists import LIST_METHODS
from hybrid.frontends.limits import MOST_CONFIGURATIONS
from hybrid.frontends.script import complexes, empty_lists, lists, operations, references, tensors, unboxing, unions
from hybrid.frontends.script.comprehensions import Comprehension
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.desugar import Import
from hybrid.frontends.script.frame import Binding, Bindings, Closure
from hybrid.frontends.script.promotion import Scalar, union
from hybrid.frontends.script.storage import Way
from hybrid.frontends.script.trees import Definition, literal_number, operator_name, unsupported
from hybrid.frontends.script.values import (
    Choice,
    Complex,
    Elementwise,
    Growing,
    Items,
    Refusal,
    Static,
    Value,
    View,
    current,
    describe,
    is_list,
    kind_of,
    like,
    nested,
    within_limit,
)
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.traversal import allocated, may_fault, touched
from hybrid.transforms.passes.simplify import simplify_expr

Run = Callable[[Sequence[ast.stmt]], object]
Call = Callable[[ast.expr, Value, list[Value], dict[str, Value]], Value]
_Arm = Callable[[], Value]


class Expressions:
    def __init__(self, context: Context, call: Call, run: Run) -> None:
        self._context, self._writer, self._call, self._run = context, context.writer, call, run
        self._steps: dict[ast.expr, tuple[int, bool]] = {}  # each `total + term`: the total's side, and if in a loop
        self._totals: set[ast.expr] = set()
        self.assigned: set[ast.expr] = set()  # the values of `Conditional` statements

    def expect_sums(self, target: ast.expr, node: ast.expr) -> None:
        """Notes the sums of a variable into itself, which are left unfinished: see `Arithmetic.add_up`."""
        match target, node:
            case ast.Tuple(targets), ast.Tuple(items) if len(targets) == len(items):
                for pair in zip(targets, items, strict=True):
                    self.expect_sums(*pair)
            case ast.Name(), ast.IfExp(_, then, otherwise):
                self.expect_sums(target, then)
                self.expect_sums(target, otherwise)
            case ast.Name(name), _:
                steps: dict[ast.expr, tuple[int, bool]] = {}
                is_recurrence = self._context.frame.is_recurrence(target)
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    is_right = isinstance(node.op, ast.Add) and getattr(node.right, "id", None) == name
                    steps[node], node = (int(is_right), is_recurrence), node.right if is_right else node.left
                if isinstance(node, ast.Name) and node.id == name:
                    self._steps |= steps
                    self._totals.add(node)

    def _step_of_sum(self, node: ast.BinOp) -> Value:
        context, name, (side, is_recurrence) = self._context, operator_name(node.op), self._steps[node]
        operands = self.in_order([node.left, node.right])
        total, term = operands[side], operands[1 - side]
        if isinstance(total, Scalar):
            if isinstance(term, Scalar) and (
                wide := context.arithmetic.add_up(name, total, term, is_recurrence, context.span)
            ):
                return wide
            operands[side] = context.arithmetic.finished(total, context.span)
        return operations.operate(context, name, operands)

    def value(self, node: ast.expr, is_assigned: bool = False) -> Value:
        with self._context.at(node):
            self._context.count("expressions")
            number = literal_number(node)
            value = self._translate(node) if number is None else self._context.from_python(number)
            if not is_assigned and isinstance(node, ast.Call | ast.IfExp | ast.BoolOp):
                for choice in (each for each in nested([value]) if isinstance(each, Choice)):
                    raise Refusal(f"this is {describe(choice)}, by the path taken", "Assign it to a variable first.")
            return self._writer.bounded(value) if isinstance(value, Scalar) else current(value)

    def truth(self, node: ast.expr) -> ir.Expr:
        with self._context.at(node):
            if isinstance(node, ast.BoolOp):
                return self._context.truth(self._boolean(node, as_truth=True))
            return self._context.truth(self.value(node))

    def in_order(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Left to right: a value is pinned down before a later one's statements can change what it reads."""
        values: list[Value] = []
        for node in nodes:
            with self._writer.nested() as statements:
                if isinstance(node, ast.Starred):
                    more = operations.unpack(self._context, self.value(node.value))
                else:
                    more = [self.value(node)]
            if statements:
                values = [self._writer.freeze(earlier, before=statements) for earlier in values]
                self._writer.emit(*statements)
            values += more
        return [*map(current, values)]

    def _translate(self, node: ast.expr) -> Value:
        context = self._context
        match node:
            case ast.Constant(constant) if not isinstance(constant, bytes):
                return context.from_python(constant)
            case ast.Name(name):
                if (owner := context.frame.owner_of(name)) is None:
                    return context.outer_variable(name)
                value = owner[0].read(owner[1], context.frame.span(node))
                if isinstance(value, Complex):
                    return value.map(lambda part: context.arithmetic.finished(part, context.span))
                is_used = isinstance(value, Scalar) and node not in self._totals
                return context.arithmetic.finished(context.scalar(value), context.span) if is_used else value
            case Definition(tree=tree, defaults=defaults):
                args = tree.args
                names = [each.arg for each in (*args.posonlyargs, *args.args)][::-1][: len(args.defaults)][::-1]
                names += [each.arg for each, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default]
                given = map(self._writer.freeze, self.in_order(defaults))
                return Static(Closure(node, context.frame, dict(zip(names, given, strict=True))))
            case Import(imported=imported):
                load = partial(imported.load, context.frame.function.source.function.__globals__.get("__package__"))
                return context.from_python(context.watch("{0}()", load, key=imported))
            case ast.Tuple(items) | ast.List(items):
                numbered = enumerate(map(self._strictly, self.in_order(items)))
                values = tuple(lists.named(context, (node, position), each) for position, each in numbered)
                return within_limit(values if isinstance(node, ast.Tuple) else Items.of(list, values))
            case ast.BinOp(left, ast.MatMult(), right):
                return self._call(node, Static(np.matmul), self.in_order([left, right]), {})
            case ast.BinOp() if node in self._steps:
                return self._step_of_sum(node)
            case ast.BinOp(left, op, right):
                return operations.operate(context, operator_name(op), self.in_order([left, right]))
            case ast.UnaryOp(ast.Not(), operand):
                return Scalar(build.op("invert", self.truth(operand)), weak=True)
            case ast.UnaryOp(ast.UAdd(), operand):
                return operations.operate(context, "mul", [Scalar.of(1), self.value(operand)])
            case ast.UnaryOp(op, operand):
                return operations.operate(context, operator_name(op), [self.value(operand)])
            case ast.BoolOp():
                return self._boolean(node, as_truth=False)
            case ast.Compare(left, ops, [right, *more]):
                first, second = self.in_order([left, right])
                return self._comparison(first, second, ops, more)
            case ast.IfExp(test, body, orelse):
                return self._conditional(
                    node, self.truth(test), *(partial(self.value, arm, True) for arm in (body, orelse))
                )
            case ast.Attribute(owner, name):
                return operations.attribute(context, self.value(owner), name)
            case ast.Subscript(ast.Attribute(ast.Name() as owner, "shape"), ast.Constant(0)) if context.of_lists and (
                empty_lists.dtype_if_empty(context, array := self.value(owner))
            ):
                return self._call(node, Static(len), [array], {})
            case ast.Subscript():
                return self._selected(node, *self.subscript(node))
            case Comprehension(is_lazy=False):
                return self._consume(node, list)
            case ast.Call(function, [Comprehension() as items], []) if consumer := self._consumer(function, items):
                return self._consume(items, consumer)
            case ast.Call():
                return self._call(node, *self._operands_of_call(node))
        raise unsupported(node.original if isinstance(node, Comprehension) else node)

    def _selected(self, node: ast.Subscript, owner: Value, keys: Sequence[Value | slice]) -> Value:
        context = self._context
        if (key := self._key_among_others(owner, keys)) and isinstance(owner, tuple):
            if (name := f"{references.PICKED} {id(node)}") in context.frame.bindings:
                self._writer.keep(operations.position_in(context, owner, key))  # for its fault
                return context.frame.read(name, context.frame.span(node))
            context.require_constant(key.expr)
            context.storage.require(node, Way.BY_REFERENCE)
        return operations.select(context, owner, keys)

    def _key_among_others(self, owner: Value, keys: Sequence[Value | slice]) -> Scalar | None:
        """The index, if it is not known and picks among a few things that are not all numbers."""
        key = keys[0] if len(keys) == 1 else None
        if not (isinstance(owner, tuple) and isinstance(key, Scalar) and 0 < len(owner) <= MOST_CONFIGURATIONS):
            return None
        is_known = isinstance(simplify_expr(key.expr, self._context.ranges), ir.Const)
        return None if is_known or any(isinstance(item, Scalar) for item in owner) else key

    def picked_in(self, stmt: ast.stmt | ast.expr) -> Bindings:
        """A variable for each such `items[k]` that the statement itself has, and that can be evaluated ahead of it."""
        context, found = self._context, Bindings()
        own = (
            [stmt] if isinstance(stmt, ast.expr) else [n for n in ast.iter_child_nodes(stmt) if isinstance(n, ast.expr)]
        )
        nodes = [node for root in own for node in ast.walk(root)] if context.storage.ways else []
        is_guarded = any(isinstance(node, ast.BoolOp | ast.IfExp) for node in nodes)
        barred = (ast.Call, ast.Subscript) if is_guarded else ast.Call
        for node in nodes if not isinstance(stmt, ast.While) else ():
            name = f"{references.PICKED} {id(node)}"
            if not (isinstance(node, ast.Subscript) and node in context.storage.ways) or name in context.frame.bindings:
                continue
            if any(isinstance(each, barred) for part in (node.value, node.slice) for each in ast.walk(part)):
                continue
            owner, keys = self.subscript(node)
            if (key := self._key_among_others(owner, keys)) and isinstance(owner, tuple):
                tag = self._writer.scalar("which", INT64)
                self._writer.emit(
                    ir.Store(tag, (), build.op("mod", context.integer(key, "an index"), ir.Const(len(owner))))
                )
                found[name] = Binding(Choice(tag, tuple(owner)))
        return found

    def _consumer(self, function: ast.expr, items: Comprehension) -> object:
        with self._writer.nested():
            callee = self._callee_and_values(function, ())[0]
        return next((each for each in items.consumers if callee == Static(each)), None)

    def _consume(self, items: Comprehension, consumer: object) -> Value:
        statements, result = items.as_loops(consumer)
        self._run(statements)
        value = self._writer.freeze(self.value(result))
        if isinstance(value, Growing) and not any(clause.ifs for clause in items.original.generators):
            lists.note_filled(self._context, value)
        if isinstance(value, Items) and consumer is list:
            return Items.of(list, value)  # so that the name which it is given next is its first
        return tuple(value) if consumer is tuple and isinstance(value, tuple) else value

    def _callee_and_values(self, function: ast.expr, operands: Sequence[ast.expr]) -> list[Value]:
        """A tensor's method is a function that takes the tensor first."""
        if not (isinstance(function, ast.Attribute) and (function.attr in METHODS or function.attr in LIST_METHODS)):
            return self.in_order([function, *operands])
        owner, *values = self.in_order([function.value, *operands])
        if is_list(owner) and function.attr in LIST_METHODS:
            return [Static(LIST_METHODS[function.attr]), owner, *values]
        if isinstance(owner, View | Elementwise | Scalar | Complex) and function.attr in METHODS:
            return [Static(METHODS[function.attr]), owner, *values]
        with self._context.at(function):
            return [operations.attribute(self._context, owner, function.attr), *values]

    def _operands_of_call(self, node: ast.Call) -> tuple[Value, list[Value], dict[str, Value]]:
        callee, *values = self._callee_and_values(node.func, [*node.args, *(each.value for each in node.keywords)])
        split = len(values) - len(node.keywords)
        named: dict[str, Value] = {}
        for keyword, value in zip(node.keywords, values[split:], strict=True):
            if keyword.arg:
                named[keyword.arg] = value
            elif not isinstance(value, Static) or self._context.truth(value) != build.FALSE:
                raise Refusal("`**` cannot pass values in a kernel", "Name each argument.")
        return callee, values[:split], named

    def _strictly(self, value: Value) -> Value:
        """An item of a tuple may never be used, but it must still fault."""
        return self._writer.freeze(value) if isinstance(value, Scalar) and may_fault(value.expr) else value

    def _conditional(self, node: ast.expr, condition: ir.Expr, *arms: _Arm) -> Value:
        """One that is assigned, and does not choose between numbers, becomes an `if` statement."""

        def checked(arm: _Arm) -> Value:
            if not isinstance(value := arm(), Scalar | Complex) and not isinstance(condition, ir.Const):
                self._context.require_values(condition)
                if node in self.assigned:
                    self._context.storage.require(node, Way.BRANCHING)
            return value

        return self._choice(condition, *(partial(checked, arm) for arm in arms))

    def in_each_case(self, node: ast.expr, translate: Callable[[], Value]) -> Value:
        """For an expression that stands in no statement, and may read variables that are kept by reference."""
        frame, cases = self._context.frame, references.cases(self._context, node)
        before, outer = frame.bindings, frame.unrolled

        def one(number: int) -> Value:
            frame.bindings, frame.unrolled = cases[number].bindings, (*outer, node, number)
            value = self.in_each_case(node, translate)
            frame.bindings, frame.unrolled = before, outer
            return value

        def from_(number: int) -> Value:
            if number == len(cases) - 1:
                return one(number)
            return self._choice(cases[number].condition, partial(one, number), partial(from_, number + 1))

        if not cases and (picked := self.picked_in(node)):
            frame.bindings = before | picked
            value, frame.bindings = self.in_each_case(node, translate), before
            return value
        return from_(0) if cases else translate()

    def _choice(self, condition: ir.Expr, then: _Arm, otherwise: _Arm) -> Value:
        """Only the chosen arm is evaluated."""
        if isinstance(condition, ir.Const):
            return then() if condition.value else otherwise()
        with self._writer.nested() as first, self._context.new_region():
            a = then()
        with self._writer.nested() as second, self._context.new_region():
            b = otherwise()
        if isinstance(a, Scalar) and isinstance(b, Scalar) and not first and not second:
            return self._writer.bounded(self._context.arithmetic.choose(condition, a, b))
        chosen = self._either(condition, a, b, first, second)
        self._writer.emit(ir.If(condition, tuple(first), tuple(second), span=self._context.span))
        return chosen

    def _either(self, condition: ir.Expr, a: Value, b: Value, first: list[ir.Stmt], second: list[ir.Stmt]) -> Value:
        """A value that is `a` after the first block and `b` after the second, to which it adds the stores."""
        context = self._context
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return like(a, [self._either(condition, *pair, first, second) for pair in zip(a, b, strict=True)])
        if {type(a), type(b)} in ({Complex}, {Complex, Scalar}):
            pairs = zip(*(complexes.as_complex(context.number(each)).parts for each in (a, b)), strict=True)
            return Complex(
                *(context.scalar(self._either(condition, one, other, first, second)) for one, other in pairs)
            )
        is_same = isinstance(a, Static | View | Growing) and a == b
        if is_same and not (isinstance(a, View) and a.buffer in allocated(first)):
            return a
        if isinstance(a, View | Elementwise) and isinstance(b, View | Elementwise) and len(a.shape) == len(b.shape) > 0:
            context.require_values(condition)
            if tensors.dtype_of(context, a) is tensors.dtype_of(context, b):
                return references.either_array(context, (a, b), (first, second))
        if not all(isinstance(each, Scalar) or (isinstance(each, View) and not each.shape) for each in (a, b)):
            context.require_values(condition)
            return references.choice_between(context, (a, b), (first, second))
        writer, numbers = self._writer, [context.integers.bounded(context.scalar(each)) for each in (a, b)]

        def in_each_arm(values: Sequence[ir.Expr], is_spare: bool = True) -> ir.Expr:
            chosen = writer.scalar("chosen", values[0].dtype, is_spare=is_spare)
            for block, value in zip((first, second), values, strict=True):
                writer.depends(chosen, writer.arguments_behind(condition) | writer.arguments_behind(value))
                block.append(ir.Store(chosen, (), value, span=context.span))
            return ir.Load(chosen)

        number = unions.from_parts(
            union(numbers[0].types + numbers[1].types),
            lambda form, is_own: in_each_arm([unions.in_form(number, form) for number in numbers], not is_own),
        )
        return number if context.frame.function.is_ours else unboxing.one_of((a, b), number)

    def _boolean(self, node: ast.BoolOp, as_truth: bool) -> Value:
        def operand(position: int) -> Value:
            item = node.values[position]
            return Scalar(self.truth(item), weak=True) if as_truth else self.value(item)

        def between(low: int, high: int) -> Value:
            # Either operator is associative, and halving keeps a long chain shallow.
            if high - low == 1:
                return operand(low)
            middle = low + 1 if high - low <= 8 else (low + high) // 2
            return self._short_circuit(between(low, middle), is_and, lambda: between(middle, high))

        is_and = isinstance(node.op, ast.And)
        return between(0, len(node.values))

    def _short_circuit(self, first: Value, is_and: bool, rest: _Arm) -> Value:
        decided: Value
        if isinstance(first, Scalar) and first.dtype is BOOL:
            condition, decided = first.expr, Scalar(ir.Const(not is_and, BOOL), first.weak)
        else:
            decided = self._writer.freeze(first)
            condition = self._context.truth(decided)
        arms = (rest, lambda: decided)
        return self._choice(condition, *(arms if is_and else reversed(arms)))

    def _comparison(self, left: Value, right: Value, ops: Sequence[ast.cmpop], more: Sequence[ast.expr]) -> Value:
        if not more:
            return operations.compare(self._context, ops[0], left, right)

        def rest() -> Value:
            return self._comparison(right, self.value(more[0]), ops[1:], more[1:])

        calls_follow = any(isinstance(node, ast.Call) for later in more for node in ast.walk(later))
        if calls_follow and (not isinstance(right, Scalar) or touched(right.expr)):
            left, right = self._writer.freeze(left), self._writer.freeze(right)
        return self._short_circuit(operations.compare(self._context, ops[0], left, right), True, rest)

    def subscript(self, node: ast.Subscript) -> tuple[Value, Sequence[Value | slice]]:
        """What is indexed, and one key for each axis."""
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if any(isinstance(item, ast.Slice) for item in items):
            return self._sliced(node.value, items)
        owner, *keys = self.in_order([node.value, *items])
        unboxing.box(self._context.storage, unboxing.calls_behind(owner))
        if isinstance(node.slice, ast.Tuple) or not isinstance(owner, View | Elementwise):
            return owner, keys
        # To NumPy a tuple is one index for each axis, but a list is several indices along one.
        return owner, keys[0] if isinstance(keys[0], tuple) and issubclass(kind_of(keys[0]), tuple) else keys

    def _sliced(self, indexed: ast.expr, items: Sequence[ast.expr]) -> tuple[Value, Sequence[Value | slice]]:
        if starred := [item for item in items if isinstance(item, ast.Starred)]:
            raise unsupported(starred[0])
        parts = [(item.lower, item.upper, item.step) if isinstance(item, ast.Slice) else (item,) for item in items]
        owner, *values = self.in_order([indexed, *(part for group in parts for part in group if part)])
        remaining = iter(values)
        groups: list[list[Any]] = [[part and next(remaining) for part in group] for group in parts]
        return owner, [slice(*group) if len(group) == 3 else group[0] for group in groups]
