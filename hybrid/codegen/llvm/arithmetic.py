"""The operator table, and casts as `DType.convert` defines them.

No instruction has a fast-math flag, and none is undefined for any operand.
"""

from llvmlite import ir

from hybrid.codegen.llvm.emitter import I1, I16, I32, Emitter, call_intrinsic, constant, lanes_of, llvm_type, several
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from hybrid.ir.operators import BIT_CASTS, DOT_PRODUCTS, GRADIENT_MARKS, HASH_ROUNDS, OPERATORS, SMALLEST_NORMAL, Rule

_INSTRUCTIONS = {"add": "add", "sub": "sub", "mul": "mul", "and": "and_", "or": "or_", "xor": "xor", "invert": "not_"}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_FLOAT_INTRINSICS = {name: name for name in ("sqrt", "copysign", "floor", "ceil", "trunc")}
_FLOAT_INTRINSICS |= {"abs": "fabs", "fma": "fmuladd", "round": "rint"}
_HALF_INSTRUCTIONS = frozenset({"f16c", "neon"})


def operate(emit: Emitter, name: str, dtype: DType, *args: ir.Value) -> ir.Value:
    """The operands have one type. Besides the table's operators there are `select`, `hidden`, and fused forms whose
    third operand is added: `fma`, and `add_` with the name of a dot product.
    """
    b = emit.builder
    if name == "select":
        return b.select(*args)
    if name == "hidden":
        return emit.hidden(args[0])
    if (dot := name.removeprefix("add_")) in DOT_PRODUCTS:
        return _dot_product(emit, dot, *args)
    if name in GRADIENT_MARKS:
        return args[0]
    if name in BIT_CASTS:
        return b.bitcast(args[0], llvm_type(BIT_CASTS[name][dtype], lanes_of(args[0])))
    if name in ("square", "cube"):
        square = operate(emit, "mul", dtype, args[0], args[0])
        return square if name == "square" else operate(emit, "mul", dtype, square, args[0])
    if name in OPERATORS and OPERATORS[name].rule is Rule.COMPARE:
        floats = b.fcmp_unordered if name == "ne" else b.fcmp_ordered
        compare = floats if dtype.is_float else b.icmp_signed if dtype.is_signed else b.icmp_unsigned
        return compare(OPERATORS[name].symbol, *args)
    if name in ("lesser", "greater"):
        old, new = args
        return b.select(operate(emit, "lt" if name == "lesser" else "gt", dtype, new, old), new, old)
    return _on_floats(emit, name, dtype, *args) if dtype.is_float else _on_integers(emit, name, dtype, *args)


