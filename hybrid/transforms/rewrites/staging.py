"""The two rewrites that give a loop a new buffer: a copy of what it uses, or a table of what it would compute."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from hybrid.analysis.bounds import is_always_reached, proves, stays_in_range
from hybrid.analysis.dependence import disturbs, sole_reducer
from hybrid.analysis.liveness import reads_old_contents
from hybrid.analysis.places import Path, Place, access_paths, loops_on, nested, node_paths, tests_on
from hybrid.analysis.regions import tightest_range
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import Indices
from hybrid.ir.operators import may_reorder
from hybrid.ir.rebuilding import (
    Names,
    clone,
    map_accesses,
    map_blocks,
    replace_each,
    replace_expr,
    substitute,
    without_buffers,
)
from hybrid.ir.traversal import Access, accesses, blocks, may_fault, statements, touched, unstable, variables, written
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop

_Box = dict[int, tuple[ir.Expr, ir.Expr]]  # a start and a stop for each axis of the copy


@dataclass(frozen=True)
class Stage(Step):
    """The loop works on `copy` in place of a region of `buffer`. It is copied in first, and out after, where needed.

        for j in range(n):            for a in range(m): copy[a] = y[i, a]
            for k in range(m):        for j in range(n):
                y[i, k] += x[j, k]        for k in range(m): copy[k] += x[j, k]
                                      for a in range(m): y[i, a] = copy[a]

    The copy has the buffer's `axes`, in that order, so it may be transposed. On every other axis the region is one
    position: that of the first update, or else store, or else load. With no axes this is scalar replacement, which
    takes in the stores to that element next to the loop too.
    """

    buffer: str
    copy: str
    axes: tuple[int, ...] = ()
    tight: bool = False  # the axes span only the box around what the loop writes, or else around what it reads
    each_iteration: bool = False  # the copy is made inside the loop, around its body
    partial: bool = False  # the copy of a reduction's result starts from the identity, and updates the buffer after

    def describe(self) -> str:
        what = "a partial result" if self.partial else "part" if self.axes else "an element"
        how = "" if list(self.axes) == sorted(self.axes) else ", transposed"
        where = f"each iteration of {self.loop}" if self.each_iteration else self.loop
        return f"stage {what} of {self.buffer} in {self.copy} for {where}{how}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.copy)
        work = loop.body if self.each_iteration else (loop,)
        whole = next((each for each in touched(work) - traversal.allocated(work) if each.name == self.buffer), None)
        uses = accesses(sweeping(work, whole), whole) if whole else []
        if not uses or sorted(self.axes) != sorted(set(self.axes) & set(range(len(uses[0].indices)))):
            raise self.refusal("the loop uses no such buffer from outside, or those are not its axes", loop)
        if self.partial and not self.axes:  # the updates of other elements may stay as they are
            moving = traversal.vars_of(traversal.loops_in(work))
            uses.sort(key=lambda use: bool(variables(use.indices) & moving))
        first = min(uses, key=lambda use: (not isinstance(use, ir.Update), isinstance(use, ir.Load)))
        readers: list[ir.Stmt] = []

        def is_element(stmt: ir.Stmt) -> bool:
            is_same = isinstance(stmt, Access) and (stmt.buffer, stmt.indices) == (first.buffer, first.indices)
            return is_same and not (self.axes or self.partial or self.each_iteration)

        def stage(block: ir.Block, at: int) -> ir.Block:
            start, end = at, at + 1
            while start and is_element(block[start - 1]):
                start -= 1
            while end < len(block) and is_element(block[end]):
                end += 1
            if self.each_iteration:
                body, reading = self._staged(loop, place.within(loop), work, first, names, is_live=True)
                body = (replace(loop, body=body),)
            else:
                is_live = ir.Allocate(first.buffer) not in block or first.buffer in touched(block[end:])
                body, reading = self._staged(loop, place, block[start:end], first, names, is_live)
            readers.extend(reading)
            return (*block[:start], *body, *block[end:])

        staged = edit_block(program, self.loop, stage)
        self.require_written(staged, list(statements(readers)), loop)
        return staged

    def _staged(
        self, loop: ir.For, place: Place, work: ir.Block, first: Access, names: Names, is_live: bool
    ) -> tuple[ir.Block, ir.Block]:
        """What takes the place of `work`, and the new statements in that which read the buffer."""
        whole, program = first.buffer, place.program
        reducer = sole_reducer(accesses(work, whole)) if self.partial else None
        if self.partial and reducer is None:
            raise self.refusal("the loop does something other than accumulate into it with one operator", loop)
        if self.partial and not may_reorder(whole.dtype, program.strict):
            raise self.refusal("strict=True keeps the order of its terms", loop)
        fixed = {axis: index for axis, index in enumerate(first.indices) if axis not in self.axes}
        box, members = self._region(loop, place, work, whole, fixed)
        lengths = {axis: _length(*box[axis]) if self.tight else whole.shape[axis] for axis in sorted(box)}
        shape = tuple(lengths[axis] for axis in self.axes)
        if self.tight:
            shape = tuple(self.most_trips(replace(loop, start=build.ZERO, stop=n), place) for n in shape)
        copy = ir.Buffer(self.copy, whole.dtype, shape)

        def in_copy(use: Access) -> Access:
            if not _is_at(fixed, use.indices) or (self.tight and use.indices not in members):
                return use
            at = (linear.sub(use.indices[a], box[a][0]) if self.tight else use.indices[a] for a in self.axes)
            return replace(use, buffer=copy, indices=tuple(at))

        def transfer(inward: bool) -> ir.Block:
            """Only the box around the stores goes back: what is merely read beside it may be another thread's."""
            part = box if inward or not self.tight or not stores else self._box(loop, place, whole, stores)
            counters = dict(zip(lengths, build.loop_vars_for(copy, names), strict=True))
            at = {axis: linear.add(linear.sub(part[axis][0], box[axis][0]), counters[axis]) for axis in counters}
            indices = fixed | {axis: linear.add(part[axis][0], counters[axis]) for axis in at}
            far = ir.Load(whole, tuple(indices[axis] for axis in sorted(indices)))
            near = ir.Load(copy, tuple(at[axis] for axis in self.axes))
            move: ir.Stmt = ir.Store(copy, near.indices, build.identity(reducer, copy.dtype) if reducer else far)
            if not inward:
                move = ir.Update(whole, far.indices, near, reducer) if reducer else ir.Store(whole, far.indices, near)
                move = replace(move, span=None if self.each_iteration or (box and not reducer) else first.span)
            extents = [_length(*part[axis]) if self.tight else lengths[axis] for axis in at]
            return build.nest([*counters.values()], extents, [move])

        users = sweeping(work, whole)
        stores = [(use, path) for use, path in access_paths(users, whole) if not isinstance(use, ir.Load)]
        stores = [(use, path) for use, path in stores if use.indices in members]
        body = tuple(map_accesses(stmt, whole, in_copy) if stmt in users else stmt for stmt in work)
        copy_in, copy_out = transfer(inward=True), transfer(inward=False)
        if not stays_in_range(place, copy_out):
            raise self.refusal("the region is only safe to reach where it is used", loop)
        if whole not in written(work) or not is_live:
            copy_out = ()
        if not reads_old_contents(place, body + copy_out, copy):
            copy_in = ()
        reading = copy_out if reducer else () if self.tight and _reads_all(place, work, whole, copy_in) else copy_in
        return (self.allocation(copy, place), *copy_in, *body, *copy_out), reading

    def _region(
        self, loop: ir.For, place: Place, work: ir.Block, whole: ir.Buffer, fixed: dict[int, ir.Expr]
    ) -> tuple[_Box, set[Indices]]:
        """The box, and the indices that go to the copy. If the buffer is written, no others can reach into it."""
        position, loop_vars = [*fixed.values()], {inner.var for inner in traversal.loops_in(work)}
        if variables(position) & loop_vars or touched(position) & unstable(work) or may_fault(position):
            raise self.refusal("the region moves, or its position can fault", loop)
        uses = access_paths(sweeping(work, whole), whole)
        if self.tight and not all(traversal.is_arithmetic(use.indices) for use, _ in uses):
            raise self.refusal("its indices depend on data, or can fault", loop)
        aligned = {use.indices for use, _ in uses if _is_at(fixed, use.indices)}
        stored = {use.indices for use, _ in uses if not isinstance(use, ir.Load)}
        members = aligned & stored if self.tight and stored else aligned
        while True:  # a tight box grows until it has taken in every access that may reach it
            box = self._box(loop, place, whole, [(use, path) for use, path in uses if use.indices in members])
            others = [(use.indices, path) for use, path in uses if stored and use.indices not in members]
            others = [(at, path) for at, path in others if not linear.plainly_differ([at[a] for a in fixed], position)]
            intruders = {at for at, path in others if not proves(place.within(*path), _misses(at, fixed, box))}
            if not intruders or (self.partial and not self.axes):
                return box, members
            if not intruders <= aligned:
                raise self.refusal("the region is also reached under another index", loop)
            members |= intruders

    def _box(self, loop: ir.For, place: Place, whole: ir.Buffer, uses: Sequence[tuple[Access, Path]]) -> _Box:
        box: _Box = {}
        for axis in self.axes:
            sites = [(use.indices[axis], path) for use, path in uses]
            if not (reach := tightest_range(place, sites) if self.tight else (build.ZERO, whole.shape[axis])):
                raise self.refusal("its elements have no known limits", loop)
            box[axis] = reach
        return box


