"""Rewrites that cut a loop into the shares of a GPU's launches and threads."""

from dataclasses import dataclass, replace

from hybrid.analysis.dependence import carried
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.printer import show
from hybrid.ir.traversal import may_fault, substitute, touched
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop

LONGEST_WAVE = 1 << 20  # so that a wave's first iteration can be worked out without overflow
_FEW_TURNS = 32  # that are worth a guard each, for the sake of a constant count


@dataclass(frozen=True)
class Deal(Step):
    """The iterations are dealt out like cards: the loop `hand` counts the players, and `turn` each one's cards.

    So neighbouring threads take neighbouring iterations. Where the turns have a constant limit, every hand goes
    through all of them, and a guard skips what is past the end.
    """

    hands: int
    hand: str
    turn: str

    def describe(self) -> str:
        return f"deal {self.loop} out {self.hands} ways, as {self.hand} and {self.turn}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.hand, self.turn)
        if self.hands < 1:
            raise self.refusal("there must be someone to deal to", loop)
        trips = linear.extent(loop)
        if place.ranges.overflows(
            ir.Op("add", (ir.Op("sub", (loop.stop, loop.start), INT64), ir.Const(self.hands)), INT64)
        ):
            raise self.refusal(f"the number of iterations of {loop.name} may not fit in 64 bits", loop)
        self.require_free(carried(place, loop), loop)
        hand, turn = ir.Var(self.hand), ir.Var(self.turn)
        fewest, most = place.ranges.interval(trips)
        count = max(0, -(-most // self.hands)) if fewest == most or most <= _FEW_TURNS * self.hands else None
        done = hand if count == 1 else linear.add(linear.mul(turn, self.hands), hand)
        body = substitute(loop.body, {loop.var: linear.add(loop.start, done)})
        turns = linear.ceil_div(linear.sub(trips, hand), self.hands) if count is None else ir.Const(count)
        if count is not None and fewest < count * self.hands:
            body = (ir.If(build.op("lt", done, trips), body),)
        cards = ir.For(turn, build.ZERO, turns, body, span=loop.span)
        return replace_loop(
            program, self.loop, ir.For(hand, build.ZERO, ir.Const(self.hands), (cards,), span=loop.span)
        )


@dataclass(frozen=True)
class Waves(Step):
    """Like Split, by an amount that may depend on the program's sizes."""

    amount: ir.Expr
    outer: str
    inner: str

    def describe(self) -> str:
        return f"run {self.loop} in waves of {show(self.amount)}, as {self.outer} and {self.inner}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.outer, self.inner)
        least, most = place.ranges.interval(self.amount)
        if least < 1 or most > LONGEST_WAVE or touched(self.amount) or may_fault(self.amount):
            raise self.refusal(f"a wave must have from 1 to {LONGEST_WAVE} iterations", loop)
        trips, outer, inner = linear.extent(loop), ir.Var(self.outer), ir.Var(self.inner)
        self.require_countable(loop, place, ir.Op("mul", (trips, ir.Const(2 * most)), INT64))
        done = linear.mul(outer, self.amount)
        if not isinstance(self.amount, ir.Const):
            done = build.op("max", done, build.ZERO)  # isl cannot tell the sign of a product
        count = simplify_expr(build.op("floordiv", linear.add(trips, self.amount, -1), self.amount), place.ranges)
        body = substitute(loop.body, {loop.var: linear.add(loop.start, done, inner)})
        wave = replace(loop, var=inner, start=build.ZERO, stop=build.op("min", self.amount, linear.sub(trips, done)))
        waves = replace(loop, var=outer, start=build.ZERO, stop=count, body=(replace(wave, body=body),))
        return replace_loop(program, self.loop, waves)
