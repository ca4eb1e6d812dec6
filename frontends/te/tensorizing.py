"""A tensor intrinsic in a program. Its declaration becomes a pattern, and its code replaces the loops that match."""

from collections.abc import Sequence
from dataclasses import replace

from hybrid.analysis.places import loops_on
from hybrid.frontends.te.computes import Loops, once, plain_reduction, start_of, step_of
from hybrid.frontends.te.intrinsic import TensorComputeOp, TensorIntrin, size_variables
from hybrid.frontends.te.loops import StageLoops, explained, lending
from hybrid.frontends.te.stage import Stage
from hybrid.frontends.te.tensor import ComputeOp
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, ProducerLoad
from hybrid.frontends.tir.expr import IterVar, Var
from hybrid.frontends.tir.node import Node, Stmt
from hybrid.frontends.tir.stmt import MatchBuffer, stmt_seq
from hybrid.frontends.tir.translate import translate
from hybrid.ir.nodes import Program
from hybrid.planning.schedule import Schedule
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.pipeline import run_passes
from hybrid.transforms.passes.reductions import recognise_reductions
from hybrid.transforms.rewrites import Tensorize


def declared_nest(intrin: TensorIntrin, starts: bool = False) -> Stmt:
    """The perfect nest that does the intrinsic's work, or that starts its reduction."""
    op, reduction = intrin.op, plain_reduction(intrin.op)
    buffers = dict(zip([*intrin.inputs, *op.outputs], intrin.buffers, strict=True))

    def element(index: int) -> BufferLoad:
        return BufferLoad(buffers[op.outputs[index]], op.axis, op.span)

    def load(node: Node) -> Node | None:
        return BufferLoad(buffers[node.producer], node.indices, node.span) if isinstance(node, ProducerLoad) else None

    if reduction is None:
        body = stmt_seq(*(BufferStore(element(index).buffer, value, op.axis) for index, value in enumerate(op.body)))
    else:
        body = start_of(reduction, element) if starts else step_of(reduction, element)
    nest = Loops(Var("pattern")).over(op.axis if starts else op.root_axes, body, op.span)
    return stmt_seq(functor.rewrite(nest, load))


def intrinsic_nest(op: TensorComputeOp, sources: Sequence[Buffer], loops: Loops, declared: bool) -> Stmt:
    """With `declared` it has the intrinsic's own loops, which can be analysed, and the code replaces them later."""
    intrin, indexed = op.intrin, op.axis[: op.schedulable_ndim]
    corner = [*(axis.var for axis in indexed), *[0] * (len(op.axis) - len(indexed))]
    scalars = dict(zip([*intrin.scalar_params, *size_variables(intrin)], op.scalar_inputs, strict=True))
    boxes = list(zip(intrin.buffers, sources, [*op.starts, *[corner] * op.num_outputs], strict=True))

    def on_boxes(induction_var: Var, code: Stmt | None, starts: bool) -> Stmt:
        code = declared_nest(intrin, starts) if declared or code is None else code
        for own, source, first in boxes[len(op.inputs) :] if starts else boxes:
            code = MatchBuffer(own, source, first, code, op.span)
        return once(induction_var, functor.substitute(code, scalars), op.span)

    loops.call = Var("intrinsic")
    work = on_boxes(loops.call, intrin.reduce_update if op.reduce_axis else intrin.body, starts=False)
    body = loops.over(op.reduce_axis, work, op.span)
    if op.reduce_axis or (declared and intrin.op.reduce_axis):
        loops.start = Var("init")
        body = stmt_seq(on_boxes(loops.start, intrin.reduce_init, starts=True), body)
    return loops.around(loops.over(indexed, body, op.span), op.span)


def tensorized_axis(stage: Stage) -> tuple[int, TensorIntrin] | None:
    """The position of the outermost loop that an intrinsic replaces."""
    for position, leaf in enumerate(stage.leaf_iter_vars):
        if leaf in stage.iter_var_attrs and (intrin := stage.iter_var_attrs[leaf].tensor_intrin) is not None:
            return position, intrin
    return None


def isolate(stage: Stage, loops: StageLoops) -> None:
    """Parts the loops that will be replaced from those that start the reduction."""
    if found := tensorized_axis(stage):
        with explained(stage, "tensorize", stage.leaf_iter_vars[found[0]]):
            loops.perfect(stage.leaf_iter_vars[found[0] :])


def tensorize(schedule: Schedule, stage: Stage, loops: StageLoops, start: str | None) -> None:
    """`start` names the loop around the stores that start the stage's reduction."""
    if (found := tensorized_axis(stage)) is None:
        return
    (position, intrin), leaves = found, stage.leaf_iter_vars
    assert isinstance(stage.op, ComputeOp)
    ours, theirs = plain_reduction(stage.op), plain_reduction(intrin.op)
    is_partial = any(leaf.iter_type == IterVar.CommReduce for leaf in leaves[:position])
    reason = ""
    if (ours is None) != (theirs is None) or (theirs is None and intrin.op.reduce_axis):
        reason = "only one of the stage and the intrinsic is a plain reduction"
    elif is_partial and intrin.reduce_update is None:
        reason = "a reduction loop is outside it, and the intrinsic has no code to continue a reduction"
    elif ours is not None and theirs is not None:
        first, wanted = (each.init or each.combiner.identity_element for each in (ours, theirs))
        reason = "" if functor.structural_equal(first, wanted) else "the two reductions start from different values"
    if reason:
        raise stage.refusal("tensorize", leaves[position], reason)

    if is_partial and start:
        around = [*(loop.name for loop in loops_on(schedule.find(start)[1].path)), start]
        start = around[-1 - sum(leaf.iter_type != IterVar.CommReduce for leaf in leaves[position:])]
    with explained(stage, "tensorize", leaves[position]):
        _replace(schedule, intrin, loops.names[leaves[position]], start, is_partial)


def insert_calls(schedule: Schedule, stage: Stage, call: str, start: str | None) -> None:
    """For a `compute` whose body is an intrinsic. The two loops are those around what it declares."""
    assert isinstance(stage.op, TensorComputeOp)
    with explained(stage, "call the intrinsic of"):
        _replace(schedule, stage.op.intrin, call, start, is_partial=bool(stage.op.reduce_axis))


def _replace(schedule: Schedule, intrin: TensorIntrin, work: str, start: str | None, is_partial: bool) -> None:
    if is_partial and intrin.reduce_init is not None and start:
        reset = _program(intrin, intrin.reduce_init)
        schedule.apply(Tensorize(start, _program(intrin, declared_nest(intrin, starts=True)), reset))
    code = _program(intrin, intrin.reduce_update if is_partial else intrin.body)
    schedule.apply(Tensorize(work, _program(intrin, declared_nest(intrin)), code))


def _program(intrin: TensorIntrin, body: Stmt | None) -> Program:
    """Every variable is a parameter, so that the pattern and the code give it the same name."""
    assert body is not None
    layouts = [part for buffer in intrin.buffers for part in (*buffer.shape, *buffer.strides)]
    variables = dict.fromkeys([*intrin.scalar_params, *(var for part in layouts for var in functor.find(part, Var))])
    program = translate(intrin.name, [*intrin.buffers, *variables], body).program
    program = replace(program, body=lending(program.body, program.inputs[len(intrin.inputs) :]))
    return run_passes(program, (remove_proved_checks, recognise_reductions))
