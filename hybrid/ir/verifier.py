"""Checks that a program is well formed: scopes, ranks and types. A failure is a bug in the pass that made it."""

from hybrid.errors import InternalError
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.operators import OPERATORS
from hybrid.ir.printer import show
from hybrid.ir.traversal import Access, blocks, may_fault, operands, touched, walk, written

_LEAVES, _ONLY_IN_CALLS = (ir.Var, ir.Const), (ir.Window, ir.Text)
_Named = ir.Buffer | ir.Var
_Scope = dict[str, _Named]


def verify(program: ir.Program) -> None:
    parameters: _Scope = {var.name: var for var in (*program.scalars, *(size for size, _ in program.sizes))}
    declared = set(parameters)

    def declare(item: ir.Buffer | ir.Var, scope: _Scope, stmt: ir.Stmt) -> None:
        _require(item.name not in declared, f"the name {item.name} is declared twice", stmt)
        declared.add(item.name)
        scope[item.name] = item

    def visit(block: ir.Block, outer: _Scope, in_loop: bool) -> None:
        scope = dict(outer)
        for stmt in block:
            for item in _checked_uses(stmt):
                _require(scope.get(item.name) == item, f"{item.name} is not in scope", stmt)
            for arg in stmt.args if isinstance(stmt, ir.Call) else ():
                is_register = isinstance(arg, ir.Window) and ir.in_register(program, arg.buffer)
                _require(not is_register, "a window is on memory", arg)
            inner = scope
            match stmt:
                case ir.Allocate(buffer):
                    for extent in buffer.shape + (buffer.strides or ()):
                        for item in _checked_uses(extent):
                            _require(parameters.get(item.name) == item, f"{item.name} is not in scope", extent)
                    declare(buffer, scope, stmt)
                case ir.For(var, start, stop, body):
                    _require(start.dtype is stop.dtype is var.dtype is INT64, "a loop counts in int64", stmt)
                    _require(not may_fault((start, stop)), "a loop's bounds cannot fault", stmt)
                    read = touched((start, stop))
                    _require(not read or not read & written(body), "a loop cannot change its bounds", stmt)
                    inner = dict(scope)
                    declare(var, inner, stmt)
                case ir.Break() | ir.Continue():
                    _require(in_loop, "a jump needs a loop", stmt)
            for nested in blocks(stmt):
                visit(nested, inner, in_loop or not isinstance(stmt, ir.If))

    visit((*map(ir.Allocate, program.inputs + program.outputs), *program.body), parameters, in_loop=False)


def _require(holds: bool, rule: str, node: ir.Expr | ir.Stmt) -> None:
    if not holds:
        raise InternalError(f"malformed IR: {rule}, in `{show(node).splitlines()[0]}`", node.span)


@ir.remembered
def _checked_uses(root: ir.Expr | ir.Stmt) -> list[ir.Buffer | ir.Var]:
    """Checks all of a node's own expressions but their scopes, and gives what has to be in scope."""
    nodes = [root, *walk(operands(root))]
    for node in nodes:
        if not isinstance(node, _LEAVES):
            _check_node(node)
    uses = (node.buffer if isinstance(node, Access) else node for node in nodes)
    return list({id(use): use for use in uses if isinstance(use, _Named)}.values())


def _check_node(node: ir.Expr | ir.Stmt) -> None:
    if isinstance(node, Access):
        _require(len(node.indices) == len(node.buffer.shape), "each axis needs one index", node)
        _require(all(index.dtype is INT64 for index in node.indices), "indices are int64", node)
    if not isinstance(node, ir.Call):
        _require(not any(isinstance(arg, _ONLY_IN_CALLS) for arg in operands(node)), "only a call takes it", node)
    if isinstance(node, ir.Store | ir.Update):
        _require(node.value.dtype is node.buffer.dtype, "a stored value has its buffer's dtype", node)
    if isinstance(node, ir.If | ir.While | ir.Assert | ir.Select):
        _require(node.condition.dtype is BOOL, "a condition is a bool", node)
    match node:
        case ir.Op(name, args, dtype):
            row = OPERATORS[name]
            _require(len(args) == row.arity, "wrong number of operands", node)
            operand = args[0].dtype
            _require(all(arg.dtype is operand for arg in args), "operands share one dtype", node)
            _require(row.takes(operand), f"{name} does not take {operand}", node)
            _require(dtype is row.result(operand), "wrong result dtype", node)
        case ir.Select(_, then, otherwise):
            _require(then.dtype is otherwise.dtype, "both arms share one dtype", node)
        case ir.Check(value, bounds):
            _require(len(bounds) in (0, 2), "a check has two bounds or none", node)
            _require(all(bound.dtype is value.dtype for bound in bounds), "bounds have their value's dtype", node)
        case ir.Update(buffer, _, _, op):
            row = OPERATORS[op]
            _require(row.identity is not None and row.takes(buffer.dtype), f"{op} cannot reduce {buffer.dtype}", node)
