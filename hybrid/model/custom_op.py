"""`CustomOp`: an operator that declares what it takes and gives, in the manner of MegEngine's."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import INTERCEPTOR, call_python
from hybrid.dispatch.kernel import Kernel, with_attributes
from hybrid.dispatch.placement import follow_target, foreign_library, storage_of
from hybrid.errors import CompileError, DeviceError, HybridError, ShapeError, user_span
from hybrid.frontends.tir.node import listed
from hybrid.model.custom_op_declarations import ANY_RANK, OperandInfo, ParameterError, ParamInfo, device_named
from hybrid.model.operator import Operator
from hybrid.runtime.cuda.array import first_device

Stage = Callable[..., Any]
Params = Mapping[str, Any]
Inference = Callable[[list[Any], dict[str, Any]], Sequence[Any]]

_WITHOUT_INPUTS = {"device": "cpu", "shape": (1,), "dtype": "float32", "format": "default"}
_ABSENT: Any = object()
_REGISTRY: dict[str, CustomOp] = {}


class UnknownOperatorError(HybridError, KeyError, ValueError):
    """No operator is registered under that name."""


class CustomOp(Operator):
    """Every `add_` and `set_` method returns the operator, so a declaration is one chain of calls."""

    VERSION: ClassVar[int] = 1

    def __init__(self, op_type: str, version: int | None = None) -> None:
        _require_name(op_type, "an operator")
        if version not in (None, self.VERSION):
            warnings.warn(f"{op_type} was written for CustomOp version {version}, not {self.VERSION}", stacklevel=2)
        self._op_type, self.op_desc = op_type, ""
        self.inputs_info: tuple[OperandInfo, ...] = ()
        self.outputs_info: tuple[OperandInfo, ...] = ()
        self.param_info: dict[str, ParamInfo] = {}
        self._inferences: dict[str, Inference] = {}
        self._stages: dict[str, dict[str, Stage]] = {}  # by device, then by role

    @property
    def op_type(self) -> str:
        return self._op_type

    @property
    def input_num(self) -> int:
        return len(self.inputs_info)

    @property
    def output_num(self) -> int:
        return len(self.outputs_info)

    def set_description(self, desc: str) -> Self:
        self.op_desc = desc
        return self

    def add_input(
        self,
        name: str,
        desc: Any = None,
        legal_dtypes: Any = "float32",
        dims: int = ANY_RANK,
        mem_stgy: str = "default",
    ) -> Self:
        title = self._new_title("input", name, [each.name for each in self.inputs_info])
        self.inputs_info += (OperandInfo.declared(title, name, desc, legal_dtypes, dims, mem_stgy),)
        return self

    def add_output(
        self,
        name: str,
        desc: Any = None,
        legal_dtypes: Any = "float32",
        dims: int = ANY_RANK,
        mem_stgy: str = "default",
    ) -> Self:
        title = self._new_title("output", name, [each.name for each in self.outputs_info])
        self.outputs_info += (OperandInfo.declared(title, name, desc, legal_dtypes, dims, mem_stgy),)
        return self

    def add_inputs(self, count: int) -> Self:
        """They are float32, of any rank, and named after their positions."""
        for _ in self._counting(count):
            self.add_input(f"{self.op_type}_Input_{self.input_num}")
        return self

    def add_outputs(self, count: int) -> Self:
        for _ in self._counting(count):
            self.add_output(f"{self.op_type}_Output_{self.output_num}")
        return self

    def add_param(self, name: str, desc: Any = _ABSENT, default: Any = _ABSENT) -> Self:
        """`add_param(name, default)` or `add_param(name, desc, default)`. The default decides the type."""
        title = self._new_title("parameter", name, list(self.param_info))
        if default is _ABSENT:
            desc, default = _ABSENT, desc
        if default is _ABSENT:
            raise ParameterError(f"{title} has no default", user_span(), "Give one: it decides the type.")
        self.param_info[name] = ParamInfo.declared(title, name, name if desc is _ABSENT else desc, default)
        return self

    def set_device_infer(self, function: Inference) -> Self:
        return self._set_inference("device", function)

    def set_shape_infer(self, function: Inference) -> Self:
        """`function(inputs, params)` gets a list of the inputs' shapes, and gives one of the outputs'."""
        return self._set_inference("shape", function)

    def set_dtype_infer(self, function: Inference) -> Self:
        return self._set_inference("dtype", function)

    def set_format_infer(self, function: Inference) -> Self:
        return self._set_inference("format", function)

    def set_preprocess(self, device: str | Stage = "cpu", function: Stage | None = None) -> Self:
        return self._set_stage("preprocess", device, function)

    def set_compute(self, device: str | Stage = "cpu", function: Stage | None = None) -> Self:
        """A Python `function(inputs, params, outputs)`, or a Kernel of the inputs and any parameters that it names."""
        return self._set_stage("compute", device, function)

    def set_postprocess(self, device: str | Stage = "cpu", function: Stage | None = None) -> Self:
        """The function is given the outputs as its inputs."""
        return self._set_stage("postprocess", device, function)

    def infer_output_device(self, inputs: Sequence[str], params: Params | None = None) -> list[str]:
        return self._infer("device", inputs, self._params(params))

    def infer_output_shape(self, inputs: Sequence[Any], params: Params | None = None) -> list[tuple[int, ...]]:
        return self._infer("shape", inputs, self._params(params))

    def infer_output_dtype(self, inputs: Sequence[Any], params: Params | None = None) -> list[np.dtype[Any]]:
        return self._infer("dtype", inputs, self._params(params))

    def infer_output_format(self, inputs: Sequence[str], params: Params | None = None) -> list[str]:
        return self._infer("format", inputs, self._params(params))

    def _title(self) -> str:
        return self.op_type

    def _run(self, /, *inputs: Any, **params: Any) -> Any:
        """Gives the only output, or a tuple of them."""
        self._require_count(inputs, self.inputs_info, f"{self.op_type} is given", "inputs")
        arrays = [_as_array(info, value) for info, value in zip(self.inputs_info, inputs, strict=True)]
        params = self._params(params)
        shapes = self._infer("shape", [array.shape for array in arrays], params)
        dtypes = self._infer("dtype", [array.dtype for array in arrays], params)
        devices = self._infer("device", list(map(_device_kind, arrays)), params)
        self._infer("format", ["default"] * len(arrays), params)
        if not self.outputs_info:
            return ()
        types = list(map(ArrayType, shapes, dtypes))
        invocation = _Invocation(self.op_type, self._stages_for(devices), params, self.outputs_info, types, devices[0])
        outputs = invocation.run(arrays)
        if library := next(filter(None, map(foreign_library, inputs)), None):
            outputs = [library(output.storage()) for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def register(self) -> Self:
        """Lets `CustomOp.find` give this operator by its name."""
        if self.op_type in _REGISTRY:
            remedy = "Choose another name, or call CustomOp.unregister first."
            raise CompileError(f"an operator called {self.op_type} is already registered", user_span(), remedy)
        _REGISTRY[self.op_type] = self
        return self

    @staticmethod
    def find(op_type: str) -> CustomOp:
        if op_type not in _REGISTRY:
            remedy = f"Those registered are {', '.join(_REGISTRY)}." if _REGISTRY else "Call its `register` method."
            raise UnknownOperatorError(f"no operator called {op_type} is registered", user_span(), remedy)
        return _REGISTRY[op_type]

    @staticmethod
    def unregister(op_type: str) -> None:
        del _REGISTRY[CustomOp.find(op_type).op_type]

    @staticmethod
    def registered() -> list[str]:
        return list(_REGISTRY)

    def __repr__(self) -> str:
        return f"<CustomOp {self.op_type}>"

    def __str__(self) -> str:
        groups = {"input": self.inputs_info, "output": self.outputs_info, "parameter": self.param_info.values()}
        lines = [f"  {role} {each}" for role, group in groups.items() for each in group]
        return "\n".join([f"{self.op_type}: {self.op_desc}" if self.op_desc else self.op_type, *lines])

    def _new_title(self, role: str, name: str, taken: Sequence[str]) -> str:
        _require_name(name, f"each {role} of {self.op_type}")
        if name in taken:
            raise CompileError(f"{self.op_type} declares the {role} `{name}` twice", user_span(), "Rename one.")
        return f"the {role} `{name}` of {self.op_type}"

    def _counting(self, count: int) -> range:
        if not isinstance(count, int | np.integer) or count < 0:
            raise CompileError(f"cannot add {count!r} operands to {self.op_type}", user_span(), "Give a count.")
        return range(count)

    def _set_inference(self, what: str, function: Inference) -> Self:
        self._require_function(f"{what} inference", function, ("inputs", "params"))
        self._inferences[what] = function
        return self

    def _set_stage(self, role: str, device: Any, function: Any) -> Self:
        if function is None and not isinstance(device, str):
            if isinstance(device, Kernel):  # it compiles for either device
                self._stages.setdefault("cuda", {}).setdefault(role, device)
            device, function = "cpu", device
        if not isinstance(function, Kernel):
            self._require_function(role, function, ("inputs", "params", "outputs"))
        self._stages.setdefault(device_named(device, f"the {role} function of {self.op_type}"), {})[role] = function
        return self

    def _require_function(self, role: str, function: Any, parameters: Sequence[str]) -> None:
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError:
            remedy = f"Give a function of ({', '.join(parameters)})."
            raise CompileError(f"the {role} function of {self.op_type} is {function!r}", user_span(), remedy) from None
        except ValueError:  # a built-in that does not say what it takes
            pass

    def _params(self, given: Params | None) -> dict[str, Any]:
        given = given or {}
        for name in given.keys() - self.param_info.keys():
            remedy = f"Its parameters are {', '.join(self.param_info)}." if self.param_info else "It declares none."
            raise ParameterError(f"{self.op_type} has no parameter `{name}`", user_span(), remedy)
        return {name: info.checked(given.get(name, info.default)) for name, info in self.param_info.items()}

    def _infer(self, what: str, given: Sequence[Any], params: Params) -> list[Any]:
        """Both sides of the callback are checked."""
        check = getattr(OperandInfo, f"checked_{what}")
        self._require_count(given, self.inputs_info, f"the {what} inference of {self.op_type} is given", "inputs")
        inputs = list(map(check, self.inputs_info, given))
        if what in self._inferences:
            outputs = self._inferences[what](inputs, dict(params))
            self._require_count(outputs, self.outputs_info, f"the {what} inference of {self.op_type} gives", "outputs")
        else:
            outputs = [inputs[0] if inputs else _WITHOUT_INPUTS[what]] * self.output_num
        return list(map(check, self.outputs_info, outputs))

    @staticmethod
    def _require_count(items: Any, declared: Sequence[OperandInfo], subject: str, noun: str) -> None:
        is_list = isinstance(items, list | tuple)
        if not is_list or len(items) != len(declared):
            found, names = len(items) if is_list else repr(items), ", ".join(each.name for each in declared)
            problem = f"{subject} {found} {noun}, but {len(declared)} are declared ({names})"
            raise ShapeError(problem, user_span(), "Give one for each, in order.")

    def _stages_for(self, devices: Sequence[str]) -> Mapping[str, Stage]:
        """The outputs' device chooses."""
        if len(set(devices)) > 1:
            places = ", ".join(f"`{info.name}` on {at}" for info, at in zip(self.outputs_info, devices, strict=True))
            raise DeviceError(f"{self.op_type} would put {places}", user_span(), "Infer one device for all outputs.")
        stages = self._stages.get(devices[0], {})
        if "compute" not in stages:
            remedy = f'Give one with set_compute("{devices[0]}", function).'
            raise DeviceError(f"{self.op_type} has no compute function for {devices[0]}", user_span(), remedy)
        return dict(stages)


