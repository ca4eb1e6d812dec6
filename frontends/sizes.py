"""A program's symbolic sizes: where their values come from, and what it becomes once they are known."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hybrid.analysis.ranges import Ranges
from hybrid.frontends.signature import Translation
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, substitute, transform, variables
from hybrid.transforms.passes.simplify import simplify, simplify_expr


class SizeSource(NamedTuple):
    """An axis of a buffer whose extent is `slope * size + rest`, where those two are known by then."""

    size: ir.Var
    buffer: ir.Buffer
    axis: int
    slope: ir.Expr
    rest: ir.Expr


def size_sources(buffers: Sequence[ir.Buffer], known: set[ir.Var]) -> list[SizeSource]:
    """For the sizes that follow from the shapes, in an order in which they can be worked out."""
    options = []
    for buffer in buffers:
        for axis, extent in enumerate(buffer.shape):
            match list(variables(extent) - known):
                case [size] if (slope := linear.slope(extent, size)) and slope != build.ZERO:
                    options.append(SizeSource(size, buffer, axis, slope, substitute(extent, {size: build.ZERO})))
    best = min(options, key=lambda option: not isinstance(option.slope, ir.Const), default=None)
    return [best, *size_sources(buffers, known | {best.size})] if best else []


def agrees(general: Translation, sizes: Sequence[int], exact: Translation) -> bool:
    """Whether the general program, given these sizes, is the exact one. Python can branch on a size."""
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
