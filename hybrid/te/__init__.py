"""Tensor expressions and their schedules, with TVM's spellings."""

import sys as _sys
from typing import Any as _Any

from hybrid.frontends import stored as _stored  # noqa: F401 (it lets the nodes be pickled)
from hybrid.frontends.te.declarations import compute as compute
from hybrid.frontends.te.declarations import extern as extern
from hybrid.frontends.te.declarations import placeholder as placeholder
from hybrid.frontends.te.declarations import reduce_axis as reduce_axis
from hybrid.frontends.te.declarations import scan as scan
from hybrid.frontends.te.declarations import size_var as size_var
from hybrid.frontends.te.declarations import thread_axis as thread_axis
from hybrid.frontends.te.declarations import var as var
from hybrid.frontends.te.intrinsic import TensorComputeOp as TensorComputeOp
from hybrid.frontends.te.intrinsic import TensorIntrin as TensorIntrin
from hybrid.frontends.te.intrinsic import decl_tensor_intrin as decl_tensor_intrin
from hybrid.frontends.te.operations import ExternOp as ExternOp
from hybrid.frontends.te.operations import HybridOp as HybridOp
from hybrid.frontends.te.operations import ScanOp as ScanOp
from hybrid.frontends.te.relations import Fuse as Fuse
from hybrid.frontends.te.relations import Singleton as Singleton
from hybrid.frontends.te.relations import Split as Split
from hybrid.frontends.te.schedule import Schedule as Schedule
from hybrid.frontends.te.schedule import auto_inline_injective as AutoInlineInjective  # noqa: F401
from hybrid.frontends.te.schedule import create_schedule as create_schedule
from hybrid.frontends.te.stage import Stage as Stage
from hybrid.frontends.te.tensor import BaseComputeOp as BaseComputeOp
from hybrid.frontends.te.tensor import ComputeOp as ComputeOp
from hybrid.frontends.te.tensor import Operation as Operation
from hybrid.frontends.te.tensor import PlaceholderOp as PlaceholderOp
from hybrid.frontends.te.tensor import Tensor as Tensor
from hybrid.frontends.te.tensor import TensorSlice as TensorSlice
from hybrid.frontends.te.tensor import tag_scope as tag_scope
from hybrid.frontends.tir.buffer import Buffer as Buffer
from hybrid.frontends.tir.buffer import decl_buffer as decl_buffer
from hybrid.frontends.tir.expr import IterVar as IterVar
from hybrid.frontends.tir.expr import add as add
from hybrid.frontends.tir.expr import const as const
from hybrid.frontends.tir.expr import floordiv as floordiv
from hybrid.frontends.tir.expr import floormod as floormod
from hybrid.frontends.tir.expr import multiply as multiply
from hybrid.frontends.tir.expr import power as power
from hybrid.frontends.tir.expr import subtract as subtract
from hybrid.frontends.tir.expr import truncdiv as truncdiv
from hybrid.frontends.tir.expr import truncmod as truncmod
from hybrid.frontends.tir.intrinsics import abs as abs
from hybrid.frontends.tir.intrinsics import acos as acos
from hybrid.frontends.tir.intrinsics import acosh as acosh
from hybrid.frontends.tir.intrinsics import all as all
from hybrid.frontends.tir.intrinsics import any as any
from hybrid.frontends.tir.intrinsics import asin as asin
from hybrid.frontends.tir.intrinsics import asinh as asinh
from hybrid.frontends.tir.intrinsics import atan as atan
from hybrid.frontends.tir.intrinsics import atanh as atanh
from hybrid.frontends.tir.intrinsics import ceil as ceil
from hybrid.frontends.tir.intrinsics import cos as cos
from hybrid.frontends.tir.intrinsics import cosh as cosh
from hybrid.frontends.tir.intrinsics import div as div
from hybrid.frontends.tir.intrinsics import erf as erf
from hybrid.frontends.tir.intrinsics import exp as exp
from hybrid.frontends.tir.intrinsics import floor as floor
from hybrid.frontends.tir.intrinsics import fmod as fmod
from hybrid.frontends.tir.intrinsics import if_then_else as if_then_else
from hybrid.frontends.tir.intrinsics import indexdiv as indexdiv
from hybrid.frontends.tir.intrinsics import indexmod as indexmod
from hybrid.frontends.tir.intrinsics import isfinite as isfinite
from hybrid.frontends.tir.intrinsics import isinf as isinf
from hybrid.frontends.tir.intrinsics import isnan as isnan
from hybrid.frontends.tir.intrinsics import log as log
from hybrid.frontends.tir.intrinsics import log2 as log2
from hybrid.frontends.tir.intrinsics import log10 as log10
from hybrid.frontends.tir.intrinsics import max_value as max_value
from hybrid.frontends.tir.intrinsics import min_value as min_value
from hybrid.frontends.tir.intrinsics import nearbyint as nearbyint
from hybrid.frontends.tir.intrinsics import popcount as popcount
from hybrid.frontends.tir.intrinsics import round as round
from hybrid.frontends.tir.intrinsics import rsqrt as rsqrt
from hybrid.frontends.tir.intrinsics import sigmoid as sigmoid
from hybrid.frontends.tir.intrinsics import sin as sin
from hybrid.frontends.tir.intrinsics import sinh as sinh
from hybrid.frontends.tir.intrinsics import sqrt as sqrt
from hybrid.frontends.tir.intrinsics import tan as tan
from hybrid.frontends.tir.intrinsics import tanh as tanh
from hybrid.frontends.tir.intrinsics import trunc as trunc
from hybrid.frontends.tir.reducers import comm_reducer as comm_reducer
from hybrid.frontends.tir.reducers import max as max
from hybrid.frontends.tir.reducers import min as min
from hybrid.frontends.tir.reducers import sum as sum

schedule = tensor = _sys.modules[__name__]  # TVM keeps some of these names in submodules

__all__ = sorted(name for name in dir() if not name.startswith("_"))


def __getattr__(name: str) -> _Any:
    if name == "hybrid":
        import hybrid.te.hybrid  # it loads the whole of the kernel language

        return hybrid.te.hybrid
    raise AttributeError(f"module 'hybrid.te' has no attribute {name!r}")
