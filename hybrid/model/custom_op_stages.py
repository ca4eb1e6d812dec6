"""Runs a CustomOp's functions for one device, and checks what they give against what was inferred."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import INTERCEPTOR, call_python
from hybrid.dispatch.kernel import Kernel, with_attributes
from hybrid.dispatch.placement import foreign_library, storage_of
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.model.custom_op_declarations import OperandInfo
from hybrid.runtime.cuda.array import first_device

Stage = Callable[..., Any]
Params = Mapping[str, Any]


@dataclass(frozen=True)
class Invocation:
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
            inputs = _as_list(self._call_kernel(preprocess, inputs)) or inputs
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
            return self._checked(role, outputs if in_place else _as_list(returned))
        given = list(outputs)
        returned = stage(inputs, self._fresh_params(), given)
        results = given if returned is None else _as_list(returned)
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


def _as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, list | tuple) else [] if returned is None else [returned]
