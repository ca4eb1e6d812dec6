"""What depends on which lanes are active: loads and stores."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, Varying
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.codegen.syntax import Operand
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32
from hybrid.ir.traversal import Access, substitute


@dataclass(frozen=True)
class Lanes:
    """Which iterations of a vector loop the code at hand stands for."""

    varying: Varying
    width: int
    first: ir.Var  # the induction variable's value in lane 0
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


@dataclass(frozen=True)
class Address:
    """One offset; or lane 0's offset and the step to the next lane's; or, with no step, a vector of offsets."""

    offset: ast.expr
    step: ir.Expr | None
    scalar: bool = False


@dataclass(frozen=True)
class Accesses:
    """Loads and stores. How the elements of neighbouring lanes lie in memory decides which intrinsic makes each."""

    code: FunctionBuilder
    lanes: Lanes | None
    value: Callable[[ir.Expr], ast.expr]

    def address(self, access: Access) -> Address:
        offset, lanes = linear.offset(access.buffer, access.indices), self.lanes
        if lanes is None or (isinstance(access, ir.Load) and not lanes.varying.affects(access.indices)):
            return Address(self.value(offset), None, scalar=True)
        step = None if lanes.varying.affects_by_data(offset) else linear.slope(offset, lanes.varying.var)
        if step is None:
            return Address(self.value(offset), None)
        return Address(self.value(substitute(offset, {lanes.varying.var: lanes.first})), step)

    def load(self, access: Access, address: Address) -> ast.expr:
        code, pointer = self.code, self.code.identifier(access.buffer.name)
        if address.scalar or self.lanes is None:
            return code.load(pointer, address.offset)
        width, step = self.lanes.width, address.step
        if isinstance(step, ir.Const) and (step.value == -1 or 1 <= step.value <= SHUFFLED_STRIDE):
            spacing = {1: "", -1: "_reversed"}.get(int(step.value), f"_by{step.value}")
            return self._masked("load", (width, int(step.value)), pointer, address.offset, name=f"load{width}{spacing}")
        if step is not None and not self.lanes.mask:
            return code.call("load_strided", (width,), pointer, address.offset, self.value(step))
        return self._masked("gather", (), pointer, self._each_lane(address))

    def load_words(self, lowest: ir.Load) -> ast.expr | None:
        """The int32 that starts at each lane's element, if those lie one after another."""
        assert self.lanes
        address, pointer = self.address(lowest), self.code.identifier(lowest.buffer.name)
        if address.step != ir.Const(INT32.size // lowest.dtype.size):
            return None
        return self._masked("load_words", (self.lanes.width,), pointer, address.offset)

    def prefetch(self, element: ir.Load) -> None:
        assert self.lanes
        code, count = self.code, self.lanes.filled or self.lanes.width
        code.add(code.call("prefetch", (count,), code.identifier(element.buffer.name), self.address(element).offset))

    def store(self, access: Access, address: Address, value: ast.expr) -> None:
        code, pointer = self.code, self.code.identifier(access.buffer.name)
        if address.scalar or self.lanes is None:
            code.add(code.call("store", (), pointer, address.offset, value))
        elif address.step == build.ONE:
            bypasses = isinstance(access, ir.Store) and access.streaming and not self.lanes.mask
            code.add(self._masked("store_non_temporal" if bypasses else "store", (), pointer, address.offset, value))
        elif address.step is not None and not self.lanes.mask:
            code.add(code.call("store_strided", (), pointer, address.offset, value, self.value(address.step)))
        else:
            code.add(self._masked("scatter", (), pointer, self._each_lane(address), value))

    def store_interleaved(self, first: ir.Store, fields: list[ast.expr]) -> None:
        code, address = self.code, self.address(first)
        assert isinstance(address.step, ir.Const)
        operands = code.identifier(first.buffer.name), address.offset, ast.Tuple(fields, ast.Load())
        code.add(self._masked("store_interleaved", (int(address.step.value),), *operands))

    def _masked(self, family: str, parameters: tuple[int, ...], *operands: Operand, name: str = "") -> ast.expr:
        """A call of the intrinsic, in its masked form unless every lane is active."""
        assert self.lanes
        if not (mask := self.lanes.mask):
            return self.code.call(family, parameters, *operands, name=name)
        return self.code.call(f"{family}_masked", parameters, *operands, mask, name=name and f"{name}_masked")

    def _each_lane(self, address: Address) -> ast.expr:
        assert self.lanes
        if address.step is None:
            return address.offset
        steps = self.code.op("mul", self.code.call("count", (self.lanes.width,), 0), self.value(address.step))
        return self.code.op("add", address.offset, steps)
