"""Translates the primitive that random numbers come from."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hybrid.frontends.arrays import distributions
from hybrid.frontends.script import generators
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Refusal, Value
from hybrid.frontends.signature import RandomKey
from hybrid.ir import build
from hybrid.ir import nodes as ir


def handlers(context: Context) -> dict[object, Callable[..., Value]]:
    return {
        distributions.draw: partial(_draw, context),
        generators.lacking: lambda stream, /, *args, **keywords: generators.lacking(stream.value),
    }


def _draw(context: Context, stream: Any) -> Scalar:
    if context.is_deferred:  # the loops over the elements are not on the trail, and an element may be asked for twice
        remedy = "Draw an array with `size=`, and pass it to the function as one more operand."
        raise Refusal("a function that is applied to each element cannot draw random numbers", remedy)
    key = stream.value.origin
    if not isinstance(key, RandomKey):
        supplied: Any = context.implicit_argument(id(key), key)
        key = supplied.value
    words = [ir.Load(key.words.buffer, key.words.indices((at,))) for at in (build.ZERO, build.ONE)]
    places = [generators.place_of(node, tree) for tree, node, iteration in context.trail if iteration is None]
    iterations = [iteration() for _, _, iteration in context.trail if iteration]
    return Scalar(generators.drawn(words, places, iterations))
