"""Rewrites that change how values travel through the caches, and nothing that a program could see."""

from dataclasses import dataclass, replace

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import touched, transform
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Anticipate(Step):
    """Each vector of the buffer that the loop touches also starts to fetch the one `distance` cells further on."""

    buffer: str
    distance: int

    def describe(self) -> str:
        return f"fetch {self.buffer} {self.distance} cells ahead in {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.find(program, self.loop)
        if loop.kind is not ir.LoopKind.VECTOR or all(buffer.name != self.buffer for buffer in touched(loop)):
            raise self.refusal("it is not a vector loop that uses that buffer", loop)
        return replace_loop(program, self.loop, replace(loop, ahead=(*loop.ahead, (self.buffer, self.distance))))


@dataclass(frozen=True)
class Stream(Step):
    """The loop's stores to a buffer go past the caches, wherever they fill whole lines."""

    buffer: str

    def describe(self) -> str:
        return f"write {self.buffer} past the caches in {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.find(program, self.loop)

        def streamed(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            if isinstance(node, ir.Store) and node.buffer.name == self.buffer:
                return replace(node, streaming=True)
            return node

        if (changed := transform(loop, streamed)) == loop:
            raise self.refusal("the loop has no such store", loop)
        return replace_loop(program, self.loop, changed)
