"""Rewrites that divide a nest's iterations by where they lie, for nests that are not rectangles."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import greatest, least
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.printer import show
from hybrid.ir.traversal import Names, clone, may_fault, substitute, touched, variables
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Cut(Step):
    """The iterations from `at` onwards get a loop of their own, named `second`. Either part may be empty.

    `at` may use the program's sizes and the counters of the loops around. The loops inside `second` get new names.
    """

    at: ir.Expr
    second: str

    def describe(self) -> str:
        return f"give the iterations of {self.loop} from {show(self.at)} their own loop, {self.second}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.second)
        known = place.ranges.intervals.keys() | set(program.scalars)
        if self.at.dtype is not INT64 or touched(self.at) or may_fault(self.at) or not variables(self.at) <= known:
            raise self.refusal("that is not an index made of sizes and outer counters", loop)
        names, counter = Names(program), ir.Var(self.second)
        names.fresh(self.second)
        body = substitute(clone(loop.body, names), {loop.var: counter})
        second = replace(loop, var=counter, start=greatest(place, self.at, loop.start), body=body)
        return replace_loop(program, self.loop, replace(loop, stop=least(place, self.at, loop.stop)), second)
