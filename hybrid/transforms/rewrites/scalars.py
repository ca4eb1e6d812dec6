"""A rewrite of the scalars that only name a value."""

from dataclasses import dataclass

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, map_blocks, may_fault, touched, transform, written
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Substitute(Step):
    """The one value of a scalar inside the loop replaces each read of it, so that other steps can see what it is."""

    scalar: str

    def describe(self) -> str:
        return f"write out the value of {self.scalar} in {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)

        def visit(block: ir.Block) -> ir.Block:
            declared = [s for s in block if isinstance(s, ir.Allocate) and s.buffer.name == self.scalar]
            if not declared:
                return tuple(map_blocks(stmt, visit) for stmt in block)
            return self._substituted(tuple(stmt for stmt in block if stmt is not declared[0]), declared[0].buffer, loop)

        if self.scalar not in {buffer.name for buffer in allocated(loop.body) if not buffer.shape}:
            raise self.refusal("the loop allocates no such scalar", loop)
        return replace_loop(program, self.loop, map_blocks(loop, visit))

    def _substituted(self, block: ir.Block, scalar: ir.Buffer, loop: ir.For) -> ir.Block:
        users = [at for at, stmt in enumerate(block) if scalar in touched(stmt)]
        if not (users and isinstance(store := block[users[0]], ir.Store) and store.buffer == scalar):
            raise self.refusal("its first use is not a plain store", loop)
        rest = block[users[0] + 1 :]
        if may_fault(store) or {scalar, *touched(store.value)} & written(rest) or scalar in touched(store.value):
            raise self.refusal("it or its operands change, or it can fault", loop)
        if any(isinstance(use, ir.Window) for use in accesses(rest, scalar)):
            raise self.refusal("it has to be in memory", loop)
        return block[: users[0]] + transform(rest, lambda node: store.value if node == ir.Load(scalar) else node)
