"""The local variables of one call of one function, at the statement that is being translated."""

import ast
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from hybrid.frontends.script.desugar import desugar
from hybrid.frontends.script.flow import Definition, assigned_names, reaching_definitions
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.storage import Storage
from hybrid.frontends.script.values import Counted, Elementwise, Refusal, Value
from hybrid.frontends.script.writer import Writer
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


Bindings = dict[str, Value | Unknown]


@dataclass(frozen=True)
class Function:
    """A function made ready for translation. Each is prepared once, so its syntax nodes can serve as keys."""

    source: Source

    @cached_property
    def parameters(self) -> dict[str, ast.arg]:
        args = self.source.tree.args
        return {
            arg.arg: arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg
        }

    @cached_property
    def code(self) -> tuple[list[ast.stmt], ast.expr]:
        return desugar(self.source.tree)

    @cached_property
    def reaching(self) -> dict[ast.Name, frozenset[Definition]]:
        return reaching_definitions(list(self.parameters.values()), *self.code)

    @cached_property
    def local_names(self) -> set[str]:
        return assigned_names(self.code[0]) | set(self.parameters)


def merge(*paths: Bindings | None) -> Bindings | None:
    """The bindings where several paths meet. None is a path that is never taken."""
    live = [path for path in paths if path is not None]
    if not live:
        return None
    merged: Bindings = {}
    for name in {name: None for path in live for name in path}:
        states = [path.get(name, Unknown.PERHAPS_STORED) for path in live]
        merged[name] = states[0] if all(state == states[0] for state in states) else _forgotten(*states)
    return merged


def forget(bindings: Bindings, names: set[str]) -> Bindings:
    """The bindings at the head or the end of a loop that assigns these names."""
    return bindings | {name: _forgotten(bindings.get(name, Unknown.PERHAPS_STORED)) for name in names}


def _forgotten(*states: Value | Unknown) -> Unknown:
    if any(state is Unknown.AMBIGUOUS or not isinstance(state, Scalar | Unknown) for state in states):
        return Unknown.AMBIGUOUS
    return Unknown.PERHAPS_STORED if Unknown.PERHAPS_STORED in states else Unknown.STORED


class Frame:
    def __init__(self, function: Function, calls: tuple[object, ...], storage: Storage, writer: Writer) -> None:
        self.function, self.calls = function, calls
        self._storage, self._writer = storage, writer
        self.bindings: Bindings = {}
        for name in sorted(function.local_names):
            if (calls, name) in storage.tracked:
                writer.emit(ir.Store(self._flag(name), (), build.FALSE))

    def _flag(self, name: str) -> ir.Buffer:
        return self._writer.scalar(f"{name}_is_set", BOOL, key=(self.calls, name))

    def assign(self, target: Definition, value: Value) -> None:
        name, span = target.id if isinstance(target, ast.Name) else target.arg, self.function.source.span(target)
        if isinstance(value, Elementwise | Counted):
            what = "a range" if isinstance(value, Counted) else "arithmetic on whole tensors"
            raise Refusal(f"{what} cannot be kept in a variable", "Write it where it is used, or use a loop.")
        homes = self._storage.define((self.calls, target), value.type if isinstance(value, Scalar) else None)
        if not isinstance(value, Scalar):
            self.bindings[name] = self._writer.freeze(value)
            return
        is_index = value.dtype is INT64 and not touched(value.expr) and len(list(walk(value.expr))) <= _LARGEST_KNOWN
        known = value.constant is not None or isinstance(value.expr, ir.Var) or (is_index and not may_fault(value.expr))
        if len(homes) != 1:
            value = Scalar(self._writer.keep(value.expr, span), value.weak)
        for home in homes:
            self._writer.emit(ir.Store(self._writer.scalar(name, home[1], home), (), value.to(home[1]), span=span))
        if (self.calls, name) in self._storage.tracked:
            self._writer.emit(ir.Store(self._flag(name), (), build.TRUE))
        self.bindings[name] = value if known else Unknown.STORED

    def read(self, node: ast.Name) -> Value:
        name = node.id
        state = self.bindings.get(name)
        if state is None:
            raise Refusal(f"`{name}` is used before it is assigned", "Give it a value first.")
        if not isinstance(state, Unknown):
            return state
        ordered = sorted(self.function.reaching[node], key=lambda target: (target.lineno, target.col_offset))
        assignments = [(self.calls, target) for target in ordered]
        if state is Unknown.AMBIGUOUS or not self._storage.are_scalars(assignments):
            raise Refusal(
                f"`{name}` is not a scalar, and what it names here depends on a run-time branch or loop",
                "Give each tensor and tuple one name, assigned outside the branch or loop.",
            )
        type_, home = self._storage.read(assignments)
        span = self.function.source.span(node)
        value: ir.Expr = ir.Load(self._writer.scalar(name, type_.dtype, home), span=span)
        if state is Unknown.PERHAPS_STORED:
            self._storage.track((self.calls, name))
            fault = ir.Fault(UnboundLocalError, f"`{name}` is used before it is assigned", "Give it a value first.")
            is_set = ir.Check(ir.Load(self._flag(name)), (), fault, span=span)
            value = ir.Select(is_set, value, build.const(0, type_.dtype))
        return Scalar(value, type_.weak)
