"""Generated source as numba's IR, for numba or numba.cuda to type and lower.

numba's own way there, through bytecode, gives three times as many statements and takes longer than typing them.
Generated source needs little of Python: numbers, calls, operators, tuples, `if`, `while`, and `for` over a range.
A variable has one type. Each value gets a temporary that dominates its uses, and a variable lives in memory only if it
is read where two paths have met.
"""

import ast
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from numba.core import bytecode, ir

from hybrid.codegen.function import Function, Intrinsic

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.LShift: operator.lshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_PURE = ("op", "convert", "special", "literal", "constant", "divide")  # families whose results may be used again
_HERE = ir.Loc("<hybrid>", 1)
_Label = list[tuple[Any, str]]  # the jumps to a block that has no number yet, each with the field that is to hold it
Callee = Intrinsic | Callable[..., Any]  # the second is one of Python's operators


@dataclass(frozen=True)
class Translation:
    function: Any  # numba's FunctionIR
    callees: dict[str, Callee]  # by the variables that stand for them, which are never assigned


def is_temporary(name: str) -> bool:
    return name[0] == "$"


def translate(function: Function) -> Translation:
    """The source is one function, after any assignments of constants."""
    *constants, definition = ast.parse(function.source).body
    assert isinstance(definition, ast.FunctionDef)
    return _Translator(function.intrinsics).function(constants, definition)


def _assigned(block: Sequence[ast.AST]) -> Iterator[str]:
    for node in block:
        match node:
            case ast.Name(name):
                yield name
            case ast.Assign(targets) | ast.Tuple(targets):
                yield from _assigned(targets)
            case ast.AugAssign(target) | ast.AnnAssign(target):
                yield from _assigned([target])
            case ast.For(target, _, body):
                yield from _assigned([target, *body])
            case ast.If(_, body, otherwise) | ast.While(_, body, otherwise):
                yield from _assigned(body + otherwise)


