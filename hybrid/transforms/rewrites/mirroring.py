"""The rewrite that lets a nest work on a copy of part of a tensor, in a layout that suits it."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import proves, stays_in_range
from hybrid.analysis.limits import tightest_range
from hybrid.analysis.liveness import reads_unwritten
from hybrid.analysis.places import Path, Place, node_paths, scope_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, Names, allocated, may_fault, statements, touched, transform, written
from hybrid.transforms.rewrites.buffers import most_trips
from hybrid.transforms.rewrites.step import Step, replace_loop

_Indices = tuple[ir.Expr, ...]
_Use = tuple[Access, Path]
_Box = list[tuple[ir.Expr, ir.Expr]]  # a start and a stop for each axis


@dataclass(frozen=True)
class Mirror(Step):
    """The loop works on `copy` in place of a box of `buffer`: the box around what it writes, or else what it reads.

    The copy has the buffer's axes in the given order. It is filled first, and written back after, where that matters.
    """

    buffer: str
    order: tuple[int, ...]
    copy: str

    def describe(self) -> str:
        how = "" if list(self.order) == sorted(self.order) else "transposed "
        return f"let {self.loop} work on a {how}copy of its part of {self.buffer}, in {self.copy}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.copy)
        uses = [(n, path) for n, path in node_paths((loop,)) if isinstance(n, Access) and n.buffer.name == self.buffer]
        whole = uses[0][0].buffer if uses else None
        if not whole or whole in allocated(loop.body) or sorted(self.order) != list(range(len(whole.shape) or 1)):
            raise self.refusal("the loop uses no such tensor from outside, or those are not its axes", loop)
        if not whole.shape or any(touched(use.indices) or may_fault(use.indices) for use, _ in uses):
            raise self.refusal("it is a scalar, or its indices depend on data or can fault", loop)
        box, inside = self._mirrored(place, loop, uses)
        lengths = [linear.distance(start, stop) for start, stop in box]
        sweeps = [replace(loop, start=build.ZERO, stop=lengths[axis]) for axis in self.order]
        copy = ir.Buffer(self.copy, whole.dtype, tuple(most_trips(self, sweep, place) for sweep in sweeps))

        def mirrored(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if isinstance(node, Access) and node.buffer == whole and node.indices in inside:
                indices = tuple(linear.sub(node.indices[axis], box[axis][0]) for axis in self.order)
                return replace(node, buffer=copy, indices=indices)
            return node

        names = Names(program)
        names.fresh(self.copy)

        def copying(back: bool) -> ir.Block:
            at = build.counters_for(copy, names)
            cell = ir.Load(whole, tuple(linear.add(start, each) for (start, _), each in zip(box, at, strict=True)))
            twin = ir.Load(copy, tuple(at[axis] for axis in self.order))
            target, source = (cell, twin) if back else (twin, cell)
            return build.nest(at, lengths, [ir.Store(target.buffer, target.indices, source)])

        is_needed = whole in written((loop,)) and not _ends_with(program, loop, whole)
        work = (transform(loop, mirrored), *(copying(back=True) if is_needed else ()))
        fill = copying(back=False)
        if not stays_in_range(place, fill):
            raise self.refusal("the box may reach past the tensor", loop)
        result = replace_loop(program, self.loop, ir.Allocate(copy), *work)
        if reads_unwritten(result, _users(result, copy), among={copy}):
            result = replace_loop(program, self.loop, ir.Allocate(copy), *fill, *work)
            self.require_written(result, list(statements(fill)), loop)
        return result

    def _mirrored(self, place: Place, loop: ir.For, uses: list[_Use]) -> tuple[_Box, set[_Indices]]:
        """The box, and the indices that go to the copy. It grows until no other access can reach into it."""
        inside = {use.indices for use, _ in uses if not isinstance(use, ir.Load)} or {use.indices for use, _ in uses}
        while True:
            box = []
            for axis in range(len(self.order)):
                sites = [(use.indices[axis], path) for use, path in uses if use.indices in inside]
                if not (reach := tightest_range(place, sites)):
                    raise self.refusal("its cells have no known limits", loop)
                box.append(reach)
            others = [(use.indices, path) for use, path in uses if use.indices not in inside]
            intruders = {indices for indices, path in others if not proves(place.within(*path), _misses(indices, box))}
            if not intruders:
                return box, inside
            inside |= intruders


def _misses(indices: _Indices, box: _Box) -> ir.Expr:
    axes = zip(indices, box, strict=True)
    within = (build.op("and", build.op("le", start, at), build.op("lt", at, stop)) for at, (start, stop) in axes)
    return build.op("invert", build.all_of(within))


def _ends_with(program: ir.Program, loop: ir.For, buffer: ir.Buffer) -> bool:
    """Whether the buffer is a temporary of the loop's own block, which nothing after the loop uses."""
    block, _ = scope_of(program, buffer)
    return ir.Allocate(buffer) in block and [stmt for stmt in block if buffer in touched(stmt)][-1] is loop


def _users(program: ir.Program, buffer: ir.Buffer) -> list[ir.Stmt]:
    return [stmt for stmt in statements(program.body) if buffer in touched(stmt)]
