"""The public names, for type checkers and editors. A test keeps this in step with `__all__`."""

from typing import Any, Protocol, TypeVar, overload

from hybrid import compat as compat
from hybrid import context as context
from hybrid import ir_builder as ir_builder
from hybrid import library as library
from hybrid import nd as nd
from hybrid import nn as nn
from hybrid import ops as ops
from hybrid import te as te
from hybrid import testing as testing
from hybrid import tir as tir
from hybrid.array.tensor import Tensor as Tensor
from hybrid.compat.modules import build as build
from hybrid.compat.modules import load_module as load_module
from hybrid.compat.modules import lower as lower
from hybrid.compat.ndarray import get_global_func as get_global_func
from hybrid.compat.ndarray import register_func as register_func
from hybrid.dispatch.kernel import Kernel as Kernel
from hybrid.dispatch.kernel import kernel as kernel
from hybrid.dispatch.kernel import script as script
from hybrid.dispatch.tuning import tune as tune
from hybrid.errors import CompileError as CompileError
from hybrid.errors import DeviceError as DeviceError
from hybrid.errors import HybridError as HybridError
from hybrid.errors import ScheduleError as ScheduleError
from hybrid.errors import ShapeError as ShapeError
from hybrid.frontends.classify import classify as classify
from hybrid.frontends.script.intrinsics import allocate as allocate
from hybrid.frontends.script.intrinsics import attr as attr
from hybrid.frontends.script.intrinsics import bind as bind
from hybrid.frontends.script.intrinsics import block_realize as block_realize
from hybrid.frontends.script.intrinsics import ceil_div as ceil_div
from hybrid.frontends.script.intrinsics import const_range as const_range
from hybrid.frontends.script.intrinsics import grid as grid
from hybrid.frontends.script.intrinsics import inf as inf
from hybrid.frontends.script.intrinsics import likely as likely
from hybrid.frontends.script.intrinsics import max_num_threads as max_num_threads
from hybrid.frontends.script.intrinsics import ninf as ninf
from hybrid.frontends.script.intrinsics import output_tensor as output_tensor
from hybrid.frontends.script.intrinsics import parallel as parallel
from hybrid.frontends.script.intrinsics import reduce as reduce
from hybrid.frontends.script.intrinsics import serial as serial
from hybrid.frontends.script.intrinsics import unroll as unroll
from hybrid.frontends.script.intrinsics import vectorize as vectorize
from hybrid.frontends.stored import load_json as load_json
from hybrid.frontends.stored import save_json as save_json
from hybrid.model.cell import Cell as Cell
from hybrid.model.cell import Parameter as Parameter
from hybrid.model.custom_op import CustomOp as CustomOp
from hybrid.model.primitive import UserDefined as UserDefined
from hybrid.runtime.profiling import profile as profile
from hybrid.runtime.threads import get_num_threads as get_num_threads
from hybrid.runtime.threads import set_num_threads as set_num_threads
from hybrid.tracing.extras import to_jax as to_jax
from hybrid.tracing.extras import to_torch as to_torch
from hybrid.tracing.grad.checking import gradcheck as gradcheck
from hybrid.tracing.grad.functions import grad as grad
from hybrid.tracing.grad.functions import vjp as vjp
from hybrid.tracing.jit.jit import jit as jit

_Value = TypeVar("_Value")

class _RealFunction(Protocol):
    @overload
    def __call__(self, x: float, /) -> float: ...
    @overload
    def __call__(self, x: _Value, /) -> _Value: ...

class _RealFunctionOfTwo(Protocol):
    @overload
    def __call__(self, x: float, y: float, /) -> float: ...
    @overload
    def __call__(self, x: Any, y: Any, /) -> Any: ...

class _SameTypeFunction(Protocol):
    def __call__(self, x: _Value, /) -> _Value: ...

class _Test(Protocol):
    def __call__(self, x: Any, /) -> bool: ...

acos: _RealFunction
acosh: _RealFunction
asin: _RealFunction
asinh: _RealFunction
atan: _RealFunction
atanh: _RealFunction
cbrt: _RealFunction
cos: _RealFunction
cosh: _RealFunction
erf: _RealFunction
erfc: _RealFunction
exp: _RealFunction
exp2: _RealFunction
expm1: _RealFunction
lgamma: _RealFunction
log: _RealFunction
log10: _RealFunction
log1p: _RealFunction
log2: _RealFunction
rsqrt: _RealFunction
sigmoid: _RealFunction
sin: _RealFunction
sinh: _RealFunction
sqrt: _RealFunction
tan: _RealFunction
tanh: _RealFunction
atan2: _RealFunctionOfTwo
copysign: _RealFunctionOfTwo
hypot: _RealFunctionOfTwo
abs: _SameTypeFunction
ceil: _SameTypeFunction
floor: _SameTypeFunction
popcount: _SameTypeFunction
round: _SameTypeFunction
sign: _SameTypeFunction
trunc: _SameTypeFunction
isfinite: _Test
isinf: _Test
isnan: _Test

def power(x: Any, y: Any, /) -> Any: ...

# These are NumPy's scalar types. Under their own annotations, `total = 0.0; total += float32(x)` would be flagged.
bfloat16: type[Any]
float16: type[Any]
float32: type[Any]
float64: type[Any]
int8: type[Any]
int16: type[Any]
int32: type[Any]
int64: type[Any]
uint8: type[Any]
uint16: type[Any]
uint32: type[Any]
uint64: type[Any]
