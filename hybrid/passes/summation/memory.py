"""Cuts the chains of sums that are kept in memory, such as column sums and scatters.

On the CPU, and within one thread of a GPU, each cell gets a second one for the compensation of Kahan's summation.
What a GPU's threads share is in `gpu.py`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from hybrid.analysis.places import Place, loops_on, map_nested
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.regions import hull, stretch_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind, in_register
from hybrid.ir.traversal import (
    Names,
    accesses,
    allocated,
    clone,
    jumps,
    loops_in,
    map_blocks,
    may_fault,
    touched,
    variables,
    written,
)
from hybrid.passes.summation import chains
from hybrid.passes.summation.chains import Loop

_UNKNOWN_TRIPS = 16
_SIZES_MARGIN = 4  # times their typical values, up to which a nest that is typically short keeps its plain code
_IN_A_THREAD = 64  # cells
_FILL_BYTES = 64


def restart_held_sums(program: ir.Program) -> ir.Program:
    """`s = y[i]`, a loop that adds to `s`, and `y[i] = s` become `s = 0`, the loop, and `y[i] += s`.

    Otherwise the chain would run on unseen through the loops around them, such as one over blocks of terms.
    """

    def visit(block: ir.Block) -> ir.Block:
        result = [map_blocks(stmt, visit) for stmt in block]
        for scalar in (stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.dtype.is_float):
            users = [] if scalar.shape else [at for at, stmt in enumerate(result) if scalar in touched(stmt)]
            if len(users) > 2 and (cell := _held_cell(scalar, result[users[0] : users[-1] + 1])):
                result[users[0]] = chains.cleared(ir.Load(scalar))
                result[users[-1]] = ir.Update(cell.buffer, cell.indices, ir.Load(scalar), "add", span=cell.span)
        return tuple(result)

    return program if program.strict else replace(program, body=visit(program.body))


def _held_cell(scalar: ir.Buffer, stretch: list[ir.Stmt]) -> ir.Load | None:
    match stretch:
        case ir.Store(held, _, ir.Load(buffer, indices) as cell), *between, ir.Store() as last if held == scalar:
            is_sum = all(isinstance(use, ir.Update) and use.op == "add" for use in accesses(between, scalar))
            is_kept = not touched(cell) & written(between) and not may_fault(cell) and bool(indices)
            if is_sum and is_kept and last == ir.Store(buffer, indices, ir.Load(scalar)) and loops_in(between):
                return cell
    return None


@dataclass(frozen=True)
class Sum:
    """A loop that does nothing to a buffer in memory but add to it."""

    loop: Loop
    place: Place
    buffer: ir.Buffer

    @property
    def updates(self) -> list[tuple[ir.Update, list[Loop]]]:
        """Each with the loops around it, from this one inwards."""

        def found(block: ir.Block, around: list[Loop]) -> list[tuple[ir.Update, list[Loop]]]:
            own = [(stmt, around) for stmt in block if isinstance(stmt, ir.Update) and stmt.buffer == self.buffer]
            for stmt in block:
                if isinstance(stmt, ir.If):
                    own += found(stmt.then + stmt.otherwise, around)
                elif isinstance(stmt, Loop):
                    own += found(stmt.body, [*around, stmt])
            return own

        return found(self.loop.body, [self.loop])

    @property
    def revisits(self) -> bool:
        """Whether two of the loop's own iterations may well add to one cell."""
        return any(self.loop in self._term_loops(*each) for each in self.updates)

    def _is_scattered(self, update: ir.Update) -> bool:
        changing = written((self.loop,)) | allocated((self.loop,))
        moving = {loop.var for loop in loops_in((self.loop,))}
        loads = accesses(update.indices)
        return any(load.buffer in changing or variables(load) & moving for load in loads)

    def _term_loops(self, update: ir.Update, around: list[Loop]) -> list[Loop]:
        """Those that the cell does not tell the iteration of: all but the counters that have an axis to themselves."""
        counters = {loop.var: loop for loop in around if isinstance(loop, ir.For)}
        told: set[ir.Var] = set()
        for index in update.indices:
            steps = {var: linear.slope(index, var) for var in variables(index) & counters.keys()}
            if not touched(index) and None not in steps.values():
                told |= self._told_apart({counters[var]: step for var, step in steps.items() if step})
        return [loop for loop in around if not (isinstance(loop, ir.For) and loop.var in told)]

    def _told_apart(self, steps: dict[ir.For, ir.Expr]) -> set[ir.Var]:
        """All of a tiled or flattened index's counters. Of a window's, such as `i + r`, all but the shortest."""
        ranges = Ranges.typical(self.place.program).within(*loops_on(self.place.path), *loops_in((self.loop,)))
        strides = {loop: abs(ranges.interval(step)[1]) for loop, step in steps.items()}
        told, reach = list[ir.For](), 1.0
        for loop in sorted(steps, key=lambda loop: (strides[loop], -chains.most_trips(loop, ranges))):
            if strides[loop] >= reach or not told:
                told.append(loop)
                reach = strides[loop] * chains.most_trips(loop, ranges)
        return {loop.var for loop in told}

    def is_long(self, sizes: Ranges, trips: float | None = None) -> bool:
        """With `trips`, if that were the number of this loop's iterations."""
        ranges = sizes.within(*loops_on(self.place.path), *loops_in((self.loop,)))

        def count(loops: list[Loop]) -> float:
            return math.prod(
                trips if trips and each is self.loop else chains.most_trips(each, ranges) for each in loops
            )

        by_cell: dict[tuple[ir.Expr, ...], float] = {}
        for update, around in self.updates:
            by_cell[update.indices] = by_cell.get(update.indices, 0) + count(self._term_loops(update, around))
        if not any(self._is_scattered(update) for update, _ in self.updates):
            return max(by_cell.values()) > chains.LIMITS.usual.longest
        cells = math.prod(max(1, ranges.interval(length)[0]) for _, length in self.box().values())
        terms, chain = sum(count(around) for _, around in self.updates), sum(by_cell.values())
        return chain > chains.LIMITS.scattered_terms or (
            chain > chains.LIMITS.usual.longest and terms > chains.LIMITS.terms_for_each_cell * cells
        )

    def box(self) -> dict[int, tuple[ir.Expr, ir.Expr]]:
        """The first position and the length of what is reached on each axis, unless that is one position."""
        found, updates = {}, self.updates
        for axis, extent in enumerate(self.buffer.shape):
            indices = {update.indices[axis] for update, _ in updates}
            moving = variables(tuple(indices)) & {loop.var for loop in loops_in((self.loop,))}
            if (
                len(indices) == 1
                and not moving
                and not touched(*indices) & (written((self.loop,)) | allocated((self.loop,)))
            ):
                continue
            loops = ([loop for loop in around if isinstance(loop, ir.For)] for _, around in updates)
            stretch = hull(
                self.place,
                [stretch_of(self.place, u.indices[axis], each) for (u, _), each in zip(updates, loops, strict=True)],
            )
            typical = Ranges.typical(self.place.program)
            is_part = stretch and typical.interval(stretch.length)[1] < typical.interval(extent)[1]
            found[axis] = (
                (stretch.low, build.op("max", stretch.length, build.ZERO))
                if stretch and is_part
                else (build.ZERO, extent)
            )
        return found

    def treated(self, treat: Callable[[], ir.Block], names: Names) -> ir.Block | None:
        """None if its chains are short. If they are only typically so, the loop also stays as it is, under a test."""
        program, loop = self.place.program, self.loop
        if not self.is_long(Ranges.of(program)):
            return None
        if not isinstance(loop, ir.For):
            return treat()
        used = variables([bound for each in loops_in(loop.body) for bound in (each.start, each.stop)])
        margins = {size: (typical, _SIZES_MARGIN * typical) for size, typical in program.sizes if size in used}
        sizes = Ranges(Ranges.typical(program).intervals | margins, {})
        typical = chains.most_trips(loop, Ranges.typical(program).within(*loops_on(self.place.path)))
        is_known = not touched((loop.start, loop.stop)) and not variables((loop.start, loop.stop)) & set(
            program.scalars
        )
        trips = chains.power_of_two_within(2 * typical - 1) if is_known and typical < math.inf else _UNKNOWN_TRIPS
        if self.is_long(sizes, trips):
            return treat()
        while trips < chains.LIMITS.scattered_terms and not self.is_long(sizes, 2 * trips):
            trips *= 2
        tests = [build.op("le", size, ir.Const(most)) for size, (_, most) in margins.items()]
        tests.append(build.op("le", loop.stop, linear.add(loop.start, trips)))
        return (ir.If(build.all_of(tests), clone((loop,), names), treat()),)


