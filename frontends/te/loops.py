"""One stage's splits, fusions, order, marks and intrinsic, as checked rewrites of its loops."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.analysis.places import loops_on
from hybrid.errors import ScheduleError
from hybrid.frontends.te.computes import Loops, declared_nest, plain_reduction
from hybrid.frontends.te.intrinsic import TensorComputeOp, TensorIntrin
from hybrid.frontends.te.stage import Fuse, Singleton, Split, Stage
from hybrid.frontends.te.tensor import ComputeOp
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.expr import IntImm, IterVar, PrimExpr, Var
from hybrid.frontends.tir.node import Stmt
from hybrid.frontends.tir.translate import translate
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import Program
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import allocated, calls_out, find, loops_in, written
from hybrid.planning.schedule import Schedule
from hybrid.transforms import rewrites
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.pipeline import run_passes
from hybrid.transforms.passes.reductions import recognise_reductions
from hybrid.transforms.rewrites.step import replace_loop

_HINTS = {IterVar.Parallelized: "parallel", IterVar.Vectorized: "vectorize", IterVar.Unrolled: "unroll"}


@contextmanager
def explained(stage: Stage, action: str, axis: IterVar | None = None) -> Iterator[None]:
    """Puts a rewrite's refusal in the terms of the step that the user wrote."""
    try:
        yield
    except ScheduleError as error:
        raise stage.refusal(action, axis, error.problem.partition(": ")[2] or error.problem) from None


def lending(block: ir.Block, owned: Collection[ir.Buffer]) -> ir.Block:
    """With calls unable to write what the block neither owns nor allocates. An operation never changes its inputs."""
    writable = {*owned, *allocated(block)}

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return replace(node, writable=False) if isinstance(node, ir.Window) and node.buffer not in writable else node

    return transform(block, change) if calls_out(block) else block


