"""Where a GPU's instructions are its own. NVVM reads the IR of LLVM 7, which lacks many of today's intrinsics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from hybrid.codegen.llvm import arithmetic
from hybrid.codegen.llvm.elementary import trigonometric
from hybrid.codegen.llvm.elementary.lanes import Lanes, rarely
from hybrid.codegen.llvm.emitter import I16, I32, I64, Emitter, call_external, constant, llvm_type
from hybrid.ir.dtypes import BOOL, FLOAT32, INT64, DType
from hybrid.ir.generations import Generation

SINGLE, DOUBLE, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()
_ORDERINGS = {"smin": "<", "smax": ">", "umin": "<", "umax": ">"}
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}

_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB_DEBBC561  # times 2**256
_HIGHEST_EXPONENT = 254  # of a finite float32, whose last place is then 2**104
_DIGITS = _TWO_OVER_PI >> (256 - 104 - 94)  # times that last place, with 94 bits after the point
_FRACTION_BITS = 62
_ORDERED_ZEROS = {"least": "min", "greatest": "max"}
_HALVES = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16"}


def libdevice(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    return call_external(builder, f"__nv_{name}{'f' if args[0].type == SINGLE else ''}", args[0].type, args)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Goes on from where numba's builder stands."""

    def fmul(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """With its rounding spelled out, which keeps NVVM and ptxas from fusing it with an addition."""
        return call_external(self, "__nv_fmul_rn" if a.type == SINGLE else "__nv_dmul_rn", a.type, [a, b])

    def fneg(self, a: ir.Value) -> ir.Value:
        return self.fsub(constant(a.type, -0.0), a)

    def frem(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return libdevice(self, "fmod", a, b)


@dataclass(frozen=True)
class GpuEmitter(Emitter):
    generation: Generation

    def elementary(self, name: str, *args: ir.Value) -> ir.Value:
        b, x = self.builder, args[0]
        if name in trigonometric.PERIODIC and x.type == SINGLE:
            return _trigonometric(name, b, x)
        if name == "lgamma" and x.type == SINGLE:  # libdevice's own loses most of its digits near the negative zeros
            return b.fptrunc(libdevice(b, name, b.fpext(x, ir.DoubleType())), SINGLE)
        if name == "logaddexp":
            return _logaddexp(b, *args)
        if name != "sigmoid":
            return libdevice(b, name, *args)
        one, small = constant(x.type, 1.0), libdevice(b, "exp", b.fneg(libdevice(b, "fabs", x)))
        return b.fdiv(b.select(b.fcmp_ordered(">=", x, constant(x.type, 0.0)), one, small), b.fadd(one, small))

    def intrinsic(self, name: str, *args: ir.Value) -> ir.Value:
        b, x = self.builder, args[0]
        if name in _ORDERINGS:
            return b.select((b.icmp_signed if name[0] == "s" else b.icmp_unsigned)(_ORDERINGS[name], *args), *args)
        match name:
            case "abs":
                return b.select(b.icmp_signed("<", x, x.type(0)), b.neg(x), x)
            case "ctpop":
                return super().intrinsic(name, x)
            case "sqrt":
                return call_external(b, "__nv_fsqrt_rn" if x.type == SINGLE else "__nv_dsqrt_rn", x.type, [x])
        return libdevice(b, "fma" if name == "fmuladd" else name, *args)

    def ptx(self, text: str, results: Sequence[ir.Type], *args: ir.Value, pure: bool = False) -> ir.Value:
        """Inline PTX. Unless it is pure, it stays where it is: no access to memory and no branch moves past it."""
        constraints = [*("=" + _CONSTRAINTS[str(t)] for t in results), *(_CONSTRAINTS[str(a.type)] for a in args)]
        result = VOID if not results else results[0] if len(results) == 1 else ir.LiteralStructType(results)
        signature = ir.FunctionType(result, [arg.type for arg in args])
        code = ir.InlineAsm(signature, text, ",".join(constraints + ([] if pure else ["~{memory}"])), not pure)
        return self.builder.call(code, args, attrs=("readnone" if pure else "convergent", "nounwind"))


def _logaddexp(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Equal infinities are no distance apart."""
    gap = b.select(b.fcmp_ordered("==", x, y), constant(x.type, 0.0), libdevice(b, "fabs", b.fsub(x, y)))
    larger = b.select(b.fcmp_ordered(">", x, y), x, y)
    return b.fadd(larger, libdevice(b, "log1p", libdevice(b, "exp", b.fneg(gap))))


def _trigonometric(name: str, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """In float32. libdevice's reduce a large argument in float64 and on the stack; these use integers."""
    x = Lanes(builder, value, frozenset({"fma"}))
    size = (x.bits() & 0x7FFF_FFFF).as_float()
    near, is_far = trigonometric.quarter_turns(size), (size > trigonometric.REDUCIBLE) & (size < math.inf)
    return trigonometric.PERIODIC[name](x, *rarely(is_far, lambda: _far_quarter_turns(size), *near)).value


def _far_quarter_turns(size: Lanes) -> tuple[Lanes, Lanes]:
    """Payne and Hanek's way: only 96 bits of 2 / pi decide the product's last two whole bits and its fraction."""
    b = size.builder
    bits = size.wrap(b.zext(size.bits().value, I64))
    significand = ((bits & (2**size.format.fraction_bits - 1)) | 2**size.format.fraction_bits).value
    skipped = _HIGHEST_EXPONENT - (bits >> size.format.fraction_bits)
    limbs = [I64((_DIGITS >> 64 * n) % 2**64) for n in range(4)]
    three = [b.select((skipped > 63).value, limbs[n + 1], limbs[n]) for n in range(3)]
    places, others = (skipped & 63).value, (~skipped & 63).value
    low, high = (
        bits.wrap(b.or_(b.lshr(three[n], places), b.shl(b.shl(three[n + 1], I64(1)), others))) for n in range(2)
    )
    upper, lower = (
        bits.wrap(b.mul(significand, part.value)) for part in ((high << 32) | (low >> 32), low & 0xFFFF_FFFF)
    )
    product = upper + (lower >> 32)
    turns = (product + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS
    fraction = (product - (turns << _FRACTION_BITS)).value
    head = size.wrap(b.sitofp(fraction, size.value.type))
    tail = size.wrap(b.sitofp(b.sub(fraction, b.fptosi(head.value, I64)), size.value.type))
    scale = math.pi / 2 / 2**_FRACTION_BITS
    rough = float(np.float32(scale))
    return size.wrap(b.trunc(turns.value, I32)), head.mul_add(rough, head.mul_add(scale - rough, tail * rough))


def operate(emit: GpuEmitter, name: str, dtype: DType, *args: ir.Value) -> ir.Value:
    """`least` and `greatest` keep a NaN as `min` and `max` do, and take -0.0 to be less than 0.0."""
    b = emit.builder
    if name not in _ORDERED_ZEROS:
        return arithmetic.operate(emit, name, dtype, *args)
    if dtype is FLOAT32 and emit.generation.nan_extrema:
        return emit.ptx(f"{_ORDERED_ZEROS[name]}.NaN.f32 $0, $1, $2;", [SINGLE], *args, pure=True)
    return b.select(b.fcmp_unordered("uno", *args), b.fadd(*args), libdevice(b, f"f{_ORDERED_ZEROS[name]}", *args))


def convert(emit: GpuEmitter, value: ir.Value, source: DType, target: DType) -> ir.Value:
    if source is DType.FLOAT16 and target is not source:
        return convert(emit, emit.ptx("cvt.f32.f16 $0, $1;", [SINGLE], value, pure=True), FLOAT32, target)
    if target.is_half and (source is FLOAT32 or (source.size <= 2 and not source.is_float)):
        single = convert(emit, value, source, FLOAT32)
        if target is DType.BFLOAT16 and not emit.generation.bfloat16_conversions:
            return arithmetic.convert(emit, single, FLOAT32, target)
        return emit.ptx(f"cvt.rn.{_HALVES[target]}.f32 $0, $1;", [I16], single, pure=True)
    if target.is_half and source.is_integer:
        return convert(emit, _integer_to_odd(emit, value, source), FLOAT32, target)
    return arithmetic.convert(emit, value, source, target)


def _integer_to_odd(emit: GpuEmitter, value: ir.Value, source: DType) -> ir.Value:
    """A float32 that rounds to 16 bits exactly as the integer would have, with no float64 on the way."""
    b, word = emit.builder, llvm_type(DType.UINT32)
    kind = f"{'s' if source.is_signed else 'u'}{8 * source.size}"
    below, above = (
        b.bitcast(emit.ptx(f"cvt.{way}.f32.{kind} $0, $1;", [SINGLE], value, pure=True), word) for way in ("rm", "rp")
    )
    return b.bitcast(b.select(b.trunc(below, llvm_type(BOOL)), below, above), SINGLE)


def exact_constant(emit: GpuEmitter, dtype: DType, spelling: str) -> ir.Value:
    number = dtype.convert(float(spelling) if dtype.is_float else int(spelling))
    bits = ir.IntType(8 * dtype.size)(int(number.view(f"i{dtype.size}")))
    return emit.builder.bitcast(bits, llvm_type(dtype))


def divide(emit: GpuEmitter, name: str, unsigned: DType, *args: ir.Value) -> ir.Value:
    """Of two int64 that the unsigned dtype holds."""
    result = arithmetic.operate(emit, name, unsigned, *(convert(emit, arg, INT64, unsigned) for arg in args))
    return convert(emit, result, unsigned, INT64)
