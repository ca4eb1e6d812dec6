"""The backward pass of a program, as another program: the order of the stages.

forward   a form with one kind of loop, and with each value as local as it can be
tapes     copies of the values that are overwritten, a stretch at a time where a loop is long
Reverser  the adjoint of each block, after a recomputation of its own values
residuals values that the forward pass has kept are read, in place of being recomputed
pruning   only what the wanted gradients need is kept: this decides what is saved and what is recomputed
tidying   the forms that a person would have written, and that the planners make fast
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place, loops_on, map_statements
from hybrid.errors import CompileError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, clone, map_operands, substitute, without_buffers
from hybrid.ir.traversal import allocated, find, loops_in, touched, variables, vars_of, written
from hybrid.transforms.autodiff import pruning
from hybrid.transforms.autodiff.activity import (
    REVERSING,
    Activity,
    Source,
    activity_of,
    differentiated_writes,
    resolved,
)
from hybrid.transforms.autodiff.chain_rule import ChainRule, Code, cotangent_dtype
from hybrid.transforms.autodiff.checkpoints import checkpointed
from hybrid.transforms.autodiff.distribution import distribute
from hybrid.transforms.autodiff.forward import as_run, prepared
from hybrid.transforms.autodiff.layout import Layout, Point, Site, copy, zeroed
from hybrid.transforms.autodiff.pruning import forward_copies, merge_clearing, merge_terms, prune
from hybrid.transforms.autodiff.residuals import restoring, with_residuals
from hybrid.transforms.autodiff.roles import with_roles
from hybrid.transforms.autodiff.scatters import hand_over_scatters
from hybrid.transforms.autodiff.tape_merging import merge_tapes, share_twins
from hybrid.transforms.autodiff.tapes import typical_elements, with_tapes
from hybrid.transforms.autodiff.temporaries import build_on_tapes
from hybrid.transforms.autodiff.versions import split_versions
from hybrid.transforms.passes.pipeline import Pass, run_passes
from hybrid.transforms.passes.scalars import inline_scalars
from hybrid.transforms.passes.simplify import simplify
from hybrid.transforms.passes.storage import remove_dead_fills
from hybrid.transforms.results import Backward

_MOST_REPLAYS = 12  # beyond one for each loop; each of them writes a loop out three times more
_FEW_TRIPS = 16
_SCALARS: tuple[Pass, ...] = (merge_clearing, split_versions, prune, inline_scalars, simplify)
_TIDYING: tuple[Pass, ...] = (merge_terms, pruning.store_first_terms, remove_dead_fills, forward_copies, *_SCALARS)


def backward(
    program: ir.Program, wanted: Sequence[Source], seeded: Sequence[ir.Buffer], reuse: bool = True, residuals: int = 0
) -> Backward:
    """`wanted` are float inputs and scalars. `seeded` are float outputs, and inputs as the call leaves them.

    With `reuse`, the backward pass may read forward outputs instead of computing them again. It may always read the
    last few, which `keeping` has added as `residuals`.
    """
    result, loops, offered = _unpruned(program, wanted, seeded, reuse, residuals)
    result = run_passes(turned_round(merge_tapes(prune(result)), loops), (*_SCALARS, forward_copies, *_SCALARS))
    result = hand_over_scatters(distribute(result, loops), loops)
    result = run_passes(result, (*_SCALARS, *_TIDYING, share_twins, build_on_tapes))
    unused = set(offered) - touched(result.body)
    result = with_roles(result, result.inputs[len(result.inputs) - len(seeded) :])
    result = replace(result, inputs=tuple(buffer for buffer in result.inputs if buffer not in unused))
    return Backward(result, tuple(output for output in offered if output not in unused))


def keeping(program: ir.Program, wanted: Sequence[Source]) -> ir.Program:
    """The forward pass for a call that will be differentiated. It has a further output for each residual."""
    seeded = [output for output in program.outputs if output.dtype.is_float]
    return with_residuals(program, lambda trial, residuals: _unpruned(trial, wanted, seeded, True, residuals)[0])


def _unpruned(
    program: ir.Program, wanted: Sequence[Source], seeded: Sequence[ir.Buffer], reuse: bool, residuals: int
) -> tuple[ir.Program, set[str], list[ir.Buffer]]:
    """A backward pass, the names of its adjoint loops, which have yet to be turned round, and the outputs it takes."""
    forward, finals = prepared(program)
    seeded = [finals.get(buffer, buffer) for buffer in seeded]
    read, count = {load.buffer for load in find(forward.body, ir.Load)}, len(program.outputs) - residuals
    offered = [output for output in program.outputs[:count] if reuse and output not in read]
    attempts = _MOST_REPLAYS + len(loops_in(forward.body))
    while True:
        taped, axes = with_tapes(forward, offered)
        result = _reversed(restoring(taped, program.outputs[count:]), wanted, seeded, offered)
        kept = allocated(prune(result).body) if axes else set()
        axes = [axis for axis in axes if axis.tape in kept]
        if not (shorter := checkpointed(forward, axes)):
            return result, {loop.name for loop in loops_in(taped.body)}, [*program.outputs[count:], *offered]
        forward, endless = shorter, [axis.loop for axis in axes if axis.extent is None]
        if endless and not (attempts := attempts - 1):
            problem = "this loop cannot be differentiated: too many loops of unknown length are nested here"
            remedy = "Bound them by constants or shapes, or give the operator its gradient with `bprop`."
            raise CompileError(problem, endless[0].stmt.span, remedy)


def _reversed(
    forward: ir.Program, wanted: Sequence[Source], seeded: Sequence[ir.Buffer], offered: Sequence[ir.Buffer]
) -> ir.Program:
    names, layout = Names(forward), Layout(forward)
    cotangents = {each: cotangent_for(each, names) for each in dict.fromkeys((*wanted, *seeded, *forward.outputs))}
    seeds = [build.twin(buffer, "_seed", names) for buffer in seeded]
    gradients = [ir.Buffer(names.fresh(f"{of.name}_gradient"), of.dtype, cotangents[of].shape) for of in wanted]
    # A gradient is summed in place, unless it is narrower than its sum.
    cotangents |= {source: own for source, own in zip(wanted, gradients, strict=True) if not own.dtype.is_half}
    seed_of: dict[Source, ir.Buffer] = dict(zip(seeded, seeds, strict=True))
    body: list[ir.Stmt] = []
    for source, cotangent in cotangents.items():
        body += () if cotangent in gradients else (ir.Allocate(cotangent),)
        body += copy(seed_of[source], cotangent, names) if source in seed_of else zeroed(cotangent, names)
    recomputed = [output for output in forward.outputs if output not in offered]
    body += Reverser(layout, activity_of(layout, wanted, seeded), cotangents, names).block(layout.top, recomputed)
    for source, gradient in zip(wanted, gradients, strict=True):
        body += copy(cotangents[source], gradient, names) if gradient != cotangents[source] else ()
    inputs = (*forward.inputs, *offered, *seeds)
    return replace(forward, name=f"{forward.name}_backward", inputs=inputs, outputs=tuple(gradients), body=tuple(body))


class Reverser:
    """Writes the backward pass of a block: a recomputation of the block's own buffers, then its adjoint statements.

    Whatever a block reads from further out is by now either never overwritten or on a tape. So nothing is ever
    restored, and an iteration's backward pass can recompute its own values without any other iteration's help.
    The loops keep their names and still count upward: `turned_round` reverses those that need it.
    """

    def __init__(self, layout: Layout, activity: Activity, cotangents: dict[Source, ir.Buffer], names: Names) -> None:
        self._layout, self._activity, self._cotangents, self._names = layout, activity, dict(cotangents), names

    def block(self, points: Sequence[Point], outputs: Collection[ir.Buffer] = ()) -> ir.Block:
        """`outputs` are recomputed as if they were the block's own."""
        stmts = [point.stmt for point in points]
        own = [stmt.buffer for stmt in stmts if isinstance(stmt, ir.Allocate)]
        code = Code(self._names)
        code.stmts += map(ir.Allocate, (*outputs, *own))
        if own or outputs:
            recomputed = allocated(stmts) | set(outputs)
            work = resolved(tuple(stmt for stmt in stmts if not isinstance(stmt, ir.Allocate)), recomputed)
            code.stmts += clone(without_buffers(work, written(work) - recomputed), self._names)
        for buffer in own:
            if buffer in self._activity.active:
                self._cotangents[buffer] = cotangent = cotangent_for(buffer, self._names)
                code.stmts += ir.Allocate(cotangent), *zeroed(cotangent, self._names)
        active = [point for point in points if point.written & self._activity.active]
        self._statements(code, active, len(active), set(own))
        return tuple(code.stmts)

    def _statements(self, code: Code, points: list[Point], count: int, own: set[ir.Buffer]) -> None:
        """The adjoints of the first so many of a block's active statements."""
        for at in reversed(range(count)):
            self._statement(code, points[at])
            if _feed_only_a_branch(points, at, own) and self._gain_in_a_branch(points[:at], own):
                # Their cotangents are zero unless the branch is taken, so their adjoints go inside it.
                branch, inside = code.stmts.pop(), Code(self._names)
                assert isinstance(branch, ir.If)
                self._statements(inside, points, at, own)
                code.stmts.append(replace(branch, then=(*branch.then, *inside.stmts)))
                return

    def _gain_in_a_branch(self, points: list[Point], own: set[ir.Buffer]) -> bool:
        """They do if their gradients are sums anyway. A plain store would be masked, and a product lose its tile."""
        work, place = [point.stmt for point in points], self._layout.place(points[0])
        if typical_elements(place, [*map(linear.extent, loops_in(work))]) > _FEW_TRIPS:
            return False
        shared = (load for load in find(work, ir.Load) if load.buffer in self._activity.active - own)
        return all(vars_of(loops_on(place.path)) - variables(load) for load in shared)

    def _statement(self, code: Code, point: Point) -> None:
        match stmt := point.stmt:
            case ir.For():
                loop = as_run(stmt)
                body = self.block(point.blocks[0][: len(loop.body)])
                code.stmts.append(replace(map_operands(loop, resolved), body=body))
            case ir.If(condition) if condition == REVERSING:
                code.stmts += self.block(point.blocks[0])
            case ir.If(condition):
                code.stmts.append(ir.If(resolved(condition), *map(self.block, point.blocks), span=stmt.span))
            case ir.Store(buffer, indices) | ir.Update(buffer, indices):
                write, element = Site(point, stmt), ir.Load(self._cotangents[buffer], resolved(indices))
                cotangent = code.variable(element.buffer.name, element)
                if isinstance(stmt, ir.Store) and self._replaces_an_active_value(write):
                    code.stmts.append(ir.Store(element.buffer, element.indices, build.const(0, element.dtype)))
                ChainRule(self._activity, self._cotangents, write).pull_back(code, cotangent)

    def _replaces_an_active_value(self, store: Site) -> bool:
        """If not, no statement will look at the element's cotangent again, so it need not be cleared."""
        earlier = differentiated_writes(self._layout, store.access.buffer)
        active = (write for write in earlier if self._activity.flows_through(write.value))
        return any(self._layout.may_precede(write, store) for write in active)


