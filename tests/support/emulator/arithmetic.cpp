// The instructions on registers that take more than a C expression, after the PTX manual.
#include <math.h>

#include <cfenv>

#include "kernel.h"

namespace {

template <class T> T rounded(Operation operation, Rounding rounding, T x, T y, T z) {
    static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    volatile T a = x, b = y, c = z, result = 0;  // so that the arithmetic stays between the changes of mode
    if (rounding != RN) fesetround(modes[rounding]);
    switch (operation) {
        case ADD:
            result = a + b;
            break;
        case SUB:
            result = a - b;
            break;
        case MUL:
            result = a * b;
            break;
        case FMA:
            result = fma(T(a), T(b), T(c));
            break;
        case DIV:
            result = a / b;
            break;
        case SQRT:
            result = sqrt(T(a));
            break;
    }
    if (rounding != RN) fesetround(FE_TONEAREST);
    return result;
}

F32 from_bits(U32 bits) { return Register{.u32 = bits}.f32; }

}  // namespace

// A float32 instruction gives only this one NaN, whose bits are all set but the sign.
F32 ptx_canonical(F32 x) { return x == x ? x : from_bits(0x7FFFFFFF); }

F32 ptx_flush(F32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

F64 ptx_saturate(F64 x) { return x > 1 ? 1 : x > 0 ? x : 0; }

F32 ptx_add(F32 a, F32 b) { return ptx_canonical(a + b); }

F32 ptx_sub(F32 a, F32 b) { return ptx_canonical(a - b); }

F32 ptx_mul(F32 a, F32 b) { return ptx_canonical(a * b); }

F32 ptx_fma(F32 a, F32 b, F32 c) { return ptx_canonical(fmaf(a, b, c)); }

F32 ptx_rounded_f32(Operation op, Rounding r, F32 a, F32 b, F32 c) { return ptx_canonical(rounded(op, r, a, b, c)); }

F64 ptx_rounded_f64(Operation op, Rounding r, F64 a, F64 b, F64 c) { return rounded(op, r, a, b, c); }

// A GPU's are a few units in the last place from these.
F64 ptx_ex2(F64 x) { return exp2(x); }

F64 ptx_lg2(F64 x) { return log2(x); }

F64 ptx_sin(F64 x) { return sin(x); }

F64 ptx_cos(F64 x) { return cos(x); }

F64 ptx_tanh(F64 x) { return tanh(x); }

F64 ptx_rsqrt(F64 x) { return 1 / sqrt(x); }

F64 ptx_whole(F64 x, Rounding rounding) {
    return rounding == RN ? nearbyint(x) : rounding == RZ ? trunc(x) : rounding == RM ? floor(x) : ceil(x);
}

F64 ptx_extreme(F64 a, F64 b, int is_max, int keeps_nan) {
    if (a != a || b != b) return keeps_nan ? NAN : a != a ? b : a;
    bool a_is_less = a < b || (a == b && signbit(a));
    return a_is_less != bool(is_max) ? a : b;
}

F32 ptx_widen(U32 bits, Format format) {
    if (format == TF32) return from_bits(bits & ~0x1FFFu);
    if (format == BFLOAT) return from_bits(bits << 16);
    U32 exponent = bits >> 10 & 31, fraction = bits & 1023;
    F32 size =
        exponent == 0 ? fraction * 0x1p-24f : from_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    return ptx_canonical(bits & 0x8000 ? -size : size);
}

// The bits of a number that is rounded once.
U64 ptx_narrow(Exact x, Format format, Rounding rounding) {
    static const int widths[][2] = {{5, 10}, {8, 7}, {8, 23}, {11, 52}};
    const auto [exponent_bits, places] = widths[format];
    U64 sign = 1UL << (exponent_bits + places), infinity = sign - (1UL << places);
    if (x != x) return sign - 1;
    bool negative = signbit(x), away = rounding == (negative ? RM : RP);
    if (!negative) sign = 0;
    if (x == 0 || isinf(x)) return sign | (x == 0 ? 0 : infinity);
    int bias = (1 << (exponent_bits - 1)) - 1, exponent = ilogbl(x) > 1 - bias ? ilogbl(x) : 1 - bias;
    Exact units = scalbnl(fabsl(x), places - exponent);
    U64 bits = (U64(exponent + bias - 1) << places) + U64(rounding == RN ? rintl(units) : away ? ceill(units) : units);
    U64 largest = rounding == RN || away ? infinity : infinity - 1;
    return sign | (bits < largest ? bits : largest);
}

U64 ptx_to_integer(F64 whole, int bits, int is_signed, int from_double) {
    if (whole != whole) return from_double || bits == 64 ? 1UL << (bits - 1) : 0;
    U64 highest = ~0UL >> (64 - bits + is_signed);
    if (Exact(whole) >= highest) return highest;
    if (whole >= 0) return U64(whole);
    return !is_signed ? 0 : Exact(whole) <= S64(~highest) ? ~highest : U64(S64(whole));
}

U64 ptx_bfe(U64 a, U32 position, U32 length, U32 bits, int is_signed) {
    position &= 255, length &= 255;
    U32 last = position + length - 1 < bits - 1 ? position + length - 1 : bits - 1;
    U64 fill = is_signed && length ? a >> last & 1 : 0, d = 0;
    for (U32 i = 0; i < bits; i++) d |= (i < length && position + i < bits ? a >> (position + i) & 1 : fill) << i;
    return d;
}

U64 ptx_bfi(U64 a, U64 b, U32 position, U32 length, U32 bits) {
    position &= 255, length &= 255;
    for (U32 i = 0; i < length && position + i < bits; i++)
        b = (b & ~(1UL << (position + i))) | (a >> i & 1) << (position + i);
    return b;
}

U64 ptx_brev(U64 a, U32 bits) {
    U64 d = 0;
    for (U32 i = 0; i < bits; i++) d |= (a >> i & 1) << (bits - 1 - i);
    return d;
}

U32 ptx_prmt(U32 a, U32 b, U32 selectors) {
    U32 d = 0;
    for (int n = 0; n < 4; n++, selectors >>= 4) {
        U8 byte = (U64(b) << 32 | a) >> 8 * (selectors & 7);
        d |= U32(selectors & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * n;
    }
    return d;
}

U32 ptx_lop3(U32 a, U32 b, U32 c, U32 table) {
    U32 d = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) d |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return d;
}

U32 ptx_popc(U64 a) { return __builtin_popcountl(a); }

U32 ptx_bit_length(U64 a) { return a ? 64 - __builtin_clzl(a) : 0; }
