"""Every stock operator under its two MindSpore names: a function, and a class whose instances call that function."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

from hybrid.errors import CompileError
from hybrid.ops import composites, formulas, layout, reductions
from hybrid.ops.operands import array

_REQUIRED = inspect.Parameter.empty


class Operator:
    """Holds only settings. The kernels belong to the function, so making an operator on every call costs nothing."""

    function: ClassVar[Callable[..., Any]]
    settings: ClassVar[inspect.Signature]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.name = type(self).__name__
        try:
            given = self.settings.bind(*args, **kwargs).arguments
        except TypeError as error:
            remedy = f"Make it as {self.name}{self.settings}, and then call it on tensors."
            raise CompileError(f"wrong settings for {self.name}: {error}", remedy=remedy) from None
        self.attrs = {name: given.get(name, each.default) for name, each in self.settings.parameters.items()}

    def add_prim_attr(self, name: str, value: Any) -> Self:
        self.attrs[name] = value
        return self

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return type(self).function(*inputs, **named, **{name: self.attrs[name] for name in self.settings.parameters})

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.attrs.items())})"


def _operator(name: str, function: Callable[..., Any], **defaults: Any) -> type[Operator]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    settings = inspect.Signature([inspect.Parameter(key, kind, default=value) for key, value in defaults.items()])
    return type(name, (Operator,), {"function": function, "settings": settings, "__module__": "hybrid.ops"})


def shape(x: Any) -> tuple[int, ...]:
    return array(x).shape


def depend(value: Any, after: Any) -> Any:
    """Has nothing to do: writes and Python calls always keep their order."""
    return value


_CLASSES = [
    *(_operator(name, function) for name, function in formulas.BY_CLASS.items()),
    *(_operator(name, function, keep_dims=False) for name, function in reductions.BY_CLASS.items()),
    _operator("Pow", formulas.pow),
    _operator("Cast", formulas.cast),
    _operator("AddN", formulas.addn),
    _operator("GeLU", formulas.gelu, approximate="tanh"),
    _operator("Elu", formulas.elu, alpha=1.0),
    _operator("Argmax", reductions.argmax, axis=-1, output_type="int32"),
    _operator("Argmin", reductions.argmin, axis=-1, output_type="int32"),
    _operator("Softmax", reductions.softmax, axis=-1),
    _operator("LogSoftmax", reductions.log_softmax, axis=-1),
    _operator("LayerNorm", reductions.layer_norm, begin_norm_axis=1, begin_params_axis=1, epsilon=1e-7),
    _operator("MatMul", reductions.matmul, transpose_a=False, transpose_b=False),
    _operator("BatchMatMul", reductions.matmul, transpose_a=False, transpose_b=False),
    _operator("BiasAdd", reductions.bias_add, data_format="NCHW"),
    _operator("Reshape", layout.reshape),
    _operator("Flatten", layout.flatten),
    _operator("ExpandDims", layout.expand_dims),
    _operator("Squeeze", layout.squeeze, axis=()),
    _operator("Transpose", layout.transpose),
    _operator("BroadcastTo", layout.broadcast_to, shape=_REQUIRED),
    _operator("Tile", layout.tile),
    _operator("Concat", layout.concat, axis=0),
    _operator("Stack", layout.stack, axis=0),
    _operator("Zeros", layout.zeros),
    _operator("Ones", layout.ones),
    _operator("Fill", lambda dtype, shape, value: layout.full(shape, value, dtype)),
    _operator("Gather", layout.gather),
    _operator("Slice", layout.window),
    _operator("StridedSlice", layout.strided_slice),
    _operator("Assign", layout.assign),
    _operator("AssignAdd", layout.assign_add),
    _operator("AssignSub", layout.assign_sub),
    _operator("OneHot", composites.one_hot, axis=-1),
    _operator("Split", composites.split, axis=0, output_num=1),
    _operator("ArgMaxWithValue", composites.argmax_with_value, axis=0, keep_dims=False),
    _operator("ArgMinWithValue", composites.argmin_with_value, axis=0, keep_dims=False),
    _operator("EqualCount", composites.equal_count),
    _operator("FloatStatus", composites.float_status),
    _operator("MaximumGrad", composites.maximum_grad, grad_x=True, grad_y=True),
    _operator("MinimumGrad", composites.minimum_grad, grad_x=True, grad_y=True),
    _operator("BiasAddGrad", composites.bias_add_grad, data_format="NCHW"),
    _operator("DropoutGrad", composites.dropout_grad, keep_prob=0.5),
    _operator("LogSoftmaxGrad", composites.log_softmax_grad, axis=-1),
    _operator("LayerNormGrad", composites.layer_norm_grad, begin_norm_axis=1, begin_params_axis=1, epsilon=1e-7),
    _operator("Shape", shape),
    _operator("Rank", lambda x: array(x).ndim),
    _operator("Size", lambda x: array(x).size),
    _operator("DType", lambda x: array(x).dtype),
    _operator("Depend", depend),
]
_FUNCTIONS: list[Any] = [
    *(formulas.pow, formulas.cast, formulas.addn, formulas.clip, formulas.gelu, formulas.elu, formulas.leaky_relu),
    *(reductions.softmax, reductions.log_softmax),
    *(reductions.matmul, reductions.bias_add, layout.zeros, layout.ones, layout.full, shape, depend),
    *(layout.reshape, layout.flatten, layout.expand_dims, layout.squeeze, layout.transpose, layout.swapaxes),
    *(layout.broadcast_to, layout.tile, layout.concat, layout.stack, layout.gather, layout.strided_slice),
    *(layout.getitem, layout.setitem, layout.assign, layout.assign_add, layout.assign_sub),
    composites.one_hot,
]
_SYNONYMS = {
    "Add": "TensorAdd",
    "RealDiv": "Div",
    "Reciprocal": "Inv",
    "Round": "Rint",
    "GeLU": "Gelu",
    "GeLUGrad": "GeluGrad",
    "Gather": "GatherV2",
    "Argmax": "ArgMax",
    "Argmin": "ArgMin",
    "add": "tensor_add",
    "sub": "subtract tensor_sub",
    "mul": "multiply tensor_mul",
    "div": "divide tensor_div",
    "neg": "negative",
    "floor_div": "floor_divide",
    "floor_mod": "remainder",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "select": "where",
    "clip": "clamp clip_by_value",
    "reduce_sum": "sum",
    "reduce_mean": "mean",
    "reduce_prod": "prod",
    "reduce_max": "amax",
    "reduce_min": "amin",
    "reduce_all": "all",
    "reduce_any": "any",
    "matmul": "bmm",
    "concat": "cat",
    "transpose": "permute",
    "expand_dims": "unsqueeze",
}

STOCK: dict[str, Any] = {each.__name__: each for each in (*_CLASSES, *_FUNCTIONS)} | {"slice": layout.window}
_ROWS = *formulas.BY_CLASS.values(), *reductions.BY_CLASS.values(), reductions.argmax, reductions.argmin
STOCK |= {each.name: each for each in _ROWS}
STOCK |= {synonym: STOCK[name] for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
