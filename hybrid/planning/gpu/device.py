"""What the planner knows about the GPU that it plans for. The defaults are an H100's."""

from dataclasses import dataclass

from hybrid.planning.cpu.machine import Machine

VECTOR_BYTES = 16  # the most that a thread loads at once
WIDEST_VECTOR = 8


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int = 132
    warp: int = 32
    block_threads: int = 256  # in a block of the usual size; the square of a power of two
    shared_bytes: int = 48 << 10  # that a block may have
    thread_bytes: int = 1 << 10  # of tensors that a thread may have to itself
    scratch_bytes: int = 256 << 20  # that private tensors may take, once they have moved to the device's memory
    tensor_cores: bool = True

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

    def as_machine(self) -> Machine:
        """For fusion: a multiprocessor is a core, a warp its vector, and shared memory the cache for its tiles."""
        return Machine(4 * self.warp, 64, self.shared_bytes, self.shared_bytes * 8 // 3, self.multiprocessors)
