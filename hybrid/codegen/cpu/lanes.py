"""Which iterations of a vector loop the code at hand stands for."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field, replace

from hybrid.analysis.lockstep import Varying
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.ir import nodes as ir


@dataclass(frozen=True)
class Lanes:
    varying: Varying
    width: int
    first: ir.Var  # the counter's value in lane 0
    mask: ast.expr | None = None  # the lanes that are active, unless all are
    filled: int = 0  # in a tail, the most lanes that are active
    diverged: bool = False  # a branch has turned lanes off that will be wanted again
    may_be_empty: bool = False
    running: str = ""  # the lanes that have not left the innermost loop that has a break
    accumulators: dict[ir.Buffer, str] = field(default_factory=dict)  # each lane's part of an outer scalar

    def where(self, code: FunctionBuilder, condition: ast.expr) -> Lanes:
        """Only those for which a varying condition holds."""
        if self.mask is not None:
            condition = code.op("and", self.mask, condition)
        return replace(self, mask=code.named(condition, "mask"), diverged=True, may_be_empty=True)
