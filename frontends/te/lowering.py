"""A schedule becomes a program: first the plain nests, then the user's steps as checked rewrites of them.

Consumers are rewritten before their producers, since what a producer must compute depends on the loop that it is
attached to. Loop kinds are left as hints on `fixed` loops, for a target's planner to carry out.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import locate, loops_on
from hybrid.errors import ScheduleError, Span
from hybrid.frontends.limits import ExpressionSizes
from hybrid.frontends.te.intrinsic import TensorComputeOp
from hybrid.frontends.te.loops import StageLoops, explained
from hybrid.frontends.te.pipeline import Binds, Pipeline
from hybrid.frontends.te.schedule import Schedule
from hybrid.frontends.te.stage import AttachType, Stage, products, sources
from hybrid.frontends.te.tensor import BaseComputeOp, ComputeOp, ExternOp, ScanOp
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.expr import IntImm, IterVar, PrimExpr, Var
from hybrid.frontends.tir.stmt import stmt_seq
from hybrid.frontends.tir.translate import translate
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import substitute, transform
from hybrid.ir.traversal import allocated, calls_out, find, loops_in, may_fault
from hybrid.planning import schedule as steps
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.guards import tighten_guards
from hybrid.transforms.passes.pipeline import run_passes
from hybrid.transforms.passes.reductions import recognise_reductions
from hybrid.transforms.passes.simplify import simplify
from hybrid.transforms.passes.storage import privatise
from hybrid.transforms.rewrites import ComputeAt, Inline
from hybrid.transforms.rewrites.kinds import control_obstacle

_VERBS = {"parallel": "parallelise", "vectorize": "vectorise", "bind": "bind"}


def lower_schedule(
    schedule: Schedule, args: Sequence[object], name: str = "main", binds: Binds | None = None, strict: bool = False
) -> Lowered:
    attachments = {stage: place for stage in schedule.stages if (place := _attachment(stage))}
    rewritten = {*filter(_is_directed, schedule.stages), *attachments, *(host for host, _ in attachments.values())}
    pipeline = Pipeline(schedule, args, binds or {}, strict, rewritten)
    lowered = translate(name, pipeline.params, pipeline.body, outputs=pipeline.outputs, strict=pipeline.strict)
    return replace(lowered, program=_Lowering(pipeline, lowered, attachments).run(schedule))


def _attached_by(stage: Stage) -> Stage:
    """The stage itself, or the nearest of its groups that says where it is computed."""
    holder = stage
    while holder.attach_type == AttachType.ROOT and holder.group is not None:
        holder = holder.group
    return holder


def _attachment(stage: Stage) -> tuple[Stage, IterVar] | None:
    """If the axis was split since, the stage goes to its inner part; if it was fused, to the whole."""
    holder = _attached_by(stage)
    parent, axis = holder.attach_stage, holder.attach_ivar
    if parent is None or axis is None:
        return None
    chain, above = [stage], parent
    while above not in chain and (next_up := _attached_by(above).attach_stage) is not None:
        chain, above = [*chain, above], next_up
    if above in chain:
        cycle = " in ".join(f"`{each.op.name}`" for each in (*chain, above))
        raise stage.refusal("attach", None, f"that would put {cycle}")
    if _attached_by(parent).attach_type == AttachType.INLINE:
        raise parent.refusal(f"compute `{stage.op.name}` at", axis, "that stage is inlined")
    for relation in parent.relations:
        if any(axis is source for source in sources(relation)):
            axis = products(relation)[-1]
    parent.position(axis, f"compute `{stage.op.name}` at")
    return parent, axis


def _is_directed(stage: Stage) -> bool:
    """Whether the user has said anything that changes the stage's loops."""
    reordered = any(a is not b for a, b in zip(stage.leaf_iter_vars, stage.op.root_axes, strict=False))
    marks = stage.iter_var_attrs.values()
    unrolls = any(key.value == "auto_unroll_max_step" for attrs in marks for key in attrs.pragma_keys)
    marked = any(attrs.iter_type != IterVar.DataPar or attrs.bind_thread is not None for attrs in marks)
    return bool(stage.relations) or reordered or unrolls or marked


def _is_shared(stage: Stage) -> bool:
    return stage.scope.startswith("shared")