def compensate_sums(program: ir.Program) -> ir.Program:
    """Assumes that jammed loops have been written out."""
    names, is_for_gpu = Names(program), any(loop.kind in ir.GPU_KINDS for loop in loops_in(program.body))

    def visit(block: ir.Block, place: Place, done: frozenset[ir.Buffer] = frozenset()) -> ir.Block:
        return tuple(new for stmt in block for new in statement(stmt, place, done))

    def statement(stmt: ir.Stmt, place: Place, done: frozenset[ir.Buffer]) -> ir.Block:
        """Outermost first, so that what one run of an inner loop loses is kept for the next."""
        for buffer in chains.sums_of(stmt) if isinstance(stmt, Loop) else ():
            assert isinstance(stmt, Loop)
            total = Sum(stmt, place, buffer)
            if buffer not in done and not in_register(program, buffer) and suits(total):
                if new := total.treated(lambda total=total: _compensated(total, names), names):  # type: ignore[misc]
                    return visit(new, place, done | {buffer})
        return (map_nested(stmt, place, lambda block, inside: visit(block, inside, done)),)

    def suits(total: Sum) -> bool:
        loop, kinds = total.loop, [outer.kind for outer in loops_on(total.place.path)]
        # Lanes cannot allocate a tensor, so a vector loop does that for the loops inside it.
        if not (total.revisits or (isinstance(loop, ir.For) and loop.kind is LoopKind.VECTOR)):
            return False
        if not is_for_gpu:
            return LoopKind.VECTOR not in kinds or not total.box()
        is_shared = any(each.kind in ir.GPU_KINDS for each in loops_in((loop,))) or any(
            u.atomic for u, _ in total.updates
        )
        cells = linear.product(length for _, length in total.box().values())
        is_small = isinstance(cells, ir.Const) and cells.value <= (_IN_A_THREAD if LoopKind.THREAD in kinds else 1)
        return is_small and not is_shared and LoopKind.MATRIX not in kinds

    return program if program.strict else replace(program, body=visit(program.body, Place(program)))