def _feed_only_a_branch(points: list[Point], at: int, own: set[ir.Buffer]) -> bool:
    """Whether a block's statement is a branch on data, and those before it make values for nothing after it."""
    stmts = [point.stmt for point in points]
    is_cut_off = isinstance(branch := stmts[at], ir.If) and not branch.otherwise and bool(touched(branch.condition))
    return is_cut_off and at > 0 and written(stmts[:at]) <= own - touched(stmts[at + 1 :])


def cotangent_for(source: Source, names: Names) -> ir.Buffer:
    shape = source.shape if isinstance(source, ir.Buffer) else ()
    return ir.Buffer(names.fresh(f"d_{source.name}"), cotangent_dtype(source.dtype), shape)


def turned_round(program: ir.Program, adjoint_loops: Collection[str]) -> ir.Program:
    """Runs these loops from last to first, wherever the order of their iterations matters."""

    def turned(stmt: ir.Stmt, place: Place) -> ir.Stmt:
        if not (isinstance(stmt, ir.For) and stmt.name in adjoint_loops):
            return stmt
        if all(dependence.reducer for dependence in carried(place, stmt)):
            return stmt
        if stmt.stop == build.ONE:  # it counts up to zero, so the indices need not mention its length
            body = substitute(stmt.body, {stmt.var: linear.sub(0, stmt.var)})
            return replace(stmt, start=build.ZERO, stop=linear.sub(1, stmt.start), body=body)
        mirrored = linear.sub(linear.add(stmt.start, stmt.stop, -1), stmt.var)
        return replace(stmt, body=substitute(stmt.body, {stmt.var: mirrored}))

    return replace(program, body=map_statements(program.body, Place(replace(program, strict=False)), turned))
