"""The numba types and intrinsics of generated source.

int64, float64 and bool scalars have numba's own types. Every other value has a type that numba can do no arithmetic
on, so none of its promotion rules can apply. An intrinsic takes scalars and vectors alike, and broadcasts as needed.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.codegen.cpu.abi import ALIGNMENT, PARAMETERS, WORD, Header
from hybrid.codegen.cpu.llvm.emitter import CpuEmitter
from hybrid.codegen.cpu.llvm.memory import Memory, stored_type
from hybrid.codegen.function import Intrinsic
from hybrid.codegen.llvm import arithmetic, conversions
from hybrid.codegen.llvm.emitter import I1, I32, I64, Emitter, call_intrinsic, constant, lanes_of, llvm_type, numbers
from hybrid.ir.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from hybrid.ir.operators import OPERATORS

NumbaType = Any
Typed = tuple[NumbaType, Callable[..., Any]]  # the result, and what emits it from an Emitter and the arguments

_NATIVE = {BOOL: types.boolean, INT64: types.int64, FLOAT64: types.float64}


class ValueType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: DType, lanes: int) -> None:
        self.element, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: DType, constant: bool) -> None:
        self.element, self.constant = dtype, constant
        super().__init__(f"{'input' if constant else 'pointer'}({dtype})")

    def memory(self, emit: Emitter, base: ir.Value) -> Memory:
        return Memory(emit, base, self.element, self.constant)


register_model(ValueType)(lambda manager, t: models.PrimitiveModel(manager, t, llvm_type(t.element, t.lanes)))
register_model(PointerType)(lambda manager, t: models.PrimitiveModel(manager, t, stored_type(t.element).as_pointer()))


def _type(dtype: DType, lanes: int = 1) -> NumbaType:
    return _NATIVE[dtype] if lanes == 1 and dtype in _NATIVE else ValueType(dtype, lanes)


def _dtype(type_: NumbaType) -> DType:
    return type_.element if isinstance(type_, ValueType) else DType.of(type_.name)


def _lanes(*operands: NumbaType) -> int:
    return max(getattr(operand, "lanes", 1) for operand in operands)


def _op(name: str, *operands: NumbaType) -> Typed:
    dtype, lanes = _dtype(operands[-1]), _lanes(*operands)
    assert {_dtype(operand) for operand in operands[name == "select" :]} == {dtype}, (name, operands)
    result = OPERATORS[name].result(dtype) if name in OPERATORS else dtype

    def emit(e: Emitter, *args: ir.Value) -> ir.Value:
        return arithmetic.operate(e, name, dtype, *(e.broadcast(arg, lanes) for arg in args))

    return _type(result, lanes), emit


def _convert(dtype: DType, lanes: int, value: NumbaType) -> Typed:
    return _type(dtype, lanes), lambda e, x: e.broadcast(conversions.convert(e, x, _dtype(value), dtype), lanes)


def _local(dtype: DType, count: int) -> Typed:
    def emit(e: Emitter) -> ir.Value:
        with e.builder.goto_entry_block():
            space = e.builder.alloca(stored_type(dtype), max(count, 1))
        space.align = ALIGNMENT
        return space

    return PointerType(dtype, False), emit


def _pointer(dtype: DType, _: NumbaType, constant: bool) -> Typed:
    def emit(e: Emitter, address: ir.Value) -> ir.Value:
        return e.builder.inttoptr(address, stored_type(dtype).as_pointer())

    return PointerType(dtype, constant), emit


def _load(*given: Any) -> Typed:
    """The parameters are the number of lanes and, unless it is 1, the step between them."""
    lanes, step, pointer = given[:3] if isinstance(given[1], int) else (given[0], 1, given[1])

    def emit(e: Emitter, base: ir.Value, at: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        return pointer.memory(e, base).load_spaced(at, lanes, step, mask)

    return _type(pointer.element, lanes), emit


def _load_words(lanes: int, pointer: PointerType, *_: NumbaType) -> Typed:
    def emit(e: Emitter, base: ir.Value, at: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        return pointer.memory(e, base).load_words(at, lanes, mask)

    return _type(INT32, lanes), emit


def _load_strided(lanes: int, pointer: PointerType, *_: NumbaType) -> Typed:
    def emit(e: Emitter, base: ir.Value, at: ir.Value, step: ir.Value) -> ir.Value:
        return pointer.memory(e, base).load_strided(at, step, lanes)

    return _type(pointer.element, lanes), emit


def _load_columns(lanes: int, count: int, pointer: PointerType, *_: NumbaType) -> Typed:
    def emit(e: Emitter, base: ir.Value, at: ir.Value, step: ir.Value) -> ir.Value:
        return cgutils.pack_array(e.builder, pointer.memory(e, base).load_columns(at, step, lanes, count))

    return types.UniTuple(_type(pointer.element, lanes), count), emit


def _gather(pointer: PointerType, offsets: NumbaType, *_: NumbaType) -> Typed:
    return _type(pointer.element, offsets.lanes), lambda e, base, *args: pointer.memory(e, base).gather(*args)


def _writer(method: Callable[..., None]) -> Callable[..., Typed]:
    def typed(pointer: PointerType, offset: NumbaType, value: NumbaType, *_: NumbaType) -> Typed:
        assert _dtype(value) is pointer.element and not pointer.constant, (pointer, value)
        return types.none, lambda e, base, *args: method(pointer.memory(e, base), *args)

    return typed


def _store_interleaved(step: int, pointer: PointerType, offset: NumbaType, fields: NumbaType, *_: NumbaType) -> Typed:
    def emit(e: Emitter, base: ir.Value, at: ir.Value, values: ir.Value, mask: ir.Value | None = None) -> None:
        memory, vectors = pointer.memory(e, base), cgutils.unpack_tuple(e.builder, values, len(fields))
        if step == len(vectors) <= SHUFFLED_STRIDE:
            memory.store_interleaved(at, vectors, mask)
        else:
            memory.store_columns(at, step, vectors, mask)

    return types.none, emit


def _prefetch(lanes: int, pointer: PointerType, _: NumbaType) -> Typed:
    return types.none, lambda e, base, at: pointer.memory(e, base).prefetch(at, lanes)


def _count(lanes: int, _: NumbaType) -> Typed:
    return _type(INT64, lanes), lambda e, first: e.builder.add(e.broadcast(first, lanes), numbers(I64, range(lanes)))


def _first(lanes: int, _: NumbaType) -> Typed:
    def emit(e: Emitter, count: ir.Value) -> ir.Value:
        return e.builder.icmp_signed("<", numbers(I32, range(lanes)), e.broadcast(e.builder.trunc(count, I32), lanes))

    return _type(BOOL, lanes), emit


def _any(_: NumbaType) -> Typed:
    return types.boolean, lambda e, mask: e.builder.icmp_unsigned("!=", e.as_bits(mask), ir.IntType(lanes_of(mask))(0))


def _first_where(mask: NumbaType, values: NumbaType) -> Typed:
    def emit(e: Emitter, active: ir.Value, vector: ir.Value) -> ir.Value:
        return e.builder.extract_element(e.broadcast(vector, mask.lanes), e.intrinsic("cttz", e.as_bits(active), I1(0)))

    return _type(_dtype(values)), emit


def _reduce(name: str, vector: ValueType) -> Typed:
    return _type(vector.element), lambda e, value: arithmetic.reduce_lanes(e, name, vector.element, value)


def _word(e: Emitter, address: ir.Value) -> ir.Value:
    return e.builder.inttoptr(address, I64.as_pointer())


def _atomic_replace(e: Emitter, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return e.builder.extract_value(e.builder.cmpxchg(_word(e, address), old, new, _ORDER), 1)


def _call(e: Emitter, address: ir.Value, *args: ir.Value) -> ir.Value:
    return e.builder.call(e.builder.inttoptr(address, ir.FunctionType(I64, [I64] * len(args)).as_pointer()), args)


def _interrupted(e: Emitter, frame: ir.Value) -> ir.Value:
    """Asks the frame's watch. Its attributes let LLVM treat the loop around it as if the call were not there."""
    function = e.builder.module.globals.get("interrupted")
    if function is None:
        function = ir.Function(e.builder.module, ir.FunctionType(I1, [I64]), "interrupted")
        function.linkage, function.calling_convention = "internal", "preserve_mostcc"
        for attribute in ("cold", "noinline", "nounwind", "inaccessiblememonly"):
            function.attributes.add(attribute)
        inner = CpuEmitter(b := ir.IRBuilder(function.append_basic_block()), e.features)
        watch = b.load(_word(inner, b.add(function.args[0], I64(WORD * Header.WATCH))))
        with b.if_then(b.icmp_unsigned("==", watch, I64(0))):
            b.ret(I1(0))
        answer = _call(inner, b.load(_word(inner, watch)), watch, *[I64(0)] * (len(PARAMETERS) - 1))
        b.ret(b.icmp_unsigned("!=", answer, I64(0)))
    return e.builder.call(function, [frame], cconv=function.calling_convention)


