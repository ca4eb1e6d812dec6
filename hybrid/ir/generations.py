"""What each generation of NVIDIA's GPUs can do. The planner and the code generator both read this one table.

A planner asks `Gpu`, which adds what only the card itself can say.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from hybrid.ir.dtypes import DType

Capability = tuple[int, int]
Shape = tuple[int, int, int]  # the rows, columns and terms of one `mma` instruction

H100: Capability = (9, 0)  # what is planned for when there is no GPU, and none is named
NARROWEST_ASYNC_COPY = 4  # bytes


@dataclass(frozen=True)
class Generation:
    card: str  # a well-known one, which is planned for when only the generation is named
    multiprocessors: int  # of that card
    shared_bytes: int  # of a multiprocessor
    resident_threads: int  # likewise
    tensor_cores: Mapping[DType, Shape]  # by the dtype of the factors
    reserved_bytes: int = 1 << 10  # of shared memory, that the driver takes for each block
    registers: int = 1 << 16  # of a multiprocessor
    thread_registers: int = 255
    async_copies: bool = True  # `cp.async`, from global to shared memory
    nan_extrema: bool = True  # `min.NaN` and `max.NaN`
    bfloat16_conversions: bool = True

    @property
    def block_shared_bytes(self) -> int:
        return self.shared_bytes - self.reserved_bytes


_TURING = {DType.FLOAT16: (16, 8, 8), DType.INT8: (8, 8, 16), DType.UINT8: (8, 8, 16)}
_AMPERE = {DType.FLOAT16: (16, 8, 16), DType.BFLOAT16: (16, 8, 16), DType.INT8: (16, 8, 32), DType.UINT8: (16, 8, 32)}

GENERATIONS: dict[Capability, Generation] = {
    (7, 5): Generation(
        "T4", 40, 64 << 10, 1024, _TURING, 0, async_copies=False, nan_extrema=False, bfloat16_conversions=False
    ),
    (8, 0): Generation("A100", 108, 164 << 10, 2048, _AMPERE),
    (8, 6): Generation("A10", 72, 100 << 10, 1536, _AMPERE),
    (8, 9): Generation("L4", 58, 100 << 10, 1536, _AMPERE),
    (9, 0): Generation("H100", 132, 228 << 10, 2048, _AMPERE),
    (10, 0): Generation("B200", 148, 228 << 10, 2048, _AMPERE),
    (12, 0): Generation("RTX 5090", 170, 100 << 10, 1536, _AMPERE),
}


def generation_of(capability: Capability) -> Generation:
    """A capability that has no row gets the row before it. It must be at least the first row's."""
    return GENERATIONS[max(each for each in GENERATIONS if each <= capability)]
