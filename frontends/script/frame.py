"""The local variables of one call of one function, at the statement that is being translated."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from hybrid.errors import Span
from hybrid.frontends.scopes import parameters_of
from hybrid.frontends.script.arithmetic import joined
from hybrid.frontends.script.comprehensions import COLLECTED, TOTAL, with_comprehensions
from hybrid.frontends.script.desugar import RESULT, desugar
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.storage import Assignments, Storage
from hybrid.frontends.script.trees import assignments, copied
from hybrid.frontends.script.values import Refusal, Value, is_iterator
from hybrid.frontends.script.writer import Arguments, Writer
from hybrid.frontends.signature import NeedsValue
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.traversal import may_fault, touched, walk

_LARGEST_KNOWN = 40  # nodes in an index expression that is substituted for its name


class Unknown(Enum):
    """What can be said of a variable whose value is not known while compiling."""

    STORED = auto()
    PERHAPS_STORED = auto()
    AMBIGUOUS = auto()  # it is not a scalar, and depends on the path taken


class NeedsHome(Exception):
    """A variable has joined its function's `carried`, so the translation must start again."""


@dataclass(frozen=True)
class Binding:
    value: Value | Unknown = Unknown.PERHAPS_STORED
    assignments: Assignments = frozenset()  # those that reach this point
    arguments: Arguments = frozenset()  # those whose values might make it known


Bindings = dict[str, Binding]
UNSET = Binding()


@dataclass(frozen=True)
class Function:
    """A function made ready for translation. Each is prepared once, so its syntax nodes can serve as keys."""

    source: Source
    carried: set[str] = field(default_factory=set, compare=False)  # the variables that `carried.py` gives homes

    @cached_property
    def parameters(self) -> dict[str, ast.arg]:
        return {arg.arg: arg for arg in parameters_of(self.source.tree)}

    @cached_property
    def code(self) -> tuple[list[ast.stmt], ast.expr]:
        return desugar(self.source.tree)

    @cached_property
    def local_names(self) -> set[str]:
        written = with_comprehensions(copied(self.source.tree)).body  # `code` lacks what follows a `return`
        return {target.id for target in assignments([*self.code[0], *written])} | set(self.parameters)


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
                value = one.value if one.value == other.value else _forgotten(one.value, other.value)
                arguments = one.arguments | other.arguments | decided_by
                merged[name] = Binding(value, one.assignments | other.assignments, arguments)
    return merged


def forget(bindings: Bindings, names: Iterable[str]) -> Bindings:
    """The bindings at the head or the end of a block that assigns these names."""
    forgotten = {name: bindings.get(name, UNSET) for name in names}
    return bindings | {name: replace(old, value=_forgotten(old.value)) for name, old in forgotten.items()}


def _forgotten(*states: Value | Unknown) -> Unknown:
    if any(state is Unknown.AMBIGUOUS or not isinstance(state, Scalar | Unknown) for state in states):
        return Unknown.AMBIGUOUS
    return Unknown.PERHAPS_STORED if Unknown.PERHAPS_STORED in states else Unknown.STORED