def _pause(e: Emitter) -> None:
    if e.builder.module.triple.startswith("x86"):
        call_intrinsic(e.builder, "x86.sse2.pause", ir.VoidType(), [], [])
    elif e.builder.module.triple.startswith(("aarch64", "arm64")):
        e.builder.asm(ir.FunctionType(ir.VoidType(), []), "isb", "", [], side_effect=True)


def _fence(e: Emitter) -> None:
    if e.builder.module.triple.startswith("x86"):
        call_intrinsic(e.builder, "x86.sse.sfence", ir.VoidType(), [], [])


def _outside(e: Emitter, index: ir.Value, extent: ir.Value) -> ir.Value:
    """Whether the index is negative or past the extent, which is taken to be rare."""
    return e.intrinsic("expect", e.builder.icmp_unsigned(">=", index, extent), I1(0))


def _vacate(e: Emitter) -> None:
    """Claims to overwrite every vector register, so that LLVM keeps nothing in one across this point."""
    if e.builder.module.triple.startswith("x86"):
        registers = [f"xmm{number}" for number in range(32 if "avx512f" in e.features else 16)]
    else:
        registers = [f"v{number}" for number in range(32 if "neon" in e.features else 0)]
    clobbers = ",".join(f"~{{{register}}}" for register in registers)
    e.builder.asm(ir.FunctionType(ir.VoidType(), []), "", clobbers, [], side_effect=True)


