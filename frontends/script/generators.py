"""What a generator's methods mean in a kernel, and where a draw comes from. Compiled and plain Python share this.

A draw has no state. It is a hash of three things: the key that the call took from its generator, the calls that lead to
the draw, and the iteration of each loop around it. So a loop that draws is as parallel as it was, and a backward pass
can make the same draws again.
"""

import ast
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce
from types import FunctionType, MethodType
from typing import Any, NoReturn

from hybrid.frontends.arrays.primitives import Unsupported, primitive
from hybrid.frontends.arrays.random import NUMPY, PYTHON
from hybrid.frontends.element_types import ElementType
from hybrid.frontends.signature import PythonRandomKey, RandomKey
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType

_WORD = DType.UINT64
_STRIDE: ir.Expr = build.const(0x9E3779B97F4A7C15, _WORD)  # 2**64 over the golden ratio, by which SplitMix64 counts
_SEEDING = frozenset({"seed", "default_rng", "Generator", "RandomState", "Random"})


@dataclass(frozen=True)
class Stream:
    """What the library's methods take for their generator."""

    origin: Any  # a call's key, or a generator or module that is captured
    method: str
    is_pythons: bool

    @property
    def bound(self) -> MethodType:
        return MethodType((PYTHON if self.is_pythons else NUMPY).get(self.method, lacking), self)


@primitive
def lacking(stream: Stream, /, *args: Any, **keywords: Any) -> NoReturn:
    """Stands for each method that the library does not have."""
    if stream.method in _SEEDING:
        problem = f"`{stream.method}` cannot be called in a kernel, whose draws all follow from one key"
        remedy = "Seed the generator before you call the kernel, or pass `np.random.default_rng(seed)` as an argument."
        raise Unsupported(problem, remedy=remedy)
    known = ", ".join(sorted(PYTHON if stream.is_pythons else NUMPY))
    remedy = f"Draw these numbers before the call and pass them in, or make them from: {known}."
    raise Unsupported(f"a kernel cannot draw with `{stream.method}`", remedy=remedy)


def is_raw_key(dtype: ElementType, shape: tuple[ir.Expr, ...], method: str) -> bool:
    """`jax.random.PRNGKey` gives a plain array, which shows itself to be a key only by the method that is called."""
    return method in NUMPY and dtype is DType.UINT32 and shape == (ir.Const(2),)


def method_of(key: RandomKey, name: str) -> MethodType:
    return Stream(key, name, isinstance(key, PythonRandomKey)).bound


def method_for(function: Any) -> MethodType | None:
    """For a method of a real generator, or a function of `np.random` or `random`. It imports neither."""
    owner, name = getattr(function, "__self__", function), str(getattr(function, "__name__", ""))
    numpys, pythons = sys.modules.get("numpy.random"), sys.modules.get("random")
    if pythons and (function is pythons.Random or type(owner) is pythons.Random):
        return Stream(pythons if owner is pythons.random.__self__ else owner, name, is_pythons=True).bound
    if numpys and isinstance(owner, numpys.Generator | numpys.RandomState) and not _is_overridden(function):
        return Stream(numpys if owner is numpys.rand.__self__ else owner, name, is_pythons=False).bound
    if numpys and function is vars(numpys).get(name):
        return Stream(numpys, name, is_pythons=False).bound
    return None


def _is_overridden(method: Any) -> bool:
    return isinstance(getattr(method, "__func__", None), FunctionType)


def place_of(call: ast.AST, function: ast.FunctionDef) -> int:
    """A call's number within the innermost definition around it, which no reformatting or move of that changes."""
    return _places(function)[_position(call)]


def _position(node: ast.AST) -> tuple[int, ...]:
    return tuple(getattr(node, name) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))


@lru_cache(maxsize=256)
def _places(function: ast.AST) -> dict[tuple[int, ...], int]:
    own, nested, pending = [], dict[tuple[int, ...], int](), list(ast.iter_child_nodes(function))
    while pending:
        if isinstance(node := pending.pop(), ast.FunctionDef | ast.Lambda):
            nested |= _places(node)
        else:
            own += [_position(node)] if isinstance(node, ast.Call) else []
            pending += ast.iter_child_nodes(node)
    return nested | {position: number for number, position in enumerate(sorted(own))}


def drawn(key: Iterable[ir.Expr], places: Iterable[int], iterations: Iterable[ir.Expr]) -> ir.Expr:
    """Each loop counts through a SplitMix64 sequence, which starts at a word from that of the loop around it.

    Only the last hash depends on the innermost loop.
    """
    low, high = (build.cast(word, _WORD) for word in key)
    site = reduce(_word_at, [*map(build.const, places)], _STRIDE)
    start = build.op("add", build.op("or", low, build.op("lshift", high, build.const(32, _WORD))), site)
    return reduce(_word_at, list(iterations) or [build.ZERO], start)


def _word_at(start: ir.Expr, count: ir.Expr) -> ir.Expr:
    return build.op("hash", build.op("add", start, build.op("mul", build.cast(count, _WORD), _STRIDE)))
