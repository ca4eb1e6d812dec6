"""The local variables of one call of one function, at the statement that is being translated."""

import ast
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from hybrid.errors import Span
from hybrid.frontends.script import unions
from hybrid.frontends.script.comprehensions import COLLECTED, TOTAL, with_comprehensions
from hybrid.frontends.script.desugar import RESULT, desugar
from hybrid.frontends.script.integers import GROWN, HIGHEST, LOWEST
from hybrid.frontends.script.promotion import Scalar, ScalarType, joined, union
from hybrid.frontends.script.source import Source, package_of
from hybrid.frontends.script.trees import assignments, copied, parameters_of
from hybrid.frontends.script.unions import Flag, Form
from hybrid.frontends.script.values import Refusal, Value, is_iterator
from hybrid.frontends.script.writer import Arguments, Writer
from hybrid.frontends.signature import NeedsValue
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.traversal import is_arithmetic, node_count

Assignments = frozenset[int]
Home = tuple[int, Form]
Types = tuple[ScalarType, ...]

_FREE_ROUNDS = 8  # after which a union only grows, so that it is sure to settle


class Storage:
    """Where local variables live, and their types.

    A read has the union of the types of the assignments that reach it. Assignments and reads share a buffer only where
    a value passes between them. Loops make this circular, so a function is translated again until nothing here changes.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._types: dict[int, Types] = {}
        self._growths: Counter[Hashable] = Counter()
        self._not_scalars: set[int] = set()
        self._carried: dict[tuple[int, str], Assignments] = {}
        self._merged: dict[Home, Home] = {}
        self._homes: dict[int, dict[Form, Home]] = {}
        self._reads: dict[tuple[Assignments, Form], None] = {}
        self._earlier_reads: dict[tuple[Assignments, Form], None] = {}
        self.depths: dict[int, int] = {}  # for each assignment, as `Integers.depth_of` gave it
        self.tracked: set[Hashable] = set()  # variables that need a run-time record of whether they are assigned
        self.is_guessing = False  # whether this round has read a variable before seeing any assignment to it
        self._round, self._changed = 0, False

    def number(self, place: Hashable) -> int:
        """A name for an assignment, loop or call that is the same in every round."""
        return self._numbers.setdefault(place, len(self._numbers))

    def define(self, assignment: int, types: Types | None) -> list[Home]:
        """Records an assignment (of something other than a scalar, for None), and gives the homes that it fills."""
        if types is None:
            self._changed |= assignment not in self._not_scalars
            self._not_scalars.add(assignment)
            return []
        known = self._types.get(assignment, ())
        before = {each.kind: each for each in known}
        grown = [self._grown(assignment, before.get(each.kind, each), each) for each in types]
        self._types[assignment] = union([*grown, *(known if self._round >= _FREE_ROUNDS else ())])
        self._changed |= self._types[assignment] != known
        return self.homes(assignment)

    def _grown(self, assignment: int, old: ScalarType, new: ScalarType) -> ScalarType:
        """What is known of a value that changes for a second time is given up, as it may change in every round."""
        both = joined(old, new)
        self._growths[assignment, new.kind] += both != old
        if both == old or self._growths[assignment, new.kind] < 2:
            return replace(both, is_total=new.is_total)
        (low, high), (old_low, old_high) = both.interval, old.interval
        lowest = low if low == old_low else -GROWN if low >= -GROWN else LOWEST
        highest = high if high == old_high else GROWN if high <= GROWN else HIGHEST
        return replace(new, came_from=both.came_from, constants=None, bounds=both.bounds and (lowest, highest))

    def types_of(self, assignments: Assignments) -> Types:
        return union(each for assignment in assignments for each in self._types.get(assignment, ()))

    def homes(self, assignment: int) -> list[Home]:
        return list(self._homes.get(assignment, {}).values())

    def carried(self, loop: int, name: str) -> Assignments:
        """The assignments in a loop that its next iteration can see."""
        return self._carried.get((loop, name), frozenset())

    def carry(self, loop: int, name: str, assignments: Assignments) -> None:
        self._changed |= not assignments <= self.carried(loop, name)
        self._carried[loop, name] = assignments | self.carried(loop, name)

    def are_scalars(self, assignments: Assignments) -> bool:
        return self._not_scalars.isdisjoint(assignments)

    def read(self, assignments: Assignments, form: Form) -> Home | None:
        """The home of a read. It has none until one of its assignments is seen."""
        if not assignments:
            self.is_guessing = True
            return None
        self._reads[assignments, form] = None
        return self._find((min(assignments), form))

    def track(self, variable: Hashable) -> None:
        self._changed |= variable not in self.tracked
        self.tracked.add(variable)

    def settle(self) -> bool:
        """Ends a round. Gives whether it was made with the final types and homes."""
        settled = not self._changed and self._reads.keys() == self._earlier_reads.keys()
        self._earlier_reads, self._reads, self._merged, self._homes = self._reads, {}, {}, {}
        self._round, self._changed, self.is_guessing = self._round + 1, False, False
        for reaching, form in self._earlier_reads:
            homes = {self._find((assignment, form)) for assignment in reaching}
            self._merged |= dict.fromkeys(homes, min(homes, key=lambda home: home[0]))
        for reaching, form in self._earlier_reads:
            for assignment in reaching:
                self._homes.setdefault(assignment, {})[form] = self._find((assignment, form))
        return settled

    def _find(self, home: Home) -> Home:
        while self._merged.get(home, home) != home:
            home = self._merged[home]
        return home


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
    def is_hidden(self) -> bool:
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
        writer, before = self._writer, self.bindings.get(name, UNSET)
        if not isinstance(value, Scalar):
            self._storage.define(number, None)
            # The library writes nothing that its operands and results read, so they need not be computed yet.
            is_operand = self.is_hidden and (name in self.function.parameters or name.startswith(RESULT))
            self.bindings[name] = Binding(writer.freeze(value, () if is_operand else None), frozenset([number]))
            return
        value = self._writer.integers.bounded(value)
        self._storage.depths[number] = self._writer.integers.depth_of(value.expr)
        homes = self._storage.define(number, value.types)
        state = value if _can_stand_for_name(value) else Unknown.STORED
        self.bindings[name] = Binding(state, frozenset([number]), writer.arguments_behind(value.expr))
        self._store(name, value, homes, before, self.span(target))
        if (self._call, name) in self._storage.tracked:
            writer.emit(ir.Store(self._flag(name), (), build.TRUE))

    def known(self, name: str) -> Value | Unknown:
        return self.bindings.get(name, UNSET).value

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

    def read(self, node: ast.Name) -> Value:
        """A sum from `Arithmetic.add_up` is still unfinished."""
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
                raise _ambiguous(name, label, self.is_hidden)
            self.function.carried.add(name)
            raise NeedsHome
        value, span = self._stored(name, binding, self.span(node)), self.span(node)
        if binding.value is Unknown.PERHAPS_STORED and not name.startswith(RESULT):  # every path ends in a return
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


def _can_stand_for_name(value: Scalar) -> bool:
    expr = value.expr
    if value.cases or isinstance(expr, ir.Const | ir.Var):
        return not value.cases
    return expr.dtype is INT64 and is_arithmetic(expr) and node_count(expr) <= _LARGEST_KNOWN


def _ambiguous(name: str, label: str, is_hidden: bool) -> Refusal:
    if is_hidden or name.startswith(TOTAL):
        remedy = "Use a method such as `x.sum(axis=0)`, or add to `np.zeros(...)` in a `for` loop."
        return Refusal("the items here must be numbers, since their loop is not unrolled", remedy)
    remedy = "Make it a number on every path, or a tensor on every path, also before the loop. Unpack a tuple."
    if name.startswith(COLLECTED):
        return Refusal("the length of this list depends on data", "Store the items in a tensor, and count them.")
    if name.startswith(RESULT):
        remedy = "Return a number on every path, or a tensor of one shape on every path."
    return Refusal(f"{label} is not always a number, and depends on a run-time branch or loop", remedy)