def _fixed(result: NumbaType, emit: Callable[..., Any]) -> Callable[..., Typed]:
    return lambda *_: (result, emit)


_ORDER = "seq_cst"
# Each family has its number of arguments, and a function from its parameters and argument types to a Typed.
_FAMILIES: dict[str, tuple[int, Callable[..., Typed]]] = {
    "op": (3, _op),  # fma and select; the table's operators have their own numbers
    "convert": (1, _convert),
    "special": (0, lambda name: (types.float64, lambda _: constant(ir.DoubleType(), float(name)))),
    "pointer": (1, partial(_pointer, constant=False)),
    "input": (1, partial(_pointer, constant=True)),
    "local": (0, _local),
    "load": (2, _load),
    "load_masked": (3, _load),
    "load_words": (2, _load_words),
    "load_words_masked": (3, _load_words),
    "load_strided": (3, _load_strided),
    "load_columns": (3, _load_columns),
    "gather": (2, _gather),
    "gather_masked": (3, _gather),
    "store": (3, _writer(Memory.store)),
    "store_masked": (4, _writer(Memory.store)),
    "store_strided": (4, _writer(Memory.store_strided)),
    "store_interleaved": (3, _store_interleaved),
    "store_interleaved_masked": (4, _store_interleaved),
    "stream": (3, _writer(Memory.store_non_temporal)),
    "fence": (0, _fixed(types.none, _fence)),
    "prefetch": (2, _prefetch),
    "scatter": (3, _writer(Memory.scatter)),
    "scatter_masked": (4, _writer(Memory.scatter)),
    "count": (1, _count),
    "first": (1, _first),
    "any": (1, _any),
    "likely": (1, _fixed(types.boolean, lambda e, test: e.intrinsic("expect", test, I1(1)))),
    "outside": (2, _fixed(types.boolean, _outside)),
    "first_where": (2, _first_where),
    "reduce": (1, _reduce),
    "call": (6, _fixed(types.int64, _call)),
    "address_of": (1, _fixed(types.int64, lambda e, pointer: e.builder.ptrtoint(pointer, I64))),
    "vacate_registers": (0, _fixed(types.none, _vacate)),
    "interrupted": (1, _fixed(types.boolean, _interrupted)),
    "pause": (0, _fixed(types.none, _pause)),
    "atomic_read": (1, _fixed(types.int64, lambda e, at: e.builder.load_atomic(_word(e, at), _ORDER, 8))),
    "atomic_write": (2, _fixed(types.none, lambda e, at, new: e.builder.store_atomic(new, _word(e, at), "release", 8))),
    "atomic_add": (2, _fixed(types.int64, lambda e, at, by: e.builder.atomic_rmw("add", _word(e, at), by, _ORDER))),
    "atomic_replace": (3, _fixed(types.boolean, _atomic_replace)),
}


@cache
def resolve(wanted: Intrinsic, operands: tuple[NumbaType, ...], features: frozenset[str]) -> Typed:
    """The result's type, and what emits it from an IR builder and the arguments."""
    arity, typer = _FAMILIES[wanted.family]
    if wanted.family == "op" and (name := str(wanted.parameters[0]).removesuffix("_by_multiplier")) in OPERATORS:
        arity = OPERATORS[name].arity
    assert len(operands) == arity, (wanted, operands)
    result, emit = typer(*wanted.parameters, *operands)
    return result, lambda builder, args: emit(CpuEmitter(builder, features), *args)
