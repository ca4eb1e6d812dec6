"""Whether a trace with symbolic sizes may stand for an exact one. Python can branch on a size, so this is checked."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hybrid.analysis.ranges import Ranges
from hybrid.frontends.signature import Translation
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, substitute, transform
from hybrid.transforms.passes.simplify import simplify, simplify_expr


def agrees(general: Translation, sizes: Sequence[int], exact: Translation) -> bool:
    """Whether the general program, given these sizes, is the exact one."""
    same_call = (general.input_positions, general.returns) == (exact.input_positions, exact.returns)
    return same_call and specialised(general.program, sizes) == specialised(exact.program, ())


def specialised(program: ir.Program, sizes: Sequence[int]) -> ir.Program:
    """Simplified, with these values for its sizes."""
    values: dict[ir.Var, ir.Expr] = {var: ir.Const(n) for (var, _), n in zip(program.sizes, sizes, strict=True)}

    def extents(items: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(simplify_expr(substitute(item, values), Ranges({}, {})) for item in items)

    def resized(buffer: ir.Buffer) -> ir.Buffer:
        return replace(buffer, shape=extents(buffer.shape), strides=buffer.strides and extents(buffer.strides))

    return simplify(map_buffers(replace(program, body=substitute(program.body, values), sizes=()), resized))


def map_buffers(program: ir.Program, change: Callable[[ir.Buffer], ir.Buffer]) -> ir.Program:
    def repointed(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return replace(node, buffer=change(node.buffer)) if isinstance(node, Access | ir.Allocate) else node

    inputs, outputs = (tuple(map(change, buffers)) for buffers in (program.inputs, program.outputs))
    return replace(program, inputs=inputs, outputs=outputs, body=transform(program.body, repointed))
