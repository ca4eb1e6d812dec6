"""The rewrite that removes the choices which a loop's range has already made."""

from dataclasses import dataclass, replace

from hybrid.analysis.bounds import proves_less
from hybrid.analysis.places import Place, map_nested
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import map_operands
from hybrid.transforms.passes.settling import settled
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Settle(Step):
    """Each clamp, wrap and test of the counter that is proved always to go one way is replaced by its outcome."""

    def describe(self) -> str:
        return f"drop the clamps and tests that the range of {self.loop} decides"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)

        def visit(block: ir.Block, here: Place) -> ir.Block:
            def less(a: ir.Expr, b: ir.Expr) -> bool | None:
                if here.ranges.may_wrap(a) or here.ranges.may_wrap(b):
                    return None
                if proves_less(here, a, b):
                    return True
                return False if proves_less(here, b, a, or_equal=True) else None

            changed = (map_operands(stmt, lambda operand: settled(operand, loop.var, less)) for stmt in block)
            return tuple(map_nested(stmt, here, visit) for stmt in changed)

        body = visit(loop.body, place.within(loop))
        if body == loop.body:
            raise self.refusal("it decides none", loop)
        return replace_loop(program, self.loop, replace(loop, body=body))
