"""What every rewrite has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from hybrid.analysis.dependence import Dependence
from hybrid.analysis.liveness import reads_unwritten
from hybrid.analysis.places import Place, locate, loop_names, loops_on
from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.errors import ScheduleError
from hybrid.ir import build, linear
from hybrid.ir.nodes import Allocate, Block, Buffer, Expr, For, LoopKind, Program, Stmt
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import Names, map_blocks
from hybrid.ir.traversal import calls_out, is_arithmetic, jumps, loops_in, variables


@dataclass(frozen=True)
class Step(ABC):
    """One rewrite of the named loop. Its fields are names and numbers, so a list of steps is plain data."""

    loop: str
    summary: ClassVar[str]  # what it does, with its fields in braces
    restructures: ClassVar[bool] = True  # otherwise it only marks the loop

    def apply(self, program: Program) -> Program:
        """The rewritten program, which computes the same. Raises ScheduleError where that is not proved."""
        return self.rewrite(program, *(self.editable if self.restructures else self.find)(program, self.loop))

    @abstractmethod
    def rewrite(self, program: Program, loop: For, place: Place) -> Program: ...

    def describe(self) -> str:
        fields = {name: ", ".join(map(str, v)) if isinstance(v, tuple) else v for name, v in vars(self).items()}
        return self.summary.format_map(fields)

    def refusal(self, reason: str, loop: For | None = None) -> ScheduleError:
        return ScheduleError(f"cannot {self.describe()}: {reason}", loop.span if loop else None)

    def find(self, program: Program, name: str) -> tuple[For, Place]:
        found = locate(program, name)
        if found is None:
            raise self.refusal(f"there is no loop {name}")
        return found

    def editable(self, program: Program, name: str) -> tuple[For, Place]:
        """A loop whose structure may change. Kinds are set last, so that no rewrite can undo what one relies on."""
        loop, place = self.find(program, name)
        for other in loops_on(place.path) + loops_in((loop,)):
            if other.kind is not LoopKind.SERIAL:
                raise self.refusal(f"{other.name} is already a {other.kind.value} loop", loop)
        if jumps(loop.body):
            raise self.refusal(f"a break or continue leaves {name}", loop)
        if calls_out(loop.body):
            raise self.refusal(f"{name} calls a Python function", loop)
        return loop, place

    def require_new(self, program: Program, *names: str) -> Names:
        """Gives a source of further names."""
        taken = Names(program)
        for name in names:
            if taken.fresh(name) != name:
                raise self.refusal(f"the name {name} is taken")
        return taken

    def require_countable(self, loop: For, place: Place, *derived: Expr) -> None:
        """Neither the loop's number of iterations, nor what is derived from that, may overflow.

        What is derived must not have been folded, because constants wrap unseen.
        """
        ranges = place.ranges
        if not ranges.can_count(loop) or any(ranges.may_wrap(each) and ranges.overflows(each) for each in derived):
            raise self.refusal(f"the number of iterations of {loop.name} may not fit in 64 bits", loop)

    def require_index(self, place: Place, *exprs: Expr) -> None:
        """Each has one value at this place, and leaves room for a few of them to be added."""
        for expr in exprs:
            is_known = variables(expr) <= {*place.ranges.intervals, *place.program.scalars} and is_arithmetic(expr)
            if not is_known or place.ranges.may_wrap(expr) or max(map(abs, place.ranges.interval(expr))) > 2**56:
                raise self.refusal(f"{show(expr)} is not made of sizes and loop variables, or is too large")

    def require_written(self, rewritten: Program, readers: Sequence[Stmt], loop: For) -> None:
        """For statements that may read more elements than the loop did."""
        if buffer := reads_unwritten(rewritten, readers):
            raise self.refusal(f"that may read an element of {buffer.name} before it is written", loop)

    def require_free(self, dependences: Sequence[Dependence], loop: For) -> None:
        """Updates by one operator may change their order. Nothing else may."""
        for dependence in dependences:
            if dependence.reducer is None:
                raise self.refusal(dependence.describe(), loop)

    def most_trips(self, loop: For, place: Place) -> Expr:
        """An extent for a buffer, which is sized before the call: by the program's sizes, and not by its scalars."""
        self.require_countable(loop, place)
        most = place.ranges.ceiling(linear.extent(loop))
        if most is None or place.ranges.may_wrap(most):
            raise self.refusal(f"the number of iterations of {loop.name} has no known limit", loop)
        return most if place.ranges.interval(most)[0] >= 0 else build.op("max", most, build.ZERO)

    def allocation(self, buffer: Buffer, place: Place) -> Allocate:
        least_elements = math.prod(max(1, place.ranges.interval(extent)[0]) for extent in buffer.shape)
        if least_elements * buffer.dtype.size > LARGEST_TENSOR:
            raise self.refusal(f"{buffer.name} would be too large")
        return Allocate(buffer)


def edit_block(program: Program, name: str, edit: Callable[[Block, int], Sequence[Stmt]]) -> Program:
    """Replace the block that holds the named loop. `edit` is given the block and the loop's position in it."""
    return replace(program, body=tuple(_edited(name, edit, program.body)))


def _edited(name: str, edit: Callable[[Block, int], Sequence[Stmt]], block: Block) -> Sequence[Stmt]:
    for position, stmt in enumerate(block):
        if isinstance(stmt, For) and stmt.name == name:
            return edit(block, position)
    return [map_blocks(stmt, partial(_edited, name, edit)) if name in loop_names(stmt) else stmt for stmt in block]


def replace_loop(program: Program, name: str, *new: Stmt) -> Program:
    return edit_block(program, name, lambda block, at: (*block[:at], *new, *block[at + 1 :]))