def _compensated(total: Sum, names: Names) -> ir.Block:
    buffer, box = total.buffer, total.box()
    lost = ir.Buffer(names.fresh(f"{buffer.name}_lost"), buffer.dtype, tuple(length for _, length in box.values()))

    def cell_of(stmt: ir.Stmt) -> tuple[ir.Expr, ...] | None:
        return stmt.indices if isinstance(stmt, ir.Update) and stmt.buffer == buffer else None

    def visit(block: ir.Block) -> ir.Block:
        result = list[ir.Stmt]()
        part: dict[tuple[ir.Expr, ...], ir.Buffer] = {}
        for at, stmt in enumerate(block):
            if (cell := cell_of(stmt)) is None:
                result.append(map_blocks(stmt, visit))
                continue
            assert isinstance(stmt, ir.Update)
            if cell not in part:
                part[cell], setup = chains.zeroed("terms", buffer, names)
                result += setup
            result.append(replace(stmt, buffer=part[cell], indices=()))
            # The rows of a jammed loop add to one cell. They share one compensation.
            later = next((n for n in range(at + 1, len(block)) if cell_of(block[n]) == cell), None)
            if later is None or touched(cell) or jumps(block[at:later]):
                where = tuple(linear.sub(cell[axis], first) for axis, (first, _) in box.items())
                term = ir.Load(part.pop(cell))
                result += chains.compensated(ir.Load(buffer, cell), ir.Load(lost, where), term, names)
        return tuple(result)

    counters = build.counters_for(lost, names)
    fill = build.nest(
        counters[:-1],
        lost.shape[:-1],
        (chains.cleared(ir.Load(lost, counters)),) if not counters else _last_axis(total, lost, counters),
    )
    return ir.Allocate(lost), *fill, replace(total.loop, body=visit(total.loop.body))


def _last_axis(total: Sum, lost: ir.Buffer, counters: tuple[ir.Var, ...]) -> ir.Block:
    loop = ir.For(counters[-1], build.ZERO, lost.shape[-1], (chains.cleared(ir.Load(lost, counters)),))
    is_on_gpu = any(outer.kind in ir.GPU_KINDS for outer in loops_on(total.place.path))
    return (loop if is_on_gpu else replace(loop, kind=LoopKind.VECTOR, width=_FILL_BYTES // lost.dtype.size),)
