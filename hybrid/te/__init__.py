"""Tensor expressions and their schedules, with TVM's spellings."""

import sys as _sys
from typing import Any as _Any

from hybrid.frontends import stored as _stored  # noqa: F401 (it lets the nodes be pickled)
from hybrid.frontends.te.declarations import *
from hybrid.frontends.te.intrinsic import TensorComputeOp as TensorComputeOp
from hybrid.frontends.te.intrinsic import TensorIntrin as TensorIntrin
from hybrid.frontends.te.intrinsic import decl_tensor_intrin as decl_tensor_intrin
from hybrid.frontends.te.schedule import Schedule as Schedule
from hybrid.frontends.te.schedule import auto_inline_injective as AutoInlineInjective  # noqa: F401
from hybrid.frontends.te.schedule import create_schedule as create_schedule
from hybrid.frontends.te.stage import Fuse as Fuse
from hybrid.frontends.te.stage import Singleton as Singleton
from hybrid.frontends.te.stage import Split as Split
from hybrid.frontends.te.stage import Stage as Stage
from hybrid.frontends.te.tensor import *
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
from hybrid.frontends.tir.intrinsics import *
from hybrid.frontends.tir.reducers import *

schedule = tensor = _sys.modules[__name__]  # TVM keeps some of these names in submodules

__all__ = sorted(name for name in dir() if not name.startswith("_"))


def __getattr__(name: str) -> _Any:
    if name == "hybrid":
        import hybrid.te.hybrid  # it loads the whole of the kernel language

        return hybrid.te.hybrid
    raise AttributeError(f"module 'hybrid.te' has no attribute {name!r}")