def _reads_all(place: Place, work: ir.Block, whole: ir.Buffer, copy_in: ir.Block) -> bool:
    """Whether the work was sure to read every element that is copied, as it found it."""
    uses = access_paths(work, whole)
    if may_fault(work) or any(isinstance(use, ir.Store) or not traversal.is_arithmetic(use.indices) for use, _ in uses):
        return False
    known = [(use, path) for use, path in uses if all(isinstance(f, ir.For) or f.condition for f in path)]
    marks = [nested(path, [ir.Store(whole, use.indices, build.const(0, whole.dtype))]) for use, path in known]
    return not reads_old_contents(place, (*chain(*marks), *copy_in), whole)


def _length(start: ir.Expr, stop: ir.Expr) -> ir.Expr:
    """As a minimum of differences, in which the terms that the ends share have cancelled."""
    return linear.extreme("min", (linear.distance(each, stop) for each in linear.arguments("max", start)))


def sweeping(body: ir.Block, buffer: ir.Buffer) -> list[ir.Stmt]:
    """The statements that would use a copy of the buffer. If it is only read, a stray read may go on using it."""
    users = [stmt for stmt in body if buffer in touched(stmt)]
    return users if buffer in written(body) else [s for s in users if blocks(s) and not touched(traversal.operands(s))]