class StageLoops:
    """Follows which loop of the program each axis is. Where a loop is cut in two, that is the one with the work."""

    def __init__(self, schedule: Schedule, stage: Stage, loops: Loops, lowered: Lowered) -> None:
        self._schedule, self._stage, self.nest = schedule, stage, lowered.loops[loops.nest]
        self._start, self._call = ("" if var is None else lowered.loops[var] for var in (loops.start, loops.call))
        self.names = {axis: lowered.loops[var] for axis, var in loops.axes.items()}

    def apply(self, index: Callable[[PrimExpr], ir.Expr]) -> None:
        """`index` translates a split's factor."""
        stage, leaves = self._stage, list(self._stage.leaf_iter_vars)
        for relation in stage.relations:
            match relation:
                case Split():
                    with explained(stage, "split", relation.parent):
                        self._split(relation, index)
                case Fuse():
                    with explained(stage, "fuse", relation.inner):
                        self._fuse(relation)
                case Singleton():
                    single = replace(self._schedule.loop(self.nest), var=ir.Var(self._fresh(relation.iter)))
                    self._edit(self.nest, body=(single,))
        self._mark()
        # Each kind of axis is ordered first, so that the loops which start a reduction get the same order.
        for reduces in (False, True):
            self._arrange([leaf for leaf in leaves if (leaf.iter_type == IterVar.CommReduce) == reduces])
        self._arrange(leaves)

    def protect_inputs(self, outputs: Sequence[ir.Buffer]) -> None:
        self._edit(self.nest, body=lending(self._schedule.loop(self.nest).body, outputs))

    def drop_dead_fills(self, outputs: Sequence[ir.Buffer]) -> None:
        """For a nest that starts with a zero fill of each output."""
        nest, place = self._schedule.find(self.nest)
        fills, rest, inside = nest.body[: len(outputs)], nest.body[len(outputs) :], place.within(nest)
        if not find(rest, ir.Barrier):  # across a barrier, the order of the text is not the order of the run
            dead = {b for b in outputs if overwrites(inside, rest, b) and not reads_old_contents(inside, rest, b)}
            self._edit(self.nest, body=(*(fill for fill in fills if not written((fill,)) & dead), *rest))

    def _fresh(self, axis: IterVar) -> str:
        self.names[axis] = self._schedule.fresh(axis.var.name)
        return self.names[axis]

    def _split(self, split: Split, index: Callable[[PrimExpr], ir.Expr]) -> None:
        amount = split.nparts if split.factor is None else split.factor
        assert amount is not None
        parent, outer, inner = self.names.pop(split.parent), self._fresh(split.outer), self._fresh(split.inner)
        by = rewrites.By.PARTS if split.factor is None else rewrites.By.LENGTH
        self._schedule.apply(rewrites.Split(parent, index(amount), outer, inner, by, rewrites.Tail.GUARD))

    def _fuse(self, fuse: Fuse) -> None:
        order = [axis for axis in self._current() if axis is not fuse.inner]
        order.insert(next(at for at, axis in enumerate(order) if axis is fuse.outer) + 1, fuse.inner)
        self._arrange(order)
        self.perfect([fuse.outer, fuse.inner])
        outer, _ = self.names.pop(fuse.outer), self.names.pop(fuse.inner)
        self._schedule.apply(rewrites.Collapse(outer, self._fresh(fuse.fused)))

    def _edit(self, name: str, **fields: object) -> None:
        """For changes that cannot affect the answer."""
        schedule = self._schedule
        schedule.program = replace_loop(schedule.program, name, replace(schedule.loop(name), **fields))  # type: ignore[arg-type]

    def _mark(self) -> None:
        for axis, attrs in self._stage.iter_var_attrs.items():
            if axis not in self.names:  # a mark does not outlive a split of its axis
                continue
            thread = "" if attrs.bind_thread is None else attrs.bind_thread.thread_tag
            if hint := _HINTS.get(attrs.iter_type, "bind" if thread else ""):
                self._edit(self.names[axis], hint=hint, thread=thread)

    def unroll_automatically(self) -> None:
        """Under the pragma `auto_unroll_max_step`, the inner nests with at most that many iterations are unrolled."""
        for axis, attrs in self._stage.iter_var_attrs.items():
            for key, most in zip(attrs.pragma_keys, attrs.pragma_values, strict=True):
                if key.value == "auto_unroll_max_step" and axis in self.names and isinstance(most, IntImm):
                    for loop in loops_in((self._schedule.loop(self.names[axis]),)):
                        if not loop.hint and _steps(loop) <= most.value:
                            self._edit(loop.name, hint="unroll")

    def _current(self) -> list[IterVar]:
        axes = {name: axis for axis, name in self.names.items()}
        return [axes[loop.name] for loop in loops_in((self._schedule.loop(self.nest),)) if loop.name in axes]

    def _arrange(self, order: Sequence[IterVar]) -> None:
        """The axes take this order, in the places that they have between them."""
        now, chosen, pending = self._current(), set(order), iter(order)
        order = [next(pending) if axis in chosen else axis for axis in now]
        moved = [position for position, (a, b) in enumerate(zip(now, order, strict=True)) if a is not b]
        if moved:
            window = slice(moved[0], moved[-1] + 1)
            with explained(self._stage, "reorder", order[moved[0]]):
                self.perfect(now[window])
                self._schedule.reorder([self.names[axis] for axis in order[window]])

    def perfect(self, axes: Sequence[IterVar]) -> None:
        self.names |= zip(axes, self._schedule.perfect([self.names[axis] for axis in axes]), strict=True)

    def _tensorized(self) -> tuple[int, TensorIntrin] | None:
        """The position of the outermost loop that an intrinsic replaces."""
        marks = self._stage.iter_var_attrs
        for position, leaf in enumerate(self._stage.leaf_iter_vars):
            if leaf in marks and (intrin := marks[leaf].tensor_intrin) is not None:
                return position, intrin
        return None

    def isolate(self) -> None:
        """Parts the loops that an intrinsic will replace from those that start the reduction."""
        if found := self._tensorized():
            with explained(self._stage, "tensorize", self._stage.leaf_iter_vars[found[0]]):
                self.perfect(self._stage.leaf_iter_vars[found[0] :])

    def insert_intrinsic(self, declared: bool) -> None:
        """`declared` says that the body of a `compute` of an intrinsic is still the loops that it declares."""
        op = self._stage.op
        if isinstance(op, TensorComputeOp) and declared:
            with explained(self._stage, "call the intrinsic of"):
                self._replace(op.intrin, self._call, self._start, is_partial=bool(op.reduce_axis))
        elif isinstance(op, ComputeOp) and (found := self._tensorized()):
            with explained(self._stage, "tensorize", self._stage.leaf_iter_vars[found[0]]):
                self._tensorize(op, *found)

    def _tensorize(self, op: ComputeOp, position: int, intrin: TensorIntrin) -> None:
        leaves, start = self._stage.leaf_iter_vars, self._start
        ours, theirs = plain_reduction(op), plain_reduction(intrin.op)
        is_partial = any(leaf.iter_type == IterVar.CommReduce for leaf in leaves[:position])
        if (ours is None) != (theirs is None) or (theirs is None and intrin.op.reduce_axis):
            raise ScheduleError("only one of the stage and the intrinsic is a plain reduction")
        if is_partial and intrin.reduce_update is None:
            raise ScheduleError("a reduction loop is outside it, and the intrinsic has no code to continue a reduction")
        firsts = [each.init or each.combiner.identity_element for each in (ours, theirs) if each is not None]
        if firsts and not functor.structural_equal(firsts[0], firsts[1]):
            raise ScheduleError("the two reductions start from different values")
        if is_partial and start:
            around = [*(loop.name for loop in loops_on(self._schedule.find(start)[1].path)), start]
            start = around[-1 - sum(leaf.iter_type != IterVar.CommReduce for leaf in leaves[position:])]
        self._replace(intrin, self.names[leaves[position]], start, is_partial)

    def _replace(self, intrin: TensorIntrin, work: str, start: str, is_partial: bool) -> None:
        """The intrinsic's declaration becomes a pattern, and its code replaces the loops that match."""
        if is_partial and intrin.reduce_init is not None and start:
            pattern, reset = _program(intrin, declared_nest(intrin, starts=True)), _program(intrin, intrin.reduce_init)
            self._schedule.apply(rewrites.Tensorize(start, pattern, reset))
        code = _program(intrin, intrin.reduce_update if is_partial else intrin.body)
        self._schedule.apply(rewrites.Tensorize(work, _program(intrin, declared_nest(intrin)), code))


def _steps(loop: ir.For) -> float:
    trips = linear.extent(loop)
    inside = sum(_steps(stmt) if isinstance(stmt, ir.For) else 1 for stmt in loop.body)
    if not isinstance(trips, ir.Const):
        return float("inf")
    return inside * (1 if loop.hint == "vectorize" else trips.value)


def _program(intrin: TensorIntrin, body: Stmt | None) -> Program:
    """Every variable is a parameter, so that the pattern and the code give it the same name."""
    assert body is not None
    layouts = [part for buffer in intrin.buffers for part in (*buffer.shape, *buffer.strides)]
    variables = dict.fromkeys([*intrin.scalar_params, *(var for part in layouts for var in functor.find(part, Var))])
    program = translate(intrin.name, [*intrin.buffers, *variables], body).program
    program = replace(program, body=lending(program.body, program.inputs[len(intrin.inputs) :]))
    return run_passes(program, (remove_proved_checks, recognise_reductions))
