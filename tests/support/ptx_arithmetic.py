"""PTX's instructions on registers, after its manual. A register holds bits; `decode` and `encode` give them a type."""

import math
import operator
import struct
from fractions import Fraction

import numpy as np

FORMATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}  # bits of exponent and of fraction
ROUNDINGS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
ORDERINGS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
ORDERINGS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def is_type(word):
    return word == "pred" or word in FORMATS or (word[0] in "bsu" and word[1:].isdigit())


def width(kind):
    return 1 if kind == "pred" else int(kind.lstrip("bfsu"))


def decode(bits, kind):
    size = width(kind)
    bits &= 2**size - 1
    if kind == "bf16":
        return decode(bits << 16, "f32")
    if kind in FORMATS:
        return struct.unpack({16: "e", 32: "f", 64: "d"}[size], bits.to_bytes(size // 8, "little"))[0]
    return bits - (bits >> (size - 1) << size) if kind[0] == "s" else bits


def encode(number, kind, mode="rn"):
    """A float is rounded once, from its exact value."""
    if kind not in FORMATS:
        return int(number) % 2 ** width(kind)
    exponent_bits, places = FORMATS[kind]
    infinity, bias = (2**exponent_bits - 1) << places, 2 ** (exponent_bits - 1) - 1
    if number != number:
        return 2 ** (width(kind) - 1) - 1
    negative = number < 0 or (number == 0 and math.copysign(1, number) < 0)
    sign = int(negative) << (width(kind) - 1)
    if number == 0 or abs(number) == math.inf:
        return sign | (infinity if number else 0)
    exact = Fraction(number)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent = max(exponent - (abs(exact) < Fraction(2) ** exponent), 1 - bias)
    bits = ((exponent + bias - 1) << places) + abs(ROUNDINGS[mode](exact / Fraction(2) ** (exponent - places)))
    toward_zero = mode in ("rz", "rp" if negative else "rm")
    return sign | min(bits, infinity - toward_zero)


def _exactly(function):
    def apply(*args):
        exact = function(*map(Fraction, args)) if all(map(math.isfinite, args)) else 0
        return exact or float(function(*map(np.float64, args)))

    return apply


def _extreme(choose):
    return lambda *pair: choose([x for x in pair if x == x] or pair, key=lambda x: (x, math.copysign(1, x)))


def _divided(a, b):
    return -1 if b == 0 else math.trunc(Fraction(a, b))


ON_FLOATS = {
    **{name: _exactly(getattr(operator, name)) for name in ("add", "sub", "mul")},
    "fma": _exactly(lambda a, b, c: a * b + c),
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "abs": abs,
    "neg": operator.neg,
    "min": _extreme(min),
    "max": _extreme(max),
    "copysign": lambda sign, size: math.copysign(size, sign),
}
ON_INTEGERS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": min,
    "max": max,
    "div": _divided,
    "rem": lambda a, b: a - b * _divided(a, b),
    "popc": int.bit_count,
}


def compute(name, options, kinds, args):
    """The bits of the result, from those of the operands."""
    kind = kinds[-1]
    mode = next((word[:2] for word in options if word[:2] in ROUNDINGS and len(word) <= 3), "rn")
    values = [decode(bits, kind) for bits in args]
    if "ftz" in options and kind == "f32":
        values = [x * 0 if abs(x) < 2**-126 else x for x in values]
    if name in ("mov", "selp"):
        return (args[0] if name == "mov" or args[2] else args[1]) % 2 ** width(kind)
    if name == "cvt":
        return _convert(values[0], options, kinds[0], mode)
    if name == "setp":
        return int(_compare(options[0], *values))
    if name == "testp":
        return int({"finite": math.isfinite, "infinite": math.isinf, "notanumber": math.isnan}[options[0]](values[0]))
    if name == "dp2a":
        bytes_ = [decode(args[1] >> 8 * (n + 2 * ("hi" in options)), f"{kinds[1][0]}8") for n in range(2)]
        return encode(sum(decode(args[0] >> 16 * n, f"{kinds[0][0]}16") * bytes_[n] for n in range(2)) + args[2], "b32")
    if name == "dp4a":
        a, b = ([decode(args[at] >> 8 * n, f"{kinds[at][0]}8") for n in range(4)] for at in range(2))
        return encode(sum(map(operator.mul, a, b)) + args[2], "b32")
    if kind not in FORMATS:
        return _on_integers(name, options, kind, values, args)
    if "NaN" in options and any(map(math.isnan, values)):
        return encode(math.nan, kind)
    result = ON_FLOATS[name](*values)
    return encode(float(result) if isinstance(result, np.floating) else result, kind, mode)


def _compare(test, a, b):
    unordered = a != a or b != b
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    return test.endswith("u") if unordered else ORDERINGS[test[:2]](a, b)


def _convert(number, options, kind, mode):
    if any(word.endswith("i") for word in options) and math.isfinite(number):
        number = math.copysign(ROUNDINGS[mode](number), number)
    if isinstance(number, float) and kind not in FORMATS:
        size = width(kind)
        low, high = (-(2 ** (size - 1)), 2 ** (size - 1) - 1) if kind[0] == "s" else (0, 2**size - 1)
        number = 2 ** (size - 1) if number != number else min(max(number, low), high)  # the worst that NaN can give
    elif "sat" in options:
        number = min(max(number, 0.0), 1.0) if number == number else 0.0
    bits = encode(number, kind, mode)
    return decode(bits, kind) % 2**64 if kind[0] == "s" else bits  # a wider register gets the sign


def _on_integers(name, options, kind, values, args):
    size = width(kind)
    if name in ("mul", "mad"):
        product = values[0] * values[1] >> (size if "hi" in options else 0)
        return (product + sum(args[2:])) % 2 ** (2 * size if "wide" in options else size)
    if name in ("shl", "shr"):
        return encode(
            (operator.lshift if name == "shl" else operator.rshift)(values[0], min(args[1] % 2**32, size)), kind
        )
    if name == "shf":
        both, places = values[1] << 32 | values[0], values[2] % 32 if "wrap" in options else min(values[2], 32)
        return encode(both << places >> 32 if "l" in options else both >> places, kind)
    if name == "bfe":
        field = values[0] >> args[1] % 256 & 2 ** (length := args[2] % 256) - 1
        return encode(decode(field, f"{kind[0]}{length}"), kind)
    if name == "bfi":
        mask = 2 ** (args[3] % 256) - 1 << args[2] % 256
        return encode(values[1] & ~mask | values[0] << args[2] % 256 & mask, kind)
    if name == "prmt":
        source, picks = (values[1] << 32 | values[0]).to_bytes(8, "little"), [values[2] >> 4 * n & 15 for n in range(4)]
        return int.from_bytes([-(source[n % 8] >> 7) % 256 if n > 7 else source[n] for n in picks], "little")
    if name == "clz":
        return size - values[0].bit_length()
    return encode(ON_INTEGERS[name](*values), kind)
