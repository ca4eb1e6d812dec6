"""The IR as text that reads like Python. It is for people: nothing parses it."""

from collections.abc import Iterator, Sequence

from hybrid.ir import nodes as ir
from hybrid.ir.operators import OPERATORS

_LEVELS = (("<", "<=", ">", ">=", "==", "!="), ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"), ("*", "/", "//", "%"))
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS, 1) for symbol in symbols}
_TIGHTEST = len(_LEVELS) + 1


def show(node: ir.Program | ir.Expr | ir.Stmt) -> str:
    if isinstance(node, ir.Program):
        return "\n".join(_program(node))
    return _expr(node) if isinstance(node, ir.Expr) else "\n".join(_stmt(node))


def _expr(expr: ir.Expr, above: int = 0) -> str:
    match expr:
        case ir.Const(value, dtype):
            return str(dtype.convert(value))
        case ir.Var(name):
            return name
        case ir.Load(buffer, indices):
            return _element(buffer, indices)
        case ir.Window(buffer, indices, shape, passed_as):
            return f"{passed_as}({_element(buffer, indices)}, shape=[{_list(shape)}])"
        case ir.Text(text):
            return repr(text)
        case ir.Cast(value, dtype):
            return f"{dtype}({_expr(value)})"
        case ir.Check(value, bounds):
            return f"check({_list((value, *bounds))})"
        case ir.Select(condition, then, otherwise):
            text, level = f"{_expr(then, 1)} if {_expr(condition, 1)} else {_expr(otherwise)}", 0
        case ir.Op(name, (a, b)) if OPERATORS[name].symbol in _PRECEDENCE:
            level = _PRECEDENCE[OPERATORS[name].symbol]
            text = f"{_expr(a, max(level, 2))} {OPERATORS[name].symbol} {_expr(b, level + 1)}"
        case ir.Op(name, (a,)) if OPERATORS[name].symbol:
            return OPERATORS[name].symbol + _expr(a, _TIGHTEST)
        case ir.Op(name, args):
            return f"{name}({_list(args)})"
    return f"({text})" if level < above else text


def _list(exprs: Sequence[ir.Expr]) -> str:
    return ", ".join(map(_expr, exprs))


def _element(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> str:
    return f"{buffer.name}[{_list(indices)}]" if indices else buffer.name


def _declaration(buffer: ir.Buffer) -> str:
    shape = f"[{_list(buffer.shape)}]" if buffer.shape else ""
    layout = f" strides({_list(buffer.strides)})" if buffer.strides else ""
    scope = f" in {buffer.scope}" if buffer.scope else ""
    return f"{buffer.name}: {buffer.dtype}{shape}{layout}{scope}"


def _suite(header: str, block: ir.Block) -> Iterator[str]:
    yield f"{header}:"
    for line in [line for stmt in block for line in _stmt(stmt)] or ["pass"]:
        yield f"    {line}"


def _stmt(stmt: ir.Stmt) -> Iterator[str]:
    match stmt:
        case ir.Allocate(buffer):
            yield _declaration(buffer)
        case ir.Store(buffer, indices, value):
            yield f"{_element(buffer, indices)} = {_expr(value)}"
        case ir.Update(buffer, indices, value, op):
            prefix = "atomic " if stmt.atomic else ""
            yield f"{prefix}{_element(buffer, indices)} {OPERATORS[op].symbol or op}= {_expr(value)}"
        case ir.For(var, start, stop, body, kind, width):
            form = "range" if kind is ir.LoopKind.SERIAL else f"{kind.value}[{width}]"
            bounds = _list([stop] if start == ir.Const(0) else [start, stop])
            thread = f" on {stmt.thread}" if stmt.thread else ""
            yield from _suite(f"for {var.name} in {form}({bounds}){thread}", body)
        case ir.While(condition, body):
            yield from _suite(f"while {_expr(condition)}", body)
        case ir.If(condition, then, otherwise):
            yield from _suite(f"if {_expr(condition)}", then)
            if otherwise:
                yield from _suite("else", otherwise)
        case ir.Assert(condition):
            yield f"assert {_expr(condition)}"
        case ir.Call(function, args):
            yield f"call({_list((ir.Text(function), *args))})"
        case ir.Break() | ir.Continue() | ir.Barrier():
            yield type(stmt).__name__.lower()


def _program(program: ir.Program) -> Iterator[str]:
    parameters = [*map(_declaration, program.inputs), *(f"{var.name}: {var.dtype}" for var in program.scalars)]
    outputs = ", ".join(map(_declaration, program.outputs))
    return _suite(f"def {program.name}({', '.join(parameters)}) -> ({outputs})", program.body)
