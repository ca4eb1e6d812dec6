"""One stage's splits, fusions, order and marks, as checked rewrites of its loops."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.errors import ScheduleError
from hybrid.frontends.te.relations import Fuse, Singleton, Split
from hybrid.frontends.te.stage import Stage
from hybrid.frontends.tir.expr import IntImm, IterVar, PrimExpr
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, calls_out, find, loops_in, transform, written
from hybrid.planning.schedule import Schedule
from hybrid.transforms import rewrites
from hybrid.transforms.rewrites.step import replace_loop

_HINTS = {IterVar.Parallelized: "parallel", IterVar.Vectorized: "vectorize", IterVar.Unrolled: "unroll"}


@contextmanager
def explained(stage: Stage, action: str, axis: IterVar | None = None, remedy: str = "") -> Iterator[None]:
    """Puts a rewrite's refusal in the terms of the step that the user wrote."""
    try:
        yield
    except ScheduleError as error:
        raise stage.refusal(action, axis, error.problem.partition(": ")[2] or error.problem, remedy) from None


def lending(block: ir.Block, owned: Collection[ir.Buffer]) -> ir.Block:
    """With calls unable to write what the block neither owns nor allocates. An operation never changes its inputs."""
    writable = {*owned, *allocated(block)}

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return replace(node, writable=False) if isinstance(node, ir.Window) and node.buffer not in writable else node

    return transform(block, change) if calls_out(block) else block


class StageLoops:
    """Follows which loop of the program each axis is. Where a loop is cut in two, that is the one with the work."""

    def __init__(self, schedule: Schedule, stage: Stage, nest: str, names: dict[IterVar, str]) -> None:
        self._schedule, self._stage = schedule, stage
        self.nest, self.names = nest, names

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
                    self._add_singleton(relation.iter)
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

    def _add_singleton(self, axis: IterVar) -> None:
        nest = self._schedule.loop(self.nest)
        self._edit(self.nest, body=(replace(nest, var=ir.Var(self._fresh(axis))),))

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
                self._schedule.apply(
                    rewrites.Reorder(self.names[now[moved[0]]], tuple(map(self.names.__getitem__, order[window])))
                )

    def perfect(self, axes: Sequence[IterVar]) -> None:
        self.names |= zip(axes, self._schedule.perfect([self.names[axis] for axis in axes]), strict=True)


def _steps(loop: ir.For) -> float:
    trips = linear.extent(loop)
    inside = sum(_steps(stmt) if isinstance(stmt, ir.For) else 1 for stmt in loop.body)
    if not isinstance(trips, ir.Const):
        return float("inf")
    return inside * (1 if loop.hint == "vectorize" else trips.value)
