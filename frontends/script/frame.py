"""The local variables of one call of one function, at the statement that is being translated."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

from hybrid.errors import Span
from hybrid.frontends.script import unboxing, unions
from hybrid.frontends.script.comprehensions import with_comprehensions
from hybrid.frontends.script.desugar import RESULT, desugar
from hybrid.frontends.script.promotion import Scalar, ScalarType
from hybrid.frontends.script.source import Source, package_of
from hybrid.frontends.script.storage import Assignments, Home, Storage, Way
from hybrid.frontends.script.trees import (
    Definition,
    assignments,
    assigns_first,
    copied,
    parameters_of,
    reads,
    with_definitions,
)
from hybrid.frontends.script.unions import Flag, Form
from hybrid.frontends.script.values import Choice, Complex, Items, Refusal, Unknown, Value, is_iterator, kind_of
from hybrid.frontends.script.writer import Arguments, Writer
from hybrid.frontends.signature import NeedsValue
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.traversal import node_count, touched

_IMAGINARY = " imag"
_LARGEST_KNOWN = 40  # nodes in an index expression that is substituted for its name


@dataclass(frozen=True)
class Binding:
    value: Value | Unknown = Unknown.PERHAPS_STORED
    assignments: Assignments = frozenset()  # those that reach this point
    arguments: Arguments = frozenset()  # those whose values might make it known
    may_be_unset: bool = False  # although it has a value


Bindings = dict[str, Binding]
UNSET = Binding()


@dataclass(frozen=True)
class Function:
    """A function made ready for translation. Each is prepared once, so its syntax nodes can serve as keys."""

    source: Source
    _inner: dict[Definition, Function] = field(default_factory=dict, compare=False)

    @cached_property
    def is_ours(self) -> bool:
        return package_of(self.source.function) == "hybrid"

    @cached_property
    def parameters(self) -> dict[str, ast.arg]:
        return {arg.arg: arg for arg in parameters_of(self.source.tree)}

    @cached_property
    def code(self) -> tuple[list[ast.stmt], ast.expr]:
        return desugar(self.source.tree)

    @cached_property
    def local_names(self) -> set[str]:
        written = with_comprehensions(
            with_definitions(copied(self.source.tree))
        ).body  # `code` lacks what follows a `return`
        return {target.id for target in assignments([*self.code[0], *written])} | set(self.parameters)

    @cached_property
    def views(self) -> set[str]:
        """The variables that are only ever given a part of something, which it would be a waste to copy."""
        assigned = [stmt for root in self.code[0] for stmt in ast.walk(root) if isinstance(stmt, ast.Assign)]
        parts = {stmt.targets[0] for stmt in assigned if isinstance(stmt.value, ast.Subscript)}
        return self.local_names - {target.id for target in assignments(self.code[0]) if target not in parts}

    def is_local_to(self, loop: ast.For | ast.While, name: str) -> bool:
        """Whether only the loop's body reads a variable, and each iteration assigns it first."""
        body, result = self.code
        is_inside = reads(name, [*body, result]) == reads(name, loop.body)
        return is_inside and assigns_first(name, loop.body) and not self._inner

    def inner(self, definition: Definition) -> Function:
        return self._inner.setdefault(definition, Function(replace(self.source, tree=definition.tree)))


@dataclass(frozen=True, eq=False)
class Closure:
    """A function that a kernel defines. It reads the variables around it as they are when it is called."""

    definition: Definition
    frame: Frame
    defaults: Mapping[str, Value]


def merge(*paths: Bindings | None, decided_by: Arguments = frozenset()) -> Bindings | None:
    """The bindings where several paths meet. None is a path that is never taken."""
    live = [path for path in paths if path is not None]
    if not live:
        return None
    merged = dict(live[0])
    for path in live[1:]:
        for name in merged | path:
            one, other = merged.get(name, UNSET), path.get(name, UNSET)
            if one is not other:
                value = one.value if _is_same(one.value, other.value) else _forgotten(one.value, other.value)
                arguments = one.arguments | other.arguments | decided_by
                may_be_unset = one.may_be_unset or other.may_be_unset
                merged[name] = Binding(value, one.assignments | other.assignments, arguments, may_be_unset)
    return merged


