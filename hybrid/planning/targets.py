"""What the planners know about the hardware. A warm start imports this module, so it imports nothing slow.

Costs and fusion serve both targets, and read only what the two share: `vector_bytes`, `cache_bytes`, `cores` and
`jammed_rows`.
"""

from dataclasses import dataclass, field
from typing import ClassVar, final

from hybrid.ir.generations import GENERATIONS, H100, Capability, Generation, generation_of

Answer = int | str
Answers = tuple[tuple[str, Answer], ...]  # to the questions of `schedule.Choices`

CACHE_LINE, PAGE = 64, 4096  # a CPU's, in bytes
VECTOR_BYTES = 16  # the most that a GPU's thread loads at once
WIDEST_VECTOR = 8  # and the most elements
_USUAL_SHARED_BYTES = 48 << 10  # that any GPU gives a block
_SCRATCH_BYTES = 8 << 20  # for each multiprocessor: a tape of 16 KB for each of the threads that keep it busy


@dataclass(frozen=True)
class Machine:
    """A CPU."""

    answers: Answers = field(default=(), kw_only=True)  # what measuring one program here has shown to be best
    vector_bytes: int
    vector_registers: int
    l1_bytes: int  # each core's data caches
    l2_bytes: int
    threads: int
    launch_cycles: int = 12_000  # the least estimated work for which waking other threads pays
    l3_bytes: int = 16 << 20  # each core's share
    dot_products: tuple[str, ...] = ()  # those of the operator table for which it has a fast instruction
    jammed_rows: ClassVar[int] = 4  # neighbouring rows that the planner runs together, to share their loads

    @property
    def cache_bytes(self) -> int:
        """The size up to which a core can keep a tensor close at hand."""
        return self.l2_bytes

    @property
    def cores(self) -> int:
        return self.threads


@final
@dataclass(frozen=True)
class Gpu:
    """`Gpu.of` describes a real one. The defaults are an H100's."""

    answers: Answers = field(default=(), kw_only=True)  # as a CPU's
    capability: Capability = field(default=H100, kw_only=True)
    multiprocessors: int = 132
    warp: int = 32
    block_threads: int = 256  # in a block of the usual size; the square of a power of two
    shared_bytes: int = 113 << 10  # that a block may have, and leave room for a second on its multiprocessor
    thread_bytes: int = 1 << 10  # of tensors that a thread may have to itself
    scratch_bytes: int = 132 * _SCRATCH_BYTES  # that private tensors may take in the device's memory
    jammed_rows: ClassVar[int] = 0

    @staticmethod
    def of(capability: Capability, multiprocessors: int | None = None) -> "Gpu":
        """With no count of multiprocessors, it is the generation's well-known card."""
        generation = generation_of(capability)
        shared = max(_USUAL_SHARED_BYTES, generation.shared_bytes // 2 - generation.reserved_bytes)
        count = multiprocessors or generation.multiprocessors
        return Gpu(count, shared_bytes=shared, scratch_bytes=count * _SCRATCH_BYTES, capability=capability)

    @property
    def generation(self) -> Generation:
        """Its tensor cores, its other instructions and its limits."""
        return generation_of(self.capability)

    @property
    def vector_bytes(self) -> int:
        """What one instruction of a warp computes."""
        return 4 * self.warp

    @property
    def cache_bytes(self) -> int:
        """What a block can keep close at hand."""
        return self.shared_bytes

    @property
    def cores(self) -> int:
        return self.multiprocessors

    @property
    def busy_blocks(self) -> int:
        """How many blocks of the usual size hide the wait for memory."""
        return 4 * self.multiprocessors

    @property
    def busy_threads(self) -> int:
        return self.busy_blocks * self.block_threads

    @property
    def widest_block(self) -> int:
        """Half of what CUDA allows, so that each thread can have 128 registers."""
        return 2 * self.block_threads

    @property
    def launch_work(self) -> int:
        """The iterations that one block gets through in the time that a launch takes."""
        return 8 * self.block_threads


Target = Machine | Gpu

# The `target`s that name a GPU. "cuda" is this one only where the arguments are on no GPU.
NAMED_GPUS = {"cuda": Gpu.of(H100)} | {"sm_{}{}".format(*each): Gpu.of(each) for each in GENERATIONS}
