"""Rewrites that move the nest which fills a buffer towards the code which reads it.

Both compute only the elements that are read. That would hide a fault in any other element, so a nest that can fault is
refused, unless the step is `lazy`: a tensor expression is only defined where it is read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from hybrid.analysis.dependence import disturbs
from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.analysis.places import Place, access_paths, band, loops_on, nested
from hybrid.analysis.regions import Stretch, capped, hull, stretch_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import map_operands, redirect, replace_each, substitute
from hybrid.ir.traversal import accesses, bounds_of, find, loops_in, may_fault, results_of, touched, variables, written
from hybrid.transforms.passes.guards import guarded
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop


def _check_movable(step: Step, nest: ir.For, place: Place, across: Sequence[ir.Stmt], lazy: bool) -> list[ir.Buffer]:
    """Gives the buffers that the nest fills, if it would fill them alike anywhere among the statements `across`."""
    results = results_of(nest.body)
    if may_fault(nest) and not lazy:
        raise step.refusal("it can fault", nest)
    for buffer in results:
        if buffer in written(across):
            raise step.refusal(f"{buffer.name} is written again later", nest)
        if reads_old_contents(place, (nest,), buffer):
            raise step.refusal(f"it builds on what {buffer.name} held before", nest)
    if changed := disturbs(place, across, (nest,)):
        raise step.refusal(f"{changed.name} changes before the result is read", nest)
    return results


def _is_temporary(buffer: ir.Buffer, before: ir.Block) -> bool:
    return ir.Allocate(buffer) in before and buffer not in touched(before)


def _without_allocations(block: ir.Block, buffers: Sequence[ir.Buffer]) -> ir.Block:
    return tuple(stmt for stmt in block if not (isinstance(stmt, ir.Allocate) and stmt.buffer in buffers))


@dataclass(frozen=True)
class Inline(Step):
    """The nest at `loop` only stores a value to each element of a temporary. That value replaces each read."""

    lazy: bool = False
    summary = "inline {loop} into its readers"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:

        def inline(block: ir.Block, at: int) -> ir.Block:
            before, rest = block[:at], block[at + 1 :]
            made = written(nest.body)
            end = max((number + 1 for number, stmt in enumerate(rest) if touched(stmt) & made), default=0)
            stores = self._stores(nest)
            results = _check_movable(self, nest, place, rest[:end], self.lazy)
            windows = find(rest[:end], ir.Window)
            needed_whole = touched(bounds_of(loops_in(rest[:end]))) | {window.buffer for window in windows}
            for buffer in results:
                if not _is_temporary(buffer, before) or buffer in needed_whole:
                    raise self.refusal(f"{buffer.name} has to be in memory", nest)

            readers = replace_each(rest[:end], ir.Load, lambda load: _value_at(stores.get(load.buffer), load))
            return (*_without_allocations(before, results), *readers, *rest[end:])

        return edit_block(program, self.loop, inline)

    def _stores(self, nest: ir.For) -> dict[ir.Buffer, ir.Store]:
        loops = band(nest)
        # An element that a guard skips is never written, so nothing reads it.
        body = [
            s for stmt in loops[-1].body for s in (stmt.then + stmt.otherwise if isinstance(stmt, ir.If) else (stmt,))
        ]
        stores = {stmt.buffer: stmt for stmt in body if isinstance(stmt, ir.Store)}
        if not body or len(stores) < len(body) or touched([store.value for store in stores.values()]) & stores.keys():
            raise self.refusal("it does more than store one value to each element", nest)
        if any(isinstance(stmt, ir.If) and may_fault(stmt.condition) for stmt in loops[-1].body):
            raise self.refusal("its guard can fault", nest)
        for buffer, store in stores.items():
            once = {loop.var: loop.start for loop in loops if loop.var not in store.indices}
            repeats = any(linear.extent(loop) != build.ONE for loop in loops if loop.var in once)
            fixed_starts = all(isinstance(start, ir.Const) for start in once.values())
            loop_vars = {index for index in store.indices if isinstance(index, ir.Var)} & {loop.var for loop in loops}
            moving = [index for index in store.indices if not isinstance(index, ir.Const)]
            if repeats or not fixed_starts or len(loop_vars) < len(moving):
                raise self.refusal(f"its loops are not the axes of {buffer.name}", nest)
            stores[buffer] = substitute(store, once)
        return stores


def _value_at(store: ir.Store | None, load: ir.Load) -> ir.Expr:
    if store is None:
        return load
    pairs = list(zip(store.indices, load.indices, strict=True))
    value = substitute(store.value, {loop_var: index for loop_var, index in pairs if isinstance(loop_var, ir.Var)})
    always_used = set() if find(store.value, ir.Select) else variables(store.value)
    for loop_var, index in pairs:
        if may_fault(index) and loop_var not in always_used:
            value = ir.Select(build.op("eq", index, index), value, build.const(0, value.dtype))
    return value


@dataclass(frozen=True)
class ComputeAt(Step):
    """The nest at `loop` moves to the start of the body of a later loop, `at`, and fills only what that body reads.

    With no `at` it stays where it is, and fills only what the rest of its block reads. Its loops keep their names and
    have fixed lengths, with guards at the edges. A buffer that nothing else needs shrinks, and moves with it.
    """

    at: str = ""
    lazy: bool = False

    def describe(self) -> str:
        return f"compute {self.loop} at {self.at}" if self.at else f"narrow {self.loop} to what is read"

    def rewrite(self, program: ir.Program, nest: ir.For, home: Place) -> ir.Program:

        def move(block: ir.Block, position: int) -> ir.Block:
            before, rest = block[:position], block[position + 1 :]
            across, readers, place = self._destination(program, nest, home, rest)
            results = _check_movable(self, nest, home, across if self.at else (), self.lazy)
            for buffer in results:
                if len(accesses(across, buffer)) > len(accesses(readers, buffer)):
                    raise self.refusal(f"{buffer.name} is also read outside {self.at}", nest)
            if not touched(readers) & set(results) or written(readers) & set(results):
                raise self.refusal("the code there does not just read its results", nest)
            later = touched(rest[len(across) :])
            shrinking = [buffer for buffer in results if _is_temporary(buffer, before) and buffer not in later]
            body = _narrowed(nest, results, shrinking, readers, place)
            if self.at:
                target = replace(self.find(program, self.at)[0], body=body)
                body = replace_loop(replace(program, body=across), self.at, target).body
            for buffer in results:
                if buffer not in shrinking and not overwrites(home, body, buffer):
                    raise self.refusal(f"all of {buffer.name} is needed, and only a part may be computed there", nest)
            return (*_without_allocations(before, shrinking), *body, *rest[len(across) :])

        return edit_block(program, self.loop, move)

    def _destination(
        self, program: ir.Program, nest: ir.For, home: Place, rest: ir.Block
    ) -> tuple[ir.Block, ir.Block, Place]:
        """The statements that the nest moves past or into, those that it will stand before, and their place."""
        if not self.at:
            return rest, rest, home
        target, place = self.editable(program, self.at)
        for number, stmt in enumerate(rest):
            if any(loop is target for loop in loops_in((stmt,))):
                return rest[: number + 1], target.body, place.within(target)
        raise self.refusal(f"{self.at} does not come after it, within its block", nest)


def _axes_of(nest: ir.For, loop: ir.For, results: list[ir.Buffer]) -> dict[ir.Buffer, int] | None:
    """For each result, the axis on which every access has the loop's variable. Then any iteration can run alone."""
    if touched((loop.start, loop.stop)) or variables((loop.start, loop.stop)) & {outer.var for outer in band(nest)}:
        return None
    axes = {}
    for buffer in results:
        columns = zip(*(access.indices for access in accesses(nest, buffer)), strict=True)
        axis = next((axis for axis, indices in enumerate(columns) if set(indices) == {loop.var}), None)
        if axis is None or find(nest, ir.Window):
            return None
        axes[buffer] = axis
    return axes


