"""Brings a frontend's program to the form that is differentiated.

It has no barrier, call, assertion, test for overflow, While or mark of a schedule, and writes no input. Each buffer is
as local as it can be, since that is what the backward pass recomputes instead of saving. The only float Updates that
get differentiated are sums.
"""

from collections.abc import Callable
from dataclasses import replace

from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Place, access_paths, loops_on, map_nested
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.errors import CompileError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.nodes import Indices
from hybrid.ir.rebuilding import Names, clone, map_accesses, map_blocks, renamed, replace_each, transform
from hybrid.ir.traversal import accesses, allocated, find, jumps, loops_in, written
from hybrid.transforms.autodiff.activity import BEATS, REVERSING, gradient_only, saved, value_only
from hybrid.transforms.autodiff.layout import copy, with_zero_fills
from hybrid.transforms.autodiff.versions import as_store, localise_slabs, slab_of, split_versions
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.checks import hoist_checks
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.passes.reductions import remember_best_scores, round_lone_products
from hybrid.transforms.passes.scalars import inline_scalars, remove_unread
from hybrid.transforms.rewrites.lengths import limit_lengths

# These serve the planner and the back ends, and the backward pass goes through them in its turn.
_LATER = hoist_checks, remember_best_scores, round_lone_products
_SHARED = [step for step in BEFORE_SCHEDULING if step not in _LATER]
_INLINED = _SHARED.index(inline_scalars) + 1  # from here on, an index shows its loop variable
MEANING = (*_SHARED[:_INLINED], limit_lengths, *_SHARED[_INLINED:])
_ENDLESS = ir.Const(LARGEST_SIZE)
_NOWHERE = ir.Const(-(2**62))


def prepared(program: ir.Program) -> tuple[ir.Program, dict[ir.Buffer, ir.Buffer]]:
    """Also gives, for each input that the kernel writes, the new output that holds its final value."""
    for call in find(program.body, ir.Call):
        remedy = "Give the operator its gradient with `bprop`, or do this step outside the kernel."
        raise CompileError(f"the call of `{call.function}` cannot be differentiated", call.span, remedy)
    program = run_passes(program, (split_at_barriers, _unmarked, *MEANING))
    names = Names(program)
    program = with_zero_fills(program, allocated(program.body) | set(program.outputs), names)
    changed = written(program.body)
    finals = {buffer: build.twin(buffer, "_after", names) for buffer in program.inputs if buffer in changed}
    copies = [stmt for buffer, final in finals.items() for stmt in copy(buffer, final, names)]
    body = (*copies, *renamed(program.body, finals))
    program = replace(program, outputs=(*program.outputs, *finals.values()), body=body)
    program = run_passes(program, (localise_slabs, split_versions, remove_unread, inline_scalars, with_single_exits))
    return with_winners(program), finals


def _unmarked(program: ir.Program) -> ir.Program:
    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        match node:
            case ir.For(var, start, stop, body):
                return ir.For(var, start, stop, body, span=node.span)
            case ir.Assert() | ir.Barrier():
                return ()
            case ir.Check(value, _, fault) if fault.error is OverflowError:  # the forward pass has made it
                return value
        return node

    unscoped = {buffer: replace(buffer, scope="") for buffer in allocated(program.body) if buffer.scope}
    return replace(program, body=renamed(transform(program.body, change), unscoped))


def with_single_exits(program: ir.Program) -> ir.Program:
    """Leaves one kind of loop: a For whose only jump is a break at the very end, which records how far it got."""
    names = Names(program)

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.While):
            body = (ir.If(node.condition, node.body, (ir.Break(),)),)
            node = ir.For(ir.Var(names.fresh("turn")), build.ZERO, _ENDLESS, body, span=node.span)
        return _with_single_exit(node, names) if isinstance(node, ir.For) and jumps(node.body) else node

    return replace(program, body=transform(program.body, change))


def as_run(loop: ir.For) -> ir.For:
    """The loop without its break, over the iterations that it turned out to have. It stands after the loop itself."""
    match loop.body:
        case (*body, ir.If(_, (ir.Store(end), ir.Break()))):
            stop = ir.Load(end) if loop.stop == _ENDLESS else build.op("min", loop.stop, ir.Load(end))
            return replace(loop, stop=stop, body=tuple(body))
    return loop


def _with_single_exit(loop: ir.For, names: Names) -> ir.Block:
    going, leaving = ir.Buffer(names.fresh("going"), BOOL), ir.Buffer(names.fresh("leaving"), BOOL)

    def flagged(block: ir.Block) -> ir.Block:
        for position, stmt in enumerate(block):
            if isinstance(stmt, ir.Break | ir.Continue):
                flags = (ir.Store(leaving, (), build.TRUE),) if isinstance(stmt, ir.Break) else ()
                return (*block[:position], ir.Store(going, (), build.FALSE), *flags)
            if jumps((stmt,)):
                rest = ir.If(ir.Load(going), flagged(block[position + 1 :]))
                return *block[:position], map_blocks(stmt, flagged), rest
        return block

    body = (ir.Allocate(going), ir.Store(going, (), build.TRUE), *flagged(loop.body))
    if not any(isinstance(jump, ir.Break) for jump in jumps(loop.body)):
        return (replace(loop, body=body),)
    end = ir.Buffer(names.fresh(f"{loop.name}_end"), INT64)
    leave = ir.If(ir.Load(leaving), (ir.Store(end, (), linear.add(loop.var, 1)), ir.Break()))
    body = (ir.Allocate(leaving), ir.Store(leaving, (), build.FALSE), *body, leave)
    return ir.Allocate(end), ir.Store(end, (), loop.stop), replace(loop, body=body)


