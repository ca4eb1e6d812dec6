"""Rewrites that change how values travel through the caches, and nothing that a program could see."""

from dataclasses import dataclass, replace

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import transform
from hybrid.schedule.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Stream(Step):
    """The loop's stores to a buffer go past the caches, wherever they fill whole lines."""

    buffer: str

    def describe(self) -> str:
        return f"write {self.buffer} past the caches in {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.find(program, self.loop)

        def streamed(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            is_wanted = isinstance(node, ir.Store) and node.buffer.name == self.buffer
            return replace(node, streaming=True) if isinstance(node, ir.Store) and is_wanted else node

        if (changed := transform(loop, streamed)) == loop:
            raise self.refusal("the loop has no such store", loop)
        return replace_loop(program, self.loop, changed)
