"""What the bridge needs of PyTorch or JAX."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from hybrid.ir.dtypes import INT64, DType
from hybrid.tracing.frameworks.calls import ArrayType, Call, Shape

Arrays = Sequence[Any]


class Framework(ABC):
    @abstractmethod
    def owns(self, leaf: Any) -> bool:
        """Whether it is one of the framework's arrays."""

    @abstractmethod
    def type_of(self, array: Any) -> ArrayType: ...

    @abstractmethod
    def constant(self, array: Any) -> Any:
        """A NumPy array or a Tensor, as one of the framework's."""

    @abstractmethod
    def apply(self, call: Call, arrays: Arrays, written: Sequence[int]) -> Arrays:
        """The call's results. The last are the written arrays' new values, which may be those arrays themselves."""

    @abstractmethod
    def stopped(self, array: Any) -> Any:
        """The same values, with no gradient."""

    @abstractmethod
    def with_gradient(
        self, forward: Callable[[Arrays], Arrays], backward: Callable[[Arrays, Arrays, Arrays], Arrays], arrays: Arrays
    ) -> Arrays:
        """`forward(arrays)`, whose gradients are `backward(arrays, results, cotangents)`. One may be None."""

    def is_number(self, leaf: Any) -> bool:
        return type(leaf) is float or (type(leaf) is int and INT64.holds(leaf))

    def is_weak(self, array: Any) -> bool:
        """Whether it stands for a Python number."""
        return False

    def result_dtype(self, dtype: DType) -> DType:
        return dtype

    def example(self, number: Any) -> Any:
        """A value that an extent or a number can have, if it is a symbol."""
        return number

    def general_shapes(self, call: Call, types: Sequence[ArrayType], compiled_in: Sequence[Any]) -> Sequence[Shape]:
        """The results' shapes, in terms of any symbols. The call's own are those for the examples."""
        return [result.shape for result in call.results]
