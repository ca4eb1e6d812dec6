"""An LLVM builder that treats a scalar as a vector of one lane."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from hybrid.codegen.cpu.elementary.lanes import call_intrinsic
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


def llvm_type(dtype: DType, lanes: int = 1) -> ir.Type:
    """A 16-bit float is only ever moved and converted, so it is held as its bits."""
    special = {BOOL: I1, FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}
    return several(special.get(dtype) or ir.IntType(8 * dtype.size), lanes)


def several(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def lanes_of(value: ir.Value) -> int:
    return int(value.type.count) if isinstance(value.type, ir.VectorType) else 1


def constant(type_: ir.Type, number: float) -> ir.Value:
    if isinstance(type_, ir.VectorType):
        return ir.Constant(type_, [ir.Constant(type_.element, number)] * type_.count)
    return ir.Constant(type_, number)


def numbers(element: ir.Type, values: Sequence[int]) -> ir.Value:
    return ir.Constant(ir.VectorType(element, len(values)), [ir.Constant(element, value) for value in values])


@dataclass(frozen=True)
class Emitter:
    builder: ir.IRBuilder
    features: frozenset[str]

    def intrinsic(self, name: str, *args: ir.Value) -> ir.Value:
        """One whose result has the type of its first operand."""
        return call_intrinsic(self.builder, name, args[0].type, args, [args[0].type])

    def shuffle(self, first: ir.Value, order: Sequence[int], second: ir.Value | None = None) -> ir.Value:
        return self.builder.shuffle_vector(first, first if second is None else second, numbers(I32, order))

    def broadcast(self, value: ir.Value, lanes: int) -> ir.Value:
        if lanes_of(value) == lanes:
            return value
        one = self.builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
        return self.shuffle(one, [0] * lanes)

    def opaque(self, mask: ir.Value) -> ir.Value:
        """The same mask, in a form whose value LLVM cannot know."""
        identity = ir.InlineAsm(ir.FunctionType(I32, [I32]), "", "=r,0")
        true = self.builder.trunc(self.builder.call(identity, [I32(1)], attrs=("readnone", "nounwind")), I1)
        return self.builder.and_(mask, self.broadcast(true, lanes_of(mask)))

    def as_bits(self, mask: ir.Value) -> ir.Value:
        return self.builder.bitcast(mask, ir.IntType(lanes_of(mask)))