def _read_stretch(readers: ir.Block, axes: dict[ir.Buffer, int], place: Place) -> Stretch | None:
    stretches: list[Stretch | None] = []
    for node, path in access_paths(readers):
        if node.buffer in axes:
            loops = loops_on(path)
            index = simplify_expr(node.indices[axes[node.buffer]], place.ranges.within(*loops))
            stretches.append(None if isinstance(node, ir.Window) else stretch_of(place, index, loops))
    return hull(place, stretches)


def _narrowed(
    nest: ir.For, results: list[ir.Buffer], shrinking: list[ir.Buffer], readers: ir.Block, place: Place
) -> ir.Block:
    """The allocations, the narrowed nest and the readers."""
    loops = [nest, *takewhile(lambda loop: not touched((loop.start, loop.stop)), band(nest)[1:])]
    cut: dict[ir.Buffer, dict[int, Stretch]] = {buffer: {} for buffer in shrinking}
    positions: dict[ir.Var, ir.Expr] = {}
    tests: list[ir.Expr] = []
    for depth, loop in enumerate(loops):
        axes = _axes_of(nest, loop, results)
        stretch = _read_stretch(readers, axes, place) if axes else None
        if axes is None or stretch is None or _spans(stretch, loop, place):
            continue
        stretch = capped(stretch, loop.stop, place)
        for buffer in shrinking:
            cut[buffer][axes[buffer]] = stretch
        positions[loop.var] = position = linear.add(stretch.low, loop.var)
        tests += [build.op("le", loop.start, position), build.op("lt", position, loop.stop)]
        if linear.add(stretch.low, stretch.length, -1) != linear.add(stretch.high):
            tests.append(build.op("le", position, stretch.high))
        loops[depth] = replace(loop, start=build.ZERO, stop=stretch.length)

    inside = place.ranges.within(*loops)
    body = guarded(substitute(loops[-1].body, positions), build.all_of(simplify_expr(test, inside) for test in tests))
    moved = [map_operands(loop, lambda bound: substitute(bound, positions)) for loop in loops]
    block = (*nested(moved, body), *readers)
    for buffer, stretches in cut.items():
        block = _shrunk(block, buffer, stretches)
    return block


def _spans(stretch: Stretch, loop: ir.For, place: Place) -> bool:
    """Whether narrowing would gain nothing."""
    return place.ranges.interval(linear.sub(stretch.length, linear.extent(loop)))[0] >= 0


def _shrunk(block: ir.Block, buffer: ir.Buffer, cut: dict[int, Stretch]) -> ir.Block:
    small = replace(buffer, shape=tuple(cut[axis].length if axis in cut else n for axis, n in enumerate(buffer.shape)))

    def shifted(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(linear.sub(index, cut[axis].low) if axis in cut else index for axis, index in enumerate(indices))

    return (ir.Allocate(small), *redirect(block, buffer, small, shifted))