def _is_same(one: object, other: object) -> bool:
    return one == other and getattr(one, "identity", None) is getattr(other, "identity", None)


def forget(bindings: Bindings, names: Iterable[str]) -> Bindings:
    """The bindings at the head or the end of a block that assigns these names."""
    forgotten = {name: bindings.get(name, UNSET) for name in names}
    return bindings | {name: replace(old, value=_forgotten(old.value)) for name, old in forgotten.items()}


def _forgotten(*states: Value | Unknown) -> Unknown:
    if any(state is Unknown.AMBIGUOUS or not isinstance(state, Scalar | Unknown) for state in states):
        return Unknown.AMBIGUOUS
    return Unknown.PERHAPS_STORED if Unknown.PERHAPS_STORED in states else Unknown.STORED


class Frame:
    def __init__(
        self,
        function: Function,
        call: int,
        storage: Storage,
        writer: Writer,
        shown_at: Span | None,
        closure: Closure | None,
    ) -> None:
        """A function of our own is `shown_at` the user's call of it."""
        self.closure = closure
        self.function, self._call, self._shown_at = function, call, shown_at
        self._storage, self._writer = storage, writer
        self.bindings: Bindings = {}
        self.unrolled: tuple[Hashable, ...] = ()  # which copy this is, of each statement around it that has several
        for name in sorted(self.with_parts(function.local_names)):
            if (call, name) in storage.tracked:
                writer.emit(ir.Store(self._flag(name), (), build.FALSE))

    @property
    def is_hidden(self) -> bool:
        return self._shown_at is not None

    def span(self, node: ast.AST) -> Span:
        return self._shown_at or self.function.source.span(node)

    def number(self, node: Hashable) -> int:
        """Each copy of a node that inlining or unrolling makes has its own."""
        return self._storage.number((self._call, self.unrolled, node))

    def variable(self, name: str) -> tuple[Function, str]:
        """What names it in every call of the function."""
        return self.function, name

    def kept_by(self, way: Way, names: Iterable[str]) -> set[str]:
        ways = self._storage.ways
        return {name for name in names if ways.get(self.variable(name)) is way} if ways else set()

    def owner_of(self, name: str) -> tuple[Frame, str] | None:
        """The call whose variable it is, with its name there. None for a global."""
        if name in self.function.local_names:
            return self, name
        closure = self.closure
        return closure.frame.owner_of(closure.definition.renamed.get(name, name)) if closure else None

    def _flag(self, name: str) -> ir.Buffer:
        return self._writer.scalar(f"{name}_is_set", BOOL, key=(self._call, name))

    def assign(self, target: ast.Name | ast.arg, value: Value) -> None:
        name, number = target.id if isinstance(target, ast.Name) else target.arg, self.number(target)
        if is_iterator(value):
            raise Refusal("an iterator cannot be kept in a variable", "Write it in the `for` statement that uses it.")
        self._assign(name, number, value, self.span(target))

    def with_parts(self, names: set[str]) -> set[str]:
        """With the variables that hold their parts."""
        parts = {part for name in names for part in self._storage.parts((self._call, name))}
        return names | self.with_parts(parts) if parts else names

    def _assign(self, name: str, number: int, value: Value, span: Span) -> None:
        """A variable that is complex on some path keeps its imaginary part in another, which a real number makes 0."""
        storage, variable = self._storage, (self._call, name)
        if isinstance(value, Complex):
            storage.note_complex(number)
            storage.note_part(variable, name + _IMAGINARY)
        if isinstance(value, Scalar | Complex) and name + _IMAGINARY in storage.parts(variable):
            value, imag = value.parts if isinstance(value, Complex) else (value, Scalar.of(False))
            own = storage.number((number, _IMAGINARY))
            homes = {self._buffer(name + _IMAGINARY, home) for home in storage.homes(own)}
            value = self._writer.freeze_number(value) if value.cases or homes & touched(value.expr) else value
            self._assign_scalar(name + _IMAGINARY, own, imag, span)
        if isinstance(value, Scalar):
            self._assign_scalar(name, number, value, span)
        elif isinstance(value, Choice):
            self._assign_choice(name, number, value, span)
        else:
            self._assign_other(name, number, value, span)
        if variable in storage.tracked:
            self._writer.emit(ir.Store(self._flag(name), (), build.TRUE))

    def _assign_choice(self, name: str, number: int, choice: Choice, span: Span) -> None:
        """A number among the options is stored in the variable, as any other is."""
        options, reaching = list(choice.options), {number}
        for position, option in enumerate(options):
            if isinstance(option, Scalar | Complex):
                with self._writer.nested() as block:
                    self._assign(name, own := self._storage.number((number, position)), option, span)
                self._writer.emit(ir.If(build.op("eq", ir.Load(choice.tag), ir.Const(position)), tuple(block)))
                options[position], reaching = Unknown.STORED, reaching | {own}
        self._storage.define_other(number, "other")
        self.bindings[name] = Binding(replace(choice, options=tuple(options)), frozenset(reaching))

    def _assign_other(self, name: str, number: int, value: Value, span: Span) -> None:
        # The library writes nothing that its operands and results read, so they need not be computed yet.
        is_operand = self.is_hidden and (name in self.function.parameters or name.startswith(RESULT))
        value = self._writer.freeze(value, () if is_operand else None)
        is_tuple = isinstance(value, tuple) and kind_of(value) is tuple
        is_tensor = hasattr(value, "shape") and bool(value.shape)
        self._storage.define_other(number, len(cast(Items, value)) if is_tuple else "tensor" if is_tensor else "other")
        self.bindings[name] = Binding(value, frozenset([number]))
        if isinstance(value, tuple) and is_tuple and self.kept_by(Way.BY_PARTS, [name]):
            for position, item in enumerate(value):
                self._storage.note_part((self._call, name), part := f"{name}[{position}]")
                self._assign(part, self._storage.number((number, position)), item, span)

    def _assign_scalar(self, name: str, number: int, value: Scalar, span: Span) -> None:
        writer, before = self._writer, self.bindings.get(name, UNSET)
        value = self._writer.integers.bounded(value)
        self._storage.depths[number] = self._writer.integers.depth_of(value.expr)
        homes = self._storage.define(number, value.types)
        state = value if _can_stand_for_name(value, writer) else Unknown.STORED
        self.bindings[name] = Binding(state, frozenset([number]), writer.arguments_behind(value.expr))
        self._store(name, value, homes, before, span)

    def known(self, name: str) -> Value | Unknown:
        return self.bindings.get(name, UNSET).value

    def update_in_place(self, name: str) -> None:
        """For `name += ...`, which changes an array of rank 0 where it would replace a number."""
        types = self._storage.types_of(self.bindings.get(name, UNSET).assignments)
        unboxing.update_in_place(self._storage, types)

    def is_recurrence(self, target: ast.Name) -> bool:
        """Whether a loop brings this assignment's value round to it again."""
        return self.number(target) in self.bindings.get(target.id, UNSET).assignments

    def _store(self, name: str, value: Scalar, homes: list[Home], before: Binding, span: Span) -> None:
        """One home gets the value itself, with its faults. The others are only kept if something reads them."""
        writer = self._writer
        own = next((home for home in homes if home[1] is value.dtype), None)
        others = [(home, writer.spare(unions.in_form(value, home[1]))) for home in homes if home != own]
        if own is None:
            writer.keep(value.expr, span)
        for home, expr in [*([(own, value.to(value.dtype))] if own else []), *others]:
            buffer = self._buffer(name, home)
            is_set = before.value is not Unknown.PERHAPS_STORED and all(
                home in self._storage.homes(each) for each in before.assignments
            )
            if isinstance(home[1], Flag) and expr == build.FALSE and is_set:
                writer.emit(ir.Update(buffer, (), expr, "and", span=span))  # so that a sum's loop stays a reduction
            else:
                writer.emit(ir.Store(buffer, (), expr, span=span))

    def _buffer(self, name: str, home: Home) -> ir.Buffer:
        form = home[1]
        return self._writer.scalar(*((f"{name}_kind", BOOL) if isinstance(form, Flag) else (name, form)), home)

    def read(self, name: str, span: Span, is_checked: bool = True) -> Value:
        """A sum from `Arithmetic.add_up` is still unfinished."""
        value = self._read(name, span, is_checked)
        if isinstance(value, Scalar) and not self._storage.complexes.isdisjoint(self.bindings[name].assignments):
            is_set = name + _IMAGINARY in self.bindings  # it is not in the first round that sees a complex number
            imag = self._read(name + _IMAGINARY, span, is_checked=False) if is_set else Scalar.of(False)
            return Complex(value, cast(Scalar, imag))
        return value

    def _by_another_way(self, name: str, binding: Binding, span: Span) -> Value:
        """Reads what depends on the path, and is not always a number."""
        if binding.arguments:
            raise NeedsValue(set(binding.arguments))
        storage, variable = self._storage, self.variable(name)
        kind, *others = {storage.others.get(each, "scalar") for each in binding.assignments} or {"other"}
        if isinstance(kind, int) and not others and storage.ways.get(variable, Way.BY_PARTS) is Way.BY_PARTS:
            storage.require(variable, Way.BY_PARTS)
            if all(f"{name}[{position}]" in self.bindings for position in range(kind)):
                return tuple(self.read(f"{name}[{position}]", span) for position in range(kind))
        if kind == "tensor" and not others and name not in self.function.views:
            storage.require(variable, Way.COPIED)
        storage.require(variable, Way.BY_REFERENCE)
        raise _ambiguous(name, self.is_hidden)

    def _read(self, name: str, span: Span, is_checked: bool) -> Value:
        unset = ir.Fault(UnboundLocalError, f"{label_of(name)} is used before it is assigned", "Give it a value first.")
        binding = self.bindings.get(name)
        if binding is None:
            raise Refusal(unset.message, unset.remedy)
        if isinstance(binding.value, Choice):
            raise _ambiguous(name, self.is_hidden)
        if not isinstance(binding.value, Unknown):
            if binding.may_be_unset and not name.startswith(RESULT):
                self._storage.track((self._call, name))
                self._writer.emit(ir.Assert(ir.Load(self._flag(name)), unset, span=span))
            return binding.value
        if (
            binding.value is Unknown.AMBIGUOUS
            or self._storage.scalars_among(binding.assignments) != binding.assignments
        ):
            return self._by_another_way(name, binding, span)
        value = self._stored(name, binding, span)
        is_checked &= not name.startswith(RESULT)  # every path ends in a return
        if (binding.value is Unknown.PERHAPS_STORED or binding.may_be_unset) and is_checked:
            self._storage.track((self._call, name))
            is_set = ir.Check(ir.Load(self._flag(name)), (), unset, span=span)

            def if_set(expr: ir.Expr) -> ir.Expr:
                return ir.Select(is_set, expr, build.const(0, expr.dtype))

            return value.changed(if_set, if_set)
        return value

    def _stored(self, name: str, binding: Binding, span: Span) -> Scalar:
        """Until one of its assignments is seen, a variable has the least type."""
        types = self._storage.types_of(binding.assignments) or (ScalarType(BOOL, weak=True),)

        def load(form: Form, _: bool) -> ir.Expr:
            home = self._storage.read(binding.assignments, form)
            buffer = self._buffer(name, home) if home else self._writer.scalar(name, BOOL)
            self._writer.depends(buffer, binding.arguments)
            if form is INT64:
                whole = [each if each.is_exact_in(INT64) else ScalarType(INT64) for each in types]
                ends = [end for each in whole for end in (ScalarType(INT64) if each.dtype.is_float else each).interval]
                depth = min(self._storage.depths[each] for each in binding.assignments)
                self._writer.integers.note(buffer, (min(ends), max(ends)), depth)
            return ir.Load(buffer, span=span)

        return unions.from_parts(types, load)


def _can_stand_for_name(value: Scalar, writer: Writer) -> bool:
    expr = value.expr
    if value.cases or isinstance(expr, ir.Const | ir.Var):
        return not value.cases
    return expr.dtype is INT64 and writer.is_of_lengths(expr) and node_count(expr) <= _LARGEST_KNOWN


def label_of(name: str) -> str:
    return "the returned value" if name.startswith(RESULT) else f"`{name}`"


def _ambiguous(name: str, is_hidden: bool) -> Refusal:
    label = "a value" if is_hidden else label_of(name)
    problem = f"{label} depends on a run-time branch or loop in a way that is not supported"
    return Refusal(problem, "Give it a value before the loop, and keep numbers, tensors or tuples of one length in it.")