def with_winners(program: ir.Program) -> ir.Program:
    """Lets the gradient of a running min or max go straight to the term that won, the earliest of its equals.

    The winner is known by its position, since a term that is computed twice may round differently.
    """
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        return tuple(new for stmt in block for new in statement(stmt, place))

    def statement(stmt: ir.Stmt, place: Place) -> ir.Block:
        match stmt:
            case ir.If(condition, then) if condition == REVERSING:
                return (replace(stmt, then=visit(then, place)),)
            case ir.Update(buffer, op=op) if buffer.dtype.is_float and op != "add":
                return (as_store(stmt),)
            case ir.For() if running := _running_extremum(stmt):
                return visit(_Contest(place, stmt, running, names).statements(), place)
        return (map_nested(stmt, place, visit),)

    return replace(program, body=visit(program.body, Place(program)))


def _running_extremum(loop: ir.For) -> ir.Buffer | None:
    """A buffer that the loop only folds terms into, by min or by max, coming back to the same elements."""
    private = allocated(loop.body)
    for update in find(loop, ir.Update):
        if update.op in BEATS and update.buffer.dtype.is_float and update.buffer not in private:
            uses = accesses(loop, update.buffer)
            if sole_reducer(uses) and any(loop.var not in use.indices for use in uses):
                return update.buffer
    return None


class _Contest:
    def __init__(self, place: Place, loop: ir.For, buffer: ir.Buffer, names: Names) -> None:
        self.loop, self.names, updates = loop, names, access_paths((loop,), buffer)
        self.slab = slab_of(place, buffer, [update.indices for update, _ in updates], loops_in((loop,)))
        self.positions: list[Indices] = []  # for each update
        for number, (update, path) in enumerate(updates):
            loop_vars = [each.var for each in loops_on(path) if each.var not in update.indices]
            self.positions.append((ir.Const(number), *loop_vars) if len(updates) > 1 else tuple(loop_vars))
        parts = range(max(map(len, self.positions)))  # of the winner's position, which each element records
        self.records = tuple(ir.Buffer(names.fresh(f"{buffer.name}_at"), INT64, self.slab.shape) for _ in parts)
        self.best = build.twin(buffer, "_best", names, self.slab.shape)

    def statements(self) -> ir.Block:
        names, buffer = self.names, self.slab.whole
        setup: list[ir.Stmt] = [*map(ir.Allocate, (self.best, *self.records))]
        setup.append(value_only(*build.define(self.best, self.slab.load, names)))
        setup += [stmt for record in self.records for stmt in build.fill(record, _NOWHERE, names)]
        element = build.loop_vars_for(self.best, names)
        forget = ir.Store(buffer, self.slab.outside(element), build.const(0, buffer.dtype))
        beaten = ir.If(build.op("ne", _final(self.records[0], element), _NOWHERE), (forget,))
        setup.append(gradient_only(*build.nest(element, self.slab.shape, [beaten])))
        if self._is_only_a_search():
            search = clone((self._with(self._search),), names)
            return (*setup, ir.If(REVERSING, clone((self._at_the_winner(),), names), (*search, self.loop)))
        return (*setup, self._with(lambda *site: (value_only(*self._search(*site), site[0]), self._if_it_won(*site))))

    def _is_only_a_search(self) -> bool:
        """Whether there is one winner, and no other iteration has any effect on it or on anything else."""
        if len(self.positions) > 1 or self.slab.shape or find(self.loop, ir.Break):
            return False
        around = (loop for loop in loops_in((self.loop,)) if loop.var in self.positions[0])
        return all(written(loop.body) - allocated(loop.body) == {self.slab.whole} for loop in around)

    def _with(self, instead: Callable[[ir.Update, tuple[ir.Expr, ...]], ir.Block]) -> ir.For:
        positions = iter(self.positions)
        return map_accesses(self.loop, self.slab.whole, lambda update: instead(update, next(positions)))

    def _search(self, update: ir.Update, position: tuple[ir.Expr, ...]) -> ir.Block:
        element = self.slab.inside(update.indices)
        record = [ir.Store(record, element, part) for record, part in zip(self.records, position, strict=False)]
        beats = build.op(BEATS[update.op], update.value, ir.Load(self.best, element))
        return (ir.If(beats, (ir.Store(self.best, element, update.value), *record)),)

    def _if_it_won(self, update: ir.Update, position: tuple[ir.Expr, ...]) -> ir.Stmt:
        element = self.slab.inside(update.indices)
        parts = zip(self.records, position, strict=False)
        won = build.all_of(build.op("eq", _final(record, element), part) for record, part in parts)
        term = ir.Select(won, update.value, build.const(0, update.value.dtype))
        return gradient_only(replace(update, value=term, op="add"))

    def _at_the_winner(self) -> ir.For:
        """The loop, with only the iteration that won."""
        winners = dict(zip(self.positions[0], map(ir.Load, self.records), strict=True))

        def narrow(loop: ir.For) -> ir.For:
            if not (at := winners.get(loop.var)):
                return loop
            start, stop = build.op("max", loop.start, at), build.op("min", loop.stop, linear.add(at, 1))
            return replace(loop, start=start, stop=stop)

        return replace_each(self._with(lambda update, _: (replace(update, op="add"),)), ir.For, narrow)


def _final(record: ir.Buffer, element: tuple[ir.Expr, ...]) -> ir.Expr:
    """What a record holds when the loop has ended."""
    return saved(ir.Load(record, element), ir.Load(record, element))