class _Translator:
    def __init__(self, intrinsics: dict[str, Intrinsic]) -> None:
        self._intrinsics, self._scope = intrinsics, ir.Scope(None, _HERE)
        self._bodies: list[list[Any]] = [[], []]  # of the blocks; the first holds the arguments and the constants
        self._is_reached = True
        self._loops: list[tuple[_Label, _Label]] = []  # where `continue` and `break` go
        self._known: dict[Hashable, Any] = {}  # the temporaries that hold the values of variables and pure calls here
        self._in_memory: set[str] = set()
        self._constants: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}  # the value of each temporary that is a constant
        self._callees: dict[Callee, Any] = {}
        self._serials = count()

    def function(self, constants: list[ast.stmt], definition: ast.FunctionDef) -> Translation:
        for stmt in constants:
            assert isinstance(stmt, ast.Assign) and isinstance(stmt.targets[0], ast.Name)
            self._known[stmt.targets[0].id] = stmt.value
        parameters = [parameter.arg for parameter in definition.args.args]
        for position, name in enumerate(parameters):
            self._assign(name, self._temporary(ir.Arg(name, position, _HERE)))
        self._block([*definition.body, ast.Return(None)])
        self._bodies[0].append(ir.Jump(1, _HERE))

        blocks = {number: ir.Block(self._scope, _HERE) for number in range(len(self._bodies))}
        for block, body in zip(blocks.values(), self._bodies, strict=True):
            block.body = [stmt for stmt in body if self._is_needed(stmt)]
        namespace: dict[str, Any] = {"__name__": "hybrid"}
        exec(f"def {definition.name}({', '.join(parameters)}): pass", namespace)
        identity = bytecode.FunctionIdentity.from_function(namespace[definition.name])
        function = ir.FunctionIR(blocks, False, identity, _HERE, {}, len(parameters), tuple(parameters))
        return Translation(function, {variable.name: callee for callee, variable in self._callees.items()})

    def _is_needed(self, stmt: Any) -> bool:
        return not isinstance(stmt, ir.Assign) or is_temporary(name := stmt.target.name) or name in self._in_memory

    def _block(self, block: Sequence[ast.stmt]) -> None:
        for stmt in block:
            if self._is_reached:
                self._statement(stmt)

    def _statement(self, stmt: ast.stmt) -> None:
        match stmt:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._unpack(target, result)
            case ast.Expr(ast.Call() as call):
                self._value(call)
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self._assign(name, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                self._assign(name, self._value(ast.BinOp(target, op, value)))
            case ast.If(test, then, otherwise):
                self._branch(self._value(test), lambda: self._block(then), lambda: self._block(otherwise))
                self._forget(stmt)
            case ast.For(target, ast.Call(ast.Name("range"), bounds), body):
                self._count(target, bounds, body)
            case ast.While():
                self._loop(stmt)
            case ast.Break() | ast.Continue():
                self._jump(self._loops[-1][isinstance(stmt, ast.Break)])
            case ast.Return(value):
                result = self._temporary(self._value(value) if value else self._constant(None))
                self._end(ir.Return(result, _HERE))
            case _:
                assert isinstance(stmt, ast.Pass | ast.Expr), ast.dump(stmt)

    def _count(self, target: ast.expr, bounds: list[ast.expr], body: list[ast.stmt]) -> None:
        """As a `while`, since numba's iterator is 70 instructions for LLVM to take apart. The step is positive."""
        following, stop, step = variables = [self._fresh(name) for name in ("next", "stop", "step")]
        bounds = [ast.Constant(0), *bounds] if len(bounds) == 1 else bounds
        for variable, bound in zip(variables, [*bounds, ast.Constant(1)], strict=False):
            self._assign(variable.id, self._value(bound))
        advance = [ast.Assign([target], following), ast.AugAssign(following, ast.Add(), step)]
        self._loop(ast.While(ast.Compare(following, [ast.Lt()], [stop]), advance + body, []))

    def _loop(self, loop: ast.While) -> None:
        head, body, after = _Label(), _Label(), _Label()
        self._forget(loop)
        known = dict(self._known)
        self._jump(head)
        self._begin(head)
        number = len(self._bodies) - 1
        self._fork(self._value(loop.test), body, after)
        self._begin(body)
        self._loops.append((head, after))
        self._block(loop.body)
        self._loops.pop()
        self._jump(head)
        for jump, field in head:
            setattr(jump, field, number)
        self._known = known
        self._begin(after)

    def _branch(self, test: Any, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        arms, after, known = (_Label(), _Label()), _Label(), self._known
        self._fork(test, *arms)
        for label, fill in zip(arms, (then, otherwise), strict=True):
            self._known = dict(known)
            self._begin(label)
            if self._is_reached:
                fill()
            self._jump(after)
        self._known = known
        self._begin(after)

    def _begin(self, label: _Label) -> None:
        self._is_reached = bool(label)
        if label:
            for jump, field in label:
                setattr(jump, field, len(self._bodies))
            self._bodies.append([])

    def _end(self, terminator: Any) -> None:
        self._bodies[-1].append(terminator)
        self._is_reached = False

    def _jump(self, label: _Label) -> None:
        if self._is_reached:
            label.append((jump := ir.Jump(None, _HERE), "target"))
            self._end(jump)

    def _fork(self, test: Any, then: _Label, otherwise: _Label) -> None:
        if test.name in self._numbers:
            self._jump(then if self._numbers[test.name] else otherwise)
        else:
            self._end(branch := ir.Branch(test, None, None, _HERE))
            then.append((branch, "truebr"))
            otherwise.append((branch, "falsebr"))

    def _forget(self, stmt: ast.stmt) -> None:
        for name in _assigned([stmt]):
            self._known.pop(name, None)

    def _assign(self, name: str, value: Any) -> None:
        self._known[name] = value
        self._bodies[-1].append(ir.Assign(value, ir.Var(self._scope, name, _HERE), _HERE))

    def _unpack(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            return self._assign(target.id, value)
        assert isinstance(target, ast.Tuple)
        for position, part in enumerate(target.elts):
            self._unpack(part, self._temporary(ir.Expr.static_getitem(value, position, None, _HERE)))
        return None

    def _value(self, expr: ast.expr) -> Any:
        match expr:
            case ast.Name(name):
                if name not in self._known:
                    self._in_memory.add(name)
                    self._known[name] = self._temporary(ir.Var(self._scope, name, _HERE))
                return self._value(known) if isinstance(known := self._known[name], ast.expr) else known
            case ast.Constant(value):
                return self._constant(value)
            case ast.Call(ast.Name(name), args):
                return self._call(self._intrinsics[name], [self._value(arg) for arg in args])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operate(op, self._value(left), self._value(right))
            case ast.UnaryOp(op, operand):
                return self._operate(op, self._value(operand))
            case ast.Tuple(parts):
                return self._temporary(ir.Expr.build_tuple([self._value(part) for part in parts], _HERE))
            case ast.IfExp(test, then, otherwise):
                return self._choice(test, then, otherwise)
            case ast.Compare(low, [first, second], [ast.Name() as middle, high]):
                tests: list[ast.expr] = [ast.Compare(low, [first], [middle]), ast.Compare(middle, [second], [high])]
                return self._value(ast.BoolOp(ast.And(), tests))
            case ast.BoolOp(op, [test, *rest]):  # of bools
                others = ast.BoolOp(op, rest) if len(rest) > 1 else rest[0]
                arms = (others, ast.Constant(False)) if isinstance(op, ast.And) else (ast.Constant(True), others)
                return self._choice(test, *arms)
        raise AssertionError(ast.dump(expr))

    def _choice(self, test: ast.expr, then: ast.expr, otherwise: ast.expr) -> Any:
        result = self._fresh("choice")
        self._statement(ast.If(test, [ast.Assign([result], then)], [ast.Assign([result], otherwise)]))
        return self._value(result)

    def _fresh(self, wanted: str) -> ast.Name:
        return ast.Name(f"{wanted}.{next(self._serials)}")

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        function = _OPERATORS[type(op)]
        if all(operand.name in self._numbers for operand in operands):
            value = function(*(self._numbers[operand.name] for operand in operands))
            if isinstance(value, float) or -(2**63) <= value < 2**63:
                return self._constant(value)
        return self._call(function, list(operands))

    def _call(self, callee: Callee, args: list[Any]) -> Any:
        if (variable := self._callees.get(callee)) is None:
            variable = self._callees[callee] = ir.Var(self._scope, f"$callee{len(self._callees)}", _HERE)
        if (result := self._known.get(key := (variable.name, *[arg.name for arg in args]))) is None:
            result = self._temporary(ir.Expr.call(variable, args, (), _HERE))
            if not isinstance(callee, Intrinsic) or callee.family in _PURE:
                self._known[key] = result
        return result

    def _constant(self, value: Any) -> Any:
        if (spelling := repr(value)) not in self._constants:
            constant = self._constants[spelling] = self._temporary(ir.Const(value, _HERE, use_literal_type=False), 0)
            self._numbers[constant.name] = value
        return self._constants[spelling]

    def _temporary(self, value: Any, block: int = -1) -> Any:
        target = ir.Var(self._scope, f"${next(self._serials)}", _HERE)
        self._bodies[block].append(ir.Assign(value, target, _HERE))
        return target
