"""The AVX-512 instructions that take a float apart and scale it, on vectors of any number of registers."""

from llvmlite import ir

from hybrid.codegen.llvm.elementary.lanes import SINGLE, Lanes
from hybrid.codegen.llvm.emitter import call_intrinsic

_INT32 = ir.IntType(32)
_CURRENT_ROUNDING = _INT32(4)
_AROUND_ONE = 0b0011
_NAN_IF_NEGATIVE = 0b1100


def handles(x: Lanes) -> bool:
    narrowest = 128 if "avx512vl" in x.features else 512
    return "avx512f" in x.features and x.count * x.format.width >= narrowest


def scale(x: Lanes, n: Lanes) -> Lanes:
    """x * 2**n, rounded once."""
    return _per_register("scalef", [x, n], [])


def exponent(x: Lanes) -> Lanes:
    """floor(log2(|x|))."""
    return _per_register("getexp", [x], [])


def significand(x: Lanes) -> Lanes:
    """x scaled into [0.75, 1.5) by a power of two; 1 for zeros and +inf, NaN below zero."""
    return _per_register("getmant", [x], [_INT32(_AROUND_ONE | _NAN_IF_NEGATIVE)])


def _per_register(instruction: str, operands: list[Lanes], immediates: list[ir.Value]) -> Lanes:
    """LLVM splits only its generic operations, so halve the operands until they fit."""
    x = operands[0]
    width = x.count * x.format.width
    if width > 512:
        low, high = (
            _per_register(instruction, [_shuffle(operand, operand, half) for operand in operands], immediates)
            for half in (range(x.count // 2), range(x.count // 2, x.count))
        )
        return _shuffle(low, high, range(x.count))
    every_lane = ir.IntType(max(x.count, 8))(-1)
    args = [*(operand.value for operand in operands), *immediates, x.value, every_lane]
    if width == 512:
        args.append(_CURRENT_ROUNDING)
    name = f"x86.avx512.mask.{instruction}.{'ps' if x.format is SINGLE else 'pd'}.{width}"
    return x.wrap(call_intrinsic(x.builder, name, x.value.type, args, []))


def _shuffle(first: Lanes, second: Lanes, picks: range) -> Lanes:
    indices = ir.Constant(ir.VectorType(_INT32, len(picks)), list(picks))
    return first.wrap(first.builder.shuffle_vector(first.value, second.value, indices))