def reduce_lanes(emit: Emitter, name: str, dtype: DType, vector: ir.Value) -> ir.Value:
    """Folds the upper half onto the lower until one lane is left, so the order is the same on every run."""
    while (half := lanes_of(vector) // 2) > 1:
        low, high = emit.shuffle(vector, range(half)), emit.shuffle(vector, range(half, 2 * half))
        vector = operate(emit, name, dtype, low, high)
    return operate(emit, name, dtype, *(emit.builder.extract_element(vector, I32(lane)) for lane in (0, 1)))


def _on_floats(emit: Emitter, name: str, dtype: DType, *args: ir.Value) -> ir.Value:
    b, x = emit.builder, args[0]
    if name in _FLOAT_INSTRUCTIONS:
        return getattr(b, _FLOAT_INSTRUCTIONS[name])(*args)
    if name in _FLOAT_INTRINSICS:
        return emit.intrinsic(_FLOAT_INTRINSICS[name], *args)
    zero, one, infinity = (constant(x.type, number) for number in (0.0, 1.0, float("inf")))
    match name:
        case "min" | "max":
            # The inner choice is one x86 instruction, which keeps a NaN only in its second operand.
            y = args[1]
            chosen = b.select(b.fcmp_ordered("<" if name == "min" else ">", x, y), x, y)
            result = b.select(b.fcmp_ordered("ord", x, x), chosen, x)
            # In a network of these, LLVM would search far back from each to find whether it can be NaN.
            return (
                emit.fenced(result) if all(isinstance(arg, ir.SelectInstr | ir.CallInstr) for arg in args) else result
            )
        case "add_by_multiplier":
            # AMD's cores have adders beside their multiply-adders, and a product with one is exact.
            if not {"sse4a", "fma"} <= emit.features:
                return b.fadd(*args)
            unknown_one = b.select(emit.opaque(I1(1)), one, zero)
            return emit.intrinsic("fma", x, unknown_one, args[1])
        case "rsqrt":
            return b.fdiv(one, emit.intrinsic("sqrt", x))
        case "pow_half":
            root = b.select(b.fcmp_ordered("==", x, b.fneg(infinity)), x, emit.intrinsic("sqrt", x))
            return emit.intrinsic("fabs", root)
        case "sign":
            signed = b.select(b.fcmp_ordered("==", x, zero), zero, emit.intrinsic("copysign", one, x))
            return b.select(b.fcmp_ordered("ord", x, x), signed, x)
        case "isnan":
            return b.fcmp_unordered("uno", x, x)
        case "isinf" | "isfinite":
            return b.fcmp_ordered("==" if name == "isinf" else "<", emit.intrinsic("fabs", x), infinity)
        case "floordiv" | "mod":
            return _float_divmod(emit, x, args[1])[name == "mod"]
    return emit.elementary(name, *args)


def _float_divmod(emit: Emitter, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """From the exact remainder, so that the two agree and the remainder has the divisor's sign."""
    b = emit.builder
    zero, half, one = (constant(x.type, number) for number in (0.0, 0.5, 1.0))
    left = b.frem(x, y)
    is_whole = b.fcmp_ordered("==", left, zero)
    opposite = b.and_(b.not_(is_whole), b.xor(b.fcmp_ordered("<", y, zero), b.fcmp_ordered("<", left, zero)))
    remainder = b.select(is_whole, emit.intrinsic("copysign", zero, y), b.select(opposite, b.fadd(left, y), left))
    rough = b.fsub(b.fdiv(b.fsub(x, left), y), b.select(opposite, one, zero))
    below = emit.intrinsic("floor", rough)
    nearest = b.select(b.fcmp_ordered(">", b.fsub(rough, below), half), b.fadd(below, one), below)
    plain = b.fdiv(x, y)
    quotient = b.select(b.fcmp_ordered("==", rough, zero), emit.intrinsic("copysign", zero, plain), nearest)
    return b.select(b.fcmp_ordered("==", y, zero), plain, quotient), remainder


def _on_integers(emit: Emitter, name: str, dtype: DType, *args: ir.Value) -> ir.Value:
    b, x, y = emit.builder, args[0], args[-1]
    zero, bits = constant(x.type, 0), 8 * dtype.size
    match name:
        case "neg":
            return b.sub(zero, x)
        case "abs" if dtype.is_signed:
            return emit.intrinsic("abs", x, I1(0))
        case "abs" | "floor" | "ceil" | "trunc" | "round":
            return x
        case "min" | "max":
            return emit.intrinsic(("s" if dtype.is_signed else "u") + name, x, y)
        case "sign":
            at_most_one = operate(emit, "min", dtype, x, constant(x.type, 1))
            return emit.intrinsic("smax", at_most_one, constant(x.type, -1)) if dtype.is_signed else at_most_one
        case "popcount":
            return emit.intrinsic("ctpop", x)
        case "hash":
            for shift, factor in HASH_ROUNDS:
                x = b.mul(b.xor(x, b.lshr(x, constant(x.type, shift))), constant(x.type, factor))
            return x
        case "wrap":
            return b.select(b.icmp_signed("<", x, zero), b.add(x, y), x)
        case "rshift" if dtype.is_signed:
            return b.ashr(x, emit.intrinsic("umin", y, constant(x.type, bits - 1)))
        case "lshift" | "rshift":
            shifted = (b.shl if name == "lshift" else b.lshr)(x, b.and_(y, constant(x.type, bits - 1)))
            return b.select(b.icmp_unsigned("<", y, constant(x.type, bits)), shifted, zero)
        case "floordiv" | "mod":
            return _integer_divmod(emit, dtype, x, y)[name == "mod"]
        case "pow":
            return _integer_power(emit, dtype, x, y)
    return getattr(b, _INSTRUCTIONS[name])(*args)


def _dot_product(emit: Emitter, name: str, x: ir.Value, y: ir.Value, total: ir.Value | None = None) -> ir.Value:
    b, bits = emit.builder, 8 * DOT_PRODUCTS[name][0].size
    is_float = DOT_PRODUCTS[name][0].is_float
    total = total or (constant(llvm_type(FLOAT32, lanes_of(x)), -0.0) if is_float else constant(x.type, 0))
    if native := emit.dot_product(name, x, y, total):
        return native
    if is_float:
        return _dot_bfloats(emit, x, y, total)
    for above in range(0, 32, bits):
        parts = (
            (b.ashr if dtype.is_signed else b.lshr)(b.shl(word, constant(x.type, above)), constant(x.type, 32 - bits))
            for word, dtype in zip((x, y), DOT_PRODUCTS[name], strict=True)
        )
        total = b.add(total, b.mul(*parts))
    return total


def _dot_bfloats(emit: Emitter, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    b = emit.builder

    def flushed(value: ir.Value) -> ir.Value:
        is_tiny = b.fcmp_ordered("<", emit.intrinsic("fabs", value), constant(total.type, SMALLEST_NORMAL))
        return b.select(is_tiny, b.fmul(value, constant(total.type, 0.0)), value)

    for shift in (0, 16):
        halves = (b.and_(b.shl(word, constant(x.type, shift)), constant(x.type, -(2**16))) for word in (x, y))
        factors = [flushed(b.bitcast(half, total.type)) for half in halves]
        total = flushed(emit.intrinsic("fmuladd", *factors, flushed(total)))
    return total


def _integer_divmod(emit: Emitter, dtype: DType, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    b = emit.builder
    zero, one = constant(x.type, 0), constant(x.type, 1)
    # The processor traps on a zero divisor, which an inactive lane may hold, and on the lowest number over -1.
    by_zero = b.icmp_unsigned("==", y, zero)
    if not dtype.is_signed:
        safe = b.select(by_zero, one, y)
        quotient, left = _truncated_divmod(emit, dtype, x, safe)
        return b.select(by_zero, zero, quotient), left
    traps = b.or_(by_zero, b.icmp_signed("==", y, constant(x.type, -1)))
    safe = b.select(traps, one, y)
    quotient, left = _truncated_divmod(emit, dtype, x, safe)
    opposite = b.select(b.icmp_signed(">", safe, zero), b.icmp_signed("<", left, zero), b.icmp_signed(">", left, zero))
    floored = b.select(opposite, b.sub(quotient, one), quotient)
    return b.select(traps, b.mul(x, y), floored), b.select(opposite, b.add(left, safe), left)


def _truncated_divmod(emit: Emitter, dtype: DType, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Vectors cannot divide integers. A float with bits to spare can, as its quotient never rounds to the next integer.

    LLVM does better by a constant, with a multiplication.
    """
    b, lanes = emit.builder, lanes_of(x)
    quotient, left = (b.sdiv(x, y), b.srem(x, y)) if dtype.is_signed else (b.udiv(x, y), b.urem(x, y))
    if lanes == 1 or dtype.size > 4:
        return quotient, left
    real = llvm_type(FLOAT64 if dtype.size == 4 else FLOAT32, lanes)
    widen, narrow = (b.sitofp, b.fptosi) if dtype.is_signed else (b.uitofp, b.fptoui)
    by_float, first = narrow(b.fdiv(widen(x, real), widen(y, real)), x.type), b.extract_element(y, I32(0))
    is_constant = call_intrinsic(b, "is.constant", I1, [first], [first.type])
    return b.select(is_constant, quotient, by_float), b.select(is_constant, left, b.sub(x, b.mul(by_float, y)))


def _integer_power(emit: Emitter, dtype: DType, base: ir.Value, exponent: ir.Value) -> ir.Value:
    """By squaring, until no lane has any of its exponent left."""
    b = emit.builder
    zero, one = constant(base.type, 0), constant(base.type, 1)
    start = (one, base, emit.intrinsic("smax", exponent, zero) if dtype.is_signed else exponent)
    before, body, after = b.block, b.append_basic_block("power"), b.append_basic_block("power.end")
    b.branch(body)
    b.position_at_end(body)
    result, square, left = phis = [b.phi(base.type) for _ in start]
    odd = b.icmp_unsigned("!=", b.and_(left, one), zero)
    following = (b.select(odd, b.mul(result, square), result), b.mul(square, square), b.lshr(left, one))
    for phi, first, later in zip(phis, start, following, strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, body)
    more = emit.as_bits(b.icmp_unsigned("!=", following[2], zero))
    b.cbranch(b.icmp_unsigned("!=", more, more.type(0)), body, after)
    b.position_at_end(after)
    return following[0]


def convert(emit: Emitter, value: ir.Value, source: DType, target: DType) -> ir.Value:
    b, to = emit.builder, llvm_type(target, lanes_of(value))
    if source is target:
        return value
    if source.is_half:
        return convert(emit, _widen_half(emit, value, source), FLOAT32, target)
    if target.is_half and source is FLOAT64:
        return _narrow_to_half(emit, _round_to_odd(emit, value), target)
    if target is DType.BFLOAT16 and source.is_integer and source.size >= 4:
        return convert(emit, convert(emit, _fit_in_53_bits(emit, value, source), source, FLOAT64), FLOAT64, target)
    if target.is_half:
        return _narrow_to_half(emit, convert(emit, value, source, FLOAT32), target)
    if target is BOOL:
        return (b.fcmp_unordered if source.is_float else b.icmp_unsigned)("!=", value, constant(value.type, 0))
    if (
        source is BOOL
        and lanes_of(value) * target.size > 32
        and "avx2" in emit.features
        and "avx512f" not in emit.features
    ):
        # LLVM packs a mask of several registers into bytes and widens it again, except for a choice that it must make.
        one = emit.broadcast(convert(emit, emit.hidden(I32(1)), DType.INT32, target), lanes_of(value))
        return b.select(value, one, constant(to, 0))
    if source.is_float and target.is_float:
        return (b.fpext if target.size > source.size else b.fptrunc)(value, to)
    if source.is_float:
        return emit.saturated(value, target) or _saturate(emit, value, target)
    if target.is_float:
        return (b.sitofp if source.is_signed else b.uitofp)(value, to)
    if source is BOOL or target.size > source.size:
        return (b.sext if source.is_signed else b.zext)(value, to)
    return b.trunc(value, to) if target.size < source.size else value


def _saturate(emit: Emitter, value: ir.Value, target: DType) -> ir.Value:
    b, to = emit.builder, llvm_type(target, lanes_of(value))
    lowest, highest = target.limits
    above = b.fcmp_ordered(">=", value, constant(value.type, float(highest + 1)))
    below = b.fcmp_ordered("<=", value, constant(value.type, float(lowest)))
    inside = b.and_(b.fcmp_ordered("==", value, value), b.not_(b.or_(above, below)))
    whole = (b.fptosi if target.is_signed else b.fptoui)(b.select(inside, value, constant(value.type, 0)), to)
    return b.select(above, constant(to, highest), b.select(below, constant(to, lowest), whole))


def _widen_half(emit: Emitter, bits: ir.Value, source: DType) -> ir.Value:
    b, lanes = emit.builder, lanes_of(bits)
    single, words = llvm_type(FLOAT32, lanes), several(I32, lanes)
    if source is DType.BFLOAT16:
        return b.bitcast(b.shl(b.zext(bits, words), constant(words, 16)), single)
    if emit.features & _HALF_INSTRUCTIONS:
        return b.fpext(b.bitcast(bits, several(ir.HalfType(), lanes)), single)
    word = b.zext(bits, words)
    magnitude = b.shl(b.and_(word, constant(words, 0x7FFF)), constant(words, 13))
    # Multiplying mends the exponent's bias, for subnormal numbers too.
    finite = b.bitcast(b.fmul(b.bitcast(magnitude, single), constant(single, 2.0**112)), words)
    special = b.icmp_unsigned(">=", magnitude, constant(words, 0x7C00 << 13))
    unsigned = b.select(special, b.or_(magnitude, constant(words, 0x7F800000)), finite)
    return b.bitcast(b.or_(unsigned, b.shl(b.and_(word, constant(words, 0x8000)), constant(words, 16))), single)


def _narrow_to_half(emit: Emitter, value: ir.Value, target: DType) -> ir.Value:
    b, lanes = emit.builder, lanes_of(value)
    halves, words = several(I16, lanes), several(I32, lanes)
    if target is DType.FLOAT16 and emit.features & _HALF_INSTRUCTIONS:
        return b.bitcast(b.fptrunc(value, several(ir.HalfType(), lanes)), halves)
    is_nan = b.fcmp_unordered("uno", value, value)

    def nearest_even(word: ir.Value, dropped: int) -> ir.Value:
        odd = b.and_(b.lshr(word, constant(words, dropped)), constant(words, 1))
        return b.lshr(b.add(b.add(word, odd), constant(words, 2 ** (dropped - 1) - 1)), constant(words, dropped))

    if target is DType.BFLOAT16:
        return b.trunc(b.select(is_nan, constant(words, 0x7FC0), nearest_even(b.bitcast(value, words), 16)), halves)
    size = emit.intrinsic("fabs", value)
    normal = nearest_even(b.sub(b.bitcast(size, words), constant(words, 112 << 23)), 13)
    # Next to 0.5, a float32's last place is a subnormal float16's, so the addition does the rounding.
    tiny = b.sub(b.bitcast(b.fadd(size, constant(value.type, 0.5)), words), constant(words, 126 << 23))
    result = b.select(b.fcmp_ordered("<", size, constant(value.type, 2.0**-14)), tiny, normal)
    result = b.select(b.fcmp_ordered(">=", size, constant(value.type, 65536.0)), constant(words, 0x7C00), result)
    sign = b.and_(b.lshr(b.bitcast(value, words), constant(words, 16)), constant(words, 0x8000))
    return b.trunc(b.or_(b.select(is_nan, constant(words, 0x7E00), result), sign), halves)


def _round_to_odd(emit: Emitter, value: ir.Value) -> ir.Value:
    """A float32 that rounds to 16 bits exactly as the float64 would have."""
    b, lanes = emit.builder, lanes_of(value)
    single, words = llvm_type(FLOAT32, lanes), several(I32, lanes)
    nearest = b.fptrunc(value, single)
    size, rounded = emit.intrinsic("fabs", value), emit.intrinsic("fabs", b.fpext(nearest, value.type))
    toward_zero = b.sub(b.bitcast(nearest, words), b.zext(b.fcmp_ordered(">", rounded, size), words))
    return b.bitcast(b.or_(toward_zero, b.zext(b.fcmp_ordered("!=", rounded, size), words)), single)


def _fit_in_53_bits(emit: Emitter, value: ir.Value, source: DType) -> ir.Value:
    """An integer that float64 holds, and that rounds to 16 bits exactly as this one would."""
    if source.size < 8:
        return value
    b, low = emit.builder, constant(value.type, 0x7FF)
    odd = b.and_(b.or_(value, b.add(b.and_(value, low), low)), b.not_(low))
    size = emit.intrinsic("abs", value, I1(0)) if source.is_signed else value
    return b.select(b.icmp_unsigned("<", size, constant(value.type, 2**53)), value, odd)