def _is_at(fixed: dict[int, ir.Expr], indices: Indices) -> bool:
    return all(indices[axis] == index for axis, index in fixed.items())


def _misses(indices: Indices, fixed: dict[int, ir.Expr], box: _Box) -> ir.Expr:
    tests = [build.op("eq", indices[axis], index) for axis, index in fixed.items()]
    for axis, (start, stop) in box.items():
        tests += build.op("le", start, indices[axis]), build.op("lt", indices[axis], stop)
    return build.op("invert", build.all_of(tests))


@dataclass(frozen=True)
class Pack(Step):
    """A value that the loop does not change is computed ahead of it, into a buffer with one axis per loop.

        for i in range(n):                   for j in range(m): packed[j] = exp(w[j, 0])
            for j in range(m):               for i in range(n):
                y[i, j] = exp(w[j, 0])           for j in range(m): y[i, j] = packed[j]

    `value` is an expression's number among `node_paths` of the loop. Or it names a private scalar, such as a sum, and
    then the statements that compute that move too. `axes` names the loops that the value depends on, in the order that
    the buffer lays them out. Each gets a twin, `<buffer>_<loop>`, that fills the buffer.
    """

    value: int | str
    axes: tuple[str, ...]
    buffer: str
    tested: bool = False  # the fill repeats the tests of those loop variables that the value stands under

    def describe(self) -> str:
        what = self.value if isinstance(self.value, str) else "an operand"
        return f"pack {what} into {self.buffer}[{', '.join(self.axes)}] before {self.loop}"

    def twin(self, axis: str) -> str:
        return f"{self.buffer}_{axis}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.buffer, *map(self.twin, self.axes))
        value, work, path = self._source(loop)
        around, own = loops_on(path), traversal.allocated(work)
        by_name = {inner.name: inner for inner in around}
        if not set(self.axes) <= by_name.keys():
            raise self.refusal("the axes are not loops around the value", loop)
        nest = [inner for inner in around if inner.name in self.axes]
        others = {inner.var for inner in around if inner.name not in self.axes}
        needs = (value, *work, *(bound for inner in nest for bound in traversal.operands(inner)))
        if variables(needs) & others:
            raise self.refusal("it depends on a loop that is not one of the axes", loop)
        is_unsure = may_fault(value) and not is_always_reached(place, path)
        is_exposed = may_fault(work) or traversal.find(work, ir.While) or is_unsure
        changing = touched(needs) & unstable((loop,)) - own
        if changing and isinstance(value, ir.Load) and traversal.is_arithmetic(value.indices) and value.indices:
            reading = nested(around, [ir.Store(value.buffer, value.indices, value)])
            is_apart = value.buffer not in traversal.allocated((loop,)) and not disturbs(place, (loop,), reading)
            changing -= {value.buffer} if is_apart and value.buffer not in touched(needs[1:]) else set()
        if changing or is_exposed:
            raise self.refusal("the loop changes it, or it can fault", loop)

        axes, inside = [by_name[name] for name in self.axes], place.within(*around)
        buffer = ir.Buffer(self.buffer, value.dtype, tuple(self.most_trips(axis, inside) for axis in axes))
        element = ir.Load(buffer, tuple(linear.sub(axis.var, axis.start) for axis in axes))
        fill = clone((*work, ir.Store(buffer, element.indices, value, span=(work[-1] if work else value).span)), names)
        if self.tested:
            fill = (ir.If(build.all_of(test for test in tests_on(path) if not variables(test) & others), fill),)
        twins = {inner.var: ir.Var(self.twin(inner.name)) for inner in nest}
        loops = [ir.For(twins[each.var], each.start, each.stop, (), span=each.span if work else None) for each in nest]
        fill = substitute(nested(loops, fill), twins)
        if not stays_in_range(place, fill):
            raise self.refusal("its loads are only safe where it stands", loop)

        def read(inner: ir.For) -> ir.For:
            is_innermost = inner.name == (nest or [loop])[-1].name
            return replace(inner, body=replace_expr(inner.body, value, element)) if is_innermost else inner

        readers = replace_each(without_buffers((loop,), own) if work else (loop,), ir.For, read)
        packed = replace_loop(program, self.loop, self.allocation(buffer, place), *fill, *readers)
        self.require_written(packed, list(statements(fill + readers if self.tested else fill)), loop)
        return packed

    def _source(self, loop: ir.For) -> tuple[ir.Expr, ir.Block, Path]:
        """The value, the statements that compute it, and the way to them from `loop` inwards."""
        for number, (node, path) in enumerate(node_paths((loop,))):
            if number == self.value and isinstance(node, ir.Expr):
                return node, (), path
            if isinstance(node, ir.Allocate) and node.buffer.name == self.value and not node.buffer.shape:
                if len(loops_on(path)) < len(path):
                    raise self.refusal(f"not every iteration computes {self.value}", loop)
                scalar, body = node.buffer, loops_on(path)[-1].body
                head = body[: max((at + 1 for at, stmt in enumerate(body) if scalar in written((stmt,))), default=0)]
                if not head or scalar in touched(without_buffers(head, {scalar})):
                    raise self.refusal(f"{self.value} is read before it is finished", loop)
                if any(traversal.jumps(inner) for stmt in statements(head) for inner in ((stmt,), *blocks(stmt))):
                    raise self.refusal("a break or continue may cut its work short", loop)
                return ir.Load(scalar), (node, *work_for(scalar, head)), path
        raise self.refusal(f"{self.value} is not an expression or a private scalar", loop)


def work_for(scalar: ir.Buffer, block: ir.Block) -> ir.Block:
    """The statements that write a scalar, in the loops and branches that they stand in."""
    writing = (stmt for stmt in block if scalar in written((stmt,)))
    return tuple(map_blocks(stmt, lambda inner: work_for(scalar, inner)) for stmt in writing)
