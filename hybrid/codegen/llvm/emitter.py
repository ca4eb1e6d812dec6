"""An LLVM builder that treats a scalar as a vector of one lane."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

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


def call_intrinsic(
    builder: ir.IRBuilder, name: str, result_type: ir.Type, args: Sequence[ir.Value], overloads: Sequence[ir.Type]
) -> ir.Value:
    """Call the intrinsic `name` ("llvm." is optional), suffixed with the types in `overloads`."""
    symbol = ".".join(["llvm", name.removeprefix("llvm."), *map(_mangle, overloads)])
    return call_external(builder, symbol, result_type, args)


def call_external(builder: ir.IRBuilder, symbol: str, result_type: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
    """Call `symbol`, declaring it on first use."""
    function = builder.module.globals.get(symbol)
    if function is None:
        # Opaque pointers let one declaration serve every pointee type.
        parameters = [
            ir.PointerType(addrspace=arg.type.addrspace) if isinstance(arg.type, ir.PointerType) else arg.type
            for arg in args
        ]
        function = ir.Function(builder.module, ir.FunctionType(result_type, parameters), symbol)
    return builder.call(function, args)


def _mangle(type_: ir.Type) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{_mangle(type_.element)}"
    if isinstance(type_, ir.PointerType):
        return f"p{type_.addrspace}"
    return {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}.get(str(type_), str(type_))


@dataclass(frozen=True)
class Emitter(ABC):
    """A target says what its own instructions are by overriding methods."""

    builder: ir.IRBuilder
    features: frozenset[str]

    @abstractmethod
    def elementary(self, name: str, *args: ir.Value) -> ir.Value:
        """A math function of the operator table, within 4 ULP."""

    def intrinsic(self, name: str, *args: ir.Value) -> ir.Value:
        """One whose result has the type of its first operand."""
        return call_intrinsic(self.builder, name, args[0].type, args, [args[0].type])

    def saturated(self, value: ir.Value, target: DType) -> ir.Value | None:
        """A float as an integer, if there is a quick way to do that for every value."""
        return None

    def dot_product(self, name: str, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value | None:
        """`total` plus one of the table's dot products, if there is an instruction for that."""
        return None

    def shuffle(self, first: ir.Value, order: Sequence[int], second: ir.Value | None = None) -> ir.Value:
        return self.builder.shuffle_vector(first, first if second is None else second, numbers(I32, order))

    def broadcast(self, value: ir.Value, lanes: int) -> ir.Value:
        if lanes_of(value) == lanes:
            return value
        one = self.builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
        return self.shuffle(one, [0] * lanes)

    def hidden(self, integer: ir.Value) -> ir.Value:
        """The same scalar, in a form that LLVM cannot look into."""
        identity = ir.InlineAsm(ir.FunctionType(integer.type, [integer.type]), "", "=r,0")
        return self.builder.call(identity, [integer], attrs=("readnone", "nounwind"))

    def opaque(self, mask: ir.Value) -> ir.Value:
        """The same mask, in a form whose value LLVM cannot know."""
        true = self.builder.trunc(self.hidden(I32(1)), I1)
        return self.builder.and_(mask, self.broadcast(true, lanes_of(mask)))

    def fenced(self, value: ir.Value) -> ir.Value:
        """The same float, where the optimiser can be kept from tracing how it was made. It costs no instruction."""
        return value

    def as_bits(self, mask: ir.Value) -> ir.Value:
        return self.builder.bitcast(mask, ir.IntType(lanes_of(mask)))
