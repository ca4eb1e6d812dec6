"""Brings a frontend's program to the form that is differentiated.

It has no barrier, call, assertion, test for overflow, While or mark of a schedule, and writes no input. Each buffer is
as local as it can be, since that is what the backward pass recomputes instead of saving. The only float Updates that
get differentiated are sums.
"""

from dataclasses import replace

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.errors import CompileError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.rebuilding import Names, map_blocks, renamed, replace_each, transform
from hybrid.ir.traversal import allocated, find, jumps, written
from hybrid.transforms.autodiff.layout import copy, with_zero_fills
from hybrid.transforms.autodiff.versions import localise_slabs, split_versions
from hybrid.transforms.autodiff.winners import with_winners
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.butterflies import unfold_butterflies
from hybrid.transforms.passes.checks import hoist_checks
from hybrid.transforms.passes.maps import inline_maps
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.passes.reductions import remember_best_scores, round_lone_products
from hybrid.transforms.passes.scalars import inline_scalars, remove_unread
from hybrid.transforms.passes.simplify import remove_gradient_stops, simplify
from hybrid.transforms.passes.unflatten import unflatten_loops
from hybrid.transforms.rewrites.lengths import limit_lengths
from hybrid.transforms.rewrites.softmax import rescaling_once

# These serve the planner and the back ends, and the backward pass goes through them in its turn.
_LATER = (
    remove_gradient_stops,
    hoist_checks,
    remember_best_scores,
    round_lone_products,
    unflatten_loops,
    unfold_butterflies,
)
_SHARED = [step for step in BEFORE_SCHEDULING if step not in _LATER]
_INLINED = _SHARED.index(inline_scalars) + 1  # from here on, an index shows its loop variable
MEANING = (*_SHARED[:_INLINED], limit_lengths, *_SHARED[_INLINED:])
_ENDLESS = ir.Const(LARGEST_SIZE)


def prepared(program: ir.Program) -> tuple[ir.Program, dict[ir.Buffer, ir.Buffer]]:
    """Also gives, for each input that the kernel writes, the new output that holds its final value."""
    for call in find(program.body, ir.Call):
        remedy = "Give the operator its gradient with `bprop`, or do this step outside the kernel."
        raise CompileError(f"the call of `{call.function}` cannot be differentiated", call.span, remedy)
    program = run_passes(program, (split_at_barriers, _unmarked, *MEANING, _without_assertions, _rescaled_once))
    names = Names(program)
    program = with_zero_fills(program, allocated(program.body) | set(program.outputs), names)
    changed = written(program.body)
    finals = {buffer: build.twin(buffer, "_after", names) for buffer in program.inputs if buffer in changed}
    copies = [stmt for buffer, final in finals.items() for stmt in copy(buffer, final, names)]
    body = (*copies, *renamed(program.body, finals))
    program = replace(program, outputs=(*program.outputs, *finals.values()), body=body)
    program = run_passes(
        program, (localise_slabs, split_versions, remove_unread, inline_scalars, inline_maps, simplify)
    )
    return with_winners(with_single_exits(program)), finals


def _unmarked(program: ir.Program) -> ir.Program:
    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        match node:
            case ir.For(var, start, stop, body):
                return ir.For(var, start, stop, body, span=node.span)
            case ir.Barrier():
                return ()
            case ir.Check(value, _, fault) if fault.error is OverflowError:  # the forward pass has made it
                return value
        return node

    unscoped = {buffer: replace(buffer, scope="") for buffer in allocated(program.body) if buffer.scope}
    return replace(program, body=renamed(transform(program.body, change), unscoped))


def _without_assertions(program: ir.Program) -> ir.Program:
    """The forward pass has made them. They stay until the passes have learnt lengths from them."""
    return replace(program, body=replace_each(program.body, ir.Assert, lambda _: ()))


def _rescaled_once(program: ir.Program) -> ir.Program:
    """An online softmax would need its sums on a tape, as they were before each term."""
    for step in rescaling_once(program, repairs=False):
        program = step.apply(program)
    return program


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