@dataclass(frozen=True)
class _Invocation:
    """One call, once everything about it has been inferred."""

    op_type: str
    stages: Mapping[str, Stage]  # "compute", and perhaps "preprocess" and "postprocess"
    params: Params
    outputs: Sequence[OperandInfo]
    types: Sequence[ArrayType]
    device: str  # of the outputs: "cpu" or "cuda"

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Kernels are simply called, so a trace sees their loops. With any Python among them, all run as one node."""
        inputs = self._gathered(inputs)
        if all(isinstance(stage, Kernel) for stage in self.stages.values()):
            return self._run_stages(list(inputs), [])
        return call_python(self._run_on_arrays, inputs, self.types, self.op_type, on_host=self.device == "cpu")

    def _gathered(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs, on the outputs' device. A graph has only one device, so there they stay where they are."""
        if INTERCEPTOR.get() is not None:
            return inputs
        places = [each.device for each in inputs if isinstance(each, Tensor) and each.device.startswith(self.device)]
        if self.device == "cpu":
            return [each.to("cpu") if isinstance(each, Tensor) else each for each in inputs]
        return [Tensor(each).to(places[0] if places else "cuda") for each in inputs]

    def _run_on_arrays(self, *inputs: Any) -> list[Any]:
        """A function for the CPU gets NumPy arrays, and one for a GPU gets Tensors."""
        outputs: list[Any] = [np.zeros(each.shape, each.dtype) for each in self.types]
        if self.device == "cpu":
            return self._run_stages(list(inputs), outputs)
        place = str(first_device(inputs) or "cuda")
        return self._run_stages(*([Tensor(each).to(place) for each in group] for group in (inputs, outputs)))

    def _run_stages(self, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if isinstance(preprocess := self.stages.get("preprocess"), Kernel):
            inputs = listed(self._call_kernel(preprocess, inputs)) or inputs
        elif preprocess and preprocess(inputs, self._fresh_params(), outputs) is not None:
            remedy = "Change the lists that it is given, and return nothing."
            raise CompileError(f"the preprocess function of {self.op_type} returns a value", user_span(), remedy)
        outputs = self._produce("compute", inputs, outputs)
        return self._produce("postprocess", list(outputs), outputs) if "postprocess" in self.stages else outputs

    def _produce(self, role: str, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        stage = self.stages[role]
        if isinstance(stage, Kernel):
            returned = self._call_kernel(stage, inputs)
            in_place = returned is None and role == "postprocess"
            return self._checked(role, outputs if in_place else listed(returned))
        given = list(outputs)
        returned = stage(inputs, self._fresh_params(), given)
        results = given if returned is None else listed(returned)
        results = self._checked(role, [Tensor(storage_of(each)) if foreign_library(each) else each for each in results])
        # An array of the function's own may be an input, or be used again by its next call.
        return [own if result is own else self._copy(result) for result, own in zip(results, outputs, strict=True)]

    def _copy(self, result: Any) -> Any:
        return np.array(result) if self.device == "cpu" else Tensor(storage_of(result).copy())

    def _call_kernel(self, kernel: Kernel, inputs: Sequence[Any]) -> Any:
        if kernel.func_type == "hybrid":
            wanted = inspect.signature(kernel.hybrid_source.function).parameters
            return kernel(*inputs, **{name: value for name, value in self.params.items() if name in wanted})
        args, kwargs = with_attributes(kernel, inputs, {}, self.params)
        return kernel(*args, **kwargs)

    def _fresh_params(self) -> dict[str, Any]:
        """A graph calls the function many times, and none of the calls may change what the next one sees."""
        return {name: list(value) if isinstance(value, list) else value for name, value in self.params.items()}

    def _checked(self, role: str, results: list[Any]) -> list[Any]:
        source = f"the {role} function of {self.op_type}"
        if len(results) != len(self.outputs):
            problem = f"{source} gives {len(results)} outputs, but {len(self.outputs)} are declared"
            raise ShapeError(problem, user_span(), f"Give {', '.join(output.name for output in self.outputs)}.")
        for result, output, wanted in zip(results, self.outputs, self.types, strict=True):
            is_array = hasattr(result, "shape") and hasattr(result, "dtype")
            if not is_array or result.shape != wanted.shape or result.dtype.name != wanted.dtype.name:
                found = f"{result.dtype} {result.shape}" if is_array else f"a {type(result).__name__}"
                problem = f"{source} gives {found} for `{output.name}`, but {wanted.dtype} {wanted.shape} was inferred"
                raise ShapeError(problem, user_span(), "Correct the function, or set_shape_infer and set_dtype_infer.")
        return results


def _require_name(name: object, whose: str) -> None:
    if not isinstance(name, str) or not name:
        raise CompileError(f"{whose} needs a name, and {name!r} is not one", user_span(), "Give a string.")


def _device_kind(array: Any) -> str:
    follow_target(array)
    return array.device.partition(":")[0] if isinstance(array, Tensor) else "cpu"


def _as_array(info: OperandInfo, value: Any) -> Any:
    if library := foreign_library(value):
        return Tensor(library.borrow(value))
    if not isinstance(value, Tensor | np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
        problem = f"{info.title} is a {type(value).__name__}"
        raise ShapeError(problem, user_span(), "Pass a NumPy or DLPack array, or a hybrid.Tensor.")
    return value if isinstance(value, Tensor) else np.asarray(value)
