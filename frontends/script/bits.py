"""Translates the primitives that look at a number's bits, or hide it from gradients."""

from collections.abc import Callable
from functools import partial

from hybrid.frontends.arrays import bits
from hybrid.frontends.script import tensors, unions
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Complex, Numeric, Refusal, Static, Value, View, like
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, DType


def handlers(context: Context) -> dict[object, Callable[..., Value]]:
    return {
        bits.bit_cast: partial(_bit_cast, context),
        bits.population: lambda word: Scalar(build.op("popcount", context.scalar(word).expr)),
        bits.is_python_number: lambda value: Scalar.of(isinstance(value, Scalar | Complex) and value.weak),
        bits.not_differentiable: lambda x: Scalar(build.op("refuse_gradient", context.scalar(x).expr), weak=True),
        bits.without_gradient: lambda value: _without_gradient(context, value),
    }


def _bit_cast(context: Context, a: Value, dtype: Value, given: Value | None = None) -> Value:
    source, target = context.dtype(given) if given else tensors.dtype_of(context, a), context.dtype(dtype)
    assert isinstance(source, DType) and isinstance(target, DType)
    if source.size != target.size:
        problem = f"a number of type {source} cannot be viewed as {target}, which has another size"
        if source is FLOAT32 and target.size == 2 and not context.arithmetic.strict:
            problem += ". A kernel reads a 16-bit float as float32"
        raise Refusal(problem, f"View the array that it comes from, as in `x.view(np.{target})[i]`.")

    def reinterpreted(number: Scalar) -> Scalar:
        word = unions.collapsed(number).to(source)
        word = build.op("to_bits", word) if source.is_float else word
        if not target.is_float:
            return Scalar(build.cast(word, target))
        name = "bfloat16_from_bits" if target is DType.BFLOAT16 else "from_bits"
        result = build.op(name, build.cast(word, DType(f"uint{8 * target.size}")))
        return Scalar(result) if tensors.is_array(a) else context.arithmetic.value(result)

    return tensors.apply(context, reinterpreted, [a])


def _without_gradient(context: Context, a: Value) -> Value:
    if isinstance(a, tuple):
        return like(a, (_without_gradient(context, item) for item in a))
    if isinstance(a, Static):
        return a
    copy = tensors.apply(context, _stopped_number, [a])
    return tensors.copy(context, copy, a.dtype) if isinstance(a, View) and a.shape else copy


def _stopped_number(number: Numeric) -> Numeric:
    def stopped(part: Scalar) -> Scalar:
        return part.changed(_stopped, _stopped)

    return number.map(stopped) if isinstance(number, Complex) else stopped(number)


def _stopped(value: ir.Expr) -> ir.Expr:
    if not value.dtype.is_float:
        return value
    wide = build.cast(value, FLOAT32) if value.dtype.is_half else value
    return build.cast(build.op("stop_gradient", wide), value.dtype)
