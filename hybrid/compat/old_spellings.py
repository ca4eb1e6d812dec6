"""The nodes whose names or constructors were different in TVM 0.6."""

from collections.abc import Iterable
from typing import Any

from hybrid.frontends.tir import expr, intrinsics, stmt
from hybrid.frontends.tir.buffer import ProducerStore
from hybrid.frontends.tir.node import Node, Stmt

__all__ = ["Block", "Call", "Expr", "For", "Provide", "UIntImm", "range_by_min_extent"]

Expr, Provide, UIntImm, Block = expr.PrimExpr, ProducerStore, expr.IntImm, stmt.stmt_seq
range_by_min_extent = expr.Range.from_min_extent


class _Spelling(type):
    """A class that makes, and recognises, the nodes of today's class of its name."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Node) and type(instance).__name__ == cls.__name__


class Call(metaclass=_Spelling):
    Extern, ExternCPlusPlus, PureExtern, Halide, Intrinsic, PureIntrinsic = range(6)

    def __new__(
        cls,
        dtype: object,
        name: str,
        args: Iterable[object],
        call_type: int = Intrinsic,
        func: Any = None,
        value_index: int = 0,
    ) -> Any:
        if call_type == cls.Halide:
            return func.output(value_index)(*args)
        return intrinsics.call_extern(dtype, name, *args) if call_type < cls.Halide else expr.Call(dtype, name, args)


class For(metaclass=_Spelling):
    Serial, Parallel, Vectorized, Unrolled = range(4)

    def __new__(
        cls, loop_var: expr.Var, min_val: object, extent: object, for_type: int, device_api: int, body: Stmt
    ) -> Any:
        return stmt.For(loop_var, min_val, extent, for_type, body)
