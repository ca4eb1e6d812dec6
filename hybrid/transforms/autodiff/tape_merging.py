"""Merges the two tapes of a state that the backward pass reads both before and after each step changes it.

                                before[0] = s
for t in range(n):              for t in range(n):
    before[t] = s                   s = f(s)
    s = f(s)                        before[t + 1] = s
    after[t] = s
"""

from dataclasses import dataclass, replace
from itertools import pairwise

from hybrid.analysis.places import loops_on
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import redirect, renamed, substitute, without_buffers
from hybrid.ir.traversal import bounds_of, jumps, touched, variables
from hybrid.transforms.autodiff.layout import Layout, Point


@dataclass(frozen=True)
class _Save:
    """The one nest that fills a tape. In each iteration of a loop, it copies the same elements of another buffer."""

    nest: Point
    tape: ir.Buffer
    axis: int  # that follows the loop
    state: ir.Buffer
    form: tuple[ir.Expr, ...]  # all that it does, but for its names


def merge_tapes(program: ir.Program) -> ir.Program:
    while True:
        layout = Layout(program)
        saves = [save for tape in list(layout.writes) if (save := _as_save(layout, tape))]
        pairs = ((before, after) for before in saves for after in saves if _are_a_step_apart(layout, before, after))
        if not (pair := next(pairs, None)):
            return program
        program = _merged(layout, *pair)


def share_twins(program: ir.Program) -> ir.Program:
    """Two tapes that neighbouring statements fill with the same values become one."""
    layout = Layout(program)
    homes = {point.stmt.buffer: point for point in layout.points if isinstance(point.stmt, ir.Allocate)}
    for first, second in pairwise(layout.points):
        a, b = first.stmt, second.stmt
        if not (isinstance(a, ir.Store) and isinstance(b, ir.Store) and a.indices and first.path == second.path):
            continue
        if a.buffer not in homes or b.buffer not in homes or homes[b.buffer] not in layout.following(homes[a.buffer]):
            continue
        is_alike = replace(b.buffer, name=a.buffer.name) == a.buffer and (a.indices, a.value) == (b.indices, b.value)
        if is_alike and len(layout.writes[a.buffer] + layout.writes[b.buffer]) == 2 and a.buffer not in touched(b):
            body = layout.edited({second: None, homes[b.buffer]: None}).body
            return share_twins(replace(program, body=redirect(body, b.buffer, a.buffer)))
    return program


def _as_save(layout: Layout, tape: ir.Buffer) -> _Save | None:
    write, *others = layout.writes[tape]
    store, depth, loops = write.access, layout.depth(tape), loops_on(write.path[layout.depth(tape) :])
    if (
        others
        or tape in layout.program.outputs
        or not isinstance(store, ir.Store)
        or not isinstance(store.value, ir.Load)
    ):
        return None
    state = store.value.buffer
    axis = sum(state in outer.written for outer in write.point.outer[depth:]) - 1
    if axis < 0 or len(loops) < len(write.path) - depth or layout.depth(state) > depth:
        return None
    loop, inner = loops[axis], loops[axis + 1 :]
    form = (*store.indices, store.value, *bounds_of(inner), *tape.shape)
    is_steady = loop.var not in variables(form[:axis] + form[axis + 1 :]) and touched(form) == {state}
    is_written_once = store.indices == tuple(linear.sub(each.var, each.start) for each in loops)
    if not (is_steady and is_written_once) or jumps(loop.body):
        return None
    numbered = {each.var: ir.Var(str(number)) for number, each in enumerate(inner)}
    return _Save(write.point.chain[depth + axis + 1], tape, axis, state, substitute(form, numbered))


def _are_a_step_apart(layout: Layout, before: _Save, after: _Save) -> bool:
    if before is after or before.nest.outer != after.nest.outer or before.form != after.form:
        return False
    between = [*layout.following(after.nest), *layout.preceding(before.nest)]
    is_alike = layout.depth(before.tape) == layout.depth(after.tape) and before.nest.number < after.nest.number
    return is_alike and not any(before.state in point.written for point in between)


def _merged(layout: Layout, before: _Save, after: _Save) -> ir.Program:
    point, axis = before.nest.outer[-1], before.axis
    loop = point.stmt
    assert isinstance(loop, ir.For)

    def one_more(values: ir.Indices) -> ir.Indices:
        return (*values[:axis], linear.add(values[axis], build.ONE), *values[axis + 1 :])

    first = ir.If(build.op("lt", loop.start, loop.stop), substitute((before.nest.stmt,), {loop.var: loop.start}))
    body = layout.edited({before.nest: None}, {point: [first]}).body
    tape = replace(before.tape, shape=one_more(before.tape.shape))
    body = without_buffers(redirect(body, after.tape, tape, one_more), {after.tape})
    return replace(layout.program, body=renamed(body, {before.tape: tape}))
