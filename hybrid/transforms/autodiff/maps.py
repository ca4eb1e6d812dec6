"""Nests that give a value to every cell of a buffer: fills and copies."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from hybrid.analysis.places import band
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, map_blocks, substitute

Indices = tuple[ir.Expr, ...]


@dataclass(frozen=True)
class Map:
    buffer: ir.Buffer
    counters: tuple[ir.Var, ...]
    value: ir.Expr

    def at(self, indices: Indices) -> ir.Expr:
        return substitute(self.value, dict(zip(self.counters, indices, strict=True)))


def as_map(stmt: ir.Stmt) -> Map | None:
    """Recognises a nest that has one loop for each axis of a buffer, and only stores to it."""
    loops = band(stmt) if isinstance(stmt, ir.For) else []
    match loops[-1].body if loops else (stmt,):
        case (ir.Store(buffer, indices, value),):
            # An axis of one cell has lost its loop.
            axes = [axis for axis in zip(indices, buffer.shape, strict=True) if axis != (build.ZERO, build.ONE)]
            whole = {(loop.var, loop.stop) for loop in loops if loop.start == build.ZERO}
            if len(axes) == len(loops) == len(whole) and whole == set(axes):
                return Map(buffer, tuple(i if isinstance(i, ir.Var) else ir.Var("") for i in indices), value)
    return None


def define(buffer: ir.Buffer, value: Callable[[Indices], ir.Expr], names: Names) -> ir.Block:
    counters = build.counters_for(buffer, names)
    return build.nest(counters, buffer.shape, [ir.Store(buffer, counters, build.cast(value(counters), buffer.dtype))])


def copy(source: ir.Buffer, target: ir.Buffer, names: Names) -> ir.Block:
    return define(target, lambda cell: ir.Load(source, cell), names)


def zeroed(buffer: ir.Buffer, names: Names) -> ir.Block:
    return build.fill(buffer, build.const(0, buffer.dtype), names)


def with_zero_fills(program: ir.Program, buffers: Collection[ir.Buffer], names: Names) -> ir.Program:
    """These temporaries and outputs start at zero, so that all of one can be copied when only a part is in use."""

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result.append(map_blocks(stmt, visit))
            result += zeroed(stmt.buffer, names) if isinstance(stmt, ir.Allocate) and stmt.buffer in buffers else ()
        return tuple(result)

    fills = tuple(stmt for output in program.outputs if output in buffers for stmt in zeroed(output, names))
    return replace(program, body=fills + visit(program.body))


@dataclass(frozen=True)
class Slab:
    """The cells of a buffer that have given indices on some of its axes."""

    whole: ir.Buffer
    fixed: Mapping[int, ir.Expr]

    @property
    def shape(self) -> Indices:
        return self.inside(self.whole.shape)

    def inside(self, indices: Indices) -> Indices:
        """The slab's indices for a cell of the buffer."""
        return tuple(index for axis, index in enumerate(indices) if axis not in self.fixed)

    def outside(self, indices: Indices) -> Indices:
        """The buffer's indices for a cell of the slab."""
        rest = iter(indices)
        return tuple(self.fixed[axis] if axis in self.fixed else next(rest) for axis in range(len(self.whole.shape)))

    def load(self, indices: Indices) -> ir.Load:
        return ir.Load(self.whole, self.outside(indices))
