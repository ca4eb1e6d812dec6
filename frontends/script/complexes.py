"""Operators on complex numbers. Those that are polynomials in the parts are here, and the library has the rest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from hybrid.frontends.arrays.complex_numbers import FORMULAS
from hybrid.frontends.element_types import ComplexType, ElementType, complex_of, part_of
from hybrid.frontends.script import unions
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar, common_type
from hybrid.frontends.script.values import Complex, Numeric, Refusal, real_part
from hybrid.ir import build
from hybrid.ir.dtypes import BOOL, FLOAT64
from hybrid.ir.operators import OPERATORS

_MOST_FACTORS = 100  # up to this power NumPy and Python multiply, and beyond it they take logarithms


def as_complex(number: Numeric) -> Complex:
    if isinstance(number, Complex):
        return number
    return Complex(number, Scalar(build.const(0, number.dtype), number.weak))


def converted(context: Context, number: Numeric, dtype: ElementType, weak: bool = False) -> Numeric:
    """`Arithmetic.convert`, for a number or a dtype that may be complex."""
    if isinstance(dtype, ComplexType):
        return as_complex(number).map(lambda part: Scalar(part.to(part_of(dtype)), weak))
    real = Scalar(context.truth(number)) if dtype is BOOL and isinstance(number, Complex) else context.scalar(number)
    return context.arithmetic.convert(real, dtype, context.span, weak)


def apply(context: Context, name: str, operands: Sequence[Numeric], ufunc: bool) -> Numeric:
    """At least one operand is complex. As in NumPy, a real one is first made complex too."""

    def real(name: str, *parts: Scalar) -> Scalar:
        return context.writer.bounded(context.arithmetic.apply(name, parts, context.span))

    def product(a: Complex, b: Complex) -> Complex:
        a, b = context.writer.freeze_number(a), context.writer.freeze_number(b)
        first = real("sub", real("mul", a.real, b.real), real("mul", a.imag, b.imag))
        return Complex(first, real("add", real("mul", a.real, b.imag), real("mul", a.imag, b.real)))

    def power(base: Complex, exponent: int) -> Complex:
        half = power(product(base, base), exponent // 2) if exponent > 1 else base
        return product(base, half) if exponent % 2 and exponent > 1 else half

    common = common_type(*sorted((unions.collapsed(real_part(n)).type for n in operands), key=lambda each: each.weak))
    is_weak, dtype = common.weak and not ufunc, complex_of(FLOAT64 if common.weak else common.dtype)
    if ufunc or any(not real_part(each).dtype.is_float or real_part(each).dtype.is_half for each in operands):
        numbers = [as_complex(converted(context, each, dtype, is_weak)) for each in operands]
    else:
        numbers = [as_complex(each) for each in operands]
    a, b = numbers[0], numbers[-1]
    exponent = 2 if name == "square" else operands[-1].constant if name == "pow" else None
    if name in ("add", "sub", "neg"):
        return Complex(real(name, *(each.real for each in numbers)), real(name, *(each.imag for each in numbers)))
    if name == "mul":
        return product(a, b)
    if name in ("eq", "ne"):
        return reduce(lambda x, y: real("and" if name == "eq" else "or", x, y), map(real, [name] * 2, a.parts, b.parts))
    if exponent in range(1, _MOST_FACTORS):
        return power(as_complex(converted(context, a, dtype, is_weak)), int(exponent or 0))
    if name not in FORMULAS:
        remedy = "Apply it to `z.real` and `z.imag`, or to `abs(z)`."
        raise Refusal(f"`{OPERATORS[name].symbol or name}` does not take complex numbers in a kernel", remedy)
    result = context.number(context.inline(FORMULAS[name], [converted(context, each, dtype) for each in numbers]))
    if isinstance(result, Complex):
        return result.map(lambda part: Scalar(part.expr, is_weak))
    return replace(Scalar(result.expr), weak=is_weak)
