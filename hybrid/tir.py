"""TVM's `tir`: the nodes of expressions and statements, and the functions that make and visit them."""

from hybrid import ir_builder as ir_builder
from hybrid.frontends import stored as _stored  # noqa: F401 (it lets the nodes be pickled)
from hybrid.frontends.tir.buffer import *
from hybrid.frontends.tir.expr import *
from hybrid.frontends.tir.functor import *
from hybrid.frontends.tir.intrinsics import *
from hybrid.frontends.tir.intrinsics import address_of as address_of
from hybrid.frontends.tir.intrinsics import atan2 as atan2
from hybrid.frontends.tir.intrinsics import call_extern as call_extern
from hybrid.frontends.tir.intrinsics import call_intrin as call_intrin
from hybrid.frontends.tir.intrinsics import call_packed as call_packed
from hybrid.frontends.tir.intrinsics import call_pure_extern as call_pure_extern
from hybrid.frontends.tir.intrinsics import call_pure_intrin as call_pure_intrin
from hybrid.frontends.tir.intrinsics import clz as clz
from hybrid.frontends.tir.intrinsics import copysign as copysign
from hybrid.frontends.tir.intrinsics import exp2 as exp2
from hybrid.frontends.tir.intrinsics import exp10 as exp10
from hybrid.frontends.tir.intrinsics import hypot as hypot
from hybrid.frontends.tir.intrinsics import infinity as infinity
from hybrid.frontends.tir.intrinsics import ldexp as ldexp
from hybrid.frontends.tir.intrinsics import likely as likely
from hybrid.frontends.tir.intrinsics import log1p as log1p
from hybrid.frontends.tir.intrinsics import nextafter as nextafter
from hybrid.frontends.tir.intrinsics import pow as pow
from hybrid.frontends.tir.intrinsics import q_multiply_shift as q_multiply_shift
from hybrid.frontends.tir.node import PointerType as PointerType
from hybrid.frontends.tir.node import PrimType as PrimType
from hybrid.frontends.tir.node import Stmt as Stmt
from hybrid.frontends.tir.reducers import *
from hybrid.frontends.tir.reducers import CommReducer as CommReducer
from hybrid.frontends.tir.reducers import Reduce as Reduce
from hybrid.frontends.tir.stmt import *

__all__ = sorted(name for name in dir() if not name.startswith("_"))
