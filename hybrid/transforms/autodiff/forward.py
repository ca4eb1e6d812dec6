"""Brings a frontend's program to the form that is differentiated.

It has no barrier, call, assertion, test for overflow, While or mark of a schedule, and writes no input. Each buffer is
as local as it can be, since that is what the backward pass recomputes instead of saving.
"""

from dataclasses import replace

from hybrid.errors import CompileError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, allocated, find, transform, written
from hybrid.transforms.autodiff.exits import with_single_exits
from hybrid.transforms.autodiff.extrema import with_winners
from hybrid.transforms.autodiff.maps import copy, with_zero_fills
from hybrid.transforms.autodiff.slabs import localise_slabs
from hybrid.transforms.autodiff.versions import renamed, split_versions
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.hoisting import hoist_checks
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.passes.reductions import round_lone_products
from hybrid.transforms.passes.scalars import inline_scalars, remove_unread
from hybrid.transforms.passes.searches import remember_best_scores

# These serve the planner and the back ends, and the backward pass goes through them in its turn.
_LATER = hoist_checks, remember_best_scores, round_lone_products
_MEANING = tuple(step for step in BEFORE_SCHEDULING if step not in _LATER)


def prepared(program: ir.Program) -> tuple[ir.Program, dict[ir.Buffer, ir.Buffer]]:
    """Also gives, for each input that the kernel writes, the new output that holds its final value."""
    for call in find(program.body, ir.Call):
        remedy = "Give the operator its gradient with `bprop`, or do this step outside the kernel."
        raise CompileError(f"the call of `{call.function}` cannot be differentiated", call.span, remedy)
    program = run_passes(program, (split_at_barriers, _unmarked, *_MEANING))
    names = Names(program)
    program = with_zero_fills(program, allocated(program.body) | set(program.outputs), names)
    changed = written(program.body)
    finals = {buffer: build.twin(buffer, "_after", names) for buffer in program.inputs if buffer in changed}
    copies = [stmt for buffer, final in finals.items() for stmt in copy(buffer, final, names)]
    body = (*copies, *(renamed(stmt, finals) for stmt in program.body))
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
            case ir.Allocate(buffer) | ir.Load(buffer) | ir.Store(buffer) | ir.Update(buffer) if buffer in scoped:
                return replace(node, buffer=replace(buffer, scope=""))
        return node

    scoped = {buffer for buffer in allocated(program.body) if buffer.scope}
    return replace(program, body=transform(program.body, change))
