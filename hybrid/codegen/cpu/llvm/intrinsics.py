"""The numba types and intrinsics of generated source.

int64, float64 and bool scalars have numba's own types. Every other value has a type that numba can do no arithmetic
on, so none of its promotion rules can apply. An intrinsic takes scalars and vectors alike, and broadcasts as needed.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from hybrid.codegen.cpu.abi import ALIGNMENT, PARAMETERS, WORD, Header
from hybrid.codegen.cpu.llvm.memory import Memory, stored_type
from hybrid.codegen.function import Intrinsic
from hybrid.codegen.llvm import arithmetic, elementary
from hybrid.codegen.llvm.emitter import I1, I32, I64, Emitter, call_intrinsic, constant, lanes_of, llvm_type, numbers
from hybrid.ir.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from hybrid.ir.operators import DOT_PRODUCTS, OPERATORS

NumbaType = Any
Typed = tuple[NumbaType, Callable[..., Any]]  # the result, and what emits it from an Emitter and the arguments

_NATIVE = {BOOL: types.boolean, INT64: types.int64, FLOAT64: types.float64}
# An operator, the feature that has it, its lanes, and the intrinsic. Arm's `bfdot` is left out: it rounds to odd.
_DOT_INSTRUCTIONS = [
    *(("dot_bytes", "avx512vnni", lanes, f"x86.avx512.vpdpbusd.{32 * lanes}") for lanes in (4, 8, 16)),
    *(("dot_bytes", "avxvnni", lanes, f"x86.avx512.vpdpbusd.{32 * lanes}") for lanes in (4, 8)),
    *(("dot_bfloats", "avx512bf16", lanes, f"x86.avx512bf16.dpbf16ps.{32 * lanes}") for lanes in (4, 8, 16)),
    ("dot_halves", "avx2", 4, "x86.sse2.pmadd.wd"),
    ("dot_halves", "avx2", 8, "x86.avx2.pmadd.wd"),
    ("dot_halves", "avx512bw", 16, "x86.avx512.pmaddw.d.512"),
    ("dot_bytes", "i8mm", 4, "aarch64.neon.usdot.v4i32.v16i8"),
    ("dot_signed_bytes", "dotprod", 4, "aarch64.neon.sdot.v4i32.v16i8"),
    ("dot_unsigned_bytes", "dotprod", 4, "aarch64.neon.udot.v4i32.v16i8"),
]


class _Bfloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


class CpuEmitter(Emitter):
    def elementary(self, name: str, *args: ir.Value) -> ir.Value:
        return elementary.emit(name, self.builder, args, self.features)

    def dot_product(self, name: str, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value | None:
        """`total` plus each lane's dot product, where the processor has an instruction for it."""
        lanes, b = lanes_of(first), self.builder
        rows = [row for row in _DOT_INSTRUCTIONS if row[0] == name and row[1] in self.features and row[2] <= lanes]
        if not rows:
            return None
        _, _, most, instruction = max(rows, key=lambda row: row[2])
        if lanes > most:
            halves = [range(lanes // 2), range(lanes // 2, lanes)]
            low, high = (
                self.dot_product(name, *(self.shuffle(x, half) for x in (first, second, total))) for half in halves
            )
            return self.shuffle(low, range(lanes), high)
        part = DOT_PRODUCTS[name][0]
        narrow = ir.VectorType(_Bfloat() if part.is_float else llvm_type(part), lanes * INT32.size // part.size)
        operands = [b.bitcast(word, narrow) for word in (first, second)]
        if name == "dot_halves":  # it has no accumulator
            return b.add(total, call_intrinsic(b, instruction, total.type, operands, []))
        return call_intrinsic(b, instruction, total.type, [total, *operands], [])

    def fenced(self, value: ir.Value) -> ir.Value:
        return self.intrinsic("arithmetic.fence", value)

    def saturated(self, value: ir.Value, target: DType) -> ir.Value | None:
        if lanes_of(value) > 1:
            return None  # on x86 LLVM takes the vector form of the intrinsic apart, lane by lane
        name, to = "fptosi.sat" if target.is_signed else "fptoui.sat", llvm_type(target)
        return call_intrinsic(self.builder, name, to, [value], [to, value.type])


class ValueType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: DType, lanes: int) -> None:
        self.element, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: DType, constant: bool) -> None:
        self.element, self.constant = dtype, constant
        super().__init__(f"{'input' if constant else 'pointer'}({dtype})")


register_model(ValueType)(lambda manager, t: models.PrimitiveModel(manager, t, llvm_type(t.element, t.lanes)))
register_model(PointerType)(lambda manager, t: models.PrimitiveModel(manager, t, stored_type(t.element).as_pointer()))


def _type(dtype: DType, lanes: int = 1) -> NumbaType:
    return _NATIVE[dtype] if lanes == 1 and dtype in _NATIVE else ValueType(dtype, lanes)


def _dtype(type_: NumbaType) -> DType:
    return type_.element if isinstance(type_, ValueType) else DType.of(type_.name)


def _lanes(*operands: NumbaType) -> int:
    return max(getattr(operand, "lanes", 1) for operand in operands)


def _access(family: str, parameters: tuple[Any, ...], pointer: PointerType, *operands: NumbaType) -> Typed:
    """A method of Memory, which takes the parameters and then the operands. A load's first is its number of lanes."""
    result, method = types.none, _LOADS.get(family) or _STORES[family]
    if family in _LOADS:
        result = _type(INT32 if family == "load_words" else pointer.element, (*parameters, _lanes(*operands))[0])
    elif family != "prefetch":
        value = operands[1].dtype if isinstance(operands[1], types.UniTuple) else operands[1]
        assert _dtype(value) is pointer.element and not pointer.constant, (pointer, value)

    def emit(e: Emitter, base: ir.Value, *args: ir.Value) -> ir.Value:
        loaded = method(Memory(e, base, pointer.element, pointer.constant), *parameters, *args)
        return cgutils.pack_array(e.builder, loaded) if isinstance(loaded, list) else loaded

    return types.UniTuple(result, parameters[1]) if family == "load_columns" else result, emit


def _local(e: Emitter, dtype: DType, count: int) -> ir.Value:
    with e.builder.goto_entry_block():
        space = e.builder.alloca(stored_type(dtype), max(count, 1))
    space.align = ALIGNMENT
    return space


def _first(e: Emitter, lanes: int, count: ir.Value) -> ir.Value:
    return e.builder.icmp_signed("<", numbers(I32, range(lanes)), e.broadcast(e.builder.trunc(count, I32), lanes))


def _first_where(e: Emitter, active: ir.Value, vector: ir.Value) -> ir.Value:
    every = e.broadcast(vector, lanes_of(active))
    return e.builder.extract_element(every, e.intrinsic("cttz", e.as_bits(active), I1(0)))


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


_ORDER = "seq_cst"
# These also have masked forms, whose names end in "_masked".
_LOADS: dict[str, Callable[..., Any]] = {"load": Memory.load_spaced, "load_field": Memory.load_field}
_LOADS |= {name: getattr(Memory, name) for name in ("load_words", "load_strided", "load_columns", "gather")}
_STORES: dict[str, Callable[..., Any]] = {"store_non_temporal": Memory.store_non_temporal, "prefetch": Memory.prefetch}
_STORES |= {name: getattr(Memory, name) for name in ("store", "store_first", "store_strided", "store_interleaved")}
_STORES |= {"scatter": Memory.scatter}
# The families whose type never varies.
_FIXED: dict[str, Typed] = {
    "fence": (types.none, _fence),
    "any": (types.boolean, lambda e, mask: e.builder.icmp_unsigned("!=", bits := e.as_bits(mask), bits.type(0))),
    "likely": (types.boolean, lambda e, test: e.intrinsic("expect", test, I1(1))),
    "outside": (types.boolean, _outside),
    "call": (types.int64, _call),
    "address_of": (types.int64, lambda e, pointer: e.builder.ptrtoint(pointer, I64)),
    "vacate_registers": (types.none, _vacate),
    "interrupted": (types.boolean, _interrupted),
    "pause": (types.none, _pause),
    "atomic_read": (types.int64, lambda e, at: e.builder.load_atomic(_word(e, at), _ORDER, 8)),
    "atomic_write": (types.none, lambda e, at, new: e.builder.store_atomic(new, _word(e, at), "release", 8)),
    "atomic_add": (types.int64, lambda e, at, by: e.builder.atomic_rmw("add", _word(e, at), by, _ORDER)),
    "atomic_replace": (types.boolean, _atomic_replace),
}


@cache
def define(wanted: Intrinsic, operands: tuple[NumbaType, ...]) -> Typed:
    match wanted.family, wanted.parameters:
        case "op", (str(name),):
            dtype, lanes = _dtype(operands[-1]), _lanes(*operands)
            alike = operands[name == "select" :] if name != "add_dot_bfloats" else operands[-1:]
            assert {_dtype(operand) for operand in alike} == {dtype}, (name, operands)
            result = _type(OPERATORS[name].result(dtype) if name in OPERATORS else dtype, lanes)
            return result, lambda e, *args: arithmetic.operate(e, name, dtype, *(e.broadcast(x, lanes) for x in args))
        case "convert", (DType() as dtype, int(lanes)):
            source = _dtype(operands[0])
            return _type(dtype, lanes), lambda e, x: e.broadcast(arithmetic.convert(e, x, source, dtype), lanes)
        case "special", (str(name),):
            return types.float64, lambda _: constant(ir.DoubleType(), float(name))
        case "pointer" | "input" as family, (DType() as dtype,):
            pointer = stored_type(dtype).as_pointer()
            return PointerType(dtype, family == "input"), lambda e, address: e.builder.inttoptr(address, pointer)
        case "local", (DType() as dtype, int(count)):
            return PointerType(dtype, False), lambda e: _local(e, dtype, count)
        case "count", (int(lanes),):
            result = _type(_dtype(operands[0]), lanes)
            return result, lambda e, x: e.builder.add(e.broadcast(x, lanes), numbers(x.type, range(lanes)))
        case "first", (int(lanes),):
            return _type(BOOL, lanes), lambda e, count: _first(e, lanes, count)
        case "first_where", ():
            return _type(_dtype(operands[1])), _first_where
        case "lane", ():
            return _type(operands[0].element), lambda e, vector, number: e.builder.extract_element(vector, number)
        case "shuffle", order:
            return operands[0], lambda e, first, second: e.shuffle(
                first, [at for at in order if isinstance(at, int)], second
            )
        case "reduce", (str(name),):
            dtype = operands[0].element
            return _type(dtype), lambda e, vector: arithmetic.reduce_lanes(e, name, dtype, vector)
    return _FIXED.get(wanted.family) or _access(wanted.family.removesuffix("_masked"), wanted.parameters, *operands)