def _consumers_first(schedule: Schedule) -> list[Stage]:
    """Stages in shared memory come as late as they can, since attaching one cuts the thread loops apart."""
    delays = dict.fromkeys(reversed(schedule.stages), 0)
    for stage in delays:
        delays[stage] += _is_shared(stage)
        for producer in schedule.producers(stage):
            delays[producer] = max(delays[producer], delays[stage])
    return sorted(delays, key=delays.__getitem__)


class _Lowering:
    def __init__(self, pipeline: Pipeline, lowered: Lowered, attachments: dict[Stage, tuple[Stage, IterVar]]) -> None:
        self._pipeline, self._lowered, self._attachments = pipeline, lowered, attachments
        self._sizes = ExpressionSizes()
        self._steps = steps.Schedule(run_passes(lowered.program, (remove_proved_checks, recognise_reductions)))
        self._loops = {stage: StageLoops(self._steps, stage, own, lowered) for stage, own in pipeline.loops.items()}

    def run(self, schedule: Schedule) -> ir.Program:
        stages = [stage for stage in schedule.stages if stage in self._loops]
        for stage in stages:
            outputs = [self._lowered.buffers[buffer] for buffer in self._pipeline.outputs_of(stage)]
            if isinstance(stage.op, ExternOp | TensorComputeOp):
                self._loops[stage].protect_inputs(outputs)
            if isinstance(stage.op, ExternOp):
                self._loops[stage].drop_dead_fills(outputs)
        self._narrow(stages)
        stages = [stage for stage in stages if not self._inline(stage)]
        directed = {stage for stage in stages if _is_directed(stage) or self._is_attached(stage)}
        if not directed:
            return run_passes(self._steps.program, (simplify,))
        # Only now, because a target that has barriers of its own would keep them.
        self._steps.program = split_at_barriers(self._steps.program)
        for stage in _consumers_first(schedule):
            if stage not in stages:
                continue
            self._attach(stage)
            self._loops[stage].apply(self._index)
            self._loops[stage].isolate()
        for stage in stages:
            self._loops[stage].unroll_automatically()
        self._fix({self._loops[stage].nest for stage in directed})
        for stage in stages:
            self._loops[stage].insert_intrinsic(declared=stage in self._pipeline.rewritten)
        tighten = partial(tighten_guards, wanted=lambda loop: loop.fixed)
        program = run_passes(self._steps.program, (simplify, tighten, simplify, privatise))
        for stage in stages:
            self._check_marks(program, stage)
        return program

    def _narrow(self, stages: list[Stage]) -> None:
        """A tensor is only defined where it is read. That matters in a scan, and for an index out of range."""
        schedule, pipeline = self._steps, self._pipeline
        temporaries = [stage for stage in stages if isinstance(stage.op, ComputeOp) and not pipeline.is_argument(stage)]
        faulty = any(may_fault(schedule.loop(self._loops[stage].nest)) for stage in temporaries)
        # What a stage needs of its producers shrinks with it, so narrowing starts from the outputs.
        for stage in reversed(temporaries):
            if faulty or stage in pipeline.elements:
                schedule.tries(ComputeAt(self._loops[stage].nest, lazy=True))
        if schedule.steps:
            schedule.program = run_passes(schedule.program, (remove_proved_checks,))

    def _inline(self, stage: Stage) -> bool:
        step = Inline(self._loops[stage].nest, lazy=True)
        if _attached_by(stage).attach_type == AttachType.INLINE:
            if isinstance(stage.op, BaseComputeOp) and stage.op.reduce_axis:
                raise stage.refusal("inline", None, "it is a reduction")
            if self._pipeline.is_argument(stage):
                raise stage.refusal("inline", None, "it is an argument")
            if not isinstance(stage.op, ComputeOp):
                raise stage.refusal("inline", None, "it is not a plain `compute`")
            if self._is_too_large_to_inline(stage):
                return False
            with explained(stage, "inline"):
                self._steps.apply(step)
            return True
        scan = self._pipeline.elements.get(stage)
        is_update = scan is not None and isinstance(scan.op, ScanOp) and any(t.op is stage.op for t in scan.op.update)
        is_host = any(parent is stage for parent, _ in self._attachments.values())
        return is_update and not (is_host or _is_directed(stage)) and self._steps.tries(step)

    def _is_too_large_to_inline(self, stage: Stage) -> bool:
        """Whether its value is computed in steps, or has grown too large from what was inlined into it.

        Such a stage stays in memory. Otherwise a chain of stages could grow without end.
        """
        body = self._steps.loop(self._loops[stage].nest).body
        return bool(allocated(body)) or any(self._sizes.is_too_large(store.value) for store in find(body, ir.Store))

    def _is_attached(self, stage: Stage) -> bool:
        """A stage of a scan's step is already at the scan's axis."""
        return stage in self._attachments and self._attachments[stage][0] is not self._pipeline.elements.get(stage)

    def _attach(self, stage: Stage) -> None:
        if self._is_attached(stage):
            parent, axis = self._attachments[stage]
            with explained(parent, f"compute `{stage.op.name}` at", axis):
                if parent not in self._loops or axis not in self._loops[parent].names:
                    raise ScheduleError(f"that stage does not come after `{stage.op.name}` in this schedule")
                target = self._loops[parent].names[axis]
                if _is_shared(stage):
                    with self._steps.attempt():
                        target = self._outside_threads(target)
                self._steps.apply(ComputeAt(self._loops[stage].nest, target, lazy=True))

    def _outside_threads(self, name: str) -> str:
        """Moves the thread loops around a loop inside it, so that what is attached there serves the whole block."""
        loop, place = self._steps.find(name)
        loops = [*loops_on(place.path), loop]
        is_thread = [bool(each.thread) and not each.thread.startswith("blockIdx") for each in loops]
        last = max(depth for depth, threaded in enumerate(is_thread) if not threaded)
        if True in is_thread[:last]:
            window = slice(is_thread.index(True), last + 1)
            old = [each.name for each in loops[window]]
            new = self._steps.perfect(old)
            threads_last = sorted(zip(is_thread[window], new, strict=True), key=itemgetter(0))
            self._steps.reorder([name for _, name in threads_last])
            renamed = dict(zip(old, new, strict=True))
            for own in self._loops.values():
                own.names = {axis: renamed.get(name, name) for axis, name in own.names.items()}
        return loops[last].name

    def _index(self, amount: PrimExpr) -> ir.Expr:
        """A split's factor, which may depend on the program's sizes."""
        if isinstance(amount, IntImm):
            return ir.Const(amount.value)
        variables = functor.find(amount, Var)
        if unknown := [var.name for var in variables if var not in self._lowered.variables]:
            raise ScheduleError(f"the factor depends on `{unknown[0]}`, which no argument gives")
        probe = translate("factor", [Buffer((amount,)), *variables], stmt_seq())
        ours = self._lowered.variables
        values = {probe.variables[var]: build.cast(ours[var], probe.variables[var].dtype) for var in variables}
        return substitute(probe.program.inputs[0].shape[0], values)

    def _fix(self, nests: set[str]) -> None:
        def fixed(stmt: ir.Stmt) -> ir.Stmt:
            if not any(loop.name in nests for loop in loops_in((stmt,))):
                return stmt
            return transform(stmt, lambda node: replace(node, fixed=True) if isinstance(node, ir.For) else node)

        program = self._steps.program
        self._steps.program = replace(program, body=tuple(map(fixed, program.body)))

    def _check_marks(self, program: ir.Program, stage: Stage) -> None:
        """A mark that would change the answer is an error. One that is safe but cannot be carried out is a warning."""
        for axis, name in self._loops[stage].names.items():
            found = locate(program, name) if axis in stage.iter_var_attrs else None
            if found is None or found[0].hint not in _VERBS or calls_out(found[0].body):
                continue
            (loop, place), verb = found, _VERBS[found[0].hint]
            for dependence in carried(place, loop) if axis.iter_type != IterVar.CommReduce else ():
                is_lanewise = loop.hint == "vectorize" and ir.in_register(program, dependence.buffer)
                if not (dependence.reducer and is_lanewise):
                    raise stage.refusal(verb, axis, dependence.describe())
            lanes = [outer.name for outer in loops_on(place.path) if outer.hint == "vectorize"]
            if loop.hint == "parallel" and lanes:
                raise stage.refusal(verb, axis, f"it is inside the vector loop {lanes[0]}")
            if loop.hint == "vectorize" and (reason := control_obstacle(loop, LoopKind.VECTOR)):
                message = f"`{axis.var.name}` of `{stage.op.name}` is not vectorised: {reason}"
                span = loop.span or Span("<schedule>", 0, 0, 0, "")
                warnings.warn_explicit(message, RuntimeWarning, span.file, span.line)