class Frame:
    def __init__(self, function: Function, call: int, storage: Storage, writer: Writer, shown_at: Span | None) -> None:
        """A function of our own is `shown_at` the user's call of it."""
        self.function, self._call, self._shown_at = function, call, shown_at
        self._storage, self._writer = storage, writer
        self.bindings: Bindings = {}
        self.unrolled: tuple[int, ...] = ()  # the iteration of each unrolled loop around this point
        for name in sorted(function.local_names):
            if (call, name) in storage.tracked:
                writer.emit(ir.Store(self._flag(name), (), build.FALSE))

    @property
    def is_ours(self) -> bool:
        return self._shown_at is not None

    def span(self, node: ast.AST) -> Span:
        return self._shown_at or self.function.source.span(node)

    def number(self, node: ast.AST) -> int:
        """Each copy of a node that inlining or unrolling makes has its own."""
        return self._storage.number((self._call, self.unrolled, node))

    def _flag(self, name: str) -> ir.Buffer:
        return self._writer.scalar(f"{name}_is_set", BOOL, key=(self._call, name))

    def assign(self, target: ast.Name | ast.arg, value: Value) -> None:
        name, number = target.id if isinstance(target, ast.Name) else target.arg, self.number(target)
        if is_iterator(value):
            raise Refusal("an iterator cannot be kept in a variable", "Write it in the `for` statement that uses it.")
        homes = self._storage.define(number, value.type if isinstance(value, Scalar) else None)
        writer, span = self._writer, self.span(target)
        if not isinstance(value, Scalar):
            is_operand = self.is_ours and name in self.function.parameters  # we write none that we read
            self.bindings[name] = Binding(writer.freeze(value, () if is_operand else None), frozenset([number]))
            return
        state = value if _can_stand_for_name(value.expr) else Unknown.STORED
        self.bindings[name] = Binding(state, frozenset([number]), writer.arguments_behind(value.expr))
        if len(homes) != 1:
            value = replace(value, expr=writer.keep(value.expr, span))
        for home in homes:
            writer.emit(ir.Store(writer.scalar(name, home[1], home), (), joined(value, home[1], span), span=span))
        if (self._call, name) in self._storage.tracked:
            writer.emit(ir.Store(self._flag(name), (), build.TRUE))

    def read(self, node: ast.Name) -> Value:
        name = node.id
        label = "the returned value" if name.startswith(RESULT) else f"`{name}`"
        unset = ir.Fault(UnboundLocalError, f"{label} is used before it is assigned", "Give it a value first.")
        binding = self.bindings.get(name)
        if binding is None:
            raise Refusal(unset.message, unset.remedy)
        if not isinstance(binding.value, Unknown):
            return binding.value
        if binding.value is Unknown.AMBIGUOUS or not self._storage.are_scalars(binding.assignments):
            if binding.arguments:
                raise NeedsValue(set(binding.arguments))
            if name in self.function.carried:
                raise _ambiguous(name, label, self.is_ours)
            self.function.carried.add(name)
            raise NeedsHome
        type_, home = self._storage.read(binding.assignments)
        buffer, span = self._writer.scalar(name, type_.dtype, home), self.span(node)
        self._writer.depends(buffer, binding.arguments)
        value: ir.Expr = ir.Load(buffer, span=span)
        if binding.value is Unknown.PERHAPS_STORED and not name.startswith(RESULT):  # every path ends in a return
            self._storage.track((self._call, name))
            is_set = ir.Check(ir.Load(self._flag(name)), (), unset, span=span)
            value = ir.Select(is_set, value, build.const(0, type_.dtype))
        return Scalar.typed(value, type_)


def _can_stand_for_name(expr: ir.Expr) -> bool:
    if isinstance(expr, ir.Const | ir.Var):
        return True
    return expr.dtype is INT64 and not touched(expr) and not may_fault(expr) and len(list(walk(expr))) <= _LARGEST_KNOWN


def _ambiguous(name: str, label: str, is_ours: bool) -> Refusal:
    if is_ours or name.startswith(TOTAL):
        remedy = "Use a method such as `x.sum(axis=0)`, or add to `np.zeros(...)` in a `for` loop."
        return Refusal("the items here must be numbers, since their loop is not unrolled", remedy)
    remedy = "Make it a number on every path, or a tensor on every path, also before the loop. Unpack a tuple."
    if name.startswith(COLLECTED):
        return Refusal("the length of this list depends on data", "Store the items in a tensor, and count them.")
    if name.startswith(RESULT):
        remedy = "Return a number on every path, or a tensor of one shape on every path."
    return Refusal(f"{label} is not always a number, and depends on a run-time branch or loop", remedy)
