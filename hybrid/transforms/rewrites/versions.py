"""The rewrite that gives whole tiles code of their own."""

from dataclasses import dataclass, replace

from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, clone, loops_in, touched, transform, variables
from hybrid.transforms.rewrites.step import Step, replace_loop


def whole_length(loop: ir.For) -> ir.Const | None:
    """For a loop that stops at `min(constant, ...)`, the constant."""
    limits = linear.minimands(loop.stop)
    constants = [limit for limit in limits if isinstance(limit, ir.Const)]
    return constants[0] if len(constants) == 1 < len(limits) and not touched(loop.stop) else None


@dataclass(frozen=True)
class Specialise(Step):
    """The loop's body is written twice. The first copy runs where each loop in `whole` goes its whole length."""

    whole: tuple[str, ...]

    def describe(self) -> str:
        return f"give the whole tiles of {self.loop} their own code"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        inner = {each.name: each for each in loops_in(loop.body)}
        lengths: dict[ir.Expr, ir.Const] = {}
        for name in self.whole:
            length = whole_length(inner[name]) if name in inner else None
            if length is None or variables(inner[name].stop) & {each.var for each in inner.values()}:
                raise self.refusal(f"{name} is not a tile whose length is known at the start of the body", loop)
            lengths[inner[name].stop] = length

        def lengthened(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            return replace(node, stop=lengths.get(node.stop, node.stop)) if isinstance(node, ir.For) else node

        test = build.all_of(build.op("eq", stop, length) for stop, length in lengths.items())
        versions = ir.If(test, transform(loop.body, lengthened), clone(loop.body, Names(program)))
        return replace_loop(program, self.loop, replace(loop, body=(versions,)))
